"""A second initialisation of the transition matrix, for pair noise.

Under pair noise, a class's wrong labels are all the same. In a small class they can outnumber the
correct ones. EM then converges to a local optimum that merges the class with its partner, or
shifts a chain of classes by one. A one-to-one matching of clusters to classes avoids that.
"""

from dataclasses import replace

import numpy as np
import scipy.optimize

from wudabench.ensemble.stacking import (
    NEAREST_CENTROID,
    NEAREST_NEIGHBOURS,
    StackingState,
    refine_until_converged,
)

# The matching is tried if each class's most frequent wrong label makes up this fraction of all.
MIN_PAIR_FRACTION = 0.6
# The fraction of each class that has its partner's label, in the initial transition matrix.
INITIAL_PAIR_RATE = 0.4
# The fraction that has a uniformly random label in that matrix, so that no entry is zero.
INITIAL_UNIFORM_RATE = 0.05
# The number of refinement rounds that start from that matrix.
INITIAL_ROUNDS = 3
# The result replaces the first fit if it raises the total log-likelihood by this many nats.
MIN_LOG_LIKELIHOOD_GAIN = 3


def refit_for_pair_noise(state: StackingState) -> StackingState:
    """Return the ensemble refined from matched pairs if that is more likely than `state`."""
    class_count = state.soft_labels.shape[1]
    identity = np.eye(class_count, dtype=np.float32)
    one_hot_labels = identity[state.labels]
    flip_counts = state.posteriors.T @ one_hot_labels * (1 - identity)
    has_pair_noise = flip_counts.max(axis=1).sum() > MIN_PAIR_FRACTION * flip_counts.sum()
    # With two classes, there is only one pair.
    if class_count == 2 or not has_pair_noise or not state.parameters.weights.any():
        return state

    local_names = [
        name for name in (NEAREST_CENTROID, NEAREST_NEIGHBOURS) if name in state.estimators
    ]
    candidate = state.refit(dict.fromkeys(local_names, 1.0), one_hot_labels)
    transition = (1 - INITIAL_PAIR_RATE - INITIAL_UNIFORM_RATE) * identity
    transition += INITIAL_PAIR_RATE * identity[match_partners(candidate.logits, state.labels)]
    transition += INITIAL_UNIFORM_RATE / class_count

    all_weights = state.compute_relative_weights()
    relative_weights = {name: all_weights[name] for name in state.active_names}
    for _ in range(INITIAL_ROUNDS):
        parameters = replace(candidate.parameters, transition=transition)
        candidate = replace(candidate, parameters=parameters).refine_once(relative_weights)
    candidate = refine_until_converged(candidate, relative_weights)
    gain = (candidate.log_likelihood_gain - state.log_likelihood_gain) * len(state.labels)
    return candidate if gain > MIN_LOG_LIKELIHOOD_GAIN else state


def match_partners(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the wrong label [class] of each class, or the class itself if it has no cluster.

    A sample's cluster is the unordered pair of its noisy label and the other label with the highest
    leave-one-out logit. The samples of a true class share one pair, whichever label they have. The
    Hungarian algorithm gives each class a different cluster, and prefers large clusters in which
    its label is frequent.

    Args:
        logits: Leave-one-out logits [sample, class] from a fit to `labels`.
        labels: The noisy labels [sample].
    """
    class_count = logits.shape[1]
    classes = np.arange(class_count)
    other_labels = np.where(labels[:, None] == classes, -np.inf, logits).argmax(axis=1)
    sorted_pairs = np.sort(np.c_[labels, other_labels], axis=1)
    pairs, clusters, sizes = np.unique(
        sorted_pairs, axis=0, return_inverse=True, return_counts=True
    )
    # [class, cluster]: if the class is in the pair, the cluster's size plus its label count.
    scores = np.zeros((class_count, len(pairs)), np.float32)
    scores[pairs.T, np.arange(len(pairs))] = sizes
    np.add.at(scores, (labels, clusters), 1)
    matched, matched_clusters = scipy.optimize.linear_sum_assignment(scores, maximize=True)
    is_member = scores[matched, matched_clusters] > 0
    partners = classes.copy()
    partners[matched[is_member]] = (pairs[matched_clusters].sum(axis=1) - matched)[is_member]
    return partners
