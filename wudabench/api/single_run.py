"""`make_datamodule` and `make_method`: ordinary Lightning objects for one run."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.trainer.states import TrainerFn

from wudabench.api.arguments import (
    MethodName,
    Name,
    Seed,
    parse_integer,
    parse_methods,
    parse_name,
    parse_settings,
)
from wudabench.api.callbacks import EvaluationCallback, FitCallback, evaluate_batch
from wudabench.api.checkpoints import make_hyperparameters, save_scoring_state
from wudabench.api.datamodule import RunDataModule
from wudabench.engine.cuda_graphs import CudaGraphRunner
from wudabench.errors import UserError, make_unknown_name_error
from wudabench.methods.base import Method
from wudabench.methods.building import build_adapter
from wudabench.networks.plain import TorchNetworks
from wudabench.recipes.methods import ResolvedMethod, check_overrides, load_method, resolve_method
from wudabench.recipes.runs import expand_grid
from wudabench.recipes.settings import SETTINGS

# The method whose recipe changes no setting, and so gives a task's own data.
DEFAULT_METHOD = "source-only"
# The attribute in which a module from `make_method` holds its `ResolvedMethod`.
SETUP_ATTRIBUTE = "_wudabench_setup"


def make_datamodule(
    task: Name,
    noise: str | None = None,
    seed: int = 0,
    profile: str = "quick",
    *,
    settings: Mapping[str, Any] | None = None,
) -> RunDataModule:
    """Return the LightningDataModule of one run, with its label noise injected.

    Args:
        task: A task's name, such as "books-dvd", or the path of a recipe with one task.
        noise: A noise's name, such as "S20" or "none". By default, the task's first.
        seed: Seeds the noise, the initial weights and the batches.
        profile: "smoke", "quick", "standard" or "paper".
        settings: Overrides of the task's settings for every method, such as `{"epochs": 5}`.

    Raises:
        UserError: An argument is invalid, or a data set is missing.
    """
    overrides = parse_settings(settings)
    for name in overrides:
        if name not in SETTINGS:
            error = make_unknown_name_error("setting", name, SETTINGS)
            raise UserError(f"{error} (pass a method's arguments to make_method)")
    runs = expand_grid(
        [parse_name("task", task)],
        [DEFAULT_METHOD],
        parse_name("profile", profile),
        None if noise is None else [parse_name("noise", noise)],
        [parse_integer("seed", seed, Seed)],
        overrides,
    )
    task_names = list(dict.fromkeys(run.task.name for run in runs))
    if len(task_names) > 1:
        raise UserError(f"`task` must be one task, but {task!r} has {', '.join(task_names)}")
    return RunDataModule(runs[0], overrides, _prepare_trainer)


def make_method(
    method: MethodName, datamodule: RunDataModule, *, settings: Mapping[str, Any] | None = None
) -> LightningModule:
    """Return the untrained LightningModule of `method`, sized and seeded for `datamodule`.

    With any single-device `Trainer` it gives the result that a sweep stores for the same run:

    - `fit` trains any first stage, and then the module for its `epochs`, which is the default and
      the upper limit of `max_epochs`. After each epoch it logs the scores of `validate`.
    - `validate` returns `target_information` and, if the source has held-out samples,
      `noisy_source_accuracy`. Neither uses a target label, so a checkpoint may be selected on them.
    - `test` returns `accuracy`, `balanced_accuracy`, `macro_f1` and `ece`, in percent.
    - `predict`, like calling the module on inputs [sample, …], returns logits [sample, class].
    - The class's `load_from_checkpoint` needs only the path.

    Args:
        method: A built-in name, a recipe's path or a LightningModule class.
        datamodule: The result of `make_datamodule`.
        settings: Overrides of settings and of the class's arguments, such as `{"weight": 0.3}`.

    Raises:
        UserError: An argument or the method's class is invalid.
    """
    if not isinstance(datamodule, RunDataModule):
        raise UserError(
            f"`datamodule` must come from make_datamodule, got a {type(datamodule).__name__}"
        )
    (method_name,) = parse_methods("method", [method])
    overrides = datamodule._overrides | _qualify_arguments(method_name, parse_settings(settings))
    check_overrides([method_name], overrides)
    task = datamodule._run.task
    setup = resolve_method(
        load_method(method_name), task.settings, overrides, task.init_args, task.bag_of_words
    )
    datamodule.select_setup(setup)
    adapter = build_adapter(setup, datamodule)
    module = adapter.lightning_module
    vars(module).setdefault("epochs", adapter.epochs)
    vars(module)[SETUP_ATTRIBUTE] = setup
    hyperparameters = make_hyperparameters(setup, datamodule)
    vars(module)["on_save_checkpoint"] = partial(_complete_checkpoint, module, hyperparameters)
    _attach_hooks(module)
    return module


def _qualify_arguments(method_name: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `overrides`, with each name that is not a setting's as an argument of the method."""
    prefix = f"{load_method(method_name).name}."
    return {
        name if name in SETTINGS or "." in name else prefix + name: value
        for name, value in overrides.items()
    }


def _attach_hooks(module: LightningModule) -> None:
    """Add the callbacks and evaluation steps to the instance `module`. Its class is unchanged."""
    vars(module)["configure_callbacks"] = partial(_configure_callbacks, module)
    for name in ("validation_step", "test_step"):
        if getattr(type(module), name) is getattr(LightningModule, name):
            vars(module)[name] = partial(evaluate_batch, module)


def _find_setup(module: LightningModule, trainer: Trainer) -> ResolvedMethod | None:
    """Return the setup from `make_method`, or else the task's with the module's own settings."""
    data = trainer.datamodule  # type: ignore[attr-defined]
    if SETUP_ATTRIBUTE in vars(module) or not isinstance(data, RunDataModule):
        return vars(module).get(SETUP_ATTRIBUTE)
    for owner in (module, *vars(module).values()):
        if isinstance(owner, Method | TorchNetworks):
            return replace(data._run.setup, settings=owner.settings)
    return data._run.setup


def _configure_callbacks(module: LightningModule) -> list[Callback]:
    own_callbacks = type(module).configure_callbacks(module) or []
    if not isinstance(own_callbacks, Sequence):
        own_callbacks = [own_callbacks]
    trainer = module.trainer
    setup = _find_setup(module, trainer)
    if trainer.state.fn != TrainerFn.FITTING:
        return [EvaluationCallback(setup), *own_callbacks]
    callbacks = [FitCallback(setup), *own_callbacks]
    device = trainer.strategy.root_device
    if device.type == "cuda" and isinstance(module, Method) and module.capturable:
        callbacks.append(CudaGraphRunner(device))
    return callbacks


def _complete_checkpoint(
    module: LightningModule, hyperparameters: dict[str, Any], checkpoint: dict[str, Any]
) -> None:
    key = module.CHECKPOINT_HYPER_PARAMS_KEY
    checkpoint[key] = {**checkpoint.get(key, {}), **hyperparameters}
    state = module.trainer.state
    if state.fn == TrainerFn.FITTING and not (state.stopped or isinstance(module, Method)):
        save_scoring_state(module.trainer, module, checkpoint)
    type(module).on_save_checkpoint(module, checkpoint)


def _prepare_trainer(trainer: Trainer) -> None:
    """Attach the hooks to the module of `trainer`, and limit `trainer` to the method's epochs."""
    module = trainer.lightning_module
    _attach_hooks(module)
    setup = _find_setup(module, trainer)
    if trainer.state.fn != TrainerFn.FITTING or not setup:
        return
    epochs = module.epochs if isinstance(module, Method) else setup.settings.epochs
    max_epochs = trainer.max_epochs
    if max_epochs is None or max_epochs < 0:
        trainer.fit_loop.max_epochs = epochs
    elif max_epochs != epochs and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        trainer.fit_loop.max_epochs = min(max_epochs, epochs)
        warnings.warn(
            f"the Trainer has max_epochs={max_epochs}, but the schedules of "
            f"{type(module).__name__} span {epochs} epochs; training stops after "
            f"{trainer.max_epochs}. To rescale them, pass settings={{'epochs': …}} to make_method",
            stacklevel=2,
        )
