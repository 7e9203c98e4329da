"""What a method from `make_method` adds to Lightning's checkpoints.

With it `load_from_checkpoint` needs no argument, and a plain LightningModule is restored with the
batch-norm statistics that it is scored with.
"""

from typing import Any

import msgspec
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from wudabench.data.datamodule import WudaDataModule
from wudabench.methods.adapters import make_adapter
from wudabench.methods.building import is_batched, resolve_arguments
from wudabench.methods.model_spec import make_model_spec
from wudabench.networks.plain import TorchNetworks
from wudabench.networks.saved import KNOWN_TRUNKS, DeferredCall, restore_networks
from wudabench.recipes.methods import ResolvedMethod
from wudabench.utils.seeding import get_global_states, set_global_states

# The checkpoint's key for the state from which a plain LightningModule resumes training.
TRAINING_STATE_KEY = "wudabench_training_state"


def make_hyperparameters(setup: ResolvedMethod, data: WudaDataModule) -> dict[str, Any]:
    """Return the arguments that construct the class of `setup` for `data`, for a checkpoint."""
    networks_name, arguments = resolve_arguments(setup)
    hyperparameters = msgspec.to_builtins(arguments)
    trunk_identity = None
    if setup.trunk:
        trunk_identity = setup.trunk.identity
        KNOWN_TRUNKS[trunk_identity] = setup.trunk
    networks = DeferredCall(
        restore_networks,
        setup.settings.as_dict(),
        tuple(map(int, data.feature_store.input_shape)),
        int(data.classes),
        data.random_keys,
        trunk_identity,
        data.channel_means.cpu(),
        msgspec.to_builtins(make_model_spec(setup, data).architecture),
    )
    if not is_batched(setup):
        networks = DeferredCall(TorchNetworks, networks, *data.sizes)
    if networks_name:
        hyperparameters[networks_name] = networks
    return hyperparameters


def compute_scoring_buffers(trainer: Trainer, module: LightningModule) -> dict[str, Tensor]:
    """Return the buffers that the plain `module` is scored with, and leave it unchanged."""
    adapter = make_adapter(module, trainer.datamodule)  # type: ignore[attr-defined]
    with adapter.use_scoring_state(trainer):
        return _copy_buffers(module)


def save_scoring_state(
    trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
) -> None:
    """Put the plain `module`'s scoring buffers in `checkpoint`, and its training state beside."""
    checkpoint[TRAINING_STATE_KEY] = {
        "buffers": _copy_buffers(module),
        "generators": get_global_states(),
    }
    for name, buffer in compute_scoring_buffers(trainer, module).items():
        if name in checkpoint["state_dict"]:
            checkpoint["state_dict"][name] = buffer


def restore_training_state(module: LightningModule, state: dict[str, Any]) -> None:
    """Restore `state`, a checkpoint's value for `TRAINING_STATE_KEY`."""
    load_buffers(module, state["buffers"])
    set_global_states(state["generators"])


def load_buffers(module: LightningModule, buffers: dict[str, Tensor]) -> None:
    """Copy `buffers`, by name, into those of `module`."""
    for name, buffer in module.named_buffers():
        if name in buffers:
            buffer.detach().copy_(buffers[name])


def _copy_buffers(module: LightningModule) -> dict[str, Tensor]:
    return {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
