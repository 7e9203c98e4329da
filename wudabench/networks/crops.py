"""Random crops and flips of a batch of images, as one resampling on the device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from wudabench.networks.layers import RandomStream

# The bounds of a random resized crop, which are torchvision's and TLlib's: the smallest fraction
# of the image's area, and the largest ratio of its sides.
MIN_AREA_FRACTION = 0.08
MAX_ASPECT_RATIO = 4 / 3
# The number of boxes that are drawn for an image, of which the first that fits is used.
BOX_ATTEMPT_COUNT = 10
# The largest shift of `shift_randomly`, as a fraction of the side: 4 pixels in 32.
MAX_SHIFT_FRACTION = 1 / 8


def crop_centre(images: Tensor, size: int) -> Tensor:
    """Return the central `size` × `size` pixels of `images` [..., height, width]."""
    top, left = ((side - size) // 2 for side in images.shape[-2:])
    return images[..., top : top + size, left : left + size]


def draw_crop_boxes(stream: RandomStream, count: int) -> tuple[Tensor, Tensor]:
    """Draw `count` boxes for each run, distributed as in torchvision's `RandomResizedCrop`.

    Returns their half extents and their centres, each [run × count, 2] as (x, y), in coordinates
    in which a square image spans -1 to 1.
    """
    area_draws, ratio_draws = stream.uniform(count, BOX_ATTEMPT_COUNT, 2).flatten(0, 1).unbind(2)
    sides = (MIN_AREA_FRACTION + (1 - MIN_AREA_FRACTION) * area_draws).sqrt()
    stretches = ((ratio_draws - 0.5) * math.log(MAX_ASPECT_RATIO)).exp()
    attempts = torch.stack([sides * stretches, sides / stretches], dim=2)
    first_fit = (attempts <= 1).all(dim=2).int().argmax(dim=1)
    extents = attempts.gather(1, first_fit[:, None, None].expand(-1, 1, 2))[:, 0].clamp(max=1)
    centres = (2 * stream.uniform(count, 2).flatten(0, 1) - 1) * (1 - extents)
    return extents, centres


def resample_boxes(images: Tensor, extents: Tensor, centres: Tensor, size: int) -> Tensor:
    """Resize a box of each of `images` [image, channel, height, width] bilinearly to `size`.

    `extents` and `centres` are as in `draw_crop_boxes`.
    """
    steps = (2 * torch.arange(size, device=images.device) + 1) / size - 1
    x, y = (centres[..., None] + extents[..., None] * steps).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=3)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def shift_randomly(images: Tensor, draws: Tensor) -> Tensor:
    """Pad `images` [image, channel, height, width] by reflection, and crop them to their size.

    `draws` [image, 2], uniform in (0, 1), give the vertical and the horizontal offset.
    """
    for axis, axis_draws in zip((2, 3), draws.unbind(1)):
        side = images.shape[axis]
        max_shift = round(MAX_SHIFT_FRACTION * side)
        shifts = (axis_draws * (2 * max_shift + 1)).long() - max_shift
        indices = (shifts[:, None] + torch.arange(side, device=images.device)).abs()
        indices = torch.minimum(indices, 2 * (side - 1) - indices)
        indices = indices[:, None, :, None] if axis == 2 else indices[:, None, None, :]
        images = images.gather(axis, indices.expand_as(images))
    return images


def flip_randomly(images: Tensor, draws: Tensor) -> Tensor:
    """Mirror those `images` [image, channel, height, width] whose `draws` [image] are below 0.5."""
    return torch.where(draws[:, None, None, None] < 0.5, images.flip(3), images)
