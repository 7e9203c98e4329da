"""An example method: generalised cross-entropy (Zhang and Sabuncu 2018) on the source."""

from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.single_network import SingleNetwork
from wudabench.networks.families import Networks


class GeneralisedCrossEntropy(SingleNetwork):
    def __init__(self, networks: Networks, q: float = 0.7) -> None:
        super().__init__(networks)
        self.q = q

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        """Return the loss [run]. (1 − p^q) / q is bounded, which limits a wrong label's effect."""
        losses = self.source_losses(logits, batch)  # −ln p, shaped [run, source sample]
        return ((1 - (-self.q * losses).exp()) / self.q).mean(dim=1)
