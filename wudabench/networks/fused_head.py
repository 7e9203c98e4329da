"""A classifier head whose layers after the first are one autograd node on sparse CPU inputs.

On bag-of-words batches those layers take microseconds of arithmetic, so their time as separate
operators is almost all dispatch overhead.
"""

__lazy_modules__ = ["wudabench.networks.cpu_kernels"]

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wudabench.networks.autograd import multiply_inputs, to_array
from wudabench.networks.cpu_kernels import backward_head, forward_head
from wudabench.networks.layers import NORM_EPSILON, BatchNorm, Dropout, Linear, normalise_batch
from wudabench.sparse_rows import Inputs, SparseRows

# The only sequence of layers that the kernels implement.
FUSED_LAYER_TYPES = [Linear, BatchNorm, nn.ReLU, Dropout, Linear]


class Head(nn.Sequential):
    """An `nn.Sequential` that fuses `FUSED_LAYER_TYPES` in training, with equal results."""

    def forward(self, input: Inputs) -> Tensor:
        layers: list[Any] = list(self)
        if not (isinstance(input, SparseRows) and _can_fuse(layers)):
            return super().forward(input)
        first, norm, _, dropout, last = layers
        products = multiply_inputs(input, first.weight)
        random_bytes = dropout.stream.generate_host_bytes(*products.shape[1:])
        parameters = norm.scale, norm.shift, last.weight, last.bias
        return _FusedLayers.apply(
            random_bytes, dropout.threshold, first.bias, products, *parameters
        )


def _can_fuse(layers: list[Any]) -> bool:
    """Return whether the kernels compute what `layers` would, and no hook expects their calls."""
    if list(map(type, layers)) != FUSED_LAYER_TYPES:
        return False
    first, _, _, dropout, _ = layers
    if not (first.weight.is_cpu and dropout.threshold) or torch.is_autocast_enabled("cpu"):
        return False
    return all(
        layer.training
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and not (layer._backward_hooks or layer._backward_pre_hooks)
        for layer in layers
    )


class _FusedLayers(torch.autograd.Function):
    """The first layer's bias is cancelled by batch norm's mean, so its gradient is zero."""

    @staticmethod
    def forward(
        ctx: Any, random_bytes: np.ndarray, threshold: int, first_bias: Tensor, *tensors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        products, *parameters = map(to_array, tensors)
        run_count, sample_count, width = products.shape
        inverse_std = np.empty((run_count, width), np.float32)
        ctx.saved = np.empty_like(products), inverse_std, np.empty_like(products)
        ctx.parameters = tuple(parameters)
        ctx.random_bytes = np.ascontiguousarray(random_bytes)
        ctx.threshold = threshold
        logits = np.empty((run_count, sample_count, parameters[-1].shape[-1]), np.float32)
        forward_head(
            products, ctx.parameters, ctx.random_bytes, threshold, NORM_EPSILON, ctx.saved, logits
        )
        return torch.from_numpy(logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        first_bias_gradient = torch.zeros_like(tensors[1])
        if torch.is_grad_enabled():
            gradients = _compute_differentiable_gradients(ctx, upstream)
            return None, None, first_bias_gradient, *gradients
        arrays = tuple(np.zeros(tensor.shape, np.float32) for tensor in tensors)
        backward_head(to_array(upstream), ctx.parameters, ctx.threshold, ctx.saved, arrays)
        return None, None, first_bias_gradient, *map(torch.from_numpy, arrays)


def _compute_differentiable_gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients from torch operators, for a backward pass with `create_graph=True`."""
    mask = torch.from_numpy(ctx.random_bytes >= ctx.threshold) * (256 / (256 - ctx.threshold))

    def compute_logits(
        products: Tensor, scale: Tensor, shift: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        return ((normalise_batch(products) * scale + shift).relu() * mask) @ weight + bias

    return torch.func.vjp(compute_logits, *ctx.saved_tensors)[1](upstream)
