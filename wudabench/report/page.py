"""The report's self-contained HTML page."""

import base64
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from wudabench.recipes.tables import LEADERBOARD_PREFIX, TableConfig, list_built_in_tables
from wudabench.report.claims import MAIN_CLAIM
from wudabench.report.grid import ResultGrid
from wudabench.report.layout import Entry, Table
from wudabench.report.leaderboards import Leaderboard
from wudabench.report.plotting import RenderedFigure
from wudabench.report.query import ResultIndex, describe_hardware
from wudabench.report.selection import Rule
from wudabench.report.statistics import Question
from wudabench.report.verdicts import ClaimReport, build_verdicts_table
from wudabench.report.writers import render_html
from wudabench.results import METRICS, Result

# The names of the paper's own tables and figures, such as "table1".
PAPER_NAME_PATTERN = re.compile(r"(table|figure)\d")


@dataclass(frozen=True)
class Output:
    """A figure, or a table with its companions, at one `profile`.

    Attributes:
        tables: The main table, followed by its companions. Empty for a figure.
        figure: The figure, or the table's rank plot.
        grid: The cells of the main table.
        leaderboard: The main table as a leaderboard, if it is one.
    """

    profile: str
    tables: Sequence[Table] = ()
    figure: RenderedFigure | None = None
    grid: ResultGrid | None = None
    leaderboard: Leaderboard | None = None

    @property
    def name(self) -> str:
        return self._main_item.name

    @property
    def title(self) -> str:
        return self._main_item.title

    @property
    def anchor(self) -> str:
        return f"{self.profile}-{self.name}"

    @property
    def _main_item(self) -> Table | RenderedFigure:
        item = self.tables[0] if self.tables else self.figure
        assert item
        return item


def render_page(
    outputs: Sequence[Output],
    claim_reports: Sequence[ClaimReport],
    missing_results: Sequence[str],
    results: Sequence[Result],
    rule: Rule | None,
    metric: str,
) -> str:
    """Return the page of `outputs`, which show `metric` of `results` at the epoch of `rule`."""
    outputs = [output for output in outputs if not output.grid or output.grid.has_scores]
    paper_outputs = [output for output in outputs if PAPER_NAME_PATTERN.match(output.name)]
    other_outputs = [
        output
        for output in outputs
        if not (PAPER_NAME_PATTERN.match(output.name) or output.name.startswith(LEADERBOARD_PREFIX))
    ]
    verdict_tables = [build_verdicts_table(claim_reports, question) for question in Question]
    return render_html(
        "report.html",
        metric=METRICS[metric],
        rule=rule,
        questions=list(Question),
        leaderboard_outputs=[output for output in outputs if output.leaderboard],
        paper_outputs=sorted(paper_outputs, key=lambda output: (not output.tables, output.name)),
        other_outputs=other_outputs,
        main_claim=MAIN_CLAIM,
        main_verdicts=_group_main_verdicts(claim_reports),
        verdict_tables=[table for table in verdict_tables if table.rows],
        test_tables=[report.build_tests_table() for report in claim_reports],
        missing_results=missing_results,
        provenance=_build_provenance_table(results),
        failures=[result for result in results if result.status != "done"],
        encode_png=_encode_png,
    )


def list_missing_results(
    outputs: Sequence[Output], indices: Sequence[ResultIndex], custom_configs: Sequence[TableConfig]
) -> list[str]:
    """Return sentences on the tables and figures that `outputs` lacks, or has only in part.

    `outputs` starts with the longest profile. `indices` has the results of each profile.
    """
    longest_outputs: dict[str, Output] = {}
    for output in outputs:
        longest_outputs.setdefault(output.name, output)
    configs = [*list_built_in_tables("paper"), *custom_configs]
    stand_in_names = {config.stand_in for config in configs}
    absent_names = []
    shortened_names = []
    unrecorded_names = []
    partial_names = []
    for config in configs:
        longest = longest_outputs.get(config.name)
        if longest and (not longest.grid or longest.grid.has_scores):
            if PAPER_NAME_PATTERN.fullmatch(config.name) and longest.profile != "paper":
                shortened_names.append(config.name)
            if longest.grid and longest.grid.is_partial:
                partial_names.append(f"{config.name} ({longest.profile})")
        elif any(_has_results(config, index) for index in indices):
            unrecorded_names.append(config.name)
        elif config.name not in stand_in_names:
            absent_names.append(config.name)
    summaries = {
        "No results": absent_names,
        "Only some rows or methods, as each table shows": partial_names,
        "Results, but none with a value of this metric": unrecorded_names,
    }
    if any(index.profile == "paper" for index in indices):
        summaries["Only at a shorter profile than the paper's"] = shortened_names
    return [f"{text}: {', '.join(names)}." for text, names in summaries.items() if names]


def _has_results(config: TableConfig, index: ResultIndex) -> bool:
    """Return whether `index` has a result for `config`, if that is reported at its profile."""
    if index.profile != "paper" and config.is_rendered_variant:
        return False
    cells = (index.get_cell(row, method) for row in config.rows for method in config.columns)
    return any(cell.seed_count for cell in cells)


def _group_main_verdicts(reports: Sequence[ClaimReport]) -> dict[Question, dict[str, list[str]]]:
    """Return the headings of `reports`, by question and then by their verdict on `MAIN_CLAIM`."""
    headings: dict[Question, dict[str, list[str]]] = {}
    for report in reports:
        for question, findings in report.findings.items():
            (verdict,) = (finding.verdict for finding in findings if finding.claim == MAIN_CLAIM)
            if verdict != "not tested":
                headings.setdefault(question, {}).setdefault(verdict, []).append(report.heading)
    return headings


def _build_provenance_table(results: Sequence[Result]) -> Table:
    run_counts = Counter(
        (
            result.profile,
            describe_hardware([result.hardware]),
            ", ".join(f"{library} {version}" for library, version in result.versions.items()),
        )
        for result in results
    )
    rows = [[*map(Entry, group), Entry(str(count))] for group, count in sorted(run_counts.items())]
    header = ["Profile", "Hardware", "Versions", "Runs"]
    caption = "The command “wudabench results” lists every run."
    return Table("", "Provenance", caption, header, rows, [], label_column_count=3)


def _encode_png(figure: RenderedFigure) -> str:
    """Return `figure` as a Base64 PNG with a palette, which has a third of the size."""
    buffer = io.BytesIO()
    image = Image.open(io.BytesIO(figure.png)).convert("RGB")
    image.quantize(method=Image.Quantize.FASTOCTREE).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()
