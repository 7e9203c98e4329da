"""Inference of a table's column types, and conversion of its cells to matrices."""

__lazy_modules__ = ["sklearn.feature_extraction.text"]

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace
from sklearn.feature_extraction.text import CountVectorizer

from wudabench.errors import UserError
from wudabench.io.parsing import (
    ParseOptions,
    RawColumn,
    check_size_limit,
    find_columns,
    get_table_origin,
    index_columns,
    normalise_categories,
    normalise_column_name,
)
from wudabench.preprocessing.columns import (
    MAX_LEVELS,
    TOKEN_PATTERN,
    CategoryColumn,
    IdColumn,
    TextColumn,
    UniqueStringColumn,
    is_group_id,
)
from wudabench.preprocessing.numeric import (
    BooleanColumn,
    NumericColumn,
    PatternColumn,
    VectorColumn,
)
from wudabench.preprocessing.temporal import DateColumn, DurationColumn, TimeOfDayColumn

log = logging.getLogger("wudabench")

# Maximum number of unigrams and bigrams in the vocabulary.
MAX_VOCABULARY_SIZE = 5000
# Maximum number of rows per table sampled to build the vocabulary.
VOCABULARY_SAMPLE_ROWS = 20_000
# A table's budget of levels beyond `MAX_LEVELS` per column, and of the one-hot cells they add.
MAX_EXTRA_LEVELS = 900
MAX_EXTRA_CELLS = 50_000_000
# Column types in order of precedence: the first whose `infer_type` succeeds is used.
COLUMN_TYPES = (
    IdColumn,
    BooleanColumn,
    DateColumn,
    TimeOfDayColumn,
    DurationColumn,
    NumericColumn,
    PatternColumn,
    UniqueStringColumn,
    TextColumn,
    CategoryColumn,
)
# The same for columns that hold only float literals.
FLOAT_COLUMN_TYPES = (DateColumn, IdColumn, NumericColumn)
# The tokeniser of model format 1. The V1 definitions make such models parse as in their training.
TOKEN_PATTERN_V1 = r"(?u)\b\w\w+\b"


class NumericColumnV1(NumericColumn, frozen=True, tag="number1"):
    """A numeric column of model format 1. No decimal mark is stored, so it is detected per file."""

    def _get_decimal_mark(self, cells: RawColumn) -> str:
        return cells.options.decimal or max(".,", key=cells.file_format_counts.__getitem__)

    def _is_ambiguous(self, cells: RawColumn, mark: str) -> bool:
        is_undetermined = not (cells.options.decimal or cells.detect_format(".", ","))
        return is_undetermined and super()._is_ambiguous(cells, mark)


class CategoryColumnV1(CategoryColumn, frozen=True, tag="category1"):
    """A categorical column of model format 1. Each missing-value marker is a separate level."""

    def _match_levels(self, cells: RawColumn) -> pd.Series:
        return normalise_categories(cells.text)


type AnyColumn = (
    VectorColumn | IdColumn | BooleanColumn | DateColumn | TimeOfDayColumn | DurationColumn
    | NumericColumn | PatternColumn | UniqueStringColumn | TextColumn | CategoryColumn
    | NumericColumnV1 | CategoryColumnV1
)  # fmt: skip


class TableSchema(msgspec.Struct, frozen=True):
    """The column types and vocabulary of a table. It is serialised in saved models."""

    # Sorted by normalised name, so that a file's column order does not matter.
    column_specs: list[AnyColumn] = msgspec.field(name="kinds")
    vocabulary: list[str] = []
    # Whether text is tokenised with `TOKEN_PATTERN_V1`.
    uses_v1_tokeniser: bool = msgspec.field(default=False, name="spaced_words")
    # Whether tokens are counted for each text column separately, not on the joined text.
    separate_texts: bool = msgspec.field(default=False, name="texts_apart")

    @property
    def feature_names(self) -> list[str]:
        """The names of all columns other than ids."""
        return [column.name for column in self.column_specs if column.block != "ids"]

    @property
    def texts(self) -> list[str]:
        """The names of the text columns."""
        return [column.name for column in self.column_specs if column.block == "text"]

    def resolve_format(self, table: pd.DataFrame, options: ParseOptions) -> Self:
        """Return this schema with the formats given in `options` or detected in `table`."""
        resolved = {
            column.name: column.resolve_format(cells)
            for column, cells in self._iterate_cells(table, options)
        }
        return replace(
            self, column_specs=[resolved.get(column.name, column) for column in self.column_specs]
        )

    def with_vocabulary(self, *tables: pd.DataFrame) -> Self:
        """Return this schema with a vocabulary fitted on the text columns of `tables`."""
        names = self.texts
        if not names:
            return self
        samples = (table.iloc[:: len(table) // VOCABULARY_SAMPLE_ROWS + 1] for table in tables)
        texts = (
            _join_texts([RawColumn(sample[label]).text for label in find_columns(sample, names)])
            for sample in samples
        )
        vectorizer = self._make_vectorizer(min_df=2, max_features=MAX_VOCABULARY_SIZE)
        try:
            vectorizer.fit(pd.concat(texts))
        except ValueError as error:
            raise UserError(
                f"no token occurs in two rows of the text column {names[0]!r}; "
                "exclude it with --ignore"
            ) from error
        return replace(self, vocabulary=vectorizer.get_feature_names_out().tolist())

    def read(
        self, table: pd.DataFrame, options: ParseOptions
    ) -> tuple[np.ndarray, np.ndarray, list[pd.Series]]:
        """Parse `table` with `options`.

        Returns the numbers [row, feature], the one-hot levels [row, level], and the texts: one
        series per text column if `separate_texts`, otherwise at most one joined series.
        """
        cell_count = len(table) * sum(column.width for column in self.column_specs)
        check_size_limit(get_table_origin(table), "cells", cell_count)
        blocks = {}
        for block, dtype in (("numbers", float), ("levels", bool)):
            width = sum(column.width for column in self.column_specs if column.block == block)
            blocks[block] = np.empty((len(table), width), dtype, "F")
        texts = []
        for (column, cells), (_, span) in zip(
            self._iterate_cells(table, options), self.iterate_slices()
        ):
            if column.block == "text":
                texts.append(column.read(cells))
            else:
                blocks[column.block][:, span] = column.read(cells)
        if texts and not self.separate_texts:
            texts = [_join_texts(texts)]
        return blocks["numbers"], blocks["levels"], texts

    def iterate_slices(self) -> Iterator[tuple[AnyColumn, slice]]:
        """Yield each feature column with the slice that it occupies in its block."""
        offsets = Counter[str]()
        for column in self.column_specs:
            if column.block != "ids":
                yield column, slice(offsets[column.block], offsets[column.block] + column.width)
                offsets[column.block] += column.width

    def count_tokens(self, texts: Iterable[str]) -> Any:
        """Return the sparse bag-of-words counts [text, token] of `texts`."""
        return self._make_vectorizer(vocabulary=self.vocabulary).transform(texts)

    def get_ids(self, table: pd.DataFrame) -> dict[str, Sequence[Any]]:
        """Return, by name, the text of the id columns that are present in `table`."""
        labels = index_columns(table)
        ids: dict[str, Sequence[Any]] = {}
        for column in self.column_specs:
            key = normalise_column_name(column.name)
            if column.block == "ids" and key in labels:
                ids[column.name] = RawColumn(table[labels[key]]).text.tolist()
        return ids

    def describe(self) -> str:
        """Return a one-line summary of the columns by type."""
        names_by_type: dict[str, list[str]] = {}
        for column in sorted(self.column_specs, key=lambda column: column.block == "ids"):
            names_by_type.setdefault(column.display_name, []).append(column.name)
        return "; ".join(
            f"{type_name}: {', '.join(names) if len(names) < 9 else f'{len(names)} columns'}"
            for type_name, names in names_by_type.items()
        )

    def _iterate_cells(
        self, table: pd.DataFrame, options: ParseOptions
    ) -> Iterator[tuple[AnyColumn, RawColumn]]:
        """Yield one feature column at a time, to avoid holding the text of all in memory."""
        columns = [column for column in self.column_specs if column.block != "ids"]
        labels = find_columns(table, self.feature_names)
        column_counts = [
            column.count_formats(RawColumn(table[label])) for column, label in zip(columns, labels)
        ]
        file_counts = sum(column_counts, Counter())
        for column, label, counts in zip(columns, labels, column_counts):
            yield column, RawColumn(table[label], options, counts, file_counts)

    def _make_vectorizer(self, **options: Any) -> CountVectorizer:
        return CountVectorizer(
            token_pattern=TOKEN_PATTERN_V1 if self.uses_v1_tokeniser else TOKEN_PATTERN,
            ngram_range=(1, 2),
            strip_accents="unicode",
            dtype=np.float32,
            **options,
        )


def infer_schema(
    source: pd.DataFrame, target: pd.DataFrame, ids: Sequence[str], ignore: Sequence[str]
) -> TableSchema:
    """Infer column types from `source`, and categorical levels from `source` and `target`.

    The columns named in `ids` become id columns, and those in `ignore` are omitted.
    """
    id_labels = find_columns(source, ids)
    ignored_labels = find_columns(source, ignore)
    target_labels = index_columns(target)
    columns = []
    for key, label in sorted(index_columns(source).items()):
        if label in ignored_labels:
            continue
        name = str(label)
        source_cells = RawColumn(source[label])
        is_in_target = key in target_labels
        target_cells = RawColumn(
            target[target_labels[key]] if is_in_target else source_cells.values.iloc[:0]
        )
        if label in id_labels:
            column = IdColumn(name)
        else:
            column = _infer_column(name, source_cells, target_cells)
        if not column:
            log.warning("Dropped the column %r, which is empty in the source.", name)
            continue
        if column.block != "ids" and not is_in_target:
            raise UserError(
                f"{get_table_origin(target)} has no column {name!r}, which the source has; "
                "add it, or exclude it with --ignore"
            )
        columns.append(column)
    schema = TableSchema(_allocate_extra_levels(columns, source, target))
    if not schema.feature_names:
        raise UserError(f"{get_table_origin(source)} has no feature column ({schema.describe()})")
    return schema


def resolve_formats(
    schema: TableSchema, source: pd.DataFrame, target: pd.DataFrame, options: ParseOptions
) -> tuple[TableSchema, TableSchema]:
    """Return `schema` with the cell formats of `source`, and with those of `target`."""
    source_schema = schema.resolve_format(source, options)
    target_schema = schema.resolve_format(target, options)
    has_same_separator = source.attrs.get("separator") == target.attrs.get("separator")
    if source_schema != target_schema and has_same_separator:
        # The files were saved alike, so each supplies the formats that the other leaves open.
        return (
            target_schema.resolve_format(source, options),
            source_schema.resolve_format(target, options),
        )
    return source_schema, target_schema


def make_token_counter(source: np.ndarray, target: np.ndarray) -> Callable[[Iterable[str]], Any]:
    """Return a bag-of-words function fitted on the texts `source` and `target`, as for a column."""
    tables = (pd.DataFrame({"text": texts}) for texts in (source, target))
    return TableSchema([TextColumn("text")]).with_vocabulary(*tables).count_tokens


def _infer_column(name: str, source: RawColumn, target: RawColumn) -> Any:
    """Return the typed column, or None if it is empty in `source` and not an id."""
    vector = VectorColumn.infer_type(name, source, target)  # Before cells are converted to text.
    if vector:
        return vector
    has_floats = source.floats is not None and not np.isnan(source.floats).all()
    if not has_floats and source.sample.empty:
        return IdColumn.infer_type(name, source, target)
    if is_group_id(name, source, target):
        return CategoryColumn.infer_type(name, source, target)
    column_types = FLOAT_COLUMN_TYPES if has_floats else COLUMN_TYPES
    candidates = (column_type.infer_type(name, source, target) for column_type in column_types)
    column = next(filter(None, candidates))
    # A column that yields no features, such as a date with no informative part, becomes an id.
    return IdColumn(name) if column.block == "numbers" and not column.width else column


def _allocate_extra_levels(
    columns: list[Any], source: pd.DataFrame, target: pd.DataFrame
) -> list[Any]:
    """Divide the budget of extra levels equally among the columns that reached `MAX_LEVELS`."""
    capped_names = [
        column.name
        for column in columns
        if isinstance(column, CategoryColumn) and column.width == MAX_LEVELS
    ]
    budget = min(MAX_EXTRA_LEVELS, MAX_EXTRA_CELLS // max(1, len(source) + len(target)))

    def refit_column(name: str) -> CategoryColumn:
        source_cells, target_cells = (
            RawColumn(table[find_columns(table, [name])[0]]) for table in (source, target)
        )
        max_levels = MAX_LEVELS + budget // len(capped_names)
        return CategoryColumn.infer_type(name, source_cells, target_cells, max_levels)

    return [
        refit_column(column.name) if column.name in capped_names else column for column in columns
    ]


def _join_texts(texts: Sequence[pd.Series]) -> pd.Series:
    first, *rest = texts
    return first.str.cat(rest, sep=" ") if rest else first
