"""A recipe's main table, and its companion tables of comparisons, tests and ranks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

from wudabench.recipes.tables import Row, TableConfig
from wudabench.report.grid import ResultGrid
from wudabench.report.labels import get_column_label, get_latex_labels, get_method_label
from wudabench.report.layout import DEFAULT_LAYOUT, REFERENCE_MARK, Entry, Layout, Table
from wudabench.report.paper import get_paper_value
from wudabench.report.query import AT_CHANCE, NOT_RECORDED, Cell, ResultIndex, describe_hardware
from wudabench.report.significance import (
    TEST_FIELDS,
    Comparison,
    format_comparisons,
    list_test_records,
)
from wudabench.report.statistics import (
    SHORT_TEST_DESCRIPTION,
    TEST_DESCRIPTION,
    Question,
    Ranking,
    compare_to_reference,
    compute_contrast,
    compute_ranking,
    run_paired_test,
)
from wudabench.results import METRICS

# A companion table's name is that of the main table with one of these suffixes.
PAPER_SUFFIX = "-vs-paper"
TESTS_SUFFIX = "-tests"
ORACLE_SUFFIX = "-vs-oracle"
RANKS_SUFFIX = "-ranks"
# By suffix, the text that follows the main table's title.
SUBTITLES = {
    PAPER_SUFFIX: ", compared with the paper",
    TESTS_SUFFIX: ", paired tests",
    ORACLE_SUFFIX: ", compared with the oracle",
    RANKS_SUFFIX: ", mean ranks",
}
# The CSV header of a main table.
MAIN_FIELDS = ["row", "method", "status", "seeds", "mean", "std", "ci95_low", "ci95_high", "role"]


class TableBuilder:
    """Builds the tables that `config` defines from the results in `index`.

    `layout` applies to all of them. `omits_missing` is as in `ResultGrid`.
    """

    def __init__(
        self,
        config: TableConfig,
        index: ResultIndex,
        layout: Layout = DEFAULT_LAYOUT,
        omits_missing: bool = False,
    ) -> None:
        self.grid = ResultGrid(config, index, omits_missing)
        self.config = self.grid.config
        self.index = index
        self.layout = layout
        self._method_labels = [get_method_label(method) for method in self.config.columns]

    @cached_property
    def ranking(self) -> Ranking | None:
        """The mean ranks of the methods, if the table has a ranking and enough results."""
        config = self.config
        is_ranked = config.average if config.ranks is None else config.ranks
        if not is_ranked or self.grid.metric == "seconds":
            return None
        return compute_ranking(self.index, config.rows, config.methods)

    def build_tables(self) -> list[Table]:
        """Return the main table, followed by the companion tables that apply."""
        tables = (
            self.build_main_table(),
            self.compare_with_paper(),
            self.build_tests_table(),
            self.compare_with_oracle(),
            self.build_ranks_table(),
        )
        return [table for table in tables if table]

    def build_main_table(self) -> Table:
        """Return the mean and standard deviation over seeds, for each row and method."""
        config = self.config
        rows = []
        records: list[list[Any]] = [MAIN_FIELDS]
        for label, cells in self.grid.labelled_rows:
            summaries = [self.grid.summarise_cell(cell) for cell in cells]
            ranks = self.grid.rank_columns([summary.mean for summary in summaries])
            best_columns = self.grid.find_best_columns(cells, ranks)
            row = [Entry(label)]
            for column, (cell, summary) in enumerate(zip(cells, summaries)):
                text = summary.text
                if config.row_ranks and column in ranks:
                    text += f" [{ranks[column]}]"
                row.append(Entry(text, column in best_columns))
                numbers = map(_round, (summary.mean, summary.std, *summary.interval))
                role = "competitor" if column < len(config.methods) else "reference"
                method = self._method_labels[column]
                records.append([label, method, summary.status, cell.seed_count, *numbers, role])
            rows.append(row)
        header = ["", *(get_column_label(config, method) for method in config.columns)]
        table = self._make_table("", self._describe_main_table(rows), header, rows, records)
        return self._orient(table, len(config.references))

    def compare_with_paper(self) -> Table | None:
        """Return the means next to the paper's, or None if no cell used the paper's data."""
        grid = self.grid
        if grid.metric not in ("accuracy", "seconds"):
            return None
        name = self.config.name
        methods_by_column = {
            column: method
            for column, method in enumerate(self._method_labels)
            if any(get_paper_value(name, label, method) for label, _ in grid.labelled_rows)
        }
        rows = []
        records: list[list[Any]] = []
        for label, cells in grid.labelled_rows:
            row = [Entry(label)]
            for column, method in methods_by_column.items():
                cell = cells[column]
                mean = grid.summarise_cell(cell).mean
                paper_value = get_paper_value(name, label, method)
                is_stand_in = any(result.stand_in for result in cell.get_results(cell.seed_count))
                if not paper_value:
                    text = "–"
                elif mean is None or is_stand_in:
                    text = f"– / {paper_value:.2f}"
                else:
                    difference = mean - paper_value
                    text = f"{mean:.2f} / {paper_value:.2f} ({difference:+.2f})"
                    text += grid.format_seed_note(cell)
                    records.append([label, method, _round(mean), paper_value, _round(difference)])
                row.append(Entry(text))
            rows.append(row)
        if not records:
            return None
        records.insert(0, ["row", "method", "ours", "paper", "difference"])
        unit = "seconds per run" if grid.metric == "seconds" else "percent"
        description = f"Measured / the paper's (difference), in {unit}. Measured:"
        header = ["", *methods_by_column.values()]
        return self._orient(self._make_table(PAPER_SUFFIX, description, header, rows, records), 0)

    def build_tests_table(self) -> Table | None:
        """Return paired tests of `config.champion` against each other method, or None."""
        config = self.config
        reference = config.champion
        if self.grid.metric == "seconds" or reference not in config.columns:
            return None
        groups: list[tuple[str, Sequence[Row]]]
        if config.average:
            groups = [("All rows", config.rows)]
        else:
            groups = [(row.label, [row]) for row in config.rows]
        comparisons = []
        # A pair of methods may share more seeds than all the methods of the main table do.
        tested_cells: list[Cell] = []
        for label, group in groups:
            families = {
                question: compare_to_reference(
                    self.index, group, reference, config.methods, question
                )
                for question in Question
            }
            for method in families[Question.THESE_TASKS]:
                tests = {question: family[method] for question, family in families.items()}
                comparisons.append(Comparison((label, get_method_label(method)), tests))
                tested_cells += [
                    self.index.get_cell(row, name).limit_seeds(test.seed_count)
                    for row, name, test in product(group, (reference, method), tests.values())
                    if test
                ]
        header, rows = format_comparisons(comparisons)
        if not rows:
            return None
        procedure = SHORT_TEST_DESCRIPTION if self.layout.short_caption else TEST_DESCRIPTION
        description = (
            f"{get_method_label(reference)} minus each method, in percentage points of "
            f"{self._describe_metric()}. {procedure}"
        )
        records = [TEST_FIELDS, *list_test_records(comparisons)]
        table = self._make_table(
            TESTS_SUFFIX, description, ["", "Against", *header], rows, records, tested_cells
        )
        return replace(table, label_column_count=2)

    def compare_with_oracle(self) -> Table | None:
        """Return the accuracy that each row's rule loses to an oracle row on the same runs."""
        config = self.config
        if self.grid.metric != "accuracy" or not config.methods:
            return None
        comparisons = []
        oracle_rows = [row for row in config.rows if row.select == "oracle"]
        for oracle_row, row in product(oracle_rows, config.rows):
            labels: dict[str, Any] = {"label": row.label, "latex_label": row.latex_label}
            if row == oracle_row or replace(oracle_row, select=row.select, **labels) != row:
                continue
            weight = 1 / len(config.methods)
            terms = [(weight, [oracle_row], method) for method in config.methods]
            terms += [(-weight, [row], method) for method in config.methods]
            contrast = compute_contrast(self.index, *terms)
            tests = {question: run_paired_test(contrast, question) for question in Question}
            comparisons.append(Comparison((row.label, "all"), tests))
        # The difference cannot be negative, so the p-values are omitted.
        header, rows = format_comparisons(comparisons, shows_p_values=False)
        if not rows:
            return None
        records = [TEST_FIELDS, *list_test_records(comparisons)]
        p_index = TEST_FIELDS.index("p")
        records = [record[:p_index] + record[p_index + 1 :] for record in records]
        description = (
            "The oracle, which selects the epoch with target labels, minus each rule, in "
            "percentage points, with 95% intervals over seeds or sources. The mean of "
            f"{', '.join(self._method_labels[: len(config.methods)])}."
        )
        rows = [[label, *values] for label, _, *values in rows]
        return self._make_table(ORACLE_SUFFIX, description, ["", *header], rows, records)

    def build_ranks_table(self) -> Table | None:
        """Return the mean rank of each method, or None if there is no `ranking`."""
        ranking = self.ranking
        if not ranking:
            return None
        rows = []
        records: list[list[Any]] = [["method", "mean_rank", "critical_difference", "units"]]
        for method, rank in ranking.mean_ranks.items():
            label = get_method_label(method)
            rows.append([Entry(label), Entry(f"{rank:.2f}")])
            records.append(
                [label, _round(rank), _round(ranking.critical_difference), ranking.units]
            )
        description = f"By {self._describe_metric()}. {ranking.description}"
        return self._make_table(RANKS_SUFFIX, description, ["", "Mean rank"], rows, records)

    def _orient(self, table: Table, reference_count: int) -> Table:
        """Apply `layout.transpose` to `table`, whose last `reference_count` columns are marked."""
        if self.layout.transpose:
            return table.transpose(reference_count)
        return replace(table, footer_row_count=int(self.grid.has_average))

    def _describe_main_table(self, rows: Sequence[Sequence[Entry]]) -> str:
        grid = self.grid
        if grid.metric == "seconds":
            text = self._describe_seconds()
        else:
            text = f"Target {self._describe_metric()} in percent"
        if grid.max_seed_count > 1:
            text += ", mean ± standard deviation over seeds"
        sentences = [text]
        group_name = "column" if self.layout.transpose else "row"
        if any(entry.bold for row in rows for entry in row):
            sentences.append(f"Bold: the best in each {group_name}")
        if self.config.row_ranks:
            sentences.append(f"In square brackets: the rank in its {group_name}")
        if self.config.references:
            sentences.append(f"{REFERENCE_MARK} A reference, which does not compete")
        if any(entry.text == NOT_RECORDED for row in rows for entry in row[1:]):
            sentences.append(
                f"{NOT_RECORDED.capitalize()}: the results lack this metric at the scored epoch"
            )
        if self.layout.short_caption:
            return ". ".join(sentences) + "."
        if grid.excluded_hardware:
            hardware = describe_hardware(grid.excluded_hardware)
            sentences.append(f"Times from other hardware are excluded: {hardware}")
        if any(AT_CHANCE in cell.describe_degenerate_runs() for cell in grid.cells):
            sentences.append(f"A run {AT_CHANCE} did not learn its source; it is in the mean")
        omitted = [*grid.omitted_methods, *grid.omitted_rows]
        if omitted:
            sentences.append(f"Omitted for lack of results: {'; '.join(omitted)}")
        return ". ".join(sentences) + "."

    def _describe_metric(self) -> str:
        metric = METRICS[self.grid.metric]
        return f"{metric.label} (lower is better)" if metric.lower_is_better else metric.label

    def _describe_seconds(self) -> str:
        text = "Seconds per run (processor time on a CPU"
        _, last_row = self.grid.labelled_rows[-1]
        sizes = [r.cohort_size for cell in last_row for r in cell.get_results(cell.seed_count)]
        if sizes:
            size_range = " to ".join(map(str, sorted({min(sizes), max(sizes)})))
            text += f"; a cohort is {size_range} runs trained as one batched model"
        return f"{text})"

    def _make_table(
        self,
        suffix: str,
        description: str,
        header: list[str],
        rows: list[list[Entry]],
        records: list[list[Any]],
        cells: Sequence[Cell] = (),
    ) -> Table:
        """Name a table after `config`, and add the provenance of `cells`, by default of all."""
        cells = cells or self.grid.cells
        provenance = self.index.describe_provenance(cells)
        caption_provenance = provenance
        if self.layout.short_caption:
            caption_provenance = self.index.describe_provenance(cells, is_short=True)
        fields, *body = records
        records = [[*fields, "metric", "provenance"]]
        records += [[*record, self.grid.metric, provenance] for record in body]
        title = self.config.title + SUBTITLES.get(suffix, "")
        if self.index.rule:
            title += f" (epoch chosen by: {self.index.rule.name})"
        return Table(
            self.config.name + suffix,
            title,
            f"{description} {caption_provenance}",
            header,
            rows,
            records,
            latex_labels=get_latex_labels(self.config),
            provenance=provenance,
        )


def _round(number: float | None) -> float | None:
    return None if number is None else round(float(number), 3)
