"""A key identifies the code, settings and data that a run is trained with."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import make_smoke_runs
from wudabench.cli import main
from wudabench.errors import UserError
from wudabench.methods.building import build_for_shape
from wudabench.recipes.methods import check_overrides
from wudabench.recipes.runs import expand_grid
from wudabench.store import read_results

pytestmark = pytest.mark.usefixtures("working_directory")
METHOD_TEMPLATE = """
from wudabench.methods.single_network import SingleNetwork
class Mine(SingleNetwork):
    version = {}
"""


def resolve_setup(method, profile="quick", **overrides):
    return expand_grid(["synd-mnist"], [method], profile, ["S20"], [0], overrides)[0].setup


def test_run_builds_the_source_that_its_key_was_computed_from():
    Path("mine.yaml").write_text("class_path: mine.py:Mine")
    runs = []
    for version in (1, 2):
        Path("mine.py").write_text(METHOD_TEMPLATE.format(version))
        runs += make_smoke_runs("mine.yaml")
    assert [build_for_shape(run.setup, [9], 2, [""]).version for run in runs] == [1, 2]
    assert runs[0].key != runs[1].key


def test_two_tasks_cannot_share_a_name():
    for name, target in (("a", "dvd"), ("b", "kitchen")):
        tasks = f"tasks: {{mine: {{source: books, target: {target}}}}}"
        Path(f"{name}.yaml").write_text(f"extends: sentiment\n{tasks}")
    with pytest.raises(UserError, match="two tasks are named 'mine'"):
        make_smoke_runs("dan", "a.yaml,b.yaml")


@pytest.mark.parametrize("parent", ["dann", "co-tcl"])
@pytest.mark.parametrize("profile", ["quick", "standard", "paper"])
def test_recipe_that_only_extends_equals_its_parent(parent, profile):
    Path("mine.yaml").write_text(f"extends: {parent}")
    actual = resolve_setup("mine.yaml", profile)
    expected = resolve_setup(parent, profile)
    assert actual.recipe | {"name": parent} == expected.recipe
    assert actual.settings == expected.settings


def test_recipe_argument_overrides_the_profile_argument_for_its_parent():
    Path("mine.yaml").write_text("extends: dann\ninit_args: {weight: 0.7}")
    assert resolve_setup("mine.yaml").method.init_args == {"weight": 0.7}


def test_first_stage_settings_are_separate_and_part_of_the_key():
    identities = set()
    for rate in (0.5, 0.25):
        Path("stage.yaml").write_text(f"extends: co-teaching\nsettings: {{learning_rate: {rate}}}")
        Path("mine.yaml").write_text("extends: atda\nfirst_stage: stage.yaml")
        setup = resolve_setup("mine.yaml")
        assert setup.first_stage.settings.learning_rate == rate
        assert setup.settings.learning_rate == 0.01
        identities.add(setup.identity)
    assert len(identities) == 2


def test_qualified_override_applies_to_one_method_only():
    overrides = {"dan.weight": np.float32(0.5), "dan.epochs": np.int64(2)}
    check_overrides(["dan", "dann"], overrides)
    dan = resolve_setup("dan", "paper", **overrides)
    assert dan.method.init_args == {"weight": 0.5}
    assert dan.settings.epochs == 2
    assert resolve_setup("dann", "paper", **overrides) == resolve_setup("dann", "paper")


@pytest.mark.parametrize(
    ("methods", "key", "message"),
    [
        (["bnet", "bnet-s"], "branch_two", "name the method"),
        (["dan"], "dann.weight", "unknown method"),
        (["dan"], "wieght", "unknown setting"),
    ],
)
def test_ambiguous_or_unknown_override_is_rejected(methods, key, message):
    with pytest.raises(UserError, match=message):
        check_overrides(methods, {key: "none"})


def test_task_on_user_files_normalises_labels_as_fit_does():
    x = np.random.default_rng(0).normal(size=80) + np.arange(80) % 2 * 9
    pd.DataFrame({"x": x, "y": ["cat", "dog"] * 40}).to_csv("a.csv", index=False)
    pd.DataFrame({"x": x, "y": ["Cat", " DOG"] * 40}).to_csv("b.csv", index=False)
    Path("pets.yaml").write_text(
        "tasks: {pets: {source: a, target: b}}\nnoise: [none]\n"
        "data: {a: {train: a.csv, label: y}, b: {train: b.csv, label: y}}\n"
        "settings: {network: shallow, widths: [8], epochs: 2, iterations: 40}"
    )
    grid = ["--tasks=pets.yaml", "--methods=source-only", "--profile=paper", "--seeds=1"]
    assert main(["run", *grid, "--store=store"]) == 0
    assert read_results(Path("store"))[0].accuracy == 100
