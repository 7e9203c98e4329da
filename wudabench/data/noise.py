"""Label noise: synthetic flips, and real noise from human annotations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import scipy.stats

from wudabench.errors import UserError
from wudabench.recipes.tasks import ANNOTATOR_NOISES, Noise

# The maximum numbers of samples and of values that instance-dependent noise projects at a time.
PROJECTION_CHUNK_SIZE = 8192
MAX_PROJECTED_VALUES = 2**27


def inject_label_noise(
    labels: np.ndarray, inputs: Any, class_count: int, noise: Noise, generator: np.random.Generator
) -> np.ndarray:
    """Return a copy of `labels` in which each label is flipped independently.

    With the same generator state, a higher rate flips a superset of the samples that a lower rate
    flips, which reduces the variance of accuracy-against-noise curves.

    Args:
        labels: Class indices, [sample].
        inputs: The samples, [sample, …]. Only instance-dependent noise reads them.
        class_count: The number of classes.
        noise: A synthetic noise, with its rate.
        generator: The source of all random draws.
    """
    noise = noise.label_noise
    uniform_draws = generator.random(len(labels))
    flip_probability: float | np.ndarray = noise.rate
    if noise.type == "I":
        flip_probability, flipped_labels = _draw_instance_dependent_flips(
            labels, inputs, class_count, noise.rate, generator
        )
    else:
        # With two classes the only offset is 1, so pair and symmetric noise coincide.
        offset = 1 if noise.type == "P" else generator.integers(1, class_count, size=len(labels))
        flipped_labels = (labels + offset) % class_count
    return np.where(uniform_draws < flip_probability, flipped_labels, labels)


def _draw_instance_dependent_flips(
    labels: np.ndarray, inputs: Any, class_count: int, rate: float, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's flip probability, and the class that it would flip to.

    Both come from random projections of the sample: the first sets the probability, and the others
    are the logits of the new class.
    """
    feature_count = int(np.prod(inputs.shape[1:]))
    directions = generator.normal(size=(feature_count, class_count + 1))
    chunk_size = min(PROJECTION_CHUNK_SIZE, max(1, MAX_PROJECTED_VALUES // feature_count))
    chunks = (inputs[start : start + chunk_size] for start in range(0, len(labels), chunk_size))
    if inputs.ndim == 4:
        chunks = (np.asarray(chunk) for chunk in chunks)  # Read any memory-mapped images.
    scores = np.concatenate([chunk.reshape(chunk.shape[0], -1) @ directions for chunk in chunks])
    quantiles = np.empty(len(labels))
    for label in np.unique(labels):
        # Rank within each class, so that every class has the same mean rate.
        in_class = labels == label
        quantiles[in_class] = (scipy.stats.rankdata(scores[in_class, 0]) - 0.5) / in_class.sum()
    flip_probability = rate + min(rate, 1 - rate) * (2 * quantiles - 1)
    # Sample from the softmax over the other classes, by the Gumbel-max trick.
    logits = (scores - scores.mean(0))[:, 1:] / (scores.std(0)[1:] + 1e-12)
    logits += generator.gumbel(size=logits.shape)
    logits[np.arange(len(labels)), labels] = -np.inf
    return flip_probability, logits.argmax(1)


@dataclass(frozen=True)
class Annotations:
    """Human labels, at least one for every sample.

    Args:
        sample_indices: The sample of each annotation, [annotation], in ascending order.
        labels: The label of each annotation, [annotation].
        annotator_accuracy: The accuracy of each annotation's annotator, [annotation].
        selected_indices: The samples that are in use, in the order of their split.
        label_sets: The labels [sample] that the data set publishes, by the noise that they define.
    """

    sample_indices: np.ndarray
    labels: np.ndarray
    annotator_accuracy: np.ndarray
    selected_indices: np.ndarray
    label_sets: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def from_arrays(
        cls,
        sample_indices: np.ndarray,
        annotators: Any,
        labels: np.ndarray,
        true_labels: np.ndarray,
    ) -> Self:
        """Build from `sample_indices`, `annotators` and `labels`, each [annotation].

        `true_labels` [sample] gives each annotator's accuracy.
        """
        annotators = np.unique(annotators, return_inverse=True)[1]
        correct_counts = np.bincount(annotators, labels == true_labels[sample_indices])
        accuracy = (correct_counts / np.bincount(annotators))[annotators]
        # This order is independent of the file's order and of the annotators' names.
        order = np.lexsort((np.unique(labels, return_inverse=True)[1], accuracy, sample_indices))
        all_indices = np.arange(len(true_labels))
        return cls(sample_indices[order], labels[order], accuracy[order], all_indices)

    @classmethod
    def from_label_sets(cls, label_sets: Mapping[str, np.ndarray], true_labels: np.ndarray) -> Self:
        """Build from published `label_sets`. Those of `ANNOTATOR_NOISES` are the annotations."""
        labels = np.stack([label_sets[name] for name in ANNOTATOR_NOISES])
        annotators, sample_indices = np.indices(labels.shape).reshape(2, -1)
        annotations = cls.from_arrays(sample_indices, annotators, labels.ravel(), true_labels)
        return replace(annotations, label_sets=label_sets)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return the annotations of the concatenated samples of `parts`."""
        offsets = np.cumsum([0, *(part.sample_indices[-1] + 1 for part in parts)])
        shared_names = set.intersection(*(set(part.label_sets) for part in parts))
        return cls(
            np.concatenate([part.sample_indices + start for part, start in zip(parts, offsets)]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.annotator_accuracy for part in parts]),
            np.concatenate([part.selected_indices + start for part, start in zip(parts, offsets)]),
            {
                name: np.concatenate([part.label_sets[name] for part in parts])
                for name in shared_names
            },
        )

    def encode_labels(self, classes: np.ndarray) -> Self:
        """Replace each label by its index in the sorted `classes`."""
        label_sets = {
            name: np.searchsorted(classes, labels) for name, labels in self.label_sets.items()
        }
        return replace(self, labels=np.searchsorted(classes, self.labels), label_sets=label_sets)

    def take(self, indices: np.ndarray) -> Self:
        """Restrict to the samples at `indices` among those in use, as `Split.take` does."""
        return replace(self, selected_indices=self.selected_indices[indices])

    def select_labels(self, noise_type: str, generator: np.random.Generator) -> np.ndarray:
        """Return one label per sample by the rule `noise_type`. `generator` breaks ties."""
        if noise_type in self.label_sets:
            return self.label_sets[noise_type][self.selected_indices]
        # Each sample takes its annotation of lowest rank.
        ranks: np.ndarray = np.zeros(len(self.sample_indices))
        if noise_type == "worst-voter":
            ranks = self.annotator_accuracy
        elif noise_type == "majority":
            pairs = self.sample_indices * (self.labels.max() + 1) + self.labels
            _, pair_indices, counts = np.unique(pairs, return_inverse=True, return_counts=True)
            ranks = -counts[pair_indices]
        order = np.lexsort((generator.random(len(ranks)), ranks, self.sample_indices))
        first_indices = np.unique(self.sample_indices[order], return_index=True)[1]
        return self.labels[order[first_indices]][self.selected_indices]

    def check_noise_type(self, noise_type: str, domain_name: str) -> None:
        """Raise a `UserError` that names `domain_name` if `noise_type` is undefined here."""
        if noise_type in ANNOTATOR_NOISES and noise_type not in self.label_sets:
            raise UserError(
                f"the noise {noise_type!r} is a label set of cifar10n, which {domain_name!r} "
                "lacks; choose vote, majority or worst-voter"
            )
        if noise_type == "given" and (np.diff(self.sample_indices) == 0).any():
            raise UserError(
                f"the noise 'given' requires one label per sample, but {domain_name!r} has "
                "several labels for a sample; choose vote, majority or worst-voter"
            )
