"""A class prior that the user gives for the target: its validation, and matching a model to it."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from wudabench.ensemble.predictor import MIN_PROBABILITY
from wudabench.errors import UserError, make_unknown_name_error
from wudabench.estimator.model import EncodedData, FitResult
from wudabench.io.loader import match_classes
from wudabench.preprocessing.features import subsample

# The fractions' sum may differ from 1 by this much, as with 0.33 for each of three classes.
SUM_TOLERANCE = 0.021
# A message lists this many classes, at most.
MAX_LISTED_CLASS_COUNT = 10


def resolve_target_prior(
    fractions: Mapping[Any, float] | list[tuple[str, float]] | None,
    encoded: EncodedData,
    parameter_name: str,
) -> np.ndarray | None:
    """Validate `fractions`, and return them as a prior [class] over the classes of `encoded`.

    Classes that are not named share the remainder, in proportion to their counts in the source.
    Errors name `parameter_name`. The result is None if `fractions` is.
    """
    if fractions is None:
        return None
    items = list(fractions.items()) if hasattr(fractions, "items") else fractions
    is_pair_list = isinstance(items, list) and all(
        isinstance(item, tuple) and len(item) == 2 for item in items
    )
    if not is_pair_list or not items:
        raise UserError(f"{parameter_name} must map classes to fractions, got {fractions!r}")
    prior = np.full(len(encoded.classes), np.nan)
    for label, fraction in items:
        index = _find_class_index(label, encoded.classes, parameter_name)
        if not (isinstance(fraction, Real) and 0 <= float(fraction) <= 1):
            raise UserError(
                f"{parameter_name} needs a fraction from 0 to 1 for {label!r}, got {fraction!r}"
            )
        if not np.isnan(prior[index]):
            raise UserError(f"{parameter_name} names the class {label!r} twice")
        prior[index] = fraction

    is_unnamed = np.isnan(prior)
    total = np.nansum(prior)
    if total > 1 + SUM_TOLERANCE or (total < 1 - SUM_TOLERANCE and not is_unnamed.any()):
        raise UserError(f"the fractions in {parameter_name} must sum to 1, got {total:g}")
    counts = np.bincount(encoded.labels)[is_unnamed]
    prior[is_unnamed] = max(0, 1 - total) * counts / counts.sum()
    return (prior / prior.sum()).astype(np.float32)


def _find_class_index(label: Any, classes: np.ndarray, parameter_name: str) -> int:
    """Return the index of `label` in `classes`, in any spelling that a file's label may have."""
    if label in classes.tolist():
        return classes.tolist().index(label)
    names = [str(name) for name in classes]
    try:
        return names.index(match_classes(np.array([str(label)]), names, parameter_name)[0])
    except UserError:
        raise make_unknown_name_error(f"class in {parameter_name}:", str(label), names) from None


def apply_target_prior(result: FitResult, target: Any, prior: np.ndarray) -> FitResult:
    """Return `result` with class weights that match its predictions on `target` to `prior`."""
    probabilities = result.model.predict_proba_encoded(subsample(target))
    model = replace(result.model, class_weights=fit_class_weights(probabilities, prior))
    reason = (
        "The predictions were matched to the given class prior of the target: "
        f"{format_prior(model.classes, prior)}."
    )
    return replace(result, model=model, reasons=[*result.reasons, reason])


def fit_class_weights(probabilities: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the weights [class] on `probabilities` [sample, class] that make their mean `prior`.

    The log weights minimise the convex dual of that constraint. A sample's class proportions differ
    from the prior by chance, so a ridge penalty relaxes the constraint by the sampling variance.
    """
    is_present = prior > 0
    fractions = prior[is_present].astype(float)
    logits = np.log(probabilities[:, is_present].astype(float) + MIN_PROBABILITY)
    variances = fractions * (1 - fractions) / len(logits)

    def compute_loss_and_gradient(bias: np.ndarray) -> tuple[float, np.ndarray]:
        normalisers = scipy.special.logsumexp(logits + bias, axis=1, keepdims=True)
        mean_probabilities = np.exp(logits + bias - normalisers).mean(axis=0)
        loss = normalisers.mean() - fractions @ bias + variances @ bias**2 / 2
        return loss, mean_probabilities - fractions + variances * bias

    bias = scipy.optimize.minimize(
        compute_loss_and_gradient, np.zeros(len(fractions)), jac=True, method="L-BFGS-B"
    ).x
    weights = np.zeros(len(prior))
    weights[is_present] = scipy.special.softmax(bias)
    return weights


def describe_assumed_prior(classes: np.ndarray, prior: np.ndarray) -> str:
    """Return a sentence that says that `prior` [class] was assumed for the target."""
    return (
        "The target's class prior could not be estimated, so it was assumed to be "
        f"{format_prior(classes, prior)}. If you know it, give --target-prior CLASS=FRACTION,… "
        "(in Python, `target_prior`)."
    )


def format_prior(classes: np.ndarray, prior: np.ndarray) -> str:
    """Return the most frequent of `classes` with their percentages in `prior` [class]."""
    order = np.argsort(-prior, kind="stable")
    parts = [f"{classes[index]} {prior[index]:.0%}" for index in order[:MAX_LISTED_CLASS_COUNT]]
    if len(order) > len(parts):
        parts.append(f"the other classes {prior[order[len(parts) :]].sum():.0%}")
    return ", ".join(parts)
