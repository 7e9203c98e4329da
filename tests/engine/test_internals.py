"""The private parts of torch and Lightning in `utils.internals`, which any release may change."""

import pytest
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from tests.helpers import make_smoke_runs, train_module
from wudabench.utils import internals


class WithHyperparameters(LightningModule):
    def __init__(self, weight=0.5):
        super().__init__()
        self.save_hyperparameters()
        self.weight = weight


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_step_hook_is_detected_while_it_is_registered(register):
    optimiser = torch.optim.SGD(nn.Linear(1, 1).parameters())
    handle = getattr(optimiser, register)(print)
    assert internals.has_step_hooks(optimiser)
    handle.remove()
    assert not internals.has_step_hooks(optimiser)


def test_module_hooks_of_every_type_are_returned():
    module = nn.Identity()
    module.register_forward_hook(min)
    module.register_forward_pre_hook(max)
    module.register_full_backward_hook(sum)
    module.register_full_backward_pre_hook(len)
    assert internals.get_module_hooks(module) == [[min], [max], [sum], [len]]


def test_global_step_counts_the_lightning_steps_of_a_batched_method():
    method = train_module(make_smoke_runs("source-only", epochs=2))
    assert method.trainer.global_step == 2
    internals.increment_global_step(method.trainer)
    assert method.trainer.global_step == 3


def test_framework_attribute_names_exclude_only_state_that_a_method_may_change():
    names = vars(WithHyperparameters()).keys() - internals.get_framework_attribute_names()
    assert names == {"weight", "_hparams"}


def test_tree_functions_traverse_nested_containers():
    tree = {"a": [torch.tensor(1), 2]}
    assert internals.tree_leaves(tree) == [1, 2]
    assert internals.tree_map(int, tree) == {"a": [1, 2]}
    assert internals.tree_map_only(Tensor, torch.neg, tree) == {"a": [-1, 2]}
