"""A pretrained model as a trunk: loading it, normalising its inputs, and marking its weights."""

__lazy_modules__ = ["wudabench.preprocessing.backbones"]

from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from wudabench.errors import UserError
from wudabench.networks.cpu_convolution import convert_convolutions
from wudabench.networks.modes import uses_bf16
from wudabench.preprocessing.backbone_files import (
    Architecture,
    Backbone,
    find_backbone,
    require_library,
)
from wudabench.preprocessing.backbones import explain_load_errors
from wudabench.recipes.settings import Settings

# The maximum number of images in one forward pass of a fine-tuned trunk, outside training.
INFERENCE_CHUNK_SIZE = 64
# By name, the buffers that `add_input_normalisation` registers, with the values of the identity.
NORMALISATION_BUFFERS = {"wudabench_input_scale": 1.0, "wudabench_input_shift": 0.0}


class BackboneParameter(nn.Parameter):
    """A pretrained weight, which optimisers train at `backbone_lr_scale` times the learning rate.

    The mark is a type because an attribute would not survive `deepcopy`.
    """


class FineTunedBody(nn.Module):
    """Maps images [sample, 3, height, width] to the features of the pretrained `model`.

    `settings` give the precision, so that it is the same in batched methods and plain modules.
    """

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.model = model.to(memory_format=torch.channels_last)
        self.settings = settings
        convert_convolutions(model)
        for weight in model.parameters():
            weight.__class__ = BackboneParameter
        if not settings.backbone_lr_scale:
            model.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Set the training `mode`, except that of batch norm with `freeze_batch_norm`."""
        super().train(mode)
        if self.settings.freeze_batch_norm:
            for layer in self.modules():
                if isinstance(layer, _BatchNorm):
                    layer.eval()
                    layer.momentum = 0  # Excludes it from `collect_bn_statistics` in any mode.
        return self

    def forward(self, images: Tensor) -> Tensor:
        if torch.is_grad_enabled() or any(layer.training for layer in self.modules()):
            return self._compute_features(images)
        chunks = images.split(INFERENCE_CHUNK_SIZE)
        return torch.cat([self._compute_features(chunk) for chunk in chunks])

    def _compute_features(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        device = images.device
        if torch.is_autocast_enabled(device.type) or not uses_bf16(device, self.settings, True):
            return self.model(images)
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            return self.model(images).float()


def has_fine_tuned_body(module: nn.Module) -> bool:
    """Return whether `module` contains a `FineTunedBody`."""
    return any(isinstance(layer, FineTunedBody) for layer in module.modules())


def load_timm_model(name: str, image_size: int) -> nn.Module:
    """Return a new copy of the backbone `name`, without its classifier, for `image_size` pixels."""
    backbone = find_backbone(name)
    return deepcopy(_load_template(backbone, backbone.fingerprint, image_size))


@lru_cache(maxsize=1)
def _load_template(backbone: Backbone, fingerprint: str, image_size: int) -> nn.Module:
    """As part of the cache key, `fingerprint` forces a reload if the files change."""
    architecture = backbone.read_architecture(image_size)
    require_library("timm")
    import timm

    with explain_load_errors(backbone.name):
        return timm.create_model(
            f"local-dir:{backbone.directory}", pretrained=True, **architecture.arguments
        )


def build_timm_model(architecture: Architecture) -> nn.Module:
    """Build `architecture` with random weights. This reads no file and downloads nothing."""
    require_library("timm")
    import timm

    if not timm.is_model(architecture.name):
        raise UserError(
            f"timm {timm.__version__} has no architecture {architecture.name!r}; upgrade timm"
        )
    # `timm.create_model` would also accept arguments that name a pickle to load.
    construct = timm.models.model_entrypoint(architecture.name)
    return construct(pretrained=False, **architecture.arguments)


def add_input_normalisation(body: nn.Module, channel_means: Tensor | None) -> None:
    """Make `body` standardise its inputs as the timm model in it expects, if it has one.

    `body` receives pixels minus `channel_means` [3], divided by 255. None stands for the model's
    own means. A hook does the work, so that the names of `body`'s weights stay the same.
    """
    layers = (layer for layer in body.modules() if hasattr(layer, "pretrained_cfg"))
    config = getattr(next(layers, None), "pretrained_cfg", None)
    if not (isinstance(config, Mapping) and config.get("mean") and config.get("std")):
        return
    mean = torch.tensor(config["mean"], dtype=torch.float32)
    std = torch.tensor(config["std"], dtype=torch.float32)
    input_mean = mean if channel_means is None else channel_means.cpu() / 255
    for name, values in zip(NORMALISATION_BUFFERS, (1 / std, (input_mean - mean) / std)):
        body.register_buffer(name, values.expand(3).reshape(3, 1, 1).clone())
    body.register_forward_pre_hook(_normalise_inputs)


def _normalise_inputs(body: nn.Module, arguments: tuple[Any, ...]) -> Tensor:
    scale, shift = map(body.get_buffer, NORMALISATION_BUFFERS)
    return (arguments[0] * scale).add_(shift)
