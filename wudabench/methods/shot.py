"""SHOT: source hypothesis transfer (Liang, Hu and Feng 2020), as a plain LightningModule."""

from typing import Any

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from wudabench.data.datamodule import DomainBatch
from wudabench.methods.losses import entropy
from wudabench.networks.modes import use_eval_mode
from wudabench.networks.plain import TorchNetworks
from wudabench.recipes.settings import Count, UnitFraction


def assign_centroid_labels(features: Tensor, probabilities: Tensor) -> Tensor:
    """Return the class of each sample's nearest centroid, by cosine similarity.

    The centroids of `features` [sample, feature] are weighted by `probabilities` [sample, class]
    in a first round, and by that round's labels in a second.
    """
    class_count = probabilities.shape[1]
    directions = F.normalize(F.pad(features, (0, 1), value=1), dim=1)
    labels = probabilities.argmax(dim=1)
    memberships = probabilities
    for _ in range(2):
        similarities = directions @ F.normalize(memberships.T @ directions, dim=1).T
        is_empty = F.one_hot(labels, class_count).sum(dim=0) == 0
        labels = similarities.masked_fill(is_empty, -torch.inf).argmax(dim=1)
        memberships = F.one_hot(labels, class_count).float()
    return labels


def compute_marginal_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the mean prediction of `logits` [sample, class]: the diversity term."""
    return entropy(logits.log_softmax(dim=1).logsumexp(dim=0))


class SHOT(LightningModule):
    """Trains on the source, then adapts the feature extractor to the target alone.

    Args:
        networks: The factory for the layers.
        label_weight: The weight of the pseudo-label loss, beside information maximisation.
        smoothing: The label smoothing on the source.
        source_share: The fraction of iterations spent on the source.
        labellings: How many times the target's pseudo-labels are computed.
    """

    pseudo_labels: Tensor

    def __init__(
        self,
        networks: TorchNetworks,
        label_weight: float = 0.3,
        smoothing: UnitFraction = 0.1,
        source_share: UnitFraction = 0.5,
        labellings: Count = 15,
    ) -> None:
        super().__init__()
        self.networks = networks
        self.label_weight = label_weight
        self.smoothing = smoothing
        self.encoder, self.classifier = networks.encoder_and_classifier()
        step_count = networks.settings.epochs * networks.settings.iterations
        self.source_steps = int(source_share * step_count)
        self.target_steps = step_count - self.source_steps
        self.labelling_interval = max(1, self.target_steps // labellings)
        self.register_buffer("pseudo_labels", torch.zeros(networks.target_size, dtype=torch.long))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classifier(self.encoder(inputs))

    def split_network(self) -> tuple[nn.Sequential, nn.Sequential]:
        """Return the feature extractor, which is adapted, and the hypothesis, which is frozen.

        The hypothesis is the last linear layer with its dropout. On images, `self.classifier` also
        holds the bottleneck and its batch norm, which belong to the feature extractor.
        """
        return nn.Sequential(self.encoder, *self.classifier[:-2]), self.classifier[-2:]

    def training_step(self, batch: DomainBatch, index: int) -> Tensor:
        target_step = self.global_step - self.source_steps
        if target_step < 0:
            logits = self(batch.source.inputs)
            return F.cross_entropy(logits, batch.source.labels, label_smoothing=self.smoothing)

        # From here on the source is not used, and the hypothesis is frozen.
        _, hypothesis = self.split_network()
        hypothesis.requires_grad_(False).eval()
        if target_step % self.labelling_interval == 0:
            self.update_pseudo_labels()
        logits = self(batch.target.inputs)
        diversity = compute_marginal_entropy(logits)
        label_loss = F.cross_entropy(logits, self.pseudo_labels[batch.target.rows])
        return entropy(logits).mean() - diversity + self.label_weight * label_loss

    @torch.no_grad()
    def update_pseudo_labels(self) -> None:
        data: Any = self.trainer.datamodule  # type: ignore[attr-defined]
        feature_extractor, hypothesis = self.split_network()
        with use_eval_mode(self):
            features = torch.cat([feature_extractor(inputs) for inputs in data.target_inputs()])
            probabilities = hypothesis(features).softmax(dim=1)
        self.pseudo_labels.copy_(assign_centroid_labels(features, probabilities))

    def get_stage_progress(self) -> float:
        """Return the completed fraction of the current stage, which `schedule` follows."""
        if self.global_step < self.source_steps:
            return self.global_step / self.source_steps
        return (self.global_step - self.source_steps) / self.target_steps

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.networks.optimiser(self.parameters(), self.get_stage_progress)
