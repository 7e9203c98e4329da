"""Dividing a task's samples into its four splits. The choice depends only on labels and sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wudabench.data.feature_store import get_input_shape
from wudabench.data.noise import Annotations
from wudabench.data.readers import Split
from wudabench.utils.seeding import make_generator

# The maximum number of samples of the source's test split that serve as the held-out split.
MAX_HELD_OUT_SAMPLES = 2000
# The fraction of an unbalanced target that belongs to the first half of the classes.
MAJORITY_FRACTION = 0.8


@dataclass(frozen=True)
class TaskSplits:
    """The four splits of a task. Labels are the true class indices.

    Args:
        source: The source's training samples.
        held_out: Source samples that are not trained on. It may be empty.
        target: The target's training samples.
        test: The samples to score on. It is `target` itself if the target has no test split.
        classes: The number of classes.
        annotations: The human labels of `source`, if there are any.
        held_out_annotations: The human labels of `held_out`, if there are any.
        class_names: The name of each class, by index.
    """

    source: Split
    held_out: Split
    target: Split
    test: Split
    classes: int
    annotations: Annotations | None = None
    held_out_annotations: Annotations | None = None
    class_names: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def splits(self) -> tuple[Split, ...]:
        return self.source, self.held_out, self.target, self.test

    @property
    def input_shape(self) -> tuple[int, ...]:
        return get_input_shape(self.source.x)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes and the input type, which must be equal for runs to share a cohort."""
        sizes = len(self.source.y), len(self.held_out.y), len(self.target.y), self.classes
        return sizes, self.input_shape, type(self.source.x)


def hold_out_samples(
    sources: Sequence[Split], annotations: Annotations | None, holdout: float | None, name: str
) -> tuple[Split, Split, Annotations | None, Annotations | None]:
    """Return a source's training split and held-out split, then the annotations of each.

    Args:
        sources: The source's training split, then any test split.
        annotations: The annotations of the training split.
        holdout: The fraction of the training split to hold out. If None, the test split is used.
        name: The source's name, which seeds the choice.
    """
    train = sources[0]
    if not holdout:
        has_test = len(sources) > 1
        held_out = subsample(sources[1], MAX_HELD_OUT_SAMPLES) if has_test else train.take(slice(0))
        return train, held_out, annotations, None
    order = make_generator(name, "holdout").permutation(len(train.y))
    held_out_count = int(holdout * len(order))
    held_out_indices = order[:held_out_count]
    train_indices = np.sort(order[held_out_count:])
    splits = train.take(train_indices), train.take(held_out_indices)
    if not annotations:
        return *splits, None, None
    return *splits, annotations.take(train_indices), annotations.take(held_out_indices)


def subsample(split: Split, max_samples: int | None) -> Split:
    """Return at most `max_samples` samples in order. The choice depends only on the two sizes."""
    if max_samples is None or len(split.y) <= max_samples:
        return split
    return split.take(np.sort(np.random.default_rng(0).permutation(len(split.y))[:max_samples]))


def subsample_annotations(annotations: Annotations, max_samples: int | None) -> Annotations:
    """Restrict `annotations` to the samples that `subsample` keeps."""
    indices = np.arange(len(annotations.selected_indices))
    return annotations.take(subsample(Split(indices, indices), max_samples).x)


def unbalance_classes(split: Split, class_count: int) -> Split:
    """Subsample the second half of the classes until the first holds `MAJORITY_FRACTION`."""
    minority_indices = np.flatnonzero(split.y >= class_count // 2)
    majority_count = len(split.y) - len(minority_indices)
    kept_count = round(majority_count * (1 - MAJORITY_FRACTION) / MAJORITY_FRACTION)
    dropped_indices = np.random.default_rng(0).permutation(minority_indices)[kept_count:]
    return split.take(np.setdiff1d(np.arange(len(split.y)), dropped_indices))
