"""DAN: deep adaptation network (Long, Cao, Wang and Jordan 2015)."""

from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.losses import compute_squared_mmd
from wudabench.methods.single_network import SingleNetwork
from wudabench.networks.families import Networks


class DAN(SingleNetwork):
    """Source cross-entropy plus `weight` × the squared MMD between the domains' features."""

    def __init__(self, networks: Networks, weight: float = 1.0) -> None:
        super().__init__(networks)
        self.weight = weight

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        discrepancy = compute_squared_mmd(features, self.source_rows)
        return self.source_losses(logits, batch).mean(dim=1) + self.weight * discrepancy
