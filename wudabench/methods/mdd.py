"""MDD: margin disparity discrepancy (Zhang, Liu, Long and Jordan 2019)."""

from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.dann import compute_adversarial_ramp
from wudabench.methods.losses import cross_entropy, reverse_gradient
from wudabench.methods.single_network import SingleNetwork
from wudabench.networks.families import Networks
from wudabench.recipes.settings import Weight

# Keeps ln(1 − p) finite. The encoder would otherwise maximise its negative without bound.
LOG_OFFSET = 1e-6


class MDD(SingleNetwork):
    """Source cross-entropy plus the loss of an auxiliary classifier behind a gradient reversal.

    The auxiliary classifier f′ learns to agree with the classifier f on the source, and to
    disagree with it on the target.

    Args:
        networks: The factory for the layers.
        weight: The paper's η: the final scale of the reversed gradient.
        margin: The paper's γ: the weight of the source's disparity.
    """

    def __init__(self, networks: Networks, weight: Weight = 0.1, margin: Weight = 4.0) -> None:
        super().__init__(networks)
        _, self.auxiliary = networks.encoder_and_classifier("auxiliary/trunk", "auxiliary")
        self.weight = weight
        self.margin = margin

    def compute_disparities(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return f′'s losses [run, sample] on the source and on the target.

        They are −ln p and −ln(1 − p), where p is f′'s probability of the class that f predicts.
        """
        # The authors' ramp is 2 / (1 + exp(−i / 1000)) − 1, over 20,000 iterations i.
        scale = self.weight * compute_adversarial_ramp(2 * self.progress)
        auxiliary_logits = self.auxiliary(reverse_gradient(features, scale))
        source, target = cross_entropy(auxiliary_logits, logits.argmax(dim=-1)).chunk(2, dim=1)
        return source, -(1 - (-target).exp() + LOG_OFFSET).clamp(max=1).log()

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        source_disparities, target_disparities = self.compute_disparities(features, logits)
        discrepancy = self.margin * source_disparities.mean(dim=1) + target_disparities.mean(dim=1)
        return self.source_losses(logits, batch).mean(dim=1) + discrepancy
