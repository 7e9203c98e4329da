"""An example method: entropy minimisation (Grandvalet and Bengio 2004) on the target."""

from pytorch_lightning import LightningModule
from torch import nn
from torch.distributions import Categorical
from torch.nn.functional import cross_entropy


class Entropy(LightningModule):
    def __init__(self, networks, weight: float = 0.1):
        super().__init__()
        self.model = nn.Sequential(networks.trunk(), networks.head())
        self.networks, self.weight = networks, weight

    def forward(self, inputs):
        return self.model(inputs)

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self(batch.source.inputs), batch.source.labels)
        entropy = Categorical(logits=self(batch.target.inputs)).entropy().mean()
        self.log("entropy", entropy)
        return loss + self.weight * entropy

    def configure_optimizers(self):
        return self.networks.optimiser(self.parameters())
