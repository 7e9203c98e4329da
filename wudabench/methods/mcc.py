"""MCC: minimum class confusion (Jin, Wang, Long and Wang 2020)."""

from typing import Annotated

from msgspec import Meta
from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.losses import compute_entropy_weights
from wudabench.methods.single_network import SingleNetwork
from wudabench.networks.families import Networks


def compute_class_confusion(logits: Tensor, temperature: float) -> Tensor:
    """Return the MCC loss [run] of `logits` [run, sample, class], divided by `temperature`."""
    scaled_logits = logits.float() / temperature
    probabilities = scaled_logits.softmax(dim=-1)
    weights = compute_entropy_weights(scaled_logits.detach())[..., None]
    # Only the diagonal and the row sums of the weighted class correlation matrix are needed.
    # Probabilities sum to 1, and the scale of the weights cancels.
    diagonal = (weights * probabilities.square()).sum(dim=1)
    row_sums = (weights * probabilities).sum(dim=1)
    return 1 - (diagonal / row_sums.clamp(min=1e-12)).mean(dim=1)


class MCC(SingleNetwork):
    """Source cross-entropy plus `weight` × the target's class confusion at `temperature`."""

    def __init__(
        self,
        networks: Networks,
        weight: float = 1.0,
        temperature: Annotated[float, Meta(gt=0)] = 2.5,
    ) -> None:
        super().__init__(networks)
        self.weight = weight
        self.temperature = temperature

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        confusion = compute_class_confusion(logits[:, self.source_rows :], self.temperature)
        return self.source_losses(logits, batch).mean(dim=1) + self.weight * confusion
