"""The base class of methods with one network and batches that are half source, half target."""

import torch
from torch import Tensor, nn

from wudabench.data.pools import Batch
from wudabench.methods.base import Method
from wudabench.methods.losses import cross_entropy
from wudabench.networks.families import Networks
from wudabench.networks.layers import Linear
from wudabench.sparse_rows import Inputs


def split_input_layer(*layers: nn.Module) -> tuple[nn.Sequential, nn.Sequential]:
    """Split `layers` after the first if it is linear, and otherwise before it.

    On vectors that layer is most of the work, so several passes should share its output.
    """
    index = int(isinstance(layers[0], Linear))
    return nn.Sequential(*layers[:index]), nn.Sequential(*layers[index:])


class SingleNetwork(Method):
    """Minimises the source cross-entropy, which is `source-only`. Subclasses override `loss`."""

    def __init__(self, networks: Networks) -> None:
        super().__init__(networks)
        self.encoder, self.classifier = networks.encoder_and_classifier()
        # A batch holds this many source samples, followed by as many target samples.
        self.source_rows = self.settings.batch_size // 2

    def loss(self, features: Tensor, logits: Tensor, batch: Batch) -> Tensor:
        """Return the loss [run] for `batch`.

        `features` are [run, sample, feature], and `logits` are [run, sample, class].
        """
        return self.source_losses(logits, batch).mean(dim=1)

    def source_losses(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return the cross-entropies [run, source sample] from the `logits` of all of `batch`."""
        return cross_entropy(logits[:, : self.source_rows], batch.labels[:, : self.source_rows])

    def draw_epoch(self) -> tuple[Tensor]:
        source = self.draw(self.data.source, self.source_rows, "source")
        target = self.draw(self.data.target, self.source_rows, "target")
        return (torch.cat([source, target], dim=-1),)

    def update(self, batch: Batch) -> None:
        features = self.encoder(batch.inputs)
        self.descend(self.loss(features, self.classifier(features), batch))

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"F1": self.classifier(self.encoder(inputs))}
