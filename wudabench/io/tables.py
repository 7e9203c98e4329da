"""Readers for CSV, TSV, Excel, Parquet and JSON Lines tables, and detection of their footers."""

__lazy_modules__ = ["pyarrow.parquet"]

import json
import logging
import re
import zipfile
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyarrow.parquet import read_metadata

from wudabench.errors import UserError
from wudabench.io.csv import read_delimited
from wudabench.io.parsing import (
    HEADER_SEARCH_ROWS,
    SAMPLE_ROW_COUNT,
    TEXT_DTYPE,
    Numerals,
    RawColumn,
    check_size_limit,
    is_missing,
    normalise_column_name,
    score_header,
    to_text,
)

log = logging.getLogger("wudabench")

# In worksheet XML, a merged range that spans several rows.
VERTICAL_MERGE = re.compile(rb'mergeCell ref="[A-Z]+(\d+):[A-Z]+(?!\1")')
# Number of trailing non-blank rows searched for a footer.
MAX_FOOTER_ROWS = 20
# The start of a typical footnote.
NOTE_PREFIX = re.compile(
    r"(?i)[*†©]|#\s|\+?-{3}|\(?\d+ (rows?|records?)\b|(sources?|notes?|quelle|n)\s?[:=]"
    r"|(exported|generated|printed|downloaded|copyright|confidential|end of|page \d|last updated)\b"
)
# The caption of a totals row.
TOTAL_CAPTION = re.compile(
    r"(?i)((grand|overall) )?(totals?|sums?|summe|gesamt"
    r"|totale|totaal|average|mean|合计|总计|合計)\W*"
)
# Number of data rows required before a row with no keyword is taken for a footer.
MIN_DATA_ROWS = 10
# A total with no caption must exceed its column's largest magnitude by this factor.
MIN_TOTAL_RATIO = 3


def read_table(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """Read the table at `path`, without its title rows and footer.

    `expected` are column names that distinguish the header from titles and notes.
    """
    suffix = path.suffix.lower()
    expected_names = {normalise_column_name(name) for name in expected}
    if suffix == ".parquet":
        table = _read_parquet(path)
    elif suffix == ".jsonl":
        table = _read_json_lines(path)
    elif suffix == ".xlsx":
        table = _clean_table(path, _read_excel(path, expected_names), {})
    else:
        table = _clean_table(path, *read_delimited(path, expected_names))
    table.attrs["origin"] = str(path)
    return table


def _read_parquet(path: Path) -> pd.DataFrame:
    metadata = read_metadata(path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    cell_count = sum(
        group.column(index).num_values for group in groups for index in range(group.num_columns)
    )
    check_size_limit(path, "cells", cell_count)
    table = pd.read_parquet(path)
    return table.reset_index(drop=table.index.names == [None])


def _read_json_lines(path: Path) -> pd.DataFrame:
    records = []
    with path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                records.append({**json.loads(line)})
            except (ValueError, TypeError) as error:
                raise UserError(f"{path}, line {line_number} is not one JSON object") from error
            check_size_limit(path, "rows", len(records), at_least=True)
    check_size_limit(path, "cells", len(records) * len(set().union(*records)))
    return pd.DataFrame(records)


def _read_excel(path: Path, expected_names: set[str]) -> pd.DataFrame:
    """Read the sheet with the best header. Cells keep their types, so numbers are unambiguous."""
    with zipfile.ZipFile(path) as archive:
        byte_count = sum(member.file_size for member in archive.infolist())
        check_size_limit(f"{path}, decompressed,", "bytes", byte_count)
        members = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        has_merges = any(VERTICAL_MERGE.search(archive.read(name)) for name in members)
    # openpyxl's faster read-only mode does not expose merged cells.
    with pd.ExcelFile(path, "openpyxl", engine_kwargs={"read_only": not has_merges}) as file:
        sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False)
        if has_merges:
            _fill_merged_cells(file.book, sheets)
    candidates = {}
    for name, sheet in sheets.items():
        cells = sheet.fillna("#N/A")
        ranks = []
        for row in cells[:HEADER_SEARCH_ROWS].to_numpy(str):
            match_count, filled_count = score_header(row, expected_names)
            ranks.append((match_count, filled_count > 1 if match_count else filled_count))
        if ranks:
            candidates[name] = max(ranks), ranks.index(max(ranks)), cells
    if not candidates:
        raise UserError(f"{path} is empty")
    best_rank, header_index, cells = max(candidates.values(), key=lambda candidate: candidate[0])
    tied = [repr(name) for name, candidate in candidates.items() if candidate[0] == best_rank]
    if len(tied) > 1:
        raise UserError(
            f"{path} has several sheets that could hold the data ({', '.join(tied)}); keep only one"
        )
    return cells[header_index + 1 :].set_axis(list(map(str, cells.iloc[header_index])), axis=1)


def _fill_merged_cells(workbook: Any, sheets: Mapping[str, pd.DataFrame]) -> None:
    """Copy each merged cell's value, which is stored in its first row, to its other rows."""
    for sheet in workbook.worksheets:
        cells = sheets[sheet.title]
        for area in sheet.merged_cells.ranges:
            top, left = area.min_row - 1, area.min_col - 1
            if top < len(cells) and left < cells.shape[1]:
                cells.iloc[top : area.max_row, left] = cells.iloc[top, left]


def _clean_table(path: Path, table: pd.DataFrame, row_errors: Mapping[int, str]) -> pd.DataFrame:
    """Drop blank rows, repeated headers, the footer, and empty unnamed columns.

    Raises the first of `row_errors` (messages by row index) that lies above the footer.
    """
    check_size_limit(path, "cells", table.size)
    names = [name.strip() for name in table.columns]
    kept_columns = []
    is_blank = np.ones(len(table), bool)
    is_header = np.ones(len(table), bool)
    for index, name in enumerate(names):
        text = to_text(table.iloc[:, index])
        is_empty = (text == "").to_numpy(bool)
        is_blank &= is_empty
        is_header &= (text == name).to_numpy(bool)
        if name or not is_empty.all():
            kept_columns.append(index)
    unnamed_numbers = count(1)
    kept_names = [names[index] or f"unnamed {next(unnamed_numbers)}" for index in kept_columns]
    table = table.iloc[:, kept_columns].set_axis(kept_names, axis=1)
    end = _find_footer_start(table, is_blank, row_errors)
    for index, message in row_errors.items():
        if index < end:
            raise UserError(message)
    if end < len(table):
        footer = " ".join(to_text(table.iloc[end])).strip()[:60]
        log.warning("%s: dropped the footer (totals or notes) that starts at %r.", path, footer)
    is_dropped = is_blank | is_header
    # With one column, a blank row is an empty cell, unless the file is double-spaced.
    is_double_spaced = len(table) > 4 and (is_blank[::2].all() or is_blank[1::2].all())
    if len(kept_columns) == 1 and not is_double_spaced:
        is_dropped = np.zeros_like(is_blank)
        if end < len(table):
            end = int(np.flatnonzero(~is_blank[:end])[-1]) + 1
    is_dropped[end:] = True
    return (table[~is_dropped] if is_dropped.any() else table).reset_index(drop=True)


def _find_footer_start(
    table: pd.DataFrame, is_blank: np.ndarray, ragged_rows: Collection[int]
) -> int:
    """Return the index of the first footer row, or `len(table)` if there is no footer.

    `is_blank` is a mask [row]. `ragged_rows` are the indices of rows with the wrong cell count.
    """
    end = len(table)
    filled_rows = np.flatnonzero(~is_blank)
    for position in range(len(filled_rows) - 1, max(len(filled_rows) - MAX_FOOTER_ROWS, 0), -1):
        row = filled_rows[position]
        rows_above = filled_rows[:position]
        cells = to_text(table.iloc[row]).tolist()
        # In a multi-line footer, the blank separator row precedes the first line only.
        lookback = 1 if len(cells) == 1 else 5
        follows_blank = bool(is_blank[max(row - lookback, filled_rows[0]) : row].any())
        is_note = _is_note(cells, table, rows_above, follows_blank, row in ragged_rows)
        if not (is_note or _is_total(cells, table, rows_above)):
            break
        end = row
    return end


def _is_note(
    cells: list[str],
    table: pd.DataFrame,
    rows_above: np.ndarray,
    follows_blank: bool,
    is_ragged: bool,
) -> bool:
    """Return whether the row `cells` is a footnote rather than data."""
    filled_count = sum(map(bool, cells))
    if not all(cells[:filled_count]):
        return False
    if filled_count > max(2, len(cells) // 2) and not is_ragged:
        return False
    has_note_prefix = bool(NOTE_PREFIX.match(cells[0]))
    is_sparse = is_ragged or 2 * filled_count <= len(cells)
    is_prose = bool(re.search(r"[^\W\d]{2}.* .*\w|\w .*[^\W\d]{2}", cells[0][:200]))
    # Sample the upper half, which excludes the footer itself.
    sample_rows = rows_above[: min(len(rows_above) // 2 + 1, SAMPLE_ROW_COUNT)]
    if to_text(table.iloc[sample_rows, 0]).str.contains(" ").any():
        # The first column holds phrases, so require stronger evidence.
        if follows_blank and has_note_prefix and filled_count == 1:
            return True
        return is_sparse and (has_note_prefix or (follows_blank and is_prose))
    return has_note_prefix or (is_sparse and is_prose and len(rows_above) >= MIN_DATA_ROWS)


def _is_total(cells: list[str], table: pd.DataFrame, rows_above: np.ndarray) -> bool:
    """Return whether the row `cells` holds sums or means of `rows_above`."""
    text = pd.Series(cells, dtype=TEXT_DTYPE)
    numerals = Numerals(text)
    captions = np.flatnonzero(~numerals.valid & ~is_missing(text))
    if len(captions) > 2 or not all(TOTAL_CAPTION.fullmatch(cells[index]) for index in captions):
        return False
    if any((to_text(table.iloc[rows_above, index]) == cells[index]).any() for index in captions):
        return False  # The apparent caption is a regular value of its column.
    has_caption = bool(len(captions))
    aggregates = (
        _identify_aggregate(numerals, index, table.iloc[rows_above, index], has_caption)
        for index in np.flatnonzero(numerals.valid).tolist()
    )
    if has_caption:
        return any(aggregates)
    has_sum = False
    for aggregate in aggregates:
        if not aggregate:
            return False
        has_sum |= aggregate == "sum"
    return has_sum


def _identify_aggregate(
    row: Numerals, index: int, column: pd.Series, has_caption: bool
) -> str | None:
    """Return "sum" or "mean" if cell `index` of `row` is that of `column`, up to rounding.

    Returns "small sum" for a sum with no caption that could be a coincidence.
    """
    sample = Numerals(to_text(column.iloc[:SAMPLE_ROW_COUNT]))
    detected_mark = max(".,", key=(sample.format_counts + row.format_counts).__getitem__)
    for mark in detected_mark if sample.format_counts.total() else ".,":
        value = row.get_values(mark)[index]
        if len(column) <= SAMPLE_ROW_COUNT:
            values = sample.get_values(mark)
        else:
            values = _parse_column(column, mark)
        values = values[np.isfinite(values)]
        if not len(values):
            continue
        # Each cell may have been rounded to its displayed precision.
        decimals = next((n for n in range(7) if np.allclose(values, values.round(n), 0, 1e-9)), 7)
        tolerance = 10.0**-decimals * (len(values) ** 0.5 if decimals else 0.5) + 1e-5 * abs(value)
        is_large = (
            len(values) >= MIN_DATA_ROWS and abs(value) > MIN_TOTAL_RATIO * np.abs(values).max()
        )
        if abs(value - values.sum()) <= tolerance:
            return "sum" if has_caption or is_large else "small sum"
        if abs(value - values.mean()) <= 10.0**-decimals:
            return "mean"
    return None


def _parse_column(column: pd.Series, decimal_mark: str) -> np.ndarray:
    floats = RawColumn(column).floats if decimal_mark == "." else None
    return Numerals(to_text(column)).get_values(decimal_mark) if floats is None else floats
