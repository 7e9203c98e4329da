"""The Triton kernels against torch's optimisers: interpreted on a CPU, and on a real GPU."""

import numpy as np
import pytest
import scipy.sparse
import torch

from wudabench.networks import autograd, optim
from wudabench.networks.autograd import defer_gradients
from wudabench.sparse_rows import DeviceSparse, SparseRows

pytest.importorskip("triton")
TOLERANCES = {"rtol": 1e-2, "atol": 3e-3}  # A GPU's products are in TF32.


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(optim, "MIN_FACTORED_LAYER_SIZE", 0)
    return torch.device(request.param)


@pytest.mark.parametrize("momentum", [None, 0.9])
@pytest.mark.parametrize(("height", "width", "batch_size"), [(70, 50, 12), (65, 129, 3), (5, 1, 1)])
@pytest.mark.slow
def test_factored_optimiser_steps_match_torch(momentum, height, width, batch_size, device):
    torch.manual_seed(0)
    matrix = scipy.sparse.random(20, height, 0.6, "csr", np.float32, rng=0)
    matrix = scipy.sparse.csr_matrix(matrix.multiply(np.arange(height) % 3 > 0), dtype=np.float32)
    sparse = DeviceSparse(matrix, device)
    initial_weights = 0.1 * torch.randn(3, 2, height, width, device=device)
    actual_weights, expected_weights = (
        [torch.nn.Parameter(weight.clone()) for weight in initial_weights] for _ in range(2)
    )
    gpu_optimiser = optim.GpuOptimiser(actual_weights, 0.02, momentum, 0 if momentum else 0.1)
    if momentum:
        torch_optimiser = torch.optim.SGD(expected_weights, 0.02, momentum)
    else:
        torch_optimiser = torch.optim.Adagrad(
            expected_weights, 0.02, initial_accumulator_value=0.1, eps=0
        )

    def take_step(optimiser, weights, linear, product, sparse_inputs, dense):
        """Step weights whose gradients have one factored term, two, and four plus a dense one."""
        _, second, third = weights
        dense = dense.clone().requires_grad_()
        outputs = [linear(sparse_inputs, weight) for weight in weights]
        outputs += [linear(dense, third), linear(-2 * dense, third), product(second, third), third]
        with defer_gradients(weights):
            sum(output.sin().sum() for output in outputs).div(batch_size).backward()
            optimiser.step()
        optimiser.zero_grad()
        return dense.grad, outputs[0]

    for _ in range(2):
        indices = torch.randint(20, (2, batch_size), device=device)
        dense = 0.3 * torch.randn(2, batch_size, height, device=device)
        products = autograd._multiply_inputs_on_gpu, autograd._GpuWeightProduct.apply
        actual = take_step(
            gpu_optimiser, actual_weights, *products, SparseRows(sparse, indices), dense
        )
        sparse_inputs = torch.from_numpy(matrix.toarray()).to(device)[indices]
        expected = take_step(
            torch_optimiser,
            expected_weights,
            torch.bmm,
            lambda a, b: a.mT @ b,
            sparse_inputs,
            dense,
        )
        torch.testing.assert_close(actual, expected, **TOLERANCES)
    assert all(autograd.supports_factored_grad(weight) for weight in actual_weights)
    changes = (
        (torch.stack(weights) - initial_weights) / 0.02
        for weights in (actual_weights, expected_weights)
    )
    tolerances = TOLERANCES if device.type == "cpu" else {"rtol": 0.02, "atol": 0.05}
    torch.testing.assert_close(*changes, **tolerances)
