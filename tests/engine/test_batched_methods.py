"""Each common training pattern either works in a batched method, or is rejected before a sweep."""

from copy import deepcopy
from pathlib import Path
from textwrap import dedent, indent

import pytest
import torch

from tests.helpers import CPU, make_smoke_runs, train_module
from wudabench.cli import main
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.engine.fake_cuda import use_fake_cuda
from wudabench.methods.base import StepRunner

pytestmark = pytest.mark.usefixtures("working_directory")
CLASS_HEADER = """
from copy import deepcopy
import torch
from wudabench.methods.single_network import SingleNetwork

class Custom(SingleNetwork):
    def compute_loss(self, batch):
        features = self.encoder(batch.inputs)
        return self.loss(features, self.classifier(features), batch)
"""
SCHEDULER_BODY = """
def configure_optimizers(self):
    (optimiser,) = super().configure_optimizers()
    return [optimiser], [torch.optim.lr_scheduler.StepLR(optimiser, 1, 0.5)]
"""
COUNTER_BODY = """
count = 0
def update(self, batch):
    self.count += 1
    loss = self.compute_loss(batch) / self.count
    self.log("count", self.count)
    self.log("loss", loss)
    self.descend(loss)
"""
# Class bodies that a sweep rejects, by a fragment of the expected message.
UNSUPPORTED_BODIES = {
    "scheduler, StepLR": SCHEDULER_BODY,
    "`on_train_batch_end`": "def on_train_batch_end(self, *arguments): pass",
    "`on_before_optimizer_step`": "def on_before_optimizer_step(self, optimiser): pass",
    "automatic": "automatic_optimization = property(lambda self: True, lambda self, value: None)",
    "torch.rand": """
    def loss(self, features, logits, batch):
        return super().loss(features, logits + torch.rand_like(logits), batch)
    """,
    "clipping": """
    def update(self, batch):
        self.manual_backward(self.compute_loss(batch).sum())
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1000)
        self.optimizers().step()
        self.zero_grad()
    """,
}


def make_custom_runs(class_body, task="books-dvd", **overrides):
    """Write custom.yaml, for a `SingleNetwork` with `class_body`, and return two runs of it."""
    Path("custom.py").write_text(CLASS_HEADER + indent(dedent(class_body), "    "))
    Path("custom.yaml").write_text("class_path: custom.py:Custom")
    return make_smoke_runs("custom.yaml", task, seeds=(0, 1), **overrides)


def assert_same_weights(actual, expected):
    for name in ("classifier", "encoder"):
        torch.testing.assert_close(
            list(getattr(actual, name).parameters()), list(getattr(expected, name).parameters())
        )


@pytest.mark.parametrize("optimiser", ["adagrad", "sgd"])
def test_manual_step_matches_descend_and_gives_every_weight_a_gradient(optimiser):
    """The gradient that remains after a step must not be applied again."""
    body = """
    def update(self, batch):
        optimiser = self.optimizers()
        optimiser.zero_grad()
        self.manual_backward(self.compute_loss(batch).sum())
        assert all(weight.grad is not None for weight in self.parameters())
        optimiser.step()
    """
    settings = {"iterations": 30, "optimiser": optimiser}
    expected = train_module(make_smoke_runs("source-only", seeds=(0, 1), **settings))
    assert_same_weights(train_module(make_custom_runs(body, **settings)), expected)


def test_gradients_do_not_leak_between_two_optimisers():
    body = """
    def optimised_parts(self):
        return [[self.encoder], [self.classifier]]
    def update(self, batch):
        for index, optimiser in enumerate(self.optimizers()):
            {}
    """
    manual_step = (
        "optimiser.zero_grad(); self.compute_loss(batch).sum().backward(); optimiser.step()"
    )
    descend_step = "self.descend(self.compute_loss(batch), index)"
    expected = train_module(make_custom_runs(body.format(manual_step)))
    assert_same_weights(train_module(make_custom_runs(body.format(descend_step))), expected)


def test_gradient_penalty_and_clipping_hook_reach_the_sparse_first_layer():
    body = """
    def update(self, batch):
        weight = self.encoder[0].weight
        hook = weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        loss = self.compute_loss(batch._replace(inputs={}))
        (gradient,) = torch.autograd.grad(loss.sum(), weight, create_graph=True)
        self.descend(loss + gradient.square().sum(dim=(1, 2)))
        hook.remove()
    """
    sparse = train_module(make_custom_runs(body.format("batch.inputs")))
    dense = train_module(make_custom_runs(body.format("batch.inputs.dense()")))
    assert_same_weights(sparse, dense)


def test_copies_of_a_dropout_layer_draw_independent_masks():
    original = train_module(make_smoke_runs("source-only")).classifier[0]
    first_copy, second_copy = deepcopy(original), deepcopy(original)
    first_copy.load_state_dict(original.state_dict())
    masks = [layer(torch.ones(1, 50, 8)) > 0 for layer in (original, first_copy, second_copy)]
    for mask, other_mask in zip(masks, masks[1:] + masks[:1]):
        assert 0.4 < (mask == other_mask).float().mean() < 0.6


@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist"])
def test_frozen_encoder_keeps_its_state_and_eval_mode(task):
    body = """
    def __init__(self, networks):
        super().__init__(networks)
        self.initial_state = deepcopy(self.encoder.requires_grad_(False).eval().state_dict())
    """
    method = train_module(make_custom_runs(body, task))
    assert not any(layer.training for layer in method.encoder.modules())
    torch.testing.assert_close(method.encoder.state_dict(), method.initial_state, rtol=0, atol=0)


def test_scheduler_stepped_by_the_method_changes_the_learning_rate():
    body = SCHEDULER_BODY + "def end_epoch(self): self.lr_schedulers().step()"
    method = train_module(make_custom_runs(body))
    assert method.trainer.optimizers[0].param_groups[0]["lr"] == 0.01 / 8


def test_numpy_generators_advance_within_an_epoch():
    method = train_module(make_smoke_runs("source-only"))
    assert method.randoms("a")[0].random() != method.randoms("a")[0].random()


def test_step_runner_passed_to_the_trainer_runs_the_iterations():
    class SkippingRunner(StepRunner):
        def run_iterations(self, iteration, count):
            super().run_iterations(iteration, count - 1)

    method = train_module(
        make_smoke_runs("source-only", iterations=5), callbacks=[SkippingRunner()]
    )
    assert method.iterations_done.item() == 4 * method.epochs


def test_python_counter_counts_every_iteration_on_a_gpu():
    with use_fake_cuda():
        assert train_module(make_custom_runs(COUNTER_BODY), torch.device("cuda", 0)).count == 15


def test_python_counter_resumes_from_a_checkpoint_and_logs_are_per_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    runs = make_custom_runs(COUNTER_BODY)
    directories = RunDirectories(tmp_path, tmp_path)
    fractions = []
    expected = train_cohort(runs, CPU, directories, fractions.append)
    resumed = train_cohort(runs, CPU, directories, fractions.append)
    assert len(fractions) == 4  # Three epochs, and then only the last one again.
    assert [metrics.curves for metrics in resumed] == [metrics.curves for metrics in expected]
    assert expected[1].curves["logged/count"] == [3, 8, 13]
    assert expected[1].curves == train_cohort(runs[1:], CPU)[0].curves
    assert expected[1].curves != expected[0].curves


@pytest.mark.parametrize("fragment", UNSUPPORTED_BODIES)
def test_sweep_rejects_an_unsupported_operation_by_name(fragment, capfd):
    make_custom_runs(UNSUPPORTED_BODIES[fragment])
    assert main(["run", "--tasks=books-dvd", "--methods=custom.yaml", "--profile=smoke"]) == 2
    (message,) = capfd.readouterr().err.splitlines()
    assert fragment in message
    assert "plain LightningModule" in message
    assert not Path("results").exists()
