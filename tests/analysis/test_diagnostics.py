"""The statistics of a kept run, and the features that it stores."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pytorch_lightning import LightningModule
from sklearn.metrics import confusion_matrix
from torch import nn

from tests.helpers import CPU, make_smoke_runs
from wudabench.data.cohorts import load_cohort
from wudabench.data.splits import load_splits
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.engine.diagnostics import RunDescription, RunDiagnostics
from wudabench.engine.fake_cuda import use_fake_cuda
from wudabench.engine.features import extract_features, find_output_layer
from wudabench.engine.saved_runs import load_saved_run
from wudabench.errors import UserError
from wudabench.methods.adapters import make_adapter


def make_diagnostics(seed=0, sample_count=400, shift=0.0, scale=1.0):
    """Return three classes, of which the last is absent, and target features moved by `shift`."""
    generator = np.random.default_rng(seed)
    arrays = {
        "labels": generator.integers(2, size=sample_count),
        "features": scale * generator.normal(size=(sample_count, 4)) + [shift, 0, 0, 0],
        "source_labels": generator.integers(2, size=4000),
        "noisy_labels": generator.integers(3, size=4000),
        "source_features": scale * generator.normal(size=(2000, 4)),
        "source_indices": np.arange(0, 4000, 2),
    }
    probabilities = generator.dirichlet([1, 1, 1], sample_count).astype(np.float32)
    return RunDiagnostics(probabilities, arrays, RunDescription(("a", "b", "c"), "layer", {}))


@pytest.mark.parametrize("seed", range(3))
def test_statistics_equal_plain_loops(seed):
    run = make_diagnostics(seed)
    expected = confusion_matrix(run.labels, run.predictions, labels=range(3))
    np.testing.assert_array_equal(run.compute_confusion_matrix(), expected)
    expected = confusion_matrix(run.source_labels, run.noisy_labels, labels=range(3))
    np.testing.assert_array_equal(run.compute_noise_matrix(), expected)

    confidences = run.probabilities.max(axis=1)
    is_correct = run.predictions == run.labels
    errors = sorted(np.flatnonzero(~is_correct), key=lambda index: -confidences[index])
    assert run.find_confident_errors(7).tolist() == errors[:7]
    bins = run.compute_reliability()
    assert bins.sample_count.sum() == 400
    for index, row in bins.iterrows():
        in_bin = (index / 15 <= confidences) & (confidences < (index + 1) / 15)
        assert row.accuracy == pytest.approx(100 * is_correct[in_bin].mean())
        assert row.confidence == pytest.approx(100 * confidences[in_bin].mean(), rel=1e-5)


# Between unit Gaussians, the Bayes error is Φ(−shift / 2).
@pytest.mark.parametrize(("shift", "bayes_error"), [(0, 0.5), (2, 0.1587), (20, 0)])
def test_proxy_a_distance_follows_the_bayes_error(shift, bayes_error):
    distance = make_diagnostics(sample_count=1500, shift=shift).compute_proxy_a_distance()
    assert distance == pytest.approx(2 * (1 - 2 * bayes_error), abs=0.1)


def test_embedding_separates_distant_domains_and_keeps_their_labels():
    run = make_diagnostics(shift=20)
    points = run.compute_embedding(20)
    source, target = points[points.domain == "source"], points[points.domain == "target"]
    assert source.label.tolist() == run.source_labels[source.sample_index].tolist()
    assert target.label.tolist() == run.labels[target.sample_index].tolist()
    coordinates = points[["x", "y"]].to_numpy()
    neighbours = np.linalg.norm(coordinates[:, None] - coordinates, axis=2).argsort(axis=1)[:, 1]
    assert points.domain[neighbours].tolist() == points.domain.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sample_count": 3}, "got 3"), ({"scale": 0}, "same"), ({"shift": np.nan}, "diverged")],
)
def test_unusable_features_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        make_diagnostics(**options).compute_embedding()


def test_run_of_an_earlier_release_names_the_command_that_completes_it():
    run = replace(make_diagnostics(), _arrays={}, _description=None)
    assert len(run.predictions) == 400
    with pytest.raises(UserError, match="wudabench analyze"):
        run.compute_confusion_matrix()


def train_and_keep(runs, directory, device=CPU):
    paths = [directory / f"{index}.safetensors" for index in range(len(runs))]
    outcomes = train_cohort(runs, device, RunDirectories(directory, directory, paths))
    return outcomes, list(map(load_saved_run, paths))


def test_kept_features_give_the_reported_heads_probabilities(tmp_path):
    runs = make_smoke_runs("bnet", "office31-amazon-dslr,office31-dslr-webcam")
    outcomes, saved_runs = train_and_keep(runs, tmp_path)
    for run, outcome, saved in zip(runs, outcomes, saved_runs):
        splits = load_splits(run)
        assert saved.class_names == splits.class_names
        assert saved.curves == outcome.curves
        np.testing.assert_array_equal(saved.labels, splits.test.y)
        assert saved.feature_layer.startswith("ft1.")
        layer = saved.network().module.get_submodule(saved.feature_layer)
        source_probabilities = saved.network().probabilities(splits.source.x)
        for features, expected in (
            (saved.features, saved.probabilities),
            (saved.source_features, source_probabilities[saved.source_indices]),
        ):
            probabilities = layer(torch.from_numpy(features)[None])[0].softmax(dim=1)
            np.testing.assert_allclose(probabilities.detach(), expected, atol=3e-3)


def test_noise_matrix_has_the_labels_before_the_first_stage(tmp_path):
    runs = make_smoke_runs("co-tcl", "office31-amazon-dslr", noise="P40")
    _, (saved,) = train_and_keep(runs, tmp_path)
    data, _ = load_cohort(runs)
    np.testing.assert_array_equal(saved.noisy_labels, data.source.labels[0])
    counts = saved.compute_noise_matrix()
    assert counts.trace() + np.roll(counts, -1, axis=1).trace() == counts.sum() > counts.trace()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dann", "linear", "shot"])
def test_features_are_kept_on_the_fake_cuda_device(name, tmp_path):
    runs = make_smoke_runs(name)
    with use_fake_cuda():
        _, (saved,) = train_and_keep(runs, tmp_path, torch.device("cuda", 0))
    _, (expected,) = train_and_keep(runs, tmp_path)
    assert saved.feature_layer == expected.feature_layer
    assert saved.features.shape == expected.features.shape


class TwoHeads(LightningModule):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature
        self.encoders = nn.ModuleList([nn.Linear(200, 5), nn.Linear(200, 7)])
        self.heads = nn.ModuleList([nn.Linear(5, 2), nn.Linear(7, 2)])

    def forward(self, inputs):
        return {
            str(index): head(encoder(inputs)) / self.temperature
            for index, (encoder, head) in enumerate(zip(self.encoders, self.heads))
        }


class NoHiddenLayer(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(200, 2)

    def forward(self, inputs):
        return self.layer(inputs)


@pytest.mark.parametrize(
    ("module", "expected_layer", "width"),
    [(TwoHeads(1), "heads.0", 5), (TwoHeads(0.5), "heads.0", 5), (NoHiddenLayer(), None, 2)],
)
def test_output_layer_of_a_plain_module_is_found(module, expected_layer, width):
    data, _ = load_cohort(make_smoke_runs("source-only"))
    data.move_to(CPU)
    method = make_adapter(module, data)
    assert find_output_layer(method) == expected_layer
    indices = data.source.rows.repeat(1, 2)
    assert extract_features(method, indices, expected_layer).shape == (1, indices.shape[1], width)
    assert not any(layer._forward_hooks for layer in module.modules())
