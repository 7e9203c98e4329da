"""Adapting an ensemble on bags of words to the target, without target labels."""

from typing import Any

import numpy as np
import scipy.sparse

from wudabench.ensemble.adaptation import TargetAdaptation
from wudabench.ensemble.class_prior import (
    compute_sampling_shrinkage,
    estimate_label_shift_bias,
    estimate_prior_from_means,
    fit_bias_to_prior,
)
from wudabench.ensemble.estimators import NearestCentroidScorer
from wudabench.ensemble.predictor import EnsemblePredictor, make_constant_predictor, softmax
from wudabench.ensemble.stacking import (
    LINEAR_RIDGE,
    NEAREST_CENTROID,
    Embeddings,
    StackingState,
    compute_logit_std,
)
from wudabench.preprocessing.features import MIN_VOCABULARY_SHIFT, measure_vocabulary_shift

# The number of self-training rounds on a bag of words.
SPARSE_SELF_TRAINING_ROUNDS = 3
# At this variance of covariate shift, the vocabulary counts as half changed.
HALF_VOCABULARY_SHIFT_VARIANCE = 0.003
# The fraction of their weight that the source's centroids lose if the vocabulary changes entirely.
MAX_SOURCE_CENTROID_DISCOUNT = 0.9
# The weight of the target's centroids if the vocabulary changes entirely.
MAX_SPARSE_TARGET_WEIGHT = 0.5
# The largest factor on the target's logits, so that nearly constant ones are not amplified.
MAX_LOGIT_SCALE = 20
# The lower bound on the standard deviation by which centroid scores are divided, likewise.
MIN_SCORE_STD = 1e-3

# Texts are short if each domain has at most this many distinct tokens per sample, on average.
MAX_SHORT_TEXT_TOKEN_COUNT = 40
# Label shift explains a change of vocabulary if it leaves at most this fraction of it.
MAX_UNEXPLAINED_FRACTION = 0.5


def are_short_texts(source: Any, target: Any) -> bool:
    """Return whether `source` and `target` [sample, feature] are bags of few words."""
    return all(
        scipy.sparse.issparse(domain) and domain.nnz <= MAX_SHORT_TEXT_TOKEN_COUNT * domain.shape[0]
        for domain in (source, target)
    )


def adapt_short_texts(
    state: StackingState, source: Any, target: Any, known_prior: np.ndarray | None
) -> TargetAdaptation:
    """Adapt only the bias of `state`: self-training on short texts follows topics, not classes.

    EM's class prior is used if it explains the target's token frequencies. Otherwise the source's
    is assumed. The parameters are those of `adapt_sparse`.
    """
    predictor = state.build_predictor()
    logits = predictor.logits(target)
    if known_prior is not None:
        return TargetAdaptation(
            predictor + make_constant_predictor(fit_bias_to_prior(logits, known_prior))
        )

    source_prior = state.posteriors.mean(axis=0)
    shrinkage = compute_sampling_shrinkage(target.shape[0], len(source_prior))
    bias = estimate_label_shift_bias(logits, source_prior, shrinkage)
    # Rejection sampling gives the source the estimated prior.
    weights = state.posteriors @ np.exp(bias)
    is_kept = np.random.default_rng(0).random(len(weights)) * weights.max() <= weights
    explained_limit = MAX_UNEXPLAINED_FRACTION * measure_vocabulary_shift(source, target)
    if measure_vocabulary_shift(source[is_kept], target) < max(
        MIN_VOCABULARY_SHIFT, explained_limit
    ):
        return TargetAdaptation(predictor + make_constant_predictor(bias))
    bias = (1 - shrinkage) * fit_bias_to_prior(logits, source_prior)
    return TargetAdaptation(predictor + make_constant_predictor(bias), assumed_prior=source_prior)


def adapt_sparse(
    state: StackingState,
    embeddings: Embeddings,
    source: Any,
    target: Any,
    known_prior: np.ndarray | None,
) -> TargetAdaptation:
    """Adapt the ensemble `state`, fitted with `embeddings`, on bags of words.

    `source` and `target` are sparse [sample, token]. Self-training of class centroids gives
    coefficients to the tokens that occur only in the target. `known_prior` [class] replaces the
    estimate of the target's class prior.
    """
    target_prior, shift_variance = estimate_prior_from_means(
        embeddings.principal(source), state.posteriors, embeddings.principal(target)
    )
    shrinkage = compute_sampling_shrinkage(target.shape[0], len(target_prior))
    if not shift_variance:  # The vocabulary is unchanged, so only label shift is corrected.
        predictor = state.build_predictor()
        source_prior = state.posteriors.mean(axis=0)
        bias = estimate_label_shift_bias(predictor.logits(target), source_prior, shrinkage)
        return TargetAdaptation(predictor + make_constant_predictor(bias))

    if known_prior is not None:
        target_prior = known_prior
    vocabulary_shift = shift_variance / (shift_variance + HALF_VOCABULARY_SHIFT_VARIANCE)
    reliability = 1 - shrinkage
    target_weight = MAX_SPARSE_TARGET_WEIGHT * vocabulary_shift * reliability
    source_std = compute_logit_std(state.logits)

    def compute_scale(logits: np.ndarray) -> float:
        """Return the factor that gives target `logits` the source's standard deviation."""
        return source_std / max(compute_logit_std(logits), source_std / MAX_LOGIT_SCALE)

    def compute_bias(logits: np.ndarray) -> np.ndarray:
        """Return the bias that matches the scaled `logits` to the target's class prior."""
        matching_bias = fit_bias_to_prior(compute_scale(logits) * logits, target_prior)
        return reliability * matching_bias + (1 - reliability) * state.parameters.bias

    # The source's centroids are on single tokens, so they transfer worse than the regression.
    centroid_factor = 1 - MAX_SOURCE_CENTROID_DISCOUNT * vocabulary_shift
    source_predictor = state.build_term(LINEAR_RIDGE)
    source_predictor += state.build_term(NEAREST_CENTROID) * centroid_factor
    source_predictor *= compute_scale(source_predictor.logits(target))
    fixed_logits = source_predictor.logits(target)

    centroids = NearestCentroidScorer((), target)
    logits = fixed_logits
    for _ in range(SPARSE_SELF_TRAINING_ROUNDS):
        soft_labels = softmax(compute_scale(logits) * logits + compute_bias(logits))
        scores = centroids.predict_leave_one_out(soft_labels)
        centroid_weight = target_weight * source_std / max(compute_logit_std(scores), MIN_SCORE_STD)
        logits = (1 - target_weight) * fixed_logits + centroid_weight * scores

    target_predictor = EnsemblePredictor.from_term((), centroids.compute_coefficients(soft_labels))
    predictor = source_predictor * (1 - target_weight) + target_predictor * centroid_weight
    logits = predictor.logits(target)
    predictor = predictor * compute_scale(logits) + make_constant_predictor(compute_bias(logits))
    return TargetAdaptation(predictor, target_weight=target_weight, assumed_prior=target_prior)
