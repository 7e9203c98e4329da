"""`WudaClassifier`, the scikit-learn interface, and its handling of `X_target` in a Pipeline."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import scipy.sparse
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from wudabench.errors import UserError
from wudabench.estimator.ambiguities import check_label_is_categorical
from wudabench.estimator.defaults import AUTO, check_fit_choices
from wudabench.estimator.fit import encode_data, fit_model
from wudabench.estimator.model import load_model
from wudabench.estimator.target_prior import resolve_target_prior

# The Pipeline methods whose stack frames may be passing `X_target` to the last step.
PIPELINE_FIT_METHODS = ("fit", "fit_predict", "fit_transform")


class WudaClassifier(ClassifierMixin, BaseEstimator):
    """Classifier for an unlabelled target domain, trained on a noisily labelled source domain.

    Inputs may be an array, a sparse matrix, a DataFrame, a list of texts or an array of images.
    The noise rate is estimated from the data.

    Parameters
    ----------
    method : str, default="auto"
        A built-in method's name, or the path of a method recipe. "auto" fits a stacked ensemble;
        for images, or if `settings` has a network setting, it trains Swallowtail's network.
    settings : mapping of str to object, default=None
        Overrides of settings and method arguments, as for `--set`.
    backbone : str, default=None
        A pretrained image or text model that extracts the features: a Hugging Face name or a
        directory.
    id_columns : sequence of str, default=()
        DataFrame columns that identify samples and are not features.
    device : str, default="auto"
        The device for the network and the backbone, as for `--device`.
    random_state : int, RandomState instance or None, default=0
        The seed of the fit, or the generator from which it is drawn.
    scale : mapping of str to float, default=None
        By column, the factor that converts the source's unit to the target's. An array's columns
        are numbered from 1.
    target_prior : mapping of class label to float, default=None
        The fraction of the target in each class, if it is known. Classes that are not named share
        the remainder, in proportion to their counts in `y`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    model_ : FittedModel
        The fitted preprocessing, and the network, the ensemble or both.
    label_doubt_ : ndarray of shape (n_samples,)
        The posterior probability that each source label is wrong.
    suggested_labels_ : ndarray of shape (n_samples,)
        The most probable true label of each source sample.
    reasons_ : list of str
        The automatic choices of the fit, each with its reason.
    n_features_in_ : int
        The number of features of `X` in `fit`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names of `X` in `fit`. Defined only if they are all strings.
    """

    __metadata_request__fit: ClassVar = {"X_target": True}

    def __init__(
        self,
        method: str = AUTO,
        settings: Mapping[str, Any] | None = None,
        backbone: str | None = None,
        id_columns: Sequence[str] = (),
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
        scale: Mapping[str, float] | None = None,
        target_prior: Mapping[Any, float] | None = None,
    ) -> None:
        self.method = method
        self.settings = settings
        self.backbone = backbone
        self.id_columns = id_columns
        self.device = device
        self.random_state = random_state
        self.scale = scale
        self.target_prior = target_prior

    def fit(self, X: Any, y: Any, X_target: Any = None) -> Self:
        """Fit the classifier to the source, and adapt it to the target.

        Parameters
        ----------
        X : array-like, sparse matrix, DataFrame or list of str, of length n_samples
            Source samples.
        y : array-like of shape (n_samples,)
            Source labels, some of which may be wrong.
        X_target : same type as `X`, default=None
            Unlabelled target samples. If None, `X` is also the target.
        """
        overrides = self.settings or {}
        check_fit_choices([self.method], overrides)
        source = _validate_inputs(X)
        labels = _validate_labels(y)
        if len(labels) != source.shape[0]:
            raise UserError(f"X has {source.shape[0]} samples, but y has {len(labels)}")
        validate_data(self, source, skip_check_array=True)
        target = source if X_target is None else _validate_inputs(apply_pipeline_steps(X_target))
        encoded = encode_data(
            source,
            labels,
            target,
            self.method,
            overrides,
            self.backbone,
            self.id_columns,
            device=self.device,
            scale=self.scale,
        )
        if labels.dtype.kind in "iuf":
            check_label_is_categorical(encoded, "pass `y` as strings")
        target_prior = resolve_target_prior(self.target_prior, encoded, "target_prior")
        result = fit_model(
            encoded,
            self.method,
            overrides,
            self._resolve_seed(),
            self.device,
            target_prior=target_prior,
        )
        posteriors = result.compute_source_posteriors()
        self.model_ = result.model
        self.classes_ = encoded.classes
        self.reasons_ = result.reasons
        self.label_doubt_ = 1 - posteriors[np.arange(len(posteriors)), encoded.labels]
        self.suggested_labels_ = self.classes_[posteriors.argmax(axis=1)]
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the class probabilities of target samples `X`, of shape (n_samples, n_classes)."""
        check_is_fitted(self)
        inputs = _validate_inputs(X)
        if self.model_.encoder.width and inputs.ndim == 2 and not isinstance(inputs, pd.DataFrame):
            validate_data(self, inputs, reset=False, skip_check_array=True)
        return self.model_.predict_proba(inputs, device=self.device)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each target sample in `X`."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def save(self, directory: str | Path) -> None:
        """Write the model to `directory`, in the format of `wudabench fit`."""
        check_is_fitted(self)
        self.model_.save(Path(directory))

    @classmethod
    def load(
        cls, directory: str | Path, method: str | None = None, trunk: str | None = None
    ) -> Self:
        """Load the model in `directory`. Of the fitted attributes, it has `model_` and `classes_`.

        A model stores no code. If it was fitted with a custom method or trunk, pass the same
        recipe as `method`, or the same class path as `trunk`.
        """
        model = load_model(Path(directory), method, trunk)
        estimator = cls(method or model.spec.method, backbone=model.encoder.backbone)
        estimator.model_ = model
        estimator.classes_ = model.classes
        return estimator

    def get_metadata_routing(self) -> Any:
        check_no_parallel_step(WudaClassifier)
        return super().get_metadata_routing()

    def __sklearn_clone__(self) -> Self:
        check_no_parallel_step(WudaClassifier)
        return super().__sklearn_clone__()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        tags.input_tags.three_d_array = True
        return tags

    def _resolve_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))


def _validate_inputs(X: Any) -> Any:
    """Return `X` as a DataFrame, a CSR matrix or an array. Texts become a one-column DataFrame."""
    if isinstance(X, pd.DataFrame):
        return X
    if isinstance(X, list | tuple | pd.Series) or getattr(X, "ndim", None) == 1:
        if len(X) and any(isinstance(item, str) for item in X):
            return pd.DataFrame({"text": list(X)})
    elif hasattr(X, "to_pandas"):  # Polars and Arrow.
        return _validate_inputs(X.to_pandas())
    inputs = check_array(X, accept_sparse="csr", ensure_all_finite=False, allow_nd=True)
    return scipy.sparse.csr_matrix(inputs) if scipy.sparse.issparse(inputs) else inputs


def _validate_labels(y: Any) -> np.ndarray:
    if y is None:
        # scikit-learn's estimator checks match this wording.
        raise UserError("fit requires y to be passed, but the target y is None")
    labels = column_or_1d(y, warn=True)
    is_missing = pd.isna(labels)
    if is_missing.any():
        raise UserError(f"y[{is_missing.argmax()}] is missing; drop the samples that have no label")
    check_classification_targets(labels)
    return labels


def apply_pipeline_steps(target: Any) -> Any:
    """Return `target` transformed by the earlier steps of each Pipeline that passed it down.

    By default a Pipeline transforms only X, which would silently leave the two domains in
    different units. A step has no reference to its Pipeline, so that is found on the call stack.
    """
    for pipeline in _find_calling_pipelines():
        for step in _get_transformers(pipeline):
            target = step.transform(target)
    return target


def check_no_parallel_step(estimator_type: type) -> None:
    """Raise a `UserError` if a calling Pipeline would fit an `estimator_type` in a worker.

    A worker's stack does not hold the Pipeline, so `X_target` would skip its earlier steps.
    """
    for pipeline in _find_calling_pipelines():
        for estimator in _list_nested_estimators(pipeline.steps[-1][1]):
            if not hasattr(estimator, "n_jobs") or effective_n_jobs(estimator.n_jobs) <= 1:
                continue
            nested = _list_nested_estimators(estimator)
            if any(isinstance(candidate, estimator_type) for candidate in nested):
                raise UserError(
                    f"X_target cannot pass through a Pipeline's earlier steps to the workers of "
                    f"{type(estimator).__name__}(n_jobs={estimator.n_jobs}). Give the Pipeline "
                    'transform_input=["X_target"], with metadata routing enabled, or use n_jobs=1'
                )


def _list_nested_estimators(estimator: Any) -> list[Any]:
    """Return `estimator` and all its nested parameter values, which include its sub-estimators."""
    parameters = estimator.get_params(deep=True) if hasattr(estimator, "get_params") else {}
    return [estimator, *parameters.values()]


def _get_transformers(pipeline: Pipeline) -> list[Any]:
    return [step for _, step in pipeline.steps[:-1] if hasattr(step, "transform")]


def _find_calling_pipelines() -> list[Pipeline]:
    """Return the Pipelines on the stack that transform X but not `X_target`, outermost first."""
    pipelines: list[Pipeline] = []
    frame = inspect.currentframe()
    while frame:
        variables = frame.f_locals if frame.f_code.co_name in PIPELINE_FIT_METHODS else {}
        caller = variables.get("self")
        if (
            isinstance(caller, Pipeline)
            and _get_transformers(caller)
            and _passes_raw_target(caller, variables.get("params", {}))
        ):
            pipelines.insert(0, caller)
        frame = frame.f_back
    return pipelines


def _passes_raw_target(pipeline: Pipeline, parameters: dict[str, Any]) -> bool:
    """Return whether the fit `parameters` have an `X_target` that `pipeline` does not transform."""
    prefix = f"{pipeline.steps[-1][0]}__"
    if any(name.startswith(prefix) and name.endswith("__X_target") for name in parameters):
        return True
    return "X_target" in parameters and "X_target" not in (pipeline.transform_input or ())
