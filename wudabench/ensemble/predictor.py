"""The fitted ensemble: logits(x) = bias + Σ_t features_t(x) @ coefficients_t.

Each term's features come from a chain of feature maps, which are callables on [sample, feature]
arrays. They hold only arrays, so a model file holds no code. Their field names are stored in model
files and must not change.

This module does not import scikit-learn, which would double the time of a short `predict`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import scipy.sparse

# The k of k-nearest neighbours.
NEIGHBOUR_COUNT = 10
# The relative weight of a neighbour that would not have the query among its k nearest.
NON_MUTUAL_WEIGHT = 0.1
# Queries per block of the similarity matrix, which bounds its memory.
NEIGHBOUR_CHUNK_SIZE = 1024
# Samples per chunk in prediction.
PREDICTION_CHUNK_SIZE = 256
# Added to probabilities before they are reweighted, since a network's can underflow to zero.
MIN_PROBABILITY = 1e-30


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the class probabilities for `logits` [sample, class]."""
    # The lower bound avoids denormal numbers, which are slow.
    exponentials = np.exp((logits - logits.max(axis=1, keepdims=True)).clip(min=-30))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def reweight_probabilities(probabilities: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Multiply `probabilities` [sample, class] by `class_weights` [class], and normalise them."""
    weighted = (probabilities.astype(float) + MIN_PROBABILITY) * class_weights
    return (weighted / weighted.sum(axis=1, keepdims=True)).astype(probabilities.dtype)


def make_averaging_matrix(
    indices: np.ndarray, weights: np.ndarray, column_count: int
) -> scipy.sparse.csr_matrix:
    """Return a sparse matrix [sample, `column_count`] whose rows sum to 1, or to 0 if all zero.

    Row i is proportional to `weights[i]` at the columns `indices[i]`. Both are [sample, entry].
    """
    weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
    row_starts = np.arange(len(indices) + 1) * indices.shape[1]
    shape = (len(indices), column_count)
    return scipy.sparse.csr_matrix((weights.ravel(), indices.ravel(), row_starts), shape)


def _compute_squared_norms(samples: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", samples, samples)


@dataclass(frozen=True)
class AffineMap:
    """Per-feature scaling and translation, by `gain` and `offset` [feature]."""

    gain: np.ndarray
    offset: np.ndarray

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        return samples * self.gain + self.offset


@dataclass(frozen=True)
class Projection:
    """A linear map onto `directions` [feature, component], minus `origin` [component]."""

    directions: np.ndarray
    origin: np.ndarray

    def __call__(self, samples: Any) -> np.ndarray:
        return samples @ self.directions - self.origin


@dataclass(frozen=True)
class L2Normalizer:
    """Appends the constant feature `height`, then scales each sample to unit norm.

    The constant preserves the original norm, which matters when there are few other features.
    """

    height: np.ndarray

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        extended = np.hstack([samples, np.full((len(samples), 1), self.height, samples.dtype)])
        return extended / np.sqrt(_compute_squared_norms(extended))[:, None]


@dataclass(frozen=True)
class RbfFeatures:
    """The Gaussian kernel exp(−‖x − l‖² / `width`) at `landmarks` l [landmark, feature]."""

    landmarks: np.ndarray
    width: np.ndarray

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        queries = samples.astype(np.float64)
        landmarks = self.landmarks.astype(np.float64)
        squared_distances = (
            -2 * (queries @ landmarks.T)
            + _compute_squared_norms(queries)[:, None]
            + _compute_squared_norms(landmarks)
        )
        return np.exp(-squared_distances.astype(samples.dtype).clip(min=0) / self.width)


@dataclass(frozen=True)
class KnnWeights:
    """Weights on the k nearest reference samples by cosine, decreasing linearly with rank."""

    # The reference samples [reference, feature], of unit norm.
    known: np.ndarray
    # The cosine between each reference sample and its k-th neighbour [reference].
    reach: np.ndarray

    @classmethod
    def from_references(cls, references: np.ndarray) -> "KnnWeights":
        """Index `references` [reference, feature], which have unit norm."""
        _, cosines = _find_neighbours(references, references, np.arange(len(references)))
        return cls(references, cosines[:, -1])

    def __call__(
        self, samples: np.ndarray, excluded_indices: np.ndarray | None = None
    ) -> scipy.sparse.csr_matrix:
        """Return the weights [sample, reference].

        `excluded_indices` [sample] is for leave-one-out: each sample's index among the references,
        which cannot be its neighbour, or -1 if it is not a reference.
        """
        indices, cosines = _find_neighbours(samples, self.known, excluded_indices)
        rank_weights = np.linspace(1, 0, indices.shape[1], endpoint=False, dtype=np.float32)
        is_mutual = cosines >= self.reach[indices] - 1e-5
        weights = np.where(is_mutual, rank_weights, NON_MUTUAL_WEIGHT * rank_weights)
        return make_averaging_matrix(indices, weights, len(self.known))


def _find_neighbours(
    samples: np.ndarray, references: np.ndarray, excluded_indices: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest references' indices and cosines [sample, neighbour], nearest first."""
    count = min(NEIGHBOUR_COUNT, max(1, len(references) - 1))
    indices = []
    cosines = []
    for start in range(0, len(samples), NEIGHBOUR_CHUNK_SIZE):
        stop = start + NEIGHBOUR_CHUNK_SIZE
        similarities = samples[start:stop] @ references.T
        if excluded_indices is not None:
            (queries,) = np.nonzero(excluded_indices[start:stop] >= 0)
            similarities[queries, excluded_indices[start + queries]] = -2  # Below any cosine.
        nearest = np.argpartition(similarities, -count, axis=1)[:, -count:]
        order = np.argsort(-np.take_along_axis(similarities, nearest, 1))
        nearest = np.take_along_axis(nearest, order, 1)
        indices.append(nearest)
        cosines.append(np.take_along_axis(similarities, nearest, 1))
    return np.concatenate(indices), np.concatenate(cosines)


@dataclass(frozen=True)
class TreeEmbedding:
    """Equal weights on the leaves that a sample reaches, one in each tree of a forest."""

    # Each tree's first node [tree]. Nodes and leaves are numbered across all trees.
    roots: np.ndarray
    # The feature that each node tests, or -1 at a leaf [node].
    columns: np.ndarray
    thresholds: np.ndarray
    # [node, 2], for a value up to the threshold and above it. A leaf holds its leaf index.
    children: np.ndarray

    def __post_init__(self) -> None:
        # A cycle in a corrupt model file would make `find_leaves` loop forever.
        inner_nodes = np.flatnonzero(self.columns >= 0)
        is_invalid = (self.children[inner_nodes] <= inner_nodes[:, None]).any(axis=1)
        if is_invalid.any():
            node = inner_nodes[is_invalid][0]
            raise ValueError(
                f"a tree may have a cycle: `children` of node {node} must be greater than {node}, "
                f"got {self.children[node].tolist()}"
            )

    def __call__(self, samples: np.ndarray) -> scipy.sparse.csr_matrix:
        leaves = self.find_leaves(samples)
        return make_averaging_matrix(leaves, np.ones(leaves.shape, np.float32), self.leaf_count)

    @property
    def leaf_count(self) -> int:
        return int((self.columns < 0).sum())

    def find_leaves(self, samples: Any) -> np.ndarray:
        """Return the leaf indices [sample, tree] for `samples` [sample, feature], also sparse."""
        sample_count = samples.shape[0]
        # The current node of every (sample, tree) pair, and the pairs that are not yet at a leaf.
        nodes = np.tile(self.roots, sample_count)
        active = np.flatnonzero(self.columns[nodes] >= 0)
        while len(active):
            parents = nodes[active]
            values = samples[active // len(self.roots), self.columns[parents]]
            is_above = np.asarray(values).ravel() > self.thresholds[parents]
            children = self.children[parents, is_above.view(np.int8)]
            nodes[active] = children
            active = active[self.columns[children] >= 0]
        return self.children[nodes, 0].reshape(sample_count, -1)


FeatureMap = AffineMap | Projection | L2Normalizer | RbfFeatures | KnnWeights | TreeEmbedding


def apply_feature_maps(feature_maps: tuple[FeatureMap, ...], samples: Any) -> Any:
    """Apply `feature_maps` in order to `samples` [sample, feature], dense or sparse."""
    for feature_map in feature_maps:
        samples = feature_map(samples)
    return samples


@dataclass(frozen=True)
class LinearTerm:
    """One summand of the logits: a chain of feature maps, then coefficients [feature, class]."""

    feature_maps: tuple[FeatureMap, ...]
    coefficients: np.ndarray


@dataclass(frozen=True)
class EnsemblePredictor:
    """A sum of linear terms and a `bias` [class], which classifies each sample independently.

    `+` adds two predictors' logits, and `*` scales a predictor's logits.
    """

    terms: tuple[LinearTerm, ...]
    bias: np.ndarray

    @classmethod
    def from_term(
        cls, feature_maps: tuple[FeatureMap, ...], coefficients: np.ndarray
    ) -> "EnsemblePredictor":
        """Return the predictor that applies `feature_maps`, then `coefficients` [feature, class].

        Trailing projections are folded into the coefficients and the bias.
        """
        bias = np.zeros(coefficients.shape[1], np.float32)
        for feature_map in reversed(feature_maps):
            if not isinstance(feature_map, Projection):
                break
            bias = bias - feature_map.origin @ coefficients
            coefficients = feature_map.directions @ coefficients
            feature_maps = feature_maps[:-1]
        return cls((LinearTerm(feature_maps, coefficients),), bias)

    def logits(self, samples: Any) -> np.ndarray:
        """Return the logits [sample, class] for `samples` [sample, feature], dense or sparse."""
        sums = [
            self._sum_terms(samples[start : start + PREDICTION_CHUNK_SIZE])
            for start in range(0, samples.shape[0], PREDICTION_CHUNK_SIZE)
        ]
        return np.concatenate(sums) + self.bias

    def probabilities(self, samples: Any) -> np.ndarray:
        """Return the class probabilities [sample, class] for `samples` [sample, feature]."""
        return softmax(self.logits(samples))

    def prepend_map(self, feature_map: FeatureMap) -> "EnsemblePredictor":
        """Return a predictor that first applies `feature_map` to its input."""
        terms = (
            LinearTerm((feature_map, *term.feature_maps), term.coefficients) for term in self.terms
        )
        return EnsemblePredictor(tuple(terms), self.bias)

    def __add__(self, other: "EnsemblePredictor") -> "EnsemblePredictor":
        return EnsemblePredictor(self.terms + other.terms, self.bias + other.bias)

    def __mul__(self, weight: float) -> "EnsemblePredictor":
        factor = np.float32(weight)
        # Terms of zero weight are dropped, so that prediction does not evaluate them.
        terms = (
            LinearTerm(term.feature_maps, factor * term.coefficients)
            for term in self.terms
            if weight
        )
        return EnsemblePredictor(tuple(terms), factor * self.bias)

    def _sum_terms(self, samples: Any) -> np.ndarray:
        sample_count = samples.shape[0]
        if isinstance(samples, np.ndarray):
            # With a fixed shape, a sample's rounding does not depend on the rest of its batch.
            samples = np.pad(samples, ((0, PREDICTION_CHUNK_SIZE - sample_count), (0, 0)))
        total = np.zeros((samples.shape[0], len(self.bias)), np.float32)
        for term in self.terms:
            total += apply_feature_maps(term.feature_maps, samples) @ term.coefficients
        return total[:sample_count]


def make_constant_predictor(bias: np.ndarray) -> EnsemblePredictor:
    """Return a predictor whose logits are `bias` [class] for every sample."""
    return EnsemblePredictor((), bias.astype(np.float32))


# The name of each type of feature map in model files.
STORED_NAMES: dict[type, str] = {
    AffineMap: "drift",
    Projection: "projection",
    L2Normalizer: "sphere",
    RbfFeatures: "kernel",
    KnnWeights: "neighbours",
    TreeEmbedding: "leaves",
}
# The inverse of `STORED_NAMES`.
TYPES_BY_STORED_NAME = {name: map_type for map_type, name in STORED_NAMES.items()}


def serialize_predictor(
    predictor: EnsemblePredictor,
) -> tuple[list[list[str]], dict[str, np.ndarray]]:
    """Return the stored names of the feature maps in each term of `predictor`, and its arrays.

    The arrays' keys are "bias", "<term index>.table" and "<term index>.<map index>.<field>".
    """
    map_names = []
    arrays = {"bias": predictor.bias}
    for term_index, term in enumerate(predictor.terms):
        map_names.append([STORED_NAMES[type(feature_map)] for feature_map in term.feature_maps])
        arrays[f"{term_index}.table"] = term.coefficients
        for map_index, feature_map in enumerate(term.feature_maps):
            for field_name, array in vars(feature_map).items():
                arrays[f"{term_index}.{map_index}.{field_name}"] = array
    return map_names, arrays


def deserialize_predictor(
    map_names: Sequence[Sequence[str]], arrays: Mapping[str, np.ndarray]
) -> EnsemblePredictor:
    """Rebuild a predictor from the `map_names` and `arrays` that `serialize_predictor` returned."""

    def build_feature_map(name: str, prefix: str) -> FeatureMap:
        map_type = TYPES_BY_STORED_NAME[name]
        return map_type(*(arrays[f"{prefix}.{field.name}"] for field in fields(map_type)))

    terms = []
    for term_index, names in enumerate(map_names):
        feature_maps = tuple(
            build_feature_map(name, f"{term_index}.{map_index}")
            for map_index, name in enumerate(names)
        )
        terms.append(LinearTerm(feature_maps, arrays[f"{term_index}.table"]))
    predictor = EnsemblePredictor(tuple(terms), arrays["bias"])
    _, used_arrays = serialize_predictor(predictor)
    unused_keys = sorted(arrays.keys() - used_arrays.keys())
    if unused_keys:
        raise ValueError(f"`votes` has no entry for the stored array {unused_keys[0]!r}")
    return predictor
