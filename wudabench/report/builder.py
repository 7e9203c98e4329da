"""The full report of a set of results: tables, figures, verdicts on claims, and one HTML page."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from wudabench.recipes.tables import Row, TableConfig, list_built_in_tables
from wudabench.recipes.tasks import PROFILES
from wudabench.report.claims import CLAIM_TABLES, list_scopes
from wudabench.report.diagnostics import DIAGNOSTIC_METHODS, draw_diagnostics, draw_logged_curves
from wudabench.report.figures import draw_figure, draw_ranks
from wudabench.report.layout import DEFAULT_LAYOUT, Layout
from wudabench.report.leaderboards import build_leaderboard
from wudabench.report.page import Output, list_missing_results, render_page
from wudabench.report.query import ResultIndex, make_output_suffix
from wudabench.report.selection import Rule
from wudabench.report.statistics import Question
from wudabench.report.tables import TableBuilder
from wudabench.report.verdicts import ClaimReport, build_claim_report, build_verdicts_table
from wudabench.report.writers import format_markdown, make_figure_files, make_table_files
from wudabench.results import Result

# The number of seeds that a paired test needs.
MIN_TEST_SEEDS = 2


def make_report(
    results: Sequence[Result],
    output_directory: Path,
    extra_methods: Sequence[str] = (),
    overrides: Mapping[str, Any] | None = None,
    max_seeds: int | None = None,
    custom_configs: Sequence[TableConfig] = (),
    rule: Rule | None = None,
    reference_method: str | None = None,
    metric: str = "accuracy",
    layout: Layout = DEFAULT_LAYOUT,
) -> tuple[dict[Path, bytes | None], list[Result]]:
    """Build every output for which there are results, without writing any file.

    Args:
        results: The results, of any profiles.
        output_directory: The parent of the returned paths.
        extra_methods: Methods to add as columns to every table and figure.
        overrides: The `--set` values with which the runs were trained.
        max_seeds: The maximum number of seeds in a cell. None sets no limit.
        custom_configs: Tables and figures to build in addition to the built-in ones.
        rule: Selects the epoch at which a run is scored. None selects the last.
        reference_method: The method to test the others against, in the tables that have it.
        metric: The metric to show. Only "accuracy" has verdicts and diagnostics figures.
        layout: The orientation of tables, and the length of captions.

    Returns:
        The file contents by path, with None for a stale file to delete, and the results that
        the report looked up.
    """
    files: dict[Path, bytes | None] = {}
    outputs: list[Output] = []
    claim_reports: list[ClaimReport] = []
    indices: list[ResultIndex] = []
    available_profiles = {result.profile for result in results}
    for profile in reversed(PROFILES):
        if profile not in available_profiles:
            continue
        index = ResultIndex(results, profile, overrides, max_seeds, rule, metric=metric)
        is_superseded = partial(_is_superseded, index, indices)
        profile_outputs = []
        for config in [*list_built_in_tables(profile), *custom_configs]:
            config = config.with_methods(extra_methods)
            if reference_method in config.columns:
                config = config.with_champion(reference_method)
            is_claim_table = any(config.name == table.name for table in CLAIM_TABLES)
            seed_count = MIN_TEST_SEEDS if is_claim_table else 1
            if not is_superseded(config.rows, config.columns, seed_count):
                profile_outputs.append(_build_output(config, index, layout))
        figures = []
        claim_methods = [method for config in CLAIM_TABLES for method in config.methods]
        scopes = list_scopes(index) if metric == "accuracy" else {}
        for name, scope in scopes.items():
            if not is_superseded([scope], DIAGNOSTIC_METHODS, 1):
                figures.append(draw_diagnostics(name, scope, index, layout))
            if not is_superseded([scope], claim_methods, MIN_TEST_SEEDS):
                claim_reports += filter(None, [build_claim_report(scope, index, extra_methods)])
        figures += draw_logged_curves(index.get_accessed_results())
        profile_outputs += [Output(profile, figure=figure) for figure in figures if figure]
        for output in filter(None, profile_outputs):
            outputs.append(output)
            files |= _make_files(output, output_directory / index.directory_name)
        indices.append(index)

    suffix = make_output_suffix(rule, metric)
    shown_results = [result for index in indices for result in index.get_accessed_results()]
    missing_results = list_missing_results(outputs, indices, custom_configs)
    page = render_page(outputs, claim_reports, missing_results, shown_results, rule, metric)
    files[output_directory / f"report{suffix}.html"] = page.encode()
    if metric == "accuracy":
        tables = [build_verdicts_table(claim_reports, question) for question in Question]
        tables += [report.build_tests_table() for report in claim_reports]
        markdown = "\n".join(map(format_markdown, tables))
        files[output_directory / f"claims{suffix}.md"] = markdown.encode()
    return files, shown_results


def _is_superseded(
    index: ResultIndex,
    longer_profiles: Sequence[ResultIndex],
    rows: Sequence[Row],
    methods: Sequence[str],
    seed_count: int,
) -> bool:
    """Return whether `index` is of the `quick` profile and a longer one has the same cells."""
    return index.profile == "quick" and any(
        other.covers(index, rows, methods, seed_count) for other in longer_profiles
    )


def _build_output(config: TableConfig, index: ResultIndex, layout: Layout) -> Output | None:
    """Return the tables or the figure of `config`, or None if `index` has no results for it."""
    if config.is_figure:
        figure = draw_figure(config, index, layout)
        return Output(index.profile, figure=figure) if figure else None
    builder = TableBuilder(config, index, layout, omits_missing=True)
    if not builder.grid.max_seed_count:
        return None
    is_leaderboard = config.leaderboard and config.kind == "accuracy"
    return Output(
        index.profile,
        builder.build_tables(),
        draw_ranks(builder),
        builder.grid,
        build_leaderboard(builder) if is_leaderboard else None,
    )


def _make_files(output: Output, directory: Path) -> dict[Path, bytes | None]:
    if output.tables:
        return make_table_files(output.tables, directory, output.figure)
    assert output.figure
    return make_figure_files(output.figure, directory)
