"""DANN: domain-adversarial neural network (Ganin et al. 2016)."""

import torch
from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.losses import compute_domain_log_probabilities, reverse_gradient
from wudabench.methods.single_network import SingleNetwork
from wudabench.networks.families import Networks
from wudabench.recipes.settings import AdversarialParams


def compute_adversarial_ramp(progress: Tensor) -> Tensor:
    """Return the paper's λ, which rises from 0 towards 1 as `progress` goes from 0 to 1."""
    return 2 / (1 + (-10 * progress).exp()) - 1


class DANN(SingleNetwork):
    """Source cross-entropy plus the loss of a domain discriminator behind a gradient reversal.

    The reversed gradient is scaled by `weight` × the setting `adversarial_weight` × λ.
    """

    def __init__(self, networks: Networks, weight: float = 1.0) -> None:
        super().__init__(networks)
        self.discriminator = networks.discriminator()
        self.reversal_weight = (
            weight * self.settings.get_params(AdversarialParams).adversarial_weight
        )

    def predict_domain(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return ln P(source) and ln P(target), each [run, sample], for `features`."""
        scale = self.reversal_weight * compute_adversarial_ramp(self.progress)
        domain_logits = self.discriminator(reverse_gradient(features, scale))
        return compute_domain_log_probabilities(domain_logits)

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        domain_losses = -torch.where(batch.is_source, *self.predict_domain(features))
        return self.source_losses(logits, batch).mean(dim=1) + domain_losses.mean(dim=1)
