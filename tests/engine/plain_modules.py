"""Typical LightningModules, which test_plain_modules.py compares with plain PyTorch loops."""

from copy import deepcopy

import torch
import torch.nn.functional as F
from pytorch_lightning import LightningModule
from torch import nn


class Plain(LightningModule):
    def __init__(self, networks):
        super().__init__()
        self.encoder, self.classifier = networks.encoder_and_classifier()

    def forward(self, inputs):
        return self.classifier(self.encoder(inputs))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch.source.inputs), batch.source.labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.9)


class MeanTeacher(Plain):
    def __init__(self, networks):
        super().__init__(networks)
        self.save_hyperparameters()
        self.steps = 0

    def on_train_start(self):
        self.teacher = deepcopy(nn.Sequential(self.encoder, self.classifier)).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        noisy = batch.target.inputs + 0.1 * torch.randn_like(batch.target.inputs)
        consistency = F.mse_loss(self(noisy), self.teacher(batch.target.inputs))
        self.log("consistency", consistency, on_epoch=True)
        return super().training_step(batch, batch_idx) + consistency

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.steps += 1
        student_weights = [*self.encoder.parameters(), *self.classifier.parameters()]
        for average, current in zip(self.teacher.parameters(), student_weights):
            average.lerp_(current.detach(), 1 / (1 + self.steps))

    def on_train_epoch_end(self):
        self.log("steps", float(self.steps))

    def configure_optimizers(self):
        optimiser = super().configure_optimizers()
        return [optimiser], [torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5)]


class TwoOptimisers(Plain):
    def __init__(self, networks):
        super().__init__(networks)
        self.critic = networks.discriminator()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        main_optimiser, critic_optimiser = self.optimizers()
        source, target = self.encoder(batch.source.inputs), self.encoder(batch.target.inputs)
        critic_optimiser.zero_grad()
        self.manual_backward(
            self.critic(target.detach()).mean() - self.critic(source.detach()).mean()
        )
        critic_optimiser.step()
        main_optimiser.zero_grad()
        loss = F.cross_entropy(self.classifier(source), batch.source.labels)
        self.manual_backward(loss - self.critic(target).mean())
        self.clip_gradients(main_optimiser, 0.1, "norm")
        main_optimiser.step()

    def configure_optimizers(self):
        main_optimiser = torch.optim.Adagrad(
            [*self.encoder.parameters(), *self.classifier.parameters()], 0.1
        )
        return main_optimiser, torch.optim.RMSprop(self.critic.parameters())


class GradientPenalty(Plain):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        gradients = torch.autograd.grad(loss, list(self.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)


class SampleMemory(Plain):
    def __init__(self, networks):
        super().__init__(networks)
        self.memory = torch.zeros(networks.target_size, networks.classes)

    def training_step(self, batch, batch_idx):
        probabilities = self(batch.target.inputs).softmax(1)
        indices = batch.target.rows
        self.memory[indices] = 0.7 * self.memory[indices] + 0.3 * probabilities.detach()
        source_loss = super().training_step(batch, batch_idx)
        return source_loss - (probabilities * self.memory[indices]).sum(1).mean()


class FrozenTrunk(Plain):
    def __init__(self, networks):
        super().__init__(networks)
        self.encoder.requires_grad_(False).eval()


class Faulty(Plain):
    def training_step(self, batch, batch_idx):
        return batch.source.inputs.missing_attribute


class Unserialisable(Plain):
    def on_train_epoch_end(self):
        self.epoch_set = {self.current_epoch}


class ReadsMetrics(Plain):
    def on_train_epoch_end(self):
        assert not self.trainer.callback_metrics
