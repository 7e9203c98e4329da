"""CDAN, MCC, ELR, SHOT and GearNet, each against its paper's formulas in a plain loop."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback
from scipy.spatial.distance import cdist

from tests.helpers import CPU, make_smoke_runs, train_module
from wudabench.data.cohorts import load_cohort
from wudabench.data.datamodule import DomainBatchLoader
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.errors import UserError
from wudabench.methods.building import build_method
from wudabench.networks.families import Networks
from wudabench.networks.plain import TorchNetworks
from wudabench.sparse_rows import densify

TASKS = ["office31-amazon-webcam", "books-dvd"]
SETTINGS = {"dropout": 0, "epochs": 3, "iterations": 6, "learning_rate": 0.05}
STEP_COUNT = 18


class ReferenceRun:
    """The data of `run`, and `torch.nn` layers with the initial weights of every method."""

    def __init__(self, run):
        self.data, _ = load_cohort([run])
        self.data.move_to(CPU)
        data = self.data
        settings = run.setup.settings
        self.batched_networks = Networks(
            settings, data.feature_store.input_shape, data.classes, data.random_keys
        )
        self.networks = TorchNetworks(self.batched_networks, *data.sizes)
        self.encoder, self.classifier = self.networks.encoder_and_classifier()
        self.model = torch.nn.Sequential(self.encoder, self.classifier)
        self.target = densify(data.inputs(data.target.rows))[0]

    def train(self, loss, *parts):
        """Minimise `loss(step, source, target)` over the model and the extra modules `parts`."""
        optimiser = self.networks.optimiser(torch.nn.ModuleList([self.model, *parts]).parameters())
        batches = (
            pair for epoch in range(3) for pair in DomainBatchLoader(self.data, lambda e=epoch: e)
        )
        for step, (source, target) in enumerate(batches):
            optimiser.zero_grad()
            loss(step, source, target).backward()
            optimiser.step()


def entropy(p):
    return -(p * p.log()).sum(-1)


def reverse_gradient(x, progress, weight):
    strength = weight * (2 / (1 + math.exp(-10 * progress)) - 1)
    return (1 + strength) * x.detach() - strength * x


def assert_batched_method_matches(runs, reference):
    """Compare the cohort's second run with `reference`, which also detects mixed-up runs."""
    method = train_module(runs)
    for name in ("encoder", "classifier"):
        actual, expected = (
            next(layer.weight for layer in getattr(network, name) if hasattr(layer, "bias"))
            for network in (method, reference)
        )
        torch.testing.assert_close(actual[1].T, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("task", TASKS)
def test_mcc_matches_its_formulas(task):
    runs = make_smoke_runs("mcc", task, seeds=(0, 1), **SETTINGS)
    reference = ReferenceRun(runs[1])

    def compute_loss(step, source, target):
        source_logits, target_logits = reference.model(
            torch.cat([source.inputs, target.inputs])
        ).chunk(2)
        p = (target_logits / 2.5).softmax(1)
        weights = 1 + (-entropy(p.detach())).exp()
        correlation = p.T @ torch.diag(len(p) * weights / weights.sum()) @ p
        confusion = correlation / correlation.sum(1, keepdim=True)
        off_diagonal = confusion.sum() - confusion.trace()
        return F.cross_entropy(source_logits, source.labels) + off_diagonal / p.shape[1]

    reference.train(compute_loss)
    assert_batched_method_matches(runs, reference)


@pytest.mark.parametrize(
    ("task", "weight", "momentum"),
    [("office31-amazon-webcam,office31-dslr-amazon", 7, 0.9), ("books-dvd", 3, 0.7)],
)
def test_elr_matches_its_formulas(task, weight, momentum):
    runs = make_smoke_runs("elr", task, seeds=(0, 1), max_rows=24, **SETTINGS)
    runs = [runs[0], runs[-1]]
    reference = ReferenceRun(runs[1])
    means = torch.zeros(24, reference.data.classes)

    def compute_loss(step, source, target):
        logits, _ = reference.model(torch.cat([source.inputs, target.inputs])).chunk(2)
        total = 0
        for p, index in zip(logits.softmax(1).clamp(1e-4, 1 - 1e-4), source.rows):
            means[index] = momentum * means[index] + (1 - momentum) * (p / p.sum()).detach()
            total += (1 - p @ means[index].clone()).log()
        return F.cross_entropy(logits, source.labels) + weight * total / len(logits)

    reference.train(compute_loss)
    assert_batched_method_matches(runs, reference)


@pytest.mark.parametrize("randomised", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_cdan_matches_its_formulas(task, randomised):
    overrides = {"cdan.widest_product": 1, "cdan.random_width": 20} if randomised else {}
    runs = make_smoke_runs("cdan", task, seeds=(0, 1), **SETTINGS, **overrides)
    reference = ReferenceRun(runs[1])
    width, classes = reference.networks.encoder_width, reference.data.classes
    batched_discriminator = reference.batched_networks.discriminator(
        "conditional", 20 if randomised else width * classes
    )
    discriminator = reference.networks._convert(batched_discriminator)
    projection = build_method(runs[1].setup, reference.data).projection

    def compute_loss(step, source, target):
        features = reference.encoder(torch.cat([source.inputs, target.inputs]))
        logits = reference.classifier(features)
        p = logits.detach().softmax(1)
        if randomised:
            joint = (features @ projection[0, :width]) * (p @ projection[0, width:]) / 20**0.5
        else:
            joint = torch.stack([torch.outer(g, f).ravel() for g, f in zip(p, features)])
        weight = runs[1].setup.settings.adversarial_weight
        d_source, d_target = (
            discriminator(reverse_gradient(joint, step / STEP_COUNT, weight)).sigmoid().chunk(2)
        )
        w_source, w_target = (w / w.sum() for w in (1 + (-entropy(p)).exp()).chunk(2))
        domain = -(w_source @ d_source.log() + w_target @ (1 - d_target).log()) / 2
        return F.cross_entropy(logits.chunk(2)[0], source.labels) + domain

    reference.train(compute_loss, discriminator)
    assert_batched_method_matches(runs, reference)
    if projection is not None:
        assert abs(projection.std() - 1) < 0.15


@pytest.mark.parametrize("task", TASKS)
def test_shot_matches_its_formulas(task):
    (run,) = make_smoke_runs("shot", task, **SETTINGS, **{"shot.labellings": 3})
    reference = ReferenceRun(run)
    state = {}

    @torch.no_grad()
    def assign_labels():
        features = reference.encoder.eval()(reference.target)
        memberships = reference.classifier(features).softmax(1).numpy()
        reference.encoder.train()
        directions = np.c_[features, np.ones(len(features))]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        labels = memberships.argmax(1)
        for _ in range(2):
            present = np.unique(labels)
            centres = [np.average(directions, axis=0, weights=memberships[:, k]) for k in present]
            labels = present[cdist(directions, centres, "cosine").argmin(1)]
            memberships = np.eye(memberships.shape[1])[labels]
        return torch.from_numpy(labels)

    def compute_loss(step, source, target):
        if step < 9:
            smoothed_labels = (
                0.9 * F.one_hot(source.labels, reference.data.classes)
                + 0.1 / reference.data.classes
            )
            return F.cross_entropy(reference.model(source.inputs), smoothed_labels)
        reference.classifier.requires_grad_(False)
        if step in (9, 12, 15):
            state["labels"] = assign_labels()
        p = reference.model(target.inputs).softmax(1)
        information = entropy(p.mean(0)) - entropy(p).mean()
        return 0.3 * F.nll_loss(p.log(), state["labels"][target.rows]) - information

    reference.train(compute_loss)
    module = train_module([run])
    assert module.pseudo_labels.tolist() == state["labels"].tolist()
    actual = [*module.encoder.parameters(), *module.classifier.parameters()]
    torch.testing.assert_close(actual, list(reference.model.parameters()), rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("task", TASKS)
def test_gearnet_matches_its_formulas(task):
    threshold = 0.75 if task == "books-dvd" else 2.2  # Selects some samples, but not all.
    (run,) = make_smoke_runs("gearnet", task, **SETTINGS, **{"gearnet.threshold": threshold})
    reference = ReferenceRun(run)
    selected_fractions = []
    later_models = (
        torch.nn.Sequential(*reference.networks.encoder_and_classifier()) for _ in range(2)
    )
    models = [reference.model, *later_models]
    discriminators = [reference.networks.discriminator() for _ in range(3)]

    def compute_loss(step, source, target):
        model_index = step // 6
        progress = step % 6 / 6
        x, y, other = source.inputs, source.labels, target.inputs
        previous_model = models[model_index - 1].eval() if model_index else None
        if model_index == 1:
            x, y, other = target.inputs, previous_model(target.inputs).argmax(1), source.inputs
        features = models[model_index][0](torch.cat([x, other]))
        p, q = models[model_index][1](features).softmax(1).chunk(2)
        reversed_features = reverse_gradient(
            features, progress, run.setup.settings.adversarial_weight
        )
        d, d_other = discriminators[model_index](reversed_features).sigmoid()[:, 0].chunk(2)
        losses = F.nll_loss(p.log(), y, reduction="none")
        selected = (losses - 0.1 * (1 - d).log() < threshold) | (progress < 0.5)
        selected_fractions.append(selected.float().mean().item())
        domain = -((selected * d.log()).mean() + (1 - d_other).log().mean()) / 2
        total = (selected * losses).mean() + domain + 0.1 * entropy(q).mean()
        if previous_model:
            r = previous_model(other).detach().softmax(1)
            total += 0.1 * ((q * (q / r).log()).sum(1) + (r * (r / q).log()).sum(1)).mean()
        return total

    reference.train(compute_loss, *models[1:], *discriminators)
    module = train_module([run]).eval()
    assert any(0 < fraction < 1 for fraction in selected_fractions)
    expected = torch.nn.ModuleList(models).parameters()
    torch.testing.assert_close([*module.models.parameters()], [*expected], rtol=1e-3, atol=2e-5)
    assert module(reference.target).equal(module.models[2](reference.target))


def test_gearnet_rejects_an_even_step_count():
    with pytest.raises(UserError, match="odd"):
        train_module(make_smoke_runs("gearnet", **{"gearnet.steps": 2}))


@pytest.mark.parametrize("name", ["elr", "shot", "gearnet", "rda", "cpc", "dividemix", "adamatch"])
@pytest.mark.parametrize("interrupt_at", [0.4, 0.8])
def test_stateful_method_resumes_to_the_same_result(name, interrupt_at, tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    runs = make_smoke_runs(name, TASKS[0])
    directories = RunDirectories(tmp_path, tmp_path)

    def interrupt(progress):
        if progress > interrupt_at:
            raise RuntimeError("interrupted")

    with pytest.raises(RuntimeError, match="interrupted"):
        train_cohort(runs, CPU, directories, interrupt)
    resumed_progress = []
    (resumed,) = train_cohort(runs, CPU, directories, resumed_progress.append)
    (uninterrupted,) = train_cohort(runs, CPU)
    assert resumed_progress[0] > 1 / 3
    assert resumed.scores == uninterrupted.scores
    assert resumed.curves == uninterrupted.curves


@pytest.mark.parametrize(("name", "stage_length"), [("shot", 9), ("gearnet", 6)])
def test_schedule_restarts_in_each_stage(name, stage_length):
    rates = []

    class RateRecorder(Callback):
        def on_after_backward(self, trainer, module):
            rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    runs = make_smoke_runs(name, TASKS[0], schedule="inverse", **SETTINGS)
    train_module(runs, callbacks=[RateRecorder()])
    progress = np.arange(STEP_COUNT) % stage_length / stage_length
    assert rates == pytest.approx(0.05 * (1 + 20 * progress) ** -0.75, rel=1e-5)
