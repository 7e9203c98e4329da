"""`WudaClassifier` as a scikit-learn estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from wudabench import WudaClassifier
from wudabench.data.readers import read_dataset
from wudabench.data.registry import DATASETS
from wudabench.estimator.defaults import is_colour_informative


def add_label_noise(labels):
    """Return three-class `labels` with 30% symmetric noise."""
    generator = np.random.default_rng(0)
    is_flipped = generator.random(len(labels)) < 0.3
    return np.where(is_flipped, (labels + generator.integers(1, 3, len(labels))) % 3, labels)


X, Y = load_wine(return_X_y=True)
NOISY_Y = add_label_noise(Y)
SHORT_NETWORK = WudaClassifier(settings={"epochs": 3, "iterations": 30})


@pytest.mark.parametrize(
    "convert", [np.asarray, scipy.sparse.csr_array, pd.DataFrame, np.ndarray.tolist]
)
@pytest.mark.parametrize(
    "estimator", [WudaClassifier(), SHORT_NETWORK], ids=["ensemble", "network"]
)
def test_classifier_beats_logistic_regression_and_round_trips(estimator, convert, tmp_path):
    model = clone(estimator).fit(convert(X[::2]), NOISY_Y[::2], X_target=convert(X[1::2]))
    baseline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X[::2], NOISY_Y[::2])
    assert model.score(convert(X[1::2]), Y[1::2]) > baseline.score(X[1::2], Y[1::2])
    assert np.mean(model.suggested_labels_ == Y[::2]) > 0.85
    probabilities = model.predict_proba(convert(X))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    model.save(tmp_path)
    for restored in (WudaClassifier.load(tmp_path), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(restored.predict_proba(convert(X)), probabilities)
        assert restored.predict(convert(X)).dtype == Y.dtype


def test_cross_val_score_accepts_classifier_with_string_labels():
    assert cross_val_score(SHORT_NETWORK, X, np.array(["a", "b", "c"])[Y], cv=2).mean() > 0.85


def test_predict_before_fit_raises_not_fitted_error():
    with pytest.raises(NotFittedError):
        SHORT_NETWORK.predict(X)


def test_list_of_texts_is_classified():
    generator = np.random.default_rng(0)
    tokens = [["rain", "cloud", "storm", "cold", "wind"], ["goal", "match", "team", "score", "win"]]
    labels = np.arange(200) % 2
    texts = [" ".join(generator.choice(tokens[label], 6)) for label in labels]
    model = clone(SHORT_NETWORK).fit(texts[:100], labels[:100], X_target=texts[100:])
    assert model.predict(["cold wind and rain", "the team won the match"]).tolist() == [0, 1]


def test_single_class_target_is_predicted_as_that_class():
    target = X[1::2][Y[1::2] == 1]
    model = clone(SHORT_NETWORK).fit(X[::2], Y[::2], X_target=target)
    assert np.mean(model.predict(target) == 1) > 0.85


def test_target_with_another_feature_count_raises_value_error():
    with pytest.raises(ValueError, match="13 columns"):
        clone(SHORT_NETWORK).fit(X, Y, X_target=X[:, :5])


def test_infinite_input_raises_value_error():
    with pytest.raises(ValueError, match="row 1, column 1 is infinite"):
        clone(SHORT_NETWORK).fit(X * np.inf, Y)


def test_colour_is_informative_when_brightness_determines_the_class():
    labels = np.arange(120) % 2
    noise = np.random.default_rng(1).integers(50, size=(120, 10, 10, 1))
    images = (noise + 200 * labels[:, None, None, None]).repeat(3, -1)
    assert is_colour_informative(images, labels)


def test_colour_is_uninformative_when_brightness_only_reflects_shape():
    digits, labels = read_dataset(DATASETS["mnist-5k"])[0]
    assert not is_colour_informative(digits[..., None].repeat(3, -1), labels)


@parametrize_with_checks(
    [
        WudaClassifier(settings={"epochs": 2, "iterations": 15, "learning_rate": 0.02}),
        WudaClassifier(),
    ],
)
@pytest.mark.slow
def test_classifier_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("style", ["prefix", "nested", "routed", "transform_input"])
def test_pipeline_transforms_the_target(style):
    source = X[::2]
    target = X[1::2] * 1.1
    steps = make_pipeline(StandardScaler(), PCA(5)).fit(source)
    reference = clone(SHORT_NETWORK)
    reference.fit(steps.transform(source), Y[::2], X_target=steps.transform(target))

    pipeline = make_pipeline(StandardScaler(), PCA(5), clone(SHORT_NETWORK))
    parameter = "X_target"
    if style == "nested":
        pipeline = make_pipeline(StandardScaler(), pipeline[1:])
        parameter = "pipeline__wudaclassifier__X_target"
    elif style == "prefix":
        parameter = "wudaclassifier__X_target"
    elif style == "transform_input":
        pipeline.set_params(transform_input=[parameter])
    with config_context(enable_metadata_routing=parameter == "X_target"):
        pipeline.fit(source, Y[::2], **{parameter: target})

    expected = reference.predict_proba(steps.transform(target))
    np.testing.assert_allclose(pipeline.predict_proba(target), expected, atol=1e-4)
