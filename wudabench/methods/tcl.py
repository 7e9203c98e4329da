"""TCL: transferable curriculum learning (Shu, Cao, Long and Wang 2019)."""

from typing import NamedTuple

import torch
from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.dann import DANN
from wudabench.methods.losses import entropy
from wudabench.networks.families import Networks


class Curriculum(NamedTuple):
    """TCL's loss, on the source samples that have a small loss and resemble the target.

    Attributes:
        threshold: A source sample is selected if its difficulty is below this.
        transfer_weight: The weight of −ln P(target) in the difficulty, beside the class loss.
        entropy_weight: The weight of the target predictions' entropy in the loss.
        warm_up: The initial fraction of training in which every sample is selected.
    """

    threshold: float
    transfer_weight: float
    entropy_weight: float
    warm_up: float

    def compute_loss(
        self,
        class_losses: Tensor,
        target_logits: Tensor,
        log_source: Tensor,
        log_target: Tensor,
        progress: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the loss [...] and the mask of selected samples [..., source sample].

        Args:
            class_losses: Cross-entropies [..., source sample]. The run axis is optional.
            target_logits: [..., target sample, class].
            log_source: The discriminator's ln P(source) [..., sample], source samples first.
            log_target: Its ln P(target).
            progress: The completed fraction of training.
        """
        source_count = class_losses.shape[-1]
        difficulty = (class_losses - self.transfer_weight * log_target[..., :source_count]).detach()
        selected = (difficulty < self.threshold) | (progress < self.warm_up)

        domain_losses = -torch.cat(
            [selected * log_source[..., :source_count], log_target[..., source_count:]], dim=-1
        )
        loss = (
            (selected * class_losses).mean(dim=-1)
            + domain_losses.mean(dim=-1)
            + self.entropy_weight * entropy(target_logits).mean(dim=-1)
        )
        return loss, selected


class TCL(DANN):
    """DANN with a curriculum. `weight` is DANN's, and the other arguments are `Curriculum`'s."""

    def __init__(
        self,
        networks: Networks,
        weight: float = 1.0,
        threshold: float = 1.2733,
        transfer_weight: float = 0.1,
        entropy_weight: float = 0.1,
        warm_up: float = 0.15,
    ) -> None:
        super().__init__(networks, weight)
        self.curriculum = Curriculum(threshold, transfer_weight, entropy_weight, warm_up)

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        class_losses = self.source_losses(logits, batch)
        log_source, log_target = self.predict_domain(features)
        target_logits = logits[:, self.source_rows :]
        loss, selected = self.curriculum.compute_loss(
            class_losses, target_logits, log_source, log_target, self.progress
        )
        self.record_selection(batch, selected)
        return loss
