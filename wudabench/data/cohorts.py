"""Loading a cohort's data: the DataModule that a method trains on, and the hidden ground truth.

A cohort is a group of runs that are trained as one batched model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from wudabench.data.datamodule import WudaDataModule
from wudabench.data.feature_store import FeatureStore, compute_channel_means
from wudabench.data.noise import inject_label_noise
from wudabench.data.pools import UNLABELLED
from wudabench.data.splits import TaskSplits, load_splits
from wudabench.recipes.runs import Run
from wudabench.utils.seeding import make_generator


@dataclass(frozen=True)
class GroundTruth:
    """The labels and samples that are used for scoring only.

    Tensors are [run, sample]. Shorter runs are padded with `UNLABELLED`. Indices refer to the
    cohort's `FeatureStore`.
    """

    source_labels: Tensor
    target_labels: Tensor
    test_indices: Tensor
    test_labels: Tensor
    # Source samples that are not trained on, with labels as noisy as the training labels.
    held_out_indices: Tensor
    held_out_labels: Tensor


def load_cohort(runs: Sequence[Run]) -> tuple[WudaDataModule, GroundTruth]:
    """Load the data of `runs`, which must share their settings and their splits' shapes."""
    return assemble_cohort(runs, [load_splits(run) for run in runs])


def assemble_cohort(
    runs: Sequence[Run], task_splits: Sequence[TaskSplits]
) -> tuple[WudaDataModule, GroundTruth]:
    """Stack `task_splits`, one for each of `runs`, and apply each run's label noise."""
    store = FeatureStore([split.x for task in task_splits for split in task.splits])
    sources, held_outs, targets, tests = zip(*(task.splits for task in task_splits))
    unique_tasks = {id(task): task for task in task_splits}
    channel_means = {
        key: compute_channel_means(task.source.x, task.target.x)
        for key, task in unique_tasks.items()
    }

    def stack_indices(inputs: Iterable[object]) -> Tensor:
        return pad_sequence([store.get_indices(x) for x in inputs], batch_first=True)

    def stack_noisy_labels(held_out: bool) -> Tensor:
        return _stack_labels(
            _draw_noisy_labels(run, task, held_out) for run, task in zip(runs, task_splits)
        )

    data = WudaDataModule(
        store,
        source_indices=stack_indices(split.x for split in sources),
        source_labels=stack_noisy_labels(held_out=False),
        target_indices=stack_indices(split.x for split in targets),
        channel_means=torch.stack([channel_means[id(task)] for task in task_splits]),
        classes=task_splits[0].classes,
        random_keys=[run.random_key for run in runs],
        settings=runs[0].setup.settings,
    )
    ground_truth = GroundTruth(
        source_labels=_stack_labels(split.y for split in sources),
        target_labels=_stack_labels(split.y for split in targets),
        test_indices=stack_indices(split.x for split in tests),
        test_labels=_stack_labels(split.y for split in tests),
        held_out_indices=stack_indices(split.x for split in held_outs),
        held_out_labels=stack_noisy_labels(held_out=True),
    )
    return data, ground_truth


def _stack_labels(labels_by_run: Iterable[np.ndarray]) -> Tensor:
    tensors = [torch.from_numpy(labels) for labels in labels_by_run]
    return pad_sequence(tensors, batch_first=True, padding_value=UNLABELLED)


def _draw_noisy_labels(run: Run, task: TaskSplits, held_out: bool) -> np.ndarray:
    """Return the noisy labels of the source's training split, or of its held-out split."""
    inputs, labels = task.held_out if held_out else task.source
    generator = make_generator(run.random_key, "held-out noise" if held_out else "noise")
    if not run.noise.is_real:
        if not len(labels):
            return labels
        return inject_label_noise(labels, inputs, task.classes, run.noise, generator)
    annotations = task.held_out_annotations if held_out else task.annotations
    if not annotations:
        # A test split has no annotations, and its true labels must not replace them.
        return np.full_like(labels, UNLABELLED)
    return annotations.select_labels(run.noise.type, generator)
