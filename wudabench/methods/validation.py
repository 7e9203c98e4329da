"""Scoring a plain LightningModule with the weights that `Trainer.validate` would use.

Weight averaging and schedule-free optimisers swap weights in Lightning's validation hooks. There
is no labelled validation loader to run, so those hooks are called around scoring instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.trainer.states import RunningStage, TrainerFn

from wudabench.methods.state import get_attributes, snapshot_state
from wudabench.networks.modes import use_eval_mode

# The hooks that Lightning calls before and after the validation steps, in order.
START_HOOKS = ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start")
END_HOOKS = ("on_validation_epoch_end", "on_validation_end", "on_validation_model_train")


def find_overridden_hooks(
    trainer: Trainer, module: LightningModule, names: tuple[str, ...]
) -> list[Callable[[], Any]]:
    """Return the user's implementations of the hooks `names`, in the order of Lightning's calls."""
    hooks: list[Callable[[], Any]] = []
    for name in names:
        for callback in get_user_callbacks(trainer):
            if getattr(type(callback), name, None) is not getattr(Callback, name, None):
                hooks.append(partial(getattr(callback, name), trainer, module))
        if getattr(type(module), name) is not getattr(LightningModule, name):
            hooks.append(getattr(module, name))
    return hooks


def get_user_callbacks(trainer: Trainer) -> list[Callback]:
    """Return the callbacks of `trainer` that wudabench does not define, except progress bars."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return [
        callback
        for callback in callbacks
        if not type(callback).__module__.startswith("wudabench.")
        and not isinstance(callback, ProgressBar)
    ]


def load_validation_weights(trainer: Trainer, module: LightningModule) -> None:
    """Call the hooks that start a validation of `module`, without undoing their effect."""
    with _emulate_validation(trainer, module):
        for hook in find_overridden_hooks(trainer, module, START_HOOKS):
            hook()


@contextmanager
def use_validation_weights(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Put `module` into the state that `validation_step` would see, and restore it on exit."""
    if not find_overridden_hooks(trainer, module, START_HOOKS):
        yield
        return
    weights_before = _snapshot_weights(module)
    attributes_before = snapshot_state(get_attributes(module), by_content=True)
    load_validation_weights(trainer, module)
    has_changed = (
        _snapshot_weights(module) != weights_before
        or snapshot_state(get_attributes(module), by_content=True) != attributes_before
    )
    yield
    # Hooks that swap nothing may count validations, so their end hooks must not be called.
    if not has_changed:
        return
    errors = []
    with _emulate_validation(trainer, module):
        for hook in find_overridden_hooks(trainer, module, END_HOOKS):
            try:
                hook()
            except Exception as error:  # It may aggregate the outputs of `validation_step`.
                errors.append(error)
    if errors and _snapshot_weights(module) != weights_before:
        raise errors[0]


def _snapshot_weights(module: LightningModule) -> dict[str, Any]:
    return snapshot_state(module.state_dict(), by_content=True)


@contextmanager
def _emulate_validation(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Set the validating state, in which `EarlyStopping` and `ModelCheckpoint` do nothing.

    `module.log` is disabled too.
    """
    with (
        patch.multiple(trainer.state, fn=TrainerFn.VALIDATING, stage=RunningStage.VALIDATING),
        patch.object(module, "log"),
        use_eval_mode(module),
        torch.no_grad(),
    ):
        yield
