"""Validating the arguments that the API's functions share."""

import os
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from msgspec import Meta

from wudabench.errors import UserError
from wudabench.recipes.loader import register_class
from wudabench.recipes.methods import register_method_class
from wudabench.recipes.settings import convert, to_builtins

# A built-in name, or the path of a recipe.
type Name = str | os.PathLike[str]
# A `Name`, or the class of a LightningModule.
type MethodName = Name | type

Seed = Annotated[int, Meta(ge=0, le=2**31)]


def parse_name(parameter: str, value: Any) -> str:
    """Return `value`, the argument `parameter`, which must be a string or a path."""
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"`{parameter}` takes names or paths, got {value!r}")
    return str(os.fspath(value))


def parse_names(parameter: str, values: Any) -> list[str]:
    """Return `values`, the argument `parameter`, as a list. It may be a single name."""
    return [parse_name(parameter, value) for value in _make_list(parameter, values)]


def parse_methods(parameter: str, methods: Any) -> list[str]:
    """Return the name that `load_method` accepts for each distinct one of `methods`."""
    methods_by_name: dict[str, Any] = {}
    for method in _make_list(parameter, methods):
        if isinstance(method, type):
            name = register_method_class(method)
            if isinstance(methods_by_name.get(name), type) and methods_by_name[name] is not method:
                raise UserError(f"`{parameter}` has two classes named {method.__name__}")
        elif isinstance(method, str | os.PathLike):
            name = parse_name(parameter, method)
        else:
            raise UserError(
                f"`{parameter}` takes names, recipe paths and classes, "
                f"got an instance of {type(method).__name__}"
            )
        methods_by_name[name] = method
    return list(methods_by_name)


def parse_integer(parameter: str, value: Any, schema: Any) -> int:
    """Return `value`, the argument `parameter`, as the annotated integer type `schema`."""
    return convert(to_builtins(parameter, value), schema, f"invalid `{parameter}`")


def parse_seeds(seeds: Any) -> list[int]:
    """Return the list `seeds`, or for an integer that many seeds from 0."""
    if hasattr(seeds, "__index__") and not getattr(seeds, "ndim", 0):
        return list(range(parse_integer("seeds", seeds, Annotated[int, Meta(ge=1, le=10_000)])))
    return [parse_integer("seeds", seed, Seed) for seed in _make_list("seeds", seeds)]


def parse_settings(settings: Any) -> dict[str, Any]:
    """Return `settings` as overrides, in which a class, such as a `trunk`, is a class path."""
    if settings is None:
        return {}
    if not (isinstance(settings, Mapping) and all(isinstance(name, str) for name in settings)):
        raise UserError(f"`settings` must map names to values, got {settings!r}")
    return {
        name: register_class(value) if isinstance(value, type) else value
        for name, value in settings.items()
    }


def _make_list(parameter: str, values: Any) -> list[Any]:
    if isinstance(values, str | type) or not isinstance(values, Iterable):
        return [values]
    items = list(values)
    if not items:
        raise UserError(f"`{parameter}` is empty")
    return items
