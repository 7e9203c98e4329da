"""`--select`, `--against`, `--published`, `--metric` and `load_results`."""

import json
from itertools import product
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.helpers import parse_csv_rows
from tests.report.test_report import make_results
from wudabench import load_results
from wudabench.cli import main, report, sweep
from wudabench.recipes.tables import read_table_config
from wudabench.report.selection import RULES
from wudabench.store import add_to_archive, read_results

pytestmark = pytest.mark.usefixtures("working_directory")
SMOKE_OPTIONS = ["--profile=smoke", "--workers=1"]
GRID_COMMAND = ["table", "grid", "--tasks=books-dvd", "--noise=S20", *SMOKE_OPTIONS]
RECIPE_COMMAND = ["table", "grid.yaml", *SMOKE_OPTIONS]


def read_first_mean(directory_name):
    records = parse_csv_rows(Path("results", directory_name, "grid.csv").read_text())
    return float(records[0]["mean"])


def test_each_rule_scores_its_epoch_in_a_separate_directory_without_training(capfd):
    assert main([*GRID_COMMAND, "--methods=dann"]) == 0
    runs = load_results("results/store")
    curves = load_results("results/store", curves=True)
    assert read_first_mean("smoke") == pytest.approx(runs.accuracy.mean(), abs=1e-3)
    assert len(curves) == 6
    for name, rule in RULES.items():
        capfd.readouterr()
        assert main([*GRID_COMMAND, "--methods=dann", f"--select={name}"]) == 0
        output = capfd.readouterr()
        assert "Training" not in output.err
        assert ("ORACLE" in output.out) == (name == "oracle")
        selected = curves.loc[curves.groupby("key")[rule.curve].idxmax()]
        assert read_first_mean(f"smoke-{name}") == pytest.approx(selected.accuracy.mean(), abs=1e-3)
    assert main(["report", "--select=oracle"]) == 0
    assert "ORACLE" in Path("results/report-oracle.html").read_text()


def test_custom_rule_is_applied_and_invalid_rules_are_rejected(capfd):
    Path("custom.py").write_text(
        "from wudabench.report.selection import Rule\n"
        "class First(Rule):\n"
        "    name, curve, description = 'first', 'target_information', 'its first epoch'\n"
        "    def epoch(self, values): return 0\n"
        "class MissingCurve(First):\n"
        "    curve = 'absent'\n"
    )
    assert main([*GRID_COMMAND, "--methods=dann", "--select=custom.py:First"]) == 0
    expected = load_results("results/store", curves=True).query("epoch == 1").accuracy.mean()
    assert read_first_mean("smoke-first") == pytest.approx(expected, abs=1e-3)
    for rule, message in (
        ("custom.py:MissingCurve", "'absent'"),
        ("custom.py:Rule", "subclass"),
        ("orace", "oracle"),
    ):
        assert main([*GRID_COMMAND, "--methods=dann", f"--select={rule}"]) == 2
        assert message in capfd.readouterr().err


def test_only_the_run_that_lacks_the_curve_is_retrained(capfd):
    assert main([*GRID_COMMAND, "--methods=dann"]) == 0
    store = Path("results/store")
    path = next(store.glob("*.json"))
    record = json.loads(path.read_text())
    curve = record["curves"].pop("target_information")
    path.write_text(json.dumps(record))
    archive = Path("runs.jsonl.gz")
    add_to_archive(read_results(store), archive)
    assert main([*GRID_COMMAND, "--methods=dann", "--select=information"]) == 0
    archived = add_to_archive(read_results(store), archive)
    assert len(archived) == 2
    assert all("target_information" in result.curves for result in archived)
    assert "Training 1 of 2" in capfd.readouterr().err
    assert json.loads(path.read_text())["curves"]["target_information"] == curve


def test_against_option_sets_the_reference_of_paired_tests():
    assert main([*GRID_COMMAND, "--methods=dann", "--against=no-target"]) == 0
    (record,) = parse_csv_rows(Path("results/smoke/grid-tests.csv").read_text())
    means = load_results("results/store").groupby("method").accuracy.mean()
    expected = means["no-target"] - means["dann"]
    assert float(record["difference"]) == pytest.approx(expected, abs=1e-3)


def test_published_runs_are_shown_attributed_and_not_trained(monkeypatch, capfd):
    assert main([*GRID_COMMAND, "--methods=dann", "--store=other-store"]) == 0
    published = [replace(result, accuracy=12.0) for result in read_results(Path("other-store"))]
    archive = Path("published.jsonl.gz")
    add_to_archive(published, archive)
    monkeypatch.setattr(report, "get_published_archive", lambda: archive)
    for methods in ("dann", "dann,dan"):
        assert main([*GRID_COMMAND, f"--methods={methods}", "--published"]) == 0
        assert read_first_mean("smoke") == 12
        assert "published runs: DANN." in capfd.readouterr().out
    assert set(load_results("results/store").method) == {"dan"}


def list_pending_runs(capfd, *arguments):
    """Return the method and the seed of each run that `table --published` would train."""
    command = ["table", *arguments, "--profile=paper", "--published", "--dry-run"]
    assert main(command) == 0
    lines = capfd.readouterr().out.splitlines()
    return {(line.split()[2], int(line.split()[4])) for line in lines if " seed " in line}


def test_published_seed_count_is_the_default_and_more_can_be_requested(monkeypatch, capfd):
    Path("grid.yaml").write_text(
        "methods: [dan, dann]\nreferences: [no-target]\n"
        "rows: [{tasks: [books-dvd, dvd-books], noise: [S20]}]"
    )
    results = make_results(read_table_config(Path("grid.yaml")), lambda run: 70.0, seed_count=3)
    published = [r for r in results if r.method != "no-target" or r.seed == 0]
    add_to_archive(published, Path("published.jsonl.gz"))
    monkeypatch.setattr(report, "get_published_archive", lambda: Path("published.jsonl.gz"))
    # Listing runs needs neither their data nor a time estimate.
    monkeypatch.setattr(sweep, "attach_fingerprints", lambda runs: (runs, []))
    monkeypatch.setattr(sweep, "_print_estimate", lambda *arguments: None)
    assert list_pending_runs(capfd, "grid.yaml") == set()
    actual = list_pending_runs(capfd, "grid.yaml", "--methods=tcl")
    assert actual == {("tcl", 0), ("tcl", 1), ("tcl", 2)}
    actual = list_pending_runs(capfd, "grid.yaml", "--seeds=4")
    assert actual == {("dan", 3), ("dann", 3), *(("no-target", seed) for seed in (1, 2, 3))}
    actual = list_pending_runs(capfd, "grid.yaml", "--metric=ece")
    assert actual == set(product(("dan", "dann", "no-target"), range(3)))


def test_result_that_lacks_a_metric_says_so_until_a_table_requests_it(capfd):
    Path("grid.yaml").write_text("methods: [dann]\nrows: [{tasks: [books-dvd], noise: [S20]}]")
    assert main(RECIPE_COMMAND) == 0
    curves = load_results("results/store", curves=True)
    path = next(Path("results/store").glob("*.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"metrics": {}}))
    assert main(["report", "--tables=grid.yaml", "--metric=macro_f1"]) == 0
    assert "| not recorded |" in Path("results/smoke-macro_f1/grid.md").read_text()
    assert "1 results do not record macro_f1" in capfd.readouterr().err
    assert main(RECIPE_COMMAND) == 0
    assert "Training" not in capfd.readouterr().err
    assert main([*RECIPE_COMMAND, "--metric=ece", "--select=information"]) == 0
    assert "Training 1 of 2" in capfd.readouterr().err
    expected = curves.loc[curves.groupby("key").target_information.idxmax()].ece.mean()
    assert read_first_mean("smoke-information-ece") == pytest.approx(expected, abs=1e-3)


def test_load_results_defaults_to_the_published_runs():
    runs = load_results().query("method == 'bnet' and noise == 'S20' and profile == 'paper'")
    assert set(runs[runs.task == "books-dvd"].seed) == set(range(10))


def test_oracle_row_uses_the_best_epoch_and_is_labelled():
    row = "label: A, tasks: [books-dvd], noise: [S20], seeds: 1"
    Path("grid.yaml").write_text(f"methods: [dann]\nrows: [{{{row}}}, {{{row}, select: oracle}}]")
    assert main(RECIPE_COMMAND) == 0
    last, best, _ = parse_csv_rows(Path("results/smoke/grid.csv").read_text())
    curve = load_results("results/store", curves=True).accuracy
    assert len(curve) == 3
    assert float(last["mean"]) == pytest.approx(curve[2], abs=1e-3)
    assert float(best["mean"]) == pytest.approx(curve.max(), abs=1e-3)
    assert "ORACLE" in best["row"]


def test_oracle_table_shows_best_minus_last_and_stale_companions_are_deleted():
    row = "label: A, tasks: [books-dvd], noise: [S20]"
    rows = f"rows: [{{{row}}}, {{{row}, select: oracle}}]"
    Path("grid.yaml").write_text(f"methods: [dann, dan, atda]\n{rows}")
    assert main(RECIPE_COMMAND) == 0
    directory = Path("results/smoke")
    curves = load_results("results/store", curves=True).groupby("key").accuracy
    (record,) = parse_csv_rows((directory / "grid-vs-oracle.csv").read_text())
    expected = (curves.max() - curves.last()).mean()
    assert float(record["difference"]) == pytest.approx(expected, abs=1e-3)
    assert (directory / "grid-ranks.png").exists()

    Path("grid.yaml").write_text(f"methods: [dann]\nrows: [{{{row}}}]")
    assert main(RECIPE_COMMAND) == 0
    assert not list(directory.glob("*ranks*"))
    assert not list(directory.glob("*oracle*"))


def test_rule_of_one_row_does_not_retrain_other_rows(capfd):
    rows = "{tasks: [books-dvd], noise: [S20]}, {tasks: [dvd-books], noise: [S20], select: source}"
    Path("grid.yaml").write_text(f"methods: [dann]\nrows: [{rows}]")
    assert main(RECIPE_COMMAND) == 0
    for path in Path("results/store").glob("*.json"):
        record = json.loads(path.read_text())
        del record["curves"]["noisy_source_accuracy"]
        path.write_text(json.dumps(record))
    assert main(RECIPE_COMMAND) == 0
    assert "Training 2 of 4" in capfd.readouterr().err
