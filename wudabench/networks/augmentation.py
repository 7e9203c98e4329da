"""Image preprocessing and augmentation, on the device, with a random stream per run."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wudabench.networks import crops
from wudabench.networks.layers import RandomStream

# The largest change that "jitter" makes to each linear coefficient of the identity map.
MAX_DISTORTION = 0.2
# The largest translation by "jitter", in coordinates in which the image spans -1 to 1.
MAX_TRANSLATION = 0.15
# The fraction of the image's width that "clutter" overlays on each side.
CLUTTER_WIDTH_FRACTION = 0.45


class Augmentation(nn.Module):
    """Applies `steps` to images [run, sample, channel, height, width], drawing from `stream`.

    The steps are "crop", "flip", "clutter", "standardise", "invert" and "jitter", always in that
    order. In evaluation mode, only "standardise" and any centre crop are applied.

    With a `crop_size`, "crop" is a random resized crop to that side in training, and a centre crop
    otherwise. Without one, it is a random shift that keeps the size.
    """

    def __init__(
        self, steps: Collection[str], stream: RandomStream, crop_size: int | None = None
    ) -> None:
        super().__init__()
        self.steps = steps
        self.stream = stream
        self.crop_size = crop_size

    def forward(self, images: Tensor) -> Tensor:
        run_count, sample_count, channel_count = images.shape[:3]
        images = self._crop_and_flip(images)
        if self.training and "clutter" in self.steps:
            images = _add_clutter(images.contiguous(), self.stream.uniform(2, sample_count) < 0.5)
        x = images.flatten(0, 1).contiguous()
        if "standardise" in self.steps:
            x = x - x.mean(dim=(2, 3), keepdim=True)
            x = x / (x.square().mean(dim=(1, 2, 3), keepdim=True) + 1e-4).sqrt()
        if self.training and "invert" in self.steps:
            signs = (self.stream.uniform(sample_count, channel_count) - 0.5).sign()
            x = x * signs.view(-1, channel_count, 1, 1)
        if self.training and "jitter" in self.steps:
            x = apply_affine_jitter(
                x, 2 * self.stream.uniform(sample_count, 2, 3).flatten(0, 1) - 1
            )
        return x.contiguous(memory_format=torch.channels_last).unflatten(
            0, (run_count, sample_count)
        )

    def _crop_and_flip(self, images: Tensor) -> Tensor:
        crop_size = self.crop_size if "crop" in self.steps else None
        if not self.training:
            return crops.crop_centre(images, crop_size) if crop_size else images
        sample_count = images.shape[1]
        x = images.flatten(0, 1)
        if crop_size:
            extents, centres = crops.draw_crop_boxes(self.stream, sample_count)
            x = crops.resample_boxes(x, extents, centres, crop_size)
        elif "crop" in self.steps:
            x = crops.shift_randomly(x, self.stream.uniform(sample_count, 2).flatten(0, 1))
        if "flip" in self.steps:
            x = crops.flip_randomly(x, self.stream.uniform(sample_count).flatten())
        return x.unflatten(0, images.shape[:2])


def _add_clutter(images: Tensor, mask: Tensor) -> Tensor:
    """Overlay strips of other `images` on the sides that `mask` [run, side, sample] selects."""
    strip_width = round(CLUTTER_WIDTH_FRACTION * images.shape[-1])
    mask = mask[..., None, None, None]
    left = images.roll(1, dims=1)[..., -strip_width:]
    right = images.roll(2, dims=1)[..., :strip_width]
    # Subtract the mean of each strip's inner edge, so that its background adds nothing.
    left = left - left[..., -1:].mean(dim=-2, keepdim=True)
    right = right - right[..., :1].mean(dim=-2, keepdim=True)
    cluttered = images.clone()
    cluttered[..., :strip_width] += mask[:, 0] * left
    cluttered[..., -strip_width:] += mask[:, 1] * right
    return cluttered


def apply_affine_jitter(images: Tensor, noise: Tensor) -> Tensor:
    """Resample `images` through the identity map perturbed by `noise` [image, 2, 3] in (-1, 1)."""
    device = images.device
    y, x = ((2 * torch.arange(size, device=device) + 1) / size - 1 for size in images.shape[2:])
    linear = torch.eye(2, device=device) + MAX_DISTORTION * noise[:, :, :2]
    columns = linear[:, :, 0, None] * x + MAX_TRANSLATION * noise[:, :, 2:]
    grid = columns[:, :, None, :] + (linear[:, :, 1, None] * y)[..., None]
    grid = grid.permute(0, 2, 3, 1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
