"""Fitting the ensemble: from a noisy source and an unlabelled target to a target classifier.

`fit_ensemble` removes near-duplicates, stacks the base estimators on the source and adapts the
result. `refit_on_selected_features` optionally repeats that on the informative features.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.special
from sklearn.metrics.pairwise import euclidean_distances

from wudabench.ensemble.adaptation import TargetAdaptation, adapt_dense
from wudabench.ensemble.class_prior import compute_class_means
from wudabench.ensemble.pair_noise import refit_for_pair_noise
from wudabench.ensemble.predictor import EnsemblePredictor, Projection
from wudabench.ensemble.stacking import (
    Embeddings,
    StackingState,
    fit_embeddings,
    fit_source_ensemble,
)
from wudabench.ensemble.text_adaptation import adapt_short_texts, adapt_sparse
from wudabench.preprocessing.features import MAX_SAMPLE_COUNT, subsample

# The total log-likelihood, in nats, that the ensemble can gain by chance on unpredictable labels.
CHANCE_LOG_LIKELIHOOD_GAIN = 6
# A class with fewer samples than this in the training subsample gets up to this many more.
MIN_CLASS_SAMPLE_COUNT = 20
# The number of folds in `predict_out_of_fold`.
FOLD_COUNT = 5

# The number of nearest neighbours among which a sample's near-duplicates are sought.
DUPLICATE_NEIGHBOUR_COUNT = 24
# Near-duplicates are this many times nearer than the next neighbour.
DUPLICATE_DISTANCE_RATIO = 3
# If close pairs agree less often than this, they were labelled independently, and all are kept.
MIN_DUPLICATE_LABEL_AGREEMENT = 0.9
# A group with more than this fraction of its label's samples is a compact class, and is kept.
MAX_DUPLICATE_GROUP_FRACTION = 0.25
# The largest block of samples in which all pairs are compared.
DUPLICATE_BLOCK_SIZE = 1500

# The expected number of uninformative features that pass each test (a Bonferroni correction).
EXPECTED_FALSE_POSITIVE_COUNT = 0.1
# The ensemble is refitted only if at most this fraction of the features is selected.
MAX_SELECTED_FRACTION = 0.5


@dataclass(frozen=True)
class EnsembleFit:
    """The result of `fit_ensemble`. Its arrays cover every source sample."""

    stacking: StackingState
    adaptation: TargetAdaptation
    # [sample, class], each computed without the sample and its near-duplicates.
    source_logits: np.ndarray
    # The noisy labels [sample].
    labels: np.ndarray
    # The index of the first of each sample's near-duplicates [sample].
    representatives: np.ndarray
    # Onto the selected features, if the ensemble was refitted on those.
    feature_selection: Projection | None = None

    @property
    def duplicate_count(self) -> int:
        """The number of source samples that were dropped as near-duplicates."""
        return len(self.representatives) - len(np.unique(self.representatives))

    @property
    def classifier(self) -> EnsemblePredictor:
        """The predictor for the target."""
        return self.adaptation.predictor

    @property
    def source_predictor(self) -> EnsemblePredictor:
        """The predictor for new source samples, without adaptation."""
        predictor = self.stacking.build_predictor()
        if self.feature_selection:
            return predictor.prepend_map(self.feature_selection)
        return predictor

    @property
    def confidence_scale(self) -> float:
        """From 0 to 1: how clearly the ensemble predicts the labels better than chance."""
        gain = max(0, self.stacking.initial_log_likelihood_gain * len(self.stacking.labels))
        return gain / (gain + CHANCE_LOG_LIKELIHOOD_GAIN)

    def compute_source_posteriors(self) -> np.ndarray:
        """Return P(true class | x, noisy label) [source sample, class]."""
        return self.stacking.parameters.compute_posteriors(self.source_logits, self.labels)


def fit_ensemble(
    source: Any,
    labels: np.ndarray,
    target: Any,
    class_count: int,
    seed: int = 0,
    embeddings: Embeddings | None = None,
    allow_affine_correction: bool = True,
    target_prior: np.ndarray | None = None,
    has_short_texts: bool = False,
) -> EnsembleFit:
    """Fit the stacked ensemble on the source, and adapt it to the target.

    Args:
        source: Float32 [sample, feature]: standardised dense features, or a sparse weighted bag
            of words with samples of unit norm.
        labels: The source's noisy labels [sample], from 0 to `class_count` − 1.
        target: Unlabelled samples in the same form as `source`.
        class_count: The number of classes.
        seed: The random state of the forests.
        embeddings: The result of `fit_embeddings(source, target)`, if it is already computed.
        allow_affine_correction: Whether to try correcting per-feature affine covariate shift.
        target_prior: The target's class prior [class], or None to estimate it.
        has_short_texts: Whether to treat sparse samples as short texts.
    """
    embeddings = embeddings or fit_embeddings(source, target)
    one_hot = np.eye(class_count, dtype=np.float32)
    # First without near-duplicates. If nothing else predicts a sample's label, as where one
    # categorical feature determines the class, then again with all samples.
    for representatives in (find_near_duplicates(source, labels), np.arange(len(labels))):
        unique_indices, inverse_indices = np.unique(representatives, return_inverse=True)
        is_training = _select_training_samples(labels[unique_indices])
        training_indices = unique_indices[is_training]
        samples = source[training_indices]
        state = fit_source_ensemble(
            embeddings, samples, one_hot[labels[training_indices]], seed, has_short_texts
        )
        total_gain = state.initial_log_likelihood_gain * is_training.sum()
        if len(unique_indices) == len(labels) or total_gain > CHANCE_LOG_LIKELIHOOD_GAIN:
            break
    state = refit_for_pair_noise(state)

    target = subsample(target)
    if has_short_texts:
        adaptation = adapt_short_texts(state, samples, target, target_prior)
    elif scipy.sparse.issparse(source):
        adaptation = adapt_sparse(state, embeddings, samples, target, target_prior)
    else:
        adaptation = adapt_dense(
            state, embeddings, samples, target, allow_affine_correction, target_prior
        )

    logits = np.empty((len(unique_indices), class_count), np.float32)
    logits[is_training] = state.logits
    if not is_training.all():
        logits[~is_training] = state.build_predictor().logits(source[unique_indices[~is_training]])
    return EnsembleFit(state, adaptation, logits[inverse_indices], labels, representatives)


def predict_out_of_fold(fit: EnsembleFit, embeddings: Embeddings, source: Any) -> np.ndarray:
    """Return cross-validated logits [sample, class] for `source`, as another model's features.

    `fit` was fitted on `source` with `embeddings`. Its leave-one-out `source_logits` would leak the
    labels to that model: only a sample's label is missing from its logits, so equal samples with
    different labels get different logits.
    """
    labels = fit.labels
    logits = np.empty_like(fit.source_logits)
    one_hot = np.eye(logits.shape[1], dtype=np.float32)
    # Near-duplicates are in the same fold.
    folds = np.random.default_rng(0).permutation(len(labels))[fit.representatives] % FOLD_COUNT
    unique_indices = np.unique(fit.representatives)
    training_indices = unique_indices[_select_training_samples(labels[unique_indices])]
    for fold in np.unique(folds):
        indices = training_indices[folds[training_indices] != fold]
        state = fit_source_ensemble(embeddings, source[indices], one_hot[labels[indices]], seed=0)
        logits[folds == fold] = state.build_predictor().logits(source[folds == fold])
    return logits


def _select_training_samples(labels: np.ndarray) -> np.ndarray:
    """Return a mask [sample] of all samples, or of a subsample that includes every class."""
    is_selected = np.zeros(len(labels), bool)
    is_selected[subsample(np.arange(len(labels)), MAX_SAMPLE_COUNT)] = True
    for label in np.flatnonzero(np.bincount(labels, is_selected) < MIN_CLASS_SAMPLE_COUNT):
        is_selected[subsample(np.flatnonzero(labels == label), MIN_CLASS_SAMPLE_COUNT)] = True
    return is_selected


def find_near_duplicates(samples: Any, labels: np.ndarray) -> np.ndarray:
    """Return the index [sample] of the first of each sample's near-duplicates, or else its index.

    Near-duplicates are close in `samples` [sample, feature] and equal in `labels` [sample]. They
    defeat leave-one-out validation, since each one predicts the other's label, even a wrong one.
    """
    sample_count = len(labels)
    indices = np.arange(sample_count)
    blocks = _split_into_blocks(samples, indices, np.random.default_rng(0))
    left, right = np.hstack([block[_find_close_pairs(samples[block])] for block in blocks])
    agrees = labels[left] == labels[right]
    if not len(agrees) or agrees.mean() < MIN_DUPLICATE_LABEL_AGREEMENT:
        return indices
    graph = scipy.sparse.coo_matrix(
        (agrees[agrees], (left[agrees], right[agrees])), (sample_count, sample_count)
    )
    _, groups = scipy.sparse.csgraph.connected_components(graph, directed=False)
    _, first_indices, sizes = np.unique(groups, return_index=True, return_counts=True)
    is_small = sizes[groups] <= MAX_DUPLICATE_GROUP_FRACTION * np.bincount(labels)[labels]
    return np.where(is_small, first_indices[groups], indices)


def _split_into_blocks(
    samples: Any, indices: np.ndarray, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the leaves of a random projection tree, which rarely separates close samples."""
    if len(indices) <= DUPLICATE_BLOCK_SIZE:
        yield indices
        return
    projections = samples[indices] @ generator.normal(size=samples.shape[1]).astype(np.float32)
    for half in np.array_split(indices[np.argsort(projections, kind="stable")], 2):
        yield from _split_into_blocks(samples, half, generator)


def _find_close_pairs(samples: Any) -> np.ndarray:
    """Pair each sample with the neighbours before its last large gap in distance, as [2, pair]."""
    squared_distances = euclidean_distances(samples, squared=True)
    rounding_error = 1e-5 * squared_distances.mean()
    np.fill_diagonal(squared_distances, np.inf)
    count = min(DUPLICATE_NEIGHBOUR_COUNT, len(squared_distances) - 1)
    nearest = np.sort(np.partition(squared_distances, count, axis=1)[:, :count], axis=1)
    thresholds = DUPLICATE_DISTANCE_RATIO**2 * np.maximum(nearest[:, :-1], rounding_error)
    precedes_gap = thresholds < nearest[:, 1:]
    squared_radii = np.where(precedes_gap, nearest[:, :-1], -1).max(axis=1, initial=-1)
    return np.argwhere(squared_distances <= squared_radii[:, None]).T


def refit_on_selected_features(
    fit: EnsembleFit,
    source: np.ndarray,
    target: np.ndarray,
    seed: int,
    target_prior: np.ndarray | None,
) -> EnsembleFit:
    """Return an ensemble on only the informative features if it is better than `fit`, else `fit`.

    Many uninformative features degrade distances and principal components. `source` and `target`
    [sample, feature] are the dense inputs of `fit`. `seed` and `target_prior` are as in
    `fit_ensemble`.
    """
    feature_count = source.shape[1]
    class_count = fit.source_logits.shape[1]
    indices = subsample(np.unique(fit.representatives))
    selected = select_informative_features(source[indices], fit.labels[indices])
    if not 0 < len(selected) <= MAX_SELECTED_FRACTION * feature_count:
        return fit

    # It takes all features to distinguish an affine shift from a real change in a few of them.
    correction = fit.adaptation.affine_correction
    target = subsample(target)
    if correction:
        target = correction(target)
    refit = fit_ensemble(
        source[:, selected],
        fit.labels,
        target[:, selected],
        class_count,
        seed,
        allow_affine_correction=False,
        target_prior=target_prior,
    )
    gain = refit.stacking.initial_log_likelihood_gain - fit.stacking.initial_log_likelihood_gain
    # The selection used the labels, so it is charged the log of the number of such subsets.
    selection_penalty = math.log(math.comb(feature_count, len(selected)))
    if gain * len(fit.stacking.labels) < CHANCE_LOG_LIKELIHOOD_GAIN + selection_penalty:
        return fit

    selection_matrix = (np.arange(feature_count)[:, None] == selected).astype(np.float32)
    selection = Projection(selection_matrix, np.zeros(len(selected), np.float32))
    predictor = refit.classifier.prepend_map(selection)
    adaptation = replace(refit.adaptation, predictor=predictor)
    if correction:
        adaptation = replace(
            fit.adaptation,
            predictor=predictor.prepend_map(correction),
            target_weight=adaptation.target_weight,
            feature_mask=adaptation.feature_mask,
        )
    return replace(refit, adaptation=adaptation, feature_selection=selection)


def select_informative_features(samples: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the indices of the features of `samples` whose mean or scale depends on `labels`.

    Each test is a one-way analysis of variance with a χ² approximation: one on the values, and one
    on their absolute deviations from the overall mean.
    """
    feature_count = samples.shape[1]
    one_hot_labels = (labels[:, None] == np.unique(labels)).astype(np.float32)
    degrees_of_freedom = one_hot_labels.shape[1] - 1
    centred = samples - samples.mean(axis=0)
    is_informative = np.zeros(feature_count, bool)
    for values in (centred, np.abs(centred)):
        class_offsets = compute_class_means(values, one_hot_labels) - values.mean(axis=0)
        between_class_squares = one_hot_labels.sum(axis=0) @ np.square(class_offsets)
        statistics = between_class_squares / (values.var(axis=0) + 1e-6)
        p_values = scipy.special.chdtrc(degrees_of_freedom, statistics)
        is_informative |= p_values < EXPECTED_FALSE_POSITIVE_COUNT / feature_count
    return np.flatnonzero(is_informative)


def describe_ensemble_fit(fit: EnsembleFit) -> list[str]:
    """Return sentences that tell a user what `fit` chose, and why."""
    adaptation = fit.adaptation
    ranked = sorted(fit.stacking.compute_relative_weights().items(), key=lambda item: -item[1])
    weights = ", ".join(f"{name} {weight:.0%}" for name, weight in ranked)
    sentences = [f"The models were weighted by leave-one-out validation on the source: {weights}."]
    if fit.confidence_scale < 0.5:
        sentences.append(
            "No model predicted the labels clearly better than chance, so the predictions are "
            "unreliable."
        )
    if fit.feature_selection:
        feature_count, selected_count = fit.feature_selection.directions.shape
        sentences.append(
            f"The models use only {selected_count} of the {feature_count:,} features, which "
            "predicted the labels better than all of them."
        )
    if fit.duplicate_count:
        sentences.append(
            f"{fit.duplicate_count:,} source rows are near-duplicates of other rows. Each group "
            "was counted once."
        )
    if adaptation.affine_correction:
        before = math.exp(adaptation.shift_score)
        after = math.exp(adaptation.residual_shift_score)
        sentences.append(
            "The target's features were shifted and rescaled to match the source's. That reduced "
            f"the distance from its rows to the nearest source rows from {before:.2f} to "
            f"{after:.2f} times the typical distance within the source."
        )
    if adaptation.feature_mask:
        sentences.append(
            "Features that lie far outside the source's range in the target, and do not predict "
            f"the source's labels, are ignored: {np.sum(adaptation.feature_mask.gain == 0):,}."
        )
    if adaptation.target_weight:
        sentences.append(
            "The target differs from the source in more than its class proportions, so models "
            f"self-trained on the target have {adaptation.target_weight:.0%} of the weight."
        )
    else:
        sentences.append(
            "No model was self-trained on the target, as there was no evidence that it would help."
        )
    return sentences
