"""Parsed features before scaling, and helpers for their dense or sparse matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from wudabench.errors import UserError

# A non-negative matrix at least this wide, and below this density, is treated as a bag of words.
MIN_BAG_OF_WORDS_WIDTH = 200
MAX_BAG_OF_WORDS_DENSITY = 0.1


@dataclass(frozen=True)
class RawFeatures:
    """One domain's parsed values before scaling."""

    # [sample, feature], dense or sparse. For images without a backbone, the pixels.
    numbers: Any
    # One-hot levels [sample, level], for tables only.
    categories: Any = None
    # Sparse counts [sample, token], one matrix per text.
    token_counts: Sequence[Any] = ()

    @property
    def has_categories(self) -> bool:
        return self.categories is not None and bool(self.categories.size)

    @property
    def has_non_text_features(self) -> bool:
        return bool(self.numbers.shape[1]) or self.has_categories

    @property
    def is_bag_of_words(self) -> bool:
        """Whether `numbers` is the only input and resembles precomputed token counts."""
        sample_count, width = self.numbers.shape
        if self.token_counts or self.has_categories:
            return False
        if width < MIN_BAG_OF_WORDS_WIDTH or not self.numbers.min() >= 0:
            return False
        return (self.numbers != 0).sum() < MAX_BAG_OF_WORDS_DENSITY * sample_count * width


def to_dense(matrix: Any) -> np.ndarray:
    """Return the dense or sparse `matrix` as a float64 array."""
    return np.asarray(matrix.toarray() if scipy.sparse.issparse(matrix) else matrix, dtype=float)


def select_columns(matrix: Any, indices: np.ndarray) -> scipy.sparse.csr_matrix:
    """Return the columns at the sorted `indices`, allocating nothing as wide as `matrix`."""
    entries = scipy.sparse.coo_matrix(matrix)
    is_kept = np.isin(entries.col, indices)
    coordinates = entries.row[is_kept], np.searchsorted(indices, entries.col[is_kept])
    shape = matrix.shape[0], len(indices)
    return scipy.sparse.csr_matrix((entries.data[is_kept], coordinates), shape, float)


def check_no_infinity(matrix: Any) -> None:
    """Raise `UserError` for the first infinite entry of the dense or sparse `matrix`."""
    if scipy.sparse.issparse(matrix):
        entries = matrix.tocoo()
        coordinates = np.c_[entries.row, entries.col][np.isinf(entries.data)]
    else:
        coordinates = np.argwhere(np.isinf(matrix))
    if len(coordinates):
        row, column = coordinates[0] + 1
        raise UserError(f"row {row}, column {column} is infinite ('inf'); use NaN if it is missing")
