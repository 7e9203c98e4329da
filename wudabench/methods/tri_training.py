"""Asymmetric tri-training (Saito et al. 2017): the batches and pseudo-labels of ATDA and B-Net.

Line numbers and symbols are those of the Butterfly paper's Algorithm 1, indexed in bnet.py.
"""

import numpy as np
import torch
from torch import Tensor

from wudabench.data.pools import UNLABELLED, Pool
from wudabench.methods.base import Method
from wudabench.methods.losses import compute_diversity_penalty
from wudabench.networks.families import Networks
from wudabench.recipes.settings import TriTrainingParams

# The number of epochs after which the entire target is a candidate, unless `max_candidates` binds.
CANDIDATE_RAMP_EPOCHS = 20
# With fewer pseudo-labelled samples than this, Branch II trains on the source.
MIN_PSEUDO_LABEL_COUNT = 2


def count_candidates(epoch: int, target_size: int, limits: TriTrainingParams) -> int:
    """Line 10: return nt, how many of `target_size` samples to try to label after `epoch`."""
    if epoch == 0:
        return min(limits.first_candidates, target_size)
    count = (epoch + 1) * target_size // CANDIDATE_RAMP_EPOCHS
    return min(max(count, limits.min_candidates), limits.max_candidates, target_size)


def assign_pseudo_labels(first: Tensor, second: Tensor, confidence: float) -> Tensor:
    """Return labels [run, sample] from two heads' probabilities [run, sample, class].

    A sample is `UNLABELLED` unless `first` and `second` predict the same class and at least one
    gives it a probability above `confidence`.
    """
    probability_1, class_1 = first.max(dim=-1)
    probability_2, class_2 = second.max(dim=-1)
    accepted = (class_1 == class_2) & (torch.maximum(probability_1, probability_2) > confidence)
    return class_1.masked_fill(~accepted, UNLABELLED)


class TriTraining(Method):
    """Branch I (F1 and F2) pseudo-labels target samples, and Branch II (Ft1) trains on them."""

    # [run, target sample]; `UNLABELLED` where none was assigned.
    pseudo_labels: Tensor

    def __init__(self, networks: Networks) -> None:
        super().__init__(networks)
        self.tri_training = self.settings.get_params(TriTrainingParams)
        # Line 2. All heads share the trunk.
        self.trunk = networks.trunk()
        self.f1 = networks.head("F1")
        self.f2 = networks.head("F2")
        self.ft1 = networks.head("Ft1", for_target=True)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self.register_buffer("pseudo_labels", self.data.target.labels.clone())

    def make_pools(self) -> tuple[Pool, Pool]:
        """Return this epoch's training sets: D̃ for Branch I and D̃t for Branch II."""
        source = self.data.source
        pseudo_labelled = self.data.target.select_labelled(self.pseudo_labels)
        # Line 9: D̃ = D̃s ∪ D̃t.
        mixture = source | pseudo_labelled
        # Line 2: D̃t = D̃s in the first epoch, and in any run that has too few pseudo-labels.
        has_too_few = pseudo_labelled.sizes() < MIN_PSEUDO_LABEL_COUNT
        return mixture, source.where(has_too_few) | pseudo_labelled.where(~has_too_few)

    def draw_epoch(self) -> tuple[Tensor, Tensor]:
        """Line 3: shuffle both training sets into the mini-batches that lines 4 and 6 fetch."""
        mixture, target = self.make_pools()
        if self.current_epoch == 0:
            mixture_batch_size = target_batch_size = self.settings.batch_size
        else:
            mixture_batch_size = self.tri_training.branch_one_batch
            target_batch_size = self.tri_training.branch_two_batch
        return (
            self.draw(mixture, mixture_batch_size, "branch I"),
            self.draw(target, target_batch_size, "branch II"),
        )

    def end_epoch(self) -> None:
        """Line 8: pseudo-label nt random target samples. They replace the previous D̃t."""
        target_indices = self.data.target.rows
        target_size = target_indices.shape[1]
        count = count_candidates(self.current_epoch, target_size, self.tri_training)
        generators = self.randoms("candidates")
        draws = [generator.permutation(target_size)[:count] for generator in generators]
        candidates = torch.from_numpy(np.stack(draws))
        heads = self.probabilities(target_indices.gather(1, candidates))
        labels = assign_pseudo_labels(heads["F1"], heads["F2"], self.tri_training.confidence)
        self.pseudo_labels.fill_(UNLABELLED).scatter_(1, candidates.to(self.device), labels)

    def compute_penalty(self, over_inputs: bool = False) -> Tensor | float:
        """Return the weighted penalty [run] that makes F1 and F2 use different features.

        `over_inputs` is passed to `compute_diversity_penalty`.
        """
        penalty_weight = self.tri_training.penalty_weight
        if not penalty_weight:
            return 0.0
        weight_1 = self.f1.get_parameter("0.weight")
        weight_2 = self.f2.get_parameter("0.weight")
        return penalty_weight * compute_diversity_penalty(weight_1, weight_2, over_inputs)
