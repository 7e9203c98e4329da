"""`Encoder`, which converts tables, matrices and images to model inputs.

It is fitted on the samples of both domains, and never on target labels.
"""

__lazy_modules__ = ["wudabench.preprocessing.backbones"]

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, Protocol

import numpy as np
import pandas as pd
import scipy.sparse

from wudabench.errors import UserError, make_unknown_name_error
from wudabench.io.images import ImageFiles, IntensityRanges, find_intensity_ranges, load_pixels
from wudabench.io.parsing import AUTO_DETECT, ParseOptions, check_size_limit, normalise_column_name
from wudabench.io.pixel_cache import load_cached_pixels
from wudabench.preprocessing.alignment import (
    SourceAlignment,
    drop_embedding_columns,
    estimate_magnitude_ratio,
    find_missing_codes,
)
from wudabench.preprocessing.backbone_files import find_backbone
from wudabench.preprocessing.backbones import extract_features, get_cached_features
from wudabench.preprocessing.columns import CategoryColumn
from wudabench.preprocessing.features import (
    MAX_SAMPLE_COUNT,
    MAX_Z_SCORE,
    WeightingScheme,
    apply_text_weights,
    compute_token_components,
    fit_text_weights,
    subsample,
)
from wudabench.preprocessing.numeric import NumericColumn
from wudabench.preprocessing.raw_features import (
    RawFeatures,
    check_no_infinity,
    select_columns,
    to_dense,
)
from wudabench.preprocessing.scaling import compute_robust_moments
from wudabench.preprocessing.schema import TableSchema, infer_schema, resolve_formats

log = logging.getLogger("wudabench")

# These values are stored in saved models.
InputType = Literal["a table", "a matrix", "images"]
# Minimum number of rescaled columns for a per-feature covariate shift to be assumed.
MIN_SHIFTED_COLUMN_COUNT = 3
# Samples standardised per step. A single step would need three more float64 copies of the table.
SCALING_CHUNK_SIZE = 2048
# Maximum number of columns kept from a sparse matrix.
MAX_SPARSE_COLUMNS = 20_000


class TextEncodingStrategy(Protocol):
    """Text-encoding decisions that use the source labels. Benchmark tasks have no strategy."""

    def select_text_columns(
        self, columns: TableSchema, source: pd.DataFrame, target: pd.DataFrame
    ) -> TableSchema:
        """Return `columns` with the text columns to use, and whether they are joined."""

    def compute_class_scores(self, source: Any, target: Any) -> tuple[np.ndarray, np.ndarray]:
        """Fit a projection on the weighted bags of words `source` and `target` [sample, token].

        Returns the projection [token, class], and the scores [sample, class] to use for the
        source instead of `source @ projection`.
        """


@dataclass
class Encoder:
    """Converts user data to model inputs. Call `fit_transform` first.

    The output is a float32 matrix [sample, feature], which is sparse for a bag of words with no
    other features. Images without a backbone give uint8 [sample, image_size, image_size, 3].

    Args:
        kind: The input type, from `get_input_type`.
        columns: For a table, the fitted schema.
        width: For a dense matrix, its column count. A sparse file does not record one.
        image_size: The side, in pixels, to which images are resized when there is no backbone.
        backbone: The hub name or directory of a pretrained model for images or text.
        word_weights: The token weighting scheme.
        arrays: The fitted parameters, by the names under which models store them: "mean" and
            "scale" (standardisation), "gaps" (columns with a missing-value indicator), "used"
            (kept sparse columns), "missing_codes" (pairs of column index and sentinel),
            "word_weights" (token weights) and "directions" (the projection of tokens).
        ranges: For images, the fitted intensity ranges.
        backbone_hash: The hash of the backbone's weights at fit time. None in model format 1.
        finetune: Whether the inputs must be images for a fine-tuned trunk. They are then decoded
            into the pixel cache, and may be a `MappedImages`.
    """

    kind: InputType
    columns: TableSchema | None = None
    width: int | None = None
    image_size: int = 32
    backbone: str | None = None
    word_weights: WeightingScheme = "shared"
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    ranges: IntensityRanges = None
    backbone_hash: str | None = None
    finetune: bool = False
    # The remaining fields are set by `fit_transform`, and are not saved.
    # A copy with the source's formats and intensity ranges, which may differ from the target's.
    source_encoder: "Encoder | None" = field(default=None, repr=False)
    alignment: SourceAlignment = field(default_factory=SourceAlignment, repr=False)
    # By column, the factor of a suspected change of unit, unless `scale` specified one.
    unit_candidates: dict[str, float] = field(default_factory=dict)
    # By column, the ratio of magnitudes, if most columns have one: a per-feature covariate shift.
    shift_factors: dict[str, float] = field(default_factory=dict)

    def fit_transform(
        self,
        source: Any,
        target: Any,
        ids: Sequence[str] = (),
        ignore: Sequence[str] = (),
        options: ParseOptions = AUTO_DETECT,
        text_strategy: TextEncodingStrategy | None = None,
        scale: Mapping[str, float] | None = None,
    ) -> tuple[Any, Any]:
        """Fit on both domains, and return the encoded source and target.

        The domains may differ in cell formats or intensity range. `transform` uses the target's.

        Args:
            source: The source samples.
            target: The target samples, of the same input type.
            ids: Columns to treat as ids.
            ignore: Columns to omit.
            options: User-specified cell formats.
            text_strategy: Selects and projects text columns using the source labels.
            scale: By column, the factor that converts the source's unit to the target's.
        """
        self.check_input_type(target)
        if self.finetune and self.kind != "images":
            raise UserError(f"`finetune: true` needs images, but the source is {self.kind}")
        if self.backbone and self.kind == "a matrix":
            raise self._make_backbone_input_error("a matrix")
        self.backbone_hash = self.backbone and find_backbone(self.backbone).weights_hash
        if self.kind == "a table":
            schema = self._fit_schema(source, target, ids, ignore, text_strategy)
            source_schema, self.columns = resolve_formats(schema, source, target, options)
            self.source_encoder = replace(self, columns=source_schema)
        elif self.kind == "images":
            source_ranges, self.ranges = find_intensity_ranges(source, target)
            self.source_encoder = replace(self, ranges=source_ranges)
        else:
            self._fit_matrix_columns(source, target)
            self.source_encoder = replace(self)
        self.alignment.factors = self._index_factors(scale or {})
        raw_source = self.source_encoder._parse_samples(source, options, cache=True)
        raw_target = self._parse_samples(target, options, cache=True)
        if self.kind == "images" and not self.backbone:
            return raw_source.numbers, raw_target.numbers
        source_counts = raw_source.token_counts
        target_counts = raw_target.token_counts
        may_be_counts = not self.backbone and not scale
        if may_be_counts and raw_source.is_bag_of_words and raw_target.is_bag_of_words:
            source_counts = [scipy.sparse.csr_matrix(raw_source.numbers)]
            target_counts = [scipy.sparse.csr_matrix(raw_target.numbers)]
        elif raw_source.has_non_text_features:
            check_size_limit("the source", "columns", raw_source.numbers.shape[1])
            raw_source, raw_target = self._fit_alignment(raw_source, raw_target)
            source_counts = raw_source.token_counts
            self._fit_standardisation(raw_source, raw_target)
        text_scores = None
        if source_counts:
            text_scores = self._fit_text(source_counts, target_counts, text_strategy)
        return self._assemble_inputs(raw_source, text_scores), self._assemble_inputs(raw_target)

    def transform(
        self, samples: Any, options: ParseOptions = AUTO_DETECT, cache: bool = False
    ) -> Any:
        """Encode target-domain `samples`, parsed with `options`.

        With `cache`, backbone features and pixels for fine-tuning go through the on-disk cache.
        """
        self.check_input_type(samples)
        raw = self._parse_samples(samples, options, cache)
        return self._assemble_inputs(self._replace_missing_codes(raw))

    def transform_source(self, samples: Any) -> Any:
        """Encode further source-domain `samples`, with the alignment fitted on the source."""
        assert self.source_encoder
        encoder = self.source_encoder.resolve_format(samples)
        raw = encoder._parse_samples(samples, AUTO_DETECT, cache=True)
        converted = replace(raw, numbers=self.alignment.convert_units(raw.numbers))
        return self._assemble_inputs(self._apply_masks(converted))

    def resolve_format(self, samples: Any) -> "Encoder":
        """Return a copy that uses the cell formats detected in `samples`, a complete file."""
        self.check_input_type(samples)
        schema = self.columns and self.columns.resolve_format(samples, AUTO_DETECT)
        return replace(self, columns=schema)

    def make_blank_input(self) -> Any:
        """Return one empty sample to validate a model on, or None if that needs a backbone."""
        if self.backbone:
            return None
        if self.columns:
            return pd.DataFrame(dict.fromkeys(self.columns.feature_names, ("",)))
        if self.kind == "images":
            return np.zeros((1, 8, 8), np.uint8)
        if "used" in self.arrays:
            return scipy.sparse.csr_matrix((1, 1))
        return np.zeros((1, self.width or 0))

    def check_input_type(self, samples: Any) -> None:
        """Raise a `UserError` if `samples` are not of the fitted input type."""
        input_type = get_input_type(samples)
        if input_type != self.kind:
            raise UserError(f"the source was {self.kind}, but this input is {input_type}")

    def _make_backbone_input_error(self, description: str) -> UserError:
        return UserError(
            f"the backbone {self.backbone!r} needs images or text, but the source is {description}"
        )

    def _fit_schema(
        self,
        source: pd.DataFrame,
        target: pd.DataFrame,
        ids: Sequence[str],
        ignore: Sequence[str],
        text_strategy: TextEncodingStrategy | None,
    ) -> TableSchema:
        schema = infer_schema(source, target, ids, ignore)
        if text_strategy and len(schema.texts) > 1:
            schema = text_strategy.select_text_columns(schema, source, target)
        if not self.backbone:
            return schema.with_vocabulary(source, target)
        if not schema.texts:
            raise self._make_backbone_input_error(f"a table without text ({schema.describe()})")
        return schema

    def _fit_matrix_columns(self, source: Any, target: Any) -> None:
        """Record a dense matrix's width, or a sparse matrix's most frequently non-zero columns."""
        if not scipy.sparse.issparse(source):
            self.width = source.shape[1]
            return
        indices = np.concatenate([matrix.nonzero()[1] for matrix in (source, target)])
        used, counts = np.unique(indices, return_counts=True)
        if not len(used):
            raise UserError("every value in the source and target matrices is zero")
        most_frequent = np.argsort(-counts, kind="stable")[:MAX_SPARSE_COLUMNS]
        self.arrays["used"] = np.sort(used[most_frequent]).astype(np.int64)

    def _compute_backbone_features(self, samples: Any, cache: bool) -> np.ndarray:
        backbone = find_backbone(self.backbone or "")
        if self.backbone_hash not in (None, backbone.weights_hash):
            raise UserError(
                f"the weights of the backbone {self.backbone!r} have changed since the model was "
                "fitted; restore them, or fit the model again"
            )
        compute_features = get_cached_features if cache else extract_features
        return compute_features(samples, backbone, self.ranges)

    def _parse_samples(self, samples: Any, options: ParseOptions, cache: bool) -> RawFeatures:
        if self.columns:
            numbers, levels, texts = self.columns.read(samples, options)
            if self.backbone:
                embeddings = [
                    self._compute_backbone_features(text.to_numpy(object), cache) for text in texts
                ]
                return RawFeatures(np.hstack([numbers, *embeddings]), levels)
            return RawFeatures(numbers, levels, [self.columns.count_tokens(text) for text in texts])
        if self.backbone:
            return RawFeatures(self._compute_backbone_features(samples, cache))
        if self.kind == "images":
            load = load_cached_pixels if self.finetune and cache else load_pixels
            return RawFeatures(load(samples, self.image_size, self.ranges))
        if self.width and samples.shape[1] != self.width:
            raise UserError(
                f"the source had {self.width} columns, but this input has {samples.shape[1]}"
            )
        check_no_infinity(samples)
        if "used" in self.arrays:
            return RawFeatures(select_columns(samples, self.arrays["used"]))
        return RawFeatures(samples)

    def _get_measurement_indices(self) -> dict[str, int]:
        """Return each scalar numeric column's index. A matrix's columns are named from "1"."""
        if not self.columns:
            return {str(index + 1): index for index in range(self.width or 0)}
        return {
            column.name: span.start
            for column, span in self.columns.iterate_slices()
            if isinstance(column, NumericColumn)
        }

    def _index_factors(self, scale: Mapping[str, float]) -> dict[int, float]:
        """Validate `scale`, and return its factors by column index."""
        measurements = self._get_measurement_indices()
        indices = {normalise_column_name(name): index for name, index in measurements.items()}
        factors: dict[int, float] = {}
        for name, factor in scale.items():
            key = normalise_column_name(str(name))
            if key not in indices:
                raise make_unknown_name_error(
                    "numeric column in --scale:", str(name), list(measurements)[:20]
                )
            if not (isinstance(factor, Real) and 0 < float(factor) < np.inf):
                raise UserError(f"--scale needs a positive factor for {name!r}, got {factor!r}")
            factors[indices[key]] = float(factor)
        return factors

    def _fit_alignment(
        self, source: RawFeatures, target: RawFeatures
    ) -> tuple[RawFeatures, RawFeatures]:
        """Return both domains, with the source transformed to match the target."""
        is_sparse = any(scipy.sparse.issparse(raw.numbers) for raw in (source, target))
        if self.kind == "images" or is_sparse:
            return source, target
        source = replace(source, numbers=self.alignment.convert_units(source.numbers))
        measurements = drop_embedding_columns(self._get_measurement_indices())
        self._fit_missing_codes(source, target, measurements)
        target = self._replace_missing_codes(target)
        self._find_unit_candidates(source, target, measurements)
        number_slices = {f"Column {i + 1}": slice(i, i + 1) for i in range(self.width or 0)}
        for column, span in self.columns.iterate_slices() if self.columns else ():
            name = f"The column {column.name!r}"
            if isinstance(column, CategoryColumn):
                blank = column.levels.index("") if "" in column.levels else None
                self.alignment.fit_levels(source.categories, target.categories, span, blank, name)
            elif column.block == "numbers":
                number_slices[name] = span
        self.alignment.fit_numbers(source.numbers, target.numbers, number_slices)
        for index, counts in enumerate(zip(source.token_counts, target.token_counts)):
            self.alignment.fit_text(index, *counts)
        return self._apply_masks(source), target

    def _apply_masks(self, source: RawFeatures) -> RawFeatures:
        return RawFeatures(
            self.alignment.mask_numbers(source.numbers),
            self.alignment.mask_levels(source.categories),
            [self.alignment.mask_text(*indexed) for indexed in enumerate(source.token_counts)],
        )

    def _fit_missing_codes(
        self, source: RawFeatures, target: RawFeatures, indices: Mapping[str, int]
    ) -> None:
        codes = find_missing_codes(subsample(source.numbers), subsample(target.numbers), indices)
        for name, values in codes.items():
            listed = ", ".join(f"{value:.12g}" for value in values)
            log.warning("In the target's column %r, %s is read as missing.", name, listed)
        if codes:
            pairs = [(indices[name], value) for name, values in codes.items() for value in values]
            self.arrays["missing_codes"] = np.array(pairs, float)

    def _replace_missing_codes(self, raw: RawFeatures) -> RawFeatures:
        if "missing_codes" not in self.arrays:
            return raw
        numbers = to_dense(raw.numbers).copy()
        for index, code in self.arrays["missing_codes"]:
            column = numbers[:, int(index)]
            column[column == code] = np.nan
        return replace(raw, numbers=numbers)

    def _find_unit_candidates(
        self, source: RawFeatures, target: RawFeatures, indices: Mapping[str, int]
    ) -> None:
        """Set `unit_candidates` and `shift_factors`. Raise if a `scale` factor is inverted."""
        factors = {}
        for name, index in indices.items():
            ratio = estimate_magnitude_ratio(source.numbers[:, index], target.numbers[:, index])
            specified = self.alignment.factors.get(index)
            if ratio and specified is None:
                factors[name] = ratio.factor
                if ratio.is_disjoint:
                    self.unit_candidates[name] = ratio.factor
            elif ratio and specified and 0.75 < ratio.factor * specified**2 < 1.33:
                raise UserError(
                    f"--scale {name}={specified:g} moves the source away from the target. "
                    "The factor converts the source's unit to the target's: "
                    f"did you mean {1 / specified:.6g}?"
                )
        if len(factors) >= MIN_SHIFTED_COLUMN_COUNT and len(factors) > len(indices) / 2:
            self.shift_factors = factors

    def _fit_standardisation(self, source: RawFeatures, target: RawFeatures) -> None:
        pooled = np.concatenate([to_dense(subsample(raw.numbers)) for raw in (source, target)])
        source_count = min(source.numbers.shape[0], MAX_SAMPLE_COUNT)
        is_missing = np.isnan(pooled)
        is_empty = is_missing.all(axis=0)
        pooled[:, is_empty] = 0
        self.arrays["mean"], std = compute_robust_moments(pooled, source_count)
        self.arrays["scale"] = np.where(std > 0, std, np.inf)  # A constant column maps to 0.
        self.arrays["gaps"] = np.flatnonzero(is_missing.any(axis=0) & ~is_empty)

    def _fit_text(
        self,
        source_counts: Sequence[Any],
        target_counts: Sequence[Any],
        strategy: TextEncodingStrategy | None,
    ) -> np.ndarray | None:
        """Fit token weights and, if there are other features, a low-dimensional projection.

        Returns the source's projected text [sample, component], or None without a projection.
        """
        weights = fit_text_weights(source_counts, target_counts, self.word_weights)
        self.arrays["word_weights"] = weights
        if "mean" not in self.arrays:
            return None
        source = apply_text_weights(source_counts, weights, self.word_weights)
        target = apply_text_weights(target_counts, weights, self.word_weights)
        if not source.nnz:
            self.arrays["directions"] = np.zeros((len(weights), 1), np.float32)
        elif strategy:
            self.arrays["directions"], scores = strategy.compute_class_scores(source, target)
            return scores
        else:
            components = compute_token_components(source, target)
            max_std = (source @ components).std(axis=0).max()
            self.arrays["directions"] = components / (max_std + 1e-9)
        return source @ self.arrays["directions"]

    def _assemble_inputs(self, raw: RawFeatures, text_scores: np.ndarray | None = None) -> Any:
        """Concatenate projected text, missing indicators, standardised numbers and levels.

        `text_scores`, if given, is used instead of projecting `raw.token_counts`.
        """
        arrays = self.arrays
        blocks = []
        if text_scores is not None:
            blocks.append(text_scores)
        elif "word_weights" in arrays:
            counts = raw.token_counts or [scipy.sparse.csr_matrix(raw.numbers)]
            weighted = apply_text_weights(counts, arrays["word_weights"], self.word_weights)
            if "directions" not in arrays:
                return weighted
            blocks.append(weighted @ arrays["directions"])
        if "mean" not in arrays:
            return raw.numbers
        check_size_limit("the input", "cells", raw.numbers.shape[0] * raw.numbers.shape[1])
        numbers = to_dense(raw.numbers)
        blocks.append(np.isnan(numbers[:, arrays["gaps"]]))
        scaled = np.empty(numbers.shape, np.float32)
        for start in range(0, len(numbers), SCALING_CHUNK_SIZE):
            chunk = slice(start, start + SCALING_CHUNK_SIZE)
            z_scores = (numbers[chunk] - arrays["mean"]) / arrays["scale"]
            scaled[chunk] = z_scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE)
        blocks.append(np.nan_to_num(scaled, copy=False))
        if raw.categories is not None:
            blocks.append(raw.categories)
        return np.ascontiguousarray(np.hstack(blocks, dtype=np.float32))


def get_input_type(samples: Any) -> InputType:
    """Classify `samples`: a DataFrame, `ImageFiles`, or a dense or sparse array."""
    if isinstance(samples, pd.DataFrame):
        return "a table"
    if isinstance(samples, ImageFiles) or samples.ndim in (3, 4):
        return "images"
    if samples.ndim != 2 or samples.dtype.kind not in "biuf":
        raise UserError(
            f"expected a numeric array [sample, feature], got dtype {samples.dtype} and shape "
            f"{samples.shape}; pass text and categories in a table"
        )
    return "a matrix"
