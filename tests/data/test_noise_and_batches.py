"""Synthetic label noise, the splits of a task, and the batches drawn from them."""

import gc
import types

import numpy as np
import pytest
import torch

from tests.helpers import make_smoke_runs
from wudabench.data.cohorts import load_cohort
from wudabench.data.noise import inject_label_noise
from wudabench.data.pools import Pool
from wudabench.data.readers import Split
from wudabench.data.splits import load_splits
from wudabench.recipes.tasks import Noise, parse_noise

SAMPLE_COUNT = 100_000


def make_noisy_labels(noise_name, class_count, inputs=None):
    """Return balanced true labels, and their noisy version."""
    labels = np.arange(SAMPLE_COUNT) % class_count
    noise = parse_noise(noise_name)
    return labels, inject_label_noise(labels, inputs, class_count, noise, np.random.default_rng(0))


@pytest.mark.parametrize("class_count", [2, 10])
@pytest.mark.parametrize("name", ["S20", "S45", "S7.5", "P20", "P45", "none"])
def test_measured_noise_matches_the_transition_matrix(name, class_count):
    measured = np.zeros((class_count, class_count))
    np.add.at(measured, make_noisy_labels(name, class_count), class_count / SAMPLE_COUNT)
    eye = np.eye(class_count)
    rate = parse_noise(name).rate
    flip_matrix = np.roll(eye, 1, axis=1) if name[0] == "P" else (1 - eye) / (class_count - 1)
    np.testing.assert_allclose(measured, (1 - rate) * eye + rate * flip_matrix, atol=0.015)


def test_instance_dependent_noise_has_its_rate_and_depends_on_the_inputs():
    inputs = np.random.default_rng(1).normal(size=(SAMPLE_COUNT, 1))
    labels, noisy_labels = make_noisy_labels("I30", 5, inputs)
    flipped = labels != noisy_labels
    is_positive = inputs[:, 0] > 0
    assert flipped.mean() == pytest.approx(0.3, abs=0.01)
    assert abs(flipped[is_positive].mean() - flipped[~is_positive].mean()) == pytest.approx(
        0.3, abs=0.02
    )
    class_distributions = [
        np.bincount(noisy_labels[flipped & mask]) / (flipped & mask).sum()
        for mask in (is_positive, ~is_positive)
    ]
    assert np.abs(class_distributions[0] - class_distributions[1]).max() > 0.1


def test_noisy_labels_depend_on_the_seed_and_not_on_the_method():
    bnet, dan = (
        load_cohort(make_smoke_runs(method, seeds=(0, 1)))[0].source.labels
        for method in ("bnet", "dan")
    )
    assert torch.equal(bnet, dan)
    assert not torch.equal(*bnet)


def test_no_true_label_or_noise_rate_is_reachable_from_the_datamodule():
    data, ground_truth = load_cohort(make_smoke_runs("bnet", noise="S45"))
    true_labels = [ground_truth.source_labels, ground_truth.target_labels, ground_truth.test_labels]
    visited = set()
    queue = [data]
    array_count = 0
    while queue:
        item = queue.pop()
        if id(item) in visited or isinstance(item, type | types.ModuleType | types.FunctionType):
            continue
        visited.add(id(item))
        assert not isinstance(item, Split | Noise)
        if isinstance(item, torch.Tensor | np.ndarray):
            array_count += 1
            assert not any(np.array_equal(np.ravel(item), labels.ravel()) for labels in true_labels)
        queue += gc.get_referents(item)
    assert array_count > 10


@pytest.mark.parametrize("present_count", [2, 7, 8, 50])
def test_batches_come_from_present_samples_without_repeats_where_possible(present_count):
    indices = torch.arange(100, 160)[None]
    pool = Pool(indices, indices * 2, indices > 0, indices < 100 + present_count)
    drawn, labels, _ = pool.draw(40, 8, [np.random.default_rng(0)])[:, :, 0].unbind(1)
    assert set(drawn.flatten().tolist()) == set(range(100, 100 + present_count))
    assert torch.equal(labels, 2 * drawn)
    assert all(len(set(batch)) == 8 for batch in drawn.tolist()) == (present_count >= 8)


def test_images_are_centred_on_both_training_sets():
    data, _ = load_cohort(make_smoke_runs("bnet", "synd-mnist"))
    data.move_to(torch.device("cpu"))
    raw = np.concatenate(data.host_rows(0)).transpose(0, 3, 1, 2)
    expected = (raw - raw.mean(axis=(0, 2, 3), keepdims=True)) / 255
    np.testing.assert_allclose(
        data.inputs((data.source | data.target).rows)[0], expected, atol=1e-6
    )


def test_unbalanced_variant_subsamples_only_the_target_to_80_20():
    splits = load_splits(make_smoke_runs("bnet", "books-dvd+unbalanced")[0])
    assert np.mean(splits.target.y == 0) == pytest.approx(0.8, abs=0.01)
    assert np.mean(splits.test.y == 0) == pytest.approx(0.8, abs=0.01)
    assert len(splits.source.y) == 200


def test_held_out_samples_are_not_trained_on():
    splits = load_splits(make_smoke_runs("bnet", "bing-sun", holdout=0.25)[0])
    trained_on = {sample.tobytes() for sample in splits.source.x}
    held_out = {sample.tobytes() for sample in splits.held_out.x}
    assert len(trained_on) == 150
    assert len(held_out) == 50
    assert trained_on.isdisjoint(held_out)
