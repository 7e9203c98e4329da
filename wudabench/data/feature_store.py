"""One copy of a cohort's inputs on the device. A batch is a tensor of indices into it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from wudabench.io.pixel_cache import MappedImages
from wudabench.sparse_rows import DeviceSparse, Inputs, SparseRows

# The number of samples that are copied to the device at a time.
COPY_CHUNK_SIZE = 4096
# The same for images in files, which are large.
MAPPED_CHUNK_SIZE = 256
# The fraction of a GPU's free memory that images may take. If they need more, they stay in files.
GPU_IMAGE_MEMORY_FRACTION = 0.4


class FeatureStore:
    """The concatenation of `parts`, in which an object that is given twice is stored once.

    Each part is an array or sparse matrix [sample, feature], or uint8 images
    [sample, height, width, 3] as an array or a `MappedImages`.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = list({id(part): part for part in parts}.values())
        ends = np.cumsum([part.shape[0] for part in self._parts])
        self._spans = {id(part): (end - part.shape[0], end) for part, end in zip(self._parts, ends)}
        self.size = int(ends[-1])
        self.holds_images = parts[0].ndim == 4
        self.input_shape = get_input_shape(parts[0])
        self._values: Any = None
        self._device: torch.device | None = None
        # Whether `gather` reads from the parts on the host, which a CUDA graph cannot replay.
        self.reads_from_host = False

    def get_indices(self, part: Any) -> Tensor:
        """Return the indices of the samples of `part`, which is one of the stored objects."""
        return torch.arange(*self._spans[id(part)])

    def get_part(self, indices: Tensor) -> Any:
        """Return the host array or sparse matrix that occupies exactly `indices`."""
        span = (int(indices[0]), int(indices[-1]) + 1)
        return next(part for part in self._parts if self._spans[id(part)] == span)

    def move_to(self, device: torch.device) -> None:
        """Concatenate the parts on `device`. `gather` requires this.

        If any are in files, they are copied only to a GPU that has enough free memory.
        """
        if device == self._device:
            return
        self._device = device
        if scipy.sparse.issparse(self._parts[0]):
            matrix = scipy.sparse.vstack(self._parts, format="csr", dtype=np.float32)
            self._values = matrix if device.type == "cpu" else DeviceSparse(matrix, device)
            return
        has_files = any(isinstance(part, MappedImages) for part in self._parts)
        self.reads_from_host = has_files and not self._fits_on_gpu(device)
        if self.reads_from_host:
            self._values = None
            return
        chunk_size = MAPPED_CHUNK_SIZE if has_files else COPY_CHUNK_SIZE
        dtype = torch.uint8 if self.holds_images else torch.float32
        self._values = torch.empty(self.size, *self._parts[0].shape[1:], dtype=dtype, device=device)
        for part in self._parts:
            offset, end = self._spans[id(part)]
            # Copy in chunks, so that the host never holds a second complete copy.
            for start in range(0, end - offset, chunk_size):
                chunk = torch.from_numpy(np.array(part[start : start + chunk_size]))
                self._values[offset + start : offset + start + len(chunk)] = chunk

    def gather(self, indices: Tensor, channel_means: Tensor) -> Inputs:
        """Return the network inputs [run, sample, …] at `indices` [run, sample].

        Images are centred by `channel_means` [run, 3], divided by 255, and shaped
        [run, sample, 3, height, width] in channels-last memory.
        """
        if self.reads_from_host:
            values = self._read_images(indices.flatten().cpu().numpy()).to(self._device)
        elif isinstance(self._values, Tensor):
            values = self._values.index_select(0, indices.flatten())
        else:
            return SparseRows(self._values, indices)
        values = values.unflatten(0, indices.shape)
        if not self.holds_images:
            return values
        # Tile the means along a scanline, because broadcasting over three channels is slow.
        means = channel_means.repeat(1, values.shape[3])[:, None, None]
        scanlines = values.flatten(3).float().sub_(means).div_(255)
        return scanlines.view(values.shape).permute(0, 1, 4, 2, 3)

    def _fits_on_gpu(self, device: torch.device) -> bool:
        if device.type != "cuda":
            return False
        free_bytes = torch.cuda.mem_get_info(device)[0]
        return self.size * math.prod(self.input_shape) <= GPU_IMAGE_MEMORY_FRACTION * free_bytes

    def _read_images(self, indices: np.ndarray) -> Tensor:
        images = np.empty((len(indices), *self._parts[0].shape[1:]), np.uint8)
        for part in self._parts:
            start, end = self._spans[id(part)]
            is_in_part = (start <= indices) & (indices < end)
            images[is_in_part] = np.asarray(part[indices[is_in_part] - start])
        return torch.from_numpy(images)


def get_input_shape(inputs: Any) -> tuple[int, ...]:
    """Return the shape of one sample of `inputs` as a network takes it: channels first."""
    return (inputs.shape[3], *inputs.shape[1:3]) if inputs.ndim == 4 else inputs.shape[1:]


def compute_channel_means(*parts: Any) -> Tensor:
    """Return the mean [3] over all pixels of `parts`, or zeros if they are not images."""
    if parts[0].ndim != 4:
        return torch.zeros(3)
    chunks = (
        np.asarray(part[start : start + MAPPED_CHUNK_SIZE])
        for part in parts
        for start in range(0, len(part), MAPPED_CHUNK_SIZE)
    )
    total = sum(chunk.sum(0, dtype=np.uint32).sum((0, 1), dtype=np.uint64) for chunk in chunks)
    return torch.from_numpy(total / sum(math.prod(part.shape[:3]) for part in parts)).float()
