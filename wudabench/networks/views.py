"""Weak and strong views of a batch: the random augmentations of consistency training."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wudabench.networks.augmentation import apply_affine_jitter
from wudabench.networks.layers import Dropout, RandomStream
from wudabench.recipes.settings import Settings
from wudabench.sparse_rows import DeviceSparse, Inputs, SparseRows, densify

# The dropout rate of a vector's strong view.
FEATURE_DROPOUT_RATE = 0.5
# The largest change to an image's contrast, as a fraction of it.
MAX_CONTRAST_CHANGE = 0.7
# The largest offset to a colour channel, as a fraction of the range of pixel values.
MAX_CHANNEL_OFFSET = 0.15
# The probability that an image is inverted about its mean.
INVERSION_PROBABILITY = 0.125
# The side of the square that Cutout erases, as a fraction of the image's side.
CUTOUT_FRACTION = 0.35


class Views(nn.Module):
    """Draws views of inputs [run, sample, …]. Each call gives new ones, in any mode.

    View    Images                                          Vectors
    weak    a translation, unless the trunk crops or warps  the inputs
    strong  an affine warp, colour changes and Cutout       dropout on the features

    No view mirrors an image, which would change a digit's class. A task sets `augment: [flip]`.

    Args:
        settings: `augment` says which augmentations the trunk applies itself.
        input_shape: The shape of one sample.
        stream: The source of each run's random numbers.
        has_run_axis: False for a plain LightningModule, whose inputs are [sample, …].
    """

    def __init__(
        self,
        settings: Settings,
        input_shape: Sequence[int],
        stream: RandomStream,
        has_run_axis: bool = True,
    ) -> None:
        super().__init__()
        self.is_image = len(input_shape) == 3
        self.translates = self.is_image and not {"crop", "jitter"} & set(settings.augment or ())
        self.adds_run_axis = not has_run_axis
        self.dropout = Dropout(FEATURE_DROPOUT_RATE, stream)

    def draw_weak(self, inputs: Inputs) -> Inputs:
        """Return a weak view of `inputs`. Sparse inputs stay sparse."""
        if not self.translates:
            return inputs
        images = densify(inputs)
        noise = self._draw_noise(images, 2, 3)
        noise[:, :, :2] = 0
        return self._restore_layout(apply_affine_jitter(images.flatten(0, -4), noise), images)

    def draw_strong(self, inputs: Inputs) -> Inputs:
        """Return a strong view of `inputs`. Sparse inputs stay sparse on a CPU."""
        if isinstance(inputs, SparseRows) and not isinstance(inputs.matrix, DeviceSparse):
            matrix = inputs.matrix[inputs.rows.flatten().numpy()]
            # A dense mask, so that the view is the same on a GPU.
            mask = self.dropout.train()(torch.ones(matrix.shape)).numpy()
            sample_indices = np.arange(len(mask))
            matrix.data *= mask[sample_indices.repeat(np.diff(matrix.indptr)), matrix.indices]
            return SparseRows(matrix, torch.from_numpy(sample_indices).view(inputs.rows.shape))
        inputs = densify(inputs)
        if not self.is_image:
            return self.dropout.train()(inputs)
        images = apply_affine_jitter(inputs.flatten(0, -4), self._draw_noise(inputs, 2, 3))
        contrast, inversion, *cutout_centre = self._draw_noise(inputs, 4, 1, 1, 1).unbind(1)
        offsets = MAX_CHANNEL_OFFSET * self._draw_noise(inputs, images.shape[1], 1, 1)
        signs = (inversion + 1 - 2 * INVERSION_PROBABILITY).sign()
        gains = signs * (1 + MAX_CONTRAST_CHANGE * contrast) * _mask_cutout(images, *cutout_centre)
        means = images.mean(dim=(2, 3), keepdim=True)
        return self._restore_layout((images - means) * gains + (means + offsets), inputs)

    def _draw_noise(self, images: Tensor, *shape: int) -> Tensor:
        """Return uniform numbers in (-1, 1), shaped [run × sample, *shape], for `images`."""
        return 2 * self.dropout.stream.uniform(images.shape[-4], *shape).flatten(0, 1) - 1

    def _restore_layout(self, view: Tensor, images: Tensor) -> Tensor:
        """Give `view` [run × sample, …] the shape of `images`, and their memory format."""
        if self.adds_run_axis:
            return view.contiguous()
        return view.contiguous(memory_format=torch.channels_last).unflatten(0, images.shape[:2])


def _mask_cutout(images: Tensor, centre_y: Tensor, centre_x: Tensor) -> Tensor:
    """Return a mask of `images` that is false in a square. The centres are in (-1, 1)."""
    y, x = ((2 * torch.arange(n, device=images.device) + 1) / n - 1 for n in images.shape[2:])
    is_outside_rows = (y[:, None] - centre_y).abs() > CUTOUT_FRACTION
    return is_outside_rows | ((x - centre_x).abs() > CUTOUT_FRACTION)
