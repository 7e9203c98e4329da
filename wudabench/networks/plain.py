"""The network factory for plain LightningModules: `torch.nn` layers for one run."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn

from wudabench.networks import layers
from wudabench.networks.augmentation import Augmentation
from wudabench.networks.families import Networks
from wudabench.networks.optim import make_torch_optimiser
from wudabench.networks.pretrained import BackboneParameter
from wudabench.networks.saved import restore_networks
from wudabench.networks.schedules import ProgressSource
from wudabench.networks.views import Views


class TorchNetworks:
    """Converts the parts that `batched`, a factory for one run, builds to `torch.nn` layers.

    The first trunk and head have the same initial weights as in every other method; each later
    call gives new ones. `source_size` and `target_size` are the domains' sample counts.
    """

    def __init__(self, batched: Networks, source_size: int, target_size: int) -> None:
        self._batched = batched
        self._part_counts = Counter[str]()
        self.settings = batched.settings
        self.input_shape = batched.input_shape
        self.classes = batched.classes
        self.source_size = source_size
        self.target_size = target_size
        # The numbers of output features of the trunk and of the encoder.
        self.trunk_width = self.settings.widths[3] if batched.convolutional else batched.body_width
        self.encoder_width = batched.encoder_width

    def trunk(self) -> nn.Sequential:
        """Build a trunk. It is empty in families whose heads take the inputs directly."""
        return self._convert(self._batched.trunk(self._make_name("trunk")))

    def head(self) -> nn.Sequential:
        """Build a head, which maps [sample, trunk_width] to logits [sample, class]."""
        return self._convert(self._batched.head(self._make_name("F1")))

    def encoder_and_classifier(self) -> tuple[nn.Sequential, nn.Sequential]:
        """Build a trunk and a head, split at the features that DAN and DANN adapt."""
        encoder, classifier = self._batched.encoder_and_classifier(
            self._make_name("trunk"), self._make_name("F1")
        )
        return self._convert(encoder), self._convert(classifier)

    def discriminator(self) -> nn.Sequential:
        """Build a discriminator, which maps [sample, encoder_width] to logits [sample, 1]."""
        return self._convert(self._batched.discriminator(self._make_name("discriminator")))

    def views(self) -> Views:
        """Build the weak and strong augmentations of inputs [sample, …]."""
        return self._batched.views(self._make_name("views"), has_run_axis=False)

    def optimiser(
        self, parameters: Iterable[Any], get_progress: ProgressSource | None = None
    ) -> torch.optim.Optimizer:
        """Build the optimiser that the settings select, for `parameters` or parameter groups.

        It applies `schedule`, `weight_decay` and `backbone_lr_scale` itself. `get_progress` returns
        the schedule's completed fraction, which by default follows the optimiser's steps.
        """
        return make_torch_optimiser(parameters, self.settings, get_progress)

    def _make_name(self, part: str) -> str:
        """Return an unused name for a `part`. The name seeds its initial weights."""
        self._part_counts[part] += 1
        count = self._part_counts[part]
        return part if count == 1 else f"{part}/another {count}"

    def _convert(self, batched: nn.Sequential) -> nn.Sequential:
        network = nn.Sequential()
        # The batched convolutions flatten channels last, and `nn.Flatten` channels first, so the
        # inputs of the next linear layer must be permuted.
        needs_permutation = False
        for layer in batched:
            if isinstance(layer, layers.PerRun) and not self._batched.has_custom_body:
                network.extend([_convert_layer(part) for part in cast(nn.Sequential, layer[0])])
                needs_permutation = True
            elif isinstance(layer, layers.PerRun):
                network.extend([_convert_layer(layer[0]), nn.Flatten()])
            else:
                converted = _convert_layer(layer)
                network.append(converted)
                if needs_permutation and isinstance(converted, nn.Linear):
                    by_channel = converted.weight.data.unflatten(1, (-1, self.settings.widths[2]))
                    converted.weight.data = by_channel.mT.flatten(1)
                    needs_permutation = False
        return network


# A checkpoint of a method from `make_method` rebuilds its factory with these.
torch.serialization.add_safe_globals([TorchNetworks, restore_networks])


class _SingleRunAdapter(nn.Module):
    """Applies a `layer` that expects a run axis to inputs that have none."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs[None])[0].contiguous()


def _convert_layer(layer: nn.Module) -> nn.Module:
    """Return the `torch.nn` equivalent of `layer`. A container is converted in place."""
    match layer:
        case layers.Linear():
            linear = nn.Linear(*layer.weight.shape[1:])
            linear.load_state_dict({"weight": layer.weight[0].T, "bias": layer.bias[0, 0]})
            return linear
        case layers.BatchNorm():
            norm = nn.BatchNorm1d(layer.scale.shape[2], layers.NORM_EPSILON)
            norm.weight.data.copy_(layer.scale[0, 0].detach())
            return norm
        case layers.Dropout():
            return nn.Dropout(layer.rate)
        case layers.PoolBeforeReLU():
            return nn.MaxPool2d(layer.kernel_size, layer.stride, ceil_mode=True)
        case layers.ChannelsLastFlatten():
            return nn.Flatten()
        case Augmentation():
            return _SingleRunAdapter(layer)
    for name, child in layer.named_children():
        setattr(layer, name, _convert_layer(child))
    if isinstance(layer, nn.Conv2d) and not isinstance(layer.weight, BackboneParameter):
        layer.weight.data = layer.weight.data.contiguous()
    return layer
