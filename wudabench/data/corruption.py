"""Corrupted images, for `F` and `M` noise: a Gaussian blur, then coarse salt-and-pepper noise.

This follows `sp_blur_noise` in RDA's code (Han et al. 2020); docs/data.md lists the departures.
An image's corrupted copy depends on that image alone, so one copy and its features serve every
seed and every rate. A run's seed only selects the images that are replaced.
"""

import hashlib
import io
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter, ImageOps
from tqdm import tqdm

from wudabench.data.partition import TaskSplits
from wudabench.data.pooling import concatenate_inputs, describe_inputs
from wudabench.data.readers import Split
from wudabench.errors import UserError
from wudabench.io.images import (
    ImageFiles,
    Images,
    IntensityRanges,
    decode_images,
    find_intensity_ranges,
)
from wudabench.recipes.loader import hash_json
from wudabench.recipes.runs import CORRUPTION_REVISION
from wudabench.recipes.tasks import Noise
from wudabench.utils.cache import get_cache_directory, hash_file
from wudabench.utils.filesystem import write_atomically
from wudabench.utils.seeding import make_generator

# The length of an image's shorter side, in pixels, at which the parameters below are defined.
REFERENCE_SIZE = 256
# The standard deviation of the blur, in pixels.
BLUR_SIGMA = 8
# The number of grid cells along each side: 4% of `REFERENCE_SIZE`.
GRID_SIZE = 10
# The probability that a cell is replaced by noise.
CELL_PROBABILITY = 0.5


def corrupt_image(image: Image.Image, generator: np.random.Generator) -> Image.Image:
    """Return a corrupted copy of the RGB `image`, with noise from `generator`."""
    sigma = BLUR_SIGMA * min(image.size) / REFERENCE_SIZE
    pixels = np.array(image.filter(ImageFilter.GaussianBlur(sigma)))
    cells = generator.random((GRID_SIZE, GRID_SIZE)) < CELL_PROBABILITY
    mask = np.asarray(Image.fromarray(cells).resize(image.size, Image.Resampling.NEAREST))
    # Each masked pixel gets its own grey level, which is usually near black or near white.
    pixels[mask] = (255 * generator.beta(0.5, 0.5, size=(mask.sum(), 1))).round()
    return Image.fromarray(pixels)


def corrupt_images(images: Images, ranges: IntensityRanges) -> Images:
    """Return an 8-bit RGB corrupted copy of each of `images`, which are decoded with `ranges`.

    The copies of files are JPEG files in the cache. The copies of an array are an array.
    """
    if isinstance(images, ImageFiles):
        interval = 0.1 if sys.stderr.isatty() else 60
        paths = tqdm(images.paths, "Corrupting images", delay=2, mininterval=interval)
        return ImageFiles(np.array([_get_corrupted_file(path, ranges) for path in paths]))
    copies = []
    for image in decode_images(images, ranges):
        generator = make_generator(hashlib.sha256(image.tobytes()).hexdigest(), "corruption")
        copies.append(np.asarray(corrupt_image(image, generator)))
    return np.stack(copies)


def corrupt_toy_features(features: np.ndarray) -> np.ndarray:
    """Replace half of the entries of `features`, a stand-in for images' features, with noise."""
    generator = np.random.default_rng(0)
    is_replaced = generator.random(features.shape) < CELL_PROBABILITY
    noise = generator.normal(scale=features.std(), size=features.shape)
    return np.where(is_replaced, noise, features).astype(features.dtype)


def require_images(inputs: Any, name: str, requirement: str) -> None:
    """Raise a `UserError` that names `requirement` unless `inputs`, of `name`, are images."""
    if not isinstance(inputs, ImageFiles) and inputs.ndim < 3:
        raise UserError(
            f"{requirement} requires images, but got {describe_inputs(inputs)} for {name!r}"
        )


def apply_corruption(
    splits: TaskSplits, corrupted_splits: TaskSplits, noise: Noise, random_key: str
) -> TaskSplits:
    """Replace each source image of `splits` by that of `corrupted_splits` at the rate of `noise`.

    The held-out split is as corrupted as the training split. With the same `random_key`, a higher
    rate replaces a superset of the images that a lower rate replaces.
    """

    def mix_split(clean: Split, corrupted: Split, purpose: str) -> Split:
        draws = make_generator(random_key, purpose).random(len(clean.y))
        is_corrupted = draws < noise.corruption_rate
        if not is_corrupted.any():
            return clean
        return Split(_select_inputs(is_corrupted, corrupted.x, clean.x), clean.y)

    return replace(
        splits,
        source=mix_split(splits.source, corrupted_splits.source, "corruption"),
        held_out=mix_split(splits.held_out, corrupted_splits.held_out, "held-out corruption"),
    )


def _select_inputs(is_corrupted: np.ndarray, corrupted: Any, clean: Any) -> Any:
    """Return the samples of `corrupted` where `is_corrupted` [sample], and elsewhere of `clean`."""
    if isinstance(clean, np.ndarray) and isinstance(corrupted, np.ndarray):
        if (clean.shape, clean.dtype) != (corrupted.shape, corrupted.dtype):
            # These are raw images, which may be grey or have more than 8 bits.
            ranges, _ = find_intensity_ranges(clean, clean)
            clean = np.stack([np.asarray(image) for image in decode_images(clean, ranges)])
        return np.where(is_corrupted.reshape(-1, *[1] * (clean.ndim - 1)), corrupted, clean)
    # Files and memory-mapped images are concatenated without being read.
    both = concatenate_inputs([("clean", clean), ("corrupted", corrupted)])
    return both[np.arange(len(is_corrupted)) + len(is_corrupted) * is_corrupted]


def _get_corrupted_file(path: Path, ranges: IntensityRanges) -> Path:
    """Return the path of the corrupted copy of the image at `path`, writing it if it is absent."""
    content_hash = hash_file(path)
    key = hash_json([CORRUPTION_REVISION, content_hash, ranges])
    corrupted_path = get_cache_directory() / "corrupted" / f"{key}.jpg"
    if not corrupted_path.exists():
        (image,) = decode_images(ImageFiles(np.array([path])), ranges)
        if min(image.size) > REFERENCE_SIZE:
            image = ImageOps.cover(image, (REFERENCE_SIZE, REFERENCE_SIZE))
        content = io.BytesIO()
        corrupt_image(image, make_generator(content_hash, "corruption")).save(content, "jpeg")
        write_atomically(corrupted_path, content.getvalue())
    return corrupted_path
