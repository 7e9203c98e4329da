"""A method is scored with its validation weights, resumes exactly, and affects no other run."""

import gc
import os
import sys
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from types import FunctionType, ModuleType

import pytest
import torch
from pytorch_lightning import Callback, Trainer

from tests.helpers import CPU, make_smoke_runs, write_class_recipe
from wudabench.cli import main
from wudabench.data.cohorts import GroundTruth, load_cohort
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.engine.saved_runs import load_saved_run
from wudabench.engine.scoring import Scoring, SilentScoring, get_curves
from wudabench.engine.trainer import fit_method
from wudabench.methods.building import build_adapter, build_method
from wudabench.store import read_results
from wudabench.sweep import isolation

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.usefixtures("working_directory"),
]
MODULES_PATH = Path(__file__).with_name("stateful_modules.py")


write_recipe = partial(write_class_recipe, MODULES_PATH)


def get_accuracies(class_name, directories=None):
    (metrics,) = train_cohort(make_smoke_runs(write_recipe(class_name)), CPU, directories)
    return metrics.curves["accuracy"]


def run_sweep(methods, store, *options):
    grid = ["--tasks=bing-sun", "--noise=S20", "--profile=smoke", "--workers=1"]
    status = main(["run", *grid, f"--methods={methods}", f"--store={store}", *options])
    return status, {(result.method, result.seed): result for result in read_results(Path(store))}


@pytest.mark.parametrize("class_name", ["SwapsInCallback", "SwapsInHooks", "SwapsByFlag"])
def test_every_epoch_is_scored_with_the_validation_weights(class_name):
    expected = [100 - accuracy for accuracy in get_accuracies("Base")]
    assert get_accuracies(class_name) == pytest.approx(expected)


def test_averaged_weights_are_scored_and_saved(tmp_path):
    _, ground_truth = load_cohort(make_smoke_runs("dan"))
    first_class_percent = 100 * (ground_truth.test_labels == 0).float().mean().item()
    saved_run_path = tmp_path / "saved"
    directories = RunDirectories(tmp_path, tmp_path, [saved_run_path])
    accuracies = get_accuracies("AveragesToZero", directories)
    assert accuracies == pytest.approx([first_class_percent] * 3)
    assert (load_saved_run(saved_run_path).probabilities == 0.5).all()


def test_weights_that_a_callback_swaps_at_the_end_give_the_last_score():
    *earlier, last = get_accuracies("Base")
    assert get_accuracies("SwapsAtEnd") == pytest.approx([*earlier, 100 - last])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["co-atda", "co-tcl"])
def test_custom_trainer_trains_the_first_stage(name):
    runs = make_smoke_runs(name, seeds=(0, 1))
    data, ground_truth = load_cohort(runs)
    original_labels = data.source.labels
    method = build_method(runs[0].setup, data)
    scoring = Scoring(ground_truth)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(max_epochs=method.epochs, callbacks=[scoring], **options).fit(method, datamodule=data)
    expected = torch.tensor([metrics.curves["accuracy"] for metrics in train_cohort(runs, CPU)])
    torch.testing.assert_close(torch.stack(scoring.curves["accuracy"], dim=1), expected)
    assert data.source.labels is original_labels


def test_true_labels_and_scores_are_unreachable_from_the_module():
    class CollectReachable(Callback):
        def on_train_end(self, trainer, module):
            self.reachable = {}
            pending = [module]
            while pending:
                value = pending.pop()
                if id(value) in self.reachable or isinstance(value, type | ModuleType):
                    continue
                self.reachable[id(value)] = value
                if isinstance(value, FunctionType):
                    pending += value.__closure__ or ()
                else:
                    pending += gc.get_referents(value)

    runs = make_smoke_runs(write_recipe("Base"))
    data, ground_truth = load_cohort(runs)
    scoring = SilentScoring(ground_truth)
    collector = CollectReachable()
    fit_method(build_adapter(runs[0].setup, data), data, CPU, [scoring, collector])
    hidden_objects = [
        ground_truth,
        *(getattr(ground_truth, name) for name in GroundTruth.__dataclass_fields__),
    ]
    assert id(scoring) in collector.reachable
    assert not collector.reachable.keys() & map(id, [*hidden_objects, get_curves(scoring)])
    assert not scoring.state_dict()


@pytest.mark.parametrize(
    "class_name",
    [
        "TeacherInList",
        "TeacherInHelper",
        "RelabelsSource",
        "CountsInGlobal",
        "AliasesTensor",
        "ReadsEpochAtStart",
    ],
)
def test_resumed_run_equals_an_uninterrupted_run(class_name, tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    runs = make_smoke_runs(write_recipe(class_name), epochs=4)
    directories = RunDirectories(tmp_path, tmp_path)

    def exit_midway(fraction):
        if fraction > 0.6:
            os._exit(9)

    arguments = (runs, CPU, directories, exit_midway)
    process = get_context("fork").Process(target=train_cohort, args=arguments)
    process.start()
    process.join()
    (resumed,) = isolation.call_isolated(train_cohort, runs, CPU, directories)
    (expected,) = isolation.call_isolated(train_cohort, runs, CPU)
    assert process.exitcode == 9
    assert resumed.curves == expected.curves


def test_method_that_corrupts_its_process_does_not_affect_later_runs():
    _, expected = run_sweep("dann", "clean")
    _, actual = run_sweep(f"{write_recipe('CorruptsProcess')},dann", "shared")
    assert [actual[key].curves for key in expected] == [expected[key].curves for key in expected]


def test_global_setting_changed_at_import_does_not_affect_other_runs():
    Path("float64.py").write_text(
        MODULES_PATH.read_text() + "torch.set_default_dtype(torch.float64)"
    )
    Path("float64.yaml").write_text("class_path: float64.py:Base")
    _, expected = run_sweep("dann", "clean", "--seeds=1")
    _, actual = run_sweep("float64.yaml,dann", "shared", "--seeds=1")
    assert actual["dann", 0].curves == expected["dann", 0].curves
    assert torch.get_default_dtype() == torch.float32


def test_host_samples_are_returned_as_copies():
    runs = make_smoke_runs("dann", "bing-sun")
    load_cohort(runs)[0].host_rows(0)[0].fill(0)
    assert load_cohort(runs)[0].host_rows(0)[0].any()


@pytest.mark.parametrize(
    ("exit_mode", "cause"),
    [("exit", "SystemExit"), ("_exit", "exited with status 0"), ("kill", "killed by SIGKILL")],
)
def test_method_that_exits_its_process_fails_only_that_run(exit_mode, cause):
    recipe = write_recipe("ExitsProcess", f"init_args: {{exit_mode: {exit_mode}}}")
    status, results = run_sweep(f"{recipe},dan", "store", "--seeds=3")
    assert status == 1
    assert cause in results.pop(("ExitsProcess", 1)).error
    assert [result.status for result in results.values()] == ["done"] * 5


@pytest.mark.slow
def test_fork_server_gives_the_same_result_as_fork():
    runs = make_smoke_runs(write_recipe("Base"))
    (actual,) = isolation.call_isolated(train_cohort, runs, CPU, can_fork=False)
    assert actual.curves["accuracy"] == get_accuracies("Base")
