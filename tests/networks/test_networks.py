import gc

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch

from tests.helpers import CPU, require_data
from wudabench.data.cohorts import load_cohort
from wudabench.engine.trainer import fit_method
from wudabench.methods.building import build_for_shape, build_method
from wudabench.networks.autograd import (
    defer_gradients,
    get_grad_factors,
    multiply_inputs,
    multiply_weights,
    supports_factored_grad,
)
from wudabench.networks.layers import Dropout, PoolBeforeReLU, RandomStream
from wudabench.networks.optim import Adagrad
from wudabench.recipes.runs import expand_grid
from wudabench.sparse_rows import SparseRows


def test_random_stream_matches_splitmix64():
    stream = RandomStream(["any"], "purpose")
    stream.counter.fill_(1)
    # The first outputs of SplitMix64 from the seed 0.
    expected = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    words = torch.cat([stream.bytes(16), stream.bytes(8)], dim=1).numpy().view(np.uint64)
    assert words[0].tolist() == expected


@pytest.mark.parametrize("rate", [0.25, 0.5])
def test_dropout_preserves_the_mean_with_independent_masks(rate):
    layer = Dropout(rate, RandomStream(["a", "b"], "test"))
    ones = torch.ones(2, 200, 100)
    first, second = layer(ones), layer(ones)
    assert (first == 0).float().mean() == pytest.approx(rate, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert np.abs(np.corrcoef(torch.cat([first, second]).flatten(1)) - np.eye(4)).max() < 0.03


@pytest.mark.parametrize("is_deferred", [False, True])
@pytest.mark.parametrize("terms", ["s", "ss", "sp", "spp", "sd", "spd"])
def test_adagrad_matches_torch_for_each_combination_of_gradients(terms, is_deferred):
    """Each letter of `terms` adds a sparse product (s), weight product (p) or dense term (d)."""
    generator = torch.Generator().manual_seed(0)
    matrix = scipy.sparse.random(30, 40, 0.2, "csr", np.float32, np.random.default_rng(0))
    actual = [torch.nn.Parameter(torch.randn(3, 40, 7, generator=generator)) for _ in range(2)]
    expected = [torch.nn.Parameter(weight.detach().clone()) for weight in actual]
    optimiser = Adagrad(actual, 0.1)
    reference = torch.optim.Adagrad(expected, 0.1, initial_accumulator_value=0.1, eps=0)

    def take_step(optimiser, first, second, inputs):
        outputs = {
            "s": lambda: multiply_inputs(inputs, first),
            "p": lambda: multiply_weights(first, second),
            "d": lambda: first,
        }
        sum(outputs[term]().sin().sum() for term in terms).backward()
        optimiser.step()
        optimiser.zero_grad()

    for _ in range(3):
        inputs = SparseRows(matrix, torch.randint(30, (3, 5), generator=generator))
        with defer_gradients(actual if is_deferred else []):
            take_step(optimiser, *actual, inputs)
        take_step(reference, *expected, inputs.dense())
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_gradient_is_factored_only_within_defer_gradients():
    weight = torch.nn.Parameter(torch.ones(1, 3, 2))
    optimiser = Adagrad([weight], 0.1)
    with defer_gradients(optimiser.weights):
        multiply_weights(weight, weight).sum().backward()
        assert len(get_grad_factors(weight)) == 2
    assert weight.grad is None
    assert get_grad_factors(weight) is None


def test_factored_gradient_support_ends_with_the_optimiser():
    weight = torch.nn.Parameter(torch.ones(1, 3, 2))
    optimiser = Adagrad([weight], 0.1)
    assert supports_factored_grad(weight)
    del optimiser
    gc.collect()
    assert not supports_factored_grad(weight)


def test_paper_profile_initialises_with_truncated_normals():
    setup = expand_grid(["books-dvd"], ["bnet"], "paper")[0].setup
    first, norm, *_ = build_for_shape(setup, (5000,), 2, ["key"]).f1
    truncated = scipy.stats.truncnorm(-2, 2, scale=0.01)
    assert scipy.stats.kstest(first.weight.detach().flatten(), truncated.cdf).pvalue > 0.001
    assert (first.bias == 0.01).all()
    assert norm.scale.abs().max() <= 0.2
    assert norm.scale.min() < 0


@require_data("mnist")
@pytest.mark.slow
def test_the_papers_digit_network_trains_on_all_of_mnist(tmp_path):
    recipe = tmp_path / "task.yaml"
    recipe.write_text("extends: digits\ntasks: {full: {source: mnist, target: synd-rendered-1k}}")
    overrides = {"epochs": 1, "iterations": 2, "statistics_rows": 16, "first_candidates": 16}
    runs = expand_grid([str(recipe)], ["bnet"], "paper", ["P45"], [0], overrides)
    data, _ = load_cohort(runs)
    method = build_method(runs[0].setup, data)
    initial_weight = method.ft1[0].weight.detach().clone()
    fit_method(method, data, CPU)
    assert data.source.rows.shape == (1, 60_000)
    assert data.feature_store.input_shape == (3, 32, 32)
    assert method.trunk[2].weight.shape == (1, 8192, 3072)
    assert initial_weight.shape == (1, 3072, 2048)
    assert all(weight.isfinite().all() for weight in method.parameters())
    assert not torch.equal(initial_weight, method.ft1[0].weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [(2, 2), (3, 4), (9, 9), (32, 32)])
def test_pooling_without_gradients_equals_torch_exactly(size, dtype):
    images = torch.randn(3, 5, *size, generator=torch.Generator().manual_seed(0)).to(dtype)
    images = images.contiguous(memory_format=torch.channels_last)
    expected = torch.nn.functional.max_pool2d(images.relu(), 3, stride=2, ceil_mode=True)
    assert torch.equal(PoolBeforeReLU()(images).relu(), expected)
