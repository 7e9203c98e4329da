"""Estimates of the target's class prior."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special

from wudabench.ensemble.class_prior import (
    ClassPriorEstimator,
    estimate_label_shift_bias,
    fit_bias_to_prior,
)

UNIFORM_PRIOR = np.full(4, 0.25)


def make_striped_images(orientations, generator):
    """Return noisy stripes, at 45° times each of `orientations`."""
    y, x = np.mgrid[:16, :16]
    angles = (orientations * np.pi / 4)[:, None, None]
    waves = np.sin(y * np.sin(angles) + x * np.cos(angles))
    intensities = 128 + 80 * waves + generator.normal(0, 15, waves.shape)
    return intensities.clip(0, 255).astype(np.uint8)[..., None].repeat(3, axis=3)


def estimate_image_prior(orientations, classes, generator):
    """Return the prior after five updates, from logits with an accuracy of about two thirds."""
    estimator = ClassPriorEstimator(make_striped_images(orientations, generator))
    logits = 1.5 * np.eye(4)[classes] + generator.normal(size=(len(classes), 4))
    prior = UNIFORM_PRIOR
    for _ in range(5):
        prior = estimator.update_prior(prior, logits, UNIFORM_PRIOR)
    return prior


def make_gaussian_logits():
    """Return the log densities of two unit Gaussians, for a sample with 15% from the second."""
    generator = np.random.default_rng(0)
    values = generator.normal(size=2000) + 3 * (generator.random(2000) < 0.15)
    return np.c_[-(values**2) / 2, -((values - 3) ** 2) / 2]


@pytest.mark.parametrize(
    "expected", [UNIFORM_PRIOR, (0.5, 0.5, 0, 0), (0.1, 0.4, 0.1, 0.4), (0.7, 0.2, 0.1, 0)]
)
def test_label_propagation_recovers_the_class_prior(expected):
    classes = np.repeat(range(4), (600 * np.array(expected)).astype(int))
    actual = estimate_image_prior(classes, classes, np.random.default_rng(0))
    assert actual == pytest.approx(expected, abs=0.06)


def test_prior_is_unchanged_when_similarity_is_independent_of_the_class():
    generator = np.random.default_rng(0)
    orientations, classes = generator.integers(4, size=(2, 1200))
    actual = estimate_image_prior(orientations, classes, generator)
    assert actual == pytest.approx(UNIFORM_PRIOR, abs=0.06)


@pytest.mark.parametrize("image_count", [2, 10, 50])
def test_prior_is_unchanged_for_identical_images(image_count):
    logits = np.zeros((image_count, 4), np.float32)
    estimator = ClassPriorEstimator(np.zeros((image_count, 8, 8, 3), np.uint8))
    actual = estimator.update_prior(UNIFORM_PRIOR, logits, UNIFORM_PRIOR)
    assert actual == pytest.approx(UNIFORM_PRIOR)


def test_em_without_shrinkage_finds_the_maximum_likelihood_prior():
    logits = make_gaussian_logits()
    expected = scipy.optimize.minimize_scalar(
        lambda fraction: -np.log(np.exp(logits) @ [1 - fraction, fraction]).sum(), bounds=(0, 1)
    ).x
    source_prior = np.array([0.5, 0.5])
    actual = source_prior * np.exp(estimate_label_shift_bias(logits, source_prior, shrinkage=0))
    assert actual[1] == pytest.approx(expected, rel=1e-3)


def test_fitted_bias_gives_the_requested_prior():
    logits = make_gaussian_logits()
    prior = np.array([0.3, 0.7])
    probabilities = scipy.special.softmax(logits + fit_bias_to_prior(logits, prior), axis=1)
    assert probabilities.mean(axis=0) == pytest.approx(prior, abs=0.01)
