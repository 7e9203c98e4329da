"""`wudabench.run`."""

import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import wudabench
from tests.api.test_class_checksum import define_class
from tests.helpers import CPU, make_smoke_runs
from wudabench.engine.cohort_training import train_cohort
from wudabench.methods.bnet import BNet
from wudabench.methods.state import get_user_globals
from wudabench.recipes.loader import register_class, snapshot_class
from wudabench.recipes.methods import load_method
from wudabench.sweep.isolation import call_isolated

pytestmark = pytest.mark.usefixtures("working_directory")
ENTROPY_RECIPE = Path(__file__).parents[2] / "examples/entropy.yaml"
ENTROPY_SOURCE = ENTROPY_RECIPE.with_suffix(".py").read_text()
GRID = {"tasks": "books-dvd", "noise": "S20", "seeds": [1], "profile": "smoke", "workers": 1}


def test_class_is_trained_as_its_recipe_is_and_only_when_its_code_changes():
    frame = wudabench.run(methods=["dan", define_class(ENTROPY_SOURCE, "Entropy")], **GRID)
    pd.testing.assert_frame_equal(frame, wudabench.load_results("results/store"))
    (expected,) = train_cohort(make_smoke_runs(str(ENTROPY_RECIPE), seeds=[1]), CPU)
    row = frame.set_index("method").loc["Entropy"]
    assert (row.accuracy, row.ece) == (expected.curves["accuracy"][-1], expected.metrics["ece"])

    redefined = wudabench.run(methods=define_class(ENTROPY_SOURCE, "Entropy"), **GRID)
    assert list(redefined.finished) == [row.finished]
    edited_class = define_class(ENTROPY_SOURCE.replace("loss + ", "loss - "), "Entropy")
    edited = wudabench.run(methods=[edited_class], keep=True, **GRID)
    assert list(edited.key) != [row.key]
    assert list(edited.ece) != [row.ece]
    saved_run = wudabench.load_run(method="Entropy")
    assert isinstance(saved_run.network(edited_class).module, edited_class)


def test_error_in_a_class_is_logged_with_its_traceback(monkeypatch):
    messages = []
    monkeypatch.setattr("wudabench.api.grid.log.error", lambda *parts: messages.append(parts[1]))
    faulty_class = define_class(ENTROPY_SOURCE.replace("source.labels", "target.labels"), "Entropy")
    assert list(wudabench.run(methods=faulty_class, **GRID).status) == ["crashed"]
    assert "in training_step" in messages[0]


def compute_on_two_threads():
    signal.alarm(60)  # A deadlock then kills this process instead of blocking the tests.
    torch.set_num_threads(2)
    values = torch.ones(2**18).exp()
    return values.dtype, torch.is_grad_enabled()


def test_child_is_unaffected_by_the_threads_and_modes_of_its_parent():
    torch.set_num_threads(2)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            torch.ones(2**18).exp()
            assert call_isolated(compute_on_two_threads) == (torch.float32, True)
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_num_threads(1)


def test_checkpoints_watch_only_the_globals_that_a_class_uses():
    counter_class = define_class("USED = []\nUNUSED = []\nclass Model:\n    get = lambda: USED")
    snapshot_class(register_class(counter_class)).load()
    before = get_user_globals()
    counter_class.get.__globals__["UNUSED"].append(1)
    assert get_user_globals() == before
    counter_class.get().append(1)
    assert get_user_globals() != before


def test_built_in_class_stands_for_its_recipe():
    assert load_method(BNet) == load_method("bnet")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": torch.nn.ReLU()}, "`methods`.*instance of ReLU"),
        ({"methods": []}, "`methods` is empty"),
        ({"methods": [type("A", (), {}), type("A", (), {})]}, "two classes named A"),
        ({"methods": type("A", (), {})}, "^A is not a LightningModule"),
        ({"seeds": np.array([0, -1])}, "`seeds`.*-1"),
        ({"seeds": 0}, "`seeds`"),
        ({"workers": 0}, "`workers`"),
        ({"settings": ["epochs=1"]}, "`settings`"),
        ({"metric": "f1"}, "unknown metric"),
    ],
)
def test_invalid_argument_is_named_before_anything_is_stored(arguments, message):
    with pytest.raises(wudabench.UserError, match=message):
        wudabench.run(**GRID | {"methods": "dan"} | arguments)
    assert not Path("results").exists()


def test_table_rejects_seeds_that_do_not_start_from_zero():
    with pytest.raises(wudabench.UserError, match=r"`seeds`.*\[1\]"):
        wudabench.make_table(methods="dan", **GRID)
