"""The network factory in a Lightning checkpoint, which `load_from_checkpoint` passes to a class.

A checkpoint holds a call of `restore_networks` with plain data, which torch's `weights_only`
loader is allowed to make. No name in a checkpoint is ever imported.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from wudabench.errors import UserError
from wudabench.networks.families import Networks
from wudabench.preprocessing.backbone_files import Architecture
from wudabench.recipes.loader import ClassReference
from wudabench.recipes.settings import make_settings

# The user-supplied trunks of this process's methods, by identity.
KNOWN_TRUNKS: dict[str, ClassReference] = {}


class DeferredCall:
    """An object that unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def restore_networks(
    settings: dict[str, Any],
    input_shape: Sequence[int],
    class_count: int,
    random_keys: Sequence[str],
    trunk_identity: str | None,
    channel_means: torch.Tensor,
    architecture: dict[str, Any] | None,
) -> Networks:
    """Return the factory that a checkpoint describes. Checkpoints store this function's name."""
    if trunk_identity and trunk_identity not in KNOWN_TRUNKS:
        raise UserError(
            f"the checkpoint uses the custom trunk {settings.get('trunk')}, whose code it does not "
            "contain; first call make_method with the same version of that trunk"
        )
    trunk = KNOWN_TRUNKS[trunk_identity] if trunk_identity else None
    return Networks(
        make_settings(settings),
        input_shape,
        class_count,
        random_keys,
        trunk,
        channel_means.cpu(),
        Architecture(**architecture) if architecture else None,
    )


torch.serialization.add_safe_globals([restore_networks])
