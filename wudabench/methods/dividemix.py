"""DivideMix (Li, Socher and Hoi 2020)."""

from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn

from wudabench.data.pools import Batch, Pool
from wudabench.methods.base import Method
from wudabench.methods.losses import cross_entropy, entropy, soft_cross_entropy
from wudabench.methods.selection import compute_source_losses, estimate_clean_probabilities
from wudabench.methods.single_network import split_input_layer
from wudabench.networks.families import Networks
from wudabench.networks.modes import disable_stochastic_layers
from wudabench.recipes.settings import UnitFraction, Weight
from wudabench.sparse_rows import Inputs

# The two networks' heads in the result of `forward`.
HEAD_NAMES = ("F1", "F2")
# The fraction of training over which λu ramps up: the authors' 16 of 300 epochs.
RAMP_FRACTION = 16 / 300


class DivideMix(Method):
    """Two networks, each trained by MixMatch on the other's division of the source.

    It has no adaptation loss: the target gives only the batch-norm statistics for prediction.

    Args:
        networks: The factory for the layers.
        unlabelled_weight: The paper's λu, the weight of the unlabelled samples' squared error.
        alpha: MixUp's coefficient is drawn from Beta(`alpha`, `alpha`).
        temperature: The paper's T, which sharpens the soft labels.
        threshold: The paper's τ: a sample keeps its label if its clean probability exceeds this.
        warm_up: The initial fraction of the epochs, at least one, that trains on every label.
        confidence_penalty: The weight of the negative entropy in those epochs.
    """

    per_epoch_attributes = (
        *Method.per_epoch_attributes,
        "clean_probabilities",
        "coefficients",
        "permutations",
    )

    def __init__(
        self,
        networks: Networks,
        unlabelled_weight: Weight = 0.0,
        alpha: Annotated[float, Meta(gt=0)] = 0.5,
        temperature: Annotated[float, Meta(gt=0)] = 0.5,
        threshold: UnitFraction = 0.5,
        warm_up: UnitFraction = 0.1,
        confidence_penalty: Weight = 1.0,
    ) -> None:
        super().__init__(networks)
        self.unlabelled_weight = unlabelled_weight
        self.alpha = alpha
        self.temperature = temperature
        self.threshold = threshold
        self.warm_up_epochs = max(1, round(warm_up * self.epochs))
        self.confidence_penalty = confidence_penalty
        self.first = nn.Sequential(*networks.trunk(), *networks.head("F1"))
        self.second = nn.Sequential(*networks.trunk("second/trunk"), *networks.head("F2"))
        self.views = networks.views()
        # The paper's M. All weak views of a vector are equal.
        self.view_count = 2 if self.views.is_image else 1
        # The number of labelled samples in a batch, which as many unlabelled ones follow. Their
        # views add up to `batch_size`.
        self.half_size = self.settings.batch_size // (2 * self.view_count)

    def draw_epoch(self) -> list[Tensor]:
        source = self.data.source
        if self.current_epoch < self.warm_up_epochs:
            return [self.draw(source, self.settings.batch_size, name) for name in HEAD_NAMES]
        # Co-divide: each network's clean probabilities come from its peer's losses.
        losses = compute_source_losses(self)
        peer_losses = torch.stack([losses[name] for name in reversed(HEAD_NAMES)]).numpy()
        clean = torch.from_numpy(np.apply_along_axis(estimate_clean_probabilities, 2, peer_losses))
        # [network, run, sample in the feature store]
        by_index = torch.zeros(2, len(source.rows), self.data.feature_store.size)
        by_index.scatter_(2, source.rows.expand(2, -1, -1), clean.float())
        self.clean_probabilities = by_index.to(self.device)
        self.draw_mixing()
        return [self.draw_division(source, mask) for mask in clean > self.threshold]

    def draw_division(self, source: Pool, is_clean: Tensor) -> Tensor:
        """Draw batches of `source` that are half labelled, by the mask `is_clean`, and half not."""
        halves = []
        for mask in (is_clean, ~is_clean):
            is_empty = ~mask.any(dim=1, keepdim=True)
            halves.append(self.draw(source.where(mask | is_empty), self.half_size, "division"))
        return torch.cat(halves, dim=-1)

    def draw_mixing(self) -> None:
        """Draw the epoch's MixUp coefficients and permutations [network, iteration, run, …]."""
        shape = 2, self.settings.iterations
        generators = self.randoms("mixing")
        draws = np.stack([rng.beta(self.alpha, self.alpha, shape) for rng in generators], axis=2)
        self.coefficients = torch.from_numpy(np.maximum(draws, 1 - draws)).float().to(self.device)
        indices = np.tile(np.arange(2 * self.half_size * self.view_count), (*shape, 1))
        permutations = np.stack([rng.permuted(indices, axis=2) for rng in generators], axis=2)
        self.permutations = torch.from_numpy(permutations).to(self.device)

    def update(self, *batches: Batch) -> None:
        losses = []
        for index, (network, batch) in enumerate(zip((self.first, self.second), batches)):
            if self.current_epoch < self.warm_up_epochs:
                logits = network(self.views.draw_weak(batch.inputs))
                penalty = -self.confidence_penalty * entropy(logits)
                losses.append((cross_entropy(logits, batch.labels) + penalty).mean(dim=1))
                self.record_selection(batch, batch.is_source)
            else:
                losses.append(self.compute_mixmatch_loss(index, batch))
                self.record_selection(batch, batch.is_source[:, : self.half_size])
        self.descend(losses[0] + losses[1])

    def compute_mixmatch_loss(self, index: int, batch: Batch) -> Tensor:
        """Return the loss [run] of the network at `index` on its `batch`."""
        networks = self.first, self.second
        peer = networks[1 - index]
        # MixUp commutes with a linear input layer, whose output therefore serves for both passes.
        input_layer, later_layers = split_input_layer(*networks[index])
        views = [self.views.draw_weak(batch.inputs) for _ in range(self.view_count)]
        inputs = [input_layer(view) for view in views]
        with torch.no_grad(), disable_stochastic_layers(self):
            own_mean = _average_softmax([later_layers(x) for x in inputs])
            peer_mean = _average_softmax([peer(view) for view in views])
        soft_labels = self.compute_soft_labels(index, batch, own_mean, peer_mean)

        mixed_labels = self.mix_samples(index, soft_labels.repeat(1, self.view_count, 1))
        logits = later_layers(self.mix_samples(index, torch.cat(inputs, dim=1))).float()
        probabilities = logits.softmax(dim=-1)
        # Each is [run, view, labelled or unlabelled, sample].
        shape = self.view_count, 2, self.half_size
        cross_entropies = soft_cross_entropy(logits, mixed_labels).unflatten(1, shape)
        squared_errors = (probabilities - mixed_labels).square().mean(dim=-1).unflatten(1, shape)
        labelled_loss = cross_entropies[:, :, 0].flatten(1).mean(dim=1)
        unlabelled_loss = squared_errors[:, :, 1].flatten(1).mean(dim=1)
        # KL(uniform ‖ mean prediction), up to a constant.
        regulariser = -probabilities.mean(dim=1).clamp(min=1e-12).log().mean(dim=1)
        ramp = ((self.progress - self.warm_up_epochs / self.epochs) / RAMP_FRACTION).clamp(0, 1)
        return labelled_loss + self.unlabelled_weight * ramp * unlabelled_loss + regulariser

    def compute_soft_labels(self, index: int, batch: Batch, own: Tensor, peer: Tensor) -> Tensor:
        """Return `batch`'s soft labels from network `index`'s `own` and `peer` probabilities."""
        one_hot_labels = batch.labels[..., None] == torch.arange(own.shape[2], device=self.device)
        clean = self.clean_probabilities[index].gather(1, batch.rows)[..., None]
        refined = clean * one_hot_labels + (1 - clean) * own  # Co-refinement.
        guessed = (own + peer) / 2  # Co-guessing.
        labels = torch.cat([refined[:, : self.half_size], guessed[:, self.half_size :]], dim=1)
        return (labels.log() / self.temperature).softmax(dim=-1)

    def mix_samples(self, index: int, values: Tensor) -> Tensor:
        """Apply this iteration's MixUp for the network at `index` to `values` [run, sample, …]."""
        coefficients = self.coefficients[index].index_select(0, self.cursor)
        coefficients = coefficients.view(-1, *[1] * (values.ndim - 1))
        permutations = self.permutations[index].index_select(0, self.cursor)[0]
        runs = torch.arange(len(values), device=self.device)[:, None]
        return coefficients * values + (1 - coefficients) * values[runs, permutations]

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        first, second = self.first(inputs), self.second(inputs)
        return {"mean": (first + second) / 2, "F1": first, "F2": second}


def _average_softmax(view_logits: list[Tensor]) -> Tensor:
    return torch.stack(view_logits).float().softmax(dim=-1).mean(dim=0)
