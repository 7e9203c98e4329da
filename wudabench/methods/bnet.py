"""B-Net, the network of the Butterfly paper's Algorithm 1.

    Line  Step                                   Code
    1     inputs                                 `Settings`, `BNetParams`, `TriTrainingParams`
    2     initialise F1, F2, Ft1, Ft2            `TriTraining.__init__`, `BNet.__init__`
          D̃ = D̃t = D̃s                            `TriTraining.make_pools`
    3     shuffle D̃                              `TriTraining.draw_epoch`
    4, 6  fetch a mini-batch from D̃ and from D̃t  the arguments of `BNet.update`
    5, 7  update each branch by Checking         `BNet.update`
    8     D̃t = Labelling(F1, F2, Dt, nt)         `TriTraining.end_epoch`
    9     D̃ = D̃s ∪ D̃t                            `TriTraining.make_pools`
    10    update nt                              `count_candidates`
    11    update R(T) and Rt(T)                  `BNet.update`, `compute_remember_rate`
    12    output Ft1 and Ft2                     `BNet.forward`

D̃s is the noisy source, Dt the target, D̃t its pseudo-labelled subset and D̃ the mixture.
The steps shared with ATDA are in tri_training.py. Checking (Algorithm 2) is in checking.py.
"""

from torch import Tensor, nn

from wudabench.data.pools import Batch
from wudabench.methods.checking import Check, compute_coteaching_loss, compute_remember_rate
from wudabench.methods.tri_training import TriTraining
from wudabench.networks.families import Networks
from wudabench.recipes.settings import BNetParams
from wudabench.sparse_rows import Inputs


class BNet(TriTraining):
    """Tri-training with two heads in each branch, which select training samples for each other.

    Args:
        networks: The factory for the trunk and the heads.
        branch_one: The sample selection rule of F1 and F2; see `Check`.
        branch_two: The sample selection rule of Ft1 and Ft2.
        penalty_over_inputs: Use the released code's form of `compute_diversity_penalty`.
    """

    def __init__(
        self,
        networks: Networks,
        branch_one: Check = "peer",
        branch_two: Check = "peer",
        penalty_over_inputs: bool = False,
    ) -> None:
        super().__init__(networks)
        self.schedule = self.settings.get_params(BNetParams)
        self.ft2 = networks.head("Ft2", for_target=True)
        self.checks = branch_one, branch_two
        self.penalty_over_inputs = penalty_over_inputs

    def optimised_parts(self) -> list[list[nn.Module]]:
        return [[self.trunk, self.f1, self.f2], [self.trunk, self.ft1, self.ft2]]

    def update(self, mixture: Batch, target: Batch) -> None:
        """Run one iteration on `mixture`, from D̃ (line 4), and `target`, from D̃t (line 6)."""
        schedule, epoch = self.schedule, self.current_epoch
        # Line 11: the remember rates R(T) and Rt(T).
        mixture_rate = compute_remember_rate(
            schedule.tau, epoch - schedule.ramp_delay, schedule.ramp_epochs
        )
        target_rate = compute_remember_rate(schedule.tau_t, epoch, schedule.ramp_epochs)
        # The disagreement of untrained heads is uninformative, so the first epoch skips that rule.
        mixture_check, target_check = (
            "none" if check == "disagreement" and epoch == 0 else check for check in self.checks
        )

        # Line 5, Branch I: F1, F2 = Checking(F1, F2, mixture, η, R(T)).
        features = self.trunk(mixture.inputs)
        loss, selected = compute_coteaching_loss(
            self.f1(features), self.f2(features), mixture, mixture_rate, mixture_check
        )
        self.descend(loss + self.compute_penalty(self.penalty_over_inputs), optimiser=0)
        self.record_selection(mixture, selected.sum(dim=1))

        # Line 7, Branch II: Ft1, Ft2 = Checking(Ft1, Ft2, target, η, Rt(T)).
        features = self.trunk(target.inputs)
        loss, _ = compute_coteaching_loss(
            self.ft1(features), self.ft2(features), target, target_rate, target_check
        )
        self.descend(loss, optimiser=1)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        """Line 12: return each head's logits [run, sample, class]. Ft1 is the reported head."""
        features = self.trunk(inputs)
        heads = {"Ft1": self.ft1, "Ft2": self.ft2, "F1": self.f1, "F2": self.f2}
        return {name: head(features) for name, head in heads.items()}
