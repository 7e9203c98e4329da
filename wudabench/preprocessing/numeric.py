"""Column types that hold numbers: scalars, booleans, vectors and numbers in a fixed pattern."""

import numbers
import re
from collections import Counter
from contextlib import suppress
from typing import Any, ClassVar, Literal, Self

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from wudabench.io.parsing import (
    NUMERAL_PATTERN,
    SAMPLE_ROW_COUNT,
    TEXT_DTYPE,
    Numerals,
    RawColumn,
    convert_unit,
    is_currency,
    match_pattern,
    to_arrow,
    to_ascii_digits,
)
from wudabench.preprocessing.columns import MIN_ID_ROW_COUNT, Column, is_row_counter
from wudabench.preprocessing.features import subsample

# Lower-case boolean literals and their values.
BOOLEANS = dict.fromkeys(["true", "t", "yes", "y", "wahr", "vrai", "verdadero", "ja", "oui"], 1.0)
BOOLEANS |= dict.fromkeys(["false", "f", "no", "n", "falsch", "faux", "falso", "nein", "non"], 0.0)
# Unitless numbers up to this size in a percentage column are fractions, as workbooks store them.
MAX_FRACTION = 2
# Float literals in which the point cannot be a thousands separator.
UNAMBIGUOUS_POINT = r"[+-]?(\d*\.(\d{1,2}|\d{4,})([eE].*)?|(0?|\d{4,})\.\d{3})"

UNSIGNED_NUMBER = r"[0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?"
# A number inside a pattern. The dash in "10-20" is not a sign, nor is 64 in "float64" a number.
EMBEDDED_NUMBER = re.compile(
    rf"(?:(?<![\w.])[+-])?(?<![0-9])(?<!float)(?<!float[0-9]){UNSIGNED_NUMBER}"
)
# IP addresses, versions, URLs and file names, whose numbers are not measurements.
NON_MEASUREMENT = re.compile(r"[0-9]\.[0-9]+\.[0-9]|://|\.[a-z][a-z0-9]{1,3}$")
# Separators between integers that are measurements. Others indicate a code, such as 12-345.
MEASUREMENT_SEPARATOR = re.compile(r"[/x×*±,;'’′°]|\+/-|ft|to|of|.*[\"']:")
# Maximum count of numbers in a pattern.
MAX_PATTERN_FIELDS = 32
# Longer cells are not matched against patterns.
MAX_PATTERN_LENGTH = 1000
# Mostly unique integers that reach this value are a code, not a count.
MIN_CODE_VALUE = 1000
# Maximum number of cells sampled to infer a pattern.
PATTERN_SAMPLE_SIZE = 500


class NumericColumn(Column, frozen=True, tag="number"):
    """Numbers, optionally with digit grouping, a currency or a unit."""

    # The decimal mark, or None if the training data did not determine it.
    decimal: Literal[".", ","] | None = None
    # The unit or currency of the encoded values. Other units are converted to it.
    unit: str = ""
    # Whether 0.5 means 50%. None if the training data had no unitless number.
    fractions: bool | None = None

    display_name: ClassVar[str] = "numbers"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        """Accept a mostly numeric column, so that `read` reports its few invalid cells."""
        if source.floats is None and not _is_mostly_numeric(source.sample):
            return None
        domain_magnitudes, domain_units = zip(
            _sample_magnitudes(source), _sample_magnitudes(target)
        )
        unit = next(filter(None, map(_find_dominant_unit, domain_units)), "")
        magnitudes = np.concatenate(domain_magnitudes)
        units = np.concatenate(domain_units)
        unitless = magnitudes[units == ""]
        percentages = magnitudes[units == "%"]
        if not len(unitless):
            return cls(name, unit=unit)
        bound = np.quantile(percentages, 0.9) / 10 if len(percentages) else MAX_FRACTION
        return cls(name, unit=unit, fractions=bool(np.quantile(unitless, 0.9) < bound))

    def count_formats(self, cells: RawColumn) -> Counter[str]:
        if _has_numeric_dtype(cells.values):
            return Counter()
        if cells.floats is not None and cells.values.dtype == TEXT_DTYPE:
            sample = cells.values.iloc[:SAMPLE_ROW_COUNT].dropna()
            return Counter({".": int(match_pattern(sample, UNAMBIGUOUS_POINT).sum())})
        has_mark = match_pattern(cells.text, ".*[.,].*") & ~_find_typed_cells(cells)
        if not has_mark.any():
            return Counter()
        return Numerals(cells.text[has_mark].iloc[:SAMPLE_ROW_COUNT]).format_counts

    def resolve_format(self, cells: RawColumn) -> Self:
        decimal = cells.options.decimal or cells.detect_format(".", ",") or self.decimal
        currency_default = "." if self.unit in ("$", "£", "¥") else None
        return replace(self, decimal=decimal or currency_default)

    def read(self, cells: RawColumn) -> np.ndarray:
        values, units = self._parse(cells)
        cells.raise_for_invalid(np.isinf(values), "is infinite; leave the cell empty instead")
        for unit in [""] if units is None else pd.unique(units):
            mask = ~np.isnan(values)
            if units is not None:
                mask &= units == unit
            if mask.any():
                values[mask] = self._convert_to_column_unit(values[mask], unit, cells, mask)
        return values[:, None]

    def _parse(self, cells: RawColumn) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values [row] and their units, or None if all are float literals.

        Values are float64, because float32 cannot resolve small differences in large numbers.
        """
        if cells.floats is not None and self._can_use_floats(cells):
            return cells.floats.copy(), None
        numerals = Numerals(cells.text)
        is_typed = _find_typed_cells(cells)
        for mark in ".,":
            if self._is_ambiguous(cells, mark):
                has_mark = cells.text.str.contains(mark, regex=False).to_numpy(bool) & ~is_typed
                problem = f"is ambiguous: {mark!r} may mark decimals or thousands; pass --decimal"
                cells.raise_for_invalid(numerals.ambiguous & has_mark, problem)
        mark = self._get_decimal_mark(cells)
        values = (
            numerals.values_by_mark[mark] if cells.options.decimal else numerals.get_values(mark)
        )
        values[is_typed] = cells.values[is_typed].to_numpy(float, na_value=np.nan)
        booleans = cells.text.str.lower().map(BOOLEANS).to_numpy(float, na_value=np.nan)
        values = np.where(np.isnan(values), booleans, values)
        self._check_unparsed(cells, np.isnan(values) & ~cells.missing)
        return values, numerals.units

    def _can_use_floats(self, cells: RawColumn) -> bool:
        """Return whether `cells.floats` is correct: no point can be a thousands separator."""
        if _has_numeric_dtype(cells.values):
            return True
        if self._get_decimal_mark(cells) == "." and not self._is_ambiguous(cells, "."):
            return True
        return not match_pattern(cells.text, r".*\..*").any()

    def _check_unparsed(self, cells: RawColumn, is_unparsed: np.ndarray) -> None:
        problem = "is not a number"
        if cells.options.decimal:
            problem += f" with the decimal mark {cells.options.decimal!r}"
        cells.raise_for_invalid(is_unparsed, problem)

    def _get_decimal_mark(self, cells: RawColumn) -> str:
        return cells.options.decimal or self.decimal or cells.detect_format(".", ",") or "."

    def _is_ambiguous(self, cells: RawColumn, mark: str) -> bool:
        """Return whether `mark` in a cell such as 1.234 could denote decimals or thousands."""
        if cells.options.decimal:
            return False
        detected = cells.detect_format(".", ",")
        if cells.format_counts["."] and cells.format_counts[","]:
            return True
        if self.decimal:
            return detected not in (None, self.decimal)
        if mark == ",":
            return not detected
        return detected == "," or (not detected and cells.values.attrs.get("separator") == ";")

    def _convert_to_column_unit(
        self, values: np.ndarray, unit: str, cells: RawColumn, mask: np.ndarray
    ) -> Any:
        """Convert `values`, the `cells` selected by `mask`, from `unit` to `self.unit`."""
        if unit == "%" and self.unit in ("%", ""):
            return values / 100 if self.fractions else values
        if not unit and self.unit == "%" and self.fractions is None:
            is_small = np.zeros_like(mask)
            is_small[mask] = (np.abs(values) <= MAX_FRACTION) & (values != 0)
            problem = "may be a percentage or a fraction; write it with %, as in the training data"
            cells.raise_for_invalid(is_small & ~_find_typed_cells(cells), problem)
            return np.where(is_small[mask], 100 * values, values)
        # A workbook stores a currency or unit in the cell format, so its numbers are unitless.
        if not unit or (not self.unit and is_currency(unit)):
            return values
        converted = convert_unit(values, unit, self.unit)
        if converted is None:
            expected = f"in {self.unit!r}" if self.unit else "without a unit"
            cells.raise_for_invalid(
                mask, f"has the incompatible unit {unit!r}; write every value {expected}"
            )
        return converted


class BooleanColumn(NumericColumn, frozen=True, tag="flag"):
    """Booleans: TRUE, yes and 1 are equal. Unrecognised text is read as missing."""

    display_name: ClassVar[str] = "booleans"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        literals = set(source.sample.str.lower().unique()) - {"0", "1", "0.0", "1.0"}
        return cls(name) if literals and literals <= BOOLEANS.keys() else None

    def _check_unparsed(self, cells: RawColumn, is_unparsed: np.ndarray) -> None:
        """Accept unrecognised text, as a categorical column accepts an unknown level."""


def _has_numeric_dtype(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column)


def _find_typed_cells(cells: RawColumn) -> np.ndarray:
    """Return a mask [row] of the cells stored as numbers, which have no text format."""
    if cells.values.dtype != object:
        return np.full(len(cells.values), _has_numeric_dtype(cells.values))
    return np.array([isinstance(cell, numbers.Number) for cell in cells.values], bool)


def _sample_magnitudes(cells: RawColumn) -> tuple[np.ndarray, np.ndarray]:
    """Return the absolute values and the units of a sample of the numeric `cells`."""
    if cells.floats is not None:
        magnitudes = np.abs(subsample(cells.floats[np.isfinite(cells.floats)], 1000))
        return magnitudes, np.full(len(magnitudes), "", object)
    sample = Numerals(cells.sample.iloc[:: len(cells.sample) // 1000 + 1])
    return np.abs(sample.get_values(".")[sample.valid]), sample.units[sample.valid]


def _find_dominant_unit(units: np.ndarray) -> str:
    """Return the most frequent of `units` if it is a currency or most cells have a unit, else "".

    A unit on a single cell is more likely a data-entry error.
    """
    counts = Counter(units[units != ""])
    unit = min(counts, key=lambda unit: (-counts[unit], unit), default="")
    return unit if 2 * counts.total() >= len(units) or is_currency(unit) else ""


def _is_mostly_numeric(sample: pd.Series) -> bool:
    if match_pattern(to_ascii_digits(sample), NUMERAL_PATTERN).mean() <= 0.5:
        return False
    numerals = Numerals(sample)
    unit = _find_dominant_unit(numerals.units[numerals.valid])
    compatible_units = [
        other
        for other in pd.unique(numerals.units[numerals.valid])[:50]
        if other in ("", unit, "%")
        or is_currency(other)
        or convert_unit(np.ones(1), other, unit) is not None
    ]
    is_numeric = numerals.valid & np.isin(numerals.units, compatible_units)
    fraction = is_numeric.mean()
    unique_count = sample[is_numeric].nunique()
    if unit and not is_currency(unit):  # Stricter, as codes such as "1st" and "4B" also match.
        return bool(fraction == 1 or (fraction > 0.9 and unique_count > 20))
    return bool(fraction > 0.97 or (fraction > 0.5 and unique_count > 10))


class VectorColumn(Column, frozen=True, tag="vector"):
    """Lists of `length` numbers, such as embeddings: Parquet lists, or bracketed text."""

    length: int

    display_name: ClassVar[str] = "lists of numbers"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        if source.floats is not None:
            return None
        vectors = [_parse_vector(cell) for cell in source.values.dropna().iloc[:100]]
        lengths = Counter(len(vector) for vector in vectors if vector is not None and len(vector))
        non_blank_count = sum(vector is None or len(vector) > 0 for vector in vectors)
        if 2 * lengths.total() <= non_blank_count:
            return None
        return cls(name, lengths.most_common(1)[0][0])

    def read(self, cells: RawColumn) -> np.ndarray:
        matrix = np.full((len(cells.values), self.length), np.nan)
        is_invalid = np.zeros(len(matrix), bool)
        for index, cell in enumerate(cells.values):
            vector = _parse_vector(cell)
            if vector is None:
                is_invalid[index] = not RawColumn(cells.values.iloc[[index]]).missing[0]
            elif len(vector) == self.length and not np.isinf(vector).any():
                matrix[index] = vector
            else:
                is_invalid[index] = len(vector) > 0
        cells.raise_for_invalid(is_invalid, f"is not a list of {self.length} finite numbers")
        return matrix

    @property
    def width(self) -> int:
        return self.length


def _parse_vector(cell: Any) -> np.ndarray | None:
    """Return the numbers in `cell`: empty if it is blank, and None if it is not a list."""
    if isinstance(cell, str):
        cell = cell.strip()
        brackets = cell[:1] + cell[-1:]
        # Without the space, (1,234) is a negative number in accounting format.
        if brackets in ("[]", "{}", "") or (brackets == "()" and ", " in cell):
            cell = cell[1:-1].replace(",", " ").split()
    if isinstance(cell, list | tuple | np.ndarray):
        with suppress(ValueError, TypeError):
            return np.asarray(cell, float).ravel()
    return None


class PatternColumn(Column, frozen=True, tag="compound"):
    """Numbers in a fixed pattern, such as 120/80, 5'11", 3.2 ± 0.1 or POINT (4.9 52.4).

    Each number is a feature. A few non-matching cells are read as missing, like unknown levels.
    """

    # The text before, between and after the numbers, in lower case and without whitespace.
    literals: tuple[str, ...] = msgspec.field(name="frame")
    # The indices of the numbers that are features, which excludes codes and record numbers.
    field_indices: tuple[int, ...] = msgspec.field(name="places")

    display_name: ClassVar[str] = "numeric patterns"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        sample = source.sample.iloc[:: len(source.sample) // PATTERN_SAMPLE_SIZE + 1]
        if sample.nunique() < MIN_ID_ROW_COUNT:  # So few values are encoded well as levels.
            return None
        ((literals, count),) = Counter(map(_extract_literals, sample)).most_common(1)
        if count <= 0.9 * len(sample) or not 1 < len(literals) <= MAX_PATTERN_FIELDS + 1:
            return None
        is_separated = len(literals) > 2 and all(
            map(MEASUREMENT_SEPARATOR.fullmatch, literals[1:-1])
        )
        if not is_separated and not match_pattern(source.sample, r".*\d\.\d.*").any():
            return None
        source_fields, target_fields = (
            [field.drop_null() for field in _extract_fields(cells.text, literals)]
            for cells in (source, target)
        )
        has_decimals = [pc.any(pc.match_substring(field, ".")).as_py() for field in source_fields]
        is_code = [
            not is_decimal and _is_code(source_field, target_field)
            for is_decimal, source_field, target_field in zip(
                has_decimals, source_fields, target_fields
            )
        ]
        if not (any(has_decimals) or (is_separated and not any(is_code))):
            return None
        return cls(name, literals, tuple(index for index, code in enumerate(is_code) if not code))

    def read(self, cells: RawColumn) -> np.ndarray:
        fields = _extract_fields(cells.text, self.literals)
        values = np.column_stack([_parse_field(fields[index]) for index in self.field_indices])
        is_unmatched = np.isnan(values[:, 0]) & ~cells.missing
        if is_unmatched.sum() >= max(MIN_ID_ROW_COUNT, (~cells.missing).sum() / 2):
            pattern = "#".join(self.literals)[:60]
            cells.raise_for_invalid(is_unmatched, f"does not match the source's pattern {pattern}")
        return np.where(np.isinf(values), np.nan, values)

    @property
    def width(self) -> int:
        return len(self.field_indices)


def _extract_literals(cell: str) -> tuple[str, ...]:
    """Return the normalised text around the numbers in `cell`, or () if it cannot be a pattern."""
    if len(cell) > MAX_PATTERN_LENGTH:
        return ()
    cell = cell.lower()
    if NON_MEASUREMENT.search(cell):
        return ()
    return tuple("".join(literal.split()) for literal in EMBEDDED_NUMBER.split(cell))


def _extract_fields(text: pd.Series, literals: tuple[str, ...]) -> list[pa.Array]:
    """Return the text of each number between `literals`, with null for non-matching cells."""
    space = r"[\s\p{Z}]"
    escaped = ["".join(rf"{space}*\x{{{ord(char):x}}}" for char in literal) for literal in literals]
    groups = [
        rf"{space}*(?P<n{index}>[+-]?{UNSIGNED_NUMBER})" for index in range(len(literals) - 1)
    ]
    pattern = escaped[0] + groups[0]
    for literal, group in zip(escaped[1:], groups[1:]):
        pattern += (literal or space) + group
    matches = pc.extract_regex(pc.utf8_lower(to_arrow(text)), f"^{pattern}{escaped[-1]}$")
    return [pc.struct_field(matches, index) for index in range(len(groups))]


def _parse_field(field: pa.Array) -> np.ndarray:
    return field.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _is_code(source: pa.Array, target: pa.Array) -> bool:
    """Return whether an integer field is zero-padded, large and mostly unique, or a row counter."""
    source_values, target_values = (
        np.abs(_parse_field(field)).clip(max=2**53).astype(int) for field in (source, target)
    )
    is_large = source_values.max(initial=0) >= MIN_CODE_VALUE
    is_large_and_unique = is_large and 2 * len(np.unique(source_values)) > len(source_values)
    is_padded = pc.any(pc.match_substring_regex(source, "^0[0-9]{2}")).as_py()
    return bool(is_large_and_unique or is_padded or is_row_counter(source_values, target_values))
