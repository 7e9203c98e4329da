"""CPC's steps against loops over single samples."""

from collections import Counter

import numpy as np
import pytest

from tests.helpers import make_smoke_runs, train_module
from wudabench.methods.cpc import (
    CPC,
    assign_prototype_labels,
    choose_pair,
    rank_confusing_pairs,
)

CLASS_COUNT = 5


def make_domains(seed):
    """Return source features, their labels and target features. Class 2 has no sample."""
    generator = np.random.default_rng(seed)
    centres = generator.normal(size=(CLASS_COUNT, 6))
    labels = generator.choice([0, 1, 3, 4], 200)
    features = centres[labels] + generator.normal(size=(200, 6))
    return features[:120], labels[:120], features[120:] + 0.5


def scale_to_unit_length(vector):
    return vector / np.linalg.norm(vector)


def assign_labels_in_a_loop(source, labels, target, iteration_count):
    target = list(map(scale_to_unit_length, target))
    counts = Counter(labels)
    prototypes = {label: scale_to_unit_length(source[labels == label].mean(0)) for label in counts}
    for _ in range(iteration_count):
        assigned = [max(prototypes, key=lambda label, x=x: prototypes[label] @ x) for x in target]
        for label, prototype in prototypes.items():
            members = [x for x, other in zip(target, assigned) if other == label]
            for x in members:
                prototype[:] = (counts[label] * prototype + x) / (counts[label] + 1)
                counts[label] += 1
            members.sort(key=lambda x, prototype=prototype: -np.linalg.norm(x - prototype))
            for x in members[: len(members) // 5]:
                prototype[:] = (counts[label] * prototype - x) / (counts[label] - 1)
                counts[label] -= 1
    return assigned


@pytest.mark.parametrize("iteration_count", [1, 5])
@pytest.mark.parametrize("seed", range(3))
def test_prototype_labels_match_a_loop(seed, iteration_count):
    arguments = *make_domains(seed), iteration_count
    assert assign_prototype_labels(*arguments).tolist() == assign_labels_in_a_loop(*arguments)


@pytest.mark.parametrize("seed", range(3))
def test_confusing_pairs_match_a_loop(seed):
    source, labels, target = make_domains(seed)
    confusion = Counter()
    for x in target:
        similarities = [scale_to_unit_length(sample) @ x for sample in source]
        votes = Counter(sorted(labels[np.argsort(similarities)[-20:]]))
        if len(votes) > 1:
            confusion[tuple(label for label, _ in votes.most_common(2))] += 1

    pairs = rank_confusing_pairs(source, labels, target, CLASS_COUNT)

    assert sorted(map(sorted, pairs)) == sorted(map(sorted, set(map(frozenset, confusion))))
    mutual_counts = [min(confusion[a, b], confusion[b, a]) for a, b in pairs]
    assert mutual_counts == sorted(mutual_counts, reverse=True)
    sizes = Counter(labels)
    assert all(confusion[a, b] / sizes[a] >= confusion[b, a] / sizes[b] for a, b in pairs)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([1, 0, 0], (0, 1)), ([2, 0, 0], (2, 0)), ([2, 0, 2], (1, 2)), ([2, 2, 2], (0, 1))],
)
def test_hardest_class_is_corrected_once_the_first_pair_is_exhausted(counts, expected):
    labels, losses = np.array([0, 1, 1, 2]), np.array([9.0, 2.0, 2.0, 3.0])
    assert choose_pair([(0, 1), (1, 2), (2, 0)], labels, losses, np.array(counts)) == expected


def test_training_starts_from_prototypes_and_relabels_one_pair_in_each_round(monkeypatch):
    rounds = []
    correct_pairs = CPC.correct_pairs

    def record_correction(method):
        before = method.prototype_labels[0].numpy().copy(), method.loss_sums[0].numpy().copy()
        correct_pairs(method)
        rounds.append((*before, method.pairs[0][0], method.pseudo_labels[0].numpy().copy()))

    monkeypatch.setattr(CPC, "correct_pairs", record_correction)
    method = train_module(make_smoke_runs("cpc", "office31-amazon-webcam"))

    source, target = (array.astype(float) for array in method.data.host_rows(0))
    source_labels = method.data.source.labels[0].numpy()
    assert rounds[0][0].tolist() == assign_labels_in_a_loop(source, source_labels, target, 5)
    assert len(rounds) == 2
    for labels, losses, (old, new), corrected in rounds:
        members = sorted(np.flatnonzero(labels == old), key=losses.__getitem__)
        labels[members[int(0.9 * len(members)) :]] = new
        assert corrected.tolist() == labels.tolist()
    learning_rate = method.trainer.optimizers[0].param_groups[0]["lr"]
    assert learning_rate == pytest.approx(method.settings.learning_rate / 3)
