"""AdaMatch (Berthelot, Roelofs, Sohn, Carlini and Kurakin 2022)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from wudabench.data.pools import Batch
from wudabench.methods.losses import cross_entropy
from wudabench.methods.single_network import SingleNetwork, split_input_layer
from wudabench.networks.families import Networks
from wudabench.recipes.settings import Weight

# The decay per iteration of the source's mean prediction.
SOURCE_MEAN_DECAY = 0.999
# The number of recent batches in the target's mean prediction.
TARGET_WINDOW_LENGTH = 128


class AdaMatch(SingleNetwork):
    """Trains a strong view of each target sample on the pseudo-label of a weak view.

    Args:
        networks: The factory for the layers.
        weight: The weight of the target's loss, once it has ramped up.
        threshold: The paper's τ: a pseudo-label's minimum confidence, relative to the source's.
    """

    # The moving average of the source's probabilities [run, 1, class].
    source_mean: Tensor
    # A ring buffer of the target batches' mean probabilities [run, batch, class].
    target_means: Tensor

    def __init__(self, networks: Networks, weight: Weight = 1.0, threshold: Weight = 0.9) -> None:
        super().__init__(networks)
        self.weight = weight
        self.threshold = threshold
        self.views = networks.views()
        self.interpolation_stream = networks.stream("interpolation")
        uniform = torch.full((len(networks.keys), 1, networks.classes), 1 / networks.classes)
        self.register_buffer("source_mean", uniform)
        self.register_buffer("target_means", uniform.repeat(1, TARGET_WINDOW_LENGTH, 1))

    def compute_view_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the source's and the target's logits [run, sample, class], weak views first."""
        input_layer, later_layers = split_input_layer(*self.encoder, *self.classifier)
        weak = input_layer(self.views.draw_weak(batch.inputs)).chunk(2, dim=1)
        strong = input_layer(self.views.draw_strong(batch.inputs)).chunk(2, dim=1)
        joint = torch.cat([weak[0], strong[0], weak[1], strong[1]], dim=1)
        source_logits, target_logits = later_layers(joint).float().chunk(2, dim=1)
        # Random logit interpolation, with a pass in which batch norm sees only the source.
        source_only_logits = later_layers(joint.chunk(2, dim=1)[0]).float()
        fractions = self.interpolation_stream.uniform(*source_logits.shape[1:])
        return source_logits + fractions * (source_only_logits - source_logits), target_logits

    @torch.no_grad()
    def assign_pseudo_labels(
        self, source_logits: Tensor, target_logits: Tensor
    ) -> Sequence[Tensor]:
        """Return labels and a mask of the confident ones [run, sample], from weak views' logits."""
        source = source_logits.softmax(dim=-1)
        target = target_logits.softmax(dim=-1)
        # Distribution alignment.
        self.source_mean += (1 - SOURCE_MEAN_DECAY) * (source.mean(1, True) - self.source_mean)
        window_index = self.iterations_done % TARGET_WINDOW_LENGTH
        self.target_means.index_copy_(1, window_index, target.mean(1, True))
        aligned = target * (self.source_mean + 1e-6) / (self.target_means.mean(1, True) + 1e-6)
        confidences, labels = (aligned / aligned.sum(dim=-1, keepdim=True)).max(dim=-1)
        # The relative confidence threshold.
        return labels, confidences >= self.threshold * source.amax(dim=-1).mean(1, True)

    def update(self, batch: Batch) -> None:
        source_logits, target_logits = self.compute_view_logits(batch)
        weak_source_logits, _ = source_logits.chunk(2, dim=1)
        weak_target_logits, strong_target_logits = target_logits.chunk(2, dim=1)
        labels, is_confident = self.assign_pseudo_labels(weak_source_logits, weak_target_logits)
        source_labels = batch.labels[:, : self.source_rows].repeat(1, 2)
        source_loss = cross_entropy(source_logits, source_labels).mean(dim=1)
        target_loss = (is_confident * cross_entropy(strong_target_logits, labels)).mean(dim=1)
        # The paper's μ, which reaches 1 half way through training.
        ramp = (1 - (2 * math.pi * self.progress).clamp(max=math.pi).cos()) / 2
        self.descend(source_loss + self.weight * ramp * target_loss)
