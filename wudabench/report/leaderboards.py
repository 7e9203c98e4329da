"""A family's leaderboard on the HTML page: its methods in rank order, and the leader's margin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from wudabench.recipes.tables import Row
from wudabench.report.labels import get_method_label
from wudabench.report.layout import Entry, Table
from wudabench.report.query import NOT_RUN, count_shared_seeds
from wudabench.report.significance import format_p_value
from wudabench.report.statistics import (
    MIN_SOURCE_COUNT,
    Observations,
    PairedTest,
    Question,
    compare_to_reference,
    compute_contrast,
)
from wudabench.report.tables import TableBuilder

# The heading of the column that ranks the methods.
OVERALL_HEADING = "Overall"


@dataclass(frozen=True)
class Lead:
    """The two best methods of a leaderboard.

    Attributes:
        leader, runner_up: Their labels.
        score: The leader's overall score, in percent.
        margin: Its distance from the runner-up's.
        tests: The paired tests of that margin, Holm-corrected over the leader's comparisons.
        scope: The number of methods and seeds, and any rows or methods that are left out.
    """

    leader: str
    runner_up: str
    score: float
    margin: float
    tests: dict[Question, PairedTest | None]
    scope: str

    def describe_test(self, question: Question) -> str:
        """Return the answer to `question`, such as "significant (p = 0.010, 3 seeds)"."""
        test = self.tests[question]
        if not test:
            is_about_seeds = question is Question.THESE_TASKS
            requirement = "2 seeds" if is_about_seeds else f"{MIN_SOURCE_COUNT} disjoint sources"
            return f"not tested (needs {requirement})"
        p_value = format_p_value(test.p_value)
        if not p_value.startswith("<"):
            p_value = f"= {p_value}"
        verdict = "significant" if test.is_significant else "not significant"
        return f"{verdict} (p {p_value}, {test.units})"


@dataclass(frozen=True)
class Leaderboard:
    """A `table` with a row for each method, at `profile`, and its `lead` if two methods compete."""

    title: str
    profile: str
    is_stand_in: bool
    table: Table
    lead: Lead | None


def build_leaderboard(source: TableBuilder) -> Leaderboard:
    """Return the leaderboard of the table that `source` builds."""
    index = source.index
    layout = source.layout._replace(transpose=True)
    config = replace(source.grid.requested_config, average=False)
    builder = TableBuilder(config, index, layout, omits_missing=True)
    config = builder.config
    rows = _select_overall_rows(builder)
    scores = {}
    for method in config.columns if rows else ():
        observations = compute_contrast(index, (1, rows, method))
        if observations:
            scores[method] = observations
    sign = 1 if builder.grid.lower_is_better else -1
    ranked_methods = sorted(scores, key=lambda method: sign * scores[method].values.mean())
    methods = [*ranked_methods, *(method for method in config.columns if method not in scores)]
    methods.sort(key=lambda method: method in config.references)

    results = (result for cell in builder.grid.cells for result in cell.get_results(1))
    title = config.title.removeprefix("Leaderboard: ")
    competitors = [
        method
        for method in ranked_methods
        if method in config.methods and scores[method].seed_count == rows[0].seeds
    ]
    return Leaderboard(
        title[:1].upper() + title[1:],
        index.profile,
        any(result.stand_in for result in results),
        _build_table(builder, methods, rows, scores),
        _find_lead(builder, rows, {method: scores[method] for method in competitors}),
    )


def _build_table(
    builder: TableBuilder,
    methods: Sequence[str],
    overall_rows: Sequence[Row],
    scores: Mapping[str, Observations],
) -> Table:
    """Return the main table in the order of `methods`, with their `scores` on `overall_rows`."""
    table = builder.build_main_table()
    rows_by_method = dict(zip(builder.config.columns, table.rows))
    rows = [list(map(_shorten, rows_by_method[method])) for method in methods]
    header = ["Method", *table.header[1:]]
    caption = table.caption
    if overall_rows and len(builder.config.rows) > 1:
        header.insert(1, OVERALL_HEADING)
        for row, method in zip(rows, methods):
            text = "–"
            if method in scores:
                text = f"{scores[method].values.mean():.2f}"
                if scores[method].seed_count != overall_rows[0].seeds:
                    text += f" (n={scores[method].seed_count})"
            row.insert(1, Entry(text))
        scope = "every column"
        if len(overall_rows) < len(builder.config.rows):
            scope = "; ".join(row.label for row in overall_rows)
        caption = f"{OVERALL_HEADING}: the mean over the tasks and noises of {scope}. {caption}"
    return replace(table, header=header, rows=rows, caption=caption, footer_row_count=0)


def _shorten(entry: Entry) -> Entry:
    return Entry("–") if entry.text == NOT_RUN else entry


def _select_overall_rows(builder: TableBuilder) -> list[Row]:
    """Return the rows of the largest complete block of rows × competitors, on its shared seeds."""
    grid = builder.grid
    scored_rows_by_method = [
        {
            row_index
            for row_index, (_, cells) in enumerate(grid.labelled_rows)
            if grid.summarise_cell(cells[column]).mean is not None
        }
        for column in range(len(grid.config.methods))
    ]

    def count_cells(row_indices: set[int]) -> int:
        return len(row_indices) * sum(row_indices <= other for other in scored_rows_by_method)

    best_indices = max(scored_rows_by_method, key=count_cells, default=set())
    rows = [grid.config.rows[row_index] for row_index in sorted(best_indices)]
    cells = (builder.index.get_cell(row, method) for row in rows for method in grid.config.methods)
    seed_count = count_shared_seeds(cells)
    return [replace(row, seeds=min(seed_count, row.seeds or seed_count)) for row in rows]


def _find_lead(
    builder: TableBuilder, rows: Sequence[Row], scores: Mapping[str, Observations]
) -> Lead | None:
    """Compare the first two methods of `scores`, which is in rank order, on `rows`.

    Return None if there are fewer, or if a method that `scores` lacks is the best in all its rows.
    """
    grid = builder.grid
    ranks_by_row = [
        grid.rank_columns([grid.summarise_cell(cell).mean for cell in cells])
        for _, cells in grid.labelled_rows
    ]
    partial_labels = []
    for column, method in enumerate(grid.config.methods):
        if method not in scores:
            partial_labels.append(get_method_label(method))
            if {ranks[column] for ranks in ranks_by_row if column in ranks} == {1}:
                return None
    if len(scores) < 2:
        return None
    leader, runner_up, *_ = scores
    families = {
        question: compare_to_reference(builder.index, rows, leader, list(scores), question)
        for question in Question
    }
    seed_count = scores[leader].seed_count
    scope = f"{len(scores)} methods, {seed_count} {'seed' if seed_count == 1 else 'seeds'}"
    if len(rows) < len(grid.requested_config.rows):
        scope += f", only {'; '.join(row.label for row in rows)}"
    if partial_labels:
        scope += f". Not compared, for lack of runs: {'; '.join(partial_labels)}"
    score, second_score = (float(scores[method].values.mean()) for method in (leader, runner_up))
    return Lead(
        get_method_label(leader),
        get_method_label(runner_up),
        score,
        abs(score - second_score),
        {question: family[runner_up] for question, family in families.items()},
        scope,
    )
