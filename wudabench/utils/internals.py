"""Access to the private parts of torch and Lightning that training depends on.

Any release may change them, so tests/engine/test_internals.py covers each one. The fake CUDA device
emulates torch's dispatcher, and keeps its own uses of private APIs.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "get_framework_attribute_names",
    "get_module_hooks",
    "has_step_hooks",
    "increment_global_step",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]


def has_step_hooks(optimiser: Optimizer) -> bool:
    """Return whether a hook is registered to run before or after `optimiser.step`."""
    return bool(optimiser._optimizer_step_pre_hooks or optimiser._optimizer_step_post_hooks)


def get_module_hooks(module: nn.Module) -> list[list[Callable[..., Any]]]:
    """Return the forward, forward-pre, backward and backward-pre hooks of `module` itself."""
    registries = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return [list(registry.values()) for registry in registries]


def increment_global_step(trainer: Trainer) -> None:
    """Add 1 to `trainer.global_step`, under manual optimisation."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


@cache
def get_framework_attribute_names() -> frozenset[str]:
    """Return the instance attributes that torch and Lightning set on a LightningModule.

    `_hparams` is not among them, because a method may change `self.hparams` while it trains.
    """
    set_by_save_hyperparameters = {"_hparams_initial", "_hparams_name"}
    return frozenset({*vars(LightningModule()), *set_by_save_hyperparameters})
