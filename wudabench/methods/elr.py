"""ELR: early-learning regularisation (Liu, Niles-Weed, Razavian and Fernandez-Granda 2020)."""

import torch
from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.single_network import SingleNetwork
from wudabench.networks.families import Networks
from wudabench.recipes.settings import UnitFraction

# Keeps the logarithm finite when a prediction and its moving average are both one-hot.
MIN_PROBABILITY = 1e-4


class ELR(SingleNetwork):
    """Source cross-entropy plus a term that pulls each prediction towards its moving average.

    `weight` multiplies that term, and `momentum` is the decay of the average. There is no
    adaptation loss: as in source-only, target samples affect only batch norm.
    """

    # The moving average of each source sample's probabilities [run, source sample, class].
    running_means: Tensor
    # The index of each run's first source sample in the feature store [run, 1].
    first_row: Tensor

    def __init__(
        self, networks: Networks, weight: float = 3.0, momentum: UnitFraction = 0.7
    ) -> None:
        super().__init__(networks)
        self.weight = weight
        self.momentum = momentum

    def setup(self, stage: str) -> None:
        super().setup(stage)
        source_indices = self.data.source.rows
        self.register_buffer("running_means", torch.zeros(*source_indices.shape, self.data.classes))
        self.register_buffer("first_row", source_indices[:, :1].clone())

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        source_count = self.source_rows
        probabilities = logits[:, :source_count].float().softmax(dim=-1)
        probabilities = probabilities.clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        indices = batch.rows[:, :source_count] - self.first_row
        indices = indices[..., None].expand_as(probabilities)

        latest = (probabilities / probabilities.sum(dim=-1, keepdim=True)).detach()
        means = self.momentum * self.running_means.gather(1, indices) + (1 - self.momentum) * latest
        self.running_means.scatter_(1, indices, means)

        regulariser = (1 - (means * probabilities).sum(dim=-1)).log()
        return (self.source_losses(logits, batch) + self.weight * regulariser).mean(dim=1)
