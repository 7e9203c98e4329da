"""Weights & Biases: uploading results, downloading them, and generating sweep files.

Results are stored before they are uploaded, so an outage loses none. A cell is the runs of one
table entry, which differ only in their seeds.
"""

import logging
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import yaml

from wudabench.data.registry import is_stand_in
from wudabench.errors import UserError
from wudabench.recipes.loader import hash_json
from wudabench.recipes.methods import load_method
from wudabench.recipes.runs import Run
from wudabench.results import LABEL_FREE_SCORES, Result
from wudabench.store import add_to_archive, read_results

log = logging.getLogger("wudabench")
# The file of a wandb run that holds its complete results.
ARCHIVE_NAME = "results.jsonl.gz"
# wandb's limit on the name of a run.
MAX_NAME_LENGTH = 127


class WandbUploader:
    """Uploads the results of `runs`, as one wandb run per cell.

    An agent allows one wandb run per process, which then gets every cell. That run is open during
    training, so that the sweep's controller can requeue it after a pre-emption.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self.is_under_agent = "WANDB_SWEEP_ID" in os.environ
        self.agent_run: Any = None

    @contextmanager
    def track_training(self) -> Iterator[None]:
        """Under an agent, open the wandb run, and finish it as failed if the block raises."""
        if self.is_under_agent:
            with suppress(Exception):  # Training continues in an outage, and the upload retries.
                self.agent_run = _open_run(_group_by_cell(self.runs))
        try:
            yield
        except BaseException as error:
            if self.agent_run:
                with suppress(Exception):
                    # `main` turns SIGTERM into SystemExit. Other errors would recur if requeued.
                    if isinstance(error, SystemExit | KeyboardInterrupt):
                        self.agent_run.mark_preempting()
                    self.agent_run.finish(exit_code=1)
            raise

    def upload_results(self, results: Sequence[Result]) -> bool:
        """Upload `results`, and return whether that succeeded for all of them."""
        results_by_key = {result.key: result for result in results}
        cells = _group_by_cell([run for run in self.runs if run.key in results_by_key])
        if self.is_under_agent:
            cell_groups = [cells]
        else:
            cell_groups = [{name: cell} for name, cell in cells.items()]
        try:
            for group in cell_groups:
                wandb_run = self.agent_run or _open_run(group)
                results_by_cell = {
                    name: [results_by_key[run.key] for run in cell] for name, cell in group.items()
                }
                has_succeeded = False
                try:
                    _log_results(wandb_run, results_by_cell)
                    has_succeeded = all(
                        result.status == "done"
                        for cell in results_by_cell.values()
                        for result in cell
                    )
                finally:
                    wandb_run.finish(exit_code=0 if has_succeeded else 1)
        except Exception as error:  # Whatever wandb raises, the results are already stored.
            log.error(
                "wandb failed (%s). The results are stored; rerun the command to upload them.",
                error,
            )
            return False
        return True


def _group_by_cell(runs: Sequence[Run]) -> dict[str, list[Run]]:
    cells: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.seed):
        overrides = "".join(f" {name}={value}" for name, value in run.setup.overrides.items())
        cell_name = f"{run.task.name} {run.noise} {run.setup.method.name}{overrides}"
        cells.setdefault(cell_name, []).append(run)
    return cells


def _shorten_name(name: str) -> str:
    """Truncate `name` to wandb's limit, with a hash suffix that keeps distinct names distinct."""
    if len(name) <= MAX_NAME_LENGTH:
        return name
    suffix = f"... {hash_json(name)[:8]}"
    return name[: MAX_NAME_LENGTH - len(suffix)] + suffix


def _open_run(cells: dict[str, list[Run]]) -> Any:
    import wandb

    runs = [run for cell in cells.values() for run in cell]
    domains = {domain for run in runs for domain in (run.task.source, run.task.target)}
    first_run = runs[0]
    config: dict[str, Any] = {
        "profile": first_run.profile,
        "data": sorted({domain.name for domain in domains}),
    }
    if len(cells) == 1:
        config |= {
            "task": first_run.task.name,
            "noise": str(first_run.noise),
            "method": first_run.setup.method.name,
            "init_args": first_run.setup.method.init_args,
            "settings": first_run.setup.settings.as_dict(),
            "stand_in": any(map(is_stand_in, domains)),
        }
    else:
        config["init_args"] = {name: cell[0].setup.method.init_args for name, cell in cells.items()}
    project = os.environ.get("WANDB_PROJECT", "wudabench")
    settings = wandb.Settings(console="off", x_disable_stats=True, disable_git=True, quiet=True)
    name = _shorten_name(", ".join(cells))
    return wandb.init(project=project, name=name, config=config, settings=settings)


def _log_results(wandb_run: Any, cells: dict[str, list[Result]]) -> None:
    """Log curves, summaries and an archive. With several `cells`, a cell's name is its prefix."""
    results = [result for cell in cells.values() for result in cell]
    cells_by_prefix = {f"{name}/" if len(cells) > 1 else "": cell for name, cell in cells.items()}
    epoch_count = max(len(result.curves.get("accuracy", [])) for result in results)
    for epoch in range(epoch_count):
        points: dict[str, float] = {}
        for prefix, cell in cells_by_prefix.items():
            points |= _get_curve_points(cell, epoch, prefix)
        wandb_run.log(points, step=epoch)
    for prefix, cell in (cells_by_prefix | {"": results}).items():
        summary = _summarise_results(cell)
        wandb_run.summary.update({prefix + name: value for name, value in summary.items()})
    # wandb uploads this file from the run's directory when the run finishes.
    archive_path = Path(wandb_run.dir, ARCHIVE_NAME)
    add_to_archive(results, archive_path)
    wandb_run.save(archive_path, base_path=wandb_run.dir, policy="end")


def _get_curve_points(cell: Sequence[Result], epoch: int, prefix: str) -> dict[str, float]:
    """Return each seed's curve values at `epoch`, and accuracy statistics if every seed has one."""
    points = {}
    accuracies = []
    for result in cell:
        for name, curve in result.curves.items():
            value = curve[epoch] if epoch < len(curve) else None
            if value is None:
                continue
            points[f"{prefix}seed{result.seed}/{name}"] = value
            if name == "accuracy":
                accuracies.append(value)
    if len(accuracies) == len(cell):
        statistics = _compute_mean_and_std("accuracy", accuracies)
        points |= {prefix + name: value for name, value in statistics.items()}
    return points


def _summarise_results(results: Sequence[Result]) -> dict[str, float]:
    """Omit a score unless every run has it, so that a search cannot favour failing trials."""
    summary: dict[str, float] = {
        "runs": len(results),
        "failed": sum(result.status != "done" for result in results),
    }
    for name in ("accuracy", *LABEL_FREE_SCORES):
        values: list[Any] = [
            result.accuracy if name == "accuracy" else result.scores.get(name) for result in results
        ]
        if None not in values:
            summary |= _compute_mean_and_std(name, values)
    return summary


def _compute_mean_and_std(name: str, values: Sequence[float]) -> dict[str, float]:
    if name == "accuracy":  # It uses target labels, so nobody should select on it by accident.
        name = "oracle_accuracy"
    statistics = {f"{name}_mean": fmean(values)}
    if len(values) > 1:
        statistics[f"{name}_std"] = stdev(values)
    return statistics


def pull_sweep(path: str) -> Iterator[Result]:
    """Yield the results of the wandb sweep at `path`, which has the form ENTITY/PROJECT/SWEEP."""
    import wandb

    try:
        for wandb_run in wandb.Api().sweep(path).runs:
            files = [file for file in wandb_run.files() if file.name == ARCHIVE_NAME]
            if not files:
                log.warning(
                    "wandb run %s has no %s, so it is skipped", wandb_run.name, ARCHIVE_NAME
                )
            for file in files:
                with tempfile.TemporaryDirectory() as directory:
                    file.download(root=directory).close()
                    yield from read_results(Path(directory, ARCHIVE_NAME))
    except (wandb.Error, ValueError) as error:
        raise UserError(f"cannot pull {path}: {error}") from error


def format_sweep_file(title: str, runs: Sequence[Run], methods: Sequence[str]) -> str:
    """Return the YAML of a wandb grid sweep named `title` over the cells of `runs`.

    `methods` holds the runs' method names or recipe paths. A table is not always a Cartesian
    product, so each cell is one value of a single parameter.
    """
    methods_by_name = {load_method(method).name: method for method in methods}
    cells = [
        shlex.join(
            [
                run.task.address,
                str(run.noise),
                methods_by_name[run.setup.method.name],
                *(f"{name}={value}" for name, value in run.setup.overrides.items()),
            ]
        )
        for run in runs
    ]
    sweep = {
        "name": title,
        "project": "wudabench",
        "program": "wudabench",
        "command": ["${env}", "${program}", "run", "--wandb", "${args}"],
        "method": "grid",
        "parameters": {
            "profile": {"value": runs[0].profile},
            "cell": {"values": list(dict.fromkeys(cells))},
        },
    }
    header = "# Made by `wudabench sweep-file`.\n"
    return header + yaml.safe_dump(sweep, sort_keys=False, allow_unicode=True)
