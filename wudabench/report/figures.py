"""Figures of a metric against noise or epoch, and critical-difference plots."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from wudabench.recipes.tables import Row, TableConfig
from wudabench.recipes.tasks import parse_noise
from wudabench.report.labels import (
    get_column_label,
    get_method_label,
    label_stand_ins,
    rename_metric,
)
from wudabench.report.layout import DEFAULT_LAYOUT, REFERENCE_MARK, Layout
from wudabench.report.plotting import (
    MAX_LINE_COUNT,
    METHOD_STYLES,
    RC_PARAMS,
    RenderedFigure,
    add_legend,
    assign_styles,
    average_curves,
    compute_mean_and_std,
    create_figure,
    describe_figure,
    format_panel,
    plot_mean_and_std,
    wrap_label,
)
from wudabench.report.query import NOT_RECORDED, Cell, ResultIndex, count_shared_seeds
from wudabench.report.tables import TableBuilder
from wudabench.results import METRICS

# The maximum number of panels side by side.
MAX_PANEL_COLUMNS = 4
# The markers of a dot plot's noises, in order.
NOISE_MARKERS = "osD^vP*X"


class FigureData:
    """The values that the figure `config` shows, from the results in `index`.

    Attributes:
        config: The figure, with stand-ins labelled.
        cells: Every cell, restricted to the seeds that are compared.
        values: By row index and method, [seed, noise] or [seed, epoch], with NaN where missing.
        methods: The columns of `config` that have values.
        notes: Caption sentences on the values that are missing, or that have fewer seeds.
    """

    def __init__(self, config: TableConfig, index: ResultIndex) -> None:
        self.config = label_stand_ins(config, index.profile)
        self.metric = index.metric
        self.is_by_noise = config.kind == "by-noise"
        cells_by_line = {
            (row_index, method): [index.get_cell(part, method) for part in self._split_row(row)]
            for row_index, row in enumerate(config.rows)
            for method in config.columns
        }
        all_cells = (cell for cells in cells_by_line.values() for cell in cells)
        self.seed_count = count_shared_seeds(all_cells)
        self.cells: list[Cell] = []
        self.values: dict[tuple[int, str], np.ndarray] = {}
        # By a remark, and then by method, the labels of the rows that it applies to.
        remarks: dict[str, dict[str, list[str]]] = {}
        for (row_index, method), cells in cells_by_line.items():
            cells = [cell.limit_seeds(self.seed_count) for cell in cells]
            self.cells += cells
            values = self._get_values(cells)
            if values is not None:
                self.values[row_index, method] = values
            for remark in self._list_remarks(cells, values is not None):
                row_labels = remarks.setdefault(remark, {}).setdefault(method, [])
                row_labels.append(self.config.rows[row_index].label)
        plotted_methods = {method for _, method in self.values}
        self.methods = [method for method in config.columns if method in plotted_methods]
        self.notes = [self._format_note(*item) for item in remarks.items()]

    @property
    def axis_label(self) -> str:
        label = METRICS[self.metric].label
        return wrap_label(f"Target {label} (%)", 30)

    def compute_limits(self) -> tuple[float, float]:
        """Return the range of the metric's axis. `y_range` applies only where higher is better."""
        means = [compute_mean_and_std(values)[0] for values in self.values.values()]
        low, high = np.nanmin(np.concatenate(means)), np.nanmax(np.concatenate(means))
        margin = max(0.03 * (high - low), 0.5)
        bounds = (0, 0) if METRICS[self.metric].lower_is_better else self.config.y_range
        return min(bounds[0], max(low - margin, 0)), max(bounds[1], high + margin)

    def _split_row(self, row: Row) -> list[Row]:
        if self.is_by_noise:
            return [replace(row, noises=(noise,)) for noise in row.noises]
        return [row]

    def _get_values(self, cells: Sequence[Cell]) -> np.ndarray | None:
        if not self.is_by_noise:
            (cell,) = cells
            is_scored = cell.get_values(cell.seed_count) is not None
            return average_curves(cell, self.metric) if is_scored else None
        values = np.full((self.seed_count, len(cells)), np.nan)
        for column, cell in enumerate(cells):
            scores = cell.get_values(cell.seed_count, self.metric)
            if scores is not None:
                values[: cell.seed_count, column] = scores.mean(axis=0)
        return None if np.isnan(values).all() else values

    def _list_remarks(self, cells: Sequence[Cell], is_plotted: bool) -> list[str]:
        remarks = []
        for cell in cells:
            if cell.get_values(cell.seed_count, self.metric) is None:
                absence = cell.describe_absence(self.metric).partition(" (")[0]
                remarks.append(f"partly {absence}" if is_plotted else absence)
            elif not is_plotted:
                remarks.append(NOT_RECORDED)
            elif cell.seed_count < self.seed_count:
                remarks.append(f"with n={cell.seed_count}")
        return list(dict.fromkeys(remarks))

    def _format_note(self, remark: str, row_labels_by_method: dict[str, list[str]]) -> str:
        entries = []
        for method, row_labels in row_labels_by_method.items():
            entry = get_method_label(method)
            if len(row_labels) < len(self.config.rows):
                entry += f" ({'; '.join(row_labels)})"
            entries.append(entry)
        return f"{remark.capitalize()}: {', '.join(entries)}."


@rc_context(RC_PARAMS)
def draw_figure(
    config: TableConfig, index: ResultIndex, layout: Layout = DEFAULT_LAYOUT
) -> RenderedFigure | None:
    """Plot the metric of `index`, with a panel for each row of `config`.

    Each method is a line. With more than `MAX_LINE_COUNT`, a figure by noise becomes a dot plot,
    and one by epoch repeats its panels. Return None if `index` has no values for it.
    """
    data = FigureData(config, index)
    if not data.methods:
        return None
    is_dot_plot = data.is_by_noise and len(data.methods) > MAX_LINE_COUNT
    figure = _draw_dots(data) if is_dot_plot else _draw_lines(data)
    sentences = []
    if is_dot_plot:
        sentences.append("Methods are ordered by their mean over the points, the best first.")
    if data.seed_count > 1:
        shape = "Bars" if is_dot_plot else "Bands"
        sentences.append(f"{shape}: ± one standard deviation over seeds.")
    if set(data.methods) & set(config.references):
        sentences.append(f"{REFERENCE_MARK} A reference, which does not compete.")
    description = " ".join([*sentences, *data.notes])
    title = rename_metric(data.config.title, index.metric)
    caption, provenance = describe_figure(description, index, data.cells, layout)
    return RenderedFigure(config.name, title, caption, provenance, figure)


def _get_grid_shape(panel_count: int) -> tuple[int, int]:
    row_count = math.ceil(panel_count / MAX_PANEL_COLUMNS)
    return row_count, math.ceil(panel_count / row_count)


def _get_row_height(labels: Sequence[str]) -> float:
    """Return the spacing, in inches, at which the wrapped `labels` do not overlap."""
    return 0.06 + 0.14 * max(label.count("\n") + 1 for label in labels)


def _create_panels(figure: Figure, panel_count: int, shares_x: bool = False) -> np.ndarray:
    """Return `panel_count` panels of `figure` that share their y axis."""
    shape = _get_grid_shape(panel_count)
    panels = figure.subplots(*shape, sharex=shares_x, sharey=True, squeeze=False).ravel()
    for panel in panels[panel_count:]:
        panel.remove()
    return panels[:panel_count]


def _draw_lines(data: FigureData) -> Figure:
    """Return a figure with a set of panels for each group of up to `MAX_LINE_COUNT` methods."""
    config = data.config
    groups = np.array_split(np.array(data.methods), math.ceil(len(data.methods) / MAX_LINE_COUNT))
    row_count, _ = _get_grid_shape(len(config.rows))
    figure = create_figure(len(groups) * (0.4 + 2.3 * row_count))
    limits = data.compute_limits()
    for subfigure, group in zip(figure.subfigures(len(groups), squeeze=False).ravel(), groups):
        panels = _create_panels(subfigure, len(config.rows))
        for row_index, (panel, row) in enumerate(zip(panels, config.rows)):
            x = None
            format_panel(panel, row.label, "Noise rate (%)" if data.is_by_noise else "Epoch")
            if data.is_by_noise:
                x = _get_noise_rates(row)
                if not x:
                    x = list(range(len(row.noises)))
                    panel.set(xlabel="Noise", xticks=x, xticklabels=row.noises)
            for method, style in assign_styles(group.tolist()).items():
                style["label"] = get_column_label(config, method)
                style["linestyle"] = "--" if method in config.references else "-"
                if (row_index, method) in data.values:
                    plot_mean_and_std(panel, data.values[row_index, method], style, x)
        panels[0].set(ylabel=data.axis_label, ylim=limits)
        add_legend(subfigure)
    return figure


def _draw_dots(data: FigureData) -> Figure:
    """Return a figure whose panels have a row for each method, and a marker for each noise."""
    config = data.config
    methods = _sort_methods(data)
    labels = [wrap_label(get_column_label(config, method)) for method in methods]
    row_height = _get_row_height(labels)
    row_count, _ = _get_grid_shape(len(config.rows))
    figure = create_figure(row_count * (1.1 + row_height * len(methods)))
    panels = _create_panels(figure, len(config.rows), shares_x=True)
    for row_index, (panel, row) in enumerate(zip(panels, config.rows)):
        colours = colormaps["plasma"](np.linspace(0, 0.78, len(row.noises)))
        missing = np.full((1, len(row.noises)), np.nan)
        statistics = [
            compute_mean_and_std(data.values.get((row_index, method), missing))
            for method in methods
        ]
        means, stds = np.transpose(statistics, (1, 2, 0))  # Each is [noise, method].
        for column, noise in enumerate(row.noises):
            # The offset keeps equal values from hiding each other.
            y = np.arange(len(methods)) + 0.5 * ((column + 0.5) / len(row.noises) - 0.5)
            mean, std, colour = means[column], stds[column], colours[column]
            panel.hlines(y, mean - std, mean + std, color=colour, linewidth=1)
            marker = NOISE_MARKERS[column % len(NOISE_MARKERS)]
            label = "clean" if noise == "none" else noise
            panel.plot(mean, y, marker, color=colour, markersize=4, label=label)
        format_panel(panel, row.label, data.axis_label)
        panel.set_title(panel.get_title(), pad=6 + 13 * math.ceil(len(row.noises) / 4))
        panel.legend(
            loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, borderaxespad=0, handletextpad=0
        )
    panels[0].set(xlim=data.compute_limits(), ylim=(len(methods) - 0.5, -0.5))
    panels[0].set_yticks(range(len(methods)), labels)
    return figure


def _sort_methods(data: FigureData) -> list[str]:
    """Return the methods, the best first, and the references last.

    Each point is compared with the mean of all methods there, as a method may lack some points.
    """
    differences: dict[str, list[float]] = {method: [] for method in data.methods}
    for row_index in range(len(data.config.rows)):
        means = {
            method: compute_mean_and_std(values)[0]
            for (index, method), values in data.values.items()
            if index == row_index
        }
        if means:
            overall_mean, _ = compute_mean_and_std(np.array(list(means.values())))
            for method, mean in means.items():
                differences[method] += list(mean - overall_mean)
    sign = 1 if METRICS[data.metric].lower_is_better else -1
    references = data.config.references
    return sorted(
        data.methods, key=lambda name: (name in references, sign * np.nanmean(differences[name]))
    )


def _get_noise_rates(row: Row) -> list[float]:
    """Return the noise rates in percent, or [] if two are equal or one is real, and so has none."""
    noises = [parse_noise(noise) for noise in row.noises]
    rates = [noise.percent for noise in noises]
    if any(noise.is_real for noise in noises) or len(set(rates)) < len(rates):
        return []
    return rates


@rc_context(RC_PARAMS)
def draw_ranks(builder: TableBuilder) -> RenderedFigure | None:
    """Draw the critical-difference plot of `builder`'s ranking, or return None if it has none.

    A bar joins methods whose mean ranks do not differ significantly.
    """
    table = builder.build_ranks_table()
    ranking = builder.ranking
    if not (table and ranking):
        return None
    method_count = len(ranking.mean_ranks)
    cliques = ranking.find_cliques()
    labels = [wrap_label(get_method_label(method)) for method in ranking.mean_ranks]
    # The y axis points down: first the bars, then the labels, the better half on the left.
    labels_top = 0.4 * len(cliques) + 1
    left_count = (method_count + 1) // 2
    row_height = _get_row_height(labels)
    figure = create_figure(0.6 + row_height * (labels_top + left_count))
    panel = figure.add_subplot(xlim=(1, method_count), ylim=(labels_top + left_count, 0), yticks=[])
    for position, (label, rank) in enumerate(zip(labels, ranking.mean_ranks.values())):
        if position < left_count:
            x, y = 1, labels_top + position
            alignment = "right"
        else:
            x, y = method_count, labels_top + method_count - 1 - position
            alignment = "left"
        panel.plot([rank, rank, x], [0, y, y], color="0.4", lw=0.8, clip_on=False)
        panel.text(x, y, f" {label} ({rank:.2f}) ", ha=alignment, va="center")
    bar_colour, _ = METHOD_STYLES["bnet"]
    for position, clique in enumerate(cliques, 1):
        panel.plot(clique, [0.4 * position] * 2, color=bar_colour, lw=3, solid_capstyle="round")
    panel.set(xticks=range(1, method_count + 1))
    panel.set_title(
        f"Mean rank; a bar joins methods within {ranking.critical_difference:.2f} of each other"
    )
    panel.xaxis.tick_top()
    panel.spines[["left", "right", "bottom"]].set_visible(False)
    return RenderedFigure(table.name, table.title, table.caption, table.provenance, figure)
