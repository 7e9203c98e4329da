"""Training a cohort and scoring its runs, after the first stage if the method has one.

A first stage is a method that trains on the source and replaces its labels with predictions.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from wudabench.data.cohorts import load_cohort
from wudabench.data.datamodule import WudaDataModule
from wudabench.data.splits import load_splits
from wudabench.engine.checkpoint import ResumeMismatchError
from wudabench.engine.metrics import compute_metrics
from wudabench.engine.saved_runs import RunRecord, save_runs
from wudabench.engine.scoring import (
    SilentScoring,
    check_source_learned,
    compute_label_free_scores,
    find_finite_runs,
    get_curves,
    get_test_probabilities,
)
from wudabench.engine.trainer import ProgressTimer, fit_method
from wudabench.methods.building import build_adapter
from wudabench.recipes.methods import ResolvedMethod
from wudabench.recipes.runs import Run
from wudabench.results import LOGGED_PREFIX, ClassCounts
from wudabench.utils.cache import load_cached_arrays, save_cached_arrays
from wudabench.utils.seeding import seed_global_generators

# The fraction of the reported progress that a first stage accounts for.
FIRST_STAGE_FRACTION = 0.25


@dataclass(frozen=True)
class RunMetrics:
    """One run's final scores and per-epoch curves. None replaces a value that is not finite."""

    diverged: bool
    learned_source: bool
    seconds: float
    metrics: dict[str, float | None]
    class_counts: ClassCounts
    scores: dict[str, float | None]
    curves: dict[str, list[float | None]]


@dataclass(frozen=True)
class RunDirectories:
    """Where a cohort writes its files."""

    checkpoints: Path
    # The cache of first-stage results, which methods with the same first stage reuse.
    stages: Path
    # With `--keep`, the file for each run's weights.
    saved_run_paths: list[Path] | None = None


class Relabelling(NamedTuple):
    """The result of a first stage. The field names are stored in the cache files."""

    labels: Tensor  # [run, source sample]
    finite: Tensor  # [run]: whether the run's predictions are finite.
    seconds: Tensor  # [run]


def train_cohort(
    runs: Sequence[Run],
    device: torch.device,
    directories: RunDirectories | None = None,
    report: Callable[[float], None] = lambda fraction: None,
) -> list[RunMetrics]:
    """Train `runs` as one model on `device`, and return the metrics of each.

    Args:
        runs: Runs with the same `setup`, on data of the same shape.
        directories: Where to write checkpoints, first stages and weights. None writes nothing.
        report: Called with the completed fraction of training.
    """
    try:
        return _train_cohort(runs, device, directories, report)
    except ResumeMismatchError:
        assert directories
        for checkpoint_path in directories.checkpoints.glob("*.ckpt"):
            checkpoint_path.unlink()
        return _train_cohort(runs, device, directories, report)


def _train_cohort(
    runs: Sequence[Run],
    device: torch.device,
    directories: RunDirectories | None,
    report: Callable[[float], None],
) -> list[RunMetrics]:
    setup = runs[0].setup
    data, ground_truth = load_cohort(runs)
    noisy_labels = data.source.labels
    is_finite = torch.ones(len(runs), dtype=torch.bool)
    seconds = torch.zeros(len(runs))
    progress_offset = 0.0
    if setup.first_stage:
        relabelling = _load_or_train_first_stage(
            runs, data, device, directories, lambda done: report(FIRST_STAGE_FRACTION * done)
        )
        data.relabel_source(relabelling.labels.long())
        is_finite = relabelling.finite
        seconds = relabelling.seconds
        progress_offset = FIRST_STAGE_FRACTION

    def report_main_stage(fraction: float) -> None:
        report(progress_offset + (1 - progress_offset) * fraction)

    timer = ProgressTimer(device, report_main_stage)
    scoring = SilentScoring(ground_truth)
    method = build_adapter(setup, data)
    checkpoint_path = directories.checkpoints / "method.ckpt" if directories else None
    fit_method(method, data, device, [scoring, timer], checkpoint_path)
    with seed_global_generators(runs[0].random_key, "scoring"):
        probabilities = get_test_probabilities(scoring, method)
        scores = compute_label_free_scores(method, ground_truth, test_probabilities=probabilities)
        is_finite = is_finite & find_finite_runs(method)
        learned_source = check_source_learned(method, ground_truth)
    metrics, class_counts = zip(*map(compute_metrics, probabilities, ground_truth.test_labels))
    seconds = seconds + timer.seconds / len(runs)
    curves = {
        name: torch.stack(curve, dim=1).tolist() for name, curve in get_curves(scoring).items()
    }
    outcomes = [
        RunMetrics(
            diverged=not is_finite[index],
            learned_source=bool(learned_source[index]),
            seconds=round(seconds[index].item(), 3),
            metrics={name: _round_metric(value) for name, value in metrics[index].items()},
            class_counts=class_counts[index],
            scores={name: _round_metric(values[index].item()) for name, values in scores.items()},
            curves={
                name: [_round_metric(value, name) for value in curve[index]]
                for name, curve in curves.items()
            },
        )
        for index in range(len(runs))
    ]
    if directories and directories.saved_run_paths:
        class_names = [load_splits(run).class_names for run in runs]
        fields = class_names, probabilities, noisy_labels, [outcome.curves for outcome in outcomes]
        records = list(map(RunRecord, directories.saved_run_paths, *fields))
        with seed_global_generators(runs[0].random_key, "features"):
            save_runs(method, setup, ground_truth, records)
    return outcomes


def _round_metric(value: float, name: str = "") -> float | None:
    if not math.isfinite(value):
        return None
    # A logged value, such as a learning rate, may have any magnitude.
    return float(f"{value:.6g}") if name.startswith(LOGGED_PREFIX) else round(value, 4)


def train_first_stage(
    setup: ResolvedMethod,
    data: WudaDataModule,
    device: torch.device,
    report: Callable[[float], None],
    checkpoint_path: Path | None = None,
) -> Relabelling:
    """Train the stage `setup` on `data`, and return its predicted labels for the source.

    `report` receives the completed fraction. `device` and `checkpoint_path` go to `fit_method`.
    """
    method = build_adapter(setup, data)
    timer = ProgressTimer(device, report)
    fit_method(method, data, device, [timer], checkpoint_path)
    # This stage predicts only on the source, so it uses the source's batch-norm statistics.
    with seed_global_generators(data.random_keys[0], "scoring"):
        method.update_bn_statistics(data.source)
        labels = method.predict(data.source.rows).argmax(dim=-1).cpu()
    seconds = torch.full((len(labels),), timer.seconds / len(labels))
    return Relabelling(labels.int(), find_finite_runs(method), seconds)


def _load_or_train_first_stage(
    runs: Sequence[Run],
    data: WudaDataModule,
    device: torch.device,
    directories: RunDirectories | None,
    report: Callable[[float], None],
) -> Relabelling:
    stages = [run.get_first_stage() for run in runs]
    if not directories:
        return train_first_stage(stages[0].setup, data, device, report)
    paths = [directories.stages / f"{stage.key}.safetensors" for stage in stages]
    relabelling = _load_relabelling(paths)
    if relabelling is None:
        checkpoint_path = directories.checkpoints / "first-stage.ckpt"
        relabelling = train_first_stage(stages[0].setup, data, device, report, checkpoint_path)
        _save_relabelling(relabelling, paths)
    return relabelling


def _load_relabelling(paths: Sequence[Path]) -> Relabelling | None:
    """Load one file per run from `paths`. Return None if any is missing or corrupt."""
    loaded = [load_cached_arrays(path) for path in paths]
    valid = [arrays for arrays in loaded if arrays]
    if len(valid) < len(paths):
        return None
    fields = (np.stack([arrays[name] for arrays in valid]) for name in Relabelling._fields)
    return Relabelling(*map(torch.from_numpy, fields))


def _save_relabelling(relabelling: Relabelling, paths: Sequence[Path]) -> None:
    for index, path in enumerate(paths):
        arrays = {name: values[index].numpy() for name, values in relabelling._asdict().items()}
        save_cached_arrays(arrays, path)


class FirstStageCallback(Callback):
    """Trains `first_stage`, and relabels the source for the duration of one `Trainer.fit`."""

    def __init__(self, first_stage: ResolvedMethod) -> None:
        self.first_stage = first_stage
        self.original_labels: Tensor | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if stage == "fit":
            data = trainer.datamodule  # type: ignore[attr-defined]
            device = trainer.strategy.root_device
            # The inner Trainer attaches itself to its DataModule, so it receives a copy.
            relabelling = train_first_stage(
                self.first_stage, copy(data), device, lambda fraction: None
            )
            self.original_labels = data.source.labels
            data.relabel_source(relabelling.labels.long())

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        if self.original_labels is not None:
            trainer.datamodule.relabel_source(self.original_labels)  # type: ignore[attr-defined]
            self.original_labels = None

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self.teardown(trainer, module, "fit")


def attach_first_stage(module: LightningModule, first_stage: ResolvedMethod) -> None:
    """Make `module.configure_callbacks` also return a `FirstStageCallback` for `first_stage`."""
    vars(module)["configure_callbacks"] = partial(_configure_callbacks, module, first_stage)


def _configure_callbacks(module: LightningModule, first_stage: ResolvedMethod) -> list[Callback]:
    callbacks = type(module).configure_callbacks(module) or []
    if not isinstance(callbacks, Sequence):
        callbacks = [callbacks]
    return [FirstStageCallback(first_stage), *callbacks]
