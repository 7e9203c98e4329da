from fractions import Fraction

import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import euclidean_distances, rbf_kernel

from tests.helpers import make_smoke_runs
from wudabench.data.pools import Batch
from wudabench.methods.checking import (
    compute_coteaching_loss,
    compute_remember_rate,
    select_small_loss,
)
from wudabench.methods.losses import compute_squared_mmd
from wudabench.methods.tri_training import assign_pseudo_labels, count_candidates

SAMPLE_COUNT = 20


def backpropagate_random_batch(check, seed):
    """Backpropagate the loss with `check` on a random batch.

    Returns each network's samples with a gradient, each network's losses, the source samples and
    each network's predicted classes.
    """
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(2, 1, SAMPLE_COUNT, 4, generator=generator, requires_grad=True)
    labels = torch.randint(4, (1, SAMPLE_COUNT), generator=generator)
    is_source = torch.rand(1, SAMPLE_COUNT, generator=generator) < 0.6
    loss, _ = compute_coteaching_loss(
        *logits, Batch(None, None, labels, is_source), Fraction(3, 5), check
    )
    loss.backward()
    trained = [set(np.flatnonzero(gradient[0].abs().sum(-1))) for gradient in logits.grad]
    losses = [torch.nn.functional.cross_entropy(z[0], labels[0], reduction="none") for z in logits]
    return trained, losses, set(np.flatnonzero(is_source[0])), logits[:, 0].argmax(-1)


def select_smallest(losses, indices):
    """Return the 3/5 of `indices` with the smallest `losses`."""
    return set(sorted(indices, key=lambda index: losses[index])[: max(1, len(indices) * 3 // 5)])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("check", ["peer", "own", "source-rows", "disagreement", "none"])
def test_each_network_gets_gradient_only_from_its_selected_samples(check, seed):
    trained, (first, second), source, classes = backpropagate_random_batch(check, seed)
    all_samples = set(range(SAMPLE_COUNT))
    expected = {
        "peer": [select_smallest(second, all_samples), select_smallest(first, all_samples)],
        "own": [select_smallest(first, all_samples), select_smallest(second, all_samples)],
        "source-rows": [
            select_smallest(peer, source) | (all_samples - source) for peer in (second, first)
        ],
        "disagreement": [set(np.flatnonzero(classes[0] != classes[1]))] * 2,
        "none": [all_samples, all_samples],
    }
    assert expected["peer"] != expected["own"]
    assert trained == expected[check]


@pytest.mark.parametrize(
    ("name", "checks"),
    {
        "bnet": ("peer", "peer"),
        "bnet-no-c": ("peer", "peer"),
        "bnet-s": ("source-rows", "none"),
        "bnet-t": ("none", "peer"),
        "bnet-st": ("source-rows", "peer"),
        "bnet-m": ("peer", "none"),
        "dcp-d": ("disagreement", "disagreement"),
        "dcp-m": ("own", "own"),
        "bnet-released": ("own", "own"),
    }.items(),
)
def test_ablation_recipes_follow_the_protocol(name, checks):
    setup = make_smoke_runs(name)[0].setup
    assert setup.method.init_args["branch_one"] == checks[0]
    assert setup.method.init_args["branch_two"] == checks[1]
    assert (setup.settings.penalty_weight == 0) == (name == "bnet-no-c")


def test_selected_count_is_exact_where_floats_round_down():
    assert int(100 * (1 - 0.55 * 4 / 5)) == 55
    losses = torch.linspace(1, 0, 100)[None]
    assert select_small_loss(losses, compute_remember_rate(0.55, 4, 5)).sum() == 56


def test_remember_rate_falls_linearly_and_then_stays_constant():
    rates = [float(compute_remember_rate(0.4, epoch, 5)) for epoch in (-3, 0, 1, 5, 29)]
    assert rates == [1, 1, 0.92, 0.6, 0.6]


def test_at_least_one_sample_is_selected():
    assert select_small_loss(torch.tensor([[0.7, 0.2]]), Fraction(1, 10)).sum() == 1


def test_labelling_needs_agreement_and_one_confident_head():
    first = torch.tensor([[[0.95, 0.05], [0.6, 0.4], [0.99, 0.01], [0.4, 0.6]]])
    second = torch.tensor([[[0.55, 0.45], [0.7, 0.3], [0.01, 0.99], [0.05, 0.95]]])
    assert assign_pseudo_labels(first, second, 0.9).tolist() == [[0, -1, -1, 1]]


def test_candidates_follow_the_schedule():
    settings = make_smoke_runs("bnet")[0].setup.settings
    counts = [count_candidates(epoch, 2000, settings) for epoch in (0, 1, 5, 14, 29)]
    assert counts == [500, 500, 600, 1500, 1500]
    assert count_candidates(3, 120, settings) == 120


@pytest.mark.parametrize("seed", range(3))
def test_mmd_matches_scikit_learns_kernels(seed):
    x = np.random.default_rng(seed).normal(size=(12, 5)) + np.repeat([0, 1], [5, 7])[:, None]
    mean = euclidean_distances(x, squared=True).sum() / (12 * 11)
    kernel = sum(rbf_kernel(x, gamma=1 / (2 * a * mean)) for a in (1 / 8, 1 / 4, 1 / 2, 1, 2))
    np.fill_diagonal(kernel, np.nan)
    expected = np.nanmean(kernel[:5, :5]) + np.nanmean(kernel[5:, 5:]) - 2 * kernel[:5, 5:].mean()
    assert compute_squared_mmd(torch.tensor(x)[None], 5).item() == pytest.approx(expected, abs=1e-4)
