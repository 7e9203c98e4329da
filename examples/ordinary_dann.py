"""DANN (Ganin et al. 2016) as a plain LightningModule. methods/dann.py is the batched version."""

import math

import torch
from pytorch_lightning import LightningModule
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


class OrdinaryDANN(LightningModule):
    def __init__(self, networks, weight: float = 1.0):
        super().__init__()
        self.encoder, self.classifier = networks.encoder_and_classifier()
        self.discriminator = networks.discriminator()
        self.networks, self.weight = networks, weight * networks.settings.adversarial_weight
        self.steps = networks.settings.epochs * networks.settings.iterations

    def forward(self, inputs):
        return self.classifier(self.encoder(inputs))

    def training_step(self, batch, batch_idx):
        features = self.encoder(torch.cat([batch.source.inputs, batch.target.inputs]))
        labels = batch.source.labels
        loss = cross_entropy(self.classifier(features)[: len(labels)], labels)

        strength = self.weight * (2 / (1 + math.exp(-10 * self.global_step / self.steps)) - 1)
        reversing = features.clone()
        reversing.register_hook(lambda gradient: -strength * gradient)
        domain = self.discriminator(reversing)[:, 0]
        is_source = torch.arange(len(domain), device=self.device) < len(labels)
        return loss + binary_cross_entropy_with_logits(domain, is_source.float())

    def configure_optimizers(self):
        return self.networks.optimiser(self.parameters())
