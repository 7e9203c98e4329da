"""The commands `run`, `status`, `check` and `tune`, and `launch_sweep` for the table commands."""

__lazy_modules__ = [
    "wudabench.data.registry",
    "wudabench.engine.checks",
    "wudabench.sweep.estimates",
    "wudabench.sweep.runner",
    "wudabench.sweep.slurm",
    "wudabench.sweep.wandb",
]

import logging
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from wudabench.cli.options import (
    Options,
    add_command,
    add_grid_options,
    add_launcher_options,
    add_metric_option,
    make_int_parser,
    select_profile,
)
from wudabench.data.registry import attach_fingerprints
from wudabench.engine.checks import check_method
from wudabench.errors import UserError
from wudabench.recipes.methods import check_overrides, load_method
from wudabench.recipes.runs import Run, deduplicate_runs, expand_grid
from wudabench.recipes.settings import parse_overrides
from wudabench.results import LABEL_FREE_SCORES, format_csv, format_results_csv
from wudabench.store import ResultStore, SweepStatus, format_failures, get_status, read_results
from wudabench.sweep.estimates import estimate_seconds
from wudabench.sweep.runner import debug_run, run_locally
from wudabench.sweep.slurm import SlurmResources, run_on_slurm
from wudabench.sweep.tuning import (
    FIRST_TUNING_SEED,
    Trial,
    draw_trial_values,
    format_tuned_recipe,
    get_tuned_name,
)
from wudabench.sweep.wandb import WandbUploader
from wudabench.utils.outputs import check_replaceable, write_outputs

log = logging.getLogger("wudabench")
# The score that each value of `tune --select` maximises.
SCORES_BY_RULE = dict(zip(("source", "information"), LABEL_FREE_SCORES))


def add_sweep_commands(commands: Any) -> None:
    """Add `run`, `status` and `check` to the subparsers `commands`."""
    grid = "--tasks books-dvd --noise S20,S45 --methods bnet,dann --seeds 3 --profile paper"
    run_parser = add_command(commands, "run", _run_grid, f"run {grid}")
    status_parser = add_command(commands, "status", _print_status, f"status {grid}")
    for parser in (run_parser, status_parser):
        add_grid_options(parser, "built-in methods or method recipes, as in bnet,mine.yaml")
        parser.add_argument(
            "--seed", type=make_int_parser(0, 2**31), metavar="K", help="use only this seed"
        )
    run_parser.add_argument(
        "--cell",
        metavar="'TASK NOISE METHOD [NAME=VALUE…]'",
        help="one table cell, instead of --tasks, --noise, --methods and --set",
    )
    add_metric_option(run_parser, "train again the runs whose results lack this metric")
    add_launcher_options(run_parser)
    check_parser = add_command(commands, "check", _print_method_checks, "check mine.yaml")
    check_parser.add_argument("method", help="a method's name or recipe")


def _run_grid(options: Options) -> int:
    """Train the runs of a grid that the store lacks, and print the grid's results as CSV."""
    if options.cell:
        tokens = shlex.split(options.cell)
        if len(tokens) < 3:
            raise UserError(f"--cell must have the form 'TASK NOISE METHOD', got {options.cell!r}")
        task, noise, method, *assignments = tokens
        options.tasks = [task]
        options.noise = [noise]
        options.methods = [method]
        options.overrides |= parse_overrides(assignments)
    status = launch_sweep(
        _resolve_grid(options), options, skip_missing_data=False, metric=options.metric
    )
    if status:
        print(format_results_csv(status.results), end="")
    return get_exit_status(status)


def _print_status(options: Options) -> int:
    """Count a grid's done, failed and missing runs, or without a grid the store's results."""
    if options.tasks or options.methods:
        runs = _attach_data(_resolve_grid(options), skip_missing_data=False)
        status = get_status(runs, ResultStore(options.store))
        print(status, *(f"missing: {run}" for run in status.missing), sep="\n")
    else:
        status = SweepStatus()
        for result in read_results(options.store):
            status.add_result(result)
        print(f"{len(status.done)} done, {len(status.failed)} failed")
        log.info("Give --tasks and --methods to list the missing runs.")
    for message in format_failures(status.failed):
        print(message)
    return get_exit_status(status)


def _print_method_checks(options: Options) -> int:
    """Check that a method is independent of target labels and other runs, and is GPU-compatible."""
    load_method(options.method)  # Rejects an unknown name before torch is imported.
    findings = list(check_method(options.method))
    for passed, description in findings:
        print("pass" if passed else "FAIL", description)
    return 0 if all(passed for passed, _ in findings) else 1


def launch_sweep(
    runs: Sequence[Run],
    options: Options,
    skip_missing_data: bool,
    curves: Mapping[str, Collection[str]] | None = None,
    show_estimate: bool = False,
    metric: str = "accuracy",
) -> SweepStatus | None:
    """Train the runs that the store lacks. Return their status, or None after a dry run.

    Args:
        runs: The requested runs, which may include duplicates.
        options: The parsed launcher options and `--store`.
        skip_missing_data: Skip runs whose data is missing, unless that leaves none.
        curves: By `Run.definition`, the curves without which a stored run is retrained.
        show_estimate: Print the expected duration before training locally.
        metric: The metric without which a stored run is retrained.
    """
    runs = _attach_data(runs, skip_missing_data)
    store = ResultStore(options.store, options.keep, curves)
    if options.dry_run:
        _print_dry_run(runs, store, options, metric)
        return None
    if show_estimate and not (options.debug or options.slurm):
        _print_estimate(get_status(runs, store, metric).to_run, store, options)
    uploader = WandbUploader(runs) if options.wandb else None
    with uploader.track_training() if uploader else nullcontext():
        status = _train_runs(runs, store, options, metric)
    store.record_request(status.results)
    for message in format_failures(status.failed):
        log.error("Failed: %s", message)
    if uploader:
        status.upload_failed = not uploader.upload_results(status.results)
    return status


def _train_runs(
    runs: Sequence[Run], store: ResultStore, options: Options, metric: str
) -> SweepStatus:
    if options.debug:
        return debug_run(runs, store, options.device)
    if options.slurm:
        resources = SlurmResources(
            options.partition, options.account, options.minutes, options.memory, options.device
        )
        return run_on_slurm(runs, store, resources, options.workers, metric)
    return run_locally(runs, store, options.device, options.workers, metric)


def get_exit_status(status: SweepStatus | None) -> int:
    """Return 1 if `status` has a failed run or upload, and otherwise 0."""
    return 1 if status and (status.failed or status.upload_failed) else 0


def get_seeds(options: Options) -> Sequence[int] | None:
    """Return the seeds that `--seeds` or `--seed` in `options` select, or None for the default."""
    if getattr(options, "seed", None) is None:
        return range(options.seeds) if options.seeds else None
    if options.seeds:
        raise UserError(f"give either --seeds {options.seeds} or --seed {options.seed}, not both")
    return [options.seed]


def _check_grid_options(options: Options) -> None:
    if not (options.tasks and options.methods):
        raise UserError("both --tasks and --methods are required")
    check_overrides(options.methods, options.overrides)


def _resolve_grid(options: Options) -> list[Run]:
    """Validate `options`, select a profile if none was given, and return the grid's runs."""
    _check_grid_options(options)
    if not options.profile:
        log.info(select_profile(options, _expand_grid_options))
    return _expand_grid_options(options)


def _expand_grid_options(options: Options) -> list[Run]:
    return expand_grid(
        options.tasks,
        options.methods,
        options.profile,
        options.noise,
        get_seeds(options),
        options.overrides,
    )


def _attach_data(runs: Sequence[Run], skip_missing_data: bool) -> list[Run]:
    """Return the distinct `runs` whose data is available, with its fingerprints attached."""
    available_runs, errors = attach_fingerprints(deduplicate_runs(runs))
    if errors and not (skip_missing_data and available_runs):
        raise UserError("\n".join(map(str, errors)))
    for error in errors:
        log.warning("Skipping runs whose data is missing: %s", error)
    return available_runs


def _print_dry_run(runs: Sequence[Run], store: ResultStore, options: Options, metric: str) -> None:
    pending_runs = get_status(runs, store, metric).to_run
    for run in pending_runs:
        print(run)
    print(f"{len(pending_runs)} of {len(runs)} runs to train", flush=True)
    _print_estimate(pending_runs, store, options)


def _print_estimate(runs: Sequence[Run], store: ResultStore, options: Options) -> None:
    if runs:
        seconds = estimate_seconds(runs, store, options.device, options.workers)
        print(f"About {format_duration(seconds)} on this machine", flush=True)


def format_duration(seconds: float) -> str:
    """Return `seconds` in minutes, or in hours if that is over 90 minutes."""
    if seconds > 90 * 60:
        return f"{seconds / 3600:.1f} h"
    return f"{max(seconds / 60, 0.1):.1f} min"


def add_tune_command(commands: Any) -> None:
    """Add `tune` to the subparsers `commands`."""
    example = "tune --tasks books-dvd --methods dann,bnet --trials 8 --profile paper"
    parser = add_command(commands, "tune", _tune_methods, example)
    add_grid_options(parser, "built-in methods or method recipes", "seeds per trial (default: 1)")
    parser.add_argument(
        "--trials",
        type=make_int_parser(2, 1000),
        default=8,
        metavar="N",
        help="trials per method; the first uses the recipe's values (default: 8)",
    )
    parser.add_argument(
        "--select",
        choices=SCORES_BY_RULE,
        default="source",
        help="the label-free score that selects the best trial (default: source)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("results"),
        metavar="DIR",
        help="write the recipes to DIR/tuned (default: results)",
    )
    add_launcher_options(parser)


def _tune_methods(options: Options) -> int:
    """Run equally many random-search trials for each method, and write its best as a recipe."""
    _check_grid_options(options)
    log.info(select_profile(options, _make_trials_by_method))
    trials_by_method = _make_trials_by_method(options)
    recipe_paths = {
        method: options.out / "tuned" / f"{get_tuned_name(method)}.yaml"
        for method in trials_by_method
    }
    check_replaceable(recipe_paths.values())
    runs = [run for trials in trials_by_method.values() for trial in trials for run in trial.runs]
    status = launch_sweep(runs, options, skip_missing_data=False)
    if not status or options.debug:
        return get_exit_status(status)

    results = {result.definition: result for result in status.results}
    score_name = SCORES_BY_RULE[options.select]
    rows: list[list[Any]] = [["method", "trial", score_name, "chosen", "values"]]
    recipes = {}
    for method, trials in trials_by_method.items():
        scores = [trial.compute_mean_score(results, score_name) for trial in trials]
        best_index, summary = _select_best_trial(method, scores, score_name, options.profile)
        best_trial = trials[best_index]
        cells = dict.fromkeys(f"{run.task.name} {run.noise}" for run in best_trial.runs)
        notes = [summary, ", ".join(cells)]
        path = recipe_paths[method]
        recipes[path] = format_tuned_recipe(method, best_trial.values, notes, path).encode()
        for index, (trial, score) in enumerate(zip(trials, scores)):
            values = " ".join(f"{name}={value}" for name, value in trial.values.items())
            rounded_score = None if score is None else round(score, 4)
            rows.append([method, index, rounded_score, index == best_index, values])
    write_outputs(recipes)
    print(format_csv(rows), end="")
    log.info("Wrote %s", ", ".join(map(str, recipes)))
    # Divergence is a valid outcome of a trial, but a crashed trial has not been evaluated.
    has_crashed = any(result.status == "crashed" for result in status.results)
    return 1 if has_crashed or status.upload_failed else 0


def _select_best_trial(
    method: str, scores: Sequence[float | None], score_name: str, profile: str
) -> tuple[int, str]:
    """Return the index of the highest of `scores`, and a summary for the tuned recipe's comment."""
    valid_scores = [score for score in scores if score is not None]
    if not valid_scores:
        raise UserError(
            f"no trial of {method} has a {score_name}: they failed, or the source has no test "
            "split and needs --set holdout=0.1"
        )
    summary = f"The best of {len(valid_scores)} trials by {score_name}, at {profile}."
    failed_count = len(scores) - len(valid_scores)
    if failed_count:
        summary += f" Another {failed_count} failed."
        log.error("%s: %s", method, summary)
    return scores.index(max(valid_scores)), summary


def _make_trials_by_method(options: Options) -> dict[str, list[Trial]]:
    return {method: _make_trials(method, options) for method in options.methods}


def _make_trials(method: str, options: Options) -> list[Trial]:
    method_name = load_method(method).name
    seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + (options.seeds or 1))
    trials = []
    for values in draw_trial_values(method, options.trials):
        trial_overrides = {f"{method_name}.{name}": value for name, value in values.items()}
        overrides = options.overrides | trial_overrides
        runs = expand_grid(
            options.tasks, [method], options.profile, options.noise, seeds, overrides
        )
        trials.append(Trial(values, runs))
    return trials
