"""A sweep worker: it claims unlocked runs, trains them in cohorts and stores their results.

A cohort is a set of runs with one setup that are trained as one batched model.
"""

import gc
import math
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any, NoReturn

import torch

from wudabench import __version__
from wudabench.data.registry import is_stand_in
from wudabench.data.splits import load_splits
from wudabench.engine.cohort_training import RunDirectories, RunMetrics, train_cohort
from wudabench.engine.devices import (
    describe_device,
    estimate_cohort_capacity,
    is_device_lost,
    is_out_of_memory,
    open_device,
)
from wudabench.engine.trainer import use_single_thread
from wudabench.errors import format_error, format_user_traceback
from wudabench.methods.base import UnsupportedMethodError
from wudabench.preprocessing.backbones import use_feature_device
from wudabench.recipes.runs import Run
from wudabench.results import Result
from wudabench.store import ResultStore
from wudabench.sweep.isolation import ChildProcessDiedError, call_isolated
from wudabench.utils.filesystem import WriteError
from wudabench.utils.runtime import retain_freed_memory

# Delay before a worker tries again when other workers have claimed all pending runs.
CLAIM_POLL_SECONDS = 0.5
# Enough bisections to find one run that breaks the GPU context in the largest cohort. After that
# many restarts every run probably has the fault, and a restart for each would take hours.
MAX_BISECTION_RESTARTS = 8


@dataclass(frozen=True)
class Job:
    """The input that all workers of a sweep share."""

    runs: Sequence[Run]
    store: ResultStore
    # By run key, the `finished` timestamp of each stored result to replace, such as a crash.
    outdated_timestamps: dict[str, str]
    worker_count: int = 1
    # Slurm sends SIGTERM before a pre-emption, and requeues only a job that is still running.
    ignores_sigterm: bool = False
    # Whether to train in this process and raise errors instead of storing them.
    debug: bool = False


@dataclass(frozen=True)
class Failure:
    """A picklable description of the error that stopped a cohort."""

    message: str
    traceback: str = ""
    is_write_error: bool = False
    is_unsupported: bool = False
    is_out_of_memory: bool = False

    @classmethod
    def from_error(cls, error: BaseException) -> "Failure":
        return cls(
            format_error(error),
            format_user_traceback(error),
            is_write_error=isinstance(error, WriteError),
            is_unsupported=isinstance(error, UnsupportedMethodError),
            is_out_of_memory=is_out_of_memory(error),
        )


class DeviceLostError(Exception):
    """The worker's GPU context is unusable until a new process starts. Progress is stored."""


class Worker:
    """Trains the runs of a job on one device, coordinating with other workers by file locks.

    Args:
        job: The runs to train and their store.
        device: The device to train on.
        on_progress: Called with a run's key and its completed fraction.
        restart_count: How many earlier worker processes lost `device`.
    """

    def __init__(
        self,
        job: Job,
        device: torch.device,
        on_progress: Callable[[str, float], None] = lambda key, fraction: None,
        restart_count: int = 0,
    ) -> None:
        self.job = job
        self.store = job.store
        self.device = device
        self.on_progress = on_progress
        self.restart_count = restart_count
        self.pending_runs = {run.key: run for run in job.runs}
        self.runs_by_setup = group_by_setup(job.runs)
        self.max_cohort_sizes: dict[str, int] = {}
        self.runs_per_worker = math.ceil(len(job.runs) / job.worker_count)

    def train_all(self) -> None:
        """Return when every run has a result, including those that other workers have claimed."""
        open_device(self.device)
        self.hardware = describe_device(self.device)
        retain_freed_memory()
        with use_single_thread(), use_feature_device(self.device):
            while self.pending_runs:
                if not (self._resume_cohort() or self._start_cohort()):
                    time.sleep(CLAIM_POLL_SECONDS)

    def _resume_cohort(self) -> bool:
        """Train an interrupted cohort whose runs can all be claimed. Return False if none can."""
        for keys in self._list_resumable_cohorts():
            runs = [self.pending_runs[key] for key in keys]
            with self.store.claim(runs, len(runs)) as claimed_runs:
                if len(claimed_runs) == len(runs):
                    self._train_claimed(claimed_runs)
                    return True
        return False

    def _list_resumable_cohorts(self) -> list[list[str]]:
        cohorts = self.store.list_interrupted_cohorts().values()
        return [keys for keys in cohorts if keys and all(key in self.pending_runs for key in keys)]

    def _start_cohort(self) -> bool:
        """Claim and train a new cohort. Return False if no run could be claimed."""
        reserved_keys = {key for keys in self._list_resumable_cohorts() for key in keys}
        for group in self.runs_by_setup.values():
            group[:] = [run for run in group if run.key in self.pending_runs]
            candidates = [run for run in group if run.key not in reserved_keys]
            if not candidates:
                continue
            max_size = self._get_max_cohort_size(candidates[0])
            with self.store.claim(candidates, max_size) as claimed_runs:
                self._train_claimed(claimed_runs)
            if claimed_runs:
                return True
        return False

    def _get_max_cohort_size(self, run: Run) -> int:
        identity = run.setup.identity
        if identity not in self.max_cohort_sizes:
            requested_size = run.setup.settings.cohort_size or self.runs_per_worker
            try:
                self.max_cohort_sizes[identity] = min(self._estimate_capacity(run), requested_size)
            except Exception:  # Training this run alone raises the same error, and stores it.
                return 1
        return self.max_cohort_sizes[identity]

    def _estimate_capacity(self, run: Run) -> int:
        if self.job.debug:
            return 1
        if run.setup.has_user_code:
            load_splits(run)  # In this process, so that forked children inherit the cached splits.
            return call_isolated(estimate_cohort_capacity, run, self.device)
        return estimate_cohort_capacity(run, self.device)

    def _drop_finished(self, claimed_runs: Sequence[Run]) -> list[Run]:
        """Return `claimed_runs` without those that another process finished before the claim."""
        finished_runs = []
        for run in claimed_runs:
            result = self.store.get(run.key, warn_if_corrupt=False)
            if result and result.finished != self.job.outdated_timestamps.get(run.key):
                self._mark_finished(run.key)
                finished_runs.append(run)
        self.store.drop_checkpoints(finished_runs)
        return [run for run in claimed_runs if run.key in self.pending_runs]

    def _train_claimed(self, claimed_runs: Sequence[Run]) -> None:
        """Train the unfinished `claimed_runs`, in one cohort per data shape."""
        cohorts_by_shape: dict[object, list[Run]] = {}
        for run in self._drop_finished(claimed_runs):
            try:
                cohorts_by_shape.setdefault(load_splits(run).shape, []).append(run)
            except Exception as error:
                self._store_crash([run], Failure.from_error(error))
        for cohort in cohorts_by_shape.values():
            self._train_and_store(cohort)

    def _train_and_store(self, runs: Sequence[Run]) -> None:
        gc.collect()  # The previous cohort's Trainer and module form a reference cycle.
        torch.cuda.empty_cache()
        weight_paths = None
        if self.store.saves_weights:
            weight_paths = [self.store.get_weights_path(run.key) for run in runs]
        directories = RunDirectories(
            self.store.create_checkpoint_directory(runs), self.store.stage_directory, weight_paths
        )

        def report_progress(fraction: float) -> None:
            for run in runs:
                self.on_progress(run.key, fraction)

        outcome = self._try_training(runs, directories, report_progress)
        if isinstance(outcome, Failure):
            self._handle_failure(runs, outcome)
            return
        results = [
            make_trained_result(run, metrics, self.hardware, len(runs))
            for run, metrics in zip(runs, outcome)
        ]
        self._store_results(runs, results)

    def _try_training(
        self, runs: Sequence[Run], directories: RunDirectories, on_progress: Callable[[float], None]
    ) -> list[RunMetrics] | Failure:
        """Train one cohort, in a child process if it has user code."""
        arguments = (runs, self.device, directories)
        if self.job.debug:
            return train_cohort(*arguments, on_progress)
        if not runs[0].setup.has_user_code:
            return _train_catching(Exception, *arguments, on_progress)
        _warm_up_imports()
        try:
            return call_isolated(_train_in_child, *arguments, on_progress=on_progress)
        except ChildProcessDiedError as error:
            return Failure(str(error))

    def _handle_failure(self, runs: Sequence[Run], failure: Failure) -> None:
        """Retry each half of the cohort, or store a crash where a smaller cohort cannot help."""
        if failure.is_write_error:
            raise WriteError(failure.message)
        if is_device_lost(self.device):
            self._handle_device_loss(runs, failure)
        if len(runs) == 1 or failure.is_unsupported:
            self._store_crash(runs, failure)
            return
        if failure.is_out_of_memory:
            self.max_cohort_sizes[runs[0].setup.identity] = len(runs) // 2
        self.store.drop_checkpoints(runs)
        for half in _bisect_cohort(runs):
            self._train_and_store(half)

    def _handle_device_loss(self, runs: Sequence[Run], failure: Failure) -> NoReturn:
        """Register the cohort's halves for the next worker to resume, or else store a crash."""
        if len(runs) == 1 or self.restart_count >= MAX_BISECTION_RESTARTS:
            self._store_crash(runs, failure)
        else:
            self.store.drop_checkpoints(runs)
            for half in _bisect_cohort(runs):
                self.store.create_checkpoint_directory(half)
        raise DeviceLostError

    def _store_crash(self, runs: Sequence[Run], failure: Failure) -> None:
        results = [
            make_crash_result(run, failure.message, self.hardware, failure.traceback)
            for run in runs
        ]
        self._store_results(runs, results)

    def _store_results(self, runs: Sequence[Run], results: Sequence[Result]) -> None:
        """Store the `results` of `runs`. A crash replaces only another crash."""
        for result in results:
            stored = self.store.get(result.key, warn_if_corrupt=False)
            if result.status != "crashed" or not stored or stored.status == "crashed":
                self.store.put(result)
            self._mark_finished(result.key)
        self.store.drop_checkpoints(runs)

    def _mark_finished(self, key: str) -> None:
        del self.pending_runs[key]
        self.on_progress(key, 1)


def group_by_setup(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Return `runs` grouped by their setup's identity. Only runs of one group can be batched."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        groups.setdefault(run.setup.identity, []).append(run)
    return groups


def _train_catching(
    caught_type: type[BaseException], *arguments: Any
) -> list[RunMetrics] | Failure:
    try:
        return train_cohort(*arguments)
    except caught_type as error:
        return Failure.from_error(error)


def _train_in_child(
    runs: Sequence[Run],
    device: torch.device,
    directories: RunDirectories,
    on_progress: Callable[[float], None],
) -> list[RunMetrics] | Failure:
    open_device(device)
    retain_freed_memory()
    with use_single_thread(), use_feature_device(device):
        # No signal handler raises in a child, so even a `SystemExit` comes from the method.
        return _train_catching(BaseException, runs, device, directories, on_progress)


@cache
def _warm_up_imports() -> None:
    """Import in the worker what torch imports on first use, which every child would repeat."""
    torch.optim.SGD([torch.zeros(1)])


def _bisect_cohort(runs: Sequence[Run]) -> tuple[Sequence[Run], Sequence[Run]]:
    """Split `runs` into halves, which need less memory and isolate a run that raises an error."""
    middle = len(runs) // 2
    return runs[:middle], runs[middle:]


def make_trained_result(run: Run, metrics: RunMetrics, hardware: str, cohort_size: int) -> Result:
    """Return the result of `run`, which gave `metrics` on `hardware` among `cohort_size` runs."""
    fields: dict[str, Any] = {
        "accuracy": metrics.curves["accuracy"][-1],
        "metrics": metrics.metrics,
        "class_counts": metrics.class_counts,
        "curves": metrics.curves,
        "seconds": metrics.seconds,
        "cohort_size": cohort_size,
    }
    if metrics.diverged:
        fields |= {"status": "diverged", "error": "predictions are not finite"}
    else:
        fields |= {
            "status": "done",
            "scores": metrics.scores,
            "learned_source": metrics.learned_source,
        }
    return _make_result(run, hardware, **fields)


def make_crash_result(run: Run, error: str, hardware: str, traceback: str = "") -> Result:
    """Return the result of `run`, which crashed on `hardware` with `error` and `traceback`."""
    return _make_result(run, hardware, status="crashed", error=error, traceback=traceback)


def _make_result(run: Run, hardware: str, **fields: Any) -> Result:
    task = run.task
    method = run.setup.method
    return Result(
        key=run.key,
        definition=run.definition,
        task=task.name,
        noise=str(run.noise),
        method=method.name,
        profile=run.profile,
        seed=run.seed,
        task_label=task.label,
        method_label=method.label,
        data=(task.source.name, task.target.name),
        stand_in=is_stand_in(task.source) or is_stand_in(task.target),
        fingerprint=run.fingerprint,
        recipe=run.setup.recipe,
        settings=run.setup.settings.as_dict(),
        overrides=run.setup.overrides,
        versions=_get_versions(),
        hardware=hardware,
        finished=datetime.now(UTC).isoformat(timespec="microseconds"),
        **fields,
    )


@cache
def _get_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "pytorch-lightning", "numpy")}
    return {"wudabench": __version__, "python": platform.python_version(), **libraries}
