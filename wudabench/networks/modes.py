"""Context managers that temporarily change the modes of layers, and the choice of precision."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from wudabench.networks.augmentation import Augmentation
from wudabench.networks.layers import BatchNorm, Dropout
from wudabench.recipes.settings import Settings


@contextmanager
def use_eval_mode(*parts: nn.Module) -> Iterator[None]:
    """Put `parts` in evaluation mode, and then restore each layer's previous mode."""
    modes = [(layer, layer.training) for part in parts for layer in part.modules()]
    for part in parts:
        part.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


@contextmanager
def disable_stochastic_layers(network: nn.Module) -> Iterator[None]:
    """Disable dropout and augmentation in `network`. Batch norm keeps its mode."""
    layers = [layer for layer in network.modules() if isinstance(layer, Dropout | Augmentation)]
    with use_eval_mode(*layers):
        yield


@contextmanager
def collect_bn_statistics(network: nn.Module) -> Iterator[None]:
    """Make a forward pass set the statistics of each batch norm in `network` that is not frozen."""
    training_layers = [layer for layer in network.modules() if layer.training]
    batched_norms = [layer for layer in training_layers if isinstance(layer, BatchNorm)]
    torch_momenta = {
        layer: layer.momentum
        for layer in training_layers
        if isinstance(layer, _BatchNorm) and layer.momentum != 0
    }
    with use_eval_mode(network):
        for torch_norm in torch_momenta:
            torch_norm.training = True
            torch_norm.momentum = 1.0
        for batched_norm in batched_norms:
            batched_norm.collects_statistics = True
        try:
            yield
        finally:
            for torch_norm, momentum in torch_momenta.items():
                torch_norm.momentum = momentum
            for batched_norm in batched_norms:
                batched_norm.collects_statistics = False


def get_bn_statistics(network: nn.Module) -> list[Tensor]:
    """Return the buffers that hold the means and variances of the batch norms in `network`."""
    norms = [layer for layer in network.modules() if isinstance(layer, BatchNorm | _BatchNorm)]
    return [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]


@cache
def cpu_has_bf16() -> bool:
    """Return whether oneDNN can use native bf16 instructions. Emulation is slower than fp32."""
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def uses_bf16(device: torch.device, settings: Settings, images: bool) -> bool:
    """Return whether a batched method with `settings` computes in bf16 on `device`.

    Only networks for `images` do: without convolutions, the casts cost more than they save.
    """
    if device.type == "cuda":
        return images and torch.cuda.is_bf16_supported(including_emulation=False)
    return images and bool(settings.cpu_bf16) and cpu_has_bf16()
