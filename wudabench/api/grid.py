"""`wudabench.run`: training a grid from Python."""

__lazy_modules__ = ["pandas", "wudabench.data.registry", "wudabench.sweep.runner"]

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from wudabench.api.arguments import (
    MethodName,
    Name,
    parse_integer,
    parse_methods,
    parse_name,
    parse_names,
    parse_seeds,
    parse_settings,
)
from wudabench.data.registry import attach_fingerprints
from wudabench.errors import MissingDataError
from wudabench.recipes.methods import check_overrides
from wudabench.recipes.runs import Run, expand_grid
from wudabench.recipes.settings import Count
from wudabench.store import ResultStore, format_failures, make_results_frame
from wudabench.sweep.runner import run_locally

log = logging.getLogger("wudabench")


def run(
    tasks: Name | Iterable[Name],
    methods: MethodName | Iterable[MethodName],
    noise: str | Iterable[str] | None = None,
    seeds: int | Iterable[int] | None = None,
    profile: str = "quick",
    store: Name = "results/store",
    *,
    settings: Mapping[str, Any] | None = None,
    metric: str = "accuracy",
    keep: bool = False,
    device: str = "auto",
    workers: int | None = None,
) -> pd.DataFrame:
    """Train every combination of the arguments that `store` lacks, and return all their results.

    Runs train in worker processes, with a progress bar in a terminal or a notebook. A run that
    fails is logged with its traceback, and its `status` is "crashed" or "diverged".

    A class may be defined in a notebook. Its runs are trained again when its code changes, or a
    function, class or global value that it uses, and are otherwise read from `store`.

    Args:
        tasks: Task names, family names or recipe paths, such as "books-dvd".
        methods: Built-in names, recipe paths or LightningModule classes. A class's results have
            its `__name__` as their `method`.
        noise: Noise names, such as "S20". By default, those of each task.
        seeds: A list of seeds, or how many to use from 0. By default, as many as `profile` has.
        profile: "smoke", "quick", "standard" or "paper".
        store: The directory of the result store.
        settings: Overrides, as for `--set`: `{"epochs": 5, "MyModule.weight": 0.3}`.
        metric: A stored result that lacks this metric is trained again.
        keep: Whether to save each run's weights and predictions too, for `load_run`.
        device: "auto", "cpu", "cuda" or "cuda:INDEX".
        workers: The number of worker processes. By default, one for each core or GPU.

    Returns:
        One row for each run, with the columns of `load_results`.

    Raises:
        UserError: An argument or a method is invalid, or a data set is missing.
    """
    method_names = parse_methods("methods", methods)
    overrides = parse_settings(settings)
    check_overrides(method_names, overrides)
    if workers is not None:
        workers = parse_integer("workers", workers, Count)
    result_store = ResultStore(Path(parse_name("store", store)), keep)
    runs = expand_grid(
        parse_names("tasks", tasks),
        method_names,
        parse_name("profile", profile),
        None if noise is None else parse_names("noise", noise),
        None if seeds is None else parse_seeds(seeds),
        overrides,
    )
    status = run_locally(require_data(runs), result_store, str(device), workers, metric)
    result_store.record_request(status.results)
    for message in format_failures(status.failed):
        log.error("Failed: %s", message)
    return make_results_frame(status.results)


def require_data(runs: Sequence[Run]) -> list[Run]:
    """Return `runs` with their data's fingerprints, or raise a `MissingDataError`."""
    available_runs, errors = attach_fingerprints(runs)
    if errors:
        raise MissingDataError("\n".join(map(str, errors)))
    return available_runs
