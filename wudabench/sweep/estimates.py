"""Estimating a sweep's duration from stored timings or from a few timed iterations."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

import msgspec
import torch
from pytorch_lightning import Callback, Trainer

from wudabench.data.cohorts import load_cohort
from wudabench.data.datamodule import WudaDataModule
from wudabench.data.splits import load_splits
from wudabench.engine.cuda_graphs import EAGER_ITERATIONS
from wudabench.engine.devices import (
    MAX_GPU_COHORT,
    describe_device,
    estimate_cohort_capacity,
    find_devices,
    open_device,
)
from wudabench.engine.scoring import EPOCH_TARGET_SAMPLE_COUNT
from wudabench.engine.trainer import fit_method, use_single_thread
from wudabench.methods.adapters import MethodAdapter
from wudabench.methods.base import Method
from wudabench.methods.building import build_adapter
from wudabench.methods.inference import PREDICTION_CHUNK_SIZE
from wudabench.recipes.methods import ResolvedMethod
from wudabench.recipes.runs import Run
from wudabench.store import ResultStore
from wudabench.sweep.isolation import call_isolated
from wudabench.sweep.worker import group_by_setup

# Training iterations that a measurement times, after the warm-up.
TIMED_ITERATION_COUNT = 10
# Largest cohort of a measurement, by device type. On a CPU, a larger one would mostly take longer.
MAX_TIMED_COHORT_SIZE = {"cpu": 4, "cuda": MAX_GPU_COHORT}
# The `max_rows` setting during a measurement.
MAX_TIMED_SAMPLE_COUNT = 256


def estimate_seconds(
    runs: Sequence[Run], store: ResultStore, device: str, workers: int | None
) -> float:
    """Return the expected wall-clock time of `runs`, given the options `device` and `workers`.

    Uses the timings in `store` for the same method, settings and hardware, or else a measurement.
    """
    devices = find_devices(device, workers)
    open_device(devices[0])
    hardware = describe_device(devices[0])
    stored_results = [
        result
        for result in store.list_results()
        if result.status == "done" and result.hardware == hardware
    ]
    total_seconds = 0.0
    for group in group_by_setup(runs).values():
        setup = group[0].setup
        # A JSON round trip gives the values the types that they have in a stored result.
        settings = msgspec.json.decode(msgspec.json.encode(setup.settings.as_dict()))
        durations = [
            result.seconds
            for result in stored_results
            if result.method == setup.method.name and result.settings == settings
        ]
        if durations:
            run_seconds = fmean(durations)
        elif setup.has_user_code:
            run_seconds = call_isolated(_measure_run_seconds, group, devices[0])
        else:
            run_seconds = _measure_run_seconds(group, devices[0])
        total_seconds += len(group) * run_seconds
    return total_seconds / min(len(devices), len(runs))


def time_iteration(
    method: MethodAdapter, data: WudaDataModule, device: torch.device, iterations: int
) -> float:
    """Return the seconds per training iteration of `method`'s cohort on `data` and `device`.

    This is the mean over `iterations` iterations of the first epoch, after a warm-up.
    """
    timer_class = _BatchedMethodTimer if isinstance(method, Method) else _PlainModuleTimer
    timer = timer_class(iterations)
    with suppress(_TimingComplete):
        fit_method(method, data, device, [timer])
    return timer.seconds / iterations


def time_prediction(method: MethodAdapter, device: torch.device) -> float:
    """Return the seconds that `method` takes on `device` to predict one sample for each run."""
    method.lightning_module.to(device)
    indices = method.data.target.rows[:, :1].expand(-1, PREDICTION_CHUNK_SIZE)
    durations = []
    for _ in range(2):  # The first call includes kernel selection.
        start_time = time.perf_counter()
        method.predict(indices).cpu()
        durations.append(time.perf_counter() - start_time)
    return min(durations) / PREDICTION_CHUNK_SIZE


class _TimingComplete(Exception):
    """Stops training once the measurement is complete."""


class _IterationTimer(Callback):
    """Measures the `seconds` that `iteration_count` training iterations take."""

    def __init__(self, iteration_count: int) -> None:
        self.iteration_count = iteration_count
        self.seconds = 0.0


class _BatchedMethodTimer(_IterationTimer):
    """For a batched method, which runs many iterations in one Lightning batch."""

    def on_train_batch_start(self, trainer: Trainer, method: Any, *arguments: Any) -> None:
        def run_iteration() -> None:
            method.train_iteration()
            method.cursor.zero_()  # The epoch may be shorter than the measurement.

        method.run_iterations(run_iteration, EAGER_ITERATIONS + 1)
        method.iterations_done.item()  # Synchronises with the device.
        start_time = time.perf_counter()
        method.run_iterations(run_iteration, self.iteration_count)
        method.iterations_done.item()
        self.seconds = time.perf_counter() - start_time
        raise _TimingComplete


class _PlainModuleTimer(_IterationTimer):
    """For a plain LightningModule, which runs one iteration per batch."""

    batch_count = 0

    def on_train_batch_start(self, trainer: Trainer, method: Any, *arguments: Any) -> None:
        batch = arguments[0]
        batch.source.rows.sum().item()  # Synchronises with the device.
        self.batch_count += 1
        if self.batch_count <= EAGER_ITERATIONS:
            self.start_time = time.perf_counter()
        self.seconds = time.perf_counter() - self.start_time
        if self.batch_count == EAGER_ITERATIONS + self.iteration_count:
            raise _TimingComplete


@use_single_thread()
def _measure_run_seconds(group: Sequence[Run], device: torch.device) -> float:
    """Return the seconds of one run of `group`, from a few iterations and a few predictions."""
    run = group[0]
    cohort_size = min(
        len(group), estimate_cohort_capacity(run, device), MAX_TIMED_COHORT_SIZE[device.type]
    )
    small_setup = _limit_sample_count(run.setup)
    seconds = 0.0
    for stage in small_setup.stages:
        cohort = [replace(run, setup=stage, seed=seed) for seed in range(cohort_size)]
        data, _ = load_cohort(cohort)
        method = build_adapter(stage, data)
        epoch_seconds = time_iteration(method, data, device, TIMED_ITERATION_COUNT)
        epoch_seconds *= method.settings.iterations
        if stage is small_setup:  # A first stage is not scored.
            epoch_seconds += time_prediction(method, device) * _count_scored_samples(run)
        seconds += epoch_seconds * method.epochs
    return seconds / cohort_size


def _count_scored_samples(run: Run) -> int:
    """Return how many samples pass through the network for scoring after each epoch."""
    splits = load_splits(run)
    target_size = len(splits.target.y)
    calibration_size = min(run.setup.settings.statistics_rows, target_size)
    label_free_size = min(EPOCH_TARGET_SAMPLE_COUNT, target_size) + len(splits.held_out.y)
    return len(splits.test.y) + label_free_size + 2 * calibration_size


def _limit_sample_count(setup: ResolvedMethod) -> ResolvedMethod:
    """Return `setup` with `max_rows` set to `MAX_TIMED_SAMPLE_COUNT` in every stage."""
    settings = msgspec.structs.replace(setup.settings, max_rows=MAX_TIMED_SAMPLE_COUNT)
    first_stage = setup.first_stage and _limit_sample_count(setup.first_stage)
    return replace(setup, settings=settings, first_stage=first_stage)
