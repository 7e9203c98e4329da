"""Sparse network inputs, on a CPU and on a GPU."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

# On a GPU a batch is gathered fastest from a dense copy, so one is kept up to this size: 1 GB.
MAX_DENSE_CELLS = 2**28


class DeviceSparse:
    """A copy of the CSR `matrix` on a GPU `device`."""

    def __init__(self, matrix: scipy.sparse.csr_matrix, device: torch.device) -> None:
        height, self.width = matrix.shape
        self.starts = torch.from_numpy(matrix.indptr).to(device, torch.long)
        # One extra zero entry is used to pad every row to the length of the longest.
        self.columns = torch.from_numpy(np.append(matrix.indices, np.int32(0))).to(device)
        self.values = torch.from_numpy(np.append(matrix.data, np.float32(0))).float().to(device)
        self.entry_offsets = torch.arange(int(np.diff(matrix.indptr).max()), device=device)
        self.dense_copy: Tensor | None = None
        if height * self.width <= MAX_DENSE_CELLS:
            chunks = torch.arange(height, device=device).split(1024)
            self.dense_copy = torch.cat([self.dense(chunk) for chunk in chunks])

    def dense(self, rows: Tensor) -> Tensor:
        """Return the `rows` as a dense tensor. Shapes are fixed, so a CUDA graph can replay it."""
        if self.dense_copy is not None:
            return self.dense_copy.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        entries = self.starts[rows][..., None] + self.entry_offsets
        entries = entries.where(entries < self.starts[rows + 1][..., None], len(self.values) - 1)
        batch = self.values.new_zeros(*rows.shape, self.width)
        return batch.scatter_add_(-1, self.columns[entries].long(), self.values[entries])


@dataclass(frozen=True)
class SparseRows:
    """The rows of a CSR `matrix` at the indices `rows` [run, sample].

    `Linear` accepts them directly. Other layers require the result of `dense`.
    """

    matrix: scipy.sparse.csr_matrix | DeviceSparse
    rows: Tensor

    def dense(self) -> Tensor:
        """Return the rows as a dense tensor [run, sample, feature]."""
        if isinstance(self.matrix, DeviceSparse):
            return self._dense_on_device
        values = self.matrix[self.rows.flatten().numpy()].toarray()
        return torch.from_numpy(values).view(*self.rows.shape, -1)

    @cached_property
    def _dense_on_device(self) -> Tensor:
        """Cached, because the gradient of every head requires it."""
        return self.matrix.dense(self.rows)


Inputs = Tensor | SparseRows


def densify(inputs: Inputs) -> Tensor:
    """Return `inputs` as a dense tensor."""
    return inputs.dense() if isinstance(inputs, SparseRows) else inputs
