"""Task recipes, from tasks/ or a user's files, and the names of label noise.

One recipe file defines a `TaskSuite`, which the docs and the command line call a family.
"""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from wudabench.errors import UserError, make_unknown_name_error
from wudabench.recipes.loader import (
    find_built_in_path,
    get_built_in_directory,
    is_recipe_path,
    read_recipe,
    resolve_setting_paths,
)
from wudabench.recipes.settings import Count

# The three published label sets of CIFAR-10N that each hold one annotation per image.
ANNOTATOR_NOISES = ("random1", "random2", "random3")
# The rules that pick a sample's label from its human annotations: the only one, a random one, the
# most frequent one, and that of the least accurate annotator. The last uses the true labels, so it
# is a constructed worst case.
REAL_NOISES = ("given", "vote", "majority", "worst-voter", *ANNOTATOR_NOISES)
# Other names of real noises, without separators and without the word "label".
REAL_NOISE_ALIASES = {
    "aggre": "majority",
    "aggregate": "majority",
    "worse": "worst-voter",
    "worst": "worst-voter",
    "rand1": "random1",
    "rand2": "random2",
    "rand3": "random3",
}
# The profile names, in increasing order of cost.
PROFILES = ("smoke", "quick", "standard", "paper")
# The suffix of a task name that subsamples the target's classes to 80/20.
UNBALANCED_SUFFIX = "+unbalanced"
# The number of seeds of a profile that does not set `seeds`.
DEFAULT_SEED_COUNT = 3


class Noise(NamedTuple):
    """A noise model.

    `type` is "S" (symmetric), "P" (pair), "I" (instance-dependent), "F" (corrupted images),
    "M" ("F" and "S", each at half the rate) or one of `REAL_NOISES`. `percent` is the rate, which
    is 0 for real noise.
    """

    type: str
    percent: float

    @property
    def rate(self) -> float:
        return self.percent / 100

    @property
    def corruption_rate(self) -> float:
        """The probability that a source image is corrupted."""
        return {"F": self.rate, "M": self.rate / 2}.get(self.type, 0.0)

    @property
    def label_noise(self) -> "Noise":
        """The part of this noise that changes labels."""
        return {"F": NO_NOISE, "M": Noise("S", self.percent / 2)}.get(self.type, self)

    @property
    def is_real(self) -> bool:
        return self.type in REAL_NOISES

    def __str__(self) -> str:
        if self.is_real:
            return self.type
        return f"{self.type}{self.percent:g}" if self.percent else "none"


# The canonical form of every synthetic noise with a rate of 0.
NO_NOISE = Noise("S", 0.0)


def parse_noise(text: str) -> Noise:
    """Parse `text`, such as S20, P45, F40, none, majority or aggre_label, ignoring case."""
    name = strip_separators(text).replace("label", "")
    if name in ("none", "clean"):
        return NO_NOISE
    real_noises = {strip_separators(noise): noise for noise in REAL_NOISES} | REAL_NOISE_ALIASES
    if name in real_noises:
        return Noise(real_noises[name], 0.0)
    match = re.fullmatch(r"([SPIFM])([1-9]\d*(?:\.\d+)?|0(?:\.\d+)?|0\d)", text.upper())
    if not match or float(match[2]) > 100:
        raise UserError(
            f"unknown noise {text!r}; write S (symmetric), P (pair), I (instance-dependent), "
            "F (corrupted images) or M (mixed) and a percentage, as in S20, or none, "
            f"or a real noise: {', '.join(REAL_NOISES)}"
        )
    return Noise(match[1], float(match[2])) if float(match[2]) else NO_NOISE


def strip_separators(name: str) -> str:
    """Return `name` in lower case, without hyphens, underscores or spaces."""
    return re.sub(r"[-_ ]", "", name.lower())


class Recipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of the structs that make up a task recipe."""


class Domain(Recipe, frozen=True, kw_only=True):
    """The built-in data set `name` or, if `train` is set, a user's files."""

    name: str = ""
    train: str | None = None
    test: str | None = None
    # The column that holds the true labels.
    label: str | None = None
    # Real noise, as columns of `train`: one per annotator.
    noisy: str | tuple[str, ...] = ()
    # Real noise, as a table of annotations or a `path label` list.
    noisy_file: str | None = None

    @property
    def noisy_columns(self) -> tuple[str, ...]:
        return (self.noisy,) if isinstance(self.noisy, str) else self.noisy

    @property
    def members(self) -> tuple["Domain", ...]:
        """The data sets whose samples make up this domain."""
        return (self,)


class PooledDomain(Domain, frozen=True, kw_only=True):
    """A source that concatenates the samples of `domains`. Its `name` joins theirs with "+"."""

    domains: tuple[Domain, ...] = ()

    @property
    def members(self) -> tuple[Domain, ...]:
        return self.domains


def has_user_data(*domains: Domain) -> bool:
    """Return whether any samples of `domains` come from a user's files."""
    return any(member.train for domain in domains for member in domain.members)


def has_user_files(*domains: Domain) -> bool:
    """Return whether any samples or annotations of `domains` come from a user's files."""
    members = [member for domain in domains for member in domain.members]
    return any(member.train or member.noisy_file for member in members)


class TaskEntry(Recipe, frozen=True, kw_only=True):
    """An entry of `tasks`: the names of its `source` and `target`, and its `label` in tables."""

    # The data sets of a list are pooled.
    source: str | Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    target: str
    label: str = ""
    # A stand-in task runs only when it is named: the suite's name selects the other tasks.
    stand_in: bool = False
    # The name of another task whose seeds this one shares, so that both get the same noisy labels.
    seeded_as: str | None = None

    def __post_init__(self) -> None:
        names = self.source_names
        if len(set(names)) < len(names):
            raise ValueError(f"`source` names a data set twice: {list(names)}")
        if len(names) > 1 and self.target in names:
            raise ValueError(f"`source` is {list(names)}, which includes the target")

    @property
    def source_names(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source


class Profile(Recipe, frozen=True, kw_only=True):
    """An entry of `profiles`: what one profile changes in its suite."""

    seeds: Count | None = None
    # The data sets to substitute, by the name that they replace.
    data: dict[str, str] = {}
    settings: dict[str, Any] = {}
    # By method name: arguments that replace those of the method's recipe.
    init_args: dict[str, dict[str, Any]] = {}


class TaskSuite(Recipe, frozen=True, kw_only=True):
    """The schema of a task recipe's YAML file: tasks that share their settings and profiles."""

    tasks: dict[str, TaskEntry]
    # A built-in suite whose settings and profiles this one inherits.
    extends: str | None = None
    noise: tuple[str, ...] = ("none",)
    # Whether its built-in data sets are bags of words or text. It selects a method's revision.
    bag_of_words: bool = False
    data: dict[str, Domain] = {}
    settings: dict[str, Any] = {}
    init_args: dict[str, dict[str, Any]] = {}
    profiles: dict[str, Profile] = {}


@dataclass(frozen=True)
class Task:
    """One task of a suite, with one profile's data, settings and arguments applied."""

    name: str
    # The argument of `load_tasks` that selects this task alone.
    address: str = field(compare=False)
    label: str
    source: Domain
    target: Domain
    noise: tuple[str, ...]
    seeds: int
    settings: dict[str, Any]
    init_args: dict[str, dict[str, Any]]
    seeded_as: str | None = None
    bag_of_words: bool = False
    # The source's data sets before the profile substitutes any.
    declared_sources: tuple[Domain, ...] = field(default=(), compare=False)

    @property
    def unbalanced(self) -> bool:
        return self.name.endswith(UNBALANCED_SUFFIX)


@cache
def get_built_in_suites() -> dict[str, TaskSuite]:
    """Return the suites in tasks/, by name."""
    paths = sorted(get_built_in_directory("tasks").glob("*.yaml"))
    return {path.stem: _read_suite(path) for path in paths}


def load_tasks(selector: str, profile: str) -> list[Task]:
    """Return the tasks that `selector` names, at `profile`.

    `selector` is a built-in task, a built-in suite, `recipe.yaml` or `recipe.yaml:task`, optionally
    followed by `+unbalanced`.
    """
    if profile not in PROFILES:
        raise make_unknown_name_error("profile", profile, PROFILES)
    name = selector.removesuffix(UNBALANCED_SUFFIX)
    suffix = selector[len(name) :]
    file, _, task_name = (name, "", "") if is_recipe_path(name) else name.rpartition(":")
    if is_recipe_path(file):
        # The suite is named "", so that a path without a task name selects all of it.
        suites = {"": _read_suite(Path(file))}
        prefix = f"{file}:"
        requested = task_name
    else:
        suites = get_built_in_suites()
        prefix = ""
        known_names = [*suites, *(task for suite in suites.values() for task in suite.tasks)]
        spellings = {strip_separators(known_name): known_name for known_name in known_names}
        requested = spellings.get(strip_separators(name), name.lower())
    suites_by_task = {task: suite for suite in suites.values() for task in suite.tasks}
    if requested in suites:
        names = [task for task, entry in suites[requested].tasks.items() if not entry.stand_in]
    elif requested in suites_by_task:
        names = [requested]
    else:
        raise make_unknown_name_error("task", requested, filter(None, [*suites, *suites_by_task]))
    return [_resolve_task(suites_by_task[task], prefix, task, suffix, profile) for task in names]


def _resolve_task(suite: TaskSuite, prefix: str, name: str, suffix: str, profile_name: str) -> Task:
    entry = suite.tasks[name]
    profile = suite.profiles.get(profile_name, Profile())

    def get_domain(data_name: str) -> Domain:
        return replace(suite.data.get(data_name, Domain()), name=data_name)

    def resolve_domain(data_name: str) -> Domain:
        return get_domain(profile.data.get(data_name, data_name))

    sources = tuple(map(resolve_domain, entry.source_names))
    source = sources[0]
    if len(sources) > 1:
        source = PooledDomain(name="+".join(member.name for member in sources), domains=sources)
    return Task(
        name=name + suffix,
        address=prefix + name + suffix,
        label=(entry.label or name) + (", 80/20 target" if suffix else ""),
        source=source,
        target=resolve_domain(entry.target),
        noise=suite.noise,
        seeds=profile.seeds or DEFAULT_SEED_COUNT,
        settings=suite.settings | profile.settings,
        init_args=_merge_init_args(suite.init_args, profile.init_args),
        seeded_as=entry.seeded_as and entry.seeded_as + suffix,
        bag_of_words=suite.bag_of_words and not has_user_data(source),
        declared_sources=tuple(map(get_domain, entry.source_names)),
    )


def _read_suite(path: Path) -> TaskSuite:
    suite = read_recipe(path, TaskSuite)
    for name in suite.profiles:
        if name not in PROFILES:
            raise UserError(f"{path}: {make_unknown_name_error('profile', name, PROFILES)}")
    for settings in (suite.settings, *(profile.settings for profile in suite.profiles.values())):
        resolve_setting_paths(settings, path.parent)

    def resolve_path(file: str | None) -> str | None:
        return file and str((path.parent / file).resolve())

    data = {
        name: replace(
            domain,
            train=resolve_path(domain.train),
            test=resolve_path(domain.test),
            noisy_file=resolve_path(domain.noisy_file),
        )
        for name, domain in suite.data.items()
    }
    suite = replace(suite, data=data)
    return _merge_parent(suite, suite.extends) if suite.extends else suite


def _merge_parent(suite: TaskSuite, parent_name: str) -> TaskSuite:
    parent = _read_suite(find_built_in_path("tasks", "family", parent_name))
    profiles = {}
    for name in PROFILES:
        parent_profile = parent.profiles.get(name, Profile())
        profile = suite.profiles.get(name, Profile())
        inherited_data = {
            data_name: substitute
            for data_name, substitute in parent_profile.data.items()
            if data_name not in suite.data
        }
        # The suite's top-level values take precedence over its parent's in every profile.
        profiles[name] = Profile(
            seeds=profile.seeds or parent_profile.seeds,
            data=inherited_data | profile.data,
            settings=parent_profile.settings | suite.settings | profile.settings,
            init_args=_merge_init_args(
                parent.init_args, parent_profile.init_args, suite.init_args, profile.init_args
            ),
        )
    return replace(
        suite,
        bag_of_words=suite.bag_of_words or parent.bag_of_words,
        settings=parent.settings | suite.settings,
        profiles=profiles,
    )


def _merge_init_args(*layers: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Merge mappings from method name to arguments. Later `layers` take precedence."""
    merged: dict[str, dict[str, Any]] = {}
    for layer in layers:
        merged |= {method: merged.get(method, {}) | values for method, values in layer.items()}
    return merged
