"""Table and figure recipes, from tables/ or a user's files, and the runs that each one shows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from wudabench.errors import UserError, make_unknown_name_error
from wudabench.recipes.loader import (
    find_built_in_path,
    get_built_in_directory,
    is_recipe_path,
    read_recipe,
)
from wudabench.recipes.methods import check_overrides
from wudabench.recipes.runs import Run, expand_grid
from wudabench.recipes.tasks import load_tasks

type TableType = Literal["accuracy", "seconds", "by-noise", "by-epoch"]
type Names = Annotated[tuple[str, ...], Meta(min_length=1)]

# The built-in methods that give lower and upper bounds, and so are added as `references`.
REFERENCE_METHODS = ("no-target", "source-only", "atda-tcs", "target-supervised")
# The start of the name of a table that exists to be a task family's leaderboard.
LEADERBOARD_PREFIX = "leaderboard-"


class RowRecipe(Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of `rows`. With a `label` it gives one row; without, one per task and noise."""

    tasks: Names
    noise: Names | None = None
    label: str | None = None
    # LaTeX that replaces `label` in .tex files, unescaped.
    latex_label: str = ""
    settings: dict[str, Any] = {}
    select: Literal["source", "information", "oracle"] | None = None
    seeds: Annotated[int, Meta(ge=1)] | None = None


class TableRecipe(Struct, frozen=True, forbid_unknown_fields=True):
    """The schema of a table's YAML file.

    A field that is None comes from the built-in table that it `extends`, or else takes the default
    of `TableConfig`.
    """

    extends: str | None = None
    title: str | None = None
    rows: Annotated[tuple[RowRecipe, ...], Meta(min_length=1)] | None = None
    methods: Names | None = None
    references: tuple[str, ...] | None = None
    kind: TableType | None = None
    average: bool | None = None
    ranks: bool | None = None
    row_ranks: bool | None = None
    champion: str | None = None
    leaderboard: bool | None = None
    stand_in: str | None = None
    y_range: tuple[float, float] | None = None


@dataclass(frozen=True)
class Row:
    """A table's row or a figure's panel, which averages over `tasks` × `noises`."""

    label: str
    tasks: tuple[str, ...]
    noises: tuple[str, ...]
    overrides: Mapping[str, Any] = field(default_factory=dict)
    # The epoch selection rule, which takes precedence over the command's.
    select: str | None = None
    # Only the seeds below this number are shown.
    seeds: int | None = None
    latex_label: str = ""


@dataclass(frozen=True)
class TableConfig:
    """A table or a figure, with its recipe's parent and paths resolved."""

    name: str
    title: str
    rows: tuple[Row, ...]
    methods: tuple[str, ...]
    # Shown after `methods` and never in bold: they are lower and upper bounds, not competitors.
    references: tuple[str, ...] = ()
    kind: TableType = "accuracy"
    average: bool = True
    # Whether to rank the methods over all rows. By default, they are ranked if `average` is true.
    ranks: bool | None = None
    # Whether each cell shows its method's rank within the row.
    row_ranks: bool = False
    # The method that the others are tested against.
    champion: str = "bnet"
    # Whether the page shows it as a leaderboard. By default, if its name has `LEADERBOARD_PREFIX`.
    leaderboard: bool = False
    # The built-in table to use instead when stand-in tasks are requested.
    stand_in: str | None = None
    # The minimum range of a figure's accuracy axis.
    y_range: tuple[float, float] = (0, 100)

    @property
    def columns(self) -> tuple[str, ...]:
        return self.methods + self.references

    @property
    def is_figure(self) -> bool:
        return self.kind.startswith("by-")

    @property
    def is_rendered_variant(self) -> bool:
        """Whether it repeats another output with rendered digits in place of SYN-DIGITS."""
        return "-rendered" in self.name

    def with_methods(self, methods: Iterable[str]) -> "TableConfig":
        """Return a copy with a column for each of `methods` that has none."""
        added = [method for method in dict.fromkeys(methods) if method not in self.columns]
        references = tuple(method for method in added if method in REFERENCE_METHODS)
        competitors = tuple(method for method in added if method not in REFERENCE_METHODS)
        return replace(
            self, methods=self.methods + competitors, references=self.references + references
        )

    def with_champion(self, method: str | None) -> "TableConfig":
        """Return a copy whose `champion` is `method`, or this table if `method` is None."""
        return replace(self.with_methods([method]), champion=method) if method else self

    def runs(
        self, profile: str, seeds: Sequence[int] | None, overrides: Mapping[str, Any]
    ) -> list[Run]:
        """Return every cell's runs. `profile`, `seeds` and `overrides` are as in `expand_grid`."""
        return [
            run
            for row in self.rows
            for run in expand_grid(
                row.tasks, self.columns, profile, row.noises, seeds, {**overrides, **row.overrides}
            )
            if not row.seeds or run.seed < row.seeds
        ]


def check_latex_label(source: str) -> None:
    """Raise a `UserError` if the `latex_label` `source` cannot compile in a table's cell."""
    unescaped = re.sub(r"\\.", "", source.replace(r"\(", "$").replace(r"\)", "$"))
    depths = list(accumulate({"{": 1, "}": -1}.get(character, 0) for character in unescaped))
    text_mode = "".join(unescaped.split("$")[::2])
    problem = None
    if depths and (min(depths) < 0 or depths[-1]):
        problem = "has unbalanced braces"
    elif unescaped.count("$") % 2:
        problem = "has an unmatched $"
    elif re.search("[&%#]", unescaped):
        problem = "has a &, % or # without a backslash"
    elif re.search("[_^]", text_mode) and r"\ensuremath" not in source:
        problem = "has a _ or ^ outside $…$"
    if problem:
        raise UserError(f"the `latex_label` '{source}' {problem}; for plain text, use `label`")


def make_rows(recipe: RowRecipe) -> tuple[Row, ...]:
    """Expand `recipe` into table rows. Rows with oracle selection say so in their labels."""
    suffix = " (ORACLE: uses target labels)" if recipe.select == "oracle" else ""
    if recipe.latex_label and not recipe.label:
        raise UserError(f"the row with `latex_label` {recipe.latex_label!r} also needs a `label`")
    check_latex_label(recipe.latex_label)
    latex_label = recipe.latex_label and recipe.latex_label + suffix

    def make_row(label: str, tasks: tuple[str, ...], noises: tuple[str, ...]) -> Row:
        return Row(
            label + suffix, tasks, noises, recipe.settings, recipe.select, recipe.seeds, latex_label
        )

    tasks = [task for name in recipe.tasks for task in load_tasks(name, "paper")]
    if recipe.label is not None:
        default_noises = {task.noise for task in tasks}
        if not recipe.noise and len(default_noises) > 1:
            raise UserError(
                f"the row {recipe.label!r} needs `noise`, because its tasks have different "
                f"defaults: {sorted(map(list, default_noises))}"
            )
        addresses = tuple(task.address for task in tasks)
        return (make_row(recipe.label, addresses, recipe.noise or tasks[0].noise),)
    rows = []
    for task in tasks:
        noises = recipe.noise or task.noise
        for noise in noises:
            label = f"{task.label} {noise}" if len(noises) > 1 else task.label
            rows.append(make_row(label, (task.address,), (noise,)))
    return tuple(rows)


def read_table_config(path: Path) -> TableConfig:
    """Read the table recipe at `path`. The recipe paths in it are relative to its directory."""

    def resolve_paths(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            str(path.parent / name) if any(map(is_recipe_path, name.split(":"))) else name
            for name in names
        )

    recipe = read_recipe(path, TableRecipe)
    fields = {name: value for name, value in structs.asdict(recipe).items() if value is not None}
    for name in ("methods", "references"):
        if name in fields:
            fields[name] = resolve_paths(fields[name])
    if recipe.champion:
        (fields["champion"],) = resolve_paths([recipe.champion])
    if recipe.rows:
        entries = (structs.replace(row, tasks=resolve_paths(row.tasks)) for row in recipe.rows)
        fields["rows"] = tuple(row for entry in entries for row in make_rows(entry))
    parent_name = fields.pop("extends", None)
    parent = get_built_in_table(parent_name) if parent_name else TableConfig("", path.stem, (), ())
    fields.setdefault("leaderboard", path.stem.startswith(LEADERBOARD_PREFIX))
    config = replace(replace(parent, name=path.stem, stand_in=None), **fields)
    if not (config.rows and config.methods):
        raise UserError(f"{path} needs `rows` and `methods`, or a table that it `extends`")
    if recipe.champion and config.champion not in config.methods:
        raise UserError(
            f"{path}: the `champion` {recipe.champion!r} is not among the `methods`, "
            f"{list(config.methods)}"
        )
    for row in recipe.rows or ():
        if row.settings:
            check_overrides(config.columns, row.settings)
    return config


@cache
def get_built_in_table(name: str) -> TableConfig:
    """Return the table or figure in tables/ whose file stem is `name`."""
    return read_table_config(find_built_in_path("tables", "table", name))


def find_table_config(command: str, name: str, stand_ins: bool = False) -> TableConfig:
    """Return the table or figure that a command line names.

    Args:
        command: "table" or "figure".
        name: The argument after the command, such as 1, 2-office or mine.yaml.
        stand_ins: Whether to return the table's `stand_in` instead, if it has one.
    """
    expects_figure = command == "figure"
    stems = (stem for stem in _list_built_in_stems() if stem.startswith("figure") == expects_figure)
    stems_by_name = {stem.removeprefix(command).lstrip("-"): stem for stem in stems}
    if name in stems_by_name:
        config = get_built_in_table(stems_by_name[name])
    elif is_recipe_path(name):
        config = read_table_config(Path(name))
    else:
        raise make_unknown_name_error(command, name, stems_by_name)
    if config.is_figure != expects_figure:
        raise UserError(f"{name} is not a {command}: its `kind` is {config.kind!r}")
    return get_built_in_table(config.stand_in) if stand_ins and config.stand_in else config


def list_built_in_tables(profile: str) -> list[TableConfig]:
    """Return the built-in tables and figures to report at `profile`, the paper's tables first.

    Every profile but `paper` already replaces SYN-DIGITS with rendered digits, so the `-rendered`
    tables would be duplicates there.
    """
    stems = sorted(_list_built_in_stems(), key=lambda stem: (not stem.startswith("table"), stem))
    configs = map(get_built_in_table, stems)
    return [config for config in configs if profile == "paper" or not config.is_rendered_variant]


def make_grid_table(
    tasks: Sequence[str], noises: Sequence[str] | None, methods: Sequence[str], profile: str
) -> TableConfig:
    """Return a table with a row for each of `tasks` × `noises`, and a column for each of `methods`.

    `tasks` are loaded at `profile`, and may be families or recipe paths.
    """
    rows = [
        Row(f"{task.label} {noise}", (task.address,), (noise,))
        for name in tasks
        for task in load_tasks(name, profile)
        for noise in noises or task.noise
    ]
    return TableConfig("grid", "Accuracy on the target", tuple(rows), ()).with_methods(methods)


def _list_built_in_stems() -> list[str]:
    return sorted(path.stem for path in get_built_in_directory("tables").glob("*.yaml"))
