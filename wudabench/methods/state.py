"""Detecting changes in a module's Python state: its counters, lists, plain tensors and modes.

A replayed CUDA graph would freeze that state, and a checkpoint must store what has changed in it.
`snapshot_state` compares values within one process, and `StateSnapshot` across processes.
"""

import logging
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from wudabench.data.datamodule import WudaDataModule
from wudabench.data.feature_store import FeatureStore
from wudabench.errors import USER_MODULES, UserError
from wudabench.recipes.class_checksum import ClassChecksum
from wudabench.recipes.loader import LOADED_CLASSES
from wudabench.utils.internals import get_framework_attribute_names

# Types that are compared by their `repr`.
SCALAR_TYPES = (type(None), bool, int, float, str, bytes)
# Types that `snapshot_state` compares by identity: they are tracked elsewhere, or never change.
OPAQUE_TYPES = (
    nn.Module,
    nn.Parameter,
    Trainer,
    WudaDataModule,
    logging.Logger,
    type,
    ModuleType,
    MethodType,
)
# Types that `StateSnapshot` describes by their type name alone.
IGNORED_TYPES = (
    Trainer,
    WudaDataModule,
    FeatureStore,
    logging.Logger,
    ModuleType,
    BuiltinFunctionType,
)
# The description of an object that cannot be inspected, and so may have changed at any time.
UNINSPECTABLE = "<uninspectable>"


def get_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes of `module` and its submodules by path, such as `teacher.0.training`.

    Those that torch and Lightning set are omitted, except for `training`.
    """
    omitted_names = get_framework_attribute_names() - {"training"}
    return {
        f"{path}.{name}".lstrip("."): value
        for path, submodule in module.named_modules()
        for name, value in vars(submodule).items()
        if name not in omitted_names
    }


def get_user_globals() -> dict[str, Any]:
    """Return the global variables of the user's Python modules, including their classes.

    A class in memory gives a checksum of those that it uses, as a notebook has many others.
    """
    variables: dict[str, Any] = {}
    for module_name in sorted(USER_MODULES):
        classes = [cls for cls in LOADED_CLASSES.values() if cls.__module__ == module_name]
        if classes:
            try:
                variables[module_name] = sorted(ClassChecksum(cls).checksum for cls in classes)
            except UserError:
                variables[module_name] = UNINSPECTABLE
        elif module_name in sys.modules:
            for name, value in _get_variables(sys.modules[module_name]).items():
                variables[f"{module_name}.{name}"] = value
    return variables


def find_changed_names(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Return the names that were added, removed or changed between `before` and `after`."""
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def is_serialisable(value: Any) -> bool:
    """Return whether a checkpoint can store `value`, and load it without executing code."""
    if type(value) in (list, tuple):
        return all(map(is_serialisable, value))
    if type(value) is dict:
        return all(map(is_serialisable, value.items()))
    return type(value) in (*SCALAR_TYPES, Tensor)


def snapshot_state(values: Mapping[str, Any], by_content: bool) -> dict[str, Any]:
    """Return a fingerprint of each of `values`, which compares unequal once the value changes.

    Unless `by_content` is set, CUDA tensors are compared by identity, so in-place writes to them
    are not changes.
    """
    return {name: _compute_fingerprint(value, by_content, {}) for name, value in values.items()}


def _compute_fingerprint(value: Any, by_content: bool, visited: dict[int, Any]) -> Any:
    if isinstance(value, SCALAR_TYPES):
        return repr(value)
    if isinstance(value, OPAQUE_TYPES) or id(value) in visited:
        return _Identity(value)
    visited[id(value)] = value
    if isinstance(value, Tensor) and value.is_cuda and not by_content:
        return _Identity(value)
    if isinstance(value, Tensor):
        value = _to_byte_array(value)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, Iterator):
        return object()  # An iterator cannot be inspected, so it always counts as changed.
    children = _get_mutable_children(value)
    if children is None:
        return repr(value)
    return [_compute_fingerprint(child, by_content, visited) for child in children]


class _Identity:
    """Compares by the identity of `value`. The reference prevents the reuse of its address."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def _get_mutable_children(value: Any) -> Any:
    """Return the values that hold the state of `value`, or None if it exposes none."""
    match value:
        case Mapping():
            return [child for item in value.items() for child in item]
        case list() | tuple() | set() | deque():
            return value
        case np.random.Generator():
            return [value.bit_generator.state]
        case np.random.RandomState() | torch.Generator():
            return [value.get_state()]
        case random.Random():
            return [value.getstate()]
        case FunctionType():
            return [cell.cell_contents for cell in value.__closure__ or ()]
    return getattr(value, "__dict__", {}).values() or None


class StateSnapshot:
    """Describes values by their content, in text that is the same in any process.

    `checkpointed` holds (name, object) pairs that are restored by other means. Those objects are
    described by name.
    """

    def __init__(self, checkpointed: Iterable[tuple[str, Any]]) -> None:
        self.names_by_id = {id(value): name for name, value in checkpointed}

    def describe(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Return the description of each of `values`."""
        return {name: self._describe_value(value, {}) for name, value in values.items()}

    def _describe_value(self, value: Any, visited: dict[int, Any]) -> str:
        if isinstance(value, SCALAR_TYPES):
            return repr(value)
        if id(value) in self.names_by_id:
            return self.names_by_id[id(value)]
        if id(value) in visited or isinstance(value, IGNORED_TYPES):
            return type(value).__name__
        visited[id(value)] = value  # The reference prevents the reuse of its id.
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value):
            return f"{value.shape}{value.requires_grad}{zlib.crc32(_to_byte_array(value).data)}"
        if isinstance(value, np.ndarray) and value.dtype != object:
            return f"{value.shape}{zlib.crc32(value.tobytes())}"
        try:
            descriptions = [self._describe_value(child, visited) for child in _get_children(value)]
        except Exception:  # A generator, a file or a lock, for example.
            return UNINSPECTABLE
        if isinstance(value, set | frozenset):
            descriptions.sort()
        return f"{type(value).__name__}({','.join(descriptions)})"


def _get_children(value: Any) -> Iterable[Any]:
    """Return values that together determine `value`. Raises if it cannot be pickled."""
    if type(value) in (list, tuple, set, frozenset):
        return value
    if type(value) is dict:
        return [child for item in value.items() for child in item]
    if isinstance(value, nn.Module):
        return [get_attributes(value), dict(value.named_parameters()), dict(value.named_buffers())]
    if isinstance(value, FunctionType):
        if value.__module__ not in USER_MODULES:
            return [value.__qualname__]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__qualname__, cells, value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, type):
        is_user_defined = value.__module__ in USER_MODULES
        return [value.__qualname__, _get_variables(value) if is_user_defined else None]
    reduced = value.__reduce_ex__(4)  # The pickle protocol covers slots and extension types.
    if isinstance(reduced, str):
        return [reduced]
    return [list(child) if isinstance(child, Iterator) else child for child in reduced]


def _get_variables(scope: Any) -> dict[str, Any]:
    """Return the variables of the module or class `scope`, without descriptors and dunder names."""
    return {
        name: value
        for name, value in vars(scope).items()
        if not name.startswith(("__", "_abc_"))
        and (isinstance(value, FunctionType) or not hasattr(type(value), "__get__"))
    }


def _to_byte_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
