"""Finding and reading recipe files, and the classes that they name.

A user's class is imported from a snapshot of its source, so that a run trains the code that its key
was computed from. A class that is passed as an object is used as it is in memory.
"""

__lazy_modules__ = ["cloudpickle", "wudabench.recipes.class_checksum"]

import hashlib
import importlib
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec
import yaml

from wudabench.errors import (
    USER_MODULE_PREFIX,
    USER_MODULES,
    UserError,
    format_user_traceback,
    make_unknown_name_error,
)
from wudabench.recipes.class_checksum import ClassChecksum, find_library_name
from wudabench.recipes.imports import (
    ImportResolver,
    SourceModule,
    activate_modules,
    find_package,
    has_relative_import,
)
from wudabench.recipes.settings import convert

# The start of the class path of a class in memory.
IN_MEMORY_PREFIX = "<class>."
# The classes that `register_class` has received, by class path.
_classes_by_path: dict[str, "InMemoryClass"] = {}
# The classes that `InMemoryClass.load` has returned, by class path.
LOADED_CLASSES: dict[str, type] = {}


def get_built_in_directory(name: str) -> Path:
    """Return the bundled directory `name`: in this package in a wheel, or at a checkout's root."""
    packaged = Path(__file__).parent / name
    return packaged if packaged.is_dir() else Path(__file__).parents[2] / name


def find_built_in_path(directory_name: str, recipe_type: str, name: str) -> Path:
    """Return the recipe `name` in the bundled `directory_name`. Errors call it a `recipe_type`."""
    directory = get_built_in_directory(directory_name)
    paths = {path.stem: path for path in sorted(directory.glob("*.yaml"))}
    if name not in paths:
        raise make_unknown_name_error(recipe_type, name, paths)
    return paths[name]


def is_recipe_path(text: str) -> bool:
    """Return whether `text` is the path of a YAML file, as opposed to a built-in name."""
    return text.lower().endswith((".yaml", ".yml"))


def read_recipe(path: Path, schema: Any) -> Any:
    """Parse the YAML file at `path` as the msgspec type `schema`, or raise a `UserError`."""
    try:
        return convert(yaml.safe_load(path.read_bytes()), schema, str(path))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error


def hash_json(value: Any) -> str:
    """Return the first 24 hex digits of the SHA-256 of `value` as JSON with sorted keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:24]


def resolve_class_path(class_path: str, directory: Path) -> str:
    """Resolve the file of a `file.py:Class` against `directory`. A dotted path is unchanged."""
    file, colon, name = class_path.rpartition(":")
    return f"{(directory / file).resolve()}:{name}" if colon else class_path


def resolve_setting_paths(settings: dict[str, Any], directory: Path) -> None:
    """Resolve the `trunk` and `backbone` paths of `settings` against `directory`, in place."""
    trunk = settings.get("trunk")
    if trunk:
        settings["trunk"] = resolve_class_path(str(trunk), directory)
    backbone = settings.get("backbone")
    if backbone and (directory / str(backbone)).is_dir():
        settings["backbone"] = str((directory / str(backbone)).resolve())


@dataclass(frozen=True)
class ClassReference:
    """A class, by its `path`, with snapshots of its `module` and of its local `dependencies`.

    A built-in class has no snapshots.
    """

    path: str
    module: SourceModule | None = None
    dependencies: tuple[SourceModule, ...] = ()

    @property
    def name(self) -> str:
        return self.path.rpartition(":" if ":" in self.path else ".")[2]

    @property
    def is_built_in(self) -> bool:
        return self.module is None

    @property
    def file_identity(self) -> str:
        """The class's name, with a hash of the file that defines it."""
        if not self.module:
            return self.path
        return f"{hashlib.sha256(self.module.source).hexdigest()}:{self.name}"

    @property
    def identity(self) -> str:
        """The class's part of a key: `file_identity`, and the hashes of any local imports."""
        class_file = self.module and self.module.file
        checksums = {
            module.name: module.checksum
            for module in self.dependencies
            if module.file != class_file
        }
        checksums = {name: checksum for name, checksum in checksums.items() if checksum}
        return f"{hash_json(checksums)}:{self.file_identity}" if checksums else self.file_identity

    def may_use_library(self, name: str) -> bool:
        """Return whether `name` occurs in the source of the class's module or its dependencies."""
        modules = filter(None, [self.module, *self.dependencies])
        return any(name.encode() in module.source for module in modules)

    def load(self) -> Any:
        """Import the class from its snapshots."""
        try:
            if self.module:
                activate_modules([self.module, *self.dependencies], self.identity)
            module_name = self.module.name if self.module else self.path.rpartition(".")[0]
            return getattr(importlib.import_module(module_name), self.name)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            cause = f"cannot load {self.path}: {type(error).__name__}: {error}"
            raise UserError(f"{cause}\n{format_user_traceback(error)}".strip()) from error


@dataclass(frozen=True)
class InMemoryClass(ClassReference):
    """A class that was passed as an object, `value`, and is identified by its `ClassChecksum`."""

    value: Any = None

    @property
    def is_built_in(self) -> bool:
        return False

    @cached_property
    def checksum(self) -> ClassChecksum:
        return ClassChecksum(self.value)

    @property
    def file_identity(self) -> str:
        return f"{self.checksum.checksum}:{self.name}"

    def load(self) -> Any:
        USER_MODULES.add(self.value.__module__)
        LOADED_CLASSES[self.path] = self.value
        return self.value

    def __deepcopy__(self, memo: dict[int, Any]) -> "InMemoryClass":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the class by value: a new process cannot import what is in this one's memory."""
        modules = [sys.modules[name] for name in self.checksum.local_modules]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            content = cloudpickle.dumps(self.value)
        except Exception as error:
            raise UserError(
                f"cannot send {self.name} to a worker process ({error}); "
                "define it in a file, and pass a recipe that names it"
            ) from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        return PickledClass, (self.path, None, (), content, self.identity)


@dataclass(frozen=True)
class PickledClass(ClassReference):
    """An `InMemoryClass` in another process: its pickle, `content`, and its `original_identity`.

    Only `load` unpickles it, so a worker that passes it on runs none of its code.
    """

    content: bytes = b""
    original_identity: str = ""

    @property
    def is_built_in(self) -> bool:
        return False

    @property
    def file_identity(self) -> str:
        return self.original_identity

    def load(self) -> Any:
        if self.path not in _classes_by_path:
            register_class(cloudpickle.loads(self.content))
        return _classes_by_path[self.path].load()


def register_class(value: type) -> str:
    """Return a class path for the class `value`, which `snapshot_class` then accepts.

    It replaces any class of the same name. A class of an installed library keeps its dotted path.
    """
    path = find_library_name(value)
    if not path:
        path = IN_MEMORY_PREFIX + value.__name__
        _classes_by_path[path] = InMemoryClass(path, value=value)
    return path


def snapshot_class(class_path: str) -> ClassReference:
    """Read the sources of `class_path`, which is `file.py:Class` or `package.module.Class`."""
    if class_path in _classes_by_path:
        return _classes_by_path[class_path]
    if class_path.startswith("wudabench.") and ":" not in class_path:
        return ClassReference(class_path)
    file, colon, _ = class_path.rpartition(":")
    try:
        if colon:
            module, resolver = _read_module_file(Path(file))
        else:
            resolver = ImportResolver(local_package=class_path.partition(".")[0])
            module = resolver.find_module(class_path.rpartition(".")[0])
        if not (module and module.file):
            raise ImportError(class_path)
        return ClassReference(class_path, module, resolver.find_dependencies(module))
    except (OSError, ImportError, ValueError) as error:
        raise UserError(
            f"cannot find the source of the class {class_path!r}; "
            "expected file.py:Class or package.module.Class"
        ) from error


def _read_module_file(file: Path) -> tuple[SourceModule | None, ImportResolver]:
    """Return `file` as a module named by its content, and a resolver for its sibling modules."""
    source = file.read_bytes()
    package, package_root = find_package(file)
    name = USER_MODULE_PREFIX + hashlib.sha256(source).hexdigest()[:24]
    if has_relative_import(source):
        name = f"{package}.{name}"
    resolver = ImportResolver([str(file.parent), str(package_root)])
    return SourceModule(name, str(file), source), resolver
