"""Stacking (Wolpert 1992) on the source, with a label-noise transition matrix.

With leave-one-out scores s_e(x) from each base estimator e, the model of a noisy label is

    P(class c | x) = softmax(Σ_e w_e s_e(x) + b)[c]
    P(label l | x) = Σ_c P(class c | x) T[c, l]

`fit_stacking_weights` fits w, b and the transition matrix T to the noisy labels.
`refine_soft_labels` alternates that with refitting the base estimators to the class posteriors.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.special

from wudabench.ensemble.estimators import (
    BaseEstimator,
    BayesianRidgeScorer,
    KNeighborsScorer,
    NearestCentroidScorer,
    RandomForestScorer,
    fit_nystroem,
)
from wudabench.ensemble.predictor import (
    EnsemblePredictor,
    FeatureMap,
    L2Normalizer,
    Projection,
    make_constant_predictor,
    softmax,
)
from wudabench.preprocessing.features import (
    compute_principal_components,
    compute_token_components,
    subsample,
)

# The base estimators' names, which `describe_ensemble_fit` shows to users.
LINEAR_RIDGE = "linear ridge regression"
KERNEL_RIDGE = "kernel ridge regression"
NEAREST_CENTROID = "nearest centroid"
NEAREST_NEIGHBOURS = "nearest neighbours"
RANDOM_FOREST = "random forest"
SELECTED_FOREST = "random forest on selected features"

# The number of principal components for linear ridge regression.
PRINCIPAL_COMPONENT_COUNT = 400
# The number of principal components for nearest centroid and nearest neighbours.
COSINE_COMPONENT_COUNT = 128
# The constant feature that is appended to those components before L2 normalisation.
COSINE_CONSTANT_FEATURE = 2

# The mode of the weak prior on the logits' standard deviation.
DEFAULT_LOGIT_STD = 2.5
# The upper bound on that mode, where it is estimated from the scores.
MAX_LOGIT_STD = 4.0
# The precision of that prior on a log scale, in units of √(sample count).
LOGIT_STD_PRECISION = 1.0
# The precision of the Gaussian prior on the stacking weights.
WEIGHT_PRECISION = 1.0
# The precision of the Gaussian prior on the logit of the noise rate.
NOISE_LOGIT_PRECISION = 0.2
# The total pseudo-count of the Dirichlet prior that shrinks T towards symmetric noise.
TRANSITION_PSEUDO_COUNT = 40
# The number of EM iterations for the transition matrix.
TRANSITION_EM_ITERATIONS = 10
# Stacking subsamples to this many scores (samples × classes) per estimator, to bound its time.
MAX_STACKING_SCORE_COUNT = 300_000
# That subsample is never smaller than this.
MIN_STACKING_SAMPLE_COUNT = 2000

# The number of rounds in `refine_soft_labels`, at most.
MAX_REFINEMENT_ROUNDS = 10
# Refinement stops when the log-likelihood improves by less than this, in nats per sample.
REFINEMENT_TOLERANCE = 1e-3
# Scales the logits so that soft labels stay near the noisy ones, or each round would smooth more.
REFINEMENT_LOGIT_SCALE = 0.6
# An estimator with a smaller relative weight is dropped, as not worth its prediction time.
MIN_RELATIVE_WEIGHT = 0.05
# Above this relative weight of the forest, a second one is grown on its important features.
DOMINANT_FOREST_WEIGHT = 0.5


@dataclass(frozen=True)
class Embeddings:
    """Unsupervised feature maps, fitted on both domains."""

    # Onto the principal components.
    principal: Projection
    # For cosine similarity: the leading components, half whitened, at unit norm. Classes are
    # compact there. It is empty for sparse samples, which already have unit norm.
    cosine: tuple[FeatureMap, ...]


def fit_embeddings(source: Any, target: Any) -> Embeddings:
    """Fit the embeddings on `source` and `target` [sample, feature], both dense or both sparse."""
    if scipy.sparse.issparse(source):
        directions = compute_token_components(source, target)
        origin = np.zeros(directions.shape[1], np.float32)
        return Embeddings(Projection(directions, origin), ())
    domains = (subsample(source), subsample(target))
    pooled = np.concatenate([samples - samples.mean(axis=0) for samples in domains])
    directions = compute_principal_components(pooled, PRINCIPAL_COMPONENT_COUNT)
    leading = directions[:, :COSINE_COMPONENT_COUNT]
    stds = (pooled @ leading).std(axis=0) + 1e-9
    # Full whitening would have the exponent −1.
    scales = (stds + 0.05 * stds.mean()) ** -0.5
    half_whitened = leading * scales / np.sqrt(np.square(stds * scales).mean())
    source_mean = source.mean(axis=0)
    normalizer = L2Normalizer(np.array(COSINE_CONSTANT_FEATURE, np.float32))
    return Embeddings(
        principal=Projection(directions, source_mean @ directions),
        cosine=(Projection(half_whitened, source_mean @ half_whitened), normalizer),
    )


@dataclass(frozen=True)
class StackingParameters:
    """The level-1 model: P(label | x) = softmax(weights · scores + bias) @ transition."""

    # [estimator]
    weights: np.ndarray
    # [class]
    bias: np.ndarray
    # The transition matrix [true class, noisy label], whose rows sum to 1.
    transition: np.ndarray

    def logits(self, scores: np.ndarray) -> np.ndarray:
        """Combine `scores` [estimator, sample, class] into true-class logits [sample, class]."""
        return np.tensordot(self.weights, scores, 1) + self.bias

    def compute_posteriors(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return P(class | x, label) by Bayes' rule, from `logits` and noisy `labels` [sample]."""
        joint = self._compute_joint(logits, labels)
        return joint / joint.sum(axis=1, keepdims=True)

    def compute_log_likelihood(self, logits: np.ndarray, labels: np.ndarray) -> float:
        """Return the mean log P(label | x) of noisy `labels`, from `logits` [sample, class]."""
        return float(np.log(self._compute_joint(logits, labels).sum(axis=1)).mean())

    def _compute_joint(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return P(class, label | x) [sample, class]."""
        return softmax(logits) * self.transition.T[labels]


def compute_logit_std(scores: np.ndarray) -> float:
    """Return the standard deviation over samples of `scores` [sample, class], averaged by class.

    Each sample's mean is subtracted first, since softmax ignores it.
    """
    return float((scores - scores.mean(axis=1, keepdims=True)).std(axis=0).mean() + 1e-9)


def fit_stacking_weights(
    scores: np.ndarray, labels: np.ndarray, previous_transition: np.ndarray | None = None
) -> StackingParameters:
    """Fit the weights with a scalar noise rate by L-BFGS, then the full transition matrix by EM.

    Args:
        scores: Leave-one-out scores [estimator, sample, class].
        labels: The noisy labels [sample].
        previous_transition: A transition matrix whose off-diagonal proportions hold while the
            weights are fitted. By default the noise is symmetric in that step.
    """
    class_count = scores.shape[2]
    log_label_counts = np.log(np.bincount(labels, minlength=class_count) + 1, dtype=np.float32)
    max_sample_count = max(MAX_STACKING_SCORE_COUNT // class_count, MIN_STACKING_SAMPLE_COUNT)
    indices = subsample(np.arange(len(labels)), max_sample_count)
    scores = scores[:, indices]
    labels = labels[indices]
    scores = scores - scores.mean(axis=2, keepdims=True)
    stds = np.array([compute_logit_std(member) for member in scores], np.float32)

    # A flip matrix is P(label | class, the label is wrong): its diagonal is zero.
    symmetric_flips = (1 - np.eye(class_count)) / (class_count - 1)
    flips = symmetric_flips
    if previous_transition is not None:
        off_diagonal = previous_transition * (symmetric_flips > 0)
        flips = off_diagonal / off_diagonal.sum(axis=1, keepdims=True)

    weights, bias_weight, noise_rate = _maximise_posterior(
        scores / stds[:, None, None], log_label_counts, labels, flips
    )
    weights = (weights / stds).astype(np.float32)
    bias = (bias_weight * log_label_counts).astype(np.float32)
    no_flips = (1 - noise_rate) * np.eye(class_count)
    transition = _estimate_transition_em(
        softmax(np.tensordot(weights, scores, 1) + bias),
        labels,
        initial_transition=no_flips + noise_rate * flips,
        prior_transition=no_flips + noise_rate * symmetric_flips,
    )
    return StackingParameters(weights, bias, transition.astype(np.float32))


def _maximise_posterior(
    scores: np.ndarray, log_label_counts: np.ndarray, labels: np.ndarray, flips: np.ndarray
) -> tuple[np.ndarray, float, float]:
    """Return the MAP stacking weights, weight on `log_label_counts`, and noise rate ρ.

    The transition matrix is (1 − ρ) I + ρ `flips`. `scores` have unit standard deviation. Class
    overlap and label noise explain the labels almost equally well, so a weak log-normal prior on
    the logits' standard deviation separates them.
    """
    estimator_count, sample_count, class_count = scores.shape
    centred = (scores - scores.mean(axis=1, keepdims=True)).reshape(estimator_count, -1)
    covariance = centred @ centred.T / (sample_count * class_count)
    std_precision = LOGIT_STD_PRECISION * sample_count**0.5
    expected_std = _estimate_logit_std(scores[0]) if estimator_count == 1 else DEFAULT_LOGIT_STD
    bias_regressor = np.tile(log_label_counts - log_label_counts.mean(), sample_count)
    regressors = np.vstack([scores.reshape(estimator_count, -1), bias_regressor])
    flip_probabilities = flips.T[labels].astype(np.float32)
    # At this rate, symmetric noise makes the label independent of the class.
    max_noise_rate = 1 - 1 / class_count
    at_label = (np.arange(sample_count), labels)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """`parameters` are the stacking weights, the bias weight and the noise rate's logit."""
        weights = parameters[:-1]
        noise_logit = parameters[-1]
        noise_fraction = scipy.special.expit(noise_logit)
        noise_rate = max_noise_rate * noise_fraction

        # The likelihood of each label, and the gradient of its negative log.
        logits = (weights.astype(np.float32) @ regressors).reshape(sample_count, class_count)
        probabilities = softmax(logits)
        flipped_joint = probabilities * flip_probabilities
        if_flipped = flipped_joint.sum(axis=1, dtype=float)
        if_clean = probabilities[at_label]
        likelihood = noise_rate * if_flipped + (1 - noise_rate) * if_clean
        flipped_scale = (noise_rate / likelihood).astype(np.float32)[:, None]
        logit_gradient = probabilities - flipped_joint * flipped_scale
        logit_gradient[at_label] -= (1 - noise_rate) * if_clean / likelihood
        rate_gradient = ((if_clean - if_flipped) / likelihood).sum()

        # The priors.
        weighted_covariance = covariance @ weights[:-1]
        logit_variance = weights[:-1] @ weighted_covariance + 1e-9
        log_std_ratio = np.log(logit_variance) / 2 - np.log(expected_std)
        penalty = std_precision * log_std_ratio**2 + WEIGHT_PRECISION * weights @ weights
        penalty += NOISE_LOGIT_PRECISION * noise_logit**2

        weight_gradient = regressors @ logit_gradient.ravel() + WEIGHT_PRECISION * weights
        weight_gradient[:-1] += std_precision * log_std_ratio * weighted_covariance / logit_variance
        noise_gradient = noise_rate * (1 - noise_fraction) * rate_gradient
        noise_gradient += NOISE_LOGIT_PRECISION * noise_logit
        return penalty / 2 - np.log(likelihood).sum(), np.r_[weight_gradient, noise_gradient]

    initial = np.r_[np.full(estimator_count, expected_std / estimator_count), 0, 0]
    bounds = [(0, None)] * estimator_count + [(None, None), (-12, 3)]
    options = {"maxiter": 40, "ftol": 1e-5}
    optimum = scipy.optimize.minimize(
        compute_loss_and_gradient, initial, jac=True, bounds=bounds, options=options
    ).x
    return optimum[:-2], optimum[-2], max_noise_rate * scipy.special.expit(optimum[-1])


def _estimate_logit_std(scores: np.ndarray) -> float:
    """Return the logit scale that the separation of standardised `scores` [sample, class] implies.

    The top scores and the others are modelled as two Gaussians of equal variance. The slope of
    their log odds is the difference of the means over that variance, as in discriminant analysis.
    """
    class_count = scores.shape[1]
    is_top = np.eye(class_count, dtype=bool)[scores.argmax(axis=1)]
    top = scores[is_top]
    others = scores[~is_top]
    pooled_variance = (top.var() * top.size + others.var() * others.size) / scores.size + 1e-9
    slope = (top.mean() - others.mean()) / pooled_variance * (1 - 1 / class_count)
    return float(np.clip(0.7 * slope, DEFAULT_LOGIT_STD, MAX_LOGIT_STD))


def _estimate_transition_em(
    probabilities: np.ndarray,
    labels: np.ndarray,
    initial_transition: np.ndarray,
    prior_transition: np.ndarray,
) -> np.ndarray:
    """Estimate the transition matrix by EM, with the class `probabilities` [sample, class] fixed.

    This is the update of Dawid and Skene (1979) for one annotator, with each sample's
    `probabilities` as its class prior and pseudo-counts in proportion to `prior_transition`.
    """
    class_count = probabilities.shape[1]
    one_hot_labels = scipy.sparse.eye(class_count, format="csr")[labels]
    pseudo_counts = TRANSITION_PSEUDO_COUNT / class_count * prior_transition
    transition = initial_transition
    for _ in range(TRANSITION_EM_ITERATIONS):
        # E-step: the posterior of each sample's true class.
        joint = probabilities * transition.T[labels]
        posteriors = joint / joint.sum(axis=1, keepdims=True)
        # M-step: the expected counts of (class, label), normalised by class.
        counts = posteriors.T @ one_hot_labels
        counts += pseudo_counts
        transition = counts / counts.sum(axis=1, keepdims=True)
    return transition


@dataclass(frozen=True)
class StackingState:
    """The ensemble after one round of fitting on the source."""

    estimators: Mapping[str, BaseEstimator]
    # The estimators that are in use, in the order of `scores` and `parameters.weights`.
    active_names: tuple[str, ...]
    # The noisy labels [sample].
    labels: np.ndarray
    # The labels to which the estimators are fitted [sample, class].
    soft_labels: np.ndarray
    # The leave-one-out scores [active estimator, sample, class].
    scores: np.ndarray
    parameters: StackingParameters
    # The first round's `log_likelihood_gain`. Later ones are inflated by label leakage: a sample's
    # label affects its neighbours' soft labels, and so its leave-one-out scores.
    initial_log_likelihood_gain: float = 0

    @cached_property
    def logits(self) -> np.ndarray:
        """The leave-one-out logits [sample, class]."""
        return self.parameters.logits(self.scores)

    @cached_property
    def posteriors(self) -> np.ndarray:
        """P(class | x, label) [sample, class]."""
        return self.parameters.compute_posteriors(self.logits, self.labels)

    @cached_property
    def log_likelihood_gain(self) -> float:
        """The labels' log-likelihood minus that under their frequencies, in nats per sample."""
        frequencies = np.bincount(self.labels)[self.labels] / len(self.labels)
        log_likelihood = self.parameters.compute_log_likelihood(self.logits, self.labels)
        return log_likelihood - np.log(frequencies).mean()

    @property
    def weights(self) -> dict[str, float]:
        """Each estimator's stacking weight, which is 0 for an inactive one."""
        active_weights = dict(zip(self.active_names, self.parameters.weights))
        return dict.fromkeys(self.estimators, 0.0) | active_weights

    def compute_relative_weights(self) -> dict[str, float]:
        """Return each estimator's weight on its standardised scores, normalised to sum to 1."""
        sizes = self.parameters.weights * [compute_logit_std(scores) for scores in self.scores]
        fractions = (sizes / (sizes.sum() + 1e-12)).tolist()
        return dict.fromkeys(self.estimators, 0.0) | dict(zip(self.active_names, fractions))

    def build_term(self, name: str) -> EnsemblePredictor:
        """Return the predictor of the estimator `name`, times its stacking weight."""
        estimator = self.estimators[name]
        coefficients = estimator.compute_coefficients(self.soft_labels)
        return (
            EnsemblePredictor.from_term(estimator.feature_maps, coefficients) * self.weights[name]
        )

    def build_predictor(self) -> EnsemblePredictor:
        """Return the ensemble's predictor for new source samples."""
        terms = map(self.build_term, self.active_names)
        return sum(terms, make_constant_predictor(self.parameters.bias))

    def refit(
        self, relative_weights: Mapping[str, float], soft_labels: np.ndarray
    ) -> "StackingState":
        """Refit the estimators named in `relative_weights` to `soft_labels` [sample, class].

        The relative weights stay fixed. Their common scale, the bias and the noise are refitted.
        """
        names = tuple(relative_weights)
        scores = np.stack(
            [self.estimators[name].predict_leave_one_out(soft_labels) for name in names]
        )
        weights = np.array(
            [relative_weights[name] / compute_logit_std(s) for name, s in zip(names, scores)],
            np.float32,
        )
        combined_scores = np.tensordot(weights, scores, 1)[None]
        parameters = fit_stacking_weights(combined_scores, self.labels, self.parameters.transition)
        parameters = replace(parameters, weights=parameters.weights * weights)
        return replace(
            self, active_names=names, soft_labels=soft_labels, scores=scores, parameters=parameters
        )

    def refine_once(self, relative_weights: Mapping[str, float]) -> "StackingState":
        """Refit the estimators named in `relative_weights` to the tempered class posteriors."""
        logits = REFINEMENT_LOGIT_SCALE * self.logits
        return self.refit(relative_weights, self.parameters.compute_posteriors(logits, self.labels))


def fit_source_ensemble(
    embeddings: Embeddings,
    samples: Any,
    one_hot_labels: np.ndarray,
    seed: int,
    has_short_texts: bool = False,
) -> StackingState:
    """Construct the base estimators and stack them.

    Args:
        embeddings: The result of `fit_embeddings`.
        samples: Source samples [sample, feature]. Sparse ones get only the two linear estimators.
        one_hot_labels: The noisy labels [sample, class].
        seed: The random state of the forests.
        has_short_texts: Whether sparse samples also get a forest. Single tokens decide a short
            text's class, and the linear estimators dilute them.
    """
    estimators: dict[str, BaseEstimator] = {
        LINEAR_RIDGE: BayesianRidgeScorer((embeddings.principal,), samples, one_hot_labels),
        NEAREST_CENTROID: NearestCentroidScorer(embeddings.cosine, samples),
    }
    if has_short_texts:
        estimators[RANDOM_FOREST] = RandomForestScorer(samples, one_hot_labels, seed)
    if scipy.sparse.issparse(samples):
        return refine_soft_labels(estimators, one_hot_labels)
    forest = RandomForestScorer(samples, one_hot_labels, seed)
    estimators[NEAREST_NEIGHBOURS] = KNeighborsScorer(embeddings.cosine, samples)
    estimators[KERNEL_RIDGE] = BayesianRidgeScorer(fit_nystroem(samples), samples, one_hot_labels)
    estimators[RANDOM_FOREST] = forest
    state = refine_soft_labels(estimators, one_hot_labels)
    # Where the forest dominates, it is mostly because it can ignore uninformative features.
    if state.compute_relative_weights()[RANDOM_FOREST] > DOMINANT_FOREST_WEIGHT:
        feature_indices = forest.select_important_features()
        if len(feature_indices):
            second_forest = RandomForestScorer(samples, one_hot_labels, seed, feature_indices)
            return refine_soft_labels(estimators | {SELECTED_FOREST: second_forest}, one_hot_labels)
    return state


def refine_soft_labels(
    estimators: Mapping[str, BaseEstimator], one_hot_labels: np.ndarray
) -> StackingState:
    """Stack `estimators` on `one_hot_labels` [sample, class], then refit them to the posteriors.

    Refitting repeats while it improves the log-likelihood of the noisy labels.
    """
    labels = one_hot_labels.argmax(axis=1)
    scores = np.stack(
        [estimator.predict_leave_one_out(one_hot_labels) for estimator in estimators.values()]
    )
    parameters = fit_stacking_weights(scores, labels)
    state = StackingState(estimators, tuple(estimators), labels, one_hot_labels, scores, parameters)
    state = replace(state, initial_log_likelihood_gain=state.log_likelihood_gain)
    # The relative weights stay those of the first round, the only one without label leakage.
    relative_weights = {
        name: weight
        for name, weight in state.compute_relative_weights().items()
        if weight >= MIN_RELATIVE_WEIGHT
    }
    if not relative_weights:
        return state
    return refine_until_converged(state.refit(relative_weights, one_hot_labels), relative_weights)


def refine_until_converged(
    state: StackingState, relative_weights: Mapping[str, float]
) -> StackingState:
    """Refine `state` with fixed `relative_weights` while the log-likelihood improves."""
    for _ in range(MAX_REFINEMENT_ROUNDS - 1):
        candidate = state.refine_once(relative_weights)
        if candidate.log_likelihood_gain < state.log_likelihood_gain + REFINEMENT_TOLERANCE:
            break
        state = candidate
    return state
