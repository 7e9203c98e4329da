"""The DataModule that every method trains from, and the batches of a plain LightningModule."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from wudabench.data.feature_store import FeatureStore
from wudabench.data.pools import UNLABELLED, Pool
from wudabench.recipes.settings import Settings
from wudabench.sparse_rows import Inputs, SparseRows, densify
from wudabench.utils.seeding import make_generator

# The number of training iterations in one Lightning step of a batched method.
ITERATIONS_PER_STEP = 25
# The number of samples in each batch of `source_inputs` and `target_inputs`.
PASS_BATCH_SIZE = 256
# The number of sparse samples that a plain LightningModule's loader indexes at a time.
SPARSE_BLOCK_SIZE = 1024


class SourceBatch(NamedTuple):
    """`inputs` [sample, …], their noisy `labels`, and `rows`, their indices within the source."""

    inputs: Tensor
    labels: Tensor
    rows: Tensor


class TargetBatch(NamedTuple):
    """`inputs` [sample, …] and `rows`, their indices within the target."""

    inputs: Tensor
    rows: Tensor


class DomainBatch(NamedTuple):
    """One iteration's batch for a plain LightningModule: half `source` and half `target`."""

    source: SourceBatch
    target: TargetBatch


class WudaDataModule(LightningDataModule):
    """A cohort's inputs and its noisy source labels. It holds no other labels.

    `wudabench.data.cohorts.load_cohort` builds one for any task, with its noise injected.

    Args:
        feature_store: The inputs of every run.
        source_indices: The source samples' indices in `feature_store`, [run, sample].
        source_labels: Their noisy labels, [run, sample].
        target_indices: The target samples' indices in `feature_store`, [run, sample].
        channel_means: The means that are subtracted from images, [run, 3].
        classes: The number of classes.
        random_keys: For each run, the string that seeds its generators.
        settings: The settings that the runs share.
    """

    def __init__(
        self,
        feature_store: FeatureStore,
        source_indices: Tensor,
        source_labels: Tensor,
        target_indices: Tensor,
        channel_means: Tensor,
        classes: int,
        random_keys: Sequence[str],
        settings: Settings,
    ) -> None:
        super().__init__()
        self.feature_store = feature_store
        self.channel_means = channel_means
        self.classes = classes
        self.random_keys = list(random_keys)
        self.settings = settings
        target_labels = torch.full_like(target_indices, UNLABELLED)
        self.source = _make_full_pool(source_indices, source_labels, is_source=True)
        self.target = _make_full_pool(target_indices, target_labels, is_source=False)

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of source samples and of target samples."""
        return self.source.rows.shape[1], self.target.rows.shape[1]

    def move_to(self, device: torch.device) -> None:
        """Copy the inputs to `device`. The pools stay on the host."""
        self.feature_store.move_to(device)
        self.channel_means = self.channel_means.to(device)

    def inputs(self, rows: Tensor) -> Inputs:
        """Return the network inputs at the feature store indices `rows` [run, sample]."""
        return self.feature_store.gather(rows.to(self.channel_means.device), self.channel_means)

    def source_inputs(self) -> Iterator[SourceBatch]:
        """Yield every source sample in order, in batches of dense `inputs`, `labels` and `rows`.

        The labels are the noisy ones that training batches have.
        """
        device = self.channel_means.device
        for rows in torch.arange(self.sizes[0]).split(PASS_BATCH_SIZE):
            inputs = self.gather_dense(self.source.rows[:, rows])
            yield SourceBatch(inputs, self.source.labels[0, rows].to(device), rows.to(device))

    def target_inputs(self) -> Iterator[Tensor]:
        """Yield every target input in order, as dense batches for a plain LightningModule."""
        for indices in self.target.rows.split(PASS_BATCH_SIZE, dim=1):
            yield self.gather_dense(indices)

    def gather_dense(self, indices: Tensor) -> Tensor:
        """Return the first run's inputs [sample, …] at feature store `indices` [run, sample]."""
        return densify(self.inputs(indices))[0].contiguous()

    def host_rows(self, run_index: int) -> tuple[Any, Any]:
        """Return copies of run `run_index`'s source and target arrays or sparse matrices."""
        source = self.feature_store.get_part(self.source.rows[run_index])
        target = self.feature_store.get_part(self.target.rows[run_index])
        return source.copy(), target.copy()

    def relabel_source(self, labels: Tensor) -> None:
        """Replace the source's labels with `labels` [run, sample]."""
        self.source = replace(self.source, labels=labels)

    def train_dataloader(self) -> Any:
        """Return a loader of batches or, for a batched method, of each step's iteration count.

        A batched method draws its samples itself when an epoch starts, because a loader that
        prefetched them would serve stale pseudo-labels.
        """
        trainer = self.trainer
        assert trainer
        self.move_to(trainer.strategy.root_device)
        if not getattr(trainer.lightning_module, "has_run_axis", False):
            return DomainBatchLoader(self, lambda: trainer.current_epoch)
        iterations = self.settings.iterations
        starts = range(0, iterations, ITERATIONS_PER_STEP)
        counts: Any = [min(ITERATIONS_PER_STEP, iterations - start) for start in starts]
        # Without a separate generator, the DataLoader would advance the global one.
        return DataLoader(counts, batch_size=None, generator=torch.Generator())

    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        """Return `batch` unchanged: it is built on `device`."""
        return batch


class DomainBatchLoader:
    """Yields one `DomainBatch` of `data` per iteration of the epoch that `get_epoch` returns.

    The samples are those that the batched single-network methods draw for the same task and seed.
    """

    def __init__(self, data: WudaDataModule, get_epoch: Callable[[], int]) -> None:
        self.data = data
        self.get_epoch = get_epoch

    def __len__(self) -> int:
        return self.data.settings.iterations

    def __iter__(self) -> Iterator[DomainBatch]:
        source_batches = self._draw_epoch("source", self.data.source)
        target_batches = self._draw_epoch("target", self.data.target)
        for source, target in zip(source_batches, target_batches):
            source_inputs, labels, source_offsets = source
            target_inputs, _, target_offsets = target
            yield DomainBatch(
                SourceBatch(source_inputs, labels.clone(), source_offsets.clone()),
                TargetBatch(target_inputs, target_offsets.clone()),
            )

    def _draw_epoch(self, domain_name: str, pool: Pool) -> Iterator[tuple[Tensor, ...]]:
        """Return each iteration's inputs, labels and indices within the domain."""
        data = self.data
        generator = make_generator(data.random_keys[0], f"{domain_name}/{self.get_epoch()}")
        batches = pool.draw(len(self), data.settings.batch_size // 2, [generator])
        indices, labels, _ = batches.unbind(1)
        offsets = indices[:, 0] - pool.rows[0, 0]
        device = data.channel_means.device
        return zip(self._gather(indices.to(device)), labels[:, 0].to(device), offsets.to(device))

    def _gather(self, indices: Tensor) -> Iterator[Tensor]:
        """Yield the dense inputs of each batch of `indices` [iteration, 1, sample]."""
        first_inputs = self.data.inputs(indices[0, :, :1])
        if isinstance(first_inputs, SparseRows) and indices.is_cpu:
            return _densify_batches(first_inputs.matrix, indices[:, 0].numpy())
        return map(self.data.gather_dense, indices)


def _densify_batches(matrix: Any, rows: np.ndarray) -> Iterator[Tensor]:
    """Yield the CSR `matrix` at each batch of `rows` [iteration, sample], as a dense tensor.

    SciPy's indexing costs more than a small batch's forward pass, so many batches share one call.
    """
    batch_size = rows.shape[1]
    width = matrix.shape[1]
    block_length = max(1, SPARSE_BLOCK_SIZE // batch_size)
    for start in range(0, len(rows), block_length):
        block = matrix[rows[start : start + block_length].ravel()]
        block.sum_duplicates()
        row_offsets = np.arange(block.shape[0]) % batch_size * width
        positions = np.repeat(row_offsets, np.diff(block.indptr)) + block.indices
        for first, last in pairwise(block.indptr[::batch_size].tolist()):
            batch = np.zeros((batch_size, width), block.dtype)
            batch.put(positions[first:last], block.data[first:last])
            yield torch.from_numpy(batch)


def _make_full_pool(indices: Tensor, labels: Tensor, is_source: bool) -> Pool:
    present = torch.ones_like(indices, dtype=torch.bool)
    return Pool(indices, labels, torch.full_like(present, is_source), present)
