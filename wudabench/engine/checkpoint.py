"""Periodic checkpoints between epochs, from which an interrupted run resumes exactly."""

import os
import time
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor
from torch.nn.parameter import is_lazy

from wudabench.methods.state import (
    UNINSPECTABLE,
    StateSnapshot,
    find_changed_names,
    get_attributes,
    get_user_globals,
    is_serialisable,
)
from wudabench.methods.validation import get_user_callbacks
from wudabench.recipes.loader import hash_json
from wudabench.utils.filesystem import open_atomically
from wudabench.utils.internals import get_module_hooks, tree_map, tree_map_only
from wudabench.utils.seeding import get_global_states, set_global_states

# The minimum time between two checkpoints.
MIN_INTERVAL_SECONDS = 120
# The interval is at least this multiple of the last save's duration, so saving costs at most 2%.
INTERVAL_TO_SAVE_RATIO = 50
# The key of `ResumeStateCallback`'s entry in checkpoint files.
RESUME_STATE_KEY = "whole_state"


class ResumeMismatchError(Exception):
    """The start-up hooks produced a different state than in the interrupted run: restart it."""


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint atomically, streaming its tensors, which can total gigabytes."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with open_atomically(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:
                # On a full disk, torch also fails to close its archive, and raises that instead.
                raise error.__context__ or error from None


def is_valid_checkpoint(path: Path) -> bool:
    """Return whether `path` loads and matches its CRCs, which torch writes but does not check."""
    try:
        torch.load(path, map_location="meta", weights_only=True)
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A corrupt archive can raise many types of error.
        return False


class TimedCheckpoint(Checkpoint):
    """Saves to `path` after an epoch, if the interval has elapsed and `can_resume` returns True.

    WUDABENCH_CHECKPOINT_SECONDS overrides the interval. Lightning runs a `Checkpoint` after the
    other callbacks, so the file includes the epoch's scores.
    """

    def __init__(self, path: Path, can_resume: Callable[[Trainer, LightningModule], bool]) -> None:
        self.path = path
        self.can_resume = can_resume
        self.fixed_interval = os.environ.get("WUDABENCH_CHECKPOINT_SECONDS")
        self._schedule_save(last_save_seconds=0)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs or trainer.should_stop
        start_time = time.monotonic()
        if start_time >= self.next_save_time and not is_last_epoch:
            if self.can_resume(trainer, module):
                trainer.save_checkpoint(self.path, weights_only=False)
            self._schedule_save(last_save_seconds=time.monotonic() - start_time)

    def _schedule_save(self, last_save_seconds: float) -> None:
        default_interval = max(MIN_INTERVAL_SECONDS, INTERVAL_TO_SAVE_RATIO * last_save_seconds)
        self.next_save_time = time.monotonic() + float(self.fixed_interval or default_interval)


class ResumeStateCallback(Callback):
    """Saves weights, attributes and generator states, and restores them after the start-up hooks.

    Lightning restores no attributes or generators, and it restores weights before `on_fit_start`
    and `on_train_start`, which may overwrite them. `ignored_attributes` are not saved.
    """

    def __init__(self, ignored_attributes: Collection[str]) -> None:
        self.ignored_attributes = ignored_attributes
        # The state that was loaded from a checkpoint, until it is restored.
        self.loaded_state: dict[str, Any] | None = None
        # A description of each attribute after the start-up hooks.
        self.initial_attributes: dict[str, str] | None = None

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        module.strict_loading = False  # The checkpoint's `state_dict` is empty.

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.initial_attributes is not None:
            return
        snapshot = _make_snapshot(trainer, module)
        self.initial_attributes = snapshot.describe(self._get_attributes(module))
        self.unsaved_state = _describe_unsaved_state(trainer, module)
        self.start_checksum = hash_json([self.initial_attributes, self.unsaved_state])
        if self.loaded_state:
            if self.loaded_state.get("start_checksum") != self.start_checksum:
                raise ResumeMismatchError
            _restore_state(module, self.loaded_state)
        self.loaded_state = None

    def can_resume(self, trainer: Trainer, module: LightningModule) -> bool:
        """Return whether a checkpoint written now would reproduce the run exactly.

        If not, none is written, and an interrupted run restarts.
        """
        # A plateau scheduler steps only after the checkpoint is written.
        has_plateau = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if has_plateau or get_user_callbacks(trainer):
            return False
        descriptions = [*(self.initial_attributes or {}).values(), *self.unsaved_state.values()]
        if any(UNINSPECTABLE in description for description in descriptions):
            return False
        if _describe_unsaved_state(trainer, module) != self.unsaved_state:
            return False
        changes = self._get_changed_attributes(trainer, module)
        return is_serialisable(changes) and not _has_aliases(changes, module)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        weights = dict(module.named_parameters())
        changes = self._get_changed_attributes(trainer, module)
        checkpoint.pop(module.CHECKPOINT_HYPER_PARAMS_KEY, None)  # The recipe has them.
        checkpoint[RESUME_STATE_KEY] = {
            "weights": checkpoint["state_dict"],
            "buffers": dict(module.named_buffers()),
            "trained": {name: weight.requires_grad for name, weight in weights.items()},
            "gradients": {name: weight.grad for name, weight in weights.items()},
            "attributes": changes,
            "on_host": tree_map_only(Tensor, lambda tensor: tensor.is_cpu, changes),
            "start_checksum": self.start_checksum,
            "generators": get_global_states(),
        }
        checkpoint["state_dict"] = {}

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.loaded_state = checkpoint.get(RESUME_STATE_KEY)

    def _get_attributes(self, module: LightningModule) -> dict[str, Any]:
        return {
            name: value
            for name, value in get_attributes(module).items()
            if name not in self.ignored_attributes
        }

    def _get_changed_attributes(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        """A deleted attribute maps to `...`, which is not serialisable, so nothing is saved."""
        attributes = self._get_attributes(module)
        descriptions = _make_snapshot(trainer, module).describe(attributes)
        changed_names = find_changed_names(self.initial_attributes or {}, descriptions)
        return {name: attributes.get(name, ...) for name in changed_names}


def _make_snapshot(trainer: Trainer, module: LightningModule) -> StateSnapshot:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return StateSnapshot(
        [
            *module.named_modules(),
            *module.named_parameters(),
            *module.named_buffers(),
            *((type(value).__name__, value) for value in [*trainer.optimizers, *schedulers]),
        ]
    )


def _describe_unsaved_state(trainer: Trainer, module: LightningModule) -> dict[str, str]:
    """Describe the state that checkpoints omit. A run in which any of it changes cannot resume."""
    data = vars(trainer.datamodule)  # type: ignore[attr-defined]
    tensors = [*module.named_parameters(), *module.named_buffers()]
    state = {
        "data": {name: value for name, value in data.items() if not name.startswith("_")},
        "shapes": [
            (name, None if is_lazy(tensor) else (tensor.shape, tensor.dtype))
            for name, tensor in tensors
        ],
        "layers": [(type(layer), get_module_hooks(layer)) for layer in module.modules()],
        "optimisers": [_get_optimiser_layout(optimiser) for optimiser in trainer.optimizers],
        "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
    }
    is_built_in = type(module).__module__.startswith("wudabench.") and not data["settings"].trunk
    user_globals = {} if is_built_in else get_user_globals()
    return _make_snapshot(trainer, module).describe(state | user_globals)


def _get_optimiser_layout(optimiser: torch.optim.Optimizer) -> list[Any]:
    """Return `optimiser`, its parameters, and the attributes that its `state_dict` omits."""
    saved_names = ("state", "param_groups", "defaults", "step")
    unsaved_attributes = {
        name: value
        for name, value in vars(optimiser).items()
        if name not in saved_names and not name.startswith("_")
    }
    return [optimiser, [group["params"] for group in optimiser.param_groups], unsaved_attributes]


def _has_aliases(changes: dict[str, Any], module: LightningModule) -> bool:
    """Return whether `changes` alias each other or `module`'s tensors. Restoring would end that."""
    tensors = [*module.parameters(), *module.buffers()]
    addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    pending = list(changes.values())
    while pending:
        value = pending.pop()
        if isinstance(value, list | tuple | dict):
            pending += value.values() if isinstance(value, dict) else value
        if isinstance(value, Tensor) and value.numel() and not value.is_sparse:
            address = value.untyped_storage().data_ptr()
        elif isinstance(value, list | dict):
            address = id(value)
        else:
            continue
        if address in addresses:
            return True
        addresses.add(address)
    return False


@torch.no_grad()
def _restore_state(module: LightningModule, state: dict[str, Any]) -> None:
    def restore_device(value: Any, on_host: Any) -> Any:
        return value.to(module.device) if isinstance(value, Tensor) and not on_host else value

    module.load_state_dict(state["weights"], strict=False)
    for name, buffer in module.named_buffers():
        buffer.copy_(state["buffers"][name])
    for name, weight in module.named_parameters():
        weight.requires_grad_(state["trained"][name])
        weight.grad = restore_device(state["gradients"][name], weight.is_cpu)
    for path, value in tree_map(restore_device, state["attributes"], state["on_host"]).items():
        submodule_path, _, name = path.rpartition(".")
        setattr(module.get_submodule(submodule_path), name, value)
    set_global_states(state["generators"])
