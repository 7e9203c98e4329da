"""Cell-level parsing shared by the table readers and the column types.

Covers input size limits, missing-value markers, numerals (decimal marks, signs, units) and
column-name lookup.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from wudabench.errors import UserError

# Maximum input size, by unit. docs/own-data.md lists these limits.
LIMITS = {
    "bytes": 4 * 2**30,
    "rows": 5_000_000,
    "columns": 10_000,
    "cells": 300_000_000,
    "images": 500_000,
    "classes": 1000,
    "rows × classes": 100_000_000,
}

# The dtype of cell text. Arrow kernels read it without a copy.
TEXT_DTYPE = pd.StringDtype("pyarrow")
# Lower-case cell texts that are read as missing: spreadsheet errors and conventional markers.
WORKBOOK_ERRORS = "#n/a #div/0! #value! #ref! #name? #num! #null! #spill! #calc! #nv #error!"
NULL_MARKERS = r"na n/a n.a. nan nat null none <na> \n ? - -- – — . 0000-00-00"
MISSING_MARKERS = ("", *NULL_MARKERS.split(), *WORKBOOK_ERRORS.split())
# Maximum number of rows sampled to infer a column's type or format.
SAMPLE_ROW_COUNT = 5000
# An integer written with a zero fractional part, such as 3.0.
ZERO_DECIMALS = re.compile(r"^(-?\d+)[.,]0+$")
# Number of leading rows searched for the header.
HEADER_SEARCH_ROWS = 50
# Column names that conventionally denote an identifier.
ID_NAME = re.compile(
    r"(?i:(.*[\s_.-])?(id|uuid|guid)|index|row|key|file(name)?|unnamed:? \d+)|.*[a-z]I[dD]"
)


def check_size_limit(subject: object, unit: str, amount: int, at_least: bool = False) -> None:
    """Raise `UserError` if `amount` exceeds `LIMITS[unit]`.

    `subject` names the input in the message. `at_least` marks `amount` as a lower bound.
    """
    if amount > LIMITS[unit]:
        qualifier = "over " if at_least else ""
        raise UserError(
            f"{subject} has {qualifier}{amount:,} {unit}; the limit is {LIMITS[unit]:,}"
        )


@dataclass(frozen=True)
class ParseOptions:
    """User-supplied formats for ambiguous cells. None means auto-detect.

    `decimal` is "." or ","; `date_order` is "day-first" or "month-first".
    """

    decimal: str | None = None
    date_order: str | None = None


AUTO_DETECT = ParseOptions()


@dataclass
class RawColumn:
    """The unparsed cells of one column of one file.

    Args:
        values: The cells, as read from the file.
        options: Formats that the user specified.
        format_counts: By format, the number of this column's cells valid in that format only.
        file_format_counts: The same counts, summed over all columns of the file.
    """

    values: pd.Series
    options: ParseOptions = AUTO_DETECT
    format_counts: Counter[str] = field(default_factory=Counter)
    file_format_counts: Counter[str] = field(default_factory=Counter)

    @cached_property
    def text(self) -> pd.Series:
        """The stripped text of every cell."""
        return to_text(self.values).reset_index(drop=True)

    @cached_property
    def missing(self) -> np.ndarray:
        """A boolean mask [row] of missing cells."""
        return is_missing(self.text)

    @cached_property
    def sample(self) -> pd.Series:
        """The text of non-missing cells, sampled at a constant stride."""
        text = to_text(self.values.iloc[:: len(self.values) // SAMPLE_ROW_COUNT + 1])
        missing = is_missing(text)
        if missing.all():
            return self.text[~self.missing].iloc[:SAMPLE_ROW_COUNT]
        return text[~missing]

    @cached_property
    def floats(self) -> np.ndarray | None:
        """The values [row] if every cell is a float literal or missing, otherwise None.

        This is the fast path for wide numeric tables.
        """
        if pd.api.types.is_numeric_dtype(self.values):
            return self.values.to_numpy(float, na_value=np.nan)
        text = to_arrow(self.values if self.values.dtype == TEXT_DTYPE else self.text)
        with suppress(pa.ArrowInvalid):
            return _cast_to_floats(text)
        with suppress(pa.ArrowInvalid):
            missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING_MARKERS))
            return _cast_to_floats(pc.if_else(missing, None, text))
        return None

    def detect_format(self, *formats: str) -> str | None:
        """Return the best-supported of `formats` in this column or, failing that, in its file."""
        for counts in (self.format_counts, self.file_format_counts):
            if any(counts[name] for name in formats):
                return max(formats, key=counts.__getitem__)
        return None

    def raise_for_invalid(self, is_invalid: np.ndarray, problem: str) -> None:
        """Raise `UserError` for the first cell set in `is_invalid` [row], if any.

        The message gives the file, row, column and cell text, followed by `problem`.
        """
        if not is_invalid.any():
            return
        index = int(is_invalid.argmax())
        origin = self.values.attrs.get("origin")
        # A file's table keeps its original row numbers in the index when rows are dropped.
        row_number = (self.values.index[index] if origin else index) + 1
        raise UserError(
            f"{origin or 'the table'}, row {row_number}, column {self.values.name!r}: "
            f"{str(self.values.iloc[index])[:60]!r} {problem}"
        )


def _cast_to_floats(text: pa.Array) -> np.ndarray:
    text[:20].cast(pa.float64())  # A failing cast is slow, so try a short prefix first.
    return text.cast(pa.float64()).to_numpy(zero_copy_only=False)


def to_text(column: pd.Series) -> pd.Series:
    """Return `column` as stripped strings, with "" for nulls."""
    return column.astype(TEXT_DTYPE).fillna("").str.strip()


def to_arrow(text: pd.Series) -> pa.Array:
    """Return `text` as an Arrow array.

    Pandas string methods cost a millisecond per call, which adds up over many columns.
    """
    return pa.array(text.array, pa.large_string())


def is_missing(text: pd.Series) -> np.ndarray:
    """Return a boolean mask of the cells of `text` that are missing-value markers."""
    return np.asarray(pc.is_in(pc.ascii_lower(to_arrow(text)), pa.array(MISSING_MARKERS)))


def match_pattern(text: pd.Series, pattern: str) -> np.ndarray:
    """Return a boolean mask of the cells of `text` that fully match the RE2 regex `pattern`."""
    return np.asarray(pc.match_substring_regex(to_arrow(text), f"^(?:{pattern})$"))


def normalise_categories(text: pd.Series, fold_case: bool = True) -> pd.Series:
    """Return a comparison key for each cell of `text`.

    Keys ignore Unicode normal form, repeated whitespace, a trailing .0 and, with `fold_case`, case.
    """
    codes, unique_cells = pd.factorize(text)
    cells = (unicodedata.normalize("NFKC", cell) for cell in unique_cells.tolist())
    collapsed = (" ".join((cell.casefold() if fold_case else cell).split()) for cell in cells)
    keys = np.array([ZERO_DECIMALS.sub(r"\1", cell) for cell in collapsed], object)
    return pd.Series(keys[codes], dtype=object)


def strip_zero_decimals(text: pd.Series) -> pd.Series:
    """Return `text` with cells such as "3.0" rewritten as "3"."""
    return text.str.replace(ZERO_DECIMALS, r"\1", regex=True)


def normalise_column_name(name: object) -> str:
    """Return a lookup key for `name` that ignores case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def index_columns(table: pd.DataFrame) -> dict[str, Any]:
    """Map normalised names to the column labels of `table`. Raise `UserError` on a collision."""
    keys = [normalise_column_name(name) for name in table.columns]
    duplicates = [key for key, count in Counter(keys).items() if count > 1]
    if duplicates:
        names = [repr(name) for name, key in zip(table.columns, keys) if key == duplicates[0]]
        raise UserError(
            f"{get_table_origin(table)} has duplicate column names: {' and '.join(names)}; "
            "rename or remove one"
        )
    return dict(zip(keys, table.columns))


def find_columns(table: pd.DataFrame, names: Sequence[str]) -> list[Any]:
    """Return the column label in `table` for each of `names`, or raise `UserError`."""
    columns = index_columns(table)
    for name in names:
        if normalise_column_name(name) not in columns:
            available = ", ".join(repr(str(label)[:40]) for label in table.columns[:12])
            ellipsis = ", …" if len(columns) > 12 else ""
            raise UserError(
                f"{get_table_origin(table)} has no column {name!r}; it has {available}{ellipsis}"
            )
    return [columns[normalise_column_name(name)] for name in names]


def get_table_origin(table: pd.DataFrame) -> str:
    """Return how messages refer to `table`: the path of its file, if it has one."""
    return table.attrs.get("origin", "the table")


def score_header(row: Sequence[str], expected_names: set[str]) -> tuple[int, int]:
    """Rank `row` as a header: return its counts of `expected_names` and of non-empty cells."""
    match_count = len(expected_names.intersection(map(normalise_column_name, row)))
    return match_count, sum(bool(cell.strip()) for cell in row)


# Digit-group separators other than "." and ",".
GROUP_SEPARATORS = " '’\u00a0\u2009\u202f"
# By decimal mark, the regex for an unsigned number. Digits may be grouped with the other mark,
# with `GROUP_SEPARATORS`, or in the Indian style (12,34,567).
DIGITS_PATTERNS = {
    mark: rf"((\d+|[1-9]\d{{0,2}}([{other}{GROUP_SEPARATORS}]\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})"
    rf"([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?|(?i:inf|infinity)"
    for mark, other in (".,", ",.")
}
# ASCII equivalents of Arabic and full-width separators and signs.
ASCII_PUNCTUATION = dict(zip("٫٬．，－＋", ".,.,-+"))
# Canonical spellings of currency and percent affixes.
UNIT_SYMBOLS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹", "％": "%"}
# Currency codes and symbols that may precede or follow a number.
CURRENCY_CODES = (
    "USD EUR GBP JPY INR CHF CAD AUD NZD CNY HKD SGD SEK NOK DKK PLN CZK BRL MXN ZAR kr zł"
)
CURRENCY_PATTERN = rf"[A-Z]{{0,2}}[$€£¥₹₩₽₺₪฿₫₱]|{CURRENCY_CODES.replace(' ', '|')}"
OPTIONAL_SPACE = "[ \u00a0\u2009\u202f]*"
# Splits a cell into its digits and the affixes around them.
NUMERAL_PATTERN = (
    rf"^(?P<sign>[-+(]?){OPTIONAL_SPACE}(?P<prefix>(?:{CURRENCY_PATTERN}|%)?){OPTIONAL_SPACE}"
    r"(?P<inner_sign>[-+(]?)"
    rf"(?P<digits>[.,]?\d(?:[\d.,{GROUP_SEPARATORS}]*\d)?[.,]?(?:[eE][+-]?\d+)?"
    r"|(?i:inf|infinity)|-)"
    rf"(?P<inner_close>\)?){OPTIONAL_SPACE}"
    r"(?P<suffix>(?:[\p{L}\p{Sc}%‰％°/][\p{L}\p{Sc}°/²³. ]*[23]?)?)"
    r"(?P<close>[-)]?)$"
)
# The same for ASCII columns. The regex is compiled once per column, and Unicode character classes
# compile slowly, especially with counted repetition.
ASCII_NUMERAL_PATTERN = NUMERAL_PATTERN.replace(r"\p{L}\p{Sc}", "A-Za-z$")
# A longer suffix is prose, not a unit.
MAX_UNIT_LENGTH = 12
# The groups of `NUMERAL_PATTERN` other than the digits, in the order of `_parse_affixes`.
AFFIX_GROUPS = ("sign", "inner_sign", "inner_close", "close", "prefix", "suffix")
# The sign for each valid (opening, closing) pair: -1, (1) and 1- are negative.
SIGNS = {("", ""): 1, ("+", ""): 1, ("-", ""): -1, ("(", ")"): -1, ("", "-"): -1}
# Multiplier suffixes. "m", "B" and "b" are multipliers only after a prefix such as a currency.
MAGNITUDES = {"k": 1e3, "K": 1e3, "M": 1e6, "bn": 1e9}
CURRENCY_MAGNITUDES = MAGNITUDES | {"m": 1e6, "B": 1e9, "b": 1e9}
# Pint's names for common unit spellings.
PINT_UNIT_NAMES = {"KB": "kB", "C": "°C", "F": "°F", "m2": "m²", "m3": "m³", "sqft": "sq_ft"}


class Numerals:
    """The cells of `text`, parsed as numbers under both decimal marks.

    Attributes:
        values_by_mark: For "." and ",", the values [row], with NaN where a cell is invalid.
        units: The unit or currency of each cell [row], or "".
        valid: Whether a cell is a number under either mark [row].
        ambiguous: Whether the two marks give different valid values, as for "1.234" [row].
        format_counts: By mark, the number of cells that are valid under that mark only.
    """

    def __init__(self, text: pd.Series) -> None:
        cells = pc.replace_substring(to_arrow(to_ascii_digits(text.astype(TEXT_DTYPE))), "−", "-")
        is_ascii = pc.all(pc.string_is_ascii(cells)).as_py()
        groups = pc.extract_regex(cells, ASCII_NUMERAL_PATTERN if is_ascii else NUMERAL_PATTERN)
        digits = pc.struct_field(groups, "digits").fill_null("")
        affixes = [pc.struct_field(groups, name).fill_null("") for name in AFFIX_GROUPS]
        # A column has few distinct affix combinations, so each is parsed once.
        affix_keys = pc.binary_join_element_wise(*affixes, pa.scalar("|", cells.type))
        unique_keys = affix_keys.unique()
        parsed = [_parse_affixes(*key.split("|")) for key in unique_keys.to_pylist()]
        codes = np.asarray(pc.index_in(affix_keys, unique_keys))
        factors = np.array([factor for factor, _ in parsed], float)[codes]
        self.units = np.array([unit for _, unit in parsed], object)[codes]
        # Accounting formats write zero as a dash beside the currency.
        digits = pc.if_else(np.asarray(pc.equal(digits, "-")) & (self.units != ""), "0", digits)
        with_point = factors * _parse_digits(digits, ".")
        with_comma = factors * _parse_digits(digits, ",")
        self.values_by_mark = {".": with_point, ",": with_comma}
        point_valid = ~np.isnan(with_point)
        comma_valid = ~np.isnan(with_comma)
        self.valid = point_valid | comma_valid
        self.ambiguous = point_valid & comma_valid & (with_point != with_comma)
        point_only_count = int((point_valid & ~comma_valid).sum())
        comma_only_count = int((comma_valid & ~point_valid).sum())
        self.format_counts = Counter({".": point_only_count, ",": comma_only_count})

    def get_values(self, decimal_mark: str) -> np.ndarray:
        """Return the values [row] under `decimal_mark`, falling back to the other mark per cell."""
        preferred = self.values_by_mark[decimal_mark]
        fallback = self.values_by_mark["," if decimal_mark == "." else "."]
        return np.where(np.isnan(preferred), fallback, preferred)


def to_ascii_digits(text: pd.Series) -> pd.Series:
    """Convert Arabic, Indic, full-width and other digits in `text`, and their marks, to ASCII."""
    cells = to_arrow(text)
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return text
    if not pc.any(pc.match_substring_regex(cells, r"[^\P{Nd}0-9]")).as_py():
        return text
    characters = set(text.str.replace(r"[\x00-\x7f]+", "", regex=True).str.cat())
    digits = {char: str(unicodedata.decimal(char)) for char in characters if char.isdecimal()}
    return text.str.translate(str.maketrans(digits | ASCII_PUNCTUATION))


def is_currency(unit: str) -> bool:
    """Return whether `unit` is a currency symbol or code."""
    if not unit:
        return False
    return bool(match_pattern(pd.Series([unit], dtype=TEXT_DTYPE), CURRENCY_PATTERN)[0])


def convert_unit(values: np.ndarray, from_unit: str, to_unit: str) -> np.ndarray | None:
    """Convert `values` from `from_unit` to `to_unit`. Return None if the units are incompatible."""
    is_same_stem = from_unit.removesuffix("s") == to_unit.removesuffix("s")
    if is_same_stem and min(len(from_unit), len(to_unit)) > 1:
        return values
    if not (from_unit and to_unit) or is_currency(from_unit) or is_currency(to_unit):
        return values if from_unit == to_unit else None
    for convert_case in (str, str.lower):
        from_name, to_name = (
            PINT_UNIT_NAMES.get(unit, convert_case(unit)).replace(" ", "_")
            for unit in (from_unit, to_unit)
        )
        if from_name == to_name:
            return values
        # Pint raises many exception types for unknown units and mismatched dimensions.
        with suppress(Exception):
            return _get_unit_registry().Quantity(values, from_name).m_as(to_name)
    return None


@cache
def _get_unit_registry() -> Any:
    import pint

    return pint.UnitRegistry()


def _parse_affixes(
    sign: str, inner_sign: str, inner_close: str, close: str, prefix: str, suffix: str
) -> tuple[float, str]:
    """Return the factor to multiply the digits by (NaN for invalid affixes) and the unit."""
    if len(suffix.rstrip("23")) > MAX_UNIT_LENGTH:
        return np.nan, ""
    scale, unit = _parse_scale_and_unit(prefix, suffix.strip())
    return SIGNS.get((sign + inner_sign, inner_close + close), np.nan) * scale, unit


def _parse_scale_and_unit(prefix: str, suffix: str) -> tuple[float, str]:
    prefix, suffix = (UNIT_SYMBOLS.get(affix, affix) for affix in (prefix, suffix.rstrip(".")))
    if prefix:
        if suffix in CURRENCY_MAGNITUDES:
            return CURRENCY_MAGNITUDES[suffix], prefix
        return 1, prefix if suffix == prefix else prefix + suffix
    if suffix in MAGNITUDES:
        return MAGNITUDES[suffix], ""
    if suffix[:1] in MAGNITUDES and suffix[1:].strip() in ("$", "€", "£"):
        return MAGNITUDES[suffix[0]], suffix[-1]
    return 1, suffix


def _parse_digits(digits: pa.Array, decimal_mark: str) -> np.ndarray:
    """Return the unsigned values of `digits`, with NaN where invalid under `decimal_mark`."""
    is_valid = pc.match_substring_regex(digits, f"^(?:{DIGITS_PATTERNS[decimal_mark]})$")
    group_mark = "," if decimal_mark == "." else "."
    literals = pc.if_else(is_valid, digits, None)
    literals = pc.replace_substring_regex(literals, f"[{group_mark}{GROUP_SEPARATORS}]", "")
    if decimal_mark == ",":
        # Indian grouping is valid only with a decimal point. Here it leaves several commas.
        literals = pc.if_else(pc.less(pc.count_substring(literals, ","), 2), literals, None)
        literals = pc.replace_substring(literals, ",", ".")
    return literals.cast(pa.float64()).to_numpy(zero_copy_only=False)
