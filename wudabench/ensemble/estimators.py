"""The base estimators of the stacked ensemble, and their leave-one-out scores.

Each one is constructed on fixed training samples, and can then be refitted cheaply to any soft
labels [sample, class]. It scores a new sample as `features(x) @ coefficients`.
"""

import math
from typing import Any, Protocol

import numpy as np
import scipy.sparse
import scipy.special
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import row_norms

from wudabench.ensemble.predictor import (
    FeatureMap,
    KnnWeights,
    Projection,
    RbfFeatures,
    TreeEmbedding,
    apply_feature_maps,
    make_averaging_matrix,
)
from wudabench.preprocessing.features import compute_leading_eigenvectors, subsample

# The grid of scales s in the ridge prior, under which component j has variance s · exp(−j / d).
PRIOR_SCALES = 2.0 ** np.arange(-1, 18)
# The grid of decay lengths d in that prior.
PRIOR_DECAY_LENGTHS = 2.0 ** np.arange(1, 10)
# The number of landmarks in the Nyström approximation of the Gaussian kernel.
NYSTROEM_LANDMARK_COUNT = 600
# The number of kernel principal components that are kept.
NYSTROEM_COMPONENT_COUNT = 300
# The number of reference samples that nearest neighbours searches, at most.
MAX_REFERENCE_COUNT = 5000
# The number of trees in a random forest.
TREE_COUNT = 80
# The number of samples in a leaf, at least.
MIN_LEAF_SIZE = 3
# The size of a tree's bootstrap sample, at most, which bounds the time of fitting.
MAX_BOOTSTRAP_SIZE = 6000
# The number of dense features tried at a split, at most, which bounds the time of fitting.
MAX_SPLIT_FEATURE_COUNT = 16
# The depth of a tree on sparse samples, at most, which bounds the time of prediction.
MAX_SPARSE_TREE_DEPTH = 64
# The fraction of features tried at a split, in a forest on preselected features.
SELECTED_SPLIT_FRACTION = 0.6
# The number of a forest's coefficients (leaves × classes), at most, which bounds its memory.
MAX_FOREST_COEFFICIENT_COUNT = 10_000_000
# A feature is important if its impurity importance exceeds the median by this factor.
MIN_IMPORTANCE_RATIO = 1.3


class BaseEstimator(Protocol):
    """A level-0 model of stacking. `soft_labels` are [training sample, class]."""

    feature_maps: tuple[FeatureMap, ...]

    def compute_coefficients(self, soft_labels: np.ndarray) -> np.ndarray:
        """Fit `soft_labels`, and return the coefficients [feature, class] on `views`."""

    def predict_leave_one_out(self, soft_labels: np.ndarray) -> np.ndarray:
        """Return each training sample's scores [sample, class] from the others' `soft_labels`."""


class BayesianRidgeScorer:
    """Ridge regression on ordered orthonormal components, with a penalty that grows along them.

    The penalties are inferred from the labels: the noisier these are, the fewer components count.

    Args:
        feature_maps: Map a sample to components in decreasing order of variance.
        samples: The training samples [sample, feature].
        one_hot_labels: The noisy labels [sample, class].
    """

    def __init__(
        self, feature_maps: tuple[FeatureMap, ...], samples: Any, one_hot_labels: np.ndarray
    ) -> None:
        components = apply_feature_maps(feature_maps, samples)
        orthonormalise = _fit_gram_schmidt(components)
        self.feature_maps = (*feature_maps, orthonormalise)
        # [sample, component], with orthonormal columns.
        self.design = orthonormalise(components)
        centred_labels = one_hot_labels - one_hot_labels.mean(axis=0)
        least_squares = self.design.T @ centred_labels
        self.shrinkage = _estimate_shrinkage(least_squares, centred_labels)[:, None]
        # The diagonal of the hat matrix, with the intercept.
        self.leverage = self.design**2 @ self.shrinkage + 1 / len(one_hot_labels)

    def compute_coefficients(self, soft_labels: np.ndarray) -> np.ndarray:
        return self.shrinkage * (self.design.T @ (soft_labels - soft_labels.mean(axis=0)))

    def predict_leave_one_out(self, soft_labels: np.ndarray) -> np.ndarray:
        """Use the closed form (ŷ_i − h_i y_i) / (1 − h_i), where h is the leverage."""
        fitted = self.design @ self.compute_coefficients(soft_labels)
        self_contribution = self.leverage * (soft_labels - soft_labels.mean(axis=0))
        return (fitted - self_contribution) / np.maximum(1 - self.leverage, 0.05)


def _fit_gram_schmidt(components: np.ndarray) -> Projection:
    """Orthonormalise the centred columns in order, so that the leading components stay first.

    At most one column is kept for every three samples.
    """
    sample_count, column_count = components.shape
    kept_count = min(column_count, max(1, sample_count // 3))
    mean = components[:, :kept_count].mean(axis=0, dtype=float)
    centred = components[:, :kept_count] - mean
    gram = centred.T @ centred
    # The ridge suppresses directions of zero variance.
    ridge = 1e-6 * np.trace(gram) / kept_count + 1e-12
    whitening = np.linalg.inv(np.linalg.cholesky(gram + ridge * np.eye(kept_count))).T
    directions = np.eye(column_count, kept_count) @ whitening
    return Projection(directions.astype(np.float32), (mean @ whitening).astype(np.float32))


def _estimate_shrinkage(least_squares: np.ndarray, centred_labels: np.ndarray) -> np.ndarray:
    """Return the factor [component] on the `least_squares` coefficients [component, class].

    A prior variance v, relative to that of the noise, gives the factor v / (1 + v). The factors are
    averaged over the grid of priors, weighted by each prior's marginal likelihood.
    """
    sample_count, class_count = centred_labels.shape
    component_count = len(least_squares)
    decay = np.exp(-np.arange(component_count) / PRIOR_DECAY_LENGTHS[:, None])
    prior_variances = (PRIOR_SCALES[:, None, None] * decay).reshape(-1, component_count)
    shrinkage = prior_variances / (1 + prior_variances)
    explained = shrinkage @ np.square(least_squares).sum(axis=1)
    residual = np.maximum(np.square(centred_labels).sum() - explained, 1e-6)
    log_determinant = np.log1p(prior_variances).sum(axis=1)
    log_evidence = -(class_count - 1) / 2 * (sample_count * np.log(residual) + log_determinant)
    return (scipy.special.softmax(log_evidence) @ shrinkage).astype(np.float32)


def fit_nystroem(samples: np.ndarray) -> tuple[FeatureMap, ...]:
    """Return the feature maps of Gaussian kernel PCA, with landmarks drawn from `samples`."""
    landmarks = subsample(samples, NYSTROEM_LANDMARK_COUNT)
    squared_distances = euclidean_distances(landmarks, squared=True)
    kernel = RbfFeatures(landmarks, np.asarray(squared_distances.mean() / 2 + 1e-12, np.float32))
    gram = kernel(landmarks)
    gram += gram.mean() - gram.mean(axis=0) - gram.mean(axis=1, keepdims=True)  # Double centring.
    directions = compute_leading_eigenvectors(gram, NYSTROEM_COMPONENT_COUNT)
    return kernel, Projection(directions, np.zeros(directions.shape[1], np.float32))


class NearestCentroidScorer:
    """The cosine between a sample and each class's centroid.

    Args:
        feature_maps: Map a sample to unit norm. Empty if the samples already have it.
        samples: The training samples [sample, feature], dense or sparse.
        prior_sums: Added to each class's sum of samples [feature, class].
    """

    def __init__(
        self, feature_maps: tuple[FeatureMap, ...], samples: Any, prior_sums: Any = 0
    ) -> None:
        self.feature_maps = feature_maps
        self.features = apply_feature_maps(feature_maps, samples)
        self.prior_sums = prior_sums

    def compute_class_sums(self, soft_labels: np.ndarray) -> np.ndarray:
        """Return the sum of the samples, weighted by `soft_labels`, as [feature, class]."""
        return self.features.T @ soft_labels + self.prior_sums

    def compute_coefficients(self, soft_labels: np.ndarray) -> np.ndarray:
        return normalize(self.compute_class_sums(soft_labels), axis=0)

    def predict_leave_one_out(self, soft_labels: np.ndarray) -> np.ndarray:
        """Return x · (s − q x) / ‖s − q x‖, for the class sum s and the sample's soft label q."""
        sums = self.compute_class_sums(soft_labels)
        self_products = soft_labels * row_norms(self.features, squared=True)[:, None]
        products = self.features @ sums - self_products
        squared_norms = np.square(sums).sum(axis=0) - soft_labels * (2 * products + self_products)
        return products / np.sqrt(np.maximum(squared_norms, 1e-3))


class KNeighborsScorer:
    """The weighted mean of the soft labels of a sample's nearest neighbours.

    `feature_maps` map the training `samples` [sample, feature] to unit norm.
    """

    def __init__(self, feature_maps: tuple[FeatureMap, ...], samples: Any) -> None:
        features = apply_feature_maps(feature_maps, samples)
        self.reference_indices = subsample(np.arange(len(features)), MAX_REFERENCE_COUNT)
        excluded_indices = np.full(len(features), -1)
        excluded_indices[self.reference_indices] = np.arange(len(self.reference_indices))
        knn_weights = KnnWeights.from_references(features[self.reference_indices])
        self.feature_maps = (*feature_maps, knn_weights)
        # [sample, reference]
        self.leave_one_out_weights = knn_weights(features, excluded_indices)

    def compute_coefficients(self, soft_labels: np.ndarray) -> np.ndarray:
        return soft_labels[self.reference_indices]

    def predict_leave_one_out(self, soft_labels: np.ndarray) -> np.ndarray:
        return self.leave_one_out_weights @ self.compute_coefficients(soft_labels)


class RandomForestScorer:
    """A random forest whose splits stay fixed and whose leaf values are refitted.

    Its leave-one-out scores are the out-of-bag predictions.

    Args:
        samples: The training samples [sample, feature], dense or sparse.
        one_hot_labels: The noisy labels [sample, class] on which the trees are grown.
        seed: The forest's random state.
        feature_indices: If given, only these features are used, and each split tries most of them.
    """

    def __init__(
        self,
        samples: Any,
        one_hot_labels: np.ndarray,
        seed: int,
        feature_indices: np.ndarray | None = None,
    ) -> None:
        sample_count, feature_count = samples.shape
        if feature_indices is None:
            feature_indices = np.arange(feature_count)
            split_feature_count = math.ceil(math.sqrt(feature_count))
        else:
            split_feature_count = math.ceil(SELECTED_SPLIT_FRACTION * len(feature_indices))
        max_depth = None
        if scipy.sparse.issparse(samples):
            max_depth = MAX_SPARSE_TREE_DEPTH
        else:
            split_feature_count = min(MAX_SPLIT_FEATURE_COUNT, split_feature_count)
        bootstrap_size = min(sample_count, MAX_BOOTSTRAP_SIZE)
        max_leaf_count = MAX_FOREST_COEFFICIENT_COUNT // (TREE_COUNT * one_hot_labels.shape[1])
        needs_leaf_limit = max_leaf_count < bootstrap_size // MIN_LEAF_SIZE
        forest = RandomForestClassifier(
            TREE_COUNT,
            min_samples_leaf=MIN_LEAF_SIZE,
            max_depth=max_depth,
            max_features=split_feature_count,
            max_leaf_nodes=max_leaf_count if needs_leaf_limit else None,
            max_samples=bootstrap_size,
            random_state=seed,
        ).fit(samples[:, feature_indices], one_hot_labels.argmax(axis=1))
        self.importances = forest.feature_importances_
        embedding = _convert_trees([tree.tree_ for tree in forest.estimators_], feature_indices)
        self.feature_maps: tuple[FeatureMap, ...] = (embedding,)

        leaves = embedding.find_leaves(samples)
        counts = [np.bincount(bag, minlength=sample_count) for bag in forest.estimators_samples_]
        in_bag_counts = np.stack(counts, axis=1).astype(np.float32)  # [sample, tree]
        is_out_of_bag = (in_bag_counts == 0).astype(np.float32)
        # [sample, leaf]: the mean over the trees that were grown without the sample.
        self.out_of_bag_weights = make_averaging_matrix(leaves, is_out_of_bag, embedding.leaf_count)
        in_bag_weights = make_averaging_matrix(leaves, in_bag_counts, embedding.leaf_count)
        leaf_counts = in_bag_weights.multiply(in_bag_counts.sum(axis=1)[:, None])
        # [leaf, sample]: the mean over the leaf's in-bag samples.
        self.leaf_weights = normalize(leaf_counts.T.tocsr(), "l1")

    def compute_coefficients(self, soft_labels: np.ndarray) -> np.ndarray:
        return self.leaf_weights @ soft_labels

    def predict_leave_one_out(self, soft_labels: np.ndarray) -> np.ndarray:
        return self.out_of_bag_weights @ self.compute_coefficients(soft_labels)

    def select_important_features(self) -> np.ndarray:
        """Return the indices of the features whose importance is well above the median."""
        threshold = MIN_IMPORTANCE_RATIO * np.median(self.importances)
        return np.flatnonzero(self.importances > threshold)


def _convert_trees(trees: list[Any], feature_indices: np.ndarray) -> TreeEmbedding:
    """Concatenate scikit-learn's `trees`, which were grown on the features `feature_indices`."""
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    split_features = np.concatenate([tree.feature for tree in trees])
    is_leaf = split_features < 0
    columns = np.where(is_leaf, -1, feature_indices[split_features.clip(min=0)])
    children = np.concatenate(
        [np.c_[tree.children_left, tree.children_right] + root for tree, root in zip(trees, roots)]
    )
    children[is_leaf] = np.arange(is_leaf.sum())[:, None]
    thresholds = np.concatenate([tree.threshold for tree in trees])
    return TreeEmbedding(roots, columns.astype(np.int32), thresholds, children.astype(np.int32))
