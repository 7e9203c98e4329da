"""The cells of a table: which rows, methods and seeds it shows, and the summary of each cell."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from wudabench.recipes.tables import TableConfig
from wudabench.report.labels import get_method_label, label_stand_ins, rename_metric
from wudabench.report.query import Cell, ResultIndex, count_shared_seeds
from wudabench.report.statistics import compute_confidence_interval
from wudabench.results import METRICS


class CellSummary(NamedTuple):
    """A cell's displayed `text`, its `status` in a CSV file, and its statistics over seeds."""

    text: str
    status: str
    mean: float | None = None
    std: float | None = None
    interval: tuple[float | None, float | None] = (None, None)


class ResultGrid:
    """The results in `index` of each row and column of `config`.

    Args:
        config: The table. The attribute of that name has the rows and columns that are shown.
        index: The results.
        omits_missing: Whether to omit the rows and methods that have no results at all.

    Attributes:
        requested_config: The argument `config`.
        metric: "seconds", or the metric of `index`.
        labelled_rows: The label and the cells of each row, including any average.
        omitted_rows, omitted_methods: The labels of those that `omits_missing` removed.
        excluded_hardware: In a table of times, the hardware whose results are not shown.
    """

    def __init__(self, config: TableConfig, index: ResultIndex, omits_missing: bool) -> None:
        self.requested_config = config
        full_config = label_stand_ins(config, index.profile)
        config = _restrict_to_results(full_config, index) if omits_missing else full_config
        self.config = replace(config, title=rename_metric(config.title, index.metric))
        self.omitted_rows = [row.label for row in full_config.rows if row not in config.rows]
        self.omitted_methods = [
            get_method_label(method)
            for method in full_config.columns
            if method not in config.columns
        ]
        self.metric = "seconds" if config.kind == "seconds" else index.metric
        grid = [[index.get_cell(row, method) for method in config.columns] for row in config.rows]
        # Times are comparable only on one type of hardware, so the others are excluded.
        hardware_names = _rank_hardware(grid) if self.metric == "seconds" else []
        self.excluded_hardware = hardware_names[1:]
        if hardware_names:
            grid = [[cell.filter_hardware(hardware_names[0]) for cell in row] for row in grid]
        grid = [self._limit_to_shared_seeds(row) for row in grid]

        self.cells = [cell for row in grid for cell in row]
        self.max_seed_count = max(cell.seed_count for cell in self.cells)
        self.labelled_rows = list(zip([row.label for row in config.rows], grid))
        self.has_average = config.average and len(grid) > 1
        if self.has_average:
            averages = [
                Cell([series for cell in column for series in cell.series]) for column in zip(*grid)
            ]
            label = "Average of these rows" if self.omitted_rows else "Average"
            self.labelled_rows.append((label, averages))

    @property
    def has_scores(self) -> bool:
        """Whether any cell has a value of `metric`."""
        return any(cell.get_values(cell.seed_count, self.metric) is not None for cell in self.cells)

    @property
    def is_partial(self) -> bool:
        """Whether any cell of `requested_config` has no results."""
        has_empty_cell = not all(cell.seed_count for cell in self.cells)
        return bool(self.omitted_rows or self.omitted_methods or has_empty_cell)

    @property
    def lower_is_better(self) -> bool:
        return self.metric == "seconds" or METRICS[self.metric].lower_is_better

    def summarise_cell(self, cell: Cell) -> CellSummary:
        """Return the statistics of the per-seed means over the tasks and noises of `cell`."""
        values = cell.get_values(cell.seed_count, self.metric)
        if values is None:
            status = cell.describe_absence(self.metric)
            return CellSummary(status, status)
        seed_means = values.mean(axis=0)
        mean = float(seed_means.mean())
        text = f"{mean:.2f}"
        std = None
        if len(seed_means) > 1:
            std = float(seed_means.std(ddof=1))
            text += f" ± {std:.2f}"
        text += self.format_seed_note(cell)
        degenerate_runs = cell.describe_degenerate_runs()
        if degenerate_runs:
            text += f" ({degenerate_runs})"
        interval = compute_confidence_interval(seed_means) or (None, None)
        return CellSummary(text, degenerate_runs or "done", mean, std, interval)

    def format_seed_note(self, cell: Cell) -> str:
        """Return a suffix such as " (n=1)" if `cell` has fewer seeds than another cell."""
        return f" (n={cell.seed_count})" if cell.seed_count < self.max_seed_count else ""

    def rank_columns(self, means: Sequence[float | None]) -> dict[int, int]:
        """Return the rank of each competing method that has one of a row's `means`, by column.

        Means that are displayed alike share the better rank.
        """
        sign = 1 if self.lower_is_better else -1
        losses = {
            column: sign * float(f"{mean:.2f}")
            for column, mean in enumerate(means[: len(self.config.methods)])
            if mean is not None
        }
        return {
            column: 1 + sum(other < loss for other in losses.values())
            for column, loss in losses.items()
        }

    def find_best_columns(self, cells: Sequence[Cell], ranks: Mapping[int, int]) -> list[int]:
        """Return the columns that are bold in a row of `cells`, given their `ranks`.

        There is no best if only one method competes, or if any of them has no score. A cell with
        fewer seeds than its competitors is never bold, and no other is bold in its place.
        """
        method_count = len(self.config.methods)
        if method_count < 2 or len(ranks) < method_count:
            return []
        seed_count = max(cell.seed_count for cell in cells[:method_count])
        return [
            column
            for column, rank in ranks.items()
            if rank == 1 and cells[column].seed_count == seed_count
        ]

    def _limit_to_shared_seeds(self, cells: list[Cell]) -> list[Cell]:
        """Restrict the `cells` of a row to the seeds that its competing methods share.

        Each seed draws different label noise, so means over different seeds are not comparable.
        """
        seed_count = count_shared_seeds(cells[: len(self.config.methods)])
        return [cell.limit_seeds(seed_count) for cell in cells] if seed_count else cells


def _restrict_to_results(config: TableConfig, index: ResultIndex) -> TableConfig:
    """Return `config` without its empty rows and columns, or unchanged if all are empty."""
    rows = tuple(
        row
        for row in config.rows
        if any(index.get_cell(row, method).seed_count for method in config.columns)
    )

    def filter_methods(methods: Sequence[str]) -> tuple[str, ...]:
        return tuple(
            method
            for method in methods
            if any(index.get_cell(row, method).seed_count for row in rows)
        )

    if not rows:
        return config
    methods = filter_methods(config.methods)
    return replace(config, rows=rows, methods=methods, references=filter_methods(config.references))


def _rank_hardware(grid: list[list[Cell]]) -> list[str]:
    """Return the hardware names in `grid`, ordered by the cells and then seeds that they fill."""
    cells = [cell for row in grid for cell in row]

    def measure_coverage(hardware: str) -> tuple[int, int]:
        seed_counts = [cell.filter_hardware(hardware).seed_count for cell in cells]
        return sum(map(bool, seed_counts)), sum(seed_counts)

    names = {result.hardware for cell in cells for series in cell.series for result in series}
    return sorted(sorted(names), key=measure_coverage, reverse=True)
