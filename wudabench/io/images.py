"""Decoding of images of any bit depth, from files or arrays, to 8-bit RGB."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from wudabench.errors import UserError
from wudabench.utils.cache import hash_file

# The pixel values that map to 0 and to 255.
type IntensityRange = tuple[float, float]
# The range for each pixel type. None selects the decoding of model format 1.
type IntensityRanges = dict[str, IntensityRange] | None

# Maximum number of images sampled to estimate an intensity range.
SAMPLE_IMAGE_COUNT = 200
# Conventional ranges by pixel type. Data takes the first range of which it spans over half.
# The keys are stored in saved models.
STANDARD_RANGES: dict[str, list[IntensityRange]] = {
    "bytes": [(0, 255)],
    "integers": [(0, 65535), (0, 255)],
    "floats": [(0, 1), (0, 255), (-1, 1)],
}
# A transparent image whose visible pixels are all at least this bright is composited on black.
MIN_LIGHT_INTENSITY = 192


@dataclass(frozen=True)
class ImageFiles:
    """Images that are decoded on demand. `paths` is an object array [sample] of `Path`."""

    paths: np.ndarray

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, indices: np.ndarray | slice) -> "ImageFiles":
        return ImageFiles(self.paths[indices])


# An array is [sample, height, width], optionally with a channel axis before or after those two.
type Images = ImageFiles | np.ndarray


def decode_images(images: Images, ranges: IntensityRanges) -> Iterator[Image.Image]:
    """Yield each of `images` as 8-bit RGB, with intensities rescaled from `ranges`."""
    if ranges is None and isinstance(images, ImageFiles):
        return map(_read_image_v1, images.paths)
    if ranges is None and isinstance(images, np.ndarray) and images.dtype.kind in "iu":
        images = images.astype(np.uint8) if images.max() < 256 else images
    return (_convert_to_rgb(pixels, ranges or {}) for pixels in _iterate_arrays(images))


def load_pixels(images: Images, size: int, ranges: IntensityRanges) -> np.ndarray:
    """Decode `images` with `ranges` and resize them to a uint8 array [sample, size, size, 3]."""
    resized = (
        image.resize((size, size), Image.Resampling.BILINEAR)
        for image in decode_images(images, ranges)
    )
    return np.stack([np.asarray(image) for image in resized])


def hash_images(images: Images) -> list[str]:
    """Return the SHA-256 of each of `images`: of its file, or of its array."""
    if isinstance(images, ImageFiles):
        return [hash_file(path) for path in images.paths]
    header = f"{images.dtype}{images.shape[1:]}".encode()
    return [hashlib.sha256(header + image.tobytes()).hexdigest() for image in images]


def find_intensity_ranges(
    source: Images, target: Images
) -> tuple[dict[str, IntensityRange], dict[str, IntensityRange]]:
    """Return the intensity ranges for the `source` images and for the `target` images.

    The domains use the same range, so that brightness stays comparable, unless their values
    differ in order of magnitude.
    """
    source_ranges = _measure_ranges(source)
    target_ranges = _measure_ranges(target)
    for pixel_type in source_ranges.keys() & target_ranges.keys():
        lows, highs = zip(source_ranges[pixel_type], target_ranges[pixel_type])
        if pixel_type == "bytes" or max(highs) - min(lows) <= 4 * np.subtract(highs, lows).min():
            source_ranges[pixel_type] = target_ranges[pixel_type] = min(lows), max(highs)
    source_ranges, target_ranges = (
        {pixel_type: _select_range(pixel_type, *bounds) for pixel_type, bounds in ranges.items()}
        for ranges in (source_ranges, target_ranges)
    )
    return target_ranges | source_ranges, source_ranges | target_ranges


def _measure_ranges(images: Images) -> dict[str, IntensityRange]:
    """Return the observed range of each pixel type, over a sample of the opaque `images`."""
    bounds: dict[str, list[np.ndarray]] = {}
    for pixels in _iterate_arrays(images[:: len(images) // SAMPLE_IMAGE_COUNT + 1]):
        colours, alpha = _split_alpha(pixels)
        finite = colours[np.isfinite(colours)]
        if len(finite) and alpha is None:
            # Above 8 bits, use inner quantiles: a few hot pixels would set the extremes.
            quantiles = [0, 1] if pixels.dtype == np.uint8 else [0.001, 0.999]
            sample = finite[:: len(finite) // 10_000 + 1]
            bounds.setdefault(_get_pixel_type(pixels), []).append(np.quantile(sample, quantiles))
    return {
        pixel_type: (float(np.min(values)), float(np.max(values)))
        for pixel_type, values in bounds.items()
    }


def _select_range(pixel_type: str, low: float, high: float) -> IntensityRange:
    """Return the standard range that matches values in [`low`, `high`], or else those bounds."""
    if pixel_type == "bytes":
        # Segmentation masks and counts have small values, and would be nearly black.
        return (0, high) if 0 < high < 32 else (0, 255)
    for range_min, range_max in STANDARD_RANGES[pixel_type]:
        if range_min <= low and high <= range_max and 2 * (high - low) > range_max - range_min:
            return range_min, range_max
    return (low, high) if high > low else STANDARD_RANGES[pixel_type][0]


def _get_pixel_type(pixels: np.ndarray) -> str:
    if pixels.dtype == np.uint8:
        return "bytes"
    return "floats" if pixels.dtype.kind == "f" else "integers"


def _convert_to_rgb(pixels: np.ndarray, ranges: Mapping[str, IntensityRange]) -> Image.Image:
    colours, alpha = _split_alpha(pixels)
    pixel_type = _get_pixel_type(pixels)
    range_min, range_max = ranges.get(pixel_type, STANDARD_RANGES[pixel_type][0])
    if pixel_type != "bytes":
        colours = np.where(np.isfinite(colours), colours, range_min)
        low, high = float(colours.min()), float(colours.max())
        is_out_of_range = np.mean((colours < range_min) | (colours > range_max)) > 0.5
        if high > low and (is_out_of_range or high - range_min < (range_max - range_min) / 16):
            # The fitted range would make this image blank, so derive one from the image.
            range_min, range_max = _select_range(pixel_type, low, high)
    if (pixel_type, range_min, range_max) != ("bytes", 0, 255):
        gain = 255 / (range_max - range_min)
        colours = ((colours - float(range_min)) * gain).clip(0, 255).round()
    if alpha is not None:
        # A light foreground would be invisible on the default white background.
        is_light = colours[alpha[..., 0] > 0.1].min(initial=255) >= MIN_LIGHT_INTENSITY
        background = 0 if is_light else 255
        colours = (alpha * colours + (1 - alpha) * background).round()
    colours = colours.astype(np.uint8)
    return Image.fromarray(colours if colours.shape[2] == 3 else colours[..., 0]).convert("RGB")


def _split_alpha(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the colour channels, and alpha in [0, 1] or None if it is absent or constant."""
    if pixels.shape[2] in (1, 3):
        return pixels, None
    colours, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == alpha.max():
        return colours, None
    return colours, alpha.astype(np.float32) / alpha.max()


def _iterate_arrays(images: Images) -> Iterator[np.ndarray]:
    """Yield the unscaled pixels of each image as [height, width, channel]."""
    if isinstance(images, ImageFiles):
        return (_move_channels_last(_read_pixels(path), path) for path in images.paths)
    if images.dtype.kind not in "biuf":
        raise UserError(f"an image array must have a numeric dtype, got {images.dtype}")
    images = 255 * images.astype(np.uint8) if images.dtype == bool else images
    return (_move_channels_last(image, "the image array") for image in images)


def _move_channels_last(pixels: np.ndarray, origin: object) -> np.ndarray:
    if pixels.ndim == 2:
        return pixels[..., None]
    if pixels.ndim == 3 and min(pixels.shape[0], pixels.shape[2]) <= 4:
        return pixels if pixels.shape[2] <= 4 else pixels.transpose(1, 2, 0)
    raise UserError(
        f"{origin} has an image of shape {pixels.shape}; at most 4 channels are supported"
    )


def _read_pixels(path: Path) -> np.ndarray:
    try:
        try:
            file = Image.open(path)
        except Image.UnidentifiedImageError:
            if path.suffix.lower() not in (".tif", ".tiff"):
                raise
            return _decode_full_depth(path, "tiff")
        with file:
            if file.format in ("PNG", "TIFF") and len(file.getbands()) > 1 and _is_16_bit(file):
                return _decode_full_depth(path, file.format.lower())
            image = ImageOps.exif_transpose(file)
        if image.mode[0] not in "IF":
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return np.asarray(image)
    except (OSError, SyntaxError, ValueError, RuntimeError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image: {error}") from error


def _is_16_bit(file: Image.Image) -> bool:
    return any(";16" in str(tile.args) for tile in getattr(file, "tile", []))


def _decode_full_depth(path: Path, codec: str) -> np.ndarray:
    """Decode with imagecodecs: Pillow truncates colour to 8 bits and cannot read float colour."""
    import imagecodecs

    return getattr(imagecodecs, f"{codec}_decode")(path.read_bytes())


def _read_image_v1(path: Path) -> Image.Image:
    """Decode `path` as models of format 1 did during training."""
    pixels = _read_pixels(path)
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0, 255) if pixels.dtype.kind == "f" else pixels >> 8).astype(np.uint8)
    image = Image.fromarray(pixels).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
