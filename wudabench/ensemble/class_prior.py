"""Estimating the target's class prior under label shift, where P(x | class) stays the same.

There are three estimators: EM on a classifier's outputs, moment matching on the feature means, and
label propagation among similar images.
"""

import numpy as np
import scipy.special

from wudabench.ensemble.estimators import MAX_REFERENCE_COUNT, KNeighborsScorer
from wudabench.ensemble.predictor import softmax
from wudabench.ensemble.stacking import fit_embeddings
from wudabench.preprocessing.features import (
    EDGE_FEATURE_COUNT,
    compute_gradient_histograms,
    subsample,
)

# The number of iterations of EM for the class prior, and of matching a given prior.
PRIOR_ITERATIONS = 20
# The shrinkage of the EM estimate towards the source's class prior, at least.
MIN_PRIOR_SHRINKAGE = 0.02
# With this many target samples per class, the shrinkage for sampling variance is one half.
PRIOR_PSEUDO_COUNT = 3

# The prior variance of the relative change in a class's frequency, given that there is label shift.
LABEL_SHIFT_VARIANCE = 0.5
# The variance of covariate shift within the span of the class means, relative to that outside it.
CLASS_SPAN_VARIANCE_RATIO = 2
# Moment matching leaves a class at least this fraction of its source frequency.
MIN_PRIOR_RATIO = 0.02

# The number of label-propagation steps on the nearest-neighbour graph of images.
PROPAGATION_STEPS = 10
# The weight of the propagated log ratios, relative to the network's logits.
PROPAGATION_WEIGHT = 3
# Added to the propagated probabilities, to bound their log ratios.
PROPAGATION_SMOOTHING = 0.02
# The inverse temperature at which images are assigned to classes for counting.
ASSIGNMENT_SHARPNESS = 4
# Added to each class's frequency among the images, so that a class can recover from zero.
FREQUENCY_SMOOTHING = 1e-3
# The exponent of the source's class prior in its geometric mean with those frequencies.
SOURCE_PRIOR_EXPONENT = 0.1


def estimate_label_shift_bias(
    logits: np.ndarray, source_prior: np.ndarray, shrinkage: float
) -> np.ndarray:
    """Return log(target prior / source prior) [class], by the EM of Saerens et al. (2002).

    Adding it to the logits adapts a classifier to the target's class prior.

    Args:
        logits: The source classifier's logits on the target [sample, class].
        source_prior: The class prior [class] under which that classifier was fitted.
        shrinkage: From 0 to 1: how far each iteration moves the ratios back towards 1.
    """
    probabilities = softmax(subsample(logits))
    ratios = np.ones_like(source_prior)
    for _ in range(PRIOR_ITERATIONS):
        # Both steps at once: the mean of the posteriors p_ic r_c / Σ_k p_ik r_k over samples i.
        normalisers = probabilities @ ratios
        target_prior = ratios * ((1 / normalisers) @ probabilities) / len(probabilities)
        ratios = (1 - shrinkage) * target_prior / (source_prior + 1e-9) + shrinkage
    return np.log(ratios)


def estimate_prior_em(logits: np.ndarray, source_prior: np.ndarray) -> np.ndarray:
    """Return the EM estimate of the class prior, from target `logits` and the `source_prior`."""
    bias = estimate_label_shift_bias(logits, source_prior, MIN_PRIOR_SHRINKAGE)
    return softmax(logits + bias).mean(axis=0)


def compute_sampling_shrinkage(sample_count: int, class_count: int) -> float:
    """Return the shrinkage for a prior over `class_count` classes from `sample_count` samples."""
    samples_per_class = sample_count / class_count
    return max(MIN_PRIOR_SHRINKAGE, PRIOR_PSEUDO_COUNT / (PRIOR_PSEUDO_COUNT + samples_per_class))


def fit_bias_to_prior(logits: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the bias [class] on `logits` [sample, class] that makes the mean prediction `prior`.

    The algorithm is iterative proportional fitting.
    """
    bias = -logits.mean(axis=0)
    logits = subsample(logits)
    for _ in range(PRIOR_ITERATIONS):
        bias += np.log((prior + 1e-9) / softmax(logits + bias).mean(axis=0))
    return bias


def compute_class_means(samples: np.ndarray, soft_labels: np.ndarray) -> np.ndarray:
    """Return the means [class, feature] of `samples`, weighted by `soft_labels` [sample, class]."""
    return soft_labels.T @ samples / (soft_labels.sum(axis=0)[:, None] + 1e-9)


def estimate_prior_from_means(
    source: np.ndarray, soft_labels: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the target's class prior by moment matching, and the variance of covariate shift.

    Label shift moves the feature mean only within the span of the class means. Covariate shift
    moves it in every direction, so its variance can be measured outside that span. The larger it
    is, the less the difference in means says about the class prior.

    `source` and `target` are [sample, feature]. `soft_labels` [sample, class] are the source's.
    """
    std = np.sqrt((source.var(axis=0) + target.var(axis=0)) / 2)
    scale = np.divide(1, std, out=np.zeros(len(std)), where=std > 1e-6)
    feature_count = max(1, (scale > 0).sum())
    source_mean = source.mean(axis=0)
    source_prior = soft_labels.mean(axis=0)
    class_count = len(source_prior)
    difference = (target.mean(axis=0) - source_mean) * scale
    sampling_variance = 1 / len(source) + 1 / len(target)

    # A change of √prior · z in the class prior moves the mean by z @ class_offsets.
    class_means = compute_class_means(source, soft_labels)
    class_offsets = np.sqrt(source_prior)[:, None] * (class_means - source_mean) * scale
    class_basis, singular_values, directions = np.linalg.svd(class_offsets, full_matrices=False)
    rank = min(class_count - 1, feature_count)
    class_basis = class_basis[:, :rank]
    singular_values = singular_values[:rank]
    in_span = directions[:rank] @ difference

    outside_count = feature_count - rank
    if outside_count > rank / 2:
        variance = max(0, difference @ difference - in_span @ in_span) / max(1, outside_count)
    else:  # Too few dimensions lie outside the span: attribute half of the difference instead.
        variance = difference @ difference / feature_count / 2
    shift_variance = variance - sampling_variance
    shift_variance *= shift_variance > sampling_variance / 2  # Zero unless it is significant.

    # The posterior mean of z under a spike-and-slab prior: z = 0 or Gaussian, at even odds.
    slab_variance = LABEL_SHIFT_VARIANCE / class_count
    null_variance = CLASS_SPAN_VARIANCE_RATIO * shift_variance + sampling_variance
    alternative_variance = null_variance + slab_variance * singular_values**2
    squared_error_gain = in_span**2 / null_variance - in_span**2 / alternative_variance
    log_odds = np.sum(squared_error_gain - np.log(alternative_variance / null_variance)) / 2
    slab_mean = slab_variance * singular_values * in_span / alternative_variance
    change = scipy.special.expit(log_odds) * class_basis @ slab_mean

    prior = source_prior + np.sqrt(source_prior) * change
    prior = np.maximum(prior, MIN_PRIOR_RATIO * source_prior)
    return prior / prior.sum(), abs(float(shift_variance))


class ClassPriorEstimator:
    """Estimates the class prior of the target `images` [image, height, width, channel].

    A network that is trained towards a wrong prior splits clusters of similar images between
    classes. Label propagation on a nearest-neighbour graph of gradient histograms returns each
    cluster to its majority class, so the frequency of a class without a cluster decreases.
    """

    def __init__(self, images: np.ndarray) -> None:
        self.sample_indices = subsample(np.arange(len(images)), MAX_REFERENCE_COUNT)
        histograms = compute_gradient_histograms(images[self.sample_indices])[
            :, :EDGE_FEATURE_COUNT
        ]
        embeddings = fit_embeddings(histograms, histograms)
        self.adjacency = KNeighborsScorer(embeddings.cosine, histograms).leave_one_out_weights

    def update_prior(
        self, prior: np.ndarray, logits: np.ndarray, source_prior: np.ndarray
    ) -> np.ndarray:
        """Return the next estimate [class] after `prior`, shrunk towards `source_prior`.

        `logits` [sample, class] are a network's, for the images at `sample_indices`. If similarity
        is independent of the class, propagation gives all images the same probabilities, and so
        adds no evidence against `prior`.
        """
        logits = logits + fit_bias_to_prior(logits, prior)
        propagated = softmax(logits)
        for _ in range(PROPAGATION_STEPS):
            propagated = self.adjacency @ propagated
        log_ratios = np.log(
            (propagated + PROPAGATION_SMOOTHING) / (propagated.mean(axis=0) + PROPAGATION_SMOOTHING)
        )
        assignments = softmax(ASSIGNMENT_SHARPNESS * (logits + PROPAGATION_WEIGHT * log_ratios))
        frequencies = assignments.mean(axis=0) + FREQUENCY_SMOOTHING
        estimate = frequencies ** (1 - SOURCE_PRIOR_EXPONENT) * source_prior**SOURCE_PRIOR_EXPONENT
        return estimate / estimate.sum()
