"""Crops and flips, against torchvision's and NumPy's."""

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F

from wudabench.networks import crops
from wudabench.networks.augmentation import Augmentation
from wudabench.networks.layers import RandomStream

IMAGES = torch.rand(1, 200, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def make_stream():
    return RandomStream(["run"], "crops")


def test_boxes_are_distributed_as_torchvision_draws_them():
    transforms = pytest.importorskip("torchvision.transforms")
    torch.manual_seed(0)
    image = torch.empty(1, 256, 256)
    draw_box = transforms.RandomResizedCrop.get_params
    boxes = np.array([draw_box(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)]) / 256
    top, left, height, width = boxes.T
    extents, centres = crops.draw_crop_boxes(make_stream(), 4000)
    corners = (1 + centres - extents) / 2
    assert corners.min() >= 0 and (corners + extents).max() <= 1
    pairs = [
        (extents.prod(1), width * height),
        (extents[:, 0] / extents[:, 1], width / height),
        (corners[:, 0], left),
        (corners[:, 1], top),
    ]
    for actual, expected in pairs:
        assert scipy.stats.ks_2samp(actual, expected).statistic < 0.07


def test_resampled_box_matches_a_resized_slice():
    images = IMAGES[0, :1]
    extents, centres = torch.tensor([[0.5, 0.25]]), torch.tensor([[0.25, -0.5]])
    actual = crops.resample_boxes(images, extents, centres, 8)
    expected = F.interpolate(images[..., 2:6, 6:14], 8, mode="bilinear")
    # At the border, the slice has no neighbours to interpolate with.
    torch.testing.assert_close(actual[..., 1:-1, :], expected[..., 1:-1, :])


def test_crop_without_a_size_is_a_window_of_the_padded_image():
    shifted = Augmentation(["crop"], make_stream())(IMAGES)[0].numpy()
    padded = np.pad(IMAGES[0], [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (16, 16), axis=(2, 3))
    is_match = (windows == shifted[:, :, None, None]).all(axis=(1, 4, 5))
    assert (is_match.sum(axis=(1, 2)) == 1).all()
    assert is_match.any(axis=0).all()


def test_flip_mirrors_about_half_of_the_images():
    flipped = Augmentation(["flip"], make_stream())(IMAGES)
    is_mirrored = (flipped == IMAGES.flip(4)).flatten(2).all(2)
    assert (is_mirrored ^ (flipped == IMAGES).flatten(2).all(2)).all()
    assert 70 < is_mirrored.sum() < 130


def test_evaluation_takes_the_centre_crop():
    augmentation = Augmentation(["crop", "flip"], make_stream(), crop_size=14)
    assert augmentation(IMAGES).shape == (1, 200, 3, 14, 14)
    assert torch.equal(augmentation.eval()(IMAGES), IMAGES[..., 1:15, 1:15])
