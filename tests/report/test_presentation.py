"""Layout options, labels, partly run tables, and the page's leaderboards."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import scipy.stats
from msgspec import structs

from tests.report.test_report import SMALL_TABLE, make_results, make_small_results
from wudabench.cli import main
from wudabench.recipes.tables import Row, TableConfig, get_built_in_table, list_built_in_tables
from wudabench.recipes.tasks import PROFILES
from wudabench.report.builder import make_report
from wudabench.report.labels import label_stand_ins
from wudabench.report.layout import Layout
from wudabench.report.leaderboards import build_leaderboard
from wudabench.report.query import ResultIndex
from wudabench.report.statistics import Question
from wudabench.report.tables import TableBuilder
from wudabench.store import add_to_archive

BASE_ACCURACIES = {"dan": 9, "dann": 60, "atda": 70, "tcl": 50, "bnet": 40, "no-target": 80}
LEADERBOARD = TableConfig(
    "leaderboard-custom",
    "Leaderboard: books",
    tuple(Row(noise, ("books-dvd",), (noise,)) for noise in ("S10", "S30", "P10")),
    ("dan", "dann", "atda", "tcl", "bnet"),
    ("no-target",),
    leaderboard=True,
)


def make_leaderboard_results():
    def get_accuracy(run):
        base = BASE_ACCURACIES[run.setup.method.name]
        return base + run.seed * base / 10 - run.noise.percent / 10

    return make_results(LEADERBOARD, get_accuracy, seed_count=3)


def build_table(results, config=SMALL_TABLE, metric="accuracy", **keywords):
    index = ResultIndex(results, "paper", metric=metric)
    return TableBuilder(config, index, **keywords).build_main_table()


def list_texts(table):
    return [[entry.text for entry in row] for row in table.rows]


def test_transposed_table_has_the_same_cells_and_sets_off_its_references():
    table = build_table(make_small_results())
    transposed = build_table(make_small_results(), layout=Layout(transpose=True))
    assert transposed.header == ["", "B→D", "D→B", "Average"]
    assert [row[0].text for row in transposed.rows] == ["DAN", "B-Net", "ATDA-TCS†"]
    assert [tuple(row[1:]) for row in transposed.rows] == list(zip(*table.rows))[1:]
    assert transposed.footer_row_count == 1
    assert "the best in each column" in transposed.caption


def test_short_caption_keeps_the_profile_data_and_seeds():
    table = build_table(make_small_results(), layout=Layout(short_caption=True))
    assert table.caption.endswith("Profile paper. Data: books, dvd. Seeds: 2.")
    assert "Hardware: a machine" in table.records[1][-1]


def test_lowest_calibration_error_is_best_and_has_no_comparison_with_the_paper():
    config = replace(get_built_in_table("table5"), rows=SMALL_TABLE.rows, row_ranks=True)
    config = replace(config, methods=("dan", "dann", "bnet"), references=())
    results = [
        structs.replace(result, metrics={"ece": BASE_ACCURACIES[result.method] + result.seed})
        for result in make_results(config, lambda run: 70.0)
    ]
    builder = TableBuilder(config, ResultIndex(results, "paper", metric="ece"))
    table, tests, _ = builder.build_tables()
    assert table.rows[0][1:] == [
        ("9.50 ± 0.71 [1]", True),
        ("60.50 ± 0.71 [3]", False),
        ("40.50 ± 0.71 [2]", False),
    ]
    assert builder.ranking.mean_ranks == {"dan": 1, "bnet": 2, "dann": 3}
    assert "expected calibration error (lower is better)" in tests.caption


@pytest.mark.parametrize(
    ("name", "profile", "expected"),
    [
        ("table1", "paper", "S→M P20"),
        ("table1", "standard", "synd-rendered→M P20"),
        ("table4", "standard", "Digit (stand-in)"),
        ("table5", "standard", "B→D"),
        ("leaderboard-digits", "quick", "synd-rendered-10k→mnist-5k, development (S20, P45)"),
    ],
)
def test_row_on_stand_in_data_is_labelled_as_such(name, profile, expected):
    assert label_stand_ins(get_built_in_table(name), profile).rows[0].label == expected


@pytest.mark.parametrize("profile", PROFILES)
def test_stand_in_labels_of_built_in_tables_stay_distinct(profile):
    for config in list_built_in_tables(profile):
        labels = {row.label for row in label_stand_ins(config, profile).rows}
        assert len(labels) == len(config.rows), config.name


@pytest.mark.parametrize(("method", "bold_columns"), [("bnet", [3]), ("atda", [])])
def test_method_with_one_seed_leaves_the_other_deviations_and_is_never_bold(method, bold_columns):
    results = [
        structs.replace(result, accuracy=99.0) if result.method == "atda" else result
        for result in make_leaderboard_results()
        if result.method != method or result.seed == 0
    ]
    row = build_table(results, LEADERBOARD).rows[0]
    assert row[2].text == "65.00 ± 6.00"
    assert row[1 + LEADERBOARD.methods.index(method)].text.endswith(".00 (n=1)")
    assert [column for column, entry in enumerate(row) if entry.bold] == bold_columns


def test_missing_rows_and_methods_are_omitted_and_named():
    results = [r for r in make_leaderboard_results() if r.method != "tcl" and r.noise != "P10"]
    table = build_table(results, LEADERBOARD, omits_missing=True)
    assert table.header == ["", "DAN", "DANN", "ATDA", "B-Net", "No target†"]
    assert [row[0].text for row in table.rows] == ["S10", "S30", "Average of these rows"]
    assert "Omitted for lack of results: TCL; P10." in table.caption


def make_leaderboard(results):
    return build_leaderboard(TableBuilder(LEADERBOARD, ResultIndex(results, "paper")))


def test_leaderboard_ranks_methods_on_the_rows_that_most_have():
    results = [
        result
        for result in make_leaderboard_results()
        if (result.noise != "P10" or result.method == "dan")
        and (result.noise, result.method) != ("S30", "tcl")
    ]
    leaderboard = make_leaderboard(results)
    assert [row[:2] for row in list_texts(leaderboard.table)] == [
        ["ATDA", "75.00"],
        ["DANN", "64.00"],
        ["B-Net", "42.00"],
        ["DAN", "7.90"],
        ["TCL", "–"],
        ["No target†", "86.00"],
    ]
    lead = leaderboard.lead
    assert (lead.leader, lead.runner_up, lead.margin) == ("ATDA", "DANN", pytest.approx(11))
    assert lead.scope == "4 methods, 3 seeds, only S10; S30. Not compared, for lack of runs: TCL"
    # The three comparisons have the same t statistic, so Holm's correction triples each p-value.
    expected = 3 * scipy.stats.ttest_1samp([10, 11, 12], 0).pvalue
    assert lead.tests[Question.THESE_TASKS].p_value == pytest.approx(expected)
    assert lead.describe_test(Question.NEW_SOURCE).startswith("not tested")


@pytest.mark.parametrize("attribute", [("noise", "S10"), ("seed", 0)])
def test_no_leader_is_named_while_a_partly_run_method_is_ahead(attribute):
    name, value = attribute
    results = [
        result
        for result in make_leaderboard_results()
        if result.method != "atda" or getattr(result, name) == value
    ]
    assert make_leaderboard(results).lead is None


@pytest.mark.slow
def test_page_leads_with_findings_and_its_leaderboard_sorts_and_filters(tmp_path, no_figures):
    results = [r for r in make_leaderboard_results() if (r.method, r.noise) != ("dann", "S10")]
    files, _ = make_report(results, tmp_path, custom_configs=[LEADERBOARD])
    html = files[tmp_path / "report.html"].decode()
    headings = re.findall("<h2.*?>(.*)</h2>", html)
    assert headings == ["Findings", "Leaderboards", "Not run", "Provenance"]
    assert "leaderboard-custom (paper)" in html.partition('id="missing"')[2]
    assert {path.name for path in files if path.suffix == ".tex" and files[path]} == {
        f"leaderboard-custom{suffix}.tex" for suffix in ("", "-tests", "-ranks")
    }
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    interaction = """<script type="module">
        const board = document.querySelector(".leaderboard");
        const listRows = () => [...board.querySelectorAll("tbody tr:not([hidden])")]
            .map((row) => row.cells[0].textContent).join();
        const button = board.querySelectorAll("th button")[2];
        button.click();
        document.title = listRows();
        button.click();
        board.querySelector("input").value = "DAN, net";
        board.querySelector("input").dispatchEvent(new Event("input"));
        document.title += "|" + listRows();
    </script>"""
    (tmp_path / "page.html").write_text(html + interaction, "utf-8")
    command = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking"]
    command += [f"--user-data-dir={tmp_path}", "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    assert "<title>No target†,ATDA,TCL,B-Net,DAN,DANN|DAN,B-Net,DANN</title>" in dom


def test_cited_by_keeps_only_the_page_and_the_cited_outputs(working_directory, no_figures):
    add_to_archive(make_small_results(), Path("runs.gz"))
    command = ["report", "--store=runs.gz", "--out=out"]
    assert main(command) == 0
    Path("out/paper/table5.csv").write_text("edited")
    Path("docs").mkdir()
    Path("docs/page.md").write_text("[Table 5](../out/paper/table5.md)")
    assert main([*command, "--cited-by=docs"]) == 0
    actual = {path.name for path in Path("out").rglob("[!.]*") if path.is_file()}
    assert actual == {"report.html", "table5.md", "table5.csv"}
