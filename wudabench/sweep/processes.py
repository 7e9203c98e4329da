"""Running one worker process per device, with a single progress bar for all of them."""

import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from tqdm import tqdm

from wudabench.errors import UserError
from wudabench.sweep.isolation import ChildProcess, get_start_method
from wudabench.sweep.worker import DeviceLostError, Job, Worker

# Minimum interval between two progress messages of a worker.
PROGRESS_INTERVAL_SECONDS = 0.25
# Minimum interval between two progress lines where there is no progress bar.
LOG_INTERVAL_SECONDS = 60
# Exit status with which a worker asks to be replaced by a new process.
RESTART_EXIT_STATUS = 75
# The layout of the progress bar, in tqdm's syntax.
BAR_FORMAT = "{n:.0f} of {total} runs |{bar:40}| {elapsed}, {remaining} left"

# The completed fraction of each run, by run key.
type ProgressUpdate = dict[str, float]


def run_workers(job: Job, devices: list[torch.device]) -> None:
    """Run `job` with a worker process for each entry of `devices`, until all have exited."""
    with closing(_supervise_workers(job, devices)) as updates:
        _show_progress(updates, len(job.runs))


def _supervise_workers(job: Job, devices: list[torch.device]) -> Generator[ProgressUpdate]:
    """Start the workers and yield their progress until none is left.

    The runs of a killed worker are left to the others. A worker that loses its GPU is replaced.
    """
    context = multiprocessing.get_context(get_start_method())
    workers_by_receiver: dict[Any, tuple[ChildProcess, torch.device, int]] = {}

    def start_worker(device: torch.device, restart_count: int) -> None:
        arguments = (job, device, restart_count)
        child = ChildProcess(context, _run_worker, arguments, job.ignores_sigterm)
        workers_by_receiver[child.receiver] = (child, device, restart_count)

    try:
        for device in devices:
            start_worker(device, restart_count=0)
        while workers_by_receiver:
            ready_receivers: list[Any] = wait(list(workers_by_receiver))
            for receiver in ready_receivers:
                try:
                    message = receiver.recv()
                except EOFError:
                    child, device, restart_count = workers_by_receiver.pop(receiver)
                    if child.wait_for_exit() == RESTART_EXIT_STATUS:
                        start_worker(device, restart_count + 1)
                    continue
                if isinstance(message, str):
                    raise UserError(message)
                yield message
    finally:
        # Killing is safe: files are written atomically, and a dead process holds no locks.
        for child, _, _ in workers_by_receiver.values():
            child.kill()


def _show_progress(updates: Iterator[ProgressUpdate], run_count: int) -> None:
    """Consume `updates`, with a bar in a terminal or a notebook and periodic lines elsewhere."""
    shows_bar = sys.stderr.isatty() or "ipykernel" in sys.modules
    first_update = next(updates, {})  # Forks the workers before the bar starts its thread.
    with tqdm(
        total=run_count,
        bar_format=BAR_FORMAT,
        disable=not shows_bar,
        leave=False,
        miniters=0,
        smoothing=0,
    ) as bar:
        fractions: dict[str, float] = {}
        completed = 0.0
        start_time = time.monotonic()
        last_log_time = start_time
        for update in chain([first_update], updates):
            for key, fraction in update.items():
                completed += fraction - fractions.get(key, 0)
                fractions[key] = fraction
            bar.update(min(max(completed, 0), run_count) - bar.n)
            is_log_due = time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS
            if not shows_bar and completed and is_log_due:
                last_log_time = time.monotonic()
                elapsed_seconds = last_log_time - start_time
                minutes_left = elapsed_seconds * (run_count - completed) / completed / 60
                line = f"{completed:.0f} of {run_count} runs, about {minutes_left:.0f} min left"
                print(line, file=sys.stderr, flush=True)


def _run_worker(sender: Connection, job: Job, device: torch.device, restart_count: int) -> None:
    """Run in a worker process. Sends progress updates, and the message of any `UserError`."""
    gc.freeze()  # Collections then skip the imported libraries' objects.
    if device.type == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    pending_update: ProgressUpdate = {}
    last_send_time = 0.0

    def send_progress(key: str, fraction: float) -> None:
        nonlocal last_send_time
        pending_update[key] = fraction
        if time.monotonic() - last_send_time > PROGRESS_INTERVAL_SECONDS:
            sender.send(pending_update)
            pending_update.clear()
            last_send_time = time.monotonic()

    try:
        Worker(job, device, send_progress, restart_count).train_all()
    except DeviceLostError:
        os._exit(RESTART_EXIT_STATUS)  # Freeing tensors on a lost GPU can abort the process.
    except UserError as error:
        sender.send(str(error))
    except BrokenPipeError:  # The parent has exited.
        pass
