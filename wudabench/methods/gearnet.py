"""GearNet on TCL: stepwise dual learning (Xie, Wei, Feng and An 2022), as a plain module."""

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from wudabench.data.datamodule import DomainBatch
from wudabench.errors import UserError
from wudabench.methods.dann import compute_adversarial_ramp
from wudabench.methods.losses import (
    compute_domain_log_probabilities,
    cross_entropy,
    reverse_gradient,
)
from wudabench.methods.tcl import Curriculum
from wudabench.networks.modes import use_eval_mode
from wudabench.networks.plain import TorchNetworks
from wudabench.recipes.settings import AdversarialParams, Count


def compute_symmetric_kl(logits_1: Tensor, logits_2: Tensor) -> Tensor:
    """Return the mean of KL(p‖q) + KL(q‖p) for `logits_1` and `logits_2` [sample, class]."""
    log_p, log_q = logits_1.log_softmax(dim=1), logits_2.log_softmax(dim=1)
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(dim=1).mean()


def is_backward_step(step: int) -> bool:
    """Return whether `step`, counted from 0, adapts from the target to the source."""
    return step % 2 == 1


class GearNet(LightningModule):
    """Trains a sequence of TCL models in alternating directions, each guided by the previous one.

    Args:
        networks: The factory for the layers.
        steps: The number of models, which share the iterations equally. Must be odd.
        agreement_weight: The weight of the symmetric KL divergence from the previous model.
        weight: Multiplies the setting `adversarial_weight`.
        threshold, transfer_weight, entropy_weight, warm_up: See `Curriculum`.
    """

    # The index of the model in training.
    step: Tensor

    def __init__(
        self,
        networks: TorchNetworks,
        steps: Count = 3,
        agreement_weight: float = 0.1,
        weight: float = 1.0,
        threshold: float = 1.3863,
        transfer_weight: float = 1.0,
        entropy_weight: float = 0.1,
        warm_up: float = 0.15,
    ) -> None:
        super().__init__()
        if steps % 2 == 0:
            raise UserError(
                f"GearNet's `steps` must be odd, so that the last model adapts to the target; "
                f"got {steps}"
            )
        settings = networks.settings
        self.networks = networks
        self.iteration_count = settings.epochs * settings.iterations
        self.agreement_weight = agreement_weight
        self.curriculum = Curriculum(threshold, transfer_weight, entropy_weight, warm_up)
        self.reversal_weight = weight * settings.get_params(AdversarialParams).adversarial_weight
        self.models = nn.ModuleList(
            nn.Sequential(*networks.encoder_and_classifier()) for _ in range(steps)
        )
        self.discriminators = nn.ModuleList(networks.discriminator() for _ in range(steps))
        self.register_buffer("step", torch.tensor(0))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits of the latest source-to-target model for `inputs`."""
        return self.models[int(self.step) // 2 * 2](inputs)

    def get_step_progress(self) -> float:
        """Return the completed fraction of the current model's training."""
        return self.global_step * len(self.models) % self.iteration_count / self.iteration_count

    def training_step(self, batch: DomainBatch, index: int) -> Tensor:
        step = self.global_step * len(self.models) // self.iteration_count
        self.step.fill_(step)
        step_progress = torch.tensor(self.get_step_progress(), device=self.device)
        if is_backward_step(step):
            # The previous model's predictions on the target are the noisy labels.
            labelled, unlabelled = batch.target.inputs, batch.source.inputs
            labels = self.compute_previous_logits(step, labelled).argmax(dim=1)
        else:
            labelled, unlabelled = batch.source.inputs, batch.target.inputs
            labels = batch.source.labels

        encoder, classifier = self.models[step].children()
        features = encoder(torch.cat([labelled, unlabelled]))
        logits = classifier(features)
        scale = self.reversal_weight * compute_adversarial_ramp(step_progress)
        domain_logits = self.discriminators[step](reverse_gradient(features, scale))
        log_labelled, log_unlabelled = compute_domain_log_probabilities(domain_logits)
        labelled_count = len(labelled)
        class_losses = cross_entropy(logits[:labelled_count], labels)
        loss, _ = self.curriculum.compute_loss(
            class_losses, logits[labelled_count:], log_labelled, log_unlabelled, step_progress
        )
        if step > 0:
            divergence = compute_symmetric_kl(
                logits[labelled_count:], self.compute_previous_logits(step, unlabelled)
            )
            loss = loss + self.agreement_weight * divergence
        return loss

    @torch.no_grad()
    def compute_previous_logits(self, step: int, inputs: Tensor) -> Tensor:
        """Return the logits for `inputs` of the model before `step`, in evaluation mode."""
        with use_eval_mode(self.models[step - 1]):
            return self.models[step - 1](inputs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.networks.optimiser(self.parameters(), self.get_step_progress)
