"""Method recipes, from baselines/ or a user's files, and their resolution into final settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from wudabench.errors import UserError, make_unknown_name_error
from wudabench.recipes.loader import (
    ClassReference,
    find_built_in_path,
    get_built_in_directory,
    hash_json,
    is_recipe_path,
    read_recipe,
    register_class,
    resolve_class_path,
    resolve_setting_paths,
    snapshot_class,
)
from wudabench.recipes.settings import (
    CO_TEACHING_EPOCH_DIVISOR,
    OPTIONAL_SETTINGS,
    SETTINGS,
    Count,
    SearchSpace,
    Settings,
    Weight,
    make_settings,
    to_builtins,
)

# Increment when a change to data handling, networks or the engine alters every method's results.
ENGINE_REVISION = 1
# Increment when a user's trunk that contains a timm model is trained differently.
TIMM_TRUNK_REVISION = 2
# The settings that determine the samples, which a first stage shares with the method after it.
DATA_SETTINGS = (
    "backbone",
    "image_size",
    "word_weights",
    "max_rows",
    "holdout",
    "finetune",
    "decoded_image_size",
)
# The class whose settings go through `_limit_forget_rate_ramp`.
CO_TEACHING_CLASS_PATH = "wudabench.methods.co_teaching.CoTeaching"

InputType = Literal["images", "vectors"]
# `dense` is the subset of `vectors` that excludes the built-in bags of words.
RevisionScope = Literal["images", "vectors", "dense"]
# The recipes that `register_method_class` has made, by class path.
_recipes_by_class_path: dict[str, "MethodRecipe"] = {}


class TrainerOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The arguments of Lightning's `Trainer` that are part of a method's definition."""

    gradient_clip_val: Weight | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    accumulate_grad_batches: Count = 1

    @property
    def non_default_arguments(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        return msgspec.to_builtins(self)


class MethodRecipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The schema of a method's YAML file."""

    class_path: str = ""
    # The parent recipe: a built-in method, or a path relative to this file.
    extends: str | None = None
    name: str = ""
    label: str = ""
    # LaTeX that replaces `label` in .tex files, unescaped. Like `label`, it is not inherited.
    latex_label: str = ""
    # Incremented when a built-in method's results change, which makes its stored results stale.
    revision: int = 1
    # Replaces `revision` for one input type, if only that type's results changed.
    revision_for: dict[RevisionScope, int] = {}
    init_args: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    # Settings that apply to one input type only.
    settings_for: dict[InputType, dict[str, Any]] = {}
    trainer: TrainerOptions | None = None
    trains_on: Literal["noisy-source", "clean-source", "clean-target"] = "noisy-source"
    # The method that relabels the source before this one starts.
    first_stage: str | None = None
    # The settings and arguments that `tune` varies.
    search: dict[str, SearchSpace] = {}
    # Computed on loading: the `init_args` that come unchanged from the parent recipe.
    inherited: tuple[str, ...] = ()

    def get_settings(self, images: bool) -> dict[str, Any]:
        """Return the recipe's settings for image inputs if `images`, or else for vectors."""
        return self.settings | self.settings_for.get("images" if images else "vectors", {})

    def get_revision(self, scope: RevisionScope) -> int:
        """Return the recipe's revision for the inputs in `scope`."""
        if scope == "dense" and scope not in self.revision_for:
            scope = "vectors"
        return self.revision_for.get(scope, self.revision)

    def apply_task_arguments(self, task_args: Mapping[str, Mapping[str, Any]]) -> "MethodRecipe":
        """Return a copy with `task_args`, a task's `init_args` by method name, merged in.

        The task's arguments for a parent recipe apply too, unless this recipe sets them.
        """
        explicit_args = {
            name: value for name, value in self.init_args.items() if name not in self.inherited
        }
        parent_args = {}
        if self.extends:
            parent_args = load_method(self.extends).apply_task_arguments(task_args).init_args
        init_args = {**parent_args, **explicit_args, **task_args.get(self.name, {})}
        return replace(self, init_args=init_args)


@dataclass(frozen=True)
class ResolvedMethod:
    """A method with its final settings, which the runs of a cohort share.

    Args:
        method: The recipe, with its final `init_args` and `revision`.
        settings: The final settings.
        code: The method's class. It is a snapshot, so later edits to its files have no effect.
        trunk: The class that the `trunk` setting names, if any.
        first_stage: The method that relabels the source first, if any.
        overrides: The user's overrides, for display. The other fields already include them.
    """

    method: MethodRecipe
    settings: Settings
    code: ClassReference
    trunk: ClassReference | None
    first_stage: "ResolvedMethod | None" = None
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def recipe(self) -> dict[str, Any]:
        """The method's definition, apart from its settings. Result keys hash this dictionary."""
        method = self.method
        first_stage_recipe = None
        if self.first_stage:
            first_stage_recipe = self.first_stage.recipe
            if self.first_stage.settings != self.settings:
                first_stage_recipe["settings"] = self.first_stage._settings_identity
        recipe: dict[str, Any] = {
            "name": method.name,
            "class": self.code.identity,
            "revision": method.revision,
            "init_args": method.init_args,
            "trains_on": method.trains_on,
            "first_stage": first_stage_recipe,
        }
        if method.trainer:
            recipe["trainer"] = method.trainer.non_default_arguments
        return recipe

    @property
    def stages(self) -> list["ResolvedMethod"]:
        """Any first stage, followed by this method."""
        return [self.first_stage, self] if self.first_stage else [self]

    @property
    def user_classes(self) -> list[ClassReference]:
        """Those of `code` and `trunk` that are user-supplied."""
        return [code for code in (self.code, self.trunk) if code and not code.is_built_in]

    @property
    def user_class_identities(self) -> list[str]:
        """The identities of `user_classes`."""
        return [code.identity for code in self.user_classes]

    @property
    def has_user_code(self) -> bool:
        return any(stage.user_classes for stage in self.stages)

    @cached_property
    def identity(self) -> str:
        """The method's part of a result key."""
        return hash_json([ENGINE_REVISION, self.recipe, self._settings_identity])

    @property
    def _settings_identity(self) -> dict[str, Any]:
        identity = self.settings.as_dict()
        if self.trunk:
            identity["trunk"] = self.trunk.identity
            if self.trunk.may_use_library("timm"):
                identity["trunk_revision"] = TIMM_TRUNK_REVISION
        return identity


@cache
def get_built_in_methods() -> dict[str, MethodRecipe]:
    """Return the recipes in baselines/, by name."""
    paths = sorted(get_built_in_directory("baselines").glob("*.yaml"))
    return {path.stem: _read_method(path) for path in paths}


def register_method_class(method_class: type) -> str:
    """Return a name for `method_class` that `load_method` accepts.

    A built-in class gets its basic recipe. Any other gets one that has the class's name.
    """
    class_path = register_class(method_class)
    built_in_names = [
        name
        for name, recipe in get_built_in_methods().items()
        if recipe.class_path == class_path
        and recipe.trains_on == "noisy-source"
        and not (recipe.extends or recipe.first_stage)
    ]
    if built_in_names:
        return min(built_in_names, key=len)
    name = method_class.__name__
    _recipes_by_class_path[class_path] = MethodRecipe(class_path=class_path, name=name, label=name)
    return class_path


def load_method(name: str | type) -> MethodRecipe:
    """Return the recipe for `name`: a built-in method, the path of a YAML file, or a class."""
    if isinstance(name, type):
        name = register_method_class(name)
    if name in _recipes_by_class_path:
        return _recipes_by_class_path[name]
    if is_recipe_path(name):
        return _read_method(Path(name))
    if name.lower() not in get_built_in_methods():
        raise make_unknown_name_error("method", name, get_built_in_methods())
    return get_built_in_methods()[name.lower()]


def _read_method(path: Path, descendants: tuple[Path, ...] = ()) -> MethodRecipe:
    """Read `path` and its ancestors. `descendants`, the recipes that extend it, detect a cycle."""
    if path.resolve() in descendants:
        raise UserError(f"{path} extends itself, directly or through other recipes")
    recipe = replace(read_recipe(path, MethodRecipe), inherited=())
    if recipe.first_stage and is_recipe_path(recipe.first_stage):
        recipe = replace(recipe, first_stage=str((path.parent / recipe.first_stage).resolve()))
    for settings in (recipe.settings, *recipe.settings_for.values()):
        resolve_setting_paths(settings, path.parent)
    if recipe.extends:
        if is_recipe_path(recipe.extends):
            parent_path = (path.parent / recipe.extends).resolve()
            recipe = replace(recipe, extends=str(parent_path))
        else:
            parent_path = find_built_in_path("baselines", "method", recipe.extends)
        recipe = _merge_parent(recipe, _read_method(parent_path, (*descendants, path.resolve())))
    if not recipe.class_path:
        raise UserError(f"{path} needs a `class_path`, or a method that it `extends`")
    name = recipe.name or path.stem
    class_path = resolve_class_path(recipe.class_path, path.parent)
    return replace(recipe, name=name, label=recipe.label or name, class_path=class_path)


def _merge_parent(recipe: MethodRecipe, parent: MethodRecipe) -> MethodRecipe:
    # Revisions count from 1 and are summed, so incrementing either makes the child's results stale.
    revision_for = {
        scope: parent.get_revision(scope) + recipe.get_revision(scope) - 1
        for scope in parent.revision_for | recipe.revision_for
    }
    settings_for = {
        input_type: parent.settings_for.get(input_type, {}) | settings
        for input_type, settings in (parent.settings_for | recipe.settings_for).items()
    }
    return replace(
        recipe,
        class_path=recipe.class_path or parent.class_path,
        revision=parent.revision + recipe.revision - 1,
        revision_for=revision_for,
        init_args=parent.init_args | recipe.init_args,
        inherited=tuple(name for name in parent.init_args if name not in recipe.init_args),
        settings=parent.settings | recipe.settings,
        settings_for=settings_for,
        trainer=recipe.trainer or parent.trainer,
        search=recipe.search or parent.search,
        trains_on=parent.trains_on if recipe.trains_on == "noisy-source" else recipe.trains_on,
        first_stage=recipe.first_stage or parent.first_stage,
    )


def resolve_method(
    method: MethodRecipe,
    task_settings: Mapping[str, Any],
    overrides: Mapping[str, Any],
    task_args: Mapping[str, Mapping[str, Any]] | None = None,
    bag_of_words: bool = False,
) -> ResolvedMethod:
    """Compute the final settings and arguments of `method`, and snapshot its classes.

    Args:
        method: The recipe. Its settings take precedence over `task_settings`.
        task_settings: The settings of the task at its profile.
        overrides: The user's values by `name` or `method.name`. They take precedence over all else.
        task_args: The task's `init_args`, by method name.
        bag_of_words: Whether the task's data is a built-in bag of words or text.
    """
    applied_overrides = select_overrides(method, overrides)
    values = {key.rpartition(".")[2]: value for key, value in applied_overrides.items()}
    # A method with its own `weight_decay`, say, must not get the optimiser's as well.
    shadowed_names = method.init_args.keys() & OPTIONAL_SETTINGS
    setting_overrides = {
        name: value
        for name, value in values.items()
        if name in SETTINGS and name not in shadowed_names
    }
    resolve_setting_paths(setting_overrides, Path.cwd())
    argument_overrides = {
        name: value
        for name, value in values.items()
        if name in method.init_args or name not in SETTINGS
    }
    images = task_settings.get("network") == "convolutional"
    settings = make_settings({**task_settings, **method.get_settings(images), **setting_overrides})
    if method.class_path == CO_TEACHING_CLASS_PATH:
        settings = _limit_forget_rate_ramp(settings)
    init_args = method.apply_task_arguments(task_args or {}).init_args | argument_overrides
    scope: RevisionScope = "dense"
    if images:
        scope = "images"
    elif bag_of_words and not settings.backbone:
        scope = "vectors"
    method = replace(method, init_args=init_args, revision=method.get_revision(scope))
    first_stage = None
    if method.first_stage:
        first_stage = resolve_method(
            _load_first_stage(method), settings.as_dict(), overrides, task_args, bag_of_words
        )
        _check_data_settings(method, settings, first_stage)
        applied_overrides = first_stage.overrides | applied_overrides
    trunk = snapshot_class(settings.trunk) if settings.trunk else None
    code = snapshot_class(method.class_path)
    return ResolvedMethod(method, settings, code, trunk, first_stage, applied_overrides)


def _limit_forget_rate_ramp(settings: Settings) -> Settings:
    """Return settings under which Co-teaching's ramp takes at most the first half of its epochs.

    A middle epoch counts as part of that half if two more follow it. The limit is applied to the
    settings, and not in the method, so that a result's key records the schedule that was trained.
    """
    epochs = max(settings.epochs, 2 * CO_TEACHING_EPOCH_DIVISOR)
    stage_epochs = epochs // CO_TEACHING_EPOCH_DIVISOR
    ramp_epochs = min(
        settings.arguments["ramp_epochs"], (stage_epochs + 1) // 2, max(1, stage_epochs - 2)
    )
    return make_settings(settings.as_dict() | {"epochs": epochs, "ramp_epochs": ramp_epochs})


def _load_first_stage(method: MethodRecipe) -> MethodRecipe:
    stage = load_method(method.first_stage or "")
    if stage.first_stage or stage.trains_on != "noisy-source":
        raise UserError(
            f"{stage.name} cannot be the `first_stage` of {method.name}: that requires "
            "`trains_on: noisy-source` and no `first_stage`, got "
            f"`trains_on: {stage.trains_on}` and `first_stage: {stage.first_stage}`"
        )
    return stage


def _check_data_settings(
    method: MethodRecipe, settings: Settings, first_stage: ResolvedMethod
) -> None:
    for name in DATA_SETTINGS:
        expected = getattr(first_stage.settings, name)
        actual = getattr(settings, name)
        if actual != expected:
            raise UserError(
                f"{method.name} shares its samples with its first stage, "
                f"{first_stage.method.name}, so its `settings` need `{name}: {expected}`, "
                f"got {actual}"
            )


def select_overrides(method: MethodRecipe, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `overrides` that apply to `method`.

    Those of the form `method.name` come last, and so take precedence.
    """
    keys = [key for key in overrides if key in SETTINGS or key in method.init_args]
    keys += [key for key in overrides if key.rpartition(".")[0].lower() == method.name.lower()]
    return {key: to_builtins(key, overrides[key]) for key in keys}


def check_overrides(methods: Iterable[str], overrides: Mapping[str, Any]) -> None:
    """Raise a `UserError` if two `methods` share a name, or a key of `overrides` is ambiguous."""
    recipes = [load_method(name) for name in methods]
    first_stages = [_load_first_stage(recipe) for recipe in recipes if recipe.first_stage]
    by_name: dict[str, MethodRecipe] = {}
    for recipe in recipes + first_stages:
        if by_name.setdefault(recipe.name.lower(), recipe) != recipe:
            raise UserError(f"two methods are named {recipe.name!r}; give yours another `name`")
    for key in overrides:
        method_name, _, name = key.rpartition(".")
        if not method_name:
            _check_unqualified_override(name, list(by_name.values()))
        elif method_name.lower() not in by_name:
            raise make_unknown_name_error(f"method in --set {key}:", method_name, by_name)


def _check_unqualified_override(name: str, recipes: list[MethodRecipe]) -> None:
    """Raise unless `name` refers to the same parameter in all `recipes` that it would affect."""
    declaring = [recipe for recipe in recipes if name in recipe.init_args]
    if not declaring and name not in SETTINGS:
        argument_names = [argument for recipe in recipes for argument in recipe.init_args]
        error = make_unknown_name_error("setting", name, [*SETTINGS, *argument_names])
        raise UserError(f"{error} (set a method's argument as METHOD.{name}=…)")
    affected = recipes if name in SETTINGS else declaring
    # Recipes of one class that differ in an argument are ablations, which one value would merge.
    meanings = {
        (recipe.class_path, repr(recipe.init_args[name])) if recipe in declaring else None
        for recipe in affected
    }
    if len(meanings) > 1:
        method_names = ", ".join(recipe.name for recipe in affected)
        raise UserError(
            f"{name!r} is ambiguous among {method_names}; "
            f"name the method, as in --set {declaring[0].name}.{name}=…"
        )
