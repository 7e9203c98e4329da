"""Replacing the terms of a predictor that hold training samples, so that a model file holds none.

Kernel regression and nearest neighbours keep samples. Each such term is refitted as a Gaussian
kernel expansion on synthetic landmarks, drawn around the centroids of groups of samples.
"""

import numpy as np
import scipy.linalg

from wudabench.ensemble.predictor import (
    EnsemblePredictor,
    FeatureMap,
    KnnWeights,
    LinearTerm,
    RbfFeatures,
    apply_feature_maps,
)
from wudabench.preprocessing.features import subsample

# Every centroid is the mean of at least this many samples.
MIN_GROUP_SIZE = 10
# The number of synthetic landmarks in each refitted term.
LANDMARK_COUNT = 600
# The refitted term matches the original on this many target samples, at most.
TARGET_SAMPLE_COUNT = 4000
# It also matches the original on this many synthetic samples.
SYNTHETIC_SAMPLE_COUNT = 1000
# The ridge penalty, relative to the mean eigenvalue of the landmarks' Gram matrix.
RIDGE_PENALTY = 1e-6
# The kernel width for nearest-neighbour terms, relative to the squared distance within a group.
NEIGHBOUR_KERNEL_WIDTH = 2


def remove_training_samples(predictor: EnsemblePredictor, target: np.ndarray) -> EnsemblePredictor:
    """Return an approximation of `predictor` that is accurate on `target` [sample, feature]."""
    unchanged_terms = []
    # Terms of one type after the same transformations are refitted as one.
    groups: dict[tuple[object, ...], list[LinearTerm]] = {}
    for term in predictor.terms:
        if term.feature_maps and isinstance(term.feature_maps[-1], RbfFeatures | KnnWeights):
            groups.setdefault(
                (type(term.feature_maps[-1]), *map(id, term.feature_maps[:-1])), []
            ).append(term)
        else:
            unchanged_terms.append(term)
    refitted = (
        _refit_terms(terms, subsample(target, TARGET_SAMPLE_COUNT)) for terms in groups.values()
    )
    return sum(refitted, EnsemblePredictor(tuple(unchanged_terms), predictor.bias))


def _refit_terms(terms: list[LinearTerm], target: np.ndarray) -> EnsemblePredictor:
    *transformations, first_map = terms[0].feature_maps
    stored_samples = [
        subsample(_get_samples(term.feature_maps[-1]), TARGET_SAMPLE_COUNT // 2) for term in terms
    ]
    samples = np.concatenate([apply_feature_maps(tuple(transformations), target), *stored_samples])
    samples = samples[np.sort(np.unique(samples.round(4), axis=0, return_index=True)[1])]
    centroids, residuals = _group_samples(samples)
    synthetic = _draw_synthetic_samples(
        centroids, residuals, LANDMARK_COUNT + SYNTHETIC_SAMPLE_COUNT
    )
    if isinstance(first_map, RbfFeatures):
        width = first_map.width
    else:
        width = NEIGHBOUR_KERNEL_WIDTH * 2 * np.square(residuals).sum(axis=1).mean() + 1e-6
    kernel = RbfFeatures(synthetic[:LANDMARK_COUNT], np.asarray(width, np.float32))
    inputs = np.concatenate([samples, synthetic[LANDMARK_COUNT:]])
    logits = sum(term.feature_maps[-1](inputs) @ term.coefficients for term in terms)
    coefficients, bias = _fit_ridge(kernel(inputs), np.asarray(logits))
    return EnsemblePredictor((LinearTerm((*transformations, kernel), coefficients),), bias)


def _get_samples(feature_map: FeatureMap) -> np.ndarray:
    assert isinstance(feature_map, RbfFeatures | KnnWeights)
    return feature_map.landmarks if isinstance(feature_map, RbfFeatures) else feature_map.known


def _group_samples(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroids of disjoint groups of close samples, and the samples' residuals.

    A group is halved along its first principal component until it is too small to halve.
    """
    centroids = []
    residuals = []
    pending = [samples]
    while pending:
        group = pending.pop()
        offsets = group - group.mean(axis=0)
        if len(group) < 2 * MIN_GROUP_SIZE:
            centroids.append(group.mean(axis=0))
            residuals.append(offsets)
            continue
        direction = offsets[np.square(offsets).sum(axis=1).argmax()]
        for _ in range(3):  # Power iterations towards the first principal component.
            direction = offsets.T @ (offsets @ direction)
            direction /= np.linalg.norm(direction) + 1e-12
        pending += np.array_split(group[np.argsort(offsets @ direction, kind="stable")], 2)
    return np.stack(centroids), np.concatenate(residuals)


def _draw_synthetic_samples(centroids: np.ndarray, residuals: np.ndarray, count: int) -> np.ndarray:
    """Draw from Gaussians at the centroids, with the covariance that is pooled over all groups."""
    generator = np.random.default_rng(0)
    residuals = subsample(residuals, SYNTHETIC_SAMPLE_COUNT)
    weights = generator.standard_normal((count, len(residuals)), np.float32)
    means = centroids[generator.permutation(count) % len(centroids)]
    return (means + weights @ residuals / len(residuals) ** 0.5).astype(np.float32)


def _fit_ridge(features: np.ndarray, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients [feature, class] and the intercept [class]."""
    mean = features.mean(axis=0, dtype=float)
    centred = features - mean
    gram = centred.T @ centred
    gram[np.diag_indices_from(gram)] += RIDGE_PENALTY * np.trace(gram) / len(gram) + 1e-9
    coefficients = scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), centred.T @ logits)
    return coefficients.astype(np.float32), (logits.mean(axis=0) - mean @ coefficients).astype(
        np.float32
    )
