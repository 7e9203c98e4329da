"""ATDA: asymmetric tri-training (Saito, Ushiku and Harada 2017)."""

from torch import Tensor, nn

from wudabench.data.pools import Batch
from wudabench.methods.losses import cross_entropy
from wudabench.methods.tri_training import TriTraining
from wudabench.sparse_rows import Inputs


class ATDA(TriTraining):
    """Tri-training on every sample of each batch, with one target head, Ft1."""

    def optimised_parts(self) -> list[list[nn.Module]]:
        return [[self.trunk, self.f1, self.f2], [self.trunk, self.ft1]]

    def update(self, mixture: Batch, target: Batch) -> None:
        """Train F1 and F2 on `mixture`, then Ft1 on the pseudo-labelled `target` batch."""
        features = self.trunk(mixture.inputs)
        losses_1 = cross_entropy(self.f1(features), mixture.labels)
        losses_2 = cross_entropy(self.f2(features), mixture.labels)
        self.descend((losses_1 + losses_2).mean(dim=1) + self.compute_penalty(), optimiser=0)

        logits = self.ft1(self.trunk(target.inputs))
        self.descend(cross_entropy(logits, target.labels).mean(dim=1), optimiser=1)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        features = self.trunk(inputs)
        return {"Ft1": self.ft1(features), "F1": self.f1(features), "F2": self.f2(features)}
