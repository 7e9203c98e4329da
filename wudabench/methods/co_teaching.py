"""Co-teaching (Han et al. 2018): the first stage of Co+ATDA and Co+TCL."""

from torch import Tensor, nn

from wudabench.data.pools import Batch
from wudabench.methods.base import Method
from wudabench.methods.checking import compute_coteaching_loss, compute_remember_rate
from wudabench.networks.families import Networks
from wudabench.recipes.settings import CO_TEACHING_EPOCH_DIVISOR, CoTeachingParams
from wudabench.sparse_rows import Inputs


class CoTeaching(Method):
    """Two independent networks, each trained on the other's small-loss source samples."""

    def __init__(self, networks: Networks) -> None:
        super().__init__(networks)
        self.schedule = self.settings.get_params(CoTeachingParams)
        self.epochs = max(1, self.settings.epochs // CO_TEACHING_EPOCH_DIVISOR)
        self.first = nn.Sequential(networks.trunk("first/trunk"), networks.head("first"))
        self.second = nn.Sequential(networks.trunk("second/trunk"), networks.head("second"))

    def draw_epoch(self) -> tuple[Tensor]:
        return (self.draw(self.data.source, self.settings.batch_size, "co-teaching"),)

    def update(self, batch: Batch) -> None:
        schedule = self.schedule
        rate = compute_remember_rate(schedule.tau, self.current_epoch, schedule.ramp_epochs)
        loss, selected = compute_coteaching_loss(
            self.first(batch.inputs), self.second(batch.inputs), batch, rate
        )
        self.descend(loss)
        self.record_selection(batch, selected.sum(dim=1))

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        """Return the logarithm of the two networks' mean probabilities for `inputs`."""
        probabilities_1 = self.first(inputs).float().softmax(dim=-1)
        probabilities_2 = self.second(inputs).float().softmax(dim=-1)
        return {"mean": ((probabilities_1 + probabilities_2) / 2).log()}
