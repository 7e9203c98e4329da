"""Column types for durations, times of day and dates."""

import re
import warnings
from collections import Counter
from typing import ClassVar, Literal, Self

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace

from wudabench.io.parsing import RawColumn, match_pattern
from wudabench.preprocessing.columns import Column

SECONDS_PER_DAY = 86_400
DAYS_PER_YEAR = 365.25
SECONDS_PER_UNIT = {"d": SECONDS_PER_DAY, "h": 3600, "m": 60, "s": 1}

# A colon-separated time with optional days and AM/PM: "2 days, 1:02:03" or "1:02 pm".
CLOCK_TIME = re.compile(
    r"(?i)(?:(-?\d+) ?d(?:ays?)?,? \+?)?(-?)(\d+):(\d\d)(?::(\d\d(?:[.,]\d+)?))?"
    r"\s?(?:([ap])\.?m\.?)?"
)
# One amount with a time unit ("2 min"), and a sequence of them ("1h 2m" or "PT1H2M").
DURATION_TERM = (
    r"(\d+(?:[.,]\d+)?) ?(d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
)
DURATION = rf"(?i:(PT?)?({DURATION_TERM}[ ,T]*)+)"

# The components of `DATE`, which matches a date with an optional time.
MONTH_NAME = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\\.?"
YEAR_FIRST = r"[12]\d{3}([-/.]\d\d?[-/.]\d\d?|-[01]\d)"
YEAR_LAST = r"\d\d?[-/]\d\d?[-/](\d{4}|\d\d)|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
NAMED_MONTH_DATE = (
    r"([a-z]{3,9},? )?"
    rf"((\d\d?(st|nd|rd|th|\.)?[ -]?)?{MONTH_NAME}|{MONTH_NAME} \d\d?(st|nd|rd|th)?)"
    r",?[ -]?(\d{4}|\d\d)"
)
TIME_SEPARATOR = "(?i:T|,? (at )?)"
OPTIONAL_TIME = rf"({TIME_SEPARATOR}\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?)?"
DATE = f"(?i:({YEAR_FIRST}|{YEAR_LAST}|{NAMED_MONTH_DATE}){OPTIONAL_TIME})"
# The end of a time (group 1), followed by its time zone.
TIME_ZONE = r"(?i)(:\d\d([.,]\d+)?( ?[ap]m)?) ?(z|utc|gmt|[a-z]{2,3}t)?([+-]\d\d:?(\d\d)?)?$"
# Regex substitutions applied, in order, before a date is parsed.
DATE_SUBSTITUTIONS = {
    "\u202f": " ",
    TIME_ZONE: r"\1",
    r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]": r"\1-\2-\3",
    r"^([A-Za-z]{3})-(\d\d)$": r"1-\1-\2",  # A spreadsheet's month and year, such as Mar-24.
}
# Column names under which large numbers are read as Unix time.
TIMESTAMP_NAME = re.compile(r"(?i)time|date|stamp|epoch|created|updated|(\b|_)(ts|at)$")

DatePart = Literal["date", "season", "weekday", "time of day"]
# The number of features that encode each part of a date.
PART_WIDTHS = {"date": 1, "season": 2, "weekday": 3, "time of day": 2}


class DurationColumn(Column, frozen=True, tag="duration"):
    """Durations such as 1:02:03, 1h 2m 3s or PT1H2M3S, encoded in seconds."""

    # Whether 2:03 means minutes and seconds rather than hours and minutes.
    minutes_first: bool = False

    display_name: ClassVar[str] = "durations"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        sample = pd.concat([source.sample, target.sample])
        # With a single unit per cell, "5m" may be metres, so the column is left to NumericColumn.
        if not match_pattern(sample, r".*\d:\d.*|P.*|.*\d ?[a-zA-Z]+,? ?\d.*").any():
            return None
        has_seconds = match_pattern(sample, r".*:\d\d:([1-5]\d|0[1-9]).*").any()
        column = cls(name, minutes_first=bool(has_seconds))
        return column if np.isfinite(column._parse_seconds(source.sample)).mean() > 0.9 else None

    def read(self, cells: RawColumn) -> np.ndarray:
        seconds = self._parse_seconds(cells.text)
        cells.raise_for_invalid(np.isnan(seconds) & ~cells.missing, "is not a time such as 1:02:03")
        return seconds[:, None]

    def _parse_seconds(self, text: pd.Series) -> np.ndarray:
        codes, unique_cells = pd.factorize(text)
        return np.array([self._parse_cell(cell) for cell in unique_cells], float)[codes]

    def _parse_cell(self, cell: str) -> float:
        """Return the duration in `cell` in seconds, or NaN if it is invalid."""
        if len(cell) > 60:
            return np.nan
        clock = CLOCK_TIME.fullmatch(cell)
        if not clock:
            terms = re.findall(DURATION_TERM, cell.lower()) if re.fullmatch(DURATION, cell) else []
            if not terms:
                return np.nan
            return sum(
                float(amount.replace(",", ".")) * SECONDS_PER_UNIT[unit[0]]
                for amount, unit in terms
            )
        days, sign, hours, minutes, seconds, meridiem = clock.groups("")
        hour_count = int(hours) % 12 + 12 * (meridiem in "pP") if meridiem else int(hours)
        total = 3600 * hour_count + 60 * int(minutes) + float(seconds.replace(",", ".") or 0)
        if self.minutes_first and not (seconds or meridiem or days):
            total /= 60
        return SECONDS_PER_DAY * int(days or 0) + (-total if sign else total)


class TimeOfDayColumn(DurationColumn, frozen=True, tag="timeofday"):
    """A fraction of the day, plus its cyclic encoding so that 23:59 is close to 00:01."""

    display_name: ClassVar[str] = "times of day"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        if not source.sample.str.contains(":").any():
            return None
        seconds = cls(name)._parse_seconds(source.sample)
        valid = seconds[np.isfinite(seconds)]
        if len(valid) <= 0.9 * len(seconds) or valid.min() < 0 or valid.max() > SECONDS_PER_DAY:
            return None
        # Durations seldom approach 24 hours without exceeding it.
        return cls(name) if valid.max() > 0.7 * SECONDS_PER_DAY else None

    def read(self, cells: RawColumn) -> np.ndarray:
        day_fraction = super().read(cells)[:, 0] / SECONDS_PER_DAY
        return np.c_[day_fraction, _encode_cyclic(day_fraction)]

    @property
    def width(self) -> int:
        return 3


class DateColumn(Column, frozen=True, tag="date"):
    """Dates and timestamps in local time: a time zone is dropped, not converted."""

    # The components that are encoded as features.
    parts: tuple[DatePart, ...]
    # How to read 03/04/2024, or None if the training data did not determine it.
    order: Literal["day-first", "month-first"] | None = None
    # For dates stored as numbers: Unix-time ticks per day, or 0 for the form 20241231.
    ticks_per_day: int | None = msgspec.field(default=None, name="per_day")

    display_name: ClassVar[str] = "dates"

    @classmethod
    def infer_type(cls, name: str, source: RawColumn, target: RawColumn) -> Self | None:
        ticks_per_day = None
        if source.floats is not None:
            ticks_per_day = _infer_ticks_per_day(name, source.floats)
            if ticks_per_day is None:
                return None
        elif match_pattern(_normalise_dates(source.sample), DATE).mean() <= 0.9:
            return None
        format_counts = [cls(name, ()).count_formats(cells) for cells in (source, target)]
        margins = [counts["day-first"] - counts["month-first"] for counts in format_counts]
        source_days, target_days = (
            _parse_days(cells.sample, (margin or sum(margins)) > 0, ticks_per_day)
            for cells, margin in zip((source, target), margins)
        )
        source_days = source_days[np.isfinite(source_days)]
        target_days = target_days[np.isfinite(target_days)]
        if len(source_days) <= 0.9 * len(source.sample):
            return None
        # Only periodic components generalise to a target outside the source's date range.
        is_in_range = (source_days.min() <= target_days) & (target_days <= source_days.max())
        overlaps = not len(target_days) or np.mean(is_in_range) > 0.5
        span = np.ptp(source_days)
        is_informative: dict[DatePart, bool] = {
            "date": bool(overlaps),
            "season": span > (DAYS_PER_YEAR / 2 if overlaps else 0.9 * DAYS_PER_YEAR),
            "weekday": span >= 6,
            "time of day": np.ptp(source_days % 1) > 0 and (overlaps or span > 1),
        }
        parts = tuple(part for part in is_informative if is_informative[part])
        return cls(name, parts, None, ticks_per_day)

    def count_formats(self, cells: RawColumn) -> Counter[str]:
        first, second = _extract_day_and_month(cells.text)
        is_dotted = match_pattern(cells.text, r"\d\d?\.\d.*")
        day_first = (first > 12) | (is_dotted & (second <= 12))
        month_first = second > 12
        return Counter({"day-first": int(day_first.sum()), "month-first": int(month_first.sum())})

    def resolve_format(self, cells: RawColumn) -> Self:
        order = cells.options.date_order or cells.detect_format("day-first", "month-first")
        return replace(self, order=order or self.order)

    def read(self, cells: RawColumn) -> np.ndarray:
        specified = cells.options.date_order
        detected = cells.detect_format("day-first", "month-first")
        order = specified or self.order or detected
        is_mixed = cells.format_counts["day-first"] and cells.format_counts["month-first"]
        if not specified and (not order or is_mixed or detected not in (None, order)):
            first, second = _extract_day_and_month(cells.text)
            cells.raise_for_invalid(
                (first <= 12) & (second <= 12) & (first != second),
                "may be day-first or month-first; pass --dates, or write it as 2024-12-31",
            )
        days = _parse_days(cells.text, order == "day-first", self.ticks_per_day)
        cells.raise_for_invalid(np.isnan(days) & ~cells.missing, "is not a date")
        weekday = (np.floor(days) + 3) % 7  # 1 January 1970 was a Thursday.
        features = {
            "date": days,
            "season": _encode_cyclic(days / DAYS_PER_YEAR),
            "weekday": np.c_[_encode_cyclic(weekday / 7), weekday // 5],
            "time of day": _encode_cyclic(days % 1),
        }
        return np.column_stack([np.empty((len(days), 0)), *(features[part] for part in self.parts)])

    @property
    def width(self) -> int:
        return sum(PART_WIDTHS[part] for part in self.parts)


def _encode_cyclic(periods: np.ndarray) -> np.ndarray:
    """Return the cosine and sine [row, 2] of a phase measured in `periods`.

    They are rounded so that a constant phase has a standard deviation of exactly zero.
    """
    return np.c_[np.cos(2 * np.pi * periods), np.sin(2 * np.pi * periods)].round(9)


def _normalise_dates(text: pd.Series) -> pd.Series:
    """Strip time zones from `text`, and rewrite the formats that pandas would misparse."""
    for pattern, replacement in DATE_SUBSTITUTIONS.items():
        text = text.str.replace(pattern, replacement, regex=True)
    return text


def _infer_ticks_per_day(name: str, numbers: np.ndarray) -> int | None:
    """Return `DateColumn.ticks_per_day` for a numeric column, or None if it holds no dates."""
    valid = numbers[~np.isnan(numbers)]
    if valid.min() > 1.9e7 and valid.max() < 2.1e7:
        return 0 if (valid // 100 % 100 <= 12).all() and (valid % 100 <= 31).all() else None
    # Unix time resembles any other large number, so the column name must also match.
    for ticks_per_second in (1, 1000):
        is_in_range = 5e8 < valid.min() / ticks_per_second < valid.max() / ticks_per_second < 4e9
        if is_in_range and TIMESTAMP_NAME.search(name):
            return SECONDS_PER_DAY * ticks_per_second
    return None


def _extract_day_and_month(text: pd.Series) -> np.ndarray:
    """Return the first two numbers [2, row] of year-last dates, as written, and NaN elsewhere."""
    numbers = np.full((2, len(text)), np.nan)
    is_year_last = match_pattern(text, f"({YEAR_LAST}).*")
    if is_year_last.any():
        numbers[:, is_year_last] = text[is_year_last].str.extract(r"(\d+)\D(\d+)").astype(float).T
    return numbers


def _parse_days(text: pd.Series, day_first: bool, ticks_per_day: int | None) -> np.ndarray:
    """Return the days since 1970 for each cell of `text`, or NaN if it is not a date."""
    if ticks_per_day:
        ticks = pd.to_numeric(text.astype(object), errors="coerce").to_numpy(float)
        return np.where(np.isnan(ticks), _parse_days(text, day_first, None), ticks / ticks_per_day)
    if ticks_per_day == 0:
        text = text.str.replace(r"^(\d{4})(\d\d)(\d\d)(\.0)?$", r"\1-\2-\3", regex=True)
    text = _normalise_dates(text)
    days = np.full(len(text), np.nan)
    is_date = match_pattern(text, DATE)
    is_year_first = match_pattern(text, r"\d{4}.*")
    # With dayfirst=True, pandas would read 2024/03/05 as 3 May.
    for mask, use_day_first in (
        (is_date & is_year_first, False),
        (is_date & ~is_year_first, day_first),
    ):
        # Dates and times are parsed separately, because each has few distinct values.
        dates = text[mask].str.replace(TIME_SEPARATOR + r"\d\d?:.*", "", regex=True)
        times = text[mask].str.replace(r"^[^:]*?(\d\d?:|$)", r"1970-01-01 \1", regex=True)
        milliseconds = _parse_milliseconds(dates, use_day_first) + _parse_milliseconds(times, False)
        days[mask] = milliseconds / (1000 * SECONDS_PER_DAY)
    return days


def _parse_milliseconds(text: pd.Series, day_first: bool) -> np.ndarray:
    codes, unique_cells = pd.factorize(text)
    with warnings.catch_warnings(action="ignore"):
        parsed = pd.to_datetime(unique_cells, format="mixed", dayfirst=day_first, errors="coerce")
    milliseconds = parsed.to_numpy("datetime64[ms]").view(np.int64)
    return np.where(parsed.isna(), np.nan, milliseconds)[codes]
