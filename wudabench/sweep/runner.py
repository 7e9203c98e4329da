"""Training the runs that a store lacks on this machine, and the checks that precede a sweep."""

__lazy_modules__ = [
    "torch",
    "wudabench.data.splits",
    "wudabench.engine.checks",
    "wudabench.engine.devices",
    "wudabench.errors",
    "wudabench.methods.building",
    "wudabench.preprocessing.backbones",
    "wudabench.recipes.runs",
    "wudabench.sweep.isolation",
    "wudabench.sweep.processes",
    "wudabench.sweep.worker",
]

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from wudabench.data.splits import load_splits
from wudabench.engine.checks import check_method
from wudabench.engine.devices import assign_gpus, find_devices, has_plain_stage, open_device
from wudabench.errors import UserError, format_error
from wudabench.methods.building import is_batched, make_constructor
from wudabench.preprocessing.backbones import use_feature_device
from wudabench.recipes.methods import ResolvedMethod
from wudabench.recipes.runs import Run
from wudabench.store import ResultStore, SweepStatus, get_status
from wudabench.sweep.isolation import ChildProcessDiedError, call_isolated
from wudabench.sweep.processes import run_workers
from wudabench.sweep.worker import Job, Worker

log = logging.getLogger("wudabench")


def run_locally(
    runs: Sequence[Run],
    store: ResultStore,
    device: str = "auto",
    workers: int | None = None,
    metric: str = "accuracy",
) -> SweepStatus:
    """Train those of `runs` that `store` lacks, and return the status of all of them.

    `runs` must have their data fingerprints attached. `device` and `workers` are the values of the
    options of those names. A run whose result lacks `metric` is trained again. If there is nothing
    to train, torch is not imported.
    """
    initial_status = get_status(runs, store, metric)
    pending_runs = initial_status.to_run
    if not pending_runs:
        return initial_status

    devices = find_devices(device, workers)
    on_gpu = devices[0].type == "cuda"
    unbatched_identities = check_runnable(pending_runs, on_gpu)
    precompute_features(pending_runs, devices[0])
    device_count = min(len(devices), len(pending_runs))
    unit = "GPU" if on_gpu else "core"
    log.info("Training %d of %d runs on %d %s(s)", len(pending_runs), len(runs), device_count, unit)

    def train(selected_runs: Sequence[Run], worker_devices: list[torch.device]) -> None:
        worker_devices = worker_devices[: len(selected_runs)]
        job = Job(selected_runs, store, initial_status.outdated_timestamps, len(worker_devices))
        run_workers(job, worker_devices)

    # A cohort saturates a GPU but a single run does not, so unbatched runs get more workers.
    separate_identities = unbatched_identities if on_gpu else set()
    cohort_runs = [run for run in pending_runs if run.setup.identity not in separate_identities]
    single_runs = [run for run in pending_runs if run.setup.identity in separate_identities]
    if cohort_runs:
        train(cohort_runs, devices)
    if single_runs:
        train(single_runs, assign_gpus(devices, workers))

    final_status = get_status(runs, store, metric)
    if final_status.missing:
        raise UserError(
            f"the workers were killed with {len(final_status.missing)} runs left, probably because "
            "the system ran out of memory. Rerun the command with fewer --workers to resume."
        )
    return final_status


def debug_run(runs: Sequence[Run], store: ResultStore, device: str) -> SweepStatus:
    """Train one of `runs` on `device` in this process, even if `store` has its result.

    The run is the first that has user code, or else the first.
    """
    run = max(runs, key=lambda run: run.setup.has_user_code)
    log.info("Training %s in this process", run)
    timestamps = {result.key: result.finished for result in get_status([run], store).results}
    store.drop_checkpoints([run])
    job = Job([run], store, timestamps, debug=True)
    Worker(job, find_devices(device)[0]).train_all()
    return get_status([run], store)


def check_runnable(runs: Sequence[Run], on_gpu: bool) -> set[str]:
    """Raise a `UserError` for an invalid method in `runs` now, not after hours of other runs.

    User code runs only in child processes. With `on_gpu`, it must also meet the GPU's constraints.
    Returns the identities of the setups whose runs cannot be batched.
    """
    unbatched_identities = set()
    setups = {run.setup.identity: run.setup for run in runs}
    for identity, setup in setups.items():
        check = partial(call_isolated, _check_setup) if setup.has_user_code else _check_setup
        try:
            if check(setup):
                unbatched_identities.add(identity)
        except ChildProcessDiedError as error:
            raise UserError(f"cannot load {setup.method.name}: {error}") from error
        for stage in setup.stages:
            if not stage.code.is_built_in:
                with suppress(ChildProcessDiedError):  # The sweep records this for each run.
                    call_isolated(_check_if_batched, stage, on_gpu)
    return unbatched_identities


def _check_setup(setup: ResolvedMethod) -> bool:
    """Check each stage's class and arguments. Return whether the runs cannot be batched."""
    for stage in setup.stages:
        make_constructor(stage)
    return has_plain_stage(setup)


def _check_if_batched(stage: ResolvedMethod, on_gpu: bool) -> None:
    if is_batched(stage):
        check_method(stage, on_gpu)


def precompute_features(runs: Sequence[Run], device: torch.device) -> None:
    """Cache the backbone features of `runs` on `device`, with all cores, before workers start.

    This uses a child process, because a process that has used torch's threads cannot fork workers.
    """
    runs_by_data = {_get_input_key(run): run for run in runs if run.setup.settings.backbone}
    if runs_by_data:
        with suppress(ChildProcessDiedError):  # Each worker then computes the features it needs.
            call_isolated(_compute_features, list(runs_by_data.values()), device)


def _get_input_key(run: Run) -> tuple[object, ...]:
    """Return a key that is equal for runs that read the same cached features or pixels."""
    settings = run.setup.settings
    pixel_size = settings.decoded_image_size if settings.finetune else None
    return run.fingerprint, settings.max_rows, pixel_size, bool(run.noise.corruption_rate)


def _compute_features(runs: Sequence[Run], device: torch.device) -> None:
    try:
        open_device(device)
        with use_feature_device(device):
            for run in runs:
                load_splits(run)
    except Exception as error:
        raise UserError(format_error(error)) from error
