"""Random search with `wudabench tune`."""

from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from tests.helpers import make_smoke_runs, parse_csv_rows
from wudabench import load_results
from wudabench.cli import main
from wudabench.data import cohorts
from wudabench.engine.checks import _shuffle_target_labels
from wudabench.recipes.methods import get_built_in_methods
from wudabench.recipes.settings import SearchSpace
from wudabench.report.selection import RULES
from wudabench.store import read_results
from wudabench.sweep.tuning import draw_trial_values, format_tuned_recipe

pytestmark = pytest.mark.usefixtures("working_directory")
GRID = ["--tasks=books-dvd", "--noise=S20", "--profile=smoke", "--workers=1"]
TUNE = ["tune", *GRID, "--trials=3"]
EXAMPLE_RECIPE = str(Path(__file__).parents[2] / "examples/entropy.yaml")
TUNABLE_METHODS = [name for name, recipe in get_built_in_methods().items() if recipe.search]


def test_best_trial_is_written_as_usable_recipe(capfd):
    assert main([*TUNE, "--methods=dann,bnet", "--select=information"]) == 0
    chosen_rows = [row for row in parse_csv_rows(capfd.readouterr().out) if row["chosen"] == "True"]
    runs = load_results("results/store")
    assert runs["method"].value_counts().to_dict() == {"dann": 3, "bnet": 3}
    assert runs["seed"].min() > 1000
    assert len(chosen_rows) == 2
    for row in chosen_rows:
        best_score = runs[runs["method"] == row["method"]]["target_information"].max()
        assert float(row["target_information"]) == pytest.approx(best_score, abs=1e-4)
    assert main(["table", "grid", *GRID, "--methods=dann,results/tuned/tuned-dann.yaml"]) == 0
    assert "DANN, tuned" in capfd.readouterr().out


@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist"])
@pytest.mark.parametrize("method", [EXAMPLE_RECIPE, *TUNABLE_METHODS])
def test_tuned_recipe_resolves_to_same_setup_as_its_trial(method, task):
    values = draw_trial_values(method, 3)[2]
    method_name = Path(method).stem
    path = Path("tuned.yaml")
    path.write_text(format_tuned_recipe(method, values, ["a\nb: c"], path))
    overrides = {f"{method_name}.{name}": value for name, value in values.items()}
    (trial_run,) = make_smoke_runs(method, task, **overrides)
    (tuned_run,) = make_smoke_runs("tuned.yaml", task)
    assert tuned_run.setup.settings == trial_run.setup.settings
    assert tuned_run.setup.recipe | {"name": method_name} == trial_run.setup.recipe


def test_draws_follow_their_distributions():
    draws = np.array([SearchSpace(log=(0.01, 100)).draw(str(seed)) for seed in range(500)])
    assert scipy.stats.kstest(np.log10(draws), "uniform", (-2, 4)).pvalue > 0.01
    assert {SearchSpace(choice=("a", 2)).draw(str(seed)) for seed in range(20)} == {"a", 2}


@pytest.mark.parametrize(
    ("search", "expected_message"),
    [
        ("{weight: {log: [3, 1]}}", "requires low < high"),
        ("{weight: {}}", "one of"),
        ("{weight: 1}", "search"),
    ],
)
def test_invalid_search_space_is_rejected(search, expected_message, capfd):
    Path("custom.yaml").write_text(f"extends: dann\nsearch: {search}")
    assert main([*TUNE, "--methods=custom.yaml"]) == 2
    assert expected_message in capfd.readouterr().err


def test_oracle_selection_is_rejected():
    assert main([*TUNE, "--methods=dann", "--select=oracle"]) == 2


def test_method_without_search_space_is_rejected(capfd):
    assert main([*TUNE, "--methods=linear"]) == 2
    assert "nothing to tune" in capfd.readouterr().err


def test_shuffled_target_labels_change_only_oracle_selection(monkeypatch, capfd):
    def tune_and_select_epochs(store):
        assert main([*TUNE, "--methods=dann,bnet", f"--store={store}"]) == 0
        results = sorted(read_results(Path(store)), key=lambda result: result.key)
        epochs_by_rule = {
            name: [rule().epoch(np.array(result.curves[rule.curve])) for result in results]
            for name, rule in RULES.items()
        }
        return epochs_by_rule, capfd.readouterr().out

    expected_epochs, expected_output = tune_and_select_epochs("original")
    load_splits = cohorts.load_splits
    monkeypatch.setattr(
        cohorts, "load_splits", lambda run: _shuffle_target_labels(load_splits(run))
    )
    actual_epochs, actual_output = tune_and_select_epochs("shuffled")
    assert actual_epochs.pop("oracle") != expected_epochs.pop("oracle")
    assert actual_epochs == expected_epochs
    assert actual_output == expected_output
