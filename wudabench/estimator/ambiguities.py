"""Checks for inputs that have two interpretations, between which only the user can decide.

A column may be in another unit in the target, and a numeric label may be a quantity.
"""

__lazy_modules__ = ["scipy.stats"]

import logging
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from wudabench.errors import UserError
from wudabench.estimator.ensemble_fit import fit_ensemble_classifier
from wudabench.estimator.model import EncodedData
from wudabench.io.parsing import find_columns
from wudabench.preprocessing.features import subsample

log = logging.getLogger("wudabench")
# Samples per domain in the trial fits that compare two interpretations of a column's unit.
TRIAL_SAMPLE_COUNT = 1500
# Above this `_measure_disagreement`, two interpretations differ materially.
MAX_DISAGREEMENT = 0.05
# Numeric labels are examined if they have more distinct values than this.
MAX_OBVIOUS_CLASS_COUNT = 15
# Significance level, before Bonferroni correction, of a feature's trend with a numeric label.
MAX_TREND_P_VALUE = 1e-6
# A label is a quantity if more than this fraction of its distinct values are not integers.
MAX_NON_INTEGER_FRACTION = 0.25

type Encode = Callable[[Any, np.ndarray, Any, Mapping[str, float]], EncodedData]


def resolve_units(
    encoded: EncodedData, source: Any, target: Any, scale: Mapping[str, float], encode: Encode
) -> EncodedData:
    """Return the encoding to train on, after testing the columns that may be in another unit.

    Args:
        encoded: The result of encoding `source` and `target` with `scale`.
        source: Raw source inputs.
        target: Raw target inputs.
        scale: The user's unit conversion factors, by column.
        encode: Encodes a source, its labels and a target with given factors.

    Raises:
        UserError: A column may be in another unit, and the predictions depend on it.
    """
    candidates = encoded.encoder.unit_candidates
    if not candidates:
        return encoded
    shift_factors = encoded.encoder.shift_factors
    converted_scale = {**scale, **candidates, **shift_factors}
    indices = subsample(np.arange(len(encoded.labels)), TRIAL_SAMPLE_COUNT)
    trial_source = _take_samples(source, indices)
    trial_labels = encoded.labels[indices]
    trial_target = _take_samples(target, subsample(np.arange(len(target)), TRIAL_SAMPLE_COUNT))

    def predict_trial(target_inputs: Any, factors: Mapping[str, float]) -> np.ndarray:
        trial = encode(trial_source, trial_labels, target_inputs, factors)
        return fit_ensemble_classifier(trial, seed=0).probabilities(trial.target)

    with _suppress_warnings():
        converted = predict_trial(trial_target, converted_scale)
        disagreement = _measure_disagreement(converted, predict_trial(trial_target, scale))
        if disagreement <= MAX_DISAGREEMENT:
            return encoded
        if not shift_factors:
            # An uninformative column is converted whatever its unit, as its offset would only
            # distort distances. Permuting it shows whether it is informative.
            permuted = predict_trial(_permute_columns(trial_target, candidates), converted_scale)
            if _measure_disagreement(converted, permuted) > MAX_DISAGREEMENT:
                raise UserError(_describe_unit_ambiguity(candidates, disagreement))
        encoded = encode(source, encoded.classes[encoded.labels], target, converted_scale)
    if shift_factors:
        log.warning(
            "Most numeric columns (%d) have another scale in the target, which is corrected as "
            "covariate shift. To keep a real difference, give --scale COLUMN=1.",
            len(shift_factors),
        )
    return encoded


def _measure_disagreement(first: np.ndarray, second: np.ndarray) -> float:
    """Return the smaller of the fraction of changed predictions and the mean total variation."""
    changed_fraction = np.mean(first.argmax(axis=1) != second.argmax(axis=1))
    total_variation = np.abs(first - second).sum(axis=1).mean() / 2
    return float(min(changed_fraction, total_variation))


def _permute_columns(inputs: Any, names: Collection[str]) -> Any:
    order = np.random.default_rng(0).permutation(len(inputs))
    permuted = inputs.copy()
    if isinstance(inputs, pd.DataFrame):
        for label in find_columns(inputs, list(names)):
            permuted[label] = inputs[label].array[order]
    else:
        columns = [int(name) - 1 for name in names]
        permuted[:, columns] = inputs[np.ix_(order, columns)]
    return permuted


def _describe_unit_ambiguity(candidates: Mapping[str, float], changed_fraction: float) -> str:
    ratios = "; ".join(
        f"the column {name!r} is about {factor:.3g} times as large in the target"
        for name, factor in candidates.items()
    )
    converted = " ".join(_format_scale_option(*candidate) for candidate in candidates.items())
    unchanged = " ".join(_format_scale_option(name, 1) for name in candidates)
    return (
        f"{ratios}. That may be another unit or a real difference, and {changed_fraction:.0%} of "
        "the predictions depend on which. For another unit, give the exact factor from the "
        f"source's unit to the target's, as in {converted}. For the same unit, give {unchanged}. "
        "In Python, the parameter is `scale`"
    )


def _format_scale_option(column: str, factor: float) -> str:
    return "--scale " + shlex.quote(f"{column}={factor:.3g}")


def _take_samples(inputs: Any, indices: np.ndarray) -> Any:
    return inputs.iloc[indices] if isinstance(inputs, pd.DataFrame) else inputs[indices]


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def check_label_is_categorical(encoded: EncodedData, remedy: str) -> None:
    """Raise a `UserError` if the classes of `encoded` are the values of a quantity.

    `remedy` ends the message, and tells the user how to skip this check.
    """
    if len(encoded.classes) <= MAX_OBVIOUS_CLASS_COUNT:
        return
    text = pd.Series(encoded.classes).astype(str).str.replace(",", ".")
    # Groups: an optional currency symbol, the number, and an optional unit.
    parts = text.str.extract(r"^([^\w\s-]?)\s*(-?\d+(?:\.\d+)?)\s*(\D*)$")
    if parts[1].isna().any() or parts[2].nunique() > 1:
        return
    values = parts[1].to_numpy(float)
    if _has_trend(encoded.source, encoded.labels, values) or _is_fractional(values):
        raise UserError(
            f"the label has {len(values)} numeric values from {values.min():g} to "
            f"{values.max():g}, so it is a quantity, and wudabench predicts classes. Group the "
            f"values into a few ranges and give those as the label; if each is a class, {remedy}"
        )


def _is_fractional(values: np.ndarray) -> bool:
    return bool(np.mean(values % 1 != 0) > MAX_NON_INTEGER_FRACTION)


def _has_trend(inputs: Any, labels: np.ndarray, values: np.ndarray) -> bool:
    """Return whether some feature correlates with `values`, while adjacent classes overlap.

    Class numbers are in an arbitrary order, so the class means of a feature have no such trend.
    """
    if not isinstance(inputs, np.ndarray):
        return False
    indices = subsample(np.arange(len(labels)))
    features = pd.DataFrame(inputs[indices].reshape(len(indices), -1))
    groups = features.groupby(values[labels[indices]])
    means = groups.mean()
    within_class_stds = np.sqrt(groups.var().mean())
    steps = (means.max() - means.min()) / len(means)
    overlapping = means.loc[:, (steps > 0) & (steps < within_class_stds / 2)]
    if overlapping.empty:
        return False
    ranks = np.arange(len(means))[:, None]
    p_values = scipy.stats.pearsonr(overlapping.to_numpy(float), ranks, axis=0).pvalue
    return bool(np.nanmin(p_values) < MAX_TREND_P_VALUE / len(p_values))
