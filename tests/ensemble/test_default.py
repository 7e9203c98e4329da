"""The default `WudaClassifier` on types of data that each defeat some single model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs, make_circles
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from wudabench import WudaClassifier
from wudabench.data.noise import inject_label_noise
from wudabench.data.readers import read_dataset
from wudabench.data.registry import DATASETS
from wudabench.ensemble import fit
from wudabench.recipes.tasks import parse_noise


def add_noise(labels, noise="S20"):
    features = np.zeros((len(labels), 1))
    generator = np.random.default_rng(0)
    return inject_label_noise(labels, features, labels.max() + 1, parse_noise(noise), generator)


def make_clusters(sample_count=900, class_count=4, std=2):
    return make_blobs(
        sample_count, n_features=12, centers=class_count, cluster_std=std, random_state=0
    )


@pytest.mark.parametrize("noise", ["none", "S20", "S45", "P30"])
def test_true_labels_and_noise_rate_are_recovered(noise):
    x, y = make_clusters()
    labels = add_noise(y[:600], noise)
    model = WudaClassifier().fit(x[:600], labels, X_target=x[600:])
    assert np.mean(model.suggested_labels_ == y[:600]) > 0.97
    assert model.score(x[600:], y[600:]) > 0.97
    assert model.label_doubt_.mean() == pytest.approx(np.mean(labels != y[:600]), abs=0.04)


def test_nonlinear_boundary_is_learned():
    x, y = make_circles(900, noise=0.08, factor=0.4, random_state=0)
    model = WudaClassifier().fit(x[:600], add_noise(y[:600], "S30"))
    assert model.score(x[600:], y[600:]) > 0.93


@pytest.mark.parametrize("offset", [0, 3])
def test_uninformative_features_do_not_reduce_accuracy(offset, tmp_path):
    x = np.random.default_rng(0).normal(size=(900, 60))
    y = np.digitize(x[:, :4].sum(axis=1), [-1, 1])
    target = x[600:] + offset
    labels = add_noise(y[:600])
    informative_accuracy = WudaClassifier().fit(x[:600, :4], labels).score(x[600:, :4], y[600:])
    WudaClassifier().fit(x[:600], labels, X_target=target).save(tmp_path)
    assert informative_accuracy > 0.8
    assert WudaClassifier.load(tmp_path).score(target, y[600:]) > informative_accuracy - 0.05


def test_forest_learns_threshold_rules_despite_a_real_shift_in_one_feature():
    x = np.random.default_rng(0).random((1800, 20))
    x[1200:, 0] = x[1200:, 0] ** 0.5
    y = ((x[:, 0] > 0.6) ^ (x[:, 1] > 0.3)) * 1
    model = WudaClassifier().fit(x[:1200], add_noise(y[:1200], "S10"), X_target=x[1200:])
    assert model.score(x[1200:], y[1200:]) > 0.96
    top_estimator = model.reasons_[0].partition(": ")[2].split(",")[0]
    assert "forest" in top_estimator


@pytest.mark.parametrize("affine_shift", [False, True])
@pytest.mark.parametrize("target_class_count", [8, 3, 1])
def test_absent_classes_are_distinguished_from_affine_shift(target_class_count, affine_shift):
    x, y = make_clusters(2000, class_count=8, std=3)
    is_present = y[1000:] < target_class_count
    target = x[1000:][is_present]
    # With one class, an affine shift cannot be distinguished from a different class.
    is_shifted = affine_shift and target_class_count > 1
    if is_shifted:
        generator = np.random.default_rng(1)
        target = target * generator.uniform(0.7, 1.4, 12) + 4 * generator.normal(size=12)
    model = WudaClassifier().fit(x[:1000], add_noise(y[:1000]), X_target=target)
    assert model.score(target, y[1000:][is_present]) > 0.96
    assert any("shifted and rescaled" in reason for reason in model.reasons_) == is_shifted


def test_overlapping_classes_are_adapted_to_the_target_class_prior():
    generator = np.random.default_rng(0)
    source_classes = generator.integers(2, size=1000)
    target_classes = (generator.random(1000) < 0.9) * 1
    source = generator.normal(size=(1000, 6)) + 0.75 * source_classes[:, None]
    target = generator.normal(size=(1000, 6)) + 0.75 * target_classes[:, None]
    model = WudaClassifier().fit(source, add_noise(source_classes), X_target=target)
    baseline = LogisticRegression().fit(source, source_classes)
    assert model.predict_proba(target)[:, 1].mean() == pytest.approx(0.9, abs=0.1)
    assert model.score(target, target_classes) > baseline.score(target, target_classes) + 0.05


def test_wrong_labels_are_detected_among_near_duplicates():
    x, y = make_clusters(150)
    labels = add_noise(y, "S30")
    jitter = 0.02 * np.random.default_rng(0).normal(size=(750, 12))
    model = WudaClassifier().fit(x.repeat(5, axis=0) + jitter, labels.repeat(5))
    assert np.mean((model.label_doubt_ > 0.5) == (labels != y).repeat(5)) > 0.98


@pytest.mark.parametrize("noise", ["none", "S20"])
def test_category_that_determines_the_class_is_learned(noise):
    towns = np.arange(400) % 40
    y = np.random.default_rng(0).integers(3, size=40)[towns]
    table = pd.DataFrame({"town": [f"town-{chr(97 + t // 9)}{chr(97 + t % 9)}" for t in towns]})
    labels = add_noise(y, noise)
    model = WudaClassifier().fit(table, labels)
    assert model.score(table, y) > 0.94
    assert model.label_doubt_.mean() == pytest.approx(np.mean(labels != y), abs=0.05)


def test_text_with_many_classes_is_as_accurate_as_logistic_regression():
    generator = np.random.default_rng(0)
    y = np.arange(1600) % 80
    keywords = 6 * y[:, None] + generator.integers(3, size=(1600, 2)) + [0, 3]
    documents = np.c_[keywords, generator.integers(900, size=(1600, 8))]
    letters = str.maketrans("0123456789", "abcdefghij")
    texts = [
        " ".join(f"{token:03}".translate(letters) for token in generator.permutation(tokens))
        for tokens in documents
    ]
    model = WudaClassifier().fit(texts[:1200], y[:1200], X_target=texts[1200:])
    baseline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts[:1200], y[:1200])
    assert model.score(texts[1200:], y[1200:]) > baseline.score(texts[1200:], y[1200:]) - 0.03


def test_subsampling_relabels_every_sample_and_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr(fit, "MAX_SAMPLE_COUNT", 200)
    x, y = make_clusters([1000, 1000, 1000, 12], class_count=None)
    is_rare = y == 3
    model = WudaClassifier().fit(x, np.where(is_rare, 3, add_noise(y % 3)))
    assert np.mean(model.suggested_labels_ == y) > 0.99
    assert model.score(x[is_rare], y[is_rare]) > 0.9


@pytest.mark.slow
def test_image_model_with_absent_classes_is_accurate_and_reloads_exactly(tmp_path):
    images, y = read_dataset(DATASETS["mnist-5k"])[0]
    source = np.arange(0, len(y), 10)
    target = np.flatnonzero(y < 3)[1::10]
    model = WudaClassifier(settings={"epochs": 3, "image_size": 16})
    model.fit(images[source], add_noise(y[source]), X_target=images[target]).save(tmp_path)
    assert model.score(images[target], y[target]) > 0.9
    reloaded_probabilities = WudaClassifier.load(tmp_path).predict_proba(images[target])
    assert np.array_equal(reloaded_probabilities, model.predict_proba(images[target]))


def test_random_labels_give_low_confidence():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(500, 8))
    model = WudaClassifier().fit(x, generator.integers(2, size=500))
    assert model.predict_proba(x).max(axis=1).mean() < 0.7
    assert "better than chance" in model.reasons_[1]


@pytest.mark.parametrize(
    "case", ["constant", "constant target", "distant target", "many features", "singleton class"]
)
def test_degenerate_inputs_give_normalised_probabilities(case):
    x, y = make_clusters(60, class_count=2)
    source, labels, target = {
        "constant": (0 * x, y, 0 * x),
        "constant target": (x, y, 0 * x),
        "distant target": (x, y, 1e9 * x + 1e12),
        "many features": (np.tile(x[:12], 200), y[:12], np.tile(x[12:], 200) + 1),
        "singleton class": (x, np.r_[y[:-1], 2], x + 1),
    }[case]
    probabilities = WudaClassifier().fit(source, labels, X_target=target).predict_proba(target)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
