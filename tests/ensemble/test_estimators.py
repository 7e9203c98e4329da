"""The ensemble's components, each compared with a plain loop, a formula or scikit-learn."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from wudabench.ensemble import estimators
from wudabench.ensemble.estimators import (
    BayesianRidgeScorer,
    KNeighborsScorer,
    NearestCentroidScorer,
    RandomForestScorer,
    fit_nystroem,
)
from wudabench.ensemble.fit import find_near_duplicates
from wudabench.ensemble.predictor import (
    EnsemblePredictor,
    L2Normalizer,
    RbfFeatures,
    TreeEmbedding,
    apply_feature_maps,
)
from wudabench.ensemble.stacking import fit_stacking_weights
from wudabench.preprocessing.features import COLOUR_GRID, compute_gradient_histograms

SAMPLE_COUNT = 90


def make_training_data():
    generator = np.random.default_rng(0)
    samples = normalize(generator.normal(size=(SAMPLE_COUNT, 6))).astype("f4")
    logits = 4 * samples[:, :3] + generator.normal(size=(SAMPLE_COUNT, 3))
    return samples, scipy.special.softmax(logits, axis=1).astype("f4")


SAMPLES, SOFT_LABELS = make_training_data()
ONE_HOT_LABELS = np.eye(3, dtype="f4")[SOFT_LABELS.argmax(axis=1)]
ESTIMATOR_FACTORIES = {
    "linear": lambda: BayesianRidgeScorer((), SAMPLES, ONE_HOT_LABELS),
    "kernel": lambda: BayesianRidgeScorer(fit_nystroem(SAMPLES), SAMPLES, ONE_HOT_LABELS),
    "centroid": lambda: NearestCentroidScorer((), SAMPLES),
    "neighbours": lambda: KNeighborsScorer((), SAMPLES),
    "forest": lambda: RandomForestScorer(SAMPLES, ONE_HOT_LABELS, seed=0),
}


@pytest.mark.parametrize("name", ESTIMATOR_FACTORIES)
def test_a_label_affects_only_the_leave_one_out_scores_of_other_samples(name):
    estimator = ESTIMATOR_FACTORIES[name]()
    index = 7
    changed_labels = SOFT_LABELS.copy()
    changed_labels[index] = np.eye(3)[SOFT_LABELS[index].argmin()]
    before = estimator.predict_leave_one_out(SOFT_LABELS)
    after = estimator.predict_leave_one_out(changed_labels)
    changes = np.abs(after - before).max(axis=1)
    # A regression's intercept is the mean over all samples.
    tolerance = 2 / SAMPLE_COUNT if name in ("linear", "kernel") else 1e-5
    assert changes[index] < tolerance
    assert changes.max() > tolerance


@pytest.mark.parametrize("name", ESTIMATOR_FACTORIES)
def test_predictor_reproduces_the_scores_of_its_estimator(name):
    estimator = ESTIMATOR_FACTORIES[name]()
    coefficients = estimator.compute_coefficients(SOFT_LABELS)
    actual = EnsemblePredictor.from_term(estimator.feature_maps, coefficients).logits(SAMPLES)
    expected = apply_feature_maps(estimator.feature_maps, SAMPLES) @ coefficients
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix])
def test_nearest_centroid_leave_one_out_matches_a_loop(convert):
    samples = SAMPLES.copy()
    samples[3] = 0
    expected = [
        sample @ normalize(np.delete(samples, i, 0).T @ np.delete(SOFT_LABELS, i, 0), axis=0)
        for i, sample in enumerate(samples)
    ]
    actual = NearestCentroidScorer((), convert(samples)).predict_leave_one_out(SOFT_LABELS)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_ridge_leave_one_out_matches_refitting_without_the_sample():
    estimator = ESTIMATOR_FACTORIES["linear"]()
    design = np.c_[np.ones(SAMPLE_COUNT), estimator.design]
    penalties = np.r_[0, 1 / estimator.shrinkage[:, 0] - 1]
    actual = estimator.predict_leave_one_out(SOFT_LABELS) + SOFT_LABELS.mean(axis=0)
    for index in range(5):
        x = np.delete(design, index, 0)
        y = np.delete(SOFT_LABELS, index, 0)
        expected = design[index] @ np.linalg.solve(x.T @ x + np.diag(penalties), x.T @ y)
        assert actual[index] == pytest.approx(expected, abs=1e-4)


def test_neighbour_graph_matches_scikit_learn():
    expected = NearestNeighbors(n_neighbors=10).fit(SAMPLES).kneighbors_graph()
    actual = ESTIMATOR_FACTORIES["neighbours"]().leave_one_out_weights
    assert np.array_equal(actual.toarray() > 0, expected.toarray() > 0)


@pytest.mark.parametrize("feature_indices", [None, np.array([1, 2, 5])])
def test_forest_predictions_match_scikit_learn(feature_indices, monkeypatch):
    forests = []

    def record_forest(*arguments, **options):
        forests.append(RandomForestClassifier(*arguments, **options))
        return forests[-1]

    monkeypatch.setattr(estimators, "RandomForestClassifier", record_forest)
    estimator = RandomForestScorer(SAMPLES, ONE_HOT_LABELS, 0, feature_indices)
    queries = np.random.default_rng(1).normal(size=(300, 6)).astype("f4") / 2
    selected = queries if feature_indices is None else queries[:, feature_indices]
    coefficients = estimator.compute_coefficients(ONE_HOT_LABELS)
    actual = EnsemblePredictor.from_term(estimator.feature_maps, coefficients).logits(queries)
    np.testing.assert_allclose(actual, forests[0].predict_proba(selected), atol=1e-5)


def test_tree_with_a_cycle_is_rejected():
    with pytest.raises(ValueError, match=r"node 0 must be greater than 0, got \[0, 1\]"):
        TreeEmbedding(np.array([0]), np.array([0, -1]), np.zeros(2), np.array([[0, 1], [0, 0]]))


def draw_classes(probabilities, generator):
    uniform = generator.random((len(probabilities), 1))
    return (uniform > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)


@pytest.mark.parametrize("seed", range(3))
def test_stacking_recovers_the_true_weights_and_transition_matrix(seed):
    generator = np.random.default_rng(seed)
    scores = generator.normal(size=(3, 8000, 4)).astype("f4")
    weights = [3, 0, 1]
    transition = 0.7 * np.eye(4) + 0.3 * np.roll(np.eye(4), 1, axis=1)
    probabilities = scipy.special.softmax(np.tensordot(weights, scores, 1), axis=1)
    labels = draw_classes(transition[draw_classes(probabilities, generator)], generator)
    parameters = fit_stacking_weights(scores, labels)
    for _ in range(2):
        parameters = fit_stacking_weights(scores, labels, parameters.transition)
    assert parameters.weights == pytest.approx(weights, abs=0.35)
    assert parameters.transition == pytest.approx(transition, abs=0.04)


@pytest.mark.parametrize(
    ("group_count", "jitter", "min_recall"), [(200, 0, 1), (200, 0.03, 1), (2500, 0.01, 0.9)]
)
def test_near_duplicates_map_to_the_first_of_their_group(group_count, jitter, min_recall):
    generator = np.random.default_rng(group_count)
    sizes = generator.integers(1, 5, group_count)
    groups = generator.permutation(np.arange(group_count).repeat(sizes))
    samples = generator.normal(size=(group_count, 20))[groups]
    samples += jitter * generator.normal(size=samples.shape)
    representatives = find_near_duplicates(samples.astype("f4"), groups % 3)
    _, first_indices = np.unique(groups, return_index=True)
    assert np.array_equal(groups[representatives], groups)
    assert np.mean(representatives == first_indices[groups]) >= min_recall


def test_independently_labelled_samples_are_not_near_duplicates():
    samples = SAMPLES.repeat(4, axis=0)
    labels = np.random.default_rng(1).integers(2, size=len(samples))
    assert np.array_equal(find_near_duplicates(samples, labels), np.arange(len(samples)))


def test_gradient_histograms_are_invariant_to_inversion_but_not_to_rotation():
    images = np.zeros((2, 16, 16, 3), np.uint8)
    images[0, 8:] = 200
    images[1, :, 8:] = 200
    colour_count = 3 * COLOUR_GRID**2
    original = compute_gradient_histograms(images)[:, :-colour_count]
    inverted = compute_gradient_histograms(255 - images)[:, :-colour_count]
    np.testing.assert_allclose(original, inverted, atol=1e-3)
    assert original[0] @ original[1] < 0.01
    assert original[0] @ original[0] == pytest.approx(1, abs=1e-3)


def test_l2_normalizer_and_rbf_features_match_scikit_learn():
    samples = np.random.default_rng(1).normal(size=(300, 40)).astype("f4")
    normalised = L2Normalizer(np.float32(2))(samples)
    assert np.array_equal(normalised, normalize(np.c_[samples, np.full(300, 2, "f4")]))
    landmarks = normalised[:50]
    expected = np.exp(-euclidean_distances(normalised, landmarks, squared=True) / 3)
    assert np.array_equal(RbfFeatures(landmarks, np.float32(3))(normalised), expected)
