"""Layers for tensors shaped [run, sample, …]. Each run has separate weights and random numbers."""

__lazy_modules__ = ["wudabench.networks.cpu_kernels"]

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wudabench.networks.autograd import multiply_inputs
from wudabench.networks.cpu_kernels import generate_words
from wudabench.sparse_rows import Inputs, densify
from wudabench.utils.seeding import derive_seed

# Batch norm adds this to the variance.
NORM_EPSILON = 1e-3
# The signed integer type for each element size in bytes.
INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# SplitMix64's increment and (shift, multiplier) rounds (Steele, Lea and Flood 2014), as int64.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))
# The same bits as uint64, for the CPU kernel.
UNSIGNED_STRIDE = np.int64(STRIDE).view(np.uint64)
UNSIGNED_MIXERS = np.array(MIXERS).view(np.uint64)


class RandomStream(nn.Module):
    """A counter-based generator on the device, seeded by `purpose` and each run's key in `keys`.

    A run's numbers depend only on its counter, whatever its cohort or device.
    The counter is a buffer, so checkpoints hold it and a replayed CUDA graph advances it.
    """

    counter: Tensor

    def __init__(self, keys: Sequence[str], purpose: str) -> None:
        super().__init__()
        self.register_buffer("counter", torch.tensor([[derive_seed(key, purpose)] for key in keys]))
        # Not buffers: a copy stays independent even after it loads the original's `state_dict`.
        self.offset = 0
        self.copy_count = 0

    def __deepcopy__(self, memo: dict[int, Any]) -> "RandomStream":
        """Return an independent stream, so that a copied network gets different dropout masks."""
        copy = RandomStream([], "").train(self.training)
        self.copy_count += 1
        copy.counter = self.counter.clone()
        copy.offset = derive_seed(str(self.offset), f"copy/{self.copy_count}") >> 12
        return copy

    def bytes(self, *shape: int) -> Tensor:
        """Return uniform bytes shaped [run, *shape]."""
        if self.counter.is_cpu:
            return torch.from_numpy(self.generate_host_bytes(*shape))
        count = math.prod(shape)
        word_count = -(-count // 8)
        steps = torch.arange(self.offset, self.offset + word_count, device=self.counter.device)
        state = (self.counter + steps).mul_(STRIDE)
        self.counter += word_count
        for shift, multiplier in MIXERS:
            state ^= (state >> shift) & (2 ** (64 - shift) - 1)
            if multiplier != 1:
                state *= multiplier
        return state.view(torch.uint8)[:, :count].unflatten(1, shape)

    def generate_host_bytes(self, *shape: int) -> np.ndarray:
        """Return the values of `bytes` as an array, from one kernel. The counter is on a CPU."""
        count = math.prod(shape)
        counters = self.counter.numpy().view(np.uint64)
        words = np.empty((len(counters), -(-count // 8)), np.uint64)
        generate_words(counters, np.uint64(self.offset), UNSIGNED_STRIDE, UNSIGNED_MIXERS, words)
        return words.view(np.uint8)[:, :count].reshape(len(counters), *shape)

    def uniform(self, *shape: int) -> Tensor:
        """Return uniform numbers in (0, 1), in steps of 1/256, shaped [run, *shape]."""
        return (self.bytes(*shape) + 0.5) / 256


class Linear(nn.Module):
    """A linear layer with the initial `weight` [run, in, out] and `bias` [run, 1, out]."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)

    def forward(self, inputs: Inputs) -> Tensor:
        return multiply_inputs(inputs, self.weight) + self.bias


def normalise_batch(x: Tensor) -> Tensor:
    """Standardise each feature of `x` [run, sample, feature] over the samples, in one operator."""
    return F.layer_norm(x.mT, x.shape[1:2], eps=NORM_EPSILON).mT.contiguous()


class BatchNorm(nn.Module):
    """Batch norm with the initial `scale` [run, 1, feature], and no running averages.

    In evaluation mode it uses the statistics of the last batch within `collect_bn_statistics`.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = nn.Parameter(scale)
        self.shift = nn.Parameter(torch.zeros_like(scale))
        self.register_buffer("mean", torch.zeros_like(scale))
        self.register_buffer("variance", torch.ones_like(scale))
        self.collects_statistics = False

    def forward(self, x: Tensor) -> Tensor:
        if self.collects_statistics:
            self.mean.copy_(x.float().mean(dim=1, keepdim=True))
            self.variance.copy_((x - self.mean).square().mean(dim=1, keepdim=True))
        if self.training:
            normalised = normalise_batch(x)
        else:
            normalised = (x - self.mean) / (self.variance + NORM_EPSILON).sqrt()
        return normalised * self.scale + self.shift


class Dropout(nn.Module):
    """Dropout with masks from `stream`. `rate` is rounded to a multiple of 1/256."""

    def __init__(self, rate: float, stream: RandomStream) -> None:
        super().__init__()
        self.rate = rate
        self.threshold = round(rate * 256)
        self.stream = stream

    @property
    def p(self) -> float:
        """`nn.Dropout`'s name for the rate, which attention layers in a user's trunk read."""
        return self.rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.threshold:
            return x
        draws = self.stream.bytes(x.numel() // len(self.stream.counter))
        mask = draws.to(x.dtype).ge_(self.threshold).mul_(256 / (256 - self.threshold))
        return x * mask.reshape(x.shape)


class PerRun(nn.ModuleList):
    """Applies one of the `torch.nn` `copies` to each run. Convolutions are fastest this way."""

    def __init__(self, copies: Iterable[nn.Module]) -> None:
        super().__init__(copies)

    def forward(self, inputs: Inputs) -> Tensor:
        return torch.stack([copy(x).flatten(1) for copy, x in zip(self, densify(inputs))])


class PoolBeforeReLU(nn.MaxPool2d):
    """3 × 3 max pooling with stride 2. A ReLU must follow: negative maxima may be incorrect."""

    def __init__(self) -> None:
        super().__init__(3, stride=2, ceil_mode=True)

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or not input.is_cpu:
            return super().forward(input)
        # Torch also computes the argmax, which only a gradient needs. It is much faster to skip
        # that and compare the bits as integers, which preserves the order of positive floats.
        bits = input.view(INTEGER_DTYPES[input.element_size()])
        for axis in (2, 3):
            lines = bits.movedim(axis, 0)
            maxima = torch.maximum(lines[:-1:2], lines[1::2])
            third = lines[2::2]
            maxima[: len(third)].clamp_(min=third)
            bits = maxima.movedim(0, axis)
        return bits.view(input.dtype)


class ChannelsLastFlatten(nn.Module):
    """Flattens channels-last images in memory order, which avoids a copy."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1)
