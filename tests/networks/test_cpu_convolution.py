"""The unfolded weight gradient, against autograd's."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from wudabench.networks.cpu_convolution import UnfoldingConv2d, convert_convolutions


@pytest.mark.parametrize(
    ("options", "is_converted"),
    [
        ({"kernel_size": 3, "padding": 1}, True),
        ({"kernel_size": 1, "stride": 2}, True),
        ({"kernel_size": (3, 2), "stride": (2, 1), "padding": (2, 0)}, True),
        ({"kernel_size": 3, "groups": 2}, False),
        ({"kernel_size": 3, "dilation": 2}, False),
        ({"kernel_size": 3, "padding": "same"}, False),
        ({"kernel_size": 3, "padding": 1, "padding_mode": "reflect"}, False),
    ],
)
def test_gradients_match_those_of_conv2d(options, is_converted):
    torch.manual_seed(0)
    original = nn.Conv2d(4, 6, bias=False, dtype=torch.float64, **options)
    converted = deepcopy(original)
    convert_convolutions(converted)
    assert isinstance(converted, UnfoldingConv2d) == is_converted
    images = torch.randn(3, 4, 6, 7, dtype=torch.float64, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(layer(images).square().sum(), [images, layer.weight])
        for layer in (converted, original)
    )
    torch.testing.assert_close(actual, expected)
