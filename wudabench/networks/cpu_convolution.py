"""A convolution whose weight gradient is one matrix product, for small feature maps on a CPU.

In the last stages of a ResNet, oneDNN's weight gradient can take three times as long as the forward
pass. The unfolded input is small there, so a plain product is faster.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The largest output, in pixels, for which unfolding the input costs less than it saves.
MAX_OUTPUT_AREA = 64


class UnfoldingConv2d(nn.Conv2d):
    """An `nn.Conv2d` that differs only in how it computes the weight's gradient on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        output_area = input.shape[-2] * input.shape[-1] / (self.stride[0] * self.stride[1])
        is_cpu_fp32 = input.is_cpu and not torch.is_autocast_enabled("cpu")
        needs_gradient = torch.is_grad_enabled() and self.weight.requires_grad
        if is_cpu_fp32 and needs_gradient and output_area <= MAX_OUTPUT_AREA:
            return _Convolution.apply(input, self.weight, self.stride, self.padding)
        return super().forward(input)


def convert_convolutions(model: nn.Module) -> None:
    """Make each dense, zero-padded `nn.Conv2d` of `model` without a bias an `UnfoldingConv2d`."""
    for layer in model.modules():
        if type(layer) is not nn.Conv2d or layer.bias is not None:
            continue
        has_zero_padding = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        if has_zero_padding and layer.groups == 1 and layer.dilation == (1, 1):
            layer.__class__ = UnfoldingConv2d


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(images, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(images, weight, None, stride, padding)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        images, weight = ctx.saved_tensors
        image_gradient = None
        if ctx.needs_input_grad[0]:
            options = None, ctx.stride, ctx.padding, (1, 1), False, (0, 0), 1, (True, False, False)
            image_gradient, _, _ = torch.ops.aten.convolution_backward(
                upstream, images, weight, *options
            )
        # Channels come last throughout, which is the memory order of all three tensors.
        output_count, input_count, height, width = weight.shape
        top, left = ctx.padding
        padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, left, left, top, top))
        windows = padded.unfold(1, height, ctx.stride[0]).unfold(2, width, ctx.stride[1])
        patches = windows.permute(0, 1, 2, 4, 5, 3).reshape(-1, height * width * input_count)
        product = upstream.permute(0, 2, 3, 1).reshape(-1, output_count).T @ patches
        weight_gradient = product.view(output_count, height, width, input_count).permute(0, 3, 1, 2)
        return image_gradient, weight_gradient, None, None
