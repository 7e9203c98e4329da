"""Figures of training curves: sample selection, pseudo-labels, and what custom methods log."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from matplotlib import rc_context

from wudabench.recipes.tables import Row
from wudabench.report.labels import get_method_label
from wudabench.report.layout import Layout
from wudabench.report.plotting import (
    METHOD_STYLES,
    RC_PARAMS,
    RenderedFigure,
    add_legend,
    assign_styles,
    average_curves,
    create_figure,
    describe_figure,
    format_panel,
    plot_mean_and_std,
    stack_curves,
)
from wudabench.report.query import ResultIndex, count_shared_seeds, describe_hardware
from wudabench.results import LOGGED_PREFIX, Result

# The curves of a diagnostics figure, with their axis labels.
DIAGNOSTIC_CURVES = {
    "clean_selected": "Clean labels among selected\nsource samples (%)",
    "pseudo_labels": "Pseudo-labels",
    "pseudo_label_precision": "Pseudo-label\nprecision (%)",
}
# The methods of a diagnostics figure.
DIAGNOSTIC_METHODS = ("atda", "co-atda", "tcl", "bnet")
# The maximum number of panels in the figure of a method's logged curves.
MAX_LOGGED_CURVES = 24
# The number of those panels in a row.
LOGGED_PANEL_COLUMNS = 4


@rc_context(RC_PARAMS)
def draw_diagnostics(
    name: str, row: Row, index: ResultIndex, layout: Layout
) -> RenderedFigure | None:
    """Plot `DIAGNOSTIC_CURVES`, averaged over the tasks of `row`, with a column for each noise.

    The figure is named "diagnostics-`name`". Return None if `index` has no results for it.
    """
    cells = {
        (noise, method): index.get_cell(replace(row, noises=(noise,)), method)
        for noise in row.noises
        for method in DIAGNOSTIC_METHODS
    }
    seed_count = count_shared_seeds(cells.values())
    if not seed_count:
        return None
    cells = {key: cell.limit_seeds(seed_count) for key, cell in cells.items()}
    figure = create_figure(5.6)
    panel_grid = figure.subplots(
        len(DIAGNOSTIC_CURVES), len(row.noises), sharey="row", sharex=True, squeeze=False
    )
    for row_index, (curve, y_label) in enumerate(DIAGNOSTIC_CURVES.items()):
        panels = panel_grid[row_index]
        panels[0].set_ylabel(y_label)
        if "precision" in curve:
            panels[0].set_ylim(0, 100)
        x_label = "Epoch" if row_index == len(DIAGNOSTIC_CURVES) - 1 else ""
        for panel, noise in zip(panels, row.noises):
            for method, style in assign_styles(DIAGNOSTIC_METHODS).items():
                values = average_curves(cells[noise, method], curve)
                if values is not None:
                    plot_mean_and_std(panel, values, style | {"label": get_method_label(method)})
            format_panel(panel, noise if row_index == 0 else "", x_label)
    add_legend(figure)
    title = f"Sample selection and pseudo-labels: {row.label}"
    bands = "Bands: ± one standard deviation over seeds." if seed_count > 1 else ""
    caption, provenance = describe_figure(bands, index, list(cells.values()), layout)
    return RenderedFigure(f"diagnostics-{name}", title, caption, provenance, figure)


def draw_logged_curves(results: Sequence[Result]) -> list[RenderedFigure]:
    """Return a figure for each method in `results` that logged custom metrics."""
    results_by_method: dict[str, list[Result]] = {}
    for result in results:
        if any(name.startswith(LOGGED_PREFIX) for name in result.curves):
            results_by_method.setdefault(result.method, []).append(result)
    return [_draw_method_curves(group) for group in results_by_method.values()]


@rc_context(RC_PARAMS)
def _draw_method_curves(results: Sequence[Result]) -> RenderedFigure:
    """Plot the `results` of one method: a panel for each logged metric, a line for each noise."""
    logged = {
        name for result in results for name in result.curves if name.startswith(LOGGED_PREFIX)
    }
    names = sorted(logged)[:MAX_LOGGED_CURVES]
    noises = sorted({result.noise for result in results})
    row_count = math.ceil(len(names) / LOGGED_PANEL_COLUMNS)
    column_count = min(len(names), LOGGED_PANEL_COLUMNS)
    figure = create_figure(0.5 + 2 * row_count)
    for position, name in enumerate(names, 1):
        panel = figure.add_subplot(row_count, column_count, position)
        for noise, (colour, marker) in zip(noises, cycle(METHOD_STYLES.values())):
            curves = [r.curves[name] for r in results if r.noise == noise and name in r.curves]
            if curves:
                style = {"color": colour, "marker": marker, "label": noise}
                plot_mean_and_std(panel, stack_curves(curves), style)
        format_panel(panel, name.removeprefix(LOGGED_PREFIX), "Epoch")
    add_legend(figure)

    first = results[0]
    data = ", ".join(dict.fromkeys(name for result in results for name in result.data))
    if any(result.stand_in for result in results):
        data += " (stand-in data)"
    seed_count = len({result.seed for result in results})
    caption = (
        f"{first.method_label}: mean ± standard deviation over {len(results)} runs, "
        f"with {seed_count} seeds. Profile {first.profile}. Data: {data}. "
        f"Hardware: {describe_hardware(result.hardware for result in results)}."
    )
    stem = "diagnostics-logged-" + re.sub(r"[^\w+-]", "_", first.method)
    return RenderedFigure(stem, f"Logged by {first.method_label}", caption, caption, figure)
