"""The factory for the network families of docs/protocol.md: a trunk, and heads that share it."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor, nn

from wudabench.errors import UserError
from wudabench.networks.augmentation import Augmentation
from wudabench.networks.crops import crop_centre
from wudabench.networks.fused_head import Head
from wudabench.networks.layers import (
    NORM_EPSILON,
    BatchNorm,
    ChannelsLastFlatten,
    Dropout,
    Linear,
    PerRun,
    PoolBeforeReLU,
    RandomStream,
)
from wudabench.networks.pretrained import (
    FineTunedBody,
    add_input_normalisation,
    build_timm_model,
    load_timm_model,
)
from wudabench.networks.views import Views
from wudabench.preprocessing.backbone_files import Architecture
from wudabench.recipes.loader import ClassReference
from wudabench.recipes.settings import Settings
from wudabench.utils.seeding import derive_seed

# With `initialisation: paper`, the standard deviation of the initial weights.
WEIGHT_SIGMA = 0.01
# The standard deviation of batch norm's initial scales, whose mean is zero.
SCALE_SIGMA = 0.1
# The initial value of the biases.
INITIAL_BIAS = 0.01


class Networks:
    """Builds the parts of a cohort's networks.

    A part's initial weights and dropout masks are seeded by its `name` and the run's key, so every
    method starts from the same trunk and the same F1.

    Args:
        settings: Select the family, the layer widths and the initialisation.
        input_shape: The shape of one sample.
        classes: The number of classes.
        keys: The random key of each run.
        user_trunk: A user-supplied module class that replaces the family's body.
        channel_means: [run, 3], what was subtracted from images. A pretrained body corrects for it.
        architecture: That of a fine-tuned backbone whose weights the caller will load. The
            backbone's files are then not needed.
    """

    def __init__(
        self,
        settings: Settings,
        input_shape: Sequence[int],
        classes: int,
        keys: Sequence[str],
        user_trunk: ClassReference | None = None,
        channel_means: Tensor | None = None,
        architecture: Architecture | None = None,
    ) -> None:
        self.user_trunk = user_trunk
        self.channel_means = channel_means
        self.architecture = architecture
        # Whether a user's trunk or a backbone replaces the family's body.
        self.has_custom_body = bool(user_trunk) or settings.finetune
        self.settings = settings
        self.input_shape = tuple(input_shape)
        self.classes = classes
        self.keys = list(keys)
        self._streams: dict[str, RandomStream] = {}
        self.convolutional = settings.network == "convolutional"
        self.encoder_width = settings.widths[3 if self.convolutional else -1]
        self._takes_images = len(self.input_shape) == 3
        if settings.finetune and not self._takes_images:
            raise UserError(
                f"`finetune: true` needs images, got samples of shape {self.input_shape}"
            )
        self._crop_size = None
        if settings.finetune and "crop" in (settings.augment or ()):
            self._crop_size = settings.image_size
        if not self.has_custom_body and self.convolutional != self._takes_images:
            raise UserError(
                f"`network: {settings.network}` cannot take samples of shape {self.input_shape}; "
                "images need `network: convolutional`, and vectors `shallow` or `deep`"
            )

    def trunk(self, name: str = "trunk") -> nn.Sequential:
        """Build the layers that heads share. The result is empty for vectors, by default."""
        layers: list[nn.Module] = []
        if self.settings.augment and self._takes_images:
            stream = self.stream(f"{name}/augment")
            layers.append(Augmentation(self.settings.augment, stream, self._crop_size))
        if self.convolutional or self.has_custom_body:
            means = [None] * len(self.keys) if self.channel_means is None else self.channel_means
            bodies = (self._build_body(key, name, mean) for key, mean in zip(self.keys, means))
            layers.append(PerRun(bodies))
        if self.convolutional:
            layers += [
                self.dropout(f"{name}/body"),
                self.linear(f"{name}/features", self.body_width, self.settings.widths[3]),
                nn.ReLU(),
                self.dropout(f"{name}/features"),
            ]
        return nn.Sequential(*layers)

    def head(self, name: str, for_target: bool = False) -> nn.Sequential:
        """Build a classifier head: F1 or F2 or, with `for_target`, Ft1 or Ft2."""
        widths = self.settings.widths
        sizes = [*(widths[3:] if self.convolutional else (self.body_width, *widths)), self.classes]
        first_layer, *later_layers = (
            self.linear(f"{name}/{index}", *shape) for index, shape in enumerate(pairwise(sizes))
        )
        target_batch_norm = self.settings.target_batch_norm
        if target_batch_norm is None:
            target_batch_norm = not self.convolutional
        norm = [self.batch_norm(name, sizes[1])] if target_batch_norm or not for_target else []
        return Head(first_layer, *norm, nn.ReLU(), self.dropout(name), *later_layers)

    def encoder_and_classifier(
        self, trunk_name: str = "trunk", head_name: str = "F1"
    ) -> tuple[nn.Sequential, nn.Sequential]:
        """Build a trunk and a head, split at the features that single-network methods adapt."""
        trunk = self.trunk(trunk_name)
        layers = [*trunk, *self.head(head_name)]
        split = {"convolutional": len(trunk) - 1, "shallow": -2, "deep": -1}[self.settings.network]
        return nn.Sequential(*layers[:split]), nn.Sequential(*layers[split:])

    def discriminator(self, name: str = "discriminator", inputs: int = 0) -> nn.Sequential:
        """Build a network that maps `inputs` features to the logit of P(source).

        If `inputs` is 0, it takes the encoder's features.
        """
        size = inputs or self.encoder_width
        width = self.settings.discriminator_width
        if not width:
            return nn.Sequential(self.linear(name, size, 1))
        layers: list[nn.Module] = []
        for part, fan_in in ((f"{name}/0", size), (f"{name}/1", width)):
            layers.append(self.linear(part, fan_in, width))
            if self.settings.discriminator_batch_norm:
                layers.append(self.batch_norm(part, width))
            layers += [nn.ReLU(), self.dropout(part)]
        return nn.Sequential(*layers, self.linear(name, width, 1, sigma=0.3))

    def views(self, name: str = "views", has_run_axis: bool = True) -> Views:
        """Build the weak and strong augmentations of inputs, for consistency training."""
        return Views(self.settings, self.input_shape, self.stream(name), has_run_axis)

    def linear(self, name: str, inputs: int, outputs: int, sigma: float = WEIGHT_SIGMA) -> Linear:
        """Build a linear layer from `inputs` to `outputs` features.

        `sigma` is the standard deviation of its weights with `initialisation: paper`.
        """
        run_count = len(self.keys)
        weight = torch.empty(run_count, inputs, outputs)
        bias = torch.full((run_count, 1, outputs), INITIAL_BIAS)
        for run, generator in enumerate(self._make_generators(name)):
            if self.settings.initialisation == "paper":
                _fill_truncated_normal(weight[run], sigma, generator)
            else:
                for tensor in (weight[run], bias[run]):
                    tensor.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        return Linear(weight, bias)

    def batch_norm(self, name: str, width: int) -> BatchNorm:
        """Build a batch norm layer for `width` features."""
        scale = torch.ones(len(self.keys), 1, width)
        if self.settings.initialisation == "paper":
            for run_scale, generator in zip(scale, self._make_generators(f"{name}/norm")):
                _fill_truncated_normal(run_scale, SCALE_SIGMA, generator)
        return BatchNorm(scale)

    def dropout(self, name: str) -> Dropout:
        """Build a dropout layer at the rate of the setting `dropout`."""
        return Dropout(self.settings.dropout, self.stream(f"{name}/dropout"))

    def stream(self, purpose: str) -> RandomStream:
        """Build a random stream. Each call with the same `purpose` gives different numbers."""
        if purpose in self._streams:
            return deepcopy(self._streams[purpose])
        self._streams[purpose] = RandomStream(self.keys, purpose)
        return self._streams[purpose]

    def _make_generators(self, name: str) -> list[torch.Generator]:
        return [torch.Generator().manual_seed(derive_seed(key, name)) for key in self.keys]

    @cached_property
    def body_width(self) -> int:
        """The number of output features of the body, or of input features if there is no body."""
        if not (self.convolutional or self.has_custom_body):
            return self.input_shape[0]
        probe = torch.zeros(2, *self.input_shape)
        if self._crop_size:
            probe = crop_centre(probe, self._crop_size)
        body = self._build_body("", "probe").eval()
        with torch.no_grad():
            return body(probe)[0].numel()

    def _build_body(self, key: str, name: str, channel_means: Tensor | None = None) -> nn.Module:
        """Build the body of the run with `key`: convolutions, a backbone or the user's trunk."""
        settings = self.settings
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(key, name))
            if self.user_trunk:
                body = self.user_trunk.load()()
            elif self.architecture:
                body = build_timm_model(self.architecture)
            elif settings.finetune:
                body = load_timm_model(str(settings.backbone), settings.image_size)
            else:
                return self._build_convolutions()
        for path, layer in list(body.named_modules()):
            if isinstance(layer, nn.Dropout):
                body.set_submodule(path, Dropout(layer.p, RandomStream([key], f"{name}/{path}")))
        if self._takes_images and "standardise" not in (settings.augment or ()):
            add_input_normalisation(body, channel_means)
        return FineTunedBody(body, settings) if settings.finetune else body

    def _build_convolutions(self) -> nn.Module:
        channels = self.input_shape[0], *self.settings.widths[:3]
        size = self.settings.kernel_size
        convolutions = [
            nn.Conv2d(inputs, outputs, size, padding=size // 2)
            for inputs, outputs in pairwise(channels)
        ]
        norm = nn.BatchNorm2d(channels[-1], eps=NORM_EPSILON)
        if self.settings.initialisation == "paper":
            _fill_truncated_normal(norm.weight, SCALE_SIGMA)
            for convolution in convolutions:
                assert convolution.bias is not None
                _fill_truncated_normal(convolution.weight, WEIGHT_SIGMA)
                nn.init.constant_(convolution.bias, INITIAL_BIAS)
        # ReLU and max pooling commute; pooling first leaves ReLU a quarter of the work.
        pooling = PoolBeforeReLU(), nn.ReLU()
        first, second, third = convolutions
        layers = first, *pooling, second, *pooling, third, nn.ReLU(), norm, ChannelsLastFlatten()
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def _fill_truncated_normal(
    tensor: Tensor, sigma: float, generator: torch.Generator | None = None
) -> None:
    nn.init.trunc_normal_(tensor, std=sigma, a=-2 * sigma, b=2 * sigma, generator=generator)
