"""The checksum of a class in memory, such as one that a notebook defines, for a result's key.

It covers the class's code, and every function, class and global value that the code refers to,
directly or not. Objects of installed libraries count by name. Comments, docstrings, formatting and
unused globals do not count. The checksum is the same in any process of one Python minor version.
"""

import copyreg
import dis
import hashlib
import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from wudabench.errors import LIBRARY_DIRECTORIES, UserError
from wudabench.recipes.imports import FRAMEWORKS

# Instructions whose presence depends on the source's layout, and which change no value.
LAYOUT_OPCODES = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
# Instructions that read a global variable.
GLOBAL_OPCODES = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
# Built-in functions through which code can read any global variable.
DYNAMIC_BUILTINS = ("globals", "eval", "exec")
# The bit of `type.__flags__` that is set unless a type is statically defined in C.
HEAP_TYPE_FLAG = 1 << 9


def is_library_module(name: str | None) -> bool:
    """Return whether `name` is a module of the standard library, wudabench or an installed one."""
    if not name or name == "__main__":
        return False
    top_level = name.partition(".")[0]
    if top_level in sys.stdlib_module_names or top_level in {*FRAMEWORKS, "wudabench"}:
        return True
    module = sys.modules.get(top_level)
    spec = getattr(module, "__spec__", None) if module else find_spec(top_level)
    locations = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    return any(LIBRARY_DIRECTORIES.intersection(Path(path).parts) for path in locations)


def find_library_name(value: Any) -> str | None:
    """Return the dotted name under which a library exports the class or function `value`."""
    module_name = value.__module__
    if module_name not in sys.modules or not is_library_module(module_name):
        return None
    with suppress(AttributeError):
        if reduce(getattr, value.__qualname__.split("."), sys.modules[module_name]) is value:
            return f"{module_name}.{value.__qualname__}"
    return None


class ClassChecksum:
    """The `checksum` of the class `root`, and the names of the `local_modules` that it covers.

    Raises `UserError` if the class uses a value that cannot be hashed, such as a generator.
    """

    def __init__(self, root: type) -> None:
        self.root_name = root.__name__
        self.local_modules: set[str] = set()
        # By id: the object, whose reference prevents the reuse of its id, and its digest.
        self._digests: dict[int, tuple[Any, str]] = {}
        self._depth = 0
        self.checksum = self._hash(root)

    def _hash(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str):
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if id(value) not in self._digests:
            self._digests[id(value)] = value, f"cycle {self._depth}"
            self._depth += 1
            try:
                digests = [self._hash(part) for part in self._list_parts(value)]
            except Exception:
                del self._digests[id(value)]
                raise
            finally:
                self._depth -= 1
            if type(value) in (set, frozenset):
                digests.sort()
            self._digests[id(value)] = value, hashlib.sha256(repr(digests).encode()).hexdigest()
        return self._digests[id(value)][1]

    def _list_parts(self, value: Any) -> Iterable[Any]:
        """Return values that together determine `value`."""
        if type(value) in (list, tuple, set, frozenset):
            return [type(value).__name__, *value]
        if type(value) in (dict, MappingProxyType):
            return ["dict", *value.items()]
        match value:
            case ModuleType():
                return self._list_module_parts(value)
            case type():
                return self._list_class_parts(value)
            case FunctionType():
                return self._list_function_parts(value)
            case CodeType():
                return _list_code_parts(value)
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [type(value), value.fget, value.fset, value.fdel]
            case staticmethod() | classmethod():
                return [type(value), value.__func__]
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):  # Its pickle contains a memory address.
            content = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8)
            return [value.dtype, value.shape, value.requires_grad, content.numpy().tobytes()]
        if "__wrapped__" in getattr(value, "__dict__", ()):  # As from `functools.cache` or Numba.
            return [type(value), value.__wrapped__]
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [getattr(value, "__module__", None), reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _list_module_parts(self, module: ModuleType) -> list[Any]:
        if is_library_module(module.__name__):
            return ["module", module.__name__]
        self.local_modules.add(module.__name__)
        names = [name for name in vars(module) if not name.startswith("__")]
        return self._hash_variables({name: getattr(module, name) for name in names})

    def _list_class_parts(self, cls: type) -> list[Any]:
        if not cls.__flags__ & HEAP_TYPE_FLAG or find_library_name(cls):
            return [cls.__module__, cls.__qualname__]
        self._record_module(cls.__module__)
        # Python maintains the dunder attributes other than methods, and caches values in some.
        attributes = {
            name: value
            for name, value in vars(cls).items()
            if not name.startswith(("__annotate", "_abc_"))
            and (not name.startswith("__") or isinstance(value, FunctionType | classmethod))
        }
        return [type(cls), cls.__bases__, *self._hash_variables(attributes)]

    def _list_function_parts(self, function: FunctionType) -> list[Any]:
        if find_library_name(function):
            return [function.__module__, function.__qualname__]
        code = function.__code__
        variables = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # The cell is empty.
                variables[name] = cell.cell_contents
        module_name = function.__globals__.get("__name__")
        if is_library_module(module_name):  # A wrapper, as from `torch.no_grad()`.
            wrapped = getattr(function, "__wrapped__", None)
            try:
                return [module_name, code.co_qualname, wrapped, *self._hash_variables(variables)]
            except UserError:  # That of `torch.compile` holds the compiler's state.
                if not wrapped:
                    raise
                return [module_name, code.co_qualname, wrapped]
        self._record_module(module_name)
        variables |= self._find_globals(code, function.__globals__)
        defaults = [function.__defaults__, function.__kwdefaults__]
        return [code, defaults, vars(function), *self._hash_variables(variables)]

    def _find_globals(self, code: CodeType, namespace: dict[str, Any]) -> dict[str, Any]:
        """Return the variables of `namespace` that `code` reads, and the modules it imports."""
        variables: dict[str, Any] = {}
        instructions = _list_instructions(code)
        for index, instruction in enumerate(instructions):
            name = instruction.argval
            if isinstance(name, CodeType):
                variables |= self._find_globals(name, namespace)
            elif instruction.opname in GLOBAL_OPCODES and name in namespace:
                variables[name] = eval(name, namespace)  # Unlike indexing, resolves a lazy import.
            elif instruction.opname in GLOBAL_OPCODES and name in DYNAMIC_BUILTINS:
                raise UserError(
                    f"{self.root_name} calls `{name}` in {code.co_qualname}, so a result's key "
                    "cannot cover the variables that it reads; refer to them by name"
                )
            elif instruction.opname == "IMPORT_NAME":
                level, from_names = (other.argval for other in instructions[index - 2 : index])
                if level or not is_library_module(name):
                    with suppress(ImportError):
                        module = __import__(name, namespace, None, from_names, level)
                        variables[f"import {'.' * level}{name}"] = module
        return variables

    def _hash_variables(self, variables: dict[str, Any]) -> list[Any]:
        """Return (name, digest) pairs, sorted so that the order of definition does not count."""
        digests = []
        for name, value in sorted(variables.items()):
            try:
                digests.append((name, self._hash(value)))
            except UserError:
                raise
            except Exception as error:
                raise UserError(
                    f"{self.root_name} uses the variable `{name}`, a {type(value).__name__}, which "
                    f"cannot be hashed into a result's key ({error}); create it in the class's "
                    "`__init__` instead"
                ) from error
        return digests

    def _record_module(self, name: str | None) -> None:
        if name and name != "__main__" and name in sys.modules and not is_library_module(name):
            self.local_modules.add(name)


def _list_instructions(code: CodeType) -> list[dis.Instruction]:
    return [entry for entry in dis.get_instructions(code) if entry.opname not in LAYOUT_OPCODES]


def _list_code_parts(code: CodeType) -> list[Any]:
    """Return the signature and operations of `code`, in a form that its line breaks do not affect.

    The compiler fuses two accesses to local variables only within a line, so they are split here,
    and jump targets count operations instead of bytes.
    """
    operations: list[tuple[str, Any, bool]] = []
    offsets: list[int] = []
    for instruction in _list_instructions(code):
        if "_FAST" in instruction.opname:
            accesses = re.findall("LOAD|STORE|DELETE", instruction.opname)
            names = instruction.argval if len(accesses) > 1 else [instruction.argval]
            operations += [(access, name, False) for access, name in zip(accesses, names)]
        else:
            is_jump = instruction.opcode in dis.hasjrel
            operations.append((instruction.opname, instruction.argval, is_jump))
        offsets += [instruction.offset] * (len(operations) - len(offsets))
    parts: list[Any] = [
        (name, bisect_left(offsets, argument) if is_jump else argument)
        for name, argument, is_jump in operations
    ]
    for handler in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        bounds = (handler.start, handler.end, handler.target)
        parts.append([bisect_left(offsets, offset) for offset in bounds])
    argument_counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    return [argument_counts, code.co_varnames, *parts]
