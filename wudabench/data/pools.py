"""The sets of samples that a batched method trains on, and the batches drawn from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wudabench.sparse_rows import Inputs

# The label of a sample that has neither a label nor a pseudo-label.
UNLABELLED = -1


class Batch(NamedTuple):
    """One iteration's samples for every run. Each field is [run, sample, …].

    `rows` are the feature store indices of `inputs`. `labels` is `UNLABELLED` for a target sample
    without a pseudo-label. `is_source` marks the samples of the source.
    """

    inputs: Inputs
    rows: Tensor
    labels: Tensor
    is_source: Tensor


@dataclass(frozen=True)
class Pool:
    """A set of samples for each run, as host tensors [run, sample].

    `rows`, `labels` and `is_source` are as in `Batch`. The mask `present` selects the samples that
    can be drawn, so that runs can have different sets in tensors of one shape.
    """

    rows: Tensor
    labels: Tensor
    is_source: Tensor
    present: Tensor

    def __or__(self, other: "Pool") -> "Pool":
        """Concatenate the samples of two pools."""
        field_pairs = zip(vars(self).values(), vars(other).values())
        return Pool(*(torch.cat(pair, dim=1) for pair in field_pairs))

    def select_labelled(self, labels: Tensor) -> "Pool":
        """Return a pool with `labels` [run, sample], of the samples that are not `UNLABELLED`."""
        return Pool(self.rows, labels.cpu(), self.is_source, labels.cpu() != UNLABELLED)

    def where(self, mask: Tensor) -> "Pool":
        """Return a pool of the present samples for which `mask` [run, sample] is true."""
        return Pool(self.rows, self.labels, self.is_source, self.present & mask)

    def sizes(self) -> Tensor:
        """Return the number of present samples, [run, 1]."""
        return self.present.sum(dim=1, keepdim=True)

    def draw(
        self, iterations: int, batch_size: int, generators: Sequence[np.random.Generator]
    ) -> Tensor:
        """Draw `iterations` batches of `batch_size` samples, with one of `generators` per run.

        The result is [iteration, 3, run, sample], where axis 1 is `rows`, `labels`, `is_source`.
        """
        positions_by_run = [
            _draw_batch_indices(np.flatnonzero(present), iterations, batch_size, generator)
            for present, generator in zip(self.present.numpy(), generators)
        ]
        positions = torch.from_numpy(np.stack(positions_by_run))
        fields = [field.gather(1, positions) for field in (self.rows, self.labels, self.is_source)]
        batches = torch.stack(fields).unflatten(2, (iterations, batch_size))
        return batches.permute(2, 0, 1, 3).contiguous()


def _draw_batch_indices(
    candidates: np.ndarray, iterations: int, batch_size: int, generator: np.random.Generator
) -> np.ndarray:
    """Return [iterations * batch_size] of `candidates`: full batches from successive shuffles.

    If there are fewer candidates than `batch_size`, they are sampled with replacement.
    """
    if len(candidates) < batch_size:
        return generator.choice(candidates, iterations * batch_size)
    batches_per_shuffle = len(candidates) // batch_size
    shuffle_count = -(-iterations // batches_per_shuffle)
    shuffles = generator.permuted(np.tile(candidates, (shuffle_count, 1)), axis=1)
    return shuffles[:, : batches_per_shuffle * batch_size].ravel()[: iterations * batch_size]
