"""The built-in recipes, grid expansion, and the errors for invalid recipes."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import make_smoke_runs, train_module, write_class_recipe
from wudabench.errors import UserError
from wudabench.recipes.runs import expand_grid
from wudabench.recipes.settings import make_settings

EXAMPLES = Path(__file__).parents[2] / "examples"
PROTOCOL_SETTINGS = (
    "learning_rate",
    "iterations",
    "batch_size",
    "branch_one_batch",
    "branch_two_batch",
    "tau",
    "tau_t",
    "ramp_delay",
    "penalty_weight",
    "confidence",
    "first_candidates",
    "min_candidates",
    "max_candidates",
)


@pytest.mark.parametrize(
    ("task", "optimiser", "expected"),
    [
        (
            "synd-mnist",
            "sgd",
            (0.01, 1000, 128, 64, 128, 0.4, 0.05, 0, 0.01, 0.95, 1000, 5000, 15000),
        ),
        (
            "svhn-mnist",
            "sgd",
            (0.05, 1000, 128, 64, 128, 0.1, 0.02, 0, 0.01, 0.95, 1000, 5000, 15000),
        ),
        ("books-dvd", "adagrad", (0.01, 200, 24, 12, 12, 0.1, 0.05, 5, 0.001, 0.9, 500, 500, 1500)),
        ("bing-sun", "sgd", (0.05, 200, 128, 64, 128, 0.2, 0.02, 0, 0.01, 0.8, 3000, 3000, 4000)),
    ],
)
def test_paper_profile_matches_the_protocol(task, optimiser, expected):
    runs = expand_grid([task], ["bnet"], "paper", ["S20"])
    settings = runs[0].setup.settings
    assert tuple(getattr(settings, name) for name in PROTOCOL_SETTINGS) == expected
    assert settings.optimiser == optimiser
    assert settings.epochs == 30
    assert settings.ramp_epochs == 5
    assert len(runs) == 10


def test_key_changes_with_method_task_seed_noise_and_settings():
    variants = [
        make_smoke_runs("bnet"),
        make_smoke_runs("dcp-m"),
        make_smoke_runs("bnet", "dvd-books"),
        make_smoke_runs("bnet", "books-dvd+unbalanced"),
        make_smoke_runs("bnet", seeds=[1]),
        make_smoke_runs("bnet", noise="S21"),
        make_smoke_runs("bnet", tau=0.11),
        make_smoke_runs("bnet", branch_two="none"),
    ]
    assert len({runs[0].key for runs in variants}) == len(variants)


def test_key_is_independent_of_case_and_number_format():
    actual = make_smoke_runs("BNet", "Books-DVD", noise="s20.0", tau="1e-1")[0].key
    assert actual == make_smoke_runs("bnet")[0].key


def test_key_of_a_custom_method_depends_on_its_source_and_not_its_directory(tmp_path):
    def compute_key(directory):
        return make_smoke_runs(str(directory / "generalised.yaml"))[0].key

    copy = shutil.copytree(EXAMPLES, tmp_path / "copy")
    assert compute_key(copy) == compute_key(EXAMPLES)
    source_file = copy / "generalised.py"
    source_file.write_text(source_file.read_text().replace("mean", "sum"))
    assert compute_key(copy) != compute_key(EXAMPLES)


def test_grid_has_no_duplicates_and_one_noise_for_clean_label_methods():
    runs = expand_grid(["sentiment", "books-dvd"], ["bnet", "bnet", "atda-tcs"], "paper")
    assert len({run.key for run in runs}) == len(runs)
    assert len(runs) == 12 * 10 * (2 + 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lable: x", "lable"),
        ("extends: bent", "bent"),
        ("label: x", "class_path"),
        ("a: [", "YAML"),
        ("search: {weight: {uniform: [1, 0.1]}}", r"`uniform` requires low < high, got \[1.0, 0.1"),
        ("trains_on: [x]", r"`trains_on` \(value: \['x'\]\)"),
    ],
)
def test_invalid_recipe_error_names_the_cause(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        make_smoke_runs(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epochs": 0}, r"`epochs` \(value: 0\)"),
        ({"tau": 1.5}, r"`tau` \(value: 1.5\)"),
        ({"widths": [8, -1]}, r"`widths\[1\]` \(value: -1\)"),
        ({"widths": [8]}, r"takes 2 `widths`, got \[8\]$"),
    ],
)
def test_invalid_setting_error_names_the_setting_and_its_value(values, message):
    with pytest.raises(UserError, match=message):
        make_settings(values)


DECAYED_METHOD = """
from wudabench.methods.single_network import SingleNetwork

class Decayed(SingleNetwork):
    def __init__(self, networks, weight_decay=0.0):
        super().__init__(networks)
        self.weight_decay = weight_decay
"""


def test_declared_argument_shadows_the_setting_of_its_name(working_directory):
    Path("decayed.py").write_text(DECAYED_METHOD)
    recipe = write_class_recipe("decayed.py", "Decayed", "init_args: {weight_decay: 0.1}")
    module = train_module(make_smoke_runs(recipe, weight_decay=0.5))
    assert module.weight_decay == 0.5
    assert module.settings.weight_decay == 0


def test_undeclared_argument_with_a_settings_name_is_rejected(working_directory):
    Path("decayed.py").write_text(DECAYED_METHOD)
    runs = make_smoke_runs(write_class_recipe("decayed.py", "Decayed"), weight_decay=0.5)
    with pytest.raises(UserError, match="both a setting and a parameter"):
        train_module(runs)
