"""Tables show the results of the current files, and disclose how their columns differ."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from msgspec.structs import replace

import wudabench
from tests.helpers import parse_csv_rows
from wudabench.cli import main
from wudabench.recipes.tables import make_grid_table
from wudabench.report.query import ResultIndex
from wudabench.report.tables import TableBuilder
from wudabench.store import read_results

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.usefixtures("working_directory"),
]
SMOKE_OPTIONS = ["--profile=smoke", "--seeds=1", "--workers=1"]
# The placeholder is a factor of the loss: with -1 the method learns the opposite labels.
METHOD_TEMPLATE = """
from wudabench.methods.single_network import SingleNetwork
class Custom(SingleNetwork):
    def __init__(self, networks, sign: int = 1, weight: float = 1):
        super().__init__(networks)
        assert weight < 2, "weight must be below 2"
        self.sign = sign
    def loss(self, features, logits, batch):
        return {} * self.sign * super().loss(features, logits, batch)
"""


def write_task(directory, is_flipped=False, extra_yaml=""):
    """Write a task to `directory` whose target accuracy is 100, or 0 if `is_flipped`."""
    Path(directory).mkdir(exist_ok=True)
    labels = np.arange(80) % 2
    values = np.random.default_rng(0).normal(size=80) + 9 * labels
    for name, column in (("a", labels), ("b", labels ^ is_flipped)):
        pd.DataFrame({"x": values, "y": column}).to_csv(f"{directory}/{name}.csv", index=False)
    Path(directory, "task.yaml").write_text(
        "tasks: {pets: {source: a, target: b}}\n"
        "data: {a: {train: a.csv, label: y}, b: {train: b.csv, label: y}}\n"
        f"settings: {{network: shallow, widths: [8], epochs: 2, iterations: 30}}\n{extra_yaml}"
    )
    Path(directory, "table.yaml").write_text("methods: [source-only]\nrows: [{tasks: [task.yaml]}]")


def write_method(factor, recipe=""):
    Path("custom.py").write_text(METHOD_TEMPLATE.format(factor))
    Path("custom.yaml").write_text(f"class_path: custom.py:Custom\n{recipe}")


def train_methods(methods, *options, directory="one"):
    grid = [f"--tasks={directory}/task.yaml", f"--methods={methods}"]
    return main(["run", *grid, *SMOKE_OPTIONS, *options])


def tune_custom_method(trial_count):
    grid = ["--tasks=one/task.yaml", "--methods=custom.yaml"]
    return main(["tune", *grid, *SMOKE_OPTIONS, f"--trials={trial_count}", "--select=information"])


def make_table(methods, directory="one", results=None):
    config = make_grid_table([f"{directory}/task.yaml"], None, methods, "smoke")
    results = results or read_results(Path("results/store"))
    return TableBuilder(config, ResultIndex(results, "smoke")).build_main_table()


def get_cell_text(directory):
    return make_table(["source-only"], directory).rows[0][1].text


def test_recipes_with_identical_names_show_separate_results():
    for directory, is_flipped in (("one", False), ("two", True)):
        write_task(directory, is_flipped)
        assert train_methods("source-only", directory=directory) == 0
    assert get_cell_text("one") == "100.00"
    assert get_cell_text("two") == "0.00"
    assert main(["report", "--tables=one/table.yaml"]) == 0
    assert parse_csv_rows(Path("results/smoke/table.csv").read_text())[0]["mean"] == "100.0"


def test_edited_data_file_hides_the_old_result_until_it_is_restored():
    write_task("one")
    assert train_methods("source-only") == 0
    write_task("one", is_flipped=True)
    assert get_cell_text("one") == "not run"
    assert train_methods("source-only") == 0
    write_task("one")
    assert get_cell_text("one") == "100.00"


def test_loaders_return_the_version_that_was_last_requested(capfd):
    write_task("one")
    for factor, options in ((1, ["--keep"]), (-1, [])):
        write_method(factor)
        assert train_methods("custom.yaml", *options) == 0
    assert wudabench.load_results("results/store").accuracy.tolist() == [0]
    assert len(wudabench.load_results("results/store", superseded=True)) == 2
    with pytest.raises(ValueError, match="--keep"):
        wudabench.load_run(method="custom")
    write_method(1)
    assert train_methods("custom.yaml") == 0
    assert wudabench.load_results("results/store").accuracy.tolist() == [100]
    assert wudabench.load_run(method="custom").predictions.tolist() == [0, 1] * 40
    capfd.readouterr()
    assert main(["results"]) == 0
    assert len(parse_csv_rows(capfd.readouterr().out)) == 1


def test_caption_names_departures_and_mixed_versions():
    write_task("one")
    Path("long.yaml").write_text("extends: dann\nlabel: Long\nsettings: {epochs: 4, dropout: 0.5}")
    assert train_methods("dan,long.yaml") == 0
    assert "Departures" not in make_table(["dan"]).caption
    assert "settings: epochs=4 (Long)." in make_table(["dan", "long.yaml"]).caption
    first, second = read_results(Path("results/store"))
    results = [first, replace(second, versions=second.versions | {"torch": "1.0"})]
    caption = make_table(["dan", "long.yaml"], results=results).caption
    assert f"Mixed versions: torch 1.0 and {first.versions['torch']}." in caption


def test_caption_says_when_a_departure_applies_to_some_rows_only():
    write_task("one")
    Path("one/table.yaml").write_text(
        "methods: [dan]\nrows:\n"
        "- {label: A, tasks: [task.yaml]}\n"
        "- {label: B, tasks: [task.yaml], settings: {dropout: 0.1}}"
    )
    assert main(["table", "one/table.yaml", *SMOKE_OPTIONS]) == 0
    assert "dropout=0.1 (DAN, in some rows)" in Path("results/smoke/table.md").read_text()


def test_no_cell_is_bold_in_a_row_where_a_method_was_not_run():
    write_task("one")
    assert train_methods("dan,dann") == 0
    assert any(entry.bold for entry in make_table(["dan", "dann"]).rows[0])
    assert not any(entry.bold for entry in make_table(["dan", "dann", "tcl"]).rows[0])


def test_tuned_recipe_keeps_the_arguments_of_the_task_and_can_be_moved(tmp_path, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    write_task("one", extra_yaml="init_args: {custom: {sign: -1}}")
    write_method(-1, "search: {weight: {uniform: [0, 1]}}")
    assert tune_custom_method(trial_count=2) == 0
    monkeypatch.chdir(shutil.move(tmp_path / "project", tmp_path / "moved"))
    recipe = "results/tuned/tuned-custom.yaml"
    assert yaml.safe_load(Path(recipe).read_text())["extends"] == "../../custom.yaml"
    assert train_methods(recipe) == 0
    assert make_table([recipe]).rows[0][1].text == "100.00"


def test_tune_fails_and_counts_the_trials_that_crashed():
    write_task("one")
    write_method(1, "search: {weight: {uniform: [3, 4]}}")
    assert tune_custom_method(trial_count=3) == 1
    text = Path("results/tuned/tuned-custom.yaml").read_text()
    assert "The best of 1 trials" in text
    assert "Another 2 failed" in text
