"""Images that are decoded and resized once, into a file in the cache directory."""

__lazy_modules__ = ["joblib"]

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from wudabench.io.images import Images, IntensityRanges, hash_images, load_pixels
from wudabench.recipes.loader import hash_json
from wudabench.utils.cache import get_cache_directory
from wudabench.utils.filesystem import lock_path, open_atomically

# Increment when images are decoded or resized differently.
PIXEL_REVISION = 1
# Pixels of up to this many bytes are decoded on every use, without a cache file.
MAX_UNCACHED_BYTES = 4 * 2**20
# Pixels of up to this many bytes are read into memory. Larger ones stay in their file.
MAX_IN_MEMORY_BYTES = 256 * 2**20
# The number of images that a thread decodes at a time.
DECODING_CHUNK_SIZE = 32


@dataclass(frozen=True, eq=False)
class MappedImages:
    """A read-only uint8 array [sample, size, size, 3] whose pixels stay in memory-mapped files.

    Selecting samples and `np.concatenate` read nothing. An integer index and `np.asarray` read.

    Args:
        paths: Files of raw pixels.
        locations: [sample, 2], each image's index in `paths` and its index in that file.
        image_size: The side of an image, in pixels.
    """

    paths: tuple[Path, ...]
    locations: np.ndarray
    image_size: int

    ndim = 4
    dtype = np.dtype(np.uint8)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self), self.image_size, self.image_size, 3

    def __len__(self) -> int:
        return len(self.locations)

    def __getitem__(self, indices: Any) -> Any:
        if isinstance(indices, int | np.integer):
            return np.asarray(self[[indices]])[0]
        return replace(self, locations=self.locations[indices, :])

    def copy(self) -> "MappedImages":
        return replace(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pixels = np.empty(self.shape, dtype or self.dtype)
        file_indices, image_indices = self.locations.T
        for file_index in np.unique(file_indices):
            # Each read has its own mapping, as a lasting one would keep every page resident.
            mapped = np.memmap(self.paths[file_index], self.dtype, "r").reshape(-1, *self.shape[1:])
            is_in_file = file_indices == file_index
            pixels[is_in_file] = mapped[image_indices[is_in_file]]
        return pixels

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        joins_samples = function is np.concatenate and len(arguments) == 1 and not keywords
        if joins_samples and all(isinstance(part, MappedImages) for part in arguments[0]):
            return _concatenate_images(arguments[0])
        return function._implementation(*arguments, **keywords)


def _concatenate_images(parts: Sequence[MappedImages]) -> MappedImages:
    sizes = {part.image_size for part in parts}
    if len(sizes) > 1:
        raise ValueError(f"cannot concatenate images of the sizes {sorted(sizes)}")
    paths: list[Path] = []
    locations = []
    for part in parts:
        locations.append(part.locations + np.array([len(paths), 0]))
        paths += part.paths
    return MappedImages(tuple(paths), np.concatenate(locations), sizes.pop())


def load_cached_pixels(images: Images, size: int, ranges: IntensityRanges) -> Any:
    """Return `load_pixels(images, size, ranges)` through the on-disk cache.

    The result is an array or, above `MAX_IN_MEMORY_BYTES`, a `MappedImages`.
    """
    byte_count = math.prod((len(images), size, size, 3))
    if byte_count <= MAX_UNCACHED_BYTES:
        return load_pixels(images, size, ranges)
    key = hash_json([PIXEL_REVISION, size, ranges, hash_images(images)])
    path = get_cache_directory() / "pixels" / f"{key}.rgb"
    # A populated cache may be read-only, so the lock is taken only on a miss.
    if not _has_size(path, byte_count):
        with lock_path(path):
            if not _has_size(path, byte_count):
                _write_pixels(images, size, ranges, path)
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.fromfile(path, np.uint8).reshape(len(images), size, size, 3)
    locations = np.column_stack([np.zeros(len(images), int), np.arange(len(images))])
    return MappedImages((path,), locations, size)


def _write_pixels(images: Images, size: int, ranges: IntensityRanges, path: Path) -> None:
    """Decode `images` into `path` on all cores, which Pillow allows by releasing the GIL."""
    starts = range(0, len(images), DECODING_CHUNK_SIZE)
    thread_count = cpu_count()
    with open_atomically(path) as file, ThreadPoolExecutor(thread_count) as pool:
        for batch in batched(starts, thread_count):
            chunks = [images[start : start + DECODING_CHUNK_SIZE] for start in batch]
            for pixels in pool.map(partial(load_pixels, size=size, ranges=ranges), chunks):
                file.write(pixels.tobytes())


def _has_size(path: Path, byte_count: int) -> bool:
    return path.is_file() and path.stat().st_size == byte_count
