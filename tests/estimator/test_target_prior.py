"""`--target-prior` and `WudaClassifier(target_prior=…)`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.special

from wudabench import WudaClassifier
from wudabench.cli import main
from wudabench.ensemble.predictor import reweight_probabilities
from wudabench.errors import UserError
from wudabench.estimator.target_prior import fit_class_weights, resolve_target_prior

# Three classes with 1, 2 and 6 source samples.
ENCODED = SimpleNamespace(
    classes=np.array(["1", "ham", "spam"]), labels=np.repeat([0, 1, 2], [1, 2, 6])
)


def make_texts(seed, positive_fraction):
    """Return texts whose class is weakly signalled by their tokens, and their labels."""
    generator = np.random.default_rng(seed)
    labels = (generator.random(300) < positive_fraction) * 1
    letters = "abcdefghijklmnopqrst"
    texts = []
    for label in labels:
        is_positive = generator.random(4) < 0.3 + 0.4 * label
        tokens = [
            ("good" if flag else "bad") + generator.choice(list(letters)) for flag in is_positive
        ]
        texts.append(" ".join(tokens))
    return texts, labels


@pytest.mark.parametrize(
    ("fractions", "expected"),
    [
        ({"1": 0.2, "ham": 0.3, "spam": 0.5}, [0.2, 0.3, 0.5]),
        ({1: 0.6}, [0.6, 0.1, 0.3]),
        ({"HAM": 1}, [0, 1, 0]),
        (pd.Series(0.33, ["spam", "ham", "1"]), [1 / 3] * 3),
    ],
)
def test_fractions_are_resolved(fractions, expected):
    assert resolve_target_prior(fractions, ENCODED, "prior") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("fractions", "message"),
    [
        ({"spom": 0.5}, "unknown class in prior: 'spom'; did you mean 'spam'"),
        ({"": 0.5}, "unknown class"),
        ({"ham": 80}, "from 0 to 1 for 'ham', got 80"),
        ({"ham": float("nan")}, "got nan"),
        ({"ham": "0.5"}, "got '0.5'"),
        ({"ham": 0.7, "spam": 0.7}, "sum to 1, got 1.4"),
        ({"1": 0.1, "ham": 0.1, "spam": 0.1}, "sum to 1, got 0.3"),
        ({"ham": 0.2, "Ham": 0.2}, "twice"),
        ([0.2, 0.3, 0.5], "must map classes to fractions"),
        ({}, "must map classes to fractions"),
    ],
)
def test_invalid_fractions_are_rejected(fractions, message):
    with pytest.raises(UserError, match=message):
        resolve_target_prior(fractions, ENCODED, "prior")


def test_class_weights_are_the_ratio_of_the_priors_for_a_calibrated_classifier():
    generator = np.random.default_rng(0)
    prior = np.array([0.7, 0.2, 0.1])
    samples = generator.normal(size=(20_000, 3)) + np.eye(3)[generator.choice(3, 20_000, p=prior)]
    # For these Gaussians, the samples are the exact logits under a uniform prior.
    weights = fit_class_weights(scipy.special.softmax(samples, axis=1), prior)
    assert weights == pytest.approx(prior, abs=0.02)


def test_class_with_fraction_zero_is_never_predicted():
    probabilities = np.eye(3, dtype=np.float32)[np.arange(30) % 3]
    weights = fit_class_weights(probabilities, np.array([0.5, 0.5, 0]))
    reweighted = reweight_probabilities(probabilities, weights)
    assert reweighted.sum(axis=1) == pytest.approx(1)
    assert not reweighted[:, 2].any()


@pytest.mark.parametrize("method", ["auto", "source-only"])
def test_given_prior_is_matched_and_saved(method, tmp_path):
    source, labels = make_texts(0, 0.5)
    target, target_labels = make_texts(1, 0.1)
    settings = None if method == "auto" else {"epochs": 2, "iterations": 10}
    model = WudaClassifier(method, settings, target_prior={0: 0.9, 1: 0.1})
    model.fit(source, labels, X_target=target).save(tmp_path)
    probabilities = model.predict_proba(target)
    assert probabilities[:, 1].mean() == pytest.approx(0.1, abs=0.01)
    assert model.score(target, target_labels) > 0.85
    assert np.array_equal(WudaClassifier.load(tmp_path).predict_proba(target), probabilities)


def test_command_names_the_assumed_prior_and_accepts_a_given_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=["u", "v", "w"])
    table.assign(kind=np.where(table.u < 0, "a, b", "x=y")).to_csv("source.csv", index=False)
    table.assign(v=table.v + 2).to_csv("target.csv", index=False)
    command = ["fit", "--source=source.csv", "--label=kind", "--target=target.csv"]
    assert main([*command, "--out=assumed"]) == 0
    assert "could not be estimated" in (tmp_path / "assumed/report.html").read_text()
    assert main([*command, "--out=given", "--target-prior=a, b=0.9, x=y=0.1"]) == 0
    assert "could not be estimated" not in (tmp_path / "given/report.html").read_text()
    assert (pd.read_csv("given/predictions.csv").prediction == "a, b").mean() > 0.8


@pytest.mark.parametrize("has_new_vocabulary", [False, True])
def test_prior_of_short_texts_is_estimated_only_without_a_new_vocabulary(has_new_vocabulary):
    source, labels = make_texts(0, 0.5)
    target, _ = make_texts(1, 0.1)
    if has_new_vocabulary:
        target = [f"{text} oven door" for text in target]
    model = WudaClassifier().fit(source, labels, X_target=target)
    assert ("could not be estimated" in model.reasons_[-1]) == has_new_vocabulary
    expected = 0.5 if has_new_vocabulary else 0.1
    assert model.predict_proba(target)[:, 1].mean() == pytest.approx(expected, abs=0.15)
