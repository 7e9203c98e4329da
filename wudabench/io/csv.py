"""A tolerant CSV and TSV reader: it finds the header, repairs records, then parses with Arrow."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from wudabench.errors import UserError
from wudabench.io.parsing import HEADER_SEARCH_ROWS, TEXT_DTYPE, check_size_limit, score_header

# Candidate field separators.
SEPARATORS = ",;\t|"
# The separator used for single-column files, whose cells may contain any of `SEPARATORS`.
SINGLE_COLUMN_SEPARATOR = "\x1f"
# Number of lines sampled to detect row names and column contents.
SAMPLE_LINE_COUNT = 1000
# The horizontal rule under the header in Markdown tables and database shell output.
HEADER_RULE = re.compile(r"(?=.*---)[-+|:,;\s]*")
# A loose match for a number, date or time.
NUMERIC_CELL = re.compile(r"\W{0,3}\d[\d.,:/ -]*\W{0,2}")

# The index of the first data line, the separator and the header's cells.
type Header = tuple[int, str, list[str]]


def read_delimited(path: Path, expected_names: set[str]) -> tuple[pd.DataFrame, dict[int, str]]:
    """Read the file at `path` as text cells. `expected_names` (normalised) locate the header.

    Returns a table with one row per record, including blank ones, and an error message by row
    index for each record with the wrong number of cells. The caller raises that error unless the
    row belongs to a footer.
    """
    csv.field_size_limit(2**24)
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    start, separator, header = _find_header(path, lines, expected_names)
    check_size_limit(path, "columns", len(header))
    records = _RecordReader(path, lines[start:], separator, header)
    del lines
    repaired = io.BytesIO()
    row_errors = {}
    for index, (line, error) in enumerate(records):
        repaired.write(f"{line}\n".encode())
        if error:
            row_errors[index] = error
        if not index % 2**14:
            check_size_limit(path, "cells", index * records.width, at_least=True)
    if not repaired.tell():
        raise UserError(f"{path} has no rows")
    column_names = [str(index) for index in range(records.width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(repaired.getbuffer()),
        pyarrow.csv.ReadOptions(column_names=column_names, block_size=2**25),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(column_names, pa.large_string())),
    )
    frame = table.to_pandas(types_mapper=lambda _: TEXT_DTYPE).set_axis(records.header, axis=1)
    frame.attrs["separator"] = separator
    return frame, row_errors


def _find_header(path: Path, lines: Sequence[str], expected_names: set[str]) -> Header:
    """Score each leading line under each separator, and return the best candidate."""
    candidates = []
    for index, line in enumerate(lines[:HEADER_SEARCH_ROWS]):
        # R's write.table separates with spaces and quotes every name.
        is_r_header = re.match(r'"[^"]*" "', line)
        for separator in SEPARATORS + (" " if is_r_header else ""):
            # A name may contain a line break, but an unmatched quote in a title must not
            # extend further than these lines.
            reader = _make_reader(lines[index : index + 5], separator, strict=True)
            try:
                cells = next(reader)
                line_count = reader.line_num
            except csv.Error:
                cells = line.split(separator)
                line_count = 1
            match_count, filled_count = score_header(cells, expected_names)
            # Among rows with expected names the first wins: a label may equal its column's name.
            tie_breaker = -index if match_count else filled_count
            rank = match_count, filled_count > 1, tie_breaker, filled_count
            candidates.append((rank, index + line_count, separator, cells))
    best_rank, start, separator, header = max(candidates, key=lambda candidate: candidate[0])
    match_count, *_, filled_count = best_rank
    if not filled_count:
        raise UserError(f"{path} is empty")
    if not match_count:
        space_separated = _find_space_separated_header(lines, expected_names)
        if space_separated:
            start, separator, header = space_separated
    if start < len(lines) and HEADER_RULE.fullmatch(lines[start]):
        start += 1
    return start, separator if len(header) > 1 else SINGLE_COLUMN_SEPARATOR, header


def _find_space_separated_header(lines: Sequence[str], expected_names: set[str]) -> Header | None:
    """Return a space-separated header, if there is one.

    A title may also contain an expected name, but is followed by a blank line or by rows of
    other lengths.
    """
    rows = [next(_make_reader([line.strip()], " ")) for line in lines[: 2 * HEADER_SEARCH_ROWS]]
    candidates = []
    for start, header in enumerate(rows[:HEADER_SEARCH_ROWS], 1):
        extra_counts = [len(row) - len(header) for row in rows[start:] if row]
        # Rows have one extra cell if they start with a row name.
        consistent_count = max(extra_counts.count(0), extra_counts.count(1))
        match_count, _ = score_header(header, expected_names)
        if match_count and 2 * consistent_count > len(extra_counts):
            candidates.append(((match_count, bool(rows[start])), (start, " ", header)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _make_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, strict=strict, skipinitialspace=True)


class _RecordReader:
    """Iterates over the data `lines` under `header`, repairing quoting and cell counts."""

    def __init__(self, path: Path, lines: list[str], separator: str, header: list[str]) -> None:
        while lines and not lines[-1].strip():
            lines.pop()
        self.path = path
        self.lines = lines
        self.separator = separator
        cell = rf' *"((?:[^"]|"")*+)" *|([^{separator}]*)'
        self.cell_pattern = re.compile(rf"(?:^|(?<=[{separator}]))(?:{cell})(?=[{separator}]|$)")
        self.header = ["", *header] if self._has_row_names(len(header)) else header
        self.width = len(self.header)
        # The header may have a trailing separator that the rows lack, or vice versa.
        self.min_width = max(number for number, name in enumerate(self.header, 1) if name.strip())

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Yield each record as a well-formed line, with an error message or ""."""
        index = 0
        while index < len(self.lines):
            line = self.lines[index]
            if (
                '"' not in line
                and self.separator != " "
                and line.count(self.separator) == self.width - 1
            ):
                index += 1
                yield line, ""
                continue
            cells, line_count = self._parse_record(index)
            index += line_count
            error = ""
            if not self._has_valid_width(cells) and "".join(cells).strip():
                counts = f"{len(cells)} cells where the header has {self.width}"
                error = f"{self.path} has a row of {counts}: {line[:60]!r}"
                if len(cells) > self.width:
                    cells = [self.separator.join(cells)]
            padded = (cells + [""] * self.width)[: self.width]
            quoted = ('"{}"'.format(cell.replace('"', '""')) for cell in padded)
            yield self.separator.join(quoted), error

    def _parse_record(self, start: int) -> tuple[list[str], int]:
        """Return the cells and the line count of the record that begins at line `start`."""
        remaining = (f"{self.lines[index]}\n" for index in range(start, len(self.lines)))
        reader = _make_reader(remaining, self.separator, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            return self._parse_single_line(self.lines[start]), 1
        line_count = reader.line_num
        if self._has_valid_width(cells) and (
            line_count == 1 or not self._are_separate_rows(self.lines[start : start + line_count])
        ):
            return cells, line_count
        return self._parse_single_line(self.lines[start]), 1

    def _parse_single_line(self, line: str) -> list[str]:
        """Return the cells of `line`, treating a quote that encloses no cell as a literal."""
        lenient = next(csv.reader([line], delimiter=self.separator))
        candidates = self._split_quoted(line), line.split(self.separator), lenient
        return next(filter(self._has_valid_width, candidates), candidates[0])

    def _split_cells(self, line: str) -> list[str]:
        if self.separator == " ":  # Aligned columns are separated by runs of spaces.
            return next(_make_reader([line], " "))
        return self._split_quoted(line)

    def _split_quoted(self, line: str) -> list[str]:
        matches = self.cell_pattern.findall(line)
        return [quoted.replace('""', '"') or unquoted for quoted, unquoted in matches]

    def _has_valid_width(self, cells: list[str]) -> bool:
        return len(cells) >= self.min_width and not "".join(cells[self.width :]).strip()

    def _are_separate_rows(self, lines: list[str]) -> bool:
        """Return whether `lines` between two quotes are separate rows, not one multi-line cell."""
        rows = [self._parse_single_line(line) for line in lines if line.strip()]
        if not all(map(self._has_valid_width, rows)):
            return False
        if self.width == 1:
            return self._are_separate_single_column_rows(lines)
        if self.separator == "\t":
            return True
        matches = [
            row[index] in values or (is_numeric and bool(NUMERIC_CELL.fullmatch(row[index])))
            for index, (values, is_numeric) in self._column_profiles.items()
            for row in rows
        ]
        return all(matches) if matches else len(rows) > 2

    def _are_separate_single_column_rows(self, lines: list[str]) -> bool:
        """With one column, the only evidence is the quoting style of the rest of the file."""
        if self.path.suffix.lower() != ".csv" or self._quoting_counts["unescaped"]:
            return True
        has_escaped_quote = '""' in "".join(lines)
        if self._quoting_counts["quoted"] or len(lines) <= 4 or has_escaped_quote or "" in lines:
            return False
        raise UserError(
            f"{self.path}: the {len(lines)} lines from {lines[0][:40]!r} may be one quoted cell, "
            "or separate rows with unmatched quotes; add a column of row numbers"
        )

    @cached_property
    def _quoting_counts(self) -> Counter[str]:
        """Counts of fully quoted lines, and of lines with an unescaped inner quote."""
        interiors = (line[1:-1].replace('""', "") for line in self.lines if '"' in line[1:-1])
        return Counter(
            quoted=sum(len(line) > 2 and line[0] == line[-1] == '"' for line in self.lines),
            unescaped=sum('"' in text.strip('"') for text in interiors),
        )

    @cached_property
    def _column_profiles(self) -> dict[int, tuple[set[str], bool]]:
        """By index of a numeric or low-cardinality column: its values, and if it is numeric."""
        lines = islice((line for line in self.lines if '"' not in line), SAMPLE_LINE_COUNT)
        rows = filter(self._has_valid_width, (line.split(self.separator) for line in lines))
        profiles = {}
        for index, cells in enumerate(islice(zip(*rows), self.min_width)):
            is_numeric = 2 * sum(bool(NUMERIC_CELL.fullmatch(cell)) for cell in cells) > len(cells)
            if is_numeric or len(set(cells)) < len(cells) / 5:
                profiles[index] = {*cells, ""}, is_numeric
        return profiles

    def _has_row_names(self, header_width: int) -> bool:
        """Detect R's format, in which each row starts with a unique name that has no header."""
        lines = [line for line in self.lines[:SAMPLE_LINE_COUNT] if line.strip()]
        rows = [row for row in map(self._split_cells, lines) if len(row) >= header_width]
        row_names = [row[0] for row in rows if len(row) == header_width + 1]
        if len(row_names) <= 0.9 * len(rows) or not any(row[-1].strip() for row in rows):
            return False
        return len(set(row_names)) == len(row_names) and (
            len(row_names) > 5 or lines[0].startswith('"') or self.separator == "\t"
        )
