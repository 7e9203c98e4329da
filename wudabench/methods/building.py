"""Building a LightningModule from a method's recipe."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, get_type_hints

from pytorch_lightning import LightningModule
from torch import Tensor

from wudabench.data.datamodule import WudaDataModule
from wudabench.errors import UserError, make_unknown_name_error
from wudabench.methods.adapters import MethodAdapter, make_adapter
from wudabench.methods.base import UnsupportedMethodError, check_hooks
from wudabench.methods.inference import has_run_axis
from wudabench.networks.families import Networks
from wudabench.networks.plain import TorchNetworks
from wudabench.preprocessing.backbone_files import Architecture
from wudabench.recipes.loader import IN_MEMORY_PREFIX
from wudabench.recipes.methods import ResolvedMethod
from wudabench.recipes.settings import OPTIONAL_SETTINGS, convert
from wudabench.utils.seeding import seed_global_generators


def is_batched(setup: ResolvedMethod) -> bool:
    """Return whether the class of `setup` is a batched method, not a plain LightningModule."""
    return has_run_axis(setup.code.load())


def build_method(setup: ResolvedMethod, data: WudaDataModule) -> Any:
    """Return the LightningModule of `setup`, sized for `data`, for use with a custom Trainer.

    If the method has a first stage, `Trainer.fit` begins by training it and relabelling the source.
    """
    module = _build_stage(setup, data)
    if setup.first_stage:
        from wudabench.engine.cohort_training import attach_first_stage

        attach_first_stage(module, setup.first_stage)
    return module


def build_adapter(setup: ResolvedMethod, data: WudaDataModule) -> MethodAdapter:
    """Return the adapter of `setup` on `data`, without its first stage, which the engine trains."""
    adapter = make_adapter(_build_stage(setup, data), data)
    if setup.method.trainer:
        adapter.trainer_options = setup.method.trainer.non_default_arguments
    return adapter


def _build_stage(setup: ResolvedMethod, data: WudaDataModule) -> LightningModule:
    data.settings = setup.settings  # The stages of one method may have different settings.
    return build_for_shape(
        setup,
        data.feature_store.input_shape,
        data.classes,
        data.random_keys,
        data.sizes,
        data.channel_means,
    )


def build_for_shape(
    setup: ResolvedMethod,
    input_shape: Sequence[int],
    class_count: int,
    random_keys: Sequence[str],
    domain_sizes: tuple[int, int] = (0, 0),
    channel_means: Tensor | None = None,
    architecture: Architecture | None = None,
) -> LightningModule:
    """Return the LightningModule of `setup`, without needing any data.

    Args:
        input_shape: The shape of one sample.
        class_count: The number of classes.
        random_keys: For each run, the key that seeds its initial weights.
        domain_sizes: The source's and the target's sample counts, for a plain LightningModule.
        channel_means, architecture: See `Networks`.
    """
    construct = make_constructor(setup)
    networks = Networks(
        setup.settings,
        input_shape,
        class_count,
        random_keys,
        setup.trunk,
        channel_means,
        architecture,
    )
    if is_batched(setup):
        return construct(networks)
    with seed_global_generators(random_keys[0], "building"):
        return construct(TorchNetworks(networks, *domain_sizes))


def make_constructor(setup: ResolvedMethod) -> Callable[[Any], LightningModule]:
    """Return a function that instantiates the class of `setup` from a network factory."""
    networks_name, arguments = resolve_arguments(setup)
    method_class = setup.code.load()
    parameters = inspect.signature(method_class).parameters
    if networks_name is None:
        return lambda networks: method_class(**arguments)
    is_first = networks_name == next(iter(parameters))
    if is_first and parameters[networks_name].kind is not Parameter.KEYWORD_ONLY:
        return lambda networks: method_class(networks, **arguments)
    return lambda networks: method_class(**arguments | {networks_name: networks})


def resolve_arguments(setup: ResolvedMethod) -> tuple[str | None, dict[str, Any]]:
    """Return the name of the class's parameter for the network factory, and its other arguments.

    Raises `UserError` if the class is unusable, or if `init_args` do not match its annotations.
    """
    recipe = setup.method
    method_class = setup.code.load()
    _check_class(method_class, setup)
    parameters = inspect.signature(method_class).parameters
    networks_name = _find_networks_parameter(method_class, parameters, recipe.init_args)
    accepted_names = [name for name in parameters if name != networks_name]
    accepts_any_name = any(p.kind is Parameter.VAR_KEYWORD for p in parameters.values())
    annotations = _get_annotations(method_class)

    for key in setup.overrides:
        name = key.rpartition(".")[2]
        if name in OPTIONAL_SETTINGS and name in accepted_names and name not in recipe.init_args:
            raise UserError(
                f"{key!r} is ambiguous, as {name!r} is both a setting and a parameter of "
                f"{recipe.name}; list it under `init_args` in the recipe, or rename the parameter"
            )

    arguments = {}
    for name, value in recipe.init_args.items():
        if name not in accepted_names and not accepts_any_name:
            raise make_unknown_name_error(f"argument of {recipe.name}", name, accepted_names)
        arguments[name] = convert(value, annotations.get(name, Any), f"{recipe.name}'s {name!r}")
    return networks_name, arguments


def _find_networks_parameter(
    method_class: Any, parameters: Mapping[str, Parameter], init_args: Mapping[str, Any]
) -> str | None:
    """Return the name of the parameter that takes the network factory.

    It is `networks`, or else the first parameter if nothing else gives that a value. A module that
    builds all its layers itself needs none.
    """
    if "networks" in parameters:
        return "networks"
    first = next(iter(parameters.values()), None)
    if first is None or first.name in init_args:
        return None
    is_required = first.default is Parameter.empty and first.kind is not Parameter.VAR_KEYWORD
    defines_init = method_class.__init__ is not LightningModule.__init__
    return first.name if is_required and defines_init else None


def _check_class(method_class: Any, setup: ResolvedMethod) -> None:
    class_path = setup.method.class_path.removeprefix(IN_MEMORY_PREFIX)
    if not (inspect.isclass(method_class) and issubclass(method_class, LightningModule)):
        advice = ""
        bases = getattr(method_class, "__mro__", ())
        if any(base.__module__.startswith("lightning.") for base in bases):
            advice = "; import it from pytorch_lightning, not from lightning"
        raise UserError(f"{class_path} is not a LightningModule{advice}")
    if is_batched(setup):
        check_hooks(method_class)
        if setup.method.trainer:
            raise UnsupportedMethodError(
                setup.method.name, "sets `trainer` options, such as gradient clipping"
            )
    for name in ("forward", "training_step", "configure_optimizers"):
        if getattr(method_class, name) is getattr(LightningModule, name):
            raise UserError(f"{class_path} must define `{name}`")


def _get_annotations(method_class: type) -> dict[str, Any]:
    try:
        return get_type_hints(method_class.__init__)  # type: ignore[misc]
    except NameError:  # An annotation uses a name that is imported only for type checkers.
        return {}
