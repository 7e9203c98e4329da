"""A network that trains on the source alone, and keeps the source's batch-norm statistics."""

from torch import Tensor

from wudabench.data.pools import Pool
from wudabench.methods.single_network import SingleNetwork


class NoTarget(SingleNetwork):
    """A baseline whose weights and buffers are independent of the target."""

    def draw_epoch(self) -> tuple[Tensor]:
        return (self.draw(self.data.source, self.source_rows, "source"),)

    def update_bn_statistics(self, pool: Pool) -> None:
        """Use the source, whatever `pool` is requested."""
        super().update_bn_statistics(self.data.source)
