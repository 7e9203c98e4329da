"""What all figures share: their size, line styles, legends and files."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from wudabench.report.layout import Layout
from wudabench.report.query import Cell, ResultIndex

# The width of every figure, in inches: about that of a page's text.
FIGURE_WIDTH = 7.5
# Matplotlib reads these both when it creates a figure and when it renders one.
RC_PARAMS: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    # Labels are users' text, in which $ is not special.
    "text.parse_math": False,
    # Publishers reject the default, Type 3 fonts.
    "pdf.fonttype": 42,
}
# (colour, marker) by method. The colours are Okabe and Ito's colour-blind-safe palette, and the
# markers distinguish the lines in greyscale. Other methods take the styles that a panel has left.
METHOD_STYLES = {
    "bnet": ("#0072B2", "o"),
    "atda": ("#E69F00", "s"),
    "co-atda": ("#009E73", "^"),
    "dan": ("#CC79A7", "v"),
    "dann": ("#56B4E9", "D"),
    "tcl": ("#D55E00", "P"),
    "atda-tcs": ("#000000", "x"),
}
# The maximum number of methods in a panel of lines: one for each style.
MAX_LINE_COUNT = len(METHOD_STYLES)
# The maximum number of markers on a line.
MAX_MARKERS = 10
# The length at which a label or a panel's title is wrapped, in characters.
LABEL_WIDTH = 26
# The total length of the labels in one row of a legend, in characters, each with its handle's.
LEGEND_WIDTH = 120
LEGEND_HANDLE_WIDTH = 8


@dataclass(frozen=True)
class RenderedFigure:
    """A Matplotlib `figure`, with the stem `name` of its files, its `title` and its `caption`.

    No caption is drawn. The files' metadata has the title and the full `provenance`.
    """

    name: str
    title: str
    caption: str
    provenance: str
    figure: Figure

    @cached_property
    def png(self) -> bytes:
        metadata = {"Software": "wudabench", "Title": self.title, "Description": self.provenance}
        content = self._render("png", metadata)
        # Freeze the layout: recomputing it for the PDF would take as long as drawing.
        self.figure.set_layout_engine("none")
        return content

    def make_files(self, directory: Path) -> dict[Path, bytes]:
        """Return the contents of the PNG and PDF files, by their paths in `directory`."""
        metadata = {"Creator": "wudabench", "Title": self.title, "Subject": self.provenance}
        return {
            directory / f"{self.name}.png": self.png,
            # Without a date, the same results give the same bytes.
            directory / f"{self.name}.pdf": self._render("pdf", metadata | {"CreationDate": None}),
        }

    def _render(self, extension: str, metadata: dict[str, Any]) -> bytes:
        buffer = io.BytesIO()
        with rc_context(RC_PARAMS):
            self.figure.savefig(buffer, format=extension, dpi=180, metadata=metadata)
        return buffer.getvalue()


def create_figure(height: float) -> Figure:
    """Return an empty figure of `height` inches."""
    return Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")


def wrap_label(label: str, width: int = LABEL_WIDTH) -> str:
    """Return `label` on at most three lines of `width` characters."""
    return textwrap.fill(label, width, max_lines=3, placeholder="…")


def assign_styles(methods: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return a distinct colour and marker for each of at most `MAX_LINE_COUNT` `methods`."""
    unused_styles = [style for method, style in METHOD_STYLES.items() if method not in methods]
    styles = {}
    for method in methods:
        colour, marker = METHOD_STYLES.get(method) or unused_styles.pop(0)
        styles[method] = {"color": colour, "marker": marker}
    return styles


def stack_curves(curves: Sequence[Sequence[float | None]]) -> np.ndarray:
    """Return [run, epoch], padded with NaN where a run stopped early."""
    return np.array(list(zip_longest(*curves)), float).T


def average_curves(cell: Cell, curve: str) -> np.ndarray | None:
    """Return [seed, epoch], the mean of `curve` over the tasks and noises of `cell`.

    Return None if `cell` is empty, or if one of its runs lacks the curve.
    """
    results = cell.get_results(cell.seed_count)
    if not (results and all(result.curves.get(curve) for result in results)):
        return None
    values = stack_curves([result.curves[curve] for result in results])
    with warnings.catch_warnings(action="ignore"):  # The precision of an empty set is NaN.
        return np.nanmean(values.reshape(len(cell.series), cell.seed_count, -1), axis=0)


def compute_mean_and_std(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the statistics of `values`, [seed, x], over seeds. They are NaN where undefined."""
    with warnings.catch_warnings(action="ignore"):
        return np.nanmean(values, axis=0), np.nanstd(values, axis=0, ddof=1)


def plot_mean_and_std(
    panel: Any, values: np.ndarray, style: dict[str, Any], x: Sequence[float] | None = None
) -> None:
    """Plot the mean of `values`, [seed, x], ± one standard deviation. `x` defaults to epochs."""
    x = x or range(1, values.shape[1] + 1)
    mean, std = compute_mean_and_std(values)
    marker_interval = math.ceil(len(x) / MAX_MARKERS)
    panel.plot(x, mean, markersize=3, markevery=marker_interval, linewidth=1.2, **style)
    if len(values) > 1:
        panel.fill_between(x, mean - std, mean + std, color=style["color"], alpha=0.15, lw=0)


def format_panel(panel: Any, title: str, x_label: str) -> None:
    """Give `panel` its `title`, its `x_label`, a grid, and integer ticks on the x axis."""
    column_count = panel.get_gridspec().ncols
    panel.set(title=wrap_label(title, 88 // column_count), xlabel=x_label)
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    panel.grid(color="0.9")
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)


def add_legend(figure: Any) -> None:
    """Add a legend of the lines in `figure`, a Figure or a SubFigure, above its panels."""
    lines = {str(line.get_label()): line for panel in figure.axes for line in panel.lines}
    if not lines:
        return
    column_count = len(lines)
    widths = [min(len(label), LABEL_WIDTH) + LEGEND_HANDLE_WIDTH for label in lines]
    if sum(widths) > LEGEND_WIDTH:
        column_count = LEGEND_WIDTH // max(widths)
    labels = [wrap_label(label) for label in lines]
    figure.legend(
        lines.values(), labels, loc="outside upper center", ncols=column_count, columnspacing=1.2
    )


def describe_figure(
    description: str, index: ResultIndex, cells: Sequence[Cell], layout: Layout
) -> tuple[str, str]:
    """Return the caption, which starts with `description`, and the provenance of `cells`."""
    provenance = index.describe_provenance(cells, layout.short_caption)
    return f"{description} {provenance}".strip(), index.describe_provenance(cells)
