"""Fitting the stacked ensemble on a user's data: alone, or beside a network for images."""

from dataclasses import replace

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from wudabench.ensemble.covariate_shift import (
    MIN_SHIFT_SCORE,
    SHIFT_SOURCE_SAMPLE_COUNT,
    SHIFT_TARGET_SAMPLE_COUNT,
    KnnShiftScore,
)
from wudabench.ensemble.distillation import remove_training_samples
from wudabench.ensemble.fit import (
    EnsembleFit,
    describe_ensemble_fit,
    fit_ensemble,
    refit_on_selected_features,
)
from wudabench.ensemble.predictor import AffineMap, EnsemblePredictor
from wudabench.ensemble.text_adaptation import are_short_texts
from wudabench.estimator.defaults import AUTO
from wudabench.estimator.model import EncodedData, FitResult, FittedModel, average_probabilities
from wudabench.estimator.target_prior import describe_assumed_prior
from wudabench.methods.model_spec import ModelSpec
from wudabench.preprocessing.features import (
    compute_gradient_histograms,
    fit_standardisation,
    subsample,
)

# The method's name in report.html.
ENSEMBLE_LABEL = "A stacked ensemble"
# Lower bound of the factor on the logits. A factor of zero would lose the order of the classes.
MIN_CONFIDENCE_SCALE = 0.01


def fit_encoded_ensemble(
    encoded: EncodedData,
    seed: int,
    select_features: bool = True,
    target_prior: np.ndarray | None = None,
) -> EnsembleFit:
    """Fit the ensemble on `encoded` with `seed`.

    With `select_features`, it may be refitted on the informative features of a dense input.
    `target_prior` [class] is the target's class prior, if it is known.
    """
    source, target = encoded.source, encoded.target
    # The forest uses every core. BLAS threads gain little, and stall when other programs are busy.
    with joblib.parallel_config("threading", n_jobs=-1), threadpool_limits(1, user_api="blas"):
        ensemble_fit = fit_ensemble(
            source,
            encoded.labels,
            target,
            len(encoded.classes),
            seed,
            target_prior=target_prior,
            has_short_texts=are_short_texts(source, target),
        )
        if select_features and isinstance(source, np.ndarray):
            return refit_on_selected_features(ensemble_fit, source, target, seed, target_prior)
        return ensemble_fit


def fit_ensemble_classifier(encoded: EncodedData, seed: int) -> EnsemblePredictor:
    """Return a predictor for the target of `encoded`. It holds training samples: do not save it."""
    return _apply_confidence_scale(fit_encoded_ensemble(encoded, seed))


def fit_ensemble_model(
    encoded: EncodedData, seed: int, target_prior: np.ndarray | None
) -> FitResult:
    """Fit a model that has only the ensemble, on `encoded` with `seed` and `target_prior`."""
    ensemble_fit = fit_encoded_ensemble(encoded, seed, target_prior=target_prior)
    reasons = describe_ensemble_fit(ensemble_fit)
    assumed_prior = ensemble_fit.adaptation.assumed_prior
    if target_prior is None and assumed_prior is not None:
        reasons.append(describe_assumed_prior(encoded.classes, assumed_prior))
    predictor = _make_shareable(_apply_confidence_scale(ensemble_fit), encoded.target)
    spec = ModelSpec(
        method=AUTO,
        user_class_identities=[],
        init_args={},
        settings={},
        input_shape=encoded.source.shape[1:],
    )
    return FitResult(
        FittedModel(encoded.classes, encoded.encoder, spec, None, predictor),
        ENSEMBLE_LABEL,
        reasons,
        ensemble_fit.source_predictor.probabilities,
        ensemble_fit.compute_source_posteriors,
    )


def add_histogram_ensemble(network_result: FitResult, encoded: EncodedData, seed: int) -> FitResult:
    """Average `network_result` with an ensemble on the gradient histograms of `encoded`'s images.

    That ensemble needs few images and tolerates label shift, but does not transfer to images of
    another appearance. It is therefore added only if no covariate shift is detected.
    """
    source_sample = subsample(encoded.source, SHIFT_SOURCE_SAMPLE_COUNT)
    target_sample = subsample(encoded.target, SHIFT_TARGET_SAMPLE_COUNT)
    source_histograms = compute_gradient_histograms(source_sample)
    target_histograms = compute_gradient_histograms(target_sample)
    standardise = AffineMap(*fit_standardisation(source_histograms, target_histograms))
    compute_shift_score = KnnShiftScore(standardise(source_histograms))
    if compute_shift_score(standardise(target_histograms)) > MIN_SHIFT_SCORE:
        reason = "The target's images differ from the source's, so only an adapted network is used."
        return replace(network_result, reasons=[reason])

    def extract_features(images: np.ndarray) -> np.ndarray:
        return standardise(compute_gradient_histograms(images))

    features = replace(
        encoded,
        source=extract_features(encoded.source),
        target=extract_features(subsample(encoded.target)),
    )
    ensemble_fit = fit_encoded_ensemble(features, seed, select_features=False)
    source_predictor = ensemble_fit.source_predictor

    def predict_source_proba(images: np.ndarray) -> np.ndarray:
        return average_probabilities(
            network_result.predict_source_proba(images),
            source_predictor.probabilities(extract_features(images)),
        )

    predictor = _make_shareable(ensemble_fit.classifier, features.target).prepend_map(standardise)
    reason = (
        "The target's images resemble the source's, so the network is averaged with an ensemble "
        "on their gradient histograms."
    )
    return FitResult(
        replace(network_result.model, ensemble=predictor),
        f"{network_result.method_label}, with a stacked ensemble,",
        [reason, *describe_ensemble_fit(ensemble_fit)],
        predict_source_proba,
        ensemble_fit.compute_source_posteriors,
    )


def _apply_confidence_scale(ensemble_fit: EnsembleFit) -> EnsemblePredictor:
    """Return the target's predictor, with its logits shrunk if it is barely better than chance."""
    return ensemble_fit.classifier * max(ensemble_fit.confidence_scale, MIN_CONFIDENCE_SCALE)


def _make_shareable(predictor: EnsemblePredictor, target: np.ndarray) -> EnsemblePredictor:
    """Return an approximation of `predictor` that holds no training sample."""
    with threadpool_limits(1, user_api="blas"):
        return remove_training_samples(predictor, target)
