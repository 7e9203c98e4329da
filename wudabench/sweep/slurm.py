"""Training the runs that a store lacks as a Slurm job array, through submitit."""

__lazy_modules__ = [
    "wudabench.engine.devices",
    "wudabench.sweep.processes",
    "wudabench.sweep.worker",
]

import logging
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wudabench.engine.devices import find_devices
from wudabench.errors import UserError
from wudabench.recipes.loader import hash_json
from wudabench.recipes.runs import Run
from wudabench.store import ResultStore, SweepStatus, get_status
from wudabench.sweep.processes import run_workers
from wudabench.sweep.runner import check_runnable
from wudabench.sweep.worker import Job, Worker
from wudabench.utils.cache import get_cache_directory

log = logging.getLogger("wudabench")
# Size of the job array if `--workers` is not given.
DEFAULT_JOB_COUNT = 8
# Interval between two calls of `squeue`.
QUEUE_POLL_SECONDS = 5
# How many times a job that reaches its time limit is requeued.
MAX_TIMEOUT_COUNT = 50


@dataclass(frozen=True)
class SlurmResources:
    """What each job requests. None selects the cluster's default, and a CUDA `device` one GPU."""

    partition: str | None
    account: str | None
    minutes: int
    memory_gb: int | None
    device: str


@dataclass(frozen=True)
class ArrayElement:
    """One job of the array, which trains `runs` on `device`. The other fields are as in `Job`."""

    runs: Sequence[Run]
    store: ResultStore
    outdated_timestamps: dict[str, str]
    device: str

    def __call__(self) -> None:
        _exit_on_requeue_error()
        job = Job(self.runs, self.store, self.outdated_timestamps, ignores_sigterm=True)
        device = find_devices(self.device)[0]
        if device.type == "cuda":  # In a child process, which is replaced if it loses the GPU.
            run_workers(job, [device])
        else:
            Worker(job, device).train_all()

    def checkpoint(self) -> Any:
        """Resubmit this job unchanged, as the store holds its progress.

        submitit calls this on pre-emption or timeout.
        """
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def run_on_slurm(
    runs: Sequence[Run],
    store: ResultStore,
    resources: SlurmResources,
    job_count: int | None = None,
    metric: str = "accuracy",
) -> SweepStatus:
    """Train those of `runs` that `store` lacks, in `job_count` jobs that each get `resources`.

    A run whose result lacks `metric` is trained again. Blocks until the array has ended.
    Interrupting this process cancels the array.
    """
    initial_status = get_status(runs, store, metric)
    pending_runs = initial_status.to_run
    if not pending_runs:
        return initial_status
    check_runnable(pending_runs, resources.device.startswith("cuda"))
    absolute_store = ResultStore(store.directory.resolve(), store.saves_weights)
    job_count = min(job_count or DEFAULT_JOB_COUNT, len(pending_runs))
    elements = [
        ArrayElement(job_runs, absolute_store, initial_status.outdated_timestamps, resources.device)
        for job_runs in _partition_runs(pending_runs, absolute_store, job_count)
    ]
    jobs = _submit_array(elements, resources, absolute_store)
    array_id = jobs[0].job_id.split("_")[0]
    log_directory = absolute_store.directory / "slurm"
    log.info(
        "Submitted %d runs as array %s; logs are in %s", len(pending_runs), array_id, log_directory
    )
    try:
        while _is_queued(array_id):
            time.sleep(QUEUE_POLL_SECONDS)
    except BaseException:
        for job in jobs:
            job.cancel(check=False)
        raise
    final_status = get_status(runs, store, metric)
    if final_status.missing:
        raise UserError(
            f"the jobs ended with {len(final_status.missing)} runs missing; see {log_directory}"
        )
    return final_status


def _exit_on_requeue_error() -> None:
    """Turn an error of submitit's requeue signal handler into `SystemExit`.

    The handler interrupts training, so its error would otherwise be stored as a run's crash.
    """
    requeue = signal.getsignal(signal.SIGUSR2)
    if not callable(requeue):
        return

    def requeue_or_exit(signal_number: int, frame: Any) -> None:
        try:
            requeue(signal_number, frame)
        except Exception as error:
            raise SystemExit(f"not requeued: {error}") from error

    signal.signal(signal.SIGUSR2, requeue_or_exit)


def _partition_runs(runs: Sequence[Run], store: ResultStore, job_count: int) -> list[list[Run]]:
    """Distribute each method's runs evenly over the jobs. An interrupted cohort stays together."""
    unassigned = {run.key: run for run in sorted(runs, key=lambda run: run.setup.identity)}
    groups = []
    for keys in store.list_interrupted_cohorts().values():
        if all(key in unassigned for key in keys):
            groups.append([unassigned.pop(key) for key in keys])
    groups += [[run] for run in unassigned.values()]
    partitions = [
        [run for group in groups[job_index::job_count] for run in group]
        for job_index in range(job_count)
    ]
    return [partition for partition in partitions if partition]


def _submit_array(
    elements: Sequence[ArrayElement], resources: SlurmResources, store: ResultStore
) -> list[Any]:
    try:
        import submitit
    except ImportError as error:
        raise UserError('--slurm needs submitit: install with pip install ".[slurm]"') from error
    optional_parameters = {
        "partition": resources.partition,
        "account": resources.account,
        "mem": f"{resources.memory_gb}G" if resources.memory_gb else None,
        "gpus_per_node": int(resources.device.startswith("cuda")),
    }
    try:
        log_directory = _get_log_directory(store)
        executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_TIMEOUT_COUNT)
        executor.update_parameters(
            job_name="wudabench",
            time=resources.minutes,
            cpus_per_task=1,
            additional_parameters={"requeue": True},  # A cluster may disable this by default.
            **{name: value for name, value in optional_parameters.items() if value},
        )
        return executor.submit_array(elements)
    except RuntimeError as error:
        raise UserError(f"cannot submit the Slurm job array: {error}") from error


def _get_log_directory(store: ResultStore) -> Path:
    """Return the store's `slurm` directory, or a link to it if its path has special characters.

    Slurm and submitit expand patterns such as `%j` in a log's path, and a backslash disables that.
    """
    directory = store.directory / "slurm"
    if not {"%", "\\"} & set(str(directory)):
        return directory
    link = get_cache_directory() / "slurm" / hash_json(str(directory))
    directory.mkdir(parents=True, exist_ok=True)
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(directory, target_is_directory=True)
    return link


def _is_queued(array_id: str) -> bool:
    """Ask `squeue`, because submitit's job state needs Slurm accounting, which is optional."""
    command = ["squeue", "--noheader", "--me", "--name=wudabench", "--format=%F"]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:  # The controller is unreachable, and the jobs may still be running.
        return True
    return array_id in process.stdout.split()
