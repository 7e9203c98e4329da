import numpy as np
import pytest
import scipy.sparse
import torch
from torch import nn

from tests.helpers import make_smoke_runs
from wudabench.networks.families import Networks
from wudabench.sparse_rows import SparseRows


def make_head_and_inputs(seed, class_count=3, **settings):
    settings = make_smoke_runs("bnet", **settings)[0].setup.settings
    head = Networks(settings, (40,), class_count, [f"{seed}/a", f"{seed}/b"]).head("F1")
    generator = np.random.default_rng(seed)
    matrix = scipy.sparse.random(30, 40, 0.3, "csr", np.float32, generator)
    return head, SparseRows(matrix, torch.from_numpy(generator.integers(30, size=(2, 9))))


def compute_gradients(head, logits, order):
    parameters = list(head.parameters())
    loss = logits.sin().sum()
    if order == 2:
        gradients = torch.autograd.grad(loss, parameters, create_graph=True)
        loss = sum(gradient.square().sum() for gradient in gradients)
    return torch.autograd.grad(loss, parameters)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("dropout", [0.2, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_fused_head_matches_its_layers(seed, dropout, order):
    head, inputs = make_head_and_inputs(seed, dropout=dropout)
    reference, _ = make_head_and_inputs(seed, dropout=dropout)
    actual, expected = head(inputs), nn.Sequential(*reference)(inputs)
    assert "Fused" in actual.grad_fn.name()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(head, actual, order),
        compute_gradients(reference, expected, order),
        rtol=1e-3,
        atol=1e-3,
    )
    assert torch.equal(head[3].stream.counter, reference[3].stream.counter)


def test_hook_on_a_fused_layer_is_called():
    head, inputs = make_head_and_inputs(0)
    shapes = []
    head[2].register_forward_hook(lambda layer, arguments, output: shapes.append(output.shape))
    head(inputs)
    assert shapes == [(2, 9, 8)]


def test_frozen_batch_norm_keeps_its_statistics():
    head, inputs = make_head_and_inputs(0)
    reference, _ = make_head_and_inputs(0)
    head[1].eval()
    reference[1].eval()
    assert torch.equal(head(inputs), nn.Sequential(*reference)(inputs))


def test_nan_weight_does_not_affect_other_runs():
    head, inputs = make_head_and_inputs(0)
    head[0].weight.data[0] = torch.nan
    assert head(inputs).isnan().flatten(1).any(dim=1).tolist() == [True, False]
