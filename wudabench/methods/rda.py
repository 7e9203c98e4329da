"""RDA: robust domain adaptation (Han, Gui, Cui and Yin 2020)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from wudabench.data.pools import Batch, Pool
from wudabench.methods.losses import cross_entropy
from wudabench.methods.mdd import MDD
from wudabench.methods.selection import (
    compute_source_losses,
    estimate_clean_probabilities,
    select_small_loss_by_class,
)
from wudabench.networks.families import Networks
from wudabench.recipes.settings import UnitFraction, Weight

# Bounds the estimated noise rate. Above 0.83, the curriculum would keep one sample of each class.
MAX_ESTIMATED_NOISE_RATE = 0.6


def select_trusted(losses: np.ndarray, labels: np.ndarray, noise_rate: float | None) -> np.ndarray:
    """Return the offline curriculum: a mask of the smallest `losses` in each class of `labels`.

    If `noise_rate` is None, it is estimated from `losses`.
    """
    if noise_rate is None:
        noise_rate = min(1 - estimate_clean_probabilities(losses).mean(), MAX_ESTIMATED_NOISE_RATE)
    rate = min(1 - 1.2 * noise_rate, 0.9 * (1 - noise_rate))
    return select_small_loss_by_class(losses, labels, rate)


class RDA(MDD):
    """Filters the source by its mean losses, then trains MDD afresh with a proxy discrepancy.

    Args:
        networks: The factory for the layers.
        weight, margin: See `MDD`.
        filter_length: The filtering stage's epochs, as a fraction of MDD's, which follow them.
        noise_rate: The fraction of wrong labels to assume. By default it is estimated.
        drop_rate: The final fraction of each source batch that the proxy distribution omits.
    """

    # Each source sample's loss, summed over the filtering epochs [run, source sample].
    loss_sums: Tensor

    def __init__(
        self,
        networks: Networks,
        weight: Weight = 0.1,
        margin: Weight = 4.0,
        filter_length: UnitFraction = 0.3,
        noise_rate: UnitFraction | None = None,
        drop_rate: UnitFraction = 0.2,
    ) -> None:
        super().__init__(networks, weight, margin)
        self.noise_rate = noise_rate
        self.drop_rate = drop_rate
        self.filter_epochs = max(1, round(filter_length * self.epochs))
        self.epochs += self.filter_epochs
        self.initial_weights = [parameter.detach().clone() for parameter in self.parameters()]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.register_buffer("loss_sums", torch.zeros(self.data.source.rows.shape))

    def optimised_parts(self) -> Sequence[Sequence[nn.Module]]:
        """Give each stage its own optimiser, so that no momentum carries over."""
        return [[self.encoder, self.classifier], [self]]

    @property
    def is_filtering(self) -> bool:
        return self.current_epoch < self.filter_epochs

    @property
    def progress(self) -> Tensor:
        """The completed fraction of the current stage, with shape [1]."""
        epochs_done = self.iterations_done / self.settings.iterations
        if self.is_filtering:
            return epochs_done / self.filter_epochs
        return (epochs_done - self.filter_epochs) / self.settings.epochs

    def make_trusted_pool(self) -> Pool:
        """Return the source samples that the offline curriculum keeps."""
        source = self.data.source
        runs = zip(self.loss_sums.cpu().numpy(), source.labels.numpy())
        masks = [select_trusted(losses, labels, self.noise_rate) for losses, labels in runs]
        return source.where(torch.from_numpy(np.stack(masks)))

    @torch.no_grad()
    def draw_epoch(self) -> tuple[Tensor]:
        if self.is_filtering:
            return (self.draw(self.data.source, self.source_rows, "filter"),)
        if self.current_epoch == self.filter_epochs:
            for parameter, initial_weight in zip(self.parameters(), self.initial_weights):
                parameter.copy_(initial_weight)
        source = self.draw(self.make_trusted_pool(), self.source_rows, "source")
        target = self.draw(self.data.target, self.source_rows, "target")
        return (torch.cat([source, target], dim=-1),)

    def update(self, batch: Batch) -> None:
        features = self.encoder(batch.inputs)
        logits = self.classifier(features)
        self.record_selection(batch, batch.is_source)
        if self.is_filtering:
            self.descend(cross_entropy(logits, batch.labels).mean(dim=1), optimiser=0)
        else:
            self.descend(self.loss(features, logits, batch), optimiser=1)

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        class_losses = self.source_losses(logits, batch)
        # The proxy distribution: the batch without its largest losses, a growing fraction of it.
        drop_count = (self.source_rows * self.progress.clamp(max=self.drop_rate)).ceil()
        proxy_size = (self.source_rows - drop_count).clamp(min=1)
        is_proxy = class_losses.detach().argsort(dim=1, stable=True).argsort(dim=1) < proxy_size
        source_disparities, target_disparities = self.compute_disparities(features, logits)
        proxy_disparity = (is_proxy * source_disparities).sum(dim=1) / proxy_size
        discrepancy = self.margin * proxy_disparity + target_disparities.mean(dim=1)
        return class_losses.mean(dim=1) + discrepancy

    def end_epoch(self) -> None:
        if self.is_filtering:
            self.loss_sums += compute_source_losses(self)["F1"].to(self.device)
