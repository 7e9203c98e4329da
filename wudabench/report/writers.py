"""Output formats: tables as Markdown, LaTeX and CSV, and self-contained HTML pages.

Labels may be user-supplied, so every format escapes all text.
"""

__lazy_modules__ = ["jinja2"]

import re
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from wudabench.report.latex import format_latex, format_latex_figure
from wudabench.report.layout import Entry, Table
from wudabench.report.tables import RANKS_SUFFIX, SUBTITLES
from wudabench.results import format_csv

if TYPE_CHECKING:
    from wudabench.report.plotting import RenderedFigure


def format_markdown(table: Table) -> str:
    """Return `table` as Markdown: a heading, aligned columns and the caption."""
    rows = [[_escape_markdown(text) for text in table.header]]
    rows += [[_format_markdown_entry(entry) for entry in row] for row in table.rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows)]
    label_count = table.label_column_count
    rules = ["-" * width for width in widths[:label_count]]
    rules += ["-" * (width - 1) + ":" for width in widths[label_count:]]
    rows.insert(1, rules)
    lines = [f"### {_escape_markdown(table.title)}", ""]
    for row in rows:
        cells = [*map(str.ljust, row[:label_count], widths)]
        cells += map(str.rjust, row[label_count:], widths[label_count:])
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", _escape_markdown(table.caption), ""])


def _format_markdown_entry(entry: Entry) -> str:
    text = _escape_markdown(entry.text)
    return f"**{text}**" if entry.bold else text


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]&$~]|\b_|_\b)", r"\\\1", text).replace("\n", " ")


# The formatter for each file extension in which a table is written.
FORMATTERS: dict[str, Callable[[Table], str]] = {
    "md": format_markdown,
    "tex": format_latex,
    "csv": lambda table: format_csv(table.records),
}


def make_table_files(
    tables: Sequence[Table], directory: Path, rank_plot: "RenderedFigure | None" = None
) -> dict[Path, bytes | None]:
    """Return the files of `tables`, a main table and its companions, and `rank_plot`, by path.

    Absent companions map to None, so that stale files in `directory` are deleted.
    """
    name = tables[0].name
    files: dict[Path, bytes | None] = {}
    for suffix, extension in product(SUBTITLES, FORMATTERS):
        files[directory / f"{name}{suffix}.{extension}"] = None
    for extension in ("png", "pdf"):
        files[directory / f"{name}{RANKS_SUFFIX}.{extension}"] = None
    for table, (extension, formatter) in product(tables, FORMATTERS.items()):
        files[directory / f"{table.name}.{extension}"] = formatter(table).encode()
    if rank_plot:
        files |= rank_plot.make_files(directory)
    return files


def make_figure_files(figure: "RenderedFigure", directory: Path) -> dict[Path, bytes | None]:
    """Return the images of `figure`, and a LaTeX float with its caption, by path in `directory`."""
    latex = format_latex_figure(figure.name, figure.title, figure.caption, figure.provenance)
    return {**figure.make_files(directory), directory / f"{figure.name}.tex": latex.encode()}


def render_html(template: str, **values: Any) -> str:
    """Render the file `template` from templates/ with `values`, which are escaped."""
    loader = PackageLoader("wudabench.report")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template(template).render(**values)
