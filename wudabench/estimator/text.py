"""Supervised encoding of a table's text columns, from the source's noisy labels."""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from wudabench.ensemble.estimators import NearestCentroidScorer
from wudabench.ensemble.fit import fit_ensemble, predict_out_of_fold
from wudabench.ensemble.stacking import fit_embeddings
from wudabench.io.parsing import AUTO_DETECT
from wudabench.preprocessing.features import apply_text_weights, fit_text_weights, subsample
from wudabench.preprocessing.schema import TableSchema

log = logging.getLogger("wudabench")
# Samples per domain on which the text columns are scored.
SELECTION_SAMPLE_COUNT = 4000
# The largest number of text columns that may each get a separate bag of words.
MAX_SEPARATE_COLUMN_COUNT = 4
# Text is uninformative if its `_compute_z_score` is at most this.
MAX_UNINFORMATIVE_Z_SCORE = 3
# The gain in `_compute_z_score` that justifies dropping or separating columns.
MIN_Z_SCORE_GAIN = 1
# Lower bound of the divisor of the class scores, so that nearly constant ones are not amplified.
MIN_SCORE_STD = 0.1


@dataclass(frozen=True)
class SupervisedTextEncoder:
    """The `TextEncodingStrategy` of a fit on a user's data.

    `labels` [source sample] holds class indices below `class_count`.
    """

    labels: np.ndarray
    class_count: int

    def select_text_columns(
        self, columns: TableSchema, source: pd.DataFrame, target: pd.DataFrame
    ) -> TableSchema:
        """Return the schema `columns` with its text columns selected on `source` and `target`.

        By default all text columns share one bag of words. Uninformative columns are dropped, and
        the others get a bag of words each, where that predicts the source labels better.
        """
        source_indices = subsample(np.arange(len(source)), SELECTION_SAMPLE_COUNT)
        target_indices = subsample(np.arange(len(target)), SELECTION_SAMPLE_COUNT)
        source = source.iloc[source_indices]
        target = target.iloc[target_indices]
        schema = TableSchema(
            [column for column in columns.column_specs if column.block == "text"],
            separate_texts=True,
        )
        schema = schema.with_vocabulary(source, target)
        source_counts = _count_tokens_by_column(schema, source)
        target_counts = _count_tokens_by_column(schema, target)
        one_hot_labels = np.eye(self.class_count, dtype=np.float32)[self.labels[source_indices]]

        @cache
        def score_columns(names: tuple[str, ...], separate: bool = False) -> float:
            source_blocks = [source_counts[name] for name in names]
            target_blocks = [target_counts[name] for name in names]
            if not separate:
                source_blocks = [sum(source_blocks)]
                target_blocks = [sum(target_blocks)]
            weights = fit_text_weights(source_blocks, target_blocks, "shared")
            features = apply_text_weights(source_blocks, weights, "shared")
            return _compute_z_score(features, one_hot_labels)

        names = tuple(schema.texts)
        # Every informative column is kept: a weak one may be the one that transfers to the target.
        kept = tuple(name for name in names if score_columns((name,)) > MAX_UNINFORMATIVE_Z_SCORE)
        if not kept or score_columns(kept) < score_columns(names) + MIN_Z_SCORE_GAIN:
            kept = names
        dropped = [name for name in names if name not in kept]
        for name in dropped:
            log.warning("Dropped the text column %r, which only adds noise to other text.", name)

        separate = False
        if 1 < len(kept) <= MAX_SEPARATE_COLUMN_COUNT:
            threshold = max(score_columns(kept) + MIN_Z_SCORE_GAIN, MAX_UNINFORMATIVE_Z_SCORE)
            separate = score_columns(kept, separate=True) > threshold
        remaining = [column for column in columns.column_specs if column.name not in dropped]
        return replace(columns, column_specs=remaining, separate_texts=separate)

    def compute_class_scores(self, source: Any, target: Any) -> tuple[np.ndarray, np.ndarray]:
        """Fit the ensemble on the [sample, token] matrices `source` and `target` alone.

        Returns:
            The [token, class] coefficients that map new text to class scores, and the source's
            [sample, class] scores. Those are out-of-fold, so that no sample's label leaks into
            its features.
        """
        with threadpool_limits(1, user_api="blas"):
            embeddings = fit_embeddings(source, target)
            ensemble_fit = fit_ensemble(
                source, self.labels, target, self.class_count, embeddings=embeddings
            )
            logits = predict_out_of_fold(ensemble_fit, embeddings, source)
        predictor = ensemble_fit.classifier
        coefficients = np.zeros((source.shape[1], self.class_count), np.float32)
        coefficients += sum(term.coefficients for term in predictor.terms)
        coefficients = coefficients - coefficients.mean(axis=1, keepdims=True)
        scores = logits - predictor.bias
        scores = scores - scores.mean(axis=1, keepdims=True)
        factor = ensemble_fit.confidence_scale / max(scores.std(axis=0).mean(), MIN_SCORE_STD)
        return factor * coefficients, factor * scores


def _count_tokens_by_column(schema: TableSchema, table: pd.DataFrame) -> dict[str, Any]:
    """Return a [sample, token] count matrix for each text column of `table`."""
    _, _, texts = schema.read(table, AUTO_DETECT)
    return dict(zip(schema.texts, map(schema.count_tokens, texts)))


def _compute_z_score(features: Any, one_hot_labels: np.ndarray) -> float:
    """Return how well `features` predict the labels, in standard errors under independence.

    The statistic is the correlation of leave-one-out nearest-centroid scores with the labels.
    """
    scores = NearestCentroidScorer((), features).predict_leave_one_out(one_hot_labels)
    scores = scores - scores.mean(axis=0)
    scores -= scores.mean(axis=1, keepdims=True)
    labels = one_hot_labels - one_hot_labels.mean(axis=0)
    correlation = np.vdot(scores, labels) / (np.linalg.norm(scores) * np.linalg.norm(labels) + 1e-9)
    sample_count, class_count = labels.shape
    return float(correlation * np.sqrt(sample_count * (class_count - 1)))
