"""Finding the local modules that a user's file imports, and importing snapshots of them.

A module is local unless it belongs to the standard library, to wudabench or to an installed
library. Local modules are found from import statements, so that computing a key needs no torch.
"""

import ast
import hashlib
import importlib.util
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import SOURCE_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from wudabench.errors import LIBRARY_DIRECTORIES, USER_MODULE_PREFIX, USER_MODULES

# The package in which relative imports resolve, for a file whose directory has no `__init__.py`.
IMPLICIT_PACKAGE = f"{USER_MODULE_PREFIX}package"
# A class from one of these is identified by its defining file alone, as they have too many others.
FRAMEWORKS = {"torch", "torchvision", "timm", "transformers", "pytorch_lightning"}
# Functions that import a module by name.
IMPORT_FUNCTIONS = {"import_module", "__import__"}
# Functions that execute code whose origin cannot be determined statically.
FILE_LOADERS = {"spec_from_file_location", "SourceFileLoader", "run_path", "exec"}


@dataclass(frozen=True)
class SourceModule:
    """A snapshot of the module `name`: its `file` and `source`. A namespace package has no file."""

    name: str
    file: str | None
    source: bytes
    # Empty unless the module is a package.
    package_path: tuple[str, ...] = ()

    @property
    def package(self) -> str:
        return self.name if self.package_path else self.name.rpartition(".")[0]

    @property
    def checksum(self) -> str | None:
        """None for a module without statements, which cannot change a result."""
        if _scan_source(self.source).is_empty:
            return None
        return hashlib.sha256(self.source).hexdigest()


@dataclass(frozen=True)
class _ImportScan:
    # Dotted names, which may be relative. `from a import b` gives both `a` and `a.b`.
    names: tuple[str, ...] = ()
    has_computed_import: bool = False
    uses_sys_path: bool = False
    is_empty: bool = False


@cache
def _scan_source(source: bytes) -> _ImportScan:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # An extension module, or an error that loading will report.
        return _ImportScan()
    is_empty = len(tree.body) == (ast.get_docstring(tree) is not None)
    return replace(_scan_tree(tree), is_empty=is_empty)


def _scan_tree(tree: ast.AST) -> _ImportScan:
    names = []
    has_computed_import = False
    uses_sys_path = False
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                base = "." * node.level + (node.module or "")
                separator = "." if node.module else ""
                names += [base, *(base + separator + alias.name for alias in node.names)]
            case ast.Attribute(ast.Name("sys"), "path") | ast.Attribute(_, "addsitedir"):
                uses_sys_path = True
            case ast.Call(ast.Name(function) | ast.Attribute(_, function), arguments):
                match arguments:
                    case [ast.Constant(str(name))] if function in IMPORT_FUNCTIONS:
                        names.append(name)
                    case _:
                        has_computed_import |= function in IMPORT_FUNCTIONS | FILE_LOADERS
    return _ImportScan(tuple(names), has_computed_import, uses_sys_path)


def has_relative_import(source: bytes) -> bool:
    """Return whether the Python code `source` contains a relative import."""
    return any(name.startswith(".") for name in _scan_source(source).names)


@cache
def _find_added_directories(module: SourceModule) -> list[str]:
    """Return the directories that `module` adds to `sys.path`.

    Only the top-level statements that name `sys.path` are executed, with the assignments and
    standard-library imports that they depend on.
    """
    statements: list[ast.stmt] = []
    needed_names: set[str] = set()
    for statement in reversed(ast.parse(module.source).body):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        assigned_names = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        if isinstance(statement, ast.Import | ast.ImportFrom):
            imported = _scan_tree(statement).names
            if all(name.partition(".")[0] in sys.stdlib_module_names for name in imported):
                statements.insert(0, statement)
        elif not isinstance(statement, ast.FunctionDef | ast.ClassDef) and (
            _scan_tree(statement).uses_sys_path or assigned_names & needed_names
        ):
            statements.insert(0, statement)
            needed_names |= {name.id for name in names}
    namespace = {"__file__": module.file, "__name__": module.name}
    original_path = sys.path
    sys.path = list(original_path)
    try:
        for statement in statements:
            with suppress(Exception):  # Loading the class reports any real error.
                exec(compile(ast.Module([statement], []), "", "exec"), namespace)
        return [str(Path(entry).resolve()) for entry in sys.path if entry not in original_path]
    finally:
        sys.path = original_path


def find_package(file: Path) -> tuple[str, Path]:
    """Return the name of the package that holds `file`, and the directory that holds that."""
    names: list[str] = []
    root = file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        names.insert(0, root.name)
        root = root.parent
    return ".".join(names) or IMPLICIT_PACKAGE, root


class ImportResolver:
    """Resolves module names to files without importing anything.

    `directories` are searched before `sys.path`. The package `local_package` counts as local
    even if it is installed.
    """

    def __init__(self, directories: Sequence[str] = (), local_package: str = "") -> None:
        importlib.invalidate_caches()
        self.directories = list(directories)
        self.local_package = local_package
        self.main_file: str | None = None

    def find_dependencies(self, main: SourceModule) -> tuple[SourceModule, ...]:
        """Return every local module that importing `main`, or calling into it, may import."""
        # None marks a name that is not a local module.
        modules: dict[str, SourceModule | None] = {main.name: main}
        pending = [main]
        self.main_file = main.file
        while pending:
            for name in self._list_imports(pending.pop()):
                parts = name.split(".")
                for prefix in (".".join(parts[: end + 1]) for end in range(len(parts))):
                    if prefix not in modules:
                        module = self._find_local_module(prefix)
                        modules[prefix] = module
                        if module:
                            pending.append(module)
                    if not modules[prefix]:
                        break
        return tuple(
            module for _, module in sorted(modules.items()) if module and module is not main
        )

    def find_module(self, name: str) -> SourceModule | None:
        """Read the module with the absolute dotted `name`, or return None if there is none."""
        if name == IMPLICIT_PACKAGE:
            return SourceModule(name, None, b"", tuple(self.directories[:1]))
        spec = self._find_spec(name)
        if not spec:
            return None
        file = spec.origin if spec.has_location else None
        source = Path(file).read_bytes() if file else b""
        return SourceModule(name, file, source, tuple(spec.submodule_search_locations or ()))

    def _find_local_module(self, name: str) -> SourceModule | None:
        module = self.find_module(name) if self._may_be_local(name) else None
        return module if module and self._is_local(module) else None

    def _find_spec(self, name: str) -> ModuleSpec | None:
        parent_name, _, child = name.rpartition(".")
        if parent_name:
            parent = self.find_module(parent_name)
            return PathFinder.find_spec(child, parent.package_path) if parent else None
        local_spec = PathFinder.find_spec(name, self.directories)
        # Neither a plain directory, such as wandb's logs, nor the main file shadows a library.
        if local_spec and local_spec.origin not in (None, self.main_file):
            return local_spec
        finders = (finder for finder in sys.meta_path if finder is not _SnapshotImporter)
        installed = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if local_spec and not (installed and installed.has_location):
            return local_spec
        return installed

    def _list_imports(self, module: SourceModule) -> Iterator[str]:
        scan = _scan_source(module.source)
        if scan.uses_sys_path:
            self.directories += _find_added_directories(module)
        if module.package:
            yield module.package
        for name in scan.names:
            try:
                yield importlib.util.resolve_name(name, module.package)
            except ImportError:
                continue
        if scan.has_computed_import and module.file:
            # The name is known only at run time, so it may be any sibling module.
            prefix = "" if module.package in ("", IMPLICIT_PACKAGE) else f"{module.package}."
            yield from (prefix + name for name in _list_modules(Path(module.file).parent))

    def _may_be_local(self, name: str) -> bool:
        top_level = name.partition(".")[0]
        return top_level not in {*sys.stdlib_module_names, *FRAMEWORKS, "wudabench"}

    def _is_local(self, module: SourceModule) -> bool:
        if module.name.partition(".")[0] == self.local_package:
            return True
        location = Path(module.file or next(iter(module.package_path), ""))
        return not LIBRARY_DIRECTORIES.intersection(location.parts)


def _list_modules(directory: Path) -> Iterator[str]:
    """Yield the dotted names of the modules in `directory` and in its immediate subdirectories."""
    for path in sorted([*directory.glob("*.py"), *directory.glob("*/*.py")]):
        parts = path.relative_to(directory).with_suffix("").parts
        if all(part.isidentifier() and not part.startswith("__") for part in parts):
            yield ".".join(parts)


class _SnapshotImporter:
    """An import hook that serves the module snapshots of the classes that were loaded last."""

    # By name: the module, and the identity of the class whose snapshot it belongs to.
    modules: dict[str, tuple[SourceModule, str]] = {}  # noqa: RUF012

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in cls.modules:
            return None
        module, _ = cls.modules[name]
        if module.file and not module.file.endswith(tuple(SOURCE_SUFFIXES)):
            return importlib.util.spec_from_file_location(name, module.file)
        spec = ModuleSpec(name, cls, origin=module.file, loader_state=module)  # type: ignore[arg-type]
        spec.has_location = bool(module.file)
        spec.submodule_search_locations = list(module.package_path) or None
        return spec

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        assert module.__spec__
        snapshot = module.__spec__.loader_state
        code = compile(snapshot.source, snapshot.file or "", "exec", dont_inherit=True)
        exec(code, vars(module))


def activate_modules(modules: Sequence[SourceModule], identity: str) -> None:
    """Make `import` load `modules`, instead of other modules with the same names.

    `identity` is a hash of all of `modules`, so each is executed again if any of them has changed.
    A child process also replaces those that it inherited, which may be older than their files.
    """
    is_child_process = multiprocessing.parent_process() is not None
    if is_child_process:
        identity = f"child {identity}"
    if _SnapshotImporter not in sys.meta_path:
        sys.meta_path.insert(0, _SnapshotImporter)
    for module in modules:
        if module.name in _SnapshotImporter.modules:
            is_current = _SnapshotImporter.modules[module.name] == (module, identity)
        else:  # Keep the module if the caller has already imported the same file.
            imported_file = getattr(sys.modules.get(module.name), "__file__", None)
            is_current = imported_file == module.file and not is_child_process
        if not is_current:
            sys.modules.pop(module.name, None)
        _SnapshotImporter.modules[module.name] = module, identity
        USER_MODULES.add(module.name)
