"""`make_datamodule` and `make_method` under a user's own Trainer."""

import gc
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint, WeightAveraging
from sklearn.metrics import balanced_accuracy_score, f1_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import wudabench
from tests.helpers import CPU, make_smoke_runs, train_module
from wudabench.data.cohorts import GroundTruth
from wudabench.data.splits import load_splits
from wudabench.engine.cohort_training import train_cohort
from wudabench.engine.devices import GpuAccelerator
from wudabench.engine.fake_cuda import use_fake_cuda
from wudabench.recipes.methods import get_built_in_methods
from wudabench.results import METRICS

pytestmark = [
    pytest.mark.usefixtures("working_directory"),
    pytest.mark.filterwarnings("ignore::lightning_fabric.utilities.warnings.PossibleUserWarning"),
]
# Enough for a second epoch's pseudo-labels, and for each phase of SHOT and GearNet.
SHORT = {"epochs": 2, "iterations": 3}


class Plain(LightningModule):
    def __init__(self, networks, scale: float = 1.0):
        super().__init__()
        self.model = nn.Sequential(networks.trunk(), networks.head())
        self.networks = networks
        self.scale = scale

    def forward(self, inputs):
        return self.scale * self.model(inputs)

    def training_step(self, batch, batch_idx):
        return cross_entropy(self(batch.source.inputs), batch.source.labels)

    def configure_optimizers(self):
        return self.networks.optimiser(self.parameters())


class Averaged(Plain):
    def configure_callbacks(self):
        return WeightAveraging(use_buffers=False)


class SwapsForValidation(Plain):
    def on_validation_start(self):
        self.scale *= -1

    def on_validation_end(self):
        self.scale *= -1


def make_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**quiet | {"enable_checkpointing": "callbacks" in options} | options)


def make_objects(method, task="books-dvd", **settings):
    datamodule = wudabench.make_datamodule(task, "S20", 1, "smoke", settings=SHORT | settings)
    return wudabench.make_method(method, datamodule), datamodule


def train_as_sweep(method, task="books-dvd", **settings):
    """Return the test metrics and the label-free scores that a sweep's worker would store."""
    (metrics,) = train_cohort(make_smoke_runs(method, task, [1], **SHORT | settings), CPU)
    return {name: metrics.curves[name][-1] for name in METRICS}, metrics.scores


def check_against_sweep(method_name, task="books-dvd", **settings):
    expected_metrics, expected_scores = train_as_sweep(method_name, task, **settings)
    method, datamodule = make_objects(method_name, task, **settings)
    checkpoint = ModelCheckpoint()
    trainer = make_trainer(callbacks=[checkpoint])
    trainer.fit(method, datamodule=datamodule)
    assert trainer.validate(method, datamodule=datamodule, verbose=False) == [expected_scores]
    assert trainer.test(method, datamodule=datamodule, verbose=False) == [expected_metrics]
    logits = torch.cat(trainer.predict(method, datamodule=datamodule))

    loaded = type(method).load_from_checkpoint(checkpoint.best_model_path, weights_only=True)
    new_datamodule = wudabench.make_datamodule(task, "S20", 1, "smoke", settings=SHORT | settings)
    assert make_trainer().test(loaded, new_datamodule, verbose=False) == [expected_metrics]
    return logits, loaded, new_datamodule


@pytest.mark.parametrize("method_name", get_built_in_methods())
def test_own_trainer_gives_the_result_of_a_sweep(method_name):
    logits, loaded, datamodule = check_against_sweep(method_name)
    inputs = torch.cat(list(datamodule.predict_dataloader()))
    assert logits.shape == (len(inputs), 2)
    torch.testing.assert_close(loaded.eval()(inputs), logits)


@pytest.mark.parametrize("method", ["bnet", Plain])
def test_own_trainer_gives_the_result_of_a_sweep_on_images(method):
    logits, _, _ = check_against_sweep(method, "synd-mnist", max_rows=64)
    assert logits.shape == (64, 10)


@pytest.mark.parametrize("method_class", [Averaged, SwapsForValidation])
def test_weights_that_a_validation_swaps_in_are_scored(method_class):
    expected, _ = train_as_sweep(method_class)
    method, datamodule = make_objects(method_class)
    trainer = make_trainer(enable_progress_bar=True)
    trainer.fit(method, datamodule=datamodule)
    assert expected != train_as_sweep(Plain)[0]
    for _ in range(2):
        assert trainer.test(method, datamodule=datamodule, verbose=False) == [expected]


@pytest.mark.parametrize("method_name", ["bnet", "shot"])
def test_own_trainer_works_on_the_fake_cuda_device(method_name):
    expected, _ = train_as_sweep(method_name, iterations=5)
    with use_fake_cuda():
        method, datamodule = make_objects(method_name, iterations=5)
        trainer = make_trainer(accelerator=GpuAccelerator(), devices=[0])
        trainer.fit(method, datamodule=datamodule)
        (actual,) = trainer.test(method, datamodule=datamodule, verbose=False)
    assert actual == pytest.approx(expected, abs=1)


def test_recipe_trainer_options_apply_and_weights_equal_those_of_a_sweep():
    Path("clipped.yaml").write_text("extends: shot\ntrainer: {gradient_clip_val: 0.001}")
    expected = train_module(make_smoke_runs("clipped.yaml", seeds=[1], **SHORT))
    method, datamodule = make_objects("clipped.yaml")
    trainer = make_trainer()
    generator_state = torch.get_rng_state()
    trainer.fit(method, datamodule=datamodule)
    torch.testing.assert_close(method.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert trainer.gradient_clip_val is None
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_metrics_equal_those_of_scikit_learn_also_for_an_own_loader():
    method, datamodule = make_objects("dann")
    trainer = make_trainer()
    trainer.fit(method, datamodule=datamodule)
    inputs, labels = load_splits(make_smoke_runs("dann")[0]).test
    samples = TensorDataset(torch.tensor(inputs.toarray()), torch.tensor(labels))
    loader = DataLoader(samples, batch_size=50)
    predicted = torch.cat(make_trainer().predict(method, loader)).argmax(dim=1)
    expected = {
        "accuracy": 100 * np.mean(predicted.numpy() == labels),
        "balanced_accuracy": 100 * balanced_accuracy_score(labels, predicted),
        "macro_f1": 100 * f1_score(labels, predicted, average="macro"),
    }
    for source in ({"datamodule": datamodule}, {"dataloaders": loader}):
        (actual,) = trainer.test(method, verbose=False, **source)
        assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_training_logs_only_label_free_scores_and_cannot_reach_true_labels():
    method, datamodule = make_objects(Plain)
    checkpoint = ModelCheckpoint(monitor="target_information", mode="max")
    trainer = make_trainer(callbacks=[checkpoint])
    trainer.fit(method, datamodule=datamodule)
    assert set(trainer.callback_metrics) == {"target_information", "noisy_source_accuracy"}
    assert Path(checkpoint.best_model_path).exists()

    pending, visited = [trainer, method, datamodule], set()
    while pending:
        value = pending.pop()
        assert not isinstance(value, GroundTruth)
        is_global = isinstance(value, type | types.ModuleType | types.FunctionType)
        if id(value) not in visited and not is_global:
            visited.add(id(value))
            pending += gc.get_referents(value)


@pytest.mark.parametrize("method_name", ["bnet", "shot"])
def test_fit_resumes_from_a_checkpoint_with_the_same_weights(method_name):
    expected = train_module(make_smoke_runs(method_name, seeds=[1], **SHORT))
    method, datamodule = make_objects(method_name)
    checkpoint = ModelCheckpoint()
    with pytest.warns(UserWarning, match="max_epochs=1, but the schedules .* span 2 epochs"):
        make_trainer(max_epochs=1, callbacks=[checkpoint]).fit(method, datamodule=datamodule)
    resumed = wudabench.make_method(method_name, datamodule)
    make_trainer().fit(resumed, datamodule=datamodule, ckpt_path=checkpoint.best_model_path)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_max_epochs_beyond_the_schedule_is_lowered_with_a_warning():
    method, datamodule = make_objects("gearnet")
    trainer = make_trainer(max_epochs=9)
    with pytest.warns(UserWarning, match="training stops after 2"):
        trainer.fit(method, datamodule=datamodule)
    assert trainer.current_epoch == method.epochs == 2


def test_one_datamodule_serves_methods_that_need_different_data():
    first, datamodule = make_objects("source-only")
    noisy_labels = datamodule.source.labels
    wudabench.make_method("target-supervised", datamodule)
    assert not torch.equal(datamodule.source.labels, noisy_labels)
    make_trainer().fit(first, datamodule=datamodule)
    assert torch.equal(datamodule.source.labels, noisy_labels)


def test_arguments_reach_the_class_and_its_checkpoint():
    datamodule = wudabench.make_datamodule("books-dvd", profile="smoke")
    method = wudabench.make_method(Plain, datamodule, settings={"scale": 2, "epochs": 1})
    trainer = make_trainer(precision="bf16-mixed")
    trainer.fit(method, datamodule=datamodule)
    trainer.save_checkpoint("plain.ckpt", weights_only=True)
    loaded = Plain.load_from_checkpoint("plain.ckpt")
    assert (trainer.current_epoch, loaded.scale) == (1, 2)
    torch.testing.assert_close(loaded.state_dict(), method.state_dict())


@pytest.mark.parametrize(
    ("method_name", "precision"), [("bnet", "bf16-mixed"), ("shot", "64-true")]
)
def test_unusable_precision_is_an_error_that_restores_the_process(method_name, precision):
    method, datamodule = make_objects(method_name)
    with pytest.raises(wudabench.UserError, match=f"precision='{precision}'"):
        make_trainer(precision=precision).fit(method, datamodule=datamodule)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "sentiment"}, "must be one task"),
        ({"seed": -1}, "`seed`"),
        ({"noise": 20}, "`noise`.*20"),
        ({"settings": {"epoch": 1}}, "did you mean 'epochs'"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(wudabench.UserError, match=message):
        wudabench.make_datamodule(**{"task": "books-dvd", "profile": "smoke"} | arguments)
