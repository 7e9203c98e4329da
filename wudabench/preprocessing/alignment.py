"""Detection and correction of columns that differ between the domains.

A column may be mostly missing in the target, use a sentinel code for missing values there, or be
in another unit. Masks and unit conversions are applied to the source, so a saved model needs no
record of them. No labels are used.
"""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from wudabench.preprocessing.features import subsample

log = logging.getLogger("wudabench")

# A column is masked if the target's rate of usable cells is below this fraction of the source's.
MIN_USABLE_RATIO = 0.5
# The target must also lack at least this many cells, to rule out sampling variance.
MIN_MISSING_COUNT = 7
# Maximum number of samples per domain used to fit masks and compare magnitudes.
SAMPLE_SIZE = 2000
# This many columns whose names differ only in a number are the dimensions of an embedding.
MIN_EMBEDDING_WIDTH = 32
# Conventional sentinel codes for a missing value: -1, -9, 99, -999, 9998 and so on.
CONVENTIONAL_CODE = re.compile(r"-1|-?9*[789](\.9+)?")
# Maximum number of codes at each end of a column's range.
MAX_CODES_PER_SIDE = 3
# Minimum distance of a code from the column's other values, in standard deviations.
MIN_CODE_GAP = 2
# An unconventional code must fill this fraction of a continuous target column.
MIN_CODE_FRACTION = 0.05
# Minimum number of distinct values in a continuous column.
MIN_CONTINUOUS_VALUE_COUNT = 20
# Minimum ratio of the two domains' magnitudes for a change of unit to be suspected.
MIN_UNIT_FACTOR = 1.5


@dataclass(frozen=True)
class Mask:
    """Masks `columns` in all but `kept_fraction` of the source, to match the target."""

    columns: slice
    kept_fraction: float
    # [sample, column]: the target's unusable cells, which replace the removed ones.
    fill_values: np.ndarray | None = None

    def select_samples(self, sample_count: int) -> np.ndarray:
        """Return the indices to mask among `sample_count` samples, deterministically."""
        order = np.random.default_rng(0).permutation(sample_count)
        return order[round(sample_count * self.kept_fraction) :]

    def apply(self, values: np.ndarray) -> None:
        """Mask `values` [sample, column] in place."""
        assert self.fill_values is not None
        masked = self.select_samples(len(values))
        fill_indices = np.arange(len(masked)) % len(self.fill_values)
        values[masked, self.columns] = self.fill_values[fill_indices]


@dataclass
class SourceAlignment:
    """The unit conversions and masks that make source data match the target."""

    # By the index of a numeric column, the factor that converts it to the target's unit.
    factors: dict[int, float] = field(default_factory=dict)
    number_masks: list[Mask] = field(default_factory=list)
    level_masks: list[Mask] = field(default_factory=list)
    # By the index of a text.
    text_masks: dict[int, Mask] = field(default_factory=dict)

    def convert_units(self, numbers: Any) -> Any:
        """Return `numbers` [sample, column] in the target's units."""
        if not self.factors:
            return numbers
        converted = numbers.astype(float)
        converted[:, list(self.factors)] *= list(self.factors.values())
        return converted

    def mask_numbers(self, numbers: Any) -> Any:
        """Return `numbers` [sample, column] with `number_masks` applied."""
        return _apply_masks(self.number_masks, numbers, float)

    def mask_levels(self, levels: Any) -> Any:
        """Return the one-hot `levels` [sample, level] with `level_masks` applied."""
        return _apply_masks(self.level_masks, levels, bool)

    def mask_text(self, index: int, counts: Any) -> Any:
        """Return the sparse `counts` [sample, token] of text `index`, with its mask applied."""
        if index not in self.text_masks:
            return counts
        is_kept = np.ones((counts.shape[0], 1), np.float32)
        is_kept[self.text_masks[index].select_samples(len(is_kept))] = 0
        masked = counts.multiply(is_kept).tocsr()
        masked.eliminate_zeros()
        return masked

    def fit_numbers(self, source: np.ndarray, target: np.ndarray, slices: dict[str, slice]) -> None:
        """Fit masks on `source` and `target` [sample, column].

        `slices` maps each table column's name in messages to its slice of the matrices.
        """
        source, target = (subsample(values, SAMPLE_SIZE) for values in (source, target))
        for name, columns in slices.items():
            source_values = source[:, columns].astype(float)
            target_values = target[:, columns].astype(float)
            is_unusable = np.isnan(target_values).all(axis=1)
            if source_values.shape[1] == 1 and _is_placeholder(target_values, source_values):
                is_unusable[:] = True
            is_missing = np.isnan(source_values).all(axis=1)
            kept_fraction = _compute_kept_fraction(is_missing, is_unusable, name)
            if kept_fraction < 1:
                self.number_masks.append(Mask(columns, kept_fraction, target_values[is_unusable]))

    def fit_levels(
        self, source: np.ndarray, target: np.ndarray, columns: slice, blank: int | None, name: str
    ) -> None:
        """Fit a mask for the categorical column `name` on `source` and `target` [sample, level].

        `columns` is its slice of levels, and `blank` the index of its level for missing cells.
        """
        source, target = source[:, columns], target[:, columns]
        is_known = source.any(axis=0)
        if blank is not None:
            is_known[blank] = False
        is_unusable = ~target[:, is_known].any(axis=1)
        kept_fraction = _compute_kept_fraction(~source[:, is_known].any(axis=1), is_unusable, name)
        if kept_fraction < 1:
            self.level_masks.append(Mask(columns, kept_fraction, target[is_unusable]))

    def fit_text(self, index: int, source: Any, target: Any) -> None:
        """Fit a mask for text `index` on the counts `source` and `target` [sample, token]."""
        is_unusable = target[:, source.getnnz(axis=0) > 0].getnnz(axis=1) == 0
        kept_fraction = _compute_kept_fraction(source.getnnz(axis=1) == 0, is_unusable, "The text")
        if kept_fraction < 1:
            self.text_masks[index] = Mask(slice(None), kept_fraction)


def _apply_masks(masks: list[Mask], values: Any, dtype: type) -> Any:
    if masks:
        values = values.astype(dtype)
    for mask in masks:
        mask.apply(values)
    return values


def _compute_kept_fraction(is_missing: np.ndarray, is_unusable: np.ndarray, name: str) -> float:
    """Return the fraction of source cells to keep so that the usable rate matches the target's.

    `is_missing` is a mask over source samples, and `is_unusable` a mask over target samples.
    """
    source_rate = 1 - is_missing.mean()
    target_rate = 1 - is_unusable.mean()
    shortfall = (source_rate - target_rate) * len(is_unusable)
    if target_rate >= MIN_USABLE_RATIO * source_rate or shortfall < MIN_MISSING_COUNT:
        return 1
    if target_rate:
        problem = f"is missing or has unknown values in {1 - target_rate:.0%} of the target's rows"
        log.warning("%s %s, so it is masked at the same rate in the source.", name, problem)
    else:
        log.warning(
            "%s is missing or has unknown values in every target row, so it is not used.", name
        )
    return target_rate / source_rate


def _is_placeholder(target_values: np.ndarray, source_values: np.ndarray) -> bool:
    """Return whether the target has one value throughout, outside the source's range."""
    value = target_values[0]
    is_in_range = (source_values <= value).any() and (value <= source_values).any()
    return bool((target_values == value).all() and not is_in_range)


def drop_embedding_columns(indices: Mapping[str, int]) -> dict[str, int]:
    """Return `indices` (by column name) without embeddings, which have no units or codes."""
    stems = {name: re.sub(r"\d+", "", name) for name in indices}
    counts = Counter(stems.values())
    return {name: i for name, i in indices.items() if counts[stems[name]] < MIN_EMBEDDING_WIDTH}


def find_missing_codes(
    source: np.ndarray, target: np.ndarray, indices: Mapping[str, int]
) -> dict[str, list[float]]:
    """Return, by column, the sentinel codes for missing values that only the target uses.

    `source` and `target` are [sample, column], and `indices` names the columns to examine.
    """
    codes = {}
    for name, index in indices.items():
        source_values = _get_finite(source[:, index])
        target_values = _get_finite(target[:, index])
        if len(source_values) and len(target_values):
            codes[name] = _find_column_codes(source_values, target_values)
    # A file uses one code throughout, also in columns whose wide range hides it.
    file_codes = {code for found in codes.values() for code in found if _is_conventional(code)}
    for name in codes:
        source_values = _get_finite(source[:, indices[name]])
        target_values = target[:, indices[name]]
        for code in file_codes:
            is_sole_negative = code < 0 <= source_values.min() and file_codes.issuperset(
                target_values[target_values < 0]
            )
            if is_sole_negative and code in target_values and code not in codes[name]:
                codes[name].append(code)
    return {name: sorted(found) for name, found in codes.items() if found}


def _find_column_codes(source: np.ndarray, target: np.ndarray) -> list[float]:
    low_codes = _find_extreme_codes(source, target, direction=-1)
    negatives = target[target < 0]
    is_sole_negative = source.min() >= 0 and len(np.unique(negatives)) == 1
    is_frequent = len(negatives) >= max(3, MIN_CODE_FRACTION * len(target))
    if is_sole_negative and is_frequent and _is_conventional(negatives[0]):
        low_codes = [float(negatives[0])]
    return low_codes + _find_extreme_codes(source, target, direction=1)


@np.errstate(over="ignore", invalid="ignore")
def _find_extreme_codes(source: np.ndarray, target: np.ndarray, direction: int) -> list[float]:
    """Return the target's highest (`direction` 1) or lowest (-1) values, if they are codes."""
    source, target = direction * source, direction * target
    values, counts = np.unique(target[target > source.max()], return_counts=True)
    if not len(values):
        return []
    is_continuous = len(np.unique(source)) >= MIN_CONTINUOUS_VALUE_COUNT
    min_count = max(3, MIN_CODE_FRACTION * len(target))
    for first in range(max(0, len(values) - MAX_CODES_PER_SIDE), len(values)):
        others = target[target < values[first]]
        deviation = max(source.std(), others.std() if len(others) else 0)
        gap = values[first] - max(source.max(), others.max(initial=-np.inf))
        are_codes = all(
            _is_conventional(direction * value)
            or (is_continuous and count >= min_count and len(others))
            for value, count in zip(values[first:], counts[first:])
        )
        if are_codes and gap >= MIN_CODE_GAP * deviation:
            return [float(direction * value) + 0.0 for value in values[first:]]
    return []


def _is_conventional(value: float) -> bool:
    return bool(CONVENTIONAL_CODE.fullmatch(f"{value:.12g}"))


def _get_finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)].astype(float)


class MagnitudeRatio(NamedTuple):
    """The ratio of a column's magnitudes, target over source."""

    factor: float
    # Whether the two distributions hardly overlap, as after a change of unit or a large real shift.
    is_disjoint: bool


def estimate_magnitude_ratio(source: np.ndarray, target: np.ndarray) -> MagnitudeRatio | None:
    """Estimate the scale factor between one column's `source` and `target` values [sample].

    Returns None if the values are too few, similar in magnitude, or differently distributed.
    """
    magnitudes = (
        np.abs(subsample(values, SAMPLE_SIZE).astype(float)) for values in (source, target)
    )
    logs = [np.log10(np.unique(values[values > 0])) for values in magnitudes]
    if min(map(len, logs)) < MIN_CONTINUOUS_VALUE_COUNT:
        return None
    # The 5th and 95th percentiles move less with the class prior than the median does.
    percentiles = np.array(
        [[values[len(values) // 20], values[-1 - len(values) // 20]] for values in logs]
    )
    spans = np.ptp(percentiles, axis=1)
    exponent = (percentiles[1] - percentiles[0]).mean()
    if abs(exponent) < np.log10(MIN_UNIT_FACTOR) or spans.max() > 2 * spans.min():
        return None
    return MagnitudeRatio(float(10**exponent), bool(abs(exponent) >= 0.8 * spans.max()))
