"""Measuring covariate shift in dense features, and the per-feature corrections of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

from wudabench.ensemble.class_prior import (
    compute_class_means,
    estimate_prior_em,
)
from wudabench.ensemble.predictor import AffineMap, EnsemblePredictor
from wudabench.preprocessing.features import subsample

# The number of neighbours over which the shift score averages distances.
SHIFT_NEIGHBOUR_COUNT = 5
# The number of source samples that the shift score uses, at most.
SHIFT_SOURCE_SAMPLE_COUNT = 2000
# The number of target samples that the shift score uses, at most.
SHIFT_TARGET_SAMPLE_COUNT = 1000
# The smallest significant shift score. An affine correction must reduce the score by this much.
MIN_SHIFT_SCORE = 0.04

# The number of target samples on which an affine correction is fitted, at most.
AFFINE_SAMPLE_COUNT = 3000
# The number of alternations between the affine correction and the class prior.
AFFINE_ROUNDS = 2
# The median of χ² with one degree of freedom, which converts a median square to a variance.
CHI_SQUARED_MEDIAN = 0.455
# A correction explains the shift if it leaves at most this fraction of the shift score.
MAX_RESIDUAL_FRACTION = 0.2
# If one feature gives this fraction of a correction's gain, its shift is taken to be real.
MAX_SINGLE_FEATURE_FRACTION = 0.75

# A feature is out of range if the target's root-mean-square z-score under the source exceeds this.
MAX_RMS_Z_SCORE = 3
# The number of such features that are tested, at most. Those constant in the source need no test.
MAX_TESTED_FEATURE_COUNT = 8
# The number of source samples on which they are tested, at most.
TEST_SAMPLE_COUNT = 500
# A feature is uninformative if removing it changes less than this much of the class probabilities.
MAX_TOTAL_VARIATION = 0.05


class KnnShiftScore:
    """Measures covariate shift from `source` [sample, feature] by nearest-neighbour distances.

    A sample's distance to its nearest source samples is divided by those samples' distance to
    theirs. The score is the median log ratio, minus its value on the source. The ratio is local, so
    the score does not respond to label shift.
    """

    def __init__(self, source: np.ndarray) -> None:
        self.source = subsample(source, SHIFT_SOURCE_SAMPLE_COUNT)
        distances = euclidean_distances(self.source)
        np.fill_diagonal(distances, np.inf)
        indices, self.source_distances = self._find_neighbours(distances)
        self.smoothing = 0.1 * self.source_distances.mean() + 1e-9
        self.baseline = self._compute_median_log_ratio(indices, self.source_distances)

    def __call__(self, samples: np.ndarray) -> float:
        """Return the score of `samples` [sample, feature], which is at least 0."""
        distances = euclidean_distances(subsample(samples, SHIFT_TARGET_SAMPLE_COUNT), self.source)
        indices, mean_distances = self._find_neighbours(distances)
        return max(0.0, self._compute_median_log_ratio(indices, mean_distances) - self.baseline)

    def _find_neighbours(self, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the neighbours' indices [sample, neighbour] and mean distance [sample]."""
        count = min(SHIFT_NEIGHBOUR_COUNT, len(self.source) - 1)
        indices = np.argpartition(distances, count - 1, axis=1)[:, :count]
        return indices, np.take_along_axis(distances, indices, 1).mean(axis=1)

    def _compute_median_log_ratio(self, indices: np.ndarray, distances: np.ndarray) -> float:
        expected = self.source_distances[indices].mean(axis=1)
        ratios = (distances + self.smoothing) / (expected + self.smoothing)
        return float(np.median(np.log(ratios)))


def select_affine_correction(
    source: np.ndarray,
    soft_labels: np.ndarray,
    target: np.ndarray,
    predictor: EnsemblePredictor,
    compute_shift_score: KnnShiftScore,
    score: float,
    target_prior: np.ndarray | None,
) -> AffineMap | None:
    """Return a per-feature affine correction of `target`, or None unless it explains the shift.

    The map and the target's class prior are estimated alternately. The initial prior is the
    source's: the predictions on a shifted target can all be one class, and a map that is fitted to
    them moves the whole target into that class.

    Args:
        source: [sample, feature]
        soft_labels: The source's class posteriors [sample, class].
        target: [sample, feature]
        predictor: The source ensemble.
        compute_shift_score: The shift score under `source`.
        score: The target's shift score without a correction.
        target_prior: The target's class prior [class], if it is known.
    """
    if score <= MIN_SHIFT_SCORE:
        return None
    target = subsample(target, AFFINE_SAMPLE_COUNT)
    fit_correction = _make_correction_fitter(source, soft_labels, target)
    prior = target_prior
    if prior is None:
        prior = source_prior = soft_labels.mean(axis=0)
        for _ in range(AFFINE_ROUNDS):
            logits = predictor.logits(fit_correction(prior)(target))
            prior = estimate_prior_em(logits, source_prior)
    correction = fit_correction(prior)
    corrected = correction(target)

    residual = compute_shift_score(corrected)
    gain = score - residual
    if gain <= MIN_SHIFT_SCORE or residual > max(MIN_SHIFT_SCORE, MAX_RESIDUAL_FRACTION * score):
        return None
    is_largest = np.arange(target.shape[1]) == np.square(corrected - target).sum(axis=0).argmax()
    single_feature_gain = score - compute_shift_score(np.where(is_largest, corrected, target))
    if single_feature_gain > MAX_SINGLE_FEATURE_FRACTION * gain:
        return None
    return correction


def _make_correction_fitter(
    source: np.ndarray, soft_labels: np.ndarray, target: np.ndarray
) -> Callable[[np.ndarray], AffineMap]:
    """Return a function from a class prior [class] to a correction of `target`.

    The correction gives each feature the mean and standard deviation that it would have in `source`
    under that prior. `soft_labels` [sample, class] are the source's.
    """
    class_means = compute_class_means(source, soft_labels)
    class_second_moments = compute_class_means(source**2, soft_labels)
    target_mean = target.mean(axis=0)
    target_std = target.std(axis=0)
    source_std = source.std(axis=0) + 1e-9
    # Binary features are left unchanged.
    is_continuous = ((source > source.min(axis=0)) & (source < source.max(axis=0))).any(axis=0)
    standardised = (source - source.mean(axis=0)) / source_std
    kurtosis = np.square(np.square(standardised)).mean(axis=0).clip(2, 100)
    # The sampling variances of a difference in standardised means, and in log standard deviations.
    mean_variance = 1 / len(source) + 1 / len(target)
    log_std_variance = (kurtosis - 1) / 4 * mean_variance + 0.01

    def shrink_differences(differences: np.ndarray, sampling_variance: Any) -> np.ndarray:
        """Shrink towards 0, by a variance that is estimated from the median over features.

        An affine shift affects most features. A difference in a few is more likely to be real.
        """
        variance = 0
        if is_continuous.any():
            variance = np.median(np.square(differences[is_continuous])) / CHI_SQUARED_MEDIAN
        return differences * is_continuous * variance / (variance + sampling_variance)

    def fit_correction(prior: np.ndarray) -> AffineMap:
        expected_mean = prior @ class_means
        expected_variance = prior @ class_second_moments - np.square(expected_mean)
        expected_std = np.sqrt(np.maximum(expected_variance, 0))
        has_variance = np.minimum(expected_std, target_std) > 1e-3 * source_std
        ratios = np.divide(
            expected_std, target_std, out=np.ones(len(source_std)), where=has_variance
        )
        gain = np.exp(shrink_differences(np.log(ratios), log_std_variance))
        translation = shrink_differences((expected_mean - target_mean) / source_std, mean_variance)
        offset = target_mean * (1 - gain) + source_std * translation
        correction = AffineMap(gain.astype(np.float32), offset.astype(np.float32))
        return _replace_with_mean(correction, source, np.ptp(source, axis=0) == 0)

    return fit_correction


def fit_feature_mask(
    source: np.ndarray, target: np.ndarray, predictor: EnsemblePredictor
) -> AffineMap | None:
    """Return a map that sets uninformative features to their source mean, if they are out of range.

    Such a feature says nothing about the class, but dominates distances and extrapolations.
    `source` and `target` are [sample, feature], and `predictor` is the source ensemble.
    """
    mean = source.mean(axis=0)
    is_constant = np.ptp(source, axis=0) == 0
    squared_z_scores = np.square(target - mean).mean(axis=0) / (source.var(axis=0) + 1e-6)
    is_out_of_range = squared_z_scores > MAX_RMS_Z_SCORE**2
    is_masked = is_out_of_range & is_constant
    candidates = np.flatnonzero(is_out_of_range & ~is_constant)
    candidates = candidates[np.argsort(-squared_z_scores[candidates])][:MAX_TESTED_FEATURE_COUNT]
    for index in candidates:
        # Samples are drawn by their squared deviation, so that a rare category is tested too.
        weights = np.square(source[:, index] - mean[index], dtype=float) + 1e-30
        generator = np.random.default_rng(0)
        samples = generator.choice(source, TEST_SAMPLE_COUNT, p=weights / weights.sum())
        probabilities = predictor.probabilities(samples)
        samples[:, index] = mean[index]
        total_variation = np.abs(predictor.probabilities(samples) - probabilities).sum(axis=1) / 2
        is_masked[index] = total_variation.mean() < MAX_TOTAL_VARIATION
    if not is_masked.any():
        return None
    return _replace_with_mean(AffineMap(np.ones_like(mean), np.zeros_like(mean)), source, is_masked)


def _replace_with_mean(correction: AffineMap, source: np.ndarray, mask: np.ndarray) -> AffineMap:
    """Return `correction` with the features in `mask` mapped to their mean in `source`."""
    offset = np.where(mask, source.mean(axis=0), correction.offset)
    return AffineMap(np.where(mask, 0, correction.gain), offset)
