"""Settings on which the comparison between methods depends."""

from copy import deepcopy

import pytest
import torch
from pytorch_lightning import Callback
from torch import nn

from tests.helpers import CPU, make_smoke_runs, train_module
from wudabench.engine.cohort_training import train_cohort
from wudabench.engine.scoring import exceeds_chance
from wudabench.methods import co_teaching
from wudabench.methods.building import build_for_shape
from wudabench.networks.layers import BatchNorm
from wudabench.recipes.runs import expand_grid
from wudabench.sweep.tuning import draw_trial_values


@pytest.mark.parametrize("epochs", [1, 3, 8, 10, 12, 30])
def test_co_teaching_spends_half_of_its_epochs_at_its_forget_rate(epochs, monkeypatch):
    rates = []
    compute_loss = co_teaching.compute_coteaching_loss

    def record_rate(first, second, batch, rate):
        rates.append(float(rate))
        return compute_loss(first, second, batch, rate)

    monkeypatch.setattr(co_teaching, "compute_coteaching_loss", record_rate)
    train_cohort(
        make_smoke_runs("co-tcl", epochs=epochs, iterations=1, tau=0.25, ramp_epochs=5), CPU
    )
    assert rates[0] == 1
    assert rates.count(0.75) >= len(rates) / 2


def test_co_teaching_keeps_the_ramp_of_the_paper_profile():
    (run,) = expand_grid(["books-dvd"], ["co-atda"], "paper", ["S20"], [0])
    assert run.setup.first_stage.settings == run.setup.settings


def test_shot_adapts_the_bottleneck_and_freezes_the_last_layer_on_images():
    class RecordSourceModel(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if trainer.global_step == module.source_steps:
                self.state = deepcopy(module.classifier.state_dict())

    recorder = RecordSourceModel()
    module = train_module(make_smoke_runs("shot", "synd-mnist"), callbacks=[recorder])
    updated_layer_types = [
        type(layer)
        for name, layer in module.classifier.named_children()
        if hasattr(layer, "weight")
        and not torch.equal(layer.weight, recorder.state[f"{name}.weight"])
    ]
    assert updated_layer_types == [nn.Linear, nn.BatchNorm1d]
    assert not module.classifier[-1].weight.requires_grad


def test_tuning_varies_the_momentum_of_elr():
    assert len({values["momentum"] for values in draw_trial_values("elr", 4)[1:]}) == 3


@pytest.mark.parametrize(("setting", "expected"), [(None, True), (True, True), (False, False)])
def test_target_batch_norm_changes_only_the_target_heads(setting, expected):
    setup = make_smoke_runs("bnet", target_batch_norm=setting)[0].setup
    method = build_for_shape(setup, (20,), 2, ["key"])
    heads = method.f1, method.f2, method.ft1, method.ft2
    assert [isinstance(head[1], BatchNorm) for head in heads] == [True, True, expected, expected]


def test_constant_and_random_predictions_are_at_chance_on_imbalanced_labels():
    generator = torch.Generator().manual_seed(0)
    labels = (torch.rand(3, 2000, generator=generator) < 0.1).long()
    constant = torch.zeros_like(labels)
    shuffled = labels.roll(1, dims=0)
    assert not exceeds_chance(constant, labels).any()
    assert not exceeds_chance(shuffled, labels).any()
    assert exceeds_chance(labels, labels).all()


@pytest.mark.parametrize("method", ["source-only", "bnet", "shot"])
@pytest.mark.parametrize(("learning_rate", "expected"), [(0.05, True), (1e-9, False)])
def test_run_metrics_record_whether_the_source_was_learned(method, learning_rate, expected):
    runs = make_smoke_runs(method, iterations=20, learning_rate=learning_rate)
    assert train_cohort(runs, CPU)[0].learned_source is expected
