"""The runs that tables and figures need, and the sweep that trains those that are missing."""

__lazy_modules__ = ["wudabench.report.selection"]

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from wudabench.cli.options import Options
from wudabench.cli.sweep import get_seeds, launch_sweep
from wudabench.recipes.runs import Run
from wudabench.recipes.tables import TableConfig
from wudabench.report.selection import check_rule_applies, find_rule
from wudabench.results import Result, format_results_csv
from wudabench.store import SweepStatus


@dataclass(frozen=True)
class SweepPlan:
    """The `runs` that some outputs need, and by run definition the `curves` that rules read."""

    runs: list[Run]
    curves: defaultdict[str, set[str]]


def plan_sweep(
    configs: Sequence[TableConfig], options: Options, seeds: Sequence[int] | None = None
) -> SweepPlan:
    """Expand each row of `configs` into runs, with `seeds` or else those of `options`.

    A row's rule takes precedence over --select.
    """
    seeds = seeds or get_seeds(options)
    plan = SweepPlan([], defaultdict(set))
    for config in configs:
        for row in config.rows:
            runs = replace(config, rows=(row,)).runs(options.profile, seeds, options.overrides)
            plan.runs.extend(runs)
            rule = find_rule(row.select) if row.select else options.select
            if rule:
                for run in runs:
                    plan.curves[run.definition].add(rule.curve)
    return plan


def run_plan(
    plan: SweepPlan, options: Options, published: Sequence[Result] = ()
) -> SweepStatus | None:
    """Train the runs of `plan` that are not `published`. Return None after --dry-run or --debug."""
    published_definitions = {
        result.definition
        for result in published
        if not any(map(result.lacks_curve, plan.curves[result.definition]))
        and not result.lacks_metric(options.metric)
    }
    runs = [run for run in plan.runs if run.definition not in published_definitions]
    if published and not options.seeds:
        # A cell that is published with fewer seeds than its row gets no more.
        runs = [run for run in runs if replace(run, seed=0).definition not in published_definitions]
    if not runs:
        if options.dry_run:
            print(f"0 of {len(plan.runs)} runs to train")
        return None if options.dry_run else SweepStatus()
    # The estimate times a trial run, and an error in a custom method there would end the command.
    is_built_in = not any(run.setup.has_user_code for run in runs)
    show_estimate = is_built_in and options.profile != "smoke"
    status = launch_sweep(
        runs,
        options,
        skip_missing_data=True,
        curves=plan.curves,
        show_estimate=show_estimate,
        metric=options.metric,
    )
    if not status:
        return None
    check_selected_rule(status.results, options)
    if options.debug:  # It trains a single run, whose table must not overwrite a complete one.
        print(format_results_csv(status.results), end="")
        return None
    return status


def check_selected_rule(results: Sequence[Result], options: Options) -> None:
    """Raise a `UserError` if the rule of --select applies to none of `results`."""
    if options.select:
        check_rule_applies(options.select, results)
