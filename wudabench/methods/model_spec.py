"""Extracts one run's network from its cohort, and rebuilds it from a saved specification."""

__lazy_modules__ = [
    "torch",
    "wudabench.data.datamodule",
    "wudabench.methods.building",
    "wudabench.methods.inference",
    "wudabench.networks.families",
    "wudabench.networks.layers",
    "wudabench.networks.pretrained",
]

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace
from torch import Tensor, nn

from wudabench.data.datamodule import WudaDataModule
from wudabench.errors import UserError
from wudabench.methods.building import build_for_shape
from wudabench.methods.inference import Predictor, TrainedNetwork, build_reported_head, has_run_axis
from wudabench.networks.families import Networks
from wudabench.networks.layers import PerRun
from wudabench.networks.pretrained import NORMALISATION_BUFFERS
from wudabench.preprocessing.backbone_files import Architecture, find_backbone
from wudabench.recipes.loader import resolve_class_path, snapshot_class
from wudabench.recipes.methods import ResolvedMethod, get_built_in_methods, load_method
from wudabench.recipes.settings import Count, make_settings


class ModelSpec(msgspec.Struct, kw_only=True):
    """Everything but the tensors of a saved network. No name in it is ever imported.

    Attributes:
        method: The recipe's name.
        user_class_identities: The hashes of the user-supplied method and trunk classes.
        init_args: The arguments of the method's constructor.
        settings: The training settings, with `trunk` set to None.
        input_shape: The shape of one sample.
        domain_sizes: The numbers of source and target samples.
        architecture: That of a fine-tuned backbone, so that its files are not needed again.
    """

    method: str
    user_class_identities: list[str] = msgspec.field(name="own_code")
    init_args: dict[str, Any]
    settings: dict[str, Any]
    input_shape: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
    domain_sizes: tuple[int, int] = (0, 0)
    architecture: Architecture | None = None

    def setup(self, recipe: str | type | None, trunk: str | None) -> ResolvedMethod:
        """Resolve the method, and check that its code is what the model was fitted with.

        A user-supplied method requires its `recipe`, and a user-supplied `trunk` its class path.
        """
        if not recipe and self.method not in get_built_in_methods():
            raise UserError(
                f"the model uses the custom method {self.method!r}; pass its recipe with --method"
            )
        method = replace(load_method(recipe or self.method), init_args=self.init_args)
        recipe_settings = method.get_settings(images=len(self.input_shape) == 3)
        trunk = resolve_class_path(trunk, Path.cwd()) if trunk else recipe_settings.get("trunk")
        if self.settings.get("finetune") and not (trunk or self.architecture):
            raise UserError(
                "the model has a custom trunk, which is not saved in it; "
                "pass the same --set trunk=… as for training"
            )
        settings = make_settings(self.settings | {"trunk": trunk})
        setup = ResolvedMethod(
            method,
            settings,
            snapshot_class(method.class_path),
            snapshot_class(trunk) if trunk else None,
        )
        if len(setup.user_class_identities) < len(self.user_class_identities):
            raise UserError(
                f"the model (method {self.method!r}) uses custom code, which is not saved in it; "
                "pass the same --method or --set trunk=… as for training"
            )
        # Up to model format 5, a class's identity did not cover the modules that it imports.
        file_identities = [code.file_identity for code in setup.user_classes]
        if method.name != self.method or self.user_class_identities not in (
            setup.user_class_identities,
            file_identities,
        ):
            arguments = " or ".join(str(argument) for argument in (recipe, trunk) if argument)
            raise UserError(
                f"{arguments} differs in name or source code from what the model (method "
                f"{self.method!r}) was fitted with; pass the version used for training"
            )
        return setup

    def network(
        self,
        setup: ResolvedMethod,
        classes: int,
        weights: Mapping[str, Tensor],
        channel_means: Tensor,
    ) -> TrainedNetwork:
        """Rebuild the method's complete module.

        Args:
            setup: The result of `self.setup`.
            classes: The number of classes.
            weights: The result of `extract_run_weights`.
            channel_means: The means that are subtracted from image channels.
        """
        module = build_for_shape(setup, self.input_shape, classes, [""], self.domain_sizes)
        return _load_weights(module, setup, weights, channel_means)

    def predictor(
        self,
        setup: ResolvedMethod,
        classes: int,
        weights: Mapping[str, Tensor],
        channel_means: Tensor,
    ) -> TrainedNetwork:
        """Like `network`, but build only the layers that prediction needs, where possible."""
        networks = Networks(
            setup.settings,
            self.input_shape,
            classes,
            [""],
            setup.trunk,
            architecture=self.architecture,
        )
        head = build_reported_head(setup.code, networks)
        if head is not None:
            return _load_weights(head, setup, weights, channel_means)
        return self.network(setup, classes, weights, channel_means)


def _load_weights(
    module: Predictor, setup: ResolvedMethod, weights: Mapping[str, Tensor], channel_means: Tensor
) -> TrainedNetwork:
    state = module.state_dict()
    for name, tensor in state.items():
        identity = NORMALISATION_BUFFERS.get(name.rpartition(".")[2])
        if identity is not None and name not in weights and not setup.settings.finetune:
            # Up to model format 6, a user's timm trunk was trained on unnormalised inputs.
            state[name] = tensor.new_full(tensor.shape, identity)
        else:
            state[name] = weights[name]
    module.load_state_dict(dict(state))
    return TrainedNetwork(module.eval(), setup.settings, channel_means.cpu())


def make_model_spec(setup: ResolvedMethod, data: WudaDataModule) -> ModelSpec:
    """Return the specification of the network that `setup` builds for `data`."""
    settings = setup.settings
    architecture = None
    if settings.finetune and settings.backbone:
        architecture = find_backbone(settings.backbone).read_architecture(settings.image_size)
    return ModelSpec(
        method=setup.method.name,
        user_class_identities=setup.user_class_identities,
        init_args=setup.method.init_args,
        settings=settings.as_dict() | {"trunk": None},
        input_shape=data.feature_store.input_shape,
        domain_sizes=data.sizes,
        architecture=architecture,
    )


def extract_run_weights(module: nn.Module, run: int, runs: int) -> dict[str, Tensor]:
    """Return a CPU copy of the state of `run`, one of `runs` in `module`, as a cohort of one."""
    state = {
        name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)
    }
    if has_run_axis(module):
        per_run_modules = {
            f"{path}.": part for path, part in module.named_modules() if isinstance(part, PerRun)
        }
        state = {
            name: tensor[run : run + 1] if tensor.shape[:1] == (runs,) else tensor
            for name, tensor in state.items()
            if not name.startswith(tuple(per_run_modules))
        }
        for prefix, copies in per_run_modules.items():
            state |= copies[run].state_dict(prefix=f"{prefix}0.")
    return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
