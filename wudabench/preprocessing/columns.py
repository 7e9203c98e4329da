"""The `Column` base class, and the categorical, text and id column types."""

__lazy_modules__ = ["scipy.stats"]

from collections import Counter
from typing import Any, ClassVar, Literal, Self

import msgspec
import numpy as np
import pandas as pd
import scipy.stats

from wudabench.io.parsing import (
    ID_NAME,
    SAMPLE_ROW_COUNT,
    Numerals,
    RawColumn,
    match_pattern,
    normalise_categories,
)

# Default maximum number of levels of a categorical column.
MAX_LEVELS = 100
# Levels beyond `MAX_LEVELS` need this many occurrences, so that they can be learnt.
MIN_EXTRA_LEVEL_COUNT = 10
# A spelling with fewer occurrences in the source is a typo, not a case-sensitive level.
MIN_SPELLING_COUNT = 3
# Separators in a list of tags.
TAG_SEPARATOR = "[,;|]"
# Scripts with no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
UNSPACED_SCRIPTS = (
    "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0002ffff"
)
EMOJI = "\u2600-\u27bf\U0001f300-\U0001faff"
# Listed explicitly because \w omits Indic vowel signs.
INDIC_SCRIPTS = "\u0900-\u0963\u0966-\u0dff"
# Each emoji or character of an unspaced script is a token, so bigrams are character pairs.
TOKEN_PATTERN = rf"[{UNSPACED_SCRIPTS}{EMOJI}]|(?:[^\W{UNSPACED_SCRIPTS}]|[{INDIC_SCRIPTS}]){{2,}}"
# Minimum number of rows needed to distinguish an id from a measurement.
MIN_ID_ROW_COUNT = 21
# A measurement with this expected number of ties has none with a probability of about 0.001.
MIN_EXPECTED_TIES = 7
# Number of consecutive distinct values over which their local density is estimated.
DENSITY_WINDOW = 10
# Minimum mean number of rows per value for an id-named column to be categorical.
MIN_ROWS_PER_GROUP = 20
# Maximum mean count of numbers in a templated id, such as "order 12 of 2024".
MAX_NUMBERS_PER_ID = 3


class Column(msgspec.Struct, frozen=True, tag_field="kind"):
    """The inferred type and format of the column `name`.

    Instances are serialised in saved models, so tags and encoded field names must not change.
    """

    name: str

    # The type's name in the summary shown to the user.
    display_name: ClassVar[str]
    # The block of the model input that receives the column's values.
    block: ClassVar[Literal["numbers", "levels", "text", "ids"]] = "numbers"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        """Return a column called `name` if the `source` cells have this type, otherwise None.

        `target` has the same column's cells in the target domain, and may be empty.
        """
        raise NotImplementedError

    def count_formats(self, cells: RawColumn) -> Counter[str]:
        """Return, by format, the number of `cells` that are valid in that format only."""
        return Counter()

    def resolve_format(self, cells: RawColumn) -> Self:
        """Return this column with the format detected in `cells`. Used only when fitting."""
        return self

    def read(self, cells: RawColumn) -> Any:
        """Encode `cells` as [row, width], with NaN for missing. Rows are encoded independently."""
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The number of values that the column contributes to its block."""
        return 1


class CategoryColumn(Column, frozen=True, tag="category"):
    """A categorical column, one-hot encoded over `levels`."""

    levels: tuple[str, ...]
    # For each case-folded key with several levels in the source, the most frequent of them.
    case_sensitive: dict[str, str] = {}

    display_name: ClassVar[str] = "categories"
    block = "levels"

    @classmethod
    def infer_type(
        cls, name: str, source: RawColumn, target: RawColumn, max_levels: int = MAX_LEVELS
    ) -> Self:
        """Accept any column, and keep up to `max_levels` of both domains' most frequent values."""
        spellings = _compute_level_keys(source, fold_case=False).value_counts().sort_index()
        spellings = spellings.sort_values(ascending=False, kind="stable")
        spellings = spellings.index[spellings >= MIN_SPELLING_COUNT].to_series()
        folded = spellings.map(str.casefold)
        variants = spellings[folded.duplicated(keep=False)]
        most_frequent = {variant.casefold(): variant for variant in reversed(variants.tolist())}
        column = cls(name, tuple(variants), most_frequent)
        counts = pd.concat(map(column._match_levels, (source, target))).value_counts().sort_index()
        level_count = max(MAX_LEVELS, min(max_levels, (counts >= MIN_EXTRA_LEVEL_COUNT).sum()))
        levels = counts.sort_values(ascending=False, kind="stable").index[:level_count]
        return cls(name, tuple(sorted(levels)), most_frequent)

    def read(self, cells: RawColumn) -> np.ndarray:
        """One-hot encode `cells` as [row, level]. An unknown value gives an all-zero row."""
        codes = pd.Index(self.levels, object).get_indexer(self._match_levels(cells))
        return codes[:, None] == np.arange(self.width)

    @property
    def width(self) -> int:
        return len(self.levels)

    def _match_levels(self, cells: RawColumn) -> pd.Series:
        """Match case-sensitively where the source has case variants, otherwise ignore case."""
        folded = _compute_level_keys(cells, fold_case=True)
        if not self.case_sensitive:
            return folded
        exact = _compute_level_keys(cells, fold_case=False)
        fallback = folded.map(self.case_sensitive)
        return exact.where(exact.isin(self.levels), fallback).where(fallback.notna(), folded)


def _compute_level_keys(cells: RawColumn, fold_case: bool) -> pd.Series:
    return normalise_categories(cells.text.mask(cells.missing, ""), fold_case)


class TextColumn(Column, frozen=True, tag="text"):
    """Free text or lists of tags. All text columns of a table use one vocabulary."""

    display_name: ClassVar[str] = "text"
    block = "text"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        sample = source.sample
        unspaced_length = sample.str.count(f"[{UNSPACED_SCRIPTS}]").mean() / 2
        token_count = sample.str.count(r"\s+").mean() + max(1, unspaced_length)
        is_phrase = token_count > 5 or (token_count >= 1.3 and sample.nunique() > len(sample) / 2)
        # Exclude cells made only of digits and timestamp punctuation.
        is_text = is_phrase and sample.str.contains(r"[^\d\s:./T+-]").any()
        return cls(name) if is_text or _are_tag_lists(sample) else None

    def read(self, cells: RawColumn) -> pd.Series:
        return cells.text

    @property
    def width(self) -> int:
        return 0


def _are_tag_lists(sample: pd.Series) -> bool:
    """Detect cells such as `drama|crime`: recurring tags in too many combinations for levels."""
    if sample.nunique() <= min(len(sample) / 2, MAX_LEVELS):
        return False
    if sample.str.contains(rf"\S\S ?{TAG_SEPARATOR} ?\S\S").mean() < 0.3:
        return False
    tags = sample.str.split(TAG_SEPARATOR, regex=True).explode().str.strip()
    return tags.nunique() < len(tags) / 2


class IdColumn(Column, frozen=True, tag="identifier"):
    """A row identifier, copied to the outputs.

    It is not a feature, because in a file sorted by label it would leak the class.
    """

    display_name: ClassVar[str] = "ids (not features)"
    block = "ids"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        """Detect an id by its `name`, or as integers that number the rows, possibly with gaps."""
        if ID_NAME.fullmatch(name.strip()) and not _is_measurement(source):
            return cls(name)
        if is_row_counter(_parse_integers(source), _parse_integers(target)):
            return cls(name)
        return None

    @property
    def width(self) -> int:
        return 0


class UniqueStringColumn(IdColumn, frozen=True, tag="code"):
    """A string id: a different token in nearly every row, or one template with varying numbers."""

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        sample = source.sample
        if len(sample) < MIN_ID_ROW_COUNT or sample.nunique() <= 0.9 * len(sample):
            return None
        template_count = sample.str.replace(r"\d+", "0", regex=True).nunique()
        # An event sequence such as "E5 E22 E5 E11" has too many numbers to be a template.
        if template_count < 3 and sample.str.count(r"\d\S*").mean() <= MAX_NUMBERS_PER_ID:
            return cls(name)
        return None if TextColumn.infer_type(name, source, target) else cls(name)


def is_group_id(name: str, source: RawColumn, target: RawColumn) -> bool:
    """Return whether a column with an id's `name`, such as `store_id`, is categorical.

    That requires few distinct values in `source`, which cover nearly all of `target`.
    """
    if not ID_NAME.fullmatch(name.strip()):
        return False
    source_keys, target_keys = (normalise_categories(cells.sample) for cells in (source, target))
    max_group_count = min(MAX_LEVELS, len(source_keys) / MIN_ROWS_PER_GROUP)
    has_few_groups = 1 < source_keys.nunique() <= max_group_count
    return bool(has_few_groups and target_keys.isin(source_keys).mean() > 0.9)


def is_row_counter(source: np.ndarray, target: np.ndarray) -> bool:
    """Return whether the integers `source` and `target`, in file order, are record numbers."""
    unique = np.unique(source)
    if len(unique) < MIN_ID_ROW_COUNT:
        return False
    tie_count = len(source) - len(unique)
    expected_tie_count = _estimate_tie_count(unique)
    if expected_tie_count > MIN_EXPECTED_TIES and tie_count <= expected_tie_count // 10:
        return True
    is_sorted = _is_mostly_monotonic(source)
    is_disjoint = len(target) > 0 and np.mean((unique[0] <= target) & (target <= unique[-1])) < 0.05
    if tie_count > len(source) // 50:
        return bool(is_sorted and is_disjoint)
    # A measurement's density falls in the tails, whereas ids are uniform over their range.
    rescaled = (unique - unique[0]) / np.ptp(unique)
    is_uniform = scipy.stats.kstest(rescaled, "uniform").statistic < 0.08
    return sum(map(bool, (is_sorted, is_disjoint, is_uniform))) >= 2


def _is_measurement(cells: RawColumn) -> bool:
    """Detect unsorted decimal values under an id's name, such as a refractive `index`."""
    if match_pattern(cells.sample, r"[+-]?\d*[.,]\d*[1-9]\d*").mean() <= 0.5:
        return False
    numbers = Numerals(cells.sample).get_values(".")
    return not _is_mostly_monotonic(numbers[~np.isnan(numbers)])


def _is_mostly_monotonic(numbers: np.ndarray) -> bool:
    """Allow a few reversals: in a file sorted by label, ids restart at each class boundary."""
    steps = np.diff(numbers)
    return bool(not len(steps) or min(np.mean(steps < 0), np.mean(steps > 0)) < 0.05)


def _parse_integers(cells: RawColumn) -> np.ndarray:
    """Return the leading values in file order, or none unless all are non-negative integers."""
    if cells.floats is None and match_pattern(cells.sample, r"\d{1,3}([, ]\d{3})*").all():
        cells = RawColumn(cells.text.str.replace("[, ]", "", regex=True))
    numbers = np.empty(0) if cells.floats is None else cells.floats[~np.isnan(cells.floats)]
    are_integers = ((numbers >= 0) & (numbers < 2**62) & (numbers == numbers.round())).all()
    return numbers[: 20 * SAMPLE_ROW_COUNT if are_integers else 0].astype(np.int64)


def _estimate_tie_count(unique: np.ndarray) -> float:
    """Return the expected number of ties among Poisson draws as dense as the sorted `unique`."""
    spans = (unique[DENSITY_WINDOW:] - unique[:-DENSITY_WINDOW]) / np.gcd.reduce(np.diff(unique))
    density = DENSITY_WINDOW / spans
    return float(len(unique) * np.mean(1 + np.expm1(-density) / density))
