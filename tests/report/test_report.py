"""Tables, figures and the full report, built from synthetic results."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.stats
from msgspec.structs import replace

from tests.helpers import parse_csv_rows
from wudabench.recipes.tables import (
    RowRecipe,
    TableConfig,
    find_table_config,
    get_built_in_table,
    make_rows,
)
from wudabench.report.builder import make_report
from wudabench.report.query import CPU_HARDWARE_SUFFIX, ResultIndex
from wudabench.report.tables import TableBuilder
from wudabench.report.writers import format_markdown
from wudabench.results import format_csv
from wudabench.sweep.worker import make_crash_result
from wudabench.utils.outputs import write_outputs

SMALL_TABLE = TableConfig(
    "small",
    "A table",
    make_rows(RowRecipe(tasks=("books-dvd", "dvd-books"), noise=("S20",))),
    ("dan", "bnet"),
    ("atda-tcs",),
)
# Has characters that are special in CSV, HTML, Markdown and LaTeX.
UNSAFE_LABEL = r"=<script> 50% a_b & \input{x} $ | #"


def make_results(config, get_accuracy, seed_count=2, profile="paper", **overrides):
    """Return a completed result for each run of `config`, scored by `get_accuracy(run)`."""
    return [
        replace(make_crash_result(run, "", "a machine"), status="done", accuracy=get_accuracy(run))
        for run in config.runs(profile, range(seed_count), overrides)
    ]


def make_small_results(**overrides):
    """Return results for `SMALL_TABLE` in which B-Net is best on B→D, and DAN on D→B."""

    def get_accuracy(run):
        method = run.setup.method.name
        accuracy = {"dan": 60, "bnet": 70, "atda-tcs": 90}[method] + 2 * run.seed
        return accuracy + 15 if (run.task.name, method) == ("dvd-books", "dan") else accuracy

    return make_results(SMALL_TABLE, get_accuracy, **overrides)


def make_builder(results, config=SMALL_TABLE, profile="paper"):
    return TableBuilder(config, ResultIndex(results, profile))


def get_cell_texts(results):
    rows = make_builder(results).build_main_table().rows
    return [[entry.text for entry in row[1:]] for row in rows]


def get_first_column(results):
    return [row[0] for row in get_cell_texts(results)]


@pytest.fixture
def unsafe_label_recipe(tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text(f"extends: dan\nlabel: '{UNSAFE_LABEL}'")
    return str(path)


def test_main_table_has_means_in_markdown_and_intervals_in_csv():
    table = make_builder(make_small_results()).build_main_table()
    assert format_markdown(table).splitlines()[2:7] == [
        "|         |              DAN |            B-Net |    ATDA-TCS† |",
        "| ------- | ---------------: | ---------------: | -----------: |",
        "| B→D     |     61.00 ± 1.41 | **71.00 ± 1.41** | 91.00 ± 1.41 |",
        "| D→B     | **76.00 ± 1.41** |     71.00 ± 1.41 | 91.00 ± 1.41 |",
        "| Average |     68.50 ± 1.41 | **71.00 ± 1.41** | 91.00 ± 1.41 |",
    ]
    assert "Bold: the best in each row. † A reference, which does not compete." in table.caption
    assert "Profile paper. Data: books, dvd. Seeds: 2. Hardware: a machine." in table.caption
    record = parse_csv_rows(format_csv(table.records))[0]
    actual = (float(record["ci95_low"]), float(record["ci95_high"]))
    expected = scipy.stats.ttest_1samp([60, 62], 0).confidence_interval()
    assert actual == pytest.approx(expected, abs=1e-3)


def test_caption_omits_the_stored_cpu_hardware_suffix():
    results = [replace(r, hardware=f"a CPU{CPU_HARDWARE_SUFFIX}") for r in make_small_results()]
    assert "Hardware: a CPU." in make_builder(results).build_main_table().caption


def test_crashed_run_marks_its_cell_and_the_average_as_failed():
    first, *rest = make_small_results()
    column = get_first_column([replace(first, status="crashed", accuracy=None), *rest])
    assert column == ["failed (1 of 2)", "76.00 ± 1.41", "failed (1 of 4)"]


def test_run_at_chance_on_its_source_is_counted_in_its_cell():
    first, second, *rest = make_small_results()
    results = [replace(first, learned_source=False), replace(second, status="diverged"), *rest]
    assert get_first_column(results)[2].endswith("(1 diverged, 1 at chance)")


def test_diverged_run_is_scored_and_counted():
    first, *rest = make_small_results()
    column = get_first_column([replace(first, status="diverged", accuracy=50.0), *rest])
    assert column[0] == "56.00 ± 8.49 (1 diverged)"
    assert column[2].endswith("(1 diverged)")


def test_average_is_not_run_when_a_task_is_missing():
    assert get_first_column(make_small_results()[2:]) == ["not run", "76.00 ± 1.41", "not run"]


def test_average_shows_its_seed_count_when_a_seed_is_missing():
    first, _, *rest = make_small_results()
    assert get_first_column([first, *rest]) == ["60.00 (n=1)", "76.00 ± 1.41", "67.50 (n=1)"]


def build_row_without_second_seed(method):
    """Return the B→D cells when `method` lacks seed 1, which scores 8 points above seed 0."""

    def get_accuracy(run):
        return {"dan": 71, "bnet": 70, "atda-tcs": 90}[run.setup.method.name] + 8 * run.seed

    results = [
        result
        for result in make_results(SMALL_TABLE, get_accuracy)
        if (result.task, result.method, result.seed) != ("books-dvd", method, 1)
    ]
    return make_builder(results).build_main_table().rows[0][1:]


def test_row_compares_its_methods_on_shared_seeds():
    assert build_row_without_second_seed("dan") == [
        ("71.00 (n=1)", True),
        ("70.00 (n=1)", False),
        ("90.00 (n=1)", False),
    ]


def test_missing_seed_of_a_reference_does_not_limit_other_columns():
    texts = [entry.text for entry in build_row_without_second_seed("atda-tcs")]
    assert texts == ["75.00 ± 5.66", "74.00 ± 5.66", "90.00 (n=1)"]


def test_results_with_other_settings_are_excluded():
    rows = get_cell_texts(make_small_results(epochs=2))
    assert {text for row in rows for text in row} == {"not run"}


def test_results_on_an_older_data_version_are_excluded():
    old = make_small_results()
    new = [replace(r, accuracy=50.0, fingerprint="new", finished="9") for r in old if r.seed == 0]
    assert {text for row in get_cell_texts(old + new) for text in row} == {"50.00"}


def test_paper_comparison_excludes_stand_in_data():
    def compare_with_paper(profile):
        config = get_built_in_table("table1")
        results = make_results(config, lambda run: 80.0, profile=profile)
        return make_builder(results, config, profile).compare_with_paper()

    assert compare_with_paper("paper").rows[-1][-1].text == "80.00 / 75.82 (+4.18)"
    assert compare_with_paper("quick") is None


def test_custom_label_is_escaped_in_every_format(unsafe_label_recipe, tmp_path, no_figures):
    config = TableConfig("", "", get_built_in_table("table5").rows, (unsafe_label_recipe,))
    files, _ = make_report(make_results(config, lambda run: 70.0), tmp_path, [unsafe_label_recipe])
    write_outputs(files)
    html = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert not re.search(r'(src|href)="(?!data:|#)', html)
    directory = tmp_path / "paper"
    assert r"\input" not in (directory / "table5.tex").read_text()
    assert r"\<script\>" in (directory / "table5.md").read_text()
    records = parse_csv_rows((directory / "table5.csv").read_text())
    assert f"'{UNSAFE_LABEL}" in {record["method"] for record in records}


def test_report_and_cli_modules_do_not_import_torch():
    code = "import sys, wudabench.cli, wudabench.report.builder; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: table5\nmethod: [dan]", "unknown field `method`"),
        ("methods: [dan]", "needs `rows`"),
        ("extends: table5\nchampion: linear", "not among"),
        ("extends: figure4", "is not a table"),
        ("extends: table5\nrows: [{tasks: [books-dvd], latex_label: a}]", "needs a `label`"),
        ("extends: table5\nrows: [{tasks: [books-dvd], label: a, latex_label: $a}]", "unmatched"),
        ("extends: table5\nrows: [{tasks: [books-dvd], settings: {epoch: 1}}]", "'epochs'"),
    ],
)
def test_invalid_table_recipe_raises_a_specific_error(text, message, tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text(text)
    with pytest.raises(ValueError, match=message):
        find_table_config("table", str(path))


def test_times_from_different_hardware_are_not_averaged():
    config = dataclasses.replace(SMALL_TABLE, kind="seconds", references=(), average=False)
    results = [
        replace(result, hardware="a GPU", seconds=1.0)
        if result.seed > 0 and result.task == "books-dvd"
        else replace(result, seconds=100.0)
        for result in make_results(config, lambda run: 50, seed_count=3)
    ]
    table = make_builder(results, config).build_main_table()
    assert [row[1].text for row in table.rows] == ["100.00 (n=1)", "100.00 ± 0.00"]
    assert "excluded: a GPU." in table.caption
    assert "Hardware: a machine." in table.caption


@pytest.mark.parametrize(
    ("name", "seed_count", "crash_count", "is_superseded"),
    [
        ("table7", 1, 0, True),
        ("table7", 1, 1, False),
        ("table1", 1, 0, False),
        ("table1", 2, 0, True),
    ],
)
def test_longer_profile_supersedes_quick_when_it_has_enough_scores(
    name, seed_count, crash_count, is_superseded, no_figures
):
    config = get_built_in_table(name)
    quick = make_results(config, lambda run: 60.0 + run.seed * len(str(run)), 3, "quick")
    standard = make_results(
        config, lambda run: 70.0 + run.seed * len(str(run)), seed_count, "standard"
    )
    for position in range(crash_count):
        standard[position] = replace(standard[position], status="crashed", accuracy=None)
    files, shown_results = make_report(quick + standard, Path())
    assert files[Path(f"standard/{name}.md")]
    assert (Path(f"quick/{name}.md") not in files) == is_superseded
    assert len(shown_results) == len(quick + standard), "an archive must keep both profiles' runs"
    if name == "table1":
        assert (b"digits (quick" not in files[Path("claims.md")]) == is_superseded


def test_paired_test_provenance_describes_the_tested_seeds_and_hardware():
    config = dataclasses.replace(SMALL_TABLE, methods=("dan", "dann", "bnet"))
    results = [
        replace(result, hardware=f"machine {result.seed}")
        for result in make_results(config, lambda run: 60.0 + run.seed * len(str(run)))
        if (result.method, result.seed) != ("dann", 1)
    ]
    builder = make_builder(results, config)
    assert "Seeds: 1. Hardware: machine 0. " in builder.build_main_table().caption
    table = builder.build_tests_table()
    expected = "Seeds: 2. Hardware: machine 0; machine 1."
    assert table.caption.endswith(expected)
    assert table.records[1][-1].endswith(expected)
