"""The predictions, labels and features of a kept run, and the statistics that explain it."""

__lazy_modules__ = [
    "pandas",
    "wudabench.engine.metrics",
    "sklearn.decomposition",
    "sklearn.linear_model",
    "sklearn.manifold",
    "sklearn.model_selection",
    "sklearn.pipeline",
    "sklearn.preprocessing",
]

from dataclasses import dataclass, field

import msgspec
import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from wudabench.engine.metrics import CALIBRATION_BIN_COUNT
from wudabench.errors import UserError

# The maximum number of samples of each domain in the proxy A-distance.
DISTANCE_SAMPLE_COUNT = 2000
# The default for the maximum number of samples of each domain in the t-SNE.
EMBEDDING_SAMPLE_COUNT = 1000
# The number of principal components to which features are reduced before the t-SNE.
PRINCIPAL_COMPONENT_COUNT = 50
# The fewest samples of a domain for which the t-SNE and the proxy A-distance are computed.
MIN_DOMAIN_SAMPLE_COUNT = 4


class RunDescription(msgspec.Struct):
    """The part of `RunDiagnostics` that is not an array. Its properties describe the fields."""

    class_names: tuple[str, ...]
    feature_layer: str | None
    curves: dict[str, list[float | None]]


@dataclass(frozen=True)
class RunDiagnostics:
    """What `wudabench analyze` shows of a run. Labels are indices into `class_names`."""

    # [sample, class], for the target samples that were scored, in their original order.
    probabilities: np.ndarray
    # Empty, and None, for a run that was kept by a release without `analyze`.
    _arrays: dict[str, np.ndarray] = field(repr=False)
    _description: RunDescription | None = field(repr=False)

    @property
    def predictions(self) -> np.ndarray:
        """The most probable class of each scored target sample."""
        return self.probabilities.argmax(axis=1)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class."""
        return self._get_description().class_names

    @property
    def labels(self) -> np.ndarray:
        """The true label of each scored target sample."""
        return self._get_array("labels")

    @property
    def features(self) -> np.ndarray:
        """The features [sample, feature] of each scored target sample, rounded to bfloat16."""
        return self._get_array("features")

    @property
    def feature_layer(self) -> str | None:
        """The layer whose inputs are the features, or None if they are log-probabilities."""
        return self._get_description().feature_layer

    @property
    def source_labels(self) -> np.ndarray:
        """The true label of each source training sample."""
        return self._get_array("source_labels")

    @property
    def noisy_labels(self) -> np.ndarray:
        """The label that the method was given for each source training sample."""
        return self._get_array("noisy_labels")

    @property
    def source_features(self) -> np.ndarray:
        """The features [sample, feature] of the source samples at `source_indices`."""
        return self._get_array("source_features")

    @property
    def source_indices(self) -> np.ndarray:
        """The indices into `source_labels` of a random subset of up to 2,000 samples."""
        return self._get_array("source_indices")

    @property
    def curves(self) -> dict[str, list[float | None]]:
        """The values after each epoch, by name, as in the run's result."""
        return self._get_description().curves

    def compute_confusion_matrix(self) -> np.ndarray:
        """Return the counts [true class, predicted class] of the scored target samples."""
        return self._count_pairs(self.labels, self.predictions)

    def compute_noise_matrix(self) -> np.ndarray:
        """Return the counts [true class, given label] of the source training samples.

        Dividing each row by its sum gives the transition matrix of the label noise.
        """
        return self._count_pairs(self.source_labels, self.noisy_labels)

    def compute_reliability(self) -> pd.DataFrame:
        """Return the mean `confidence`, the `accuracy` and the `sample_count` of confidence bins.

        The first two are in percent. Rows are the non-empty bins of `ece`, by `bin_index`.
        """
        confidences = self.probabilities.max(axis=1).astype(float)
        bin_indices = np.floor(confidences * CALIBRATION_BIN_COUNT)
        samples = pd.DataFrame(
            {
                "bin_index": bin_indices.clip(max=CALIBRATION_BIN_COUNT - 1),
                "confidence": 100 * confidences,
                "accuracy": 100 * (self.predictions == self.labels),
            }
        )
        bins = samples.dropna().astype({"bin_index": int}).groupby("bin_index")
        return bins.mean().assign(sample_count=bins.size())

    def find_confident_errors(self, count: int) -> np.ndarray:
        """Return the indices of up to `count` misclassified target samples, most confident first.

        Among equal confidences, the sample with the least probable true class comes first.
        """
        confidences = self.probabilities.max(axis=1)
        true_probabilities = self.probabilities[np.arange(len(self.labels)), self.labels]
        order = np.lexsort((true_probabilities, -confidences))
        is_error = (self.predictions != self.labels) & np.isfinite(confidences)
        return order[is_error[order]][:count]

    def compute_proxy_a_distance(self) -> float:
        """Return the proxy A-distance between the domains' features (Ben-David et al., 2007).

        It is 2(1 − 2ε), at least 0, where ε is the two-fold cross-validation error of a logistic
        regression that predicts the domain of equally many samples of each.
        """
        *_, features = self._sample_features(DISTANCE_SAMPLE_COUNT)
        is_target = np.repeat([False, True], len(features) // 2)
        # Newton's method converges on wide, collinear features in a few iterations.
        classifier = make_pipeline(StandardScaler(), LogisticRegression(solver="newton-cg"))
        folds = StratifiedKFold(2, shuffle=True, random_state=0)
        error = 1 - cross_val_score(classifier, features, is_target, cv=folds).mean()
        return max(0.0, float(2 * (1 - 2 * error)))

    def compute_embedding(self, sample_count: int = EMBEDDING_SAMPLE_COUNT) -> pd.DataFrame:
        """Return a t-SNE of the features of up to `sample_count` random samples of each domain.

        The columns are `x`, `y`, `domain` ("source" or "target"), the true `label`, and
        `sample_index`, an index into `source_labels` or `labels`.
        """
        source_indices, target_indices, features = self._sample_features(sample_count)
        if not np.ptp(features, axis=0).any():
            raise UserError("all samples have the same features")
        if min(features.shape) > PRINCIPAL_COMPONENT_COUNT:
            features = PCA(PRINCIPAL_COMPONENT_COUNT, random_state=0).fit_transform(features)
        points = TSNE(
            perplexity=min(30, len(features) / 4),
            init="pca" if features.shape[1] > 1 else "random",
            max_iter=500,
            random_state=0,
        ).fit_transform(features / np.abs(features).max())
        return pd.DataFrame(points, columns=["x", "y"]).assign(
            domain=np.repeat(["source", "target"], len(target_indices)),
            label=np.concatenate([self.source_labels[source_indices], self.labels[target_indices]]),
            sample_index=np.concatenate([source_indices, target_indices]),
        )

    def _sample_features(self, max_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return equally many source and target indices, and their features in that order."""
        count = min(max_count, len(self.source_features), len(self.features))
        if count < MIN_DOMAIN_SAMPLE_COUNT:
            raise UserError(
                f"comparing features needs {MIN_DOMAIN_SAMPLE_COUNT} samples of each domain, "
                f"got {count}"
            )
        generator = np.random.default_rng(0)
        positions = generator.permutation(len(self.source_features))[:count]
        target_indices = generator.permutation(len(self.features))[:count]
        features = np.concatenate([self.source_features[positions], self.features[target_indices]])
        if not np.isfinite(features).all():
            raise UserError("the features are not finite, because the run diverged")
        return self.source_indices[positions], target_indices, features.astype(float)

    def _count_pairs(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        counts = np.zeros((len(self.class_names), len(self.class_names)), int)
        np.add.at(counts, (rows, columns), 1)
        return counts

    def _get_description(self) -> RunDescription:
        if self._description is None:
            raise UserError(
                "this run was kept by an earlier release, without class names, labels or "
                "features; `wudabench analyze` adds them"
            )
        return self._description

    def _get_array(self, name: str) -> np.ndarray:
        self._get_description()
        return self._arrays[name]
