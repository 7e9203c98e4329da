"""Adapting the source ensemble to the target, without target labels.

Each step is left out unless it passes a label-free check:

1. a per-feature affine map, if it explains most of the covariate shift;
2. masking of features that are out of range, if the source's predictions do not depend on them;
3. a bias on the logits, for label shift, if little other shift remains;
4. self-training on the target's samples, if it preserves the predictions on the source.
"""

from dataclasses import dataclass

import numpy as np

from wudabench.ensemble.class_prior import (
    MIN_PRIOR_RATIO,
    compute_sampling_shrinkage,
    estimate_label_shift_bias,
    estimate_prior_from_means,
)
from wudabench.ensemble.covariate_shift import (
    KnnShiftScore,
    fit_feature_mask,
    select_affine_correction,
)
from wudabench.ensemble.estimators import BaseEstimator, KNeighborsScorer, NearestCentroidScorer
from wudabench.ensemble.predictor import (
    AffineMap,
    EnsemblePredictor,
    make_constant_predictor,
    softmax,
)
from wudabench.ensemble.stacking import (
    NEAREST_CENTROID,
    NEAREST_NEIGHBOURS,
    Embeddings,
    StackingState,
)

# With this much shift unexplained, the class prior is shrunk halfway to the source's. With more, it
# is not estimated.
HALF_SHRINKAGE_SHIFT = 0.1
# At this shift score, self-training gets half of its maximum weight.
HALF_WEIGHT_SHIFT_SCORE = 0.08
# That maximum rises from 0 to 1 over this range of `_measure_self_training_stability`.
STABILITY_RANGE = (0.8, 0.9)
# The number of self-training rounds in that check.
STABILITY_ROUNDS = 8
# Self-training is skipped if its weight would be no more than this.
MIN_TARGET_WEIGHT = 0.1
# The relative weight of nearest centroid in self-training. Nearest neighbours has the rest.
CENTROID_WEIGHT = 0.7
# The source's weight in the target's class centroids, relative to the target's.
SOURCE_CENTROID_WEIGHT = 0.02
# The fraction of the nearest-neighbour weight that goes to neighbours in the source.
SOURCE_NEIGHBOUR_WEIGHT = 0.45
# The number of self-training rounds on dense features.
DENSE_SELF_TRAINING_ROUNDS = 16


@dataclass(frozen=True)
class TargetAdaptation:
    """The predictor for the target, and the corrections that it includes."""

    predictor: EnsemblePredictor
    # The target's `KnnShiftScore` before and after the two maps below. Both are 0 if sparse.
    shift_score: float = 0
    residual_shift_score: float = 0
    # The weight of the self-trained terms, from 0 to 1.
    target_weight: float = 0
    affine_correction: AffineMap | None = None
    # Applied after the affine correction. Its gain is 0 for a masked feature.
    feature_mask: AffineMap | None = None
    # The target's class prior [class], if it was assumed and not estimated.
    assumed_prior: np.ndarray | None = None


def adapt_dense(
    state: StackingState,
    embeddings: Embeddings,
    source: np.ndarray,
    target: np.ndarray,
    allow_affine_correction: bool,
    known_prior: np.ndarray | None,
) -> TargetAdaptation:
    """Adapt an ensemble on dense features.

    Args:
        state: The ensemble that was fitted on `source`.
        embeddings: The embeddings with which it was fitted.
        source: [sample, feature]
        target: [sample, feature]
        allow_affine_correction: Whether to try correcting per-feature affine covariate shift.
        known_prior: The target's class prior [class], or None to estimate it.
    """
    predictor = state.build_predictor()
    posteriors = state.posteriors
    source_prior = posteriors.mean(axis=0)

    # 1 and 2. Covariate shift.
    compute_shift_score = KnnShiftScore(source)
    shift_score = compute_shift_score(target)
    mask = fit_feature_mask(source, target, predictor)
    residual_score = compute_shift_score(mask(target)) if mask else shift_score
    correction = None
    if allow_affine_correction:
        # It is credited only with the shift that masking would leave.
        correction = select_affine_correction(
            source, posteriors, target, predictor, compute_shift_score, residual_score, known_prior
        )
    if correction:
        target = correction(target)
        mask = fit_feature_mask(source, target, predictor)
    if mask:
        target = mask(target)
    if correction:
        residual_score = compute_shift_score(target)

    # 3. Label shift. Covariate shift violates EM's assumption, so it increases the shrinkage.
    unexplained_shift = residual_score
    if not correction:
        _, shift_variance = estimate_prior_from_means(source, posteriors, target)
        unexplained_shift = max(shift_variance, residual_score)
    logits = predictor.logits(target)
    assumed_prior = None
    if known_prior is not None:
        bias = np.log(np.maximum(known_prior / (source_prior + 1e-9), MIN_PRIOR_RATIO))
    elif unexplained_shift > HALF_SHRINKAGE_SHIFT:
        assumed_prior = source_prior
        bias = np.zeros_like(source_prior)
    else:
        shrinkage = max(
            compute_sampling_shrinkage(len(target), len(source_prior)),
            unexplained_shift / (unexplained_shift + HALF_SHRINKAGE_SHIFT),
        )
        bias = estimate_label_shift_bias(logits, source_prior, shrinkage)
    prior_correction = make_constant_predictor(bias)

    # 4. Self-training, as far as shift remains and the classes are clusters.
    weight = residual_score**2 / (residual_score**2 + HALF_WEIGHT_SHIFT_SCORE**2)
    if weight > MIN_TARGET_WEIGHT:
        relative_weights = {
            NEAREST_CENTROID: CENTROID_WEIGHT,
            NEAREST_NEIGHBOURS: 1 - CENTROID_WEIGHT,
        }
        cosine_state = state.refit(relative_weights, state.soft_labels)
        stability = _measure_self_training_stability(cosine_state, state.logits)
        weight *= float(np.interp(stability, STABILITY_RANGE, (0, 1)))
    if weight > MIN_TARGET_WEIGHT:
        fixed_predictor = predictor * (1 - weight) + prior_correction
        soft_labels = softmax(logits + prior_correction.bias)
        predictor = _self_train(
            cosine_state, embeddings, target, soft_labels, fixed_predictor, weight
        )
    else:
        weight = 0.0
        predictor += prior_correction

    for step in (mask, correction):
        if step:
            predictor = predictor.prepend_map(step)
    return TargetAdaptation(
        predictor, shift_score, residual_score, weight, correction, mask, assumed_prior
    )


def _measure_self_training_stability(
    cosine_state: StackingState, source_logits: np.ndarray
) -> float:
    """Return the fraction of the source's predictions that self-training on the source preserves.

    Self-training converges to clusters. Where those are not the classes, it moves away from the
    ensemble's leave-one-out `source_logits` [sample, class], even without any shift.
    """
    logits = source_logits
    for _ in range(STABILITY_ROUNDS):
        soft_labels = softmax(logits)
        scores = [
            cosine_state.estimators[name].predict_leave_one_out(soft_labels)
            for name in cosine_state.active_names
        ]
        logits = cosine_state.parameters.logits(np.stack(scores))
    return float(np.mean(logits.argmax(axis=1) == source_logits.argmax(axis=1)))


def _self_train(
    cosine_state: StackingState,
    embeddings: Embeddings,
    target: np.ndarray,
    soft_labels: np.ndarray,
    fixed_predictor: EnsemblePredictor,
    target_weight: float,
) -> EnsemblePredictor:
    """Add nearest centroid and nearest neighbours on `target` to `fixed_predictor`.

    Each round replaces the target's `soft_labels` by the leave-one-out predictions. The two
    estimators have `target_weight` times their stacking weights in `cosine_state`, the source's.
    """
    source_neighbours = cosine_state.build_term(NEAREST_NEIGHBOURS) * SOURCE_NEIGHBOUR_WEIGHT
    source_bias = make_constant_predictor(cosine_state.parameters.bias)
    fixed_predictor += (source_neighbours + source_bias) * target_weight

    source_centroids = cosine_state.estimators[NEAREST_CENTROID]
    assert isinstance(source_centroids, NearestCentroidScorer)
    source_sums = source_centroids.compute_class_sums(cosine_state.soft_labels)
    prior_sums = SOURCE_CENTROID_WEIGHT * len(target) * source_sums / len(cosine_state.soft_labels)
    centroid_weight = target_weight * cosine_state.weights[NEAREST_CENTROID]
    neighbour_weight = target_weight * cosine_state.weights[NEAREST_NEIGHBOURS]
    neighbour_weight *= 1 - SOURCE_NEIGHBOUR_WEIGHT
    weighted_estimators: list[tuple[float, BaseEstimator]] = [
        (centroid_weight, NearestCentroidScorer(embeddings.cosine, target, prior_sums)),
        (neighbour_weight, KNeighborsScorer(embeddings.cosine, target)),
    ]

    fixed_logits = fixed_predictor.logits(target)
    for _ in range(DENSE_SELF_TRAINING_ROUNDS):
        target_logits = sum(
            weight * estimator.predict_leave_one_out(soft_labels)
            for weight, estimator in weighted_estimators
        )
        soft_labels = softmax(fixed_logits + target_logits)

    predictor = fixed_predictor
    for weight, estimator in weighted_estimators:
        coefficients = estimator.compute_coefficients(soft_labels)
        predictor += EnsemblePredictor.from_term(estimator.feature_maps, coefficients) * weight
    return predictor
