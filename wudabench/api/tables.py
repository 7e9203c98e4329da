"""`wudabench.make_table`: the `table` command from Python."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from wudabench.api.arguments import (
    MethodName,
    Name,
    parse_methods,
    parse_name,
    parse_names,
    parse_seeds,
    parse_settings,
)
from wudabench.cli import build_parser
from wudabench.cli.report import train_tables
from wudabench.errors import UserError
from wudabench.report.latex import format_latex
from wudabench.report.writers import format_markdown


@dataclass(frozen=True)
class FormattedTable:
    """The text of a table, which a notebook displays."""

    latex: str = field(repr=False)
    """The content of its .tex file."""
    markdown: str
    """The same table in Markdown."""
    companions: Mapping[str, "FormattedTable"] = field(default_factory=dict, repr=False)
    """The tables that go with it, such as its paired tests, by the stem of their file names."""

    def __str__(self) -> str:
        return self.markdown

    def _repr_markdown_(self) -> str:
        return self.markdown


def make_table(
    table: int | Name = "grid",
    *,
    tasks: Name | Iterable[Name] | None = None,
    methods: MethodName | Iterable[MethodName] | None = None,
    noise: str | Iterable[str] | None = None,
    seeds: int | Iterable[int] | None = None,
    profile: str = "quick",
    store: Name = "results/store",
    published: bool = False,
    settings: Mapping[str, Any] | None = None,
    metric: str = "accuracy",
    against: MethodName | None = None,
    transpose: bool = False,
    caption: Literal["short", "full"] = "full",
    device: str = "auto",
    workers: int | None = None,
) -> FormattedTable:
    """Train the runs that a table lacks, and return it, as `wudabench table` would write it.

    Args:
        table: A built-in table's number or name, a table recipe's path, or "grid" for one row for
            each of `tasks` and `noise`.
        tasks: The rows of a grid. See `run`, as for `noise`, `profile`, `store`, `settings`,
            `device` and `workers`.
        methods: The columns of a grid, or additional ones: names, recipe paths or classes.
        seeds: How many seeds to use from 0, or a list of them. By default, as many as `profile`
            has, or with `published` as many as are published.
        published: Whether to use wudabench's published runs, and train only the others.
        metric: "accuracy", "balanced_accuracy", "macro_f1" or "ece".
        against: The method that the others are tested against.
        transpose: Whether each method gets a row instead of a column.
        caption: "short" omits the hardware, the versions and departures from the settings.

    Raises:
        UserError: An argument or a method is invalid.
    """
    seed_list = [] if seeds is None else parse_seeds(seeds)
    if sorted(seed_list) != list(range(len(seed_list))):
        raise UserError(f"a table's `seeds` must be consecutive from 0, got {seed_list}")
    values = {
        "seeds": len(seed_list) or None,
        "profile": parse_name("profile", profile),
        "store": parse_name("store", store),
        "published": published,
        "metric": metric,
        "transpose": transpose,
        "caption": caption,
        "device": device,
        "workers": workers,
    }
    arguments = [f"--{name}={value}" for name, value in values.items()]
    options = build_parser().parse_with_settings(["table", *arguments, "--", str(table)])
    options.overrides = parse_settings(settings)
    if tasks is not None:
        options.tasks = parse_names("tasks", tasks)
    if noise is not None:
        options.noise = parse_names("noise", noise)
    if methods is not None:
        options.methods = parse_methods("methods", methods)
    if against is not None:
        (options.against,) = parse_methods("against", [against])
    main_table, *other_tables = train_tables(options)
    companions = {
        other.name: FormattedTable(format_latex(other), format_markdown(other))
        for other in other_tables
    }
    return FormattedTable(format_latex(main_table), format_markdown(main_table), companions)
