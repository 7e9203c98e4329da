"""The label-free checks of each adaptation step, and the matching for pair noise."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs

from wudabench.ensemble.fit import fit_ensemble
from wudabench.ensemble.pair_noise import match_partners
from wudabench.preprocessing.features import standardise_domains


def make_domain(seed, feature_count=4):
    """Return two classes that differ in every feature, and whose features are correlated."""
    generator = np.random.default_rng(seed)
    labels = np.arange(160) % 2
    common_factor = 0.5 * generator.normal(size=(160, 1))
    samples = generator.normal(size=(160, feature_count)) + common_factor + 2.5 * labels[:, None]
    return samples, labels


def fit_and_score(source, labels, target, target_labels):
    """Return the adaptation of an ensemble, and its accuracy on `target`."""
    source, target = standardise_domains(source.astype(np.float32), target.astype(np.float32))
    fit = fit_ensemble(source, labels, target, labels.max() + 1)
    return fit.adaptation, np.mean(fit.classifier.logits(target).argmax(axis=1) == target_labels)


def test_shift_along_the_class_direction_does_not_collapse_the_target():
    target, target_labels = make_domain(1)
    adaptation, accuracy = fit_and_score(*make_domain(0), target + 6, target_labels)
    assert adaptation.affine_correction
    assert accuracy > 0.9


def test_shift_in_one_informative_feature_is_neither_corrected_nor_masked():
    source, labels = make_domain(0)
    source[:, 1:] = np.random.default_rng(2).normal(size=(160, 3))
    target = source + np.array([7, 0, 0, 0])
    adaptation, _ = fit_and_score(source, labels, target, labels)
    assert adaptation.affine_correction is None
    assert adaptation.feature_mask is None


@pytest.mark.parametrize("source_std", [0, 1])
def test_uninformative_feature_out_of_range_is_masked(source_std):
    source, labels = make_domain(0)
    target, target_labels = make_domain(1)
    values = np.random.default_rng(2).normal(size=(2, 160))
    source = np.c_[source, source_std * values[0]]
    target = np.c_[target, 30 + 5 * values[1]]
    adaptation, accuracy = fit_and_score(source, labels, target, target_labels)
    assert adaptation.feature_mask.gain.tolist() == [1, 1, 1, 1, 0]
    assert accuracy > 0.9


def test_self_training_is_left_out_where_the_clusters_are_not_the_classes():
    generator = np.random.default_rng(0)

    def make_elongated_domain(spread):
        labels = np.arange(200) % 2
        size = spread * generator.normal(size=(200, 1))
        samples = size + 0.1 * generator.normal(size=(200, 5))
        samples[:, 0] += 0.6 * labels
        return samples, labels

    source, labels = make_elongated_domain(3)
    target, target_labels = make_elongated_domain(3)
    target[:, 1:3] += np.array([0.5, -0.5]) * generator.normal(size=(200, 1))
    adaptation, accuracy = fit_and_score(source, labels, target, target_labels)
    assert adaptation.residual_shift_score > 0.1
    assert adaptation.target_weight == 0
    assert accuracy > 0.9


def make_pair_noise(classes, flip_counts):
    """Give the first `flip_counts[c]` samples of each class c the next class's label."""
    labels = classes.copy()
    for index, count in enumerate(flip_counts):
        labels[np.flatnonzero(classes == index)[:count]] = (index + 1) % len(flip_counts)
    return labels


@pytest.mark.parametrize("seed", range(5))
def test_partners_are_matched_although_a_class_is_mostly_mislabelled(seed):
    classes = np.arange(120) % 6
    labels = make_pair_noise(classes, [6, 13, 6, 7, 12, 6])
    histograms = np.stack([np.bincount(labels[classes == c], minlength=6) for c in range(6)])
    names = np.random.default_rng(seed).permutation(6)
    partners = match_partners(histograms[classes][:, np.argsort(names)], names[labels])
    assert partners[names].tolist() == np.roll(names, -1).tolist()


def test_mostly_mislabelled_classes_are_recovered():
    samples, classes = make_blobs(200, n_features=12, centers=10, cluster_std=2, random_state=0)
    labels = make_pair_noise(classes, [7, 13, 6, 7, 6, 13, 7, 6, 7, 6])
    _, accuracy = fit_and_score(samples, labels, samples, classes)
    assert accuracy > 0.97
