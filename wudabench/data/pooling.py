"""Concatenating the data sets of a task whose `source` is a list."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from wudabench.data.noise import Annotations
from wudabench.data.readers import Split
from wudabench.errors import UserError
from wudabench.io.images import ImageFiles

log = logging.getLogger("wudabench")


def pool_splits(
    names: Sequence[str], splits_by_dataset: Sequence[list[Split]], excluded: Collection[str] = ()
) -> list[Split]:
    """Return the concatenated training splits of the data sets `names`, then any test splits.

    If there are several data sets and they are tables, the columns `excluded` are dropped.
    """
    if len(names) == 1:
        return splits_by_dataset[0]
    pooled_splits = []
    for index in range(max(map(len, splits_by_dataset))):
        named_splits = [
            (name, splits[index])
            for name, splits in zip(names, splits_by_dataset)
            if index < len(splits)
        ]
        inputs = concatenate_inputs([(name, split.x) for name, split in named_splits], excluded)
        pooled_splits.append(Split(inputs, np.concatenate([split.y for _, split in named_splits])))
    return pooled_splits


def pool_annotations(parts: Sequence[Annotations | None]) -> Annotations | None:
    """Return the concatenation of `parts`, or None if any of them is None."""
    annotated_parts = [part for part in parts if part]
    if len(annotated_parts) < len(parts):
        return None
    return Annotations.concatenate(annotated_parts)


def concatenate_inputs(
    named_inputs: Sequence[tuple[str, Any]], excluded: Collection[str] = ()
) -> Any:
    """Concatenate `named_inputs`, pairs of a name and samples, without the columns `excluded`."""
    names, parts = zip(*named_inputs)
    if all(map(scipy.sparse.issparse, parts)):
        # A sparse file does not record its trailing empty columns.
        width = max(part.shape[1] for part in parts)
        parts = tuple(scipy.sparse.csr_matrix(part, copy=True) for part in parts)
        for part in parts:
            part.resize(part.shape[0], width)
        return scipy.sparse.vstack(parts, format="csr")
    expected = describe_inputs(parts[0])
    for name, part in named_inputs:
        if describe_inputs(part) != expected:
            raise UserError(
                "the data sets in `source` must have the same input type and shape, got "
                f"{expected} for {names[0]!r} and {describe_inputs(part)} for {name!r}"
            )
    if isinstance(parts[0], ImageFiles):
        return ImageFiles(np.concatenate([part.paths for part in parts]))
    if hasattr(parts[0], "columns"):
        return _concatenate_tables(names, parts, excluded)
    return np.concatenate(parts)


def describe_inputs(inputs: Any) -> str:
    """Return the type of `inputs` and the shape of a sample, for an error message."""
    if isinstance(inputs, ImageFiles):
        return "image files"
    if hasattr(inputs, "columns"):
        return "a table"
    if inputs.dtype == object:
        return "text"
    return f"{'sparse' if scipy.sparse.issparse(inputs) else 'dense'} {list(inputs.shape[1:])}"


def _concatenate_tables(
    names: Sequence[str], tables: Sequence[Any], excluded: Collection[str]
) -> Any:
    """Concatenate the columns that all of `tables`, of the data sets `names`, have."""
    import pandas as pd

    from wudabench.io.parsing import index_columns, normalise_column_name

    excluded_keys = set(map(normalise_column_name, excluded))
    columns_by_table = [
        {key: label for key, label in index_columns(table).items() if key not in excluded_keys}
        for table in tables
    ]
    first_columns = columns_by_table[0]
    keys = [key for key in first_columns if all(key in columns for columns in columns_by_table)]
    if not keys:
        raise UserError(f"the data sets in `source`, {list(names)}, have no column in common")
    shared_tables = []
    for name, table, columns in zip(names, tables, columns_by_table):
        dropped = [label for key, label in columns.items() if key not in keys]
        if dropped:
            log.warning("Ignoring the columns %s of %r, which other sources lack.", dropped, name)
        shared_table = table[[columns[key] for key in keys]]
        shared_tables.append(shared_table.set_axis([first_columns[key] for key in keys], axis=1))
    pooled_table = pd.concat(shared_tables, ignore_index=True)
    pooled_table.attrs = tables[0].attrs | {"origin": f"the concatenation of {list(names)}"}
    return pooled_table
