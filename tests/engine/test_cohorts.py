"""The runs of a cohort are independent of each other and of the target's labels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import entropy

from tests.helpers import CPU, make_smoke_runs, train_module
from wudabench.data.cohorts import assemble_cohort, load_cohort
from wudabench.data.readers import Split
from wudabench.data.splits import load_splits
from wudabench.engine.cohort_training import train_cohort
from wudabench.engine.scoring import Scoring, compute_accuracy
from wudabench.engine.trainer import fit_method
from wudabench.methods.building import build_adapter
from wudabench.recipes.methods import get_built_in_methods

METHODS = [
    "source-only",
    "dan",
    "dann",
    "tcl",
    "atda",
    "bnet",
    "co-teaching",
    "dcp-d",
    "bnet-st",
    "swallowtail",
]
TASKS_BY_FAMILY = {
    "sentiment": "books-dvd,kitchen-books",
    "digits": "synd-mnist",
    "objects": "bing-sun",
}


def predict_target(method):
    return torch.cat(list(method.probabilities(method.data.target.rows).values()), dim=-1)


@pytest.mark.parametrize("family", TASKS_BY_FAMILY)
@pytest.mark.parametrize("name", METHODS)
def test_run_is_bitwise_identical_alone_and_in_a_cohort(name, family):
    runs = make_smoke_runs(name, TASKS_BY_FAMILY[family], seeds=(0, 1, 2), noise="P45")
    in_cohort = predict_target(train_module(runs))
    assert torch.equal(in_cohort[-1], predict_target(train_module(runs[-1:]))[0])
    assert not torch.equal(in_cohort[-1], in_cohort[-2])


@pytest.mark.parametrize("name", sorted(set(get_built_in_methods()) - {"target-supervised"}))
def test_shuffling_target_labels_changes_no_weight(name):
    runs = make_smoke_runs(name, confidence=0.5)
    splits = load_splits(runs[0])
    shuffle = np.random.default_rng(0).permutation
    target, test = (Split(x, shuffle(y)) for x, y in (splits.target, splits.test))
    states, accuracies = [], []
    for variant in (splits, replace(splits, target=target, test=test)):
        data, ground_truth = assemble_cohort(runs, [variant])
        method = build_adapter(runs[0].setup, data)
        scoring = Scoring(ground_truth)
        fit_method(method, data, CPU, [scoring])
        states.append(method.lightning_module.state_dict())
        accuracies.append(torch.cat(scoring.curves["accuracy"]))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert not torch.equal(*accuracies)


@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist"])
def test_prediction_does_not_depend_on_the_other_samples(task):
    method = train_module(make_smoke_runs("bnet", task))
    indices = method.data.target.rows
    expected = method.predict(indices)
    torch.testing.assert_close(method.predict(indices[:, 7:8]), expected[:, 7:8])
    torch.testing.assert_close(method.predict(indices.flip(1)), expected.flip(1))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("bnet", {"confidence": 1.0}),
        (
            "bnet-st",
            {"confidence": 0.0, "first_candidates": 1, "min_candidates": 2, "max_candidates": 2},
        ),
        ("tcl", {"threshold": -1.0, "warm_up": 0.0}),
        ("dcp-d", {"branch_one_batch": 2, "branch_two_batch": 2}),
    ],
)
def test_training_continues_with_empty_pseudo_label_sets_and_selections(name, overrides):
    (metrics,) = train_cohort(make_smoke_runs(name, **overrides), CPU)
    assert not metrics.diverged
    if name == "bnet":
        assert metrics.curves["pseudo_labels"] == [0, 0, 0]
        assert metrics.curves["pseudo_label_precision"] == [None] * 3
    if name == "tcl":
        assert metrics.curves["clean_selected"] == [None] * 3


@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist"])
@pytest.mark.parametrize("name", ["bnet", "dan", "co-tcl"])
def test_diverging_run_does_not_affect_the_other_runs(name, task, monkeypatch):
    runs = make_smoke_runs(name, task, seeds=(0, 1, 2))
    expected = train_cohort(runs, CPU)

    def build_diverging_adapter(setup, data):
        method = build_adapter(setup, data)
        weight = next(weight for weight in method.parameters() if weight.ndim == 3)
        weight.data[1] = torch.inf
        return method

    monkeypatch.setattr("wudabench.engine.cohort_training.build_adapter", build_diverging_adapter)
    actual = train_cohort(runs, CPU)
    assert [metrics.diverged for metrics in actual] == [False, True, False]
    assert actual[0].curves == expected[0].curves
    assert actual[2].curves == expected[2].curves


def test_two_stage_method_trains_on_the_first_stage_labels():
    runs = make_smoke_runs("co-atda", iterations=60, learning_rate=0.05)
    teacher = train_module([runs[0].get_first_stage()])
    teacher.update_bn_statistics(teacher.data.source)
    data, ground_truth = load_cohort(runs)
    labels = teacher.predict(data.source.rows).argmax(-1)
    data.relabel_source(labels)
    method = build_adapter(runs[0].setup, data)
    scoring = Scoring(ground_truth)
    fit_method(method, data, CPU, [scoring])
    curves = train_cohort(runs, CPU)[0].curves
    assert curves["accuracy"] == pytest.approx(torch.cat(scoring.curves["accuracy"]).tolist())
    clean_percent = 100 * (labels == ground_truth.source_labels).float().mean().item()
    assert curves["clean_selected"][0] == pytest.approx(clean_percent)


def test_accuracy_counts_each_labelled_sample_once():
    labels = torch.tensor([[0, 1, 2, 2], [1, 1, -1, -1], [-1, -1, -1, -1]])
    predicted = torch.tensor([[0, 1, 2, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    expected = torch.tensor([75, 50, torch.nan])
    torch.testing.assert_close(compute_accuracy(predicted, labels), expected, equal_nan=True)


@pytest.mark.parametrize("name", ["bnet", "dan", "tcl", "swallowtail"])
def test_cpu_bf16_is_close_to_fp32_and_independent_of_the_cohort(name, monkeypatch):
    monkeypatch.setattr("wudabench.networks.modes.cpu_has_bf16", lambda: True)
    runs = make_smoke_runs(name, "synd-mnist", seeds=(0, 1), cpu_bf16=True, epochs=1)
    in_cohort = predict_target(train_module(runs))[-1]
    single = predict_target(train_module(runs[-1:]))[-1]
    fp32_runs = make_smoke_runs(name, "synd-mnist", seeds=(1,), epochs=1)
    fp32 = predict_target(train_module(fp32_runs))[0]
    assert torch.equal(in_cohort, single)
    assert 0 < (single - fp32).abs().mean() < 0.01


@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist"])
@pytest.mark.parametrize("name", ["bnet", "swallowtail"])
def test_label_free_scores_are_recorded_each_epoch_and_change_no_weight(name, task):
    runs = make_smoke_runs(name, task, confidence=0.3)
    _, ground_truth = load_cohort(runs)
    scoring = Scoring(ground_truth)
    method = train_module(runs, callbacks=[scoring])
    torch.testing.assert_close(method.state_dict(), train_module(runs).state_dict(), rtol=0, atol=0)
    probabilities = method.predict(method.data.target.rows)[0].numpy()
    information = entropy(probabilities.mean(axis=0)) - entropy(probabilities, axis=1).mean()
    method.update_bn_statistics(method.data.source)
    is_correct = (
        method.predict(ground_truth.held_out_indices).argmax(-1) == ground_truth.held_out_labels
    )
    expected = {
        "target_information": information,
        "noisy_source_accuracy": 100 * is_correct.float().mean().item(),
    }
    for score, value in expected.items():
        assert len(scoring.curves[score]) == method.epochs
        assert scoring.curves[score][-1].item() == pytest.approx(value, abs=1e-4)
