"""MDD, RDA, DivideMix and AdaMatch, each against its formulas in a plain loop."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.mixture import GaussianMixture

from tests.helpers import make_smoke_runs, train_module
from tests.methods.test_later_methods import (
    SETTINGS,
    STEP_COUNT,
    TASKS,
    ReferenceRun,
    assert_batched_method_matches,
    entropy,
    reverse_gradient,
)
from wudabench.methods.dividemix import DivideMix
from wudabench.methods.rda import RDA
from wudabench.methods.selection import estimate_clean_probabilities
from wudabench.sparse_rows import densify

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def build_auxiliary(reference):
    _, auxiliary = reference.batched_networks.encoder_and_classifier("auxiliary/trunk", "auxiliary")
    return reference.networks._convert(auxiliary)


def compute_mdd_loss(reference, auxiliary, inputs, labels, progress, drop_count=0):
    features = reference.encoder(inputs)
    logits = reference.classifier(features)
    p = auxiliary(reverse_gradient(features, 2 * progress, 0.1)).softmax(1)
    source_p, target_p = p[range(len(p)), logits.argmax(1)].chunk(2)
    losses = F.cross_entropy(logits[: len(labels)], labels, reduction="none")
    proxy = losses.topk(len(labels) - drop_count, largest=False).indices
    return losses.mean() - 4 * source_p[proxy].log().mean() - (1 - target_p + 1e-6).log().mean()


def record_batches(monkeypatch, method_class):
    """Return a list that gets each iteration's (inputs, labels, domain index) of the second run."""
    iterations = []
    update = method_class.update

    def record_and_update(method, *batches):
        first_index = method.data.source.rows[1, 0]
        iterations.append(
            [(densify(b.inputs)[1], b.labels[1], b.rows[1] - first_index) for b in batches]
        )
        update(method, *batches)

    monkeypatch.setattr(method_class, "update", record_and_update)
    return iterations


@torch.no_grad()
def compute_source_losses(model, data):
    """The model is in training mode, so batch norm has the whole source's statistics."""
    logits = model(densify(data.inputs(data.source.rows))[0])
    return F.cross_entropy(logits, data.source.labels[0], reduction="none")


def fit_mixture(losses):
    scaled = ((losses - losses.min()) / (losses.max() - losses.min())).double()[:, None]
    mixture = GaussianMixture(2, max_iter=10, tol=1e-2, reg_covar=5e-4, random_state=0).fit(scaled)
    return torch.tensor(mixture.predict_proba(scaled)[:, mixture.means_.argmin()]).float()


def take_step(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def assert_first_layer_matches(layers, model):
    torch.testing.assert_close(
        layers[0].weight[1].T, next(model.parameters()), rtol=1e-3, atol=2e-5
    )


@pytest.mark.parametrize("task", TASKS)
def test_mdd_matches_its_formulas(task):
    runs = make_smoke_runs("mdd", task, seeds=(0, 1), **SETTINGS)
    reference = ReferenceRun(runs[1])
    auxiliary = build_auxiliary(reference)

    def compute_loss(step, source, target):
        inputs = torch.cat([source.inputs, target.inputs])
        return compute_mdd_loss(reference, auxiliary, inputs, source.labels, step / STEP_COUNT)

    reference.train(compute_loss, auxiliary)
    assert_batched_method_matches(runs, reference)


@pytest.mark.parametrize(("task", "noise_rate"), [(TASKS[0], None), (TASKS[1], 0.4)])
def test_rda_matches_its_formulas(task, noise_rate, monkeypatch):
    arguments = {"rda.filter_length": 0.6, "rda.noise_rate": noise_rate}
    runs = make_smoke_runs("rda", task, seeds=(0, 1), **SETTINGS, **arguments)
    iterations = record_batches(monkeypatch, RDA)
    method = train_module(runs)
    reference = ReferenceRun(runs[1])

    filter_model = deepcopy(reference.model)
    optimiser = reference.networks.optimiser(filter_model.parameters())
    losses = 0
    for step, [(inputs, labels, _)] in enumerate(iterations[:12]):
        take_step(optimiser, F.cross_entropy(filter_model(inputs), labels))
        if step % 6 == 5:
            losses += compute_source_losses(filter_model, reference.data)
    noise_rate = noise_rate or min(1 - fit_mixture(losses).mean().item(), 0.6)
    trusted = set()
    source_labels = reference.data.source.labels[0].tolist()
    for label in set(source_labels):
        members = [index for index, other in enumerate(source_labels) if other == label]
        count = int(len(members) * min(1 - 1.2 * noise_rate, 0.9 * (1 - noise_rate)))
        trusted.update(sorted(members, key=losses.__getitem__)[:count])
    assert set(method.make_trusted_pool().present[1].nonzero().ravel().tolist()) == trusted

    auxiliary = build_auxiliary(reference)
    optimiser = reference.networks.optimiser(
        [*reference.model.parameters(), *auxiliary.parameters()]
    )
    assert len(iterations) == 12 + STEP_COUNT
    for step, [(inputs, labels, indices)] in enumerate(iterations[12:]):
        count = len(labels) // 2
        assert set(indices[:count].tolist()) <= trusted
        progress = step / STEP_COUNT
        drop_count = math.ceil(count * min(progress, 0.2) - 1e-4)
        take_step(
            optimiser,
            compute_mdd_loss(reference, auxiliary, inputs, labels[:count], progress, drop_count),
        )
    assert_first_layer_matches(method.encoder, reference.model)


@pytest.mark.parametrize("task", TASKS)
def test_adamatch_matches_its_formulas(task):
    runs = make_smoke_runs("adamatch", task, seeds=(0, 1), **SETTINGS)
    reference = ReferenceRun(runs[1])
    mask_stream, fraction_stream = map(
        reference.batched_networks.stream, ("views", "interpolation")
    )
    source_mean = torch.ones(reference.data.classes) / reference.data.classes
    target_means = [source_mean.clone()] * 128
    confident_fractions = []

    def compute_loss(step, source, target):
        weak = torch.cat([source.inputs, target.inputs])
        strong = 2 * weak * (mask_stream.bytes(*weak.shape)[0] >= 128)
        strong_source, strong_target = strong.chunk(2)
        source_views = torch.cat([source.inputs, strong_source])
        joint = reference.model(torch.cat([source_views, target.inputs, strong_target]))
        source_logits, target_logits = joint.chunk(2)
        fractions = fraction_stream.uniform(*source_logits.shape)[0]
        source_logits = (1 - fractions) * source_logits + fractions * reference.model(source_views)
        p = source_logits.detach().chunk(2)[0].softmax(1)
        q = target_logits.detach().chunk(2)[0].softmax(1)
        source_mean.copy_(0.999 * source_mean + 0.001 * p.mean(0))
        target_means.append(q.mean(0))
        q = F.normalize(q * source_mean / torch.stack(target_means[-128:]).mean(0), p=1)
        mask = q.amax(1) >= 0.9 * p.amax(1).mean()
        confident_fractions.append(mask.float().mean())
        losses = F.cross_entropy(target_logits.chunk(2)[1], q.argmax(1), reduction="none")
        ramp = 0.5 - math.cos(min(math.pi, 2 * math.pi * step / STEP_COUNT)) / 2
        source_loss = F.cross_entropy(source_logits, source.labels.repeat(2))
        return source_loss + ramp * (mask * losses).mean()

    reference.train(compute_loss)
    assert any(0 < fraction < 1 for fraction in confident_fractions)
    assert_batched_method_matches(runs, reference)


def compute_mixmatch_loss(model, peer, batch, clean, coefficient, permutation, weight):
    """Return the loss of `model`, with MixUp on the inputs. `weight` is the ramped λu."""
    inputs, labels, indices = batch
    with torch.no_grad():
        own_x, own_u = model(inputs).softmax(1).chunk(2)
        _, peer_u = peer(inputs).softmax(1).chunk(2)
    count, class_count = own_x.shape
    w = clean[indices[:count], None]
    assert w.min() > 0.5 >= clean[indices[count:]].max()
    refined = w * F.one_hot(labels[:count], class_count) + (1 - w) * own_x
    targets = F.normalize(torch.cat([refined, (own_u + peer_u) / 2]) ** 2, p=1)
    targets = coefficient * targets + (1 - coefficient) * targets[permutation]
    logits = model(coefficient * inputs + (1 - coefficient) * inputs[permutation])
    prior = torch.ones(class_count) / class_count
    return (
        F.cross_entropy(logits[:count], targets[:count])
        + weight * F.mse_loss(logits[count:].softmax(1), targets[count:])
        + (prior * (prior / logits.softmax(1).mean(0)).log()).sum()
    )


@pytest.mark.parametrize("task", TASKS)
def test_dividemix_matches_its_formulas(task, monkeypatch):
    arguments = {"epochs": 2, "dividemix.unlabelled_weight": 25}
    runs = make_smoke_runs("dividemix", task, seeds=(0, 1), **SETTINGS | arguments)
    iterations = record_batches(monkeypatch, DivideMix)
    method = train_module(runs)
    reference = ReferenceRun(runs[1])
    models = [reference.model, reference.networks._convert(reference.batched_networks.head("F2"))]
    optimiser = reference.networks.optimiser(torch.nn.ModuleList(models).parameters())

    for batches in iterations[:6]:
        loss = 0
        for model, (inputs, labels, _) in zip(models, batches):
            logits = model(inputs)
            loss += F.cross_entropy(logits, labels) - entropy(logits.softmax(1)).mean()
        take_step(optimiser, loss)
    clean = [fit_mixture(compute_source_losses(model, reference.data)) for model in models]
    for step, batches in enumerate(iterations[6:]):
        weight = 25 * min(1, step / 12 * 300 / 16)
        loss = 0
        for own, peer in ((0, 1), (1, 0)):
            mixing = method.coefficients[own, step, 1], method.permutations[own, step, 1]
            loss += compute_mixmatch_loss(
                models[own], models[peer], batches[own], clean[peer], *mixing, weight
            )
        take_step(optimiser, loss)
    assert method.coefficients.min() >= 0.5
    assert_first_layer_matches(method.first, models[0])
    assert_first_layer_matches(method.second, models[1])


def test_mixture_separates_two_modes_and_accepts_equal_losses():
    losses = np.random.default_rng(0).normal([0.3] * 70 + [3] * 30, 0.1)
    assert estimate_clean_probabilities(losses).round().tolist() == [1] * 70 + [0] * 30
    assert estimate_clean_probabilities(np.full(5, 27.6)).tolist() == [1] * 5


def test_mdd_without_gradient_reversal_equals_source_only_on_images():
    mdd = train_module(make_smoke_runs("mdd", "synd-mnist", **{"mdd.weight": 0}))
    source_only = train_module(make_smoke_runs("source-only", "synd-mnist"))
    indices = mdd.data.target.rows
    assert mdd.predict(indices).equal(source_only.predict(indices))
