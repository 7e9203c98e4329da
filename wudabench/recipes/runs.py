"""Runs, their result keys, and the expansion of a grid into runs.

A run is one combination of task, noise, method, profile and seed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from wudabench.errors import UserError
from wudabench.recipes.loader import hash_json
from wudabench.recipes.methods import (
    ResolvedMethod,
    get_built_in_methods,
    load_method,
    resolve_method,
)
from wudabench.recipes.settings import SETTINGS, make_settings
from wudabench.recipes.tasks import NO_NOISE, Noise, Task, load_tasks, parse_noise

# Increment when users' files are read or encoded differently. Only their tasks become stale.
READING_REVISION = 6
# Increment when a backbone's features are computed differently.
BACKBONE_REVISION = 1
# Increment when images are corrupted differently. Only runs with F or M noise become stale.
CORRUPTION_REVISION = 1
# The maximum number of runs in one grid.
MAX_RUNS = 1_000_000
# How a table discloses each value of `trains_on` other than the default.
LABEL_SOURCES = {"clean-source": "clean source labels", "clean-target": "target labels"}


@dataclass(frozen=True)
class Run:
    """One training of the method `setup` on `task`, with `noise`, at `profile`, from `seed`.

    `fingerprint` is a hash of the data's content. It is empty until
    `wudabench.data.registry.attach_fingerprints` has read the files.
    """

    task: Task
    noise: Noise
    setup: ResolvedMethod
    profile: str
    seed: int
    fingerprint: str = ""

    @cached_property
    def definition(self) -> str:
        """A hash of everything that determines the result, except the data's content."""
        source, target = self.task.source, self.task.target
        domains = [
            (domain.name, domain.label, READING_REVISION)
            if domain.train
            else (domain.name, domain.label)
            for domain in (*source.members, target)
        ]
        parts: list[Any] = [
            self.task.name,
            domains,
            str(self.noise),
            self.setup.identity,
            self.profile,
            self.seed,
            *(column for member in source.members for column in member.noisy_columns),
        ]
        if self.setup.settings.backbone:
            parts.append(BACKBONE_REVISION)
        if self.task.seeded_as:
            parts.append({"seeded_as": self.task.seeded_as})
        if self.noise.corruption_rate:
            parts.append(CORRUPTION_REVISION)
        return hash_json(parts)

    @cached_property
    def key(self) -> str:
        """The hash of `definition` and `fingerprint`, under which the result is stored."""
        return hash_json([self.definition, self.fingerprint])

    @property
    def random_key(self) -> str:
        """The seed of all of the run's generators.

        It excludes the method, so that all methods get the same noisy labels.
        """
        return f"{self.task.seeded_as or self.task.name}/{self.seed}"

    def get_first_stage(self) -> "Run":
        """Return the run of the method's first stage, which must exist."""
        assert self.setup.first_stage
        return replace(self, setup=self.setup.first_stage)

    def __str__(self) -> str:
        return f"{self.task.name} {self.noise} {self.setup.method.name} seed {self.seed}"


def expand_grid(
    tasks: Sequence[str],
    methods: Sequence[str],
    profile: str,
    noise: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> list[Run]:
    """Return one run for each combination of the arguments, without duplicates.

    Args:
        tasks: Task names, family names or recipe paths, as `load_tasks` accepts.
        methods: Built-in method names or recipe paths.
        profile: One of `PROFILES`.
        noise: Noise names, such as "S20". By default, those of each task's recipe. A method that
            trains on clean labels runs without noise.
        seeds: By default, as many as the task's profile specifies, from 0.
        overrides: Values of settings and method arguments, by `name` or `method.name`.
    """
    recipes = [load_method(name) for name in methods]
    loaded_tasks = [task for name in tasks for task in load_tasks(name, profile)]
    runs: list[Run] = []
    for task, recipe in product(loaded_tasks, recipes):
        setup = resolve_method(
            recipe, task.settings, overrides or {}, task.init_args, task.bag_of_words
        )
        noises = [parse_noise(name) for name in noise or task.noise]
        if recipe.trains_on != "noisy-source":
            noises = [NO_NOISE]
        task_seeds = range(task.seeds) if seeds is None else seeds
        if len(runs) + len(noises) * len(task_seeds) > MAX_RUNS:
            raise UserError(
                f"the grid has more than {MAX_RUNS:,} runs; use fewer tasks, methods or seeds"
            )
        runs += [
            Run(task, run_noise, setup, profile, int(seed))
            for run_noise in noises
            for seed in task_seeds
        ]
    return deduplicate_runs(runs)


def deduplicate_runs(runs: Iterable[Run]) -> list[Run]:
    """Return `runs` with one run per `definition`.

    Results identify a task by its name alone, so two tasks with the same name are an error.
    """
    by_definition: dict[str, Run] = {}
    tasks: dict[tuple[str, str], Task] = {}
    for run in runs:
        first_task = tasks.setdefault((run.task.name, run.profile), run.task)
        if first_task != run.task:
            raise UserError(
                f"two tasks are named {first_task.name!r} ({first_task.address} and "
                f"{run.task.address}); give one another name under `tasks`"
            )
        by_definition[run.definition] = run
    return list(by_definition.values())


def list_departures(run: Run, command_overrides: Mapping[str, Any]) -> list[str]:
    """Describe how `run` departs from its task's settings, which a table must disclose.

    Each change that the method's recipe or a table's row makes gives one `name=value`.
    `command_overrides` are omitted, because the caption already lists them.
    """
    setup = run.setup
    task_settings = make_settings(run.task.settings).as_dict()
    settings = setup.settings.as_dict()
    changes = {name: settings.get(name) for name in SETTINGS}
    changes = {name: value for name, value in changes.items() if value != task_settings.get(name)}
    for key, value in setup.overrides.items():
        name = key.rpartition(".")[2]
        if key in command_overrides and command_overrides[key] == value:
            changes.pop(name, None)
        elif name not in SETTINGS:
            changes[name] = value
    if setup.method.trainer:
        changes |= setup.method.trainer.non_default_arguments
    departures = [_format_change(name, value) for name, value in changes.items()]
    if setup.method.trains_on in LABEL_SOURCES:
        departures.append(LABEL_SOURCES[setup.method.trains_on])
    if setup.first_stage:
        departures += _list_first_stage_departures(setup, setup.first_stage)
    return departures


def _list_first_stage_departures(setup: ResolvedMethod, first_stage: ResolvedMethod) -> list[str]:
    built_in = get_built_in_methods().get(setup.method.name)
    if built_in and built_in.first_stage == setup.method.first_stage:
        return []  # A built-in method's first stage is part of the protocol.
    settings = first_stage.method.get_settings(setup.settings.network == "convolutional")
    changes = "".join(f" {_format_change(name, value)}" for name, value in settings.items())
    return [f"first stage {first_stage.method.name}{changes}"]


def _format_change(name: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        value = f"[{', '.join(map(str, value))}]"
    elif isinstance(value, str) and Path(value).is_absolute():
        value = Path(value).name
    return f"{name}={value}"
