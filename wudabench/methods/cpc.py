"""CPC: confusing pair correction based on category prototypes (Zhi, Zhuo and Wang 2024).

The functions take one run's arrays. Features are [sample, feature], and labels are [sample].
"""

import math
from itertools import takewhile

import numpy as np
import torch
from sklearn.preprocessing import normalize
from torch import Tensor, nn

from wudabench.data.pools import Batch, Pool
from wudabench.methods.inference import PREDICTION_CHUNK_SIZE
from wudabench.methods.losses import cross_entropy
from wudabench.methods.selection import compute_label_losses, select_small_loss_by_class
from wudabench.methods.single_network import SingleNetwork
from wudabench.networks.families import Networks
from wudabench.networks.layers import Linear
from wudabench.networks.modes import use_eval_mode
from wudabench.recipes.settings import Count, UnitFraction
from wudabench.sparse_rows import SparseRows, densify

# The number of nearest neighbours that vote for a sample's two most likely classes.
NEIGHBOUR_COUNT = 20
# The largest number of samples on each side of the neighbour search.
MAX_SEARCH_SIZE = 5000
# The number of classes with the largest mean loss, which are the hard classes.
HARD_CLASS_COUNT = 10
# After this many corrections of one class, a hard class takes its turn.
MAX_CORRECTION_COUNT = 2


def assign_prototype_labels(
    features: np.ndarray, labels: np.ndarray, target: np.ndarray, iteration_count: int
) -> np.ndarray:
    """Label the `target` features by prototypes, which start as the class means of `features`.

    After each assignment, a prototype absorbs the nearest four fifths of its target samples.
    """
    target = normalize(target)
    classes, counts = np.unique(labels, return_counts=True)
    prototypes = normalize(np.stack([features[labels == label].mean(axis=0) for label in classes]))
    for _ in range(iteration_count - 1):
        assignments = (target @ prototypes.T).argmax(axis=1)
        for index in np.unique(assignments):
            members = target[assignments == index]
            total = counts[index] * prototypes[index]
            centre = (total + members.sum(axis=0)) / (counts[index] + len(members))
            order = np.square(members - centre).sum(axis=1).argsort(kind="stable")
            nearest = members[order[: len(members) - len(members) // 5]]
            counts[index] += len(nearest)
            prototypes[index] = (total + nearest.sum(axis=0)) / counts[index]
    return classes[(target @ prototypes.T).argmax(axis=1)]


def rank_confusing_pairs(
    features: np.ndarray, labels: np.ndarray, target: np.ndarray, class_count: int
) -> list[tuple[int, int]]:
    """Return the pairs (from class, to class) that `target` confuses, the most confused first.

    A target sample confuses the two most frequent `labels` of its neighbours in `features`.
    """
    step, target_step = (-(-len(x) // MAX_SEARCH_SIZE) for x in (features, target))
    similarities = torch.from_numpy(target[::target_step] @ normalize(features[::step]).T)
    neighbours = similarities.topk(min(NEIGHBOUR_COUNT, similarities.shape[1])).indices.numpy()
    votes = np.zeros((len(neighbours), class_count))
    np.add.at(votes, (np.arange(len(votes))[:, None], labels[::step][neighbours]), 1)
    top_two = (-votes).argsort(axis=1, kind="stable")[:, :2]
    confusion = np.zeros((class_count, class_count))
    np.add.at(confusion, tuple(top_two[np.count_nonzero(votes, axis=1) > 1].T), 1)
    rates = confusion / np.bincount(labels, minlength=class_count).clip(min=1)[:, None]
    pairs = np.argwhere(np.triu(confusion + confusion.T)).tolist()
    pairs.sort(key=lambda pair: -min(confusion[pair[0], pair[1]], confusion[pair[1], pair[0]]))
    return [(a, b) if rates[a, b] >= rates[b, a] else (b, a) for a, b in pairs]


def choose_pair(
    pairs: list[tuple[int, int]], labels: np.ndarray, losses: np.ndarray, counts: np.ndarray
) -> tuple[int, int]:
    """Return the pair to correct. `counts` [class] holds each class's previous corrections.

    It is the first of `pairs` until that is exhausted, and then the first of the hardest class.
    """
    if counts[pairs[0][0]] < MAX_CORRECTION_COUNT:
        return pairs[0]
    class_sizes = np.bincount(labels, minlength=len(counts)).clip(min=1)
    class_losses = np.bincount(labels, losses, minlength=len(counts)) / class_sizes
    for label in (-class_losses).argsort(kind="stable")[:HARD_CLASS_COUNT]:
        if counts[label] < MAX_CORRECTION_COUNT:
            return next((pair for pair in pairs if pair[0] == label), pairs[0])
    return pairs[0]


class CPC(SingleNetwork):
    """Trains on the target's prototype labels, and corrects one confusing pair after each round.

    The first prototypes need pretrained features. Dense vectors and the outputs of a fine-tuned
    backbone are taken as such. For other inputs, the network first trains on the source.

    Args:
        networks: The factory for the layers.
        rounds: The number of rounds, which share the epochs on the target.
        clean_rate: The small-loss fraction of a class that a correction leaves unchanged.
        prototype_iterations: The number of assignments to the first prototypes.
        source_share: The fraction of the epochs on the source. By default it is 0 with pretrained
            features, and 0.5 without.
    """

    # The labels in training [run, target sample].
    pseudo_labels: Tensor
    # The labels that the next correction starts from [run, target sample].
    prototype_labels: Tensor
    # The losses on `prototype_labels`, summed over this round's epochs [run, target sample].
    loss_sums: Tensor
    # How often each class has been corrected [run, class].
    correction_counts: Tensor

    def __init__(
        self,
        networks: Networks,
        rounds: Count = 5,
        clean_rate: UnitFraction = 0.9,
        prototype_iterations: Count = 5,
        source_share: UnitFraction | None = None,
    ) -> None:
        super().__init__(networks)
        self.rounds = rounds
        self.clean_rate = clean_rate
        self.prototype_iterations = prototype_iterations
        self.source_share = source_share

    def setup(self, stage: str) -> None:
        super().setup(stage)
        labels = self.data.target.labels
        self.register_buffer("pseudo_labels", labels.clone())
        self.register_buffer("prototype_labels", labels.clone())
        self.register_buffer("loss_sums", torch.zeros(labels.shape))
        self.register_buffer("correction_counts", labels.new_zeros(len(labels), self.data.classes))
        # Each run's result of `rank_confusing_pairs` for `prototype_labels`.
        self.pairs: list[list[tuple[int, int]]] = []

    def on_fit_start(self) -> None:
        super().on_fit_start()
        share = self.source_share
        if share is None:
            inputs = self.data.inputs(self.data.source.rows[:, :1])
            is_dense_vector = not isinstance(inputs, SparseRows) and inputs.ndim == 3
            share = 0 if is_dense_vector or self.settings.finetune else 0.5
        self.source_epochs = min(math.ceil(share * self.epochs), self.epochs - 1)

    def get_round(self, epoch: int) -> int:
        """Return the round of `epoch`, counted from 0. It is negative on the source."""
        target_epochs = self.epochs - self.source_epochs
        return (epoch - self.source_epochs) * min(self.rounds, target_epochs) // target_epochs

    def draw_epoch(self) -> tuple[Tensor]:
        if self.current_epoch < self.source_epochs:
            return (self.draw(self.data.source, self.settings.batch_size, "source"),)
        if self.current_epoch == self.source_epochs:
            self.assign_first_labels()
        self.scale_learning_rate(1 / (1 + self.get_round(self.current_epoch)))
        target = self.data.target.select_labelled(self.pseudo_labels)
        return (self.draw(target, self.settings.batch_size, "target"),)

    def update(self, batch: Batch) -> None:
        logits = self.classifier(self.encoder(batch.inputs))
        self.descend(cross_entropy(logits, batch.labels).mean(dim=1))

    def end_epoch(self) -> None:
        round_index = self.get_round(self.current_epoch)
        if round_index < 0 or round_index == self.get_round(self.epochs - 1):
            return
        probabilities = self.predict(self.data.target.rows)
        self.loss_sums += compute_label_losses(probabilities, self.prototype_labels).to(self.device)
        if self.get_round(self.current_epoch + 1) > round_index:
            self.correct_pairs()
            features = self.extract_features(self.encoder, self.data.target)
            self.update_prototypes(features, self.pseudo_labels, features, iteration_count=1)

    def assign_first_labels(self) -> None:
        """Label the target with the prototypes of the source."""
        layers = self.encoder
        if not self.source_epochs:
            layers = nn.Sequential(*takewhile(lambda layer: not isinstance(layer, Linear), layers))
        source = self.extract_features(layers, self.data.source)
        target = self.extract_features(layers, self.data.target)
        self.update_prototypes(source, self.data.source.labels, target, self.prototype_iterations)
        self.pseudo_labels.copy_(self.prototype_labels)

    def update_prototypes(
        self, features: np.ndarray, labels: Tensor, target: np.ndarray, iteration_count: int
    ) -> None:
        """Set `prototype_labels` and `pairs`. The arrays have a leading run axis."""
        runs = list(zip(features, labels.cpu().numpy(), target))
        new_labels = np.stack([assign_prototype_labels(*run, iteration_count) for run in runs])
        self.pairs = [rank_confusing_pairs(*run, self.data.classes) for run in runs]
        self.prototype_labels.copy_(torch.from_numpy(new_labels))
        self.loss_sums.zero_()

    def correct_pairs(self) -> None:
        """Set `pseudo_labels`: in each run, relabel the large losses of one confusing pair."""
        labels = self.prototype_labels.cpu().numpy().copy()
        counts = self.correction_counts.cpu().numpy().copy()
        for run, losses in enumerate(self.loss_sums.cpu().numpy()):
            if self.pairs[run]:
                old, new = choose_pair(self.pairs[run], labels[run], losses, counts[run])
                is_clean = select_small_loss_by_class(losses, labels[run], self.clean_rate)
                labels[run, (labels[run] == old) & ~is_clean] = new
                counts[run, old] += 1
        self.pseudo_labels.copy_(torch.from_numpy(labels))
        self.correction_counts.copy_(torch.from_numpy(counts))

    @torch.no_grad()
    def extract_features(self, layers: nn.Module, pool: Pool) -> np.ndarray:
        """Return the outputs [run, sample, feature] of `layers`, with `pool`'s batch statistics."""
        chunks = pool.rows.split(PREDICTION_CHUNK_SIZE, dim=1)
        with self.preserve_buffers():
            if self.current_epoch:
                self.update_bn_statistics(pool)
            with use_eval_mode(self), self._use_precision():
                outputs = [densify(layers(self.data.inputs(chunk))).cpu() for chunk in chunks]
        return torch.cat(outputs, dim=1).float().nan_to_num(0, 0, 0).numpy()
