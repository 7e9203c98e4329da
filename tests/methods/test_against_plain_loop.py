"""Every method, step by step, against benchmarks/plain.py on the same batches and dropout masks."""

import pytest
import torch
from torch import nn

from benchmarks import plain
from tests.helpers import CPU, make_smoke_runs
from wudabench.data.cohorts import load_cohort
from wudabench.engine.trainer import fit_method
from wudabench.methods.building import build_method
from wudabench.networks.layers import BatchNorm, Dropout, Linear, PerRun
from wudabench.sparse_rows import densify

METHODS = ["source-only", "dan", "dann", "tcl", "atda", "bnet", "co-teaching"]
VARIANTS = ["bnet-no-c", "bnet-s", "bnet-t", "bnet-st", "bnet-m", "dcp-d", "dcp-m", "bnet-released"]
CASES = [(name, task) for name in METHODS for task in ("books-dvd", "synd-mnist", "bing-sun")]
CASES += [(name, "books-dvd") for name in [*VARIANTS, "atda-tcs", "target-supervised"]]
RUN_INDEX = 1  # The second run of a cohort of two.


def get_run_weights(module):
    """Return one run's weights in `module`, in the order and layout of `torch.nn` layers."""
    if isinstance(module, PerRun):
        return list(module[RUN_INDEX].parameters())
    if isinstance(module, Linear):
        return [module.weight[RUN_INDEX].T, module.bias[RUN_INDEX, 0]]
    if isinstance(module, BatchNorm):
        return [module.scale[RUN_INDEX, 0], module.shift[RUN_INDEX, 0]]
    return [weight for child in module.children() for weight in get_run_weights(child)]


def record_steps(method):
    """Return two lists that training `method` fills with one run's batches and dropout masks."""
    steps, masks = [], []
    update = method.update

    def record_mask(layer, inputs):
        if layer.training:
            counter = layer.stream.counter.clone()
            masks.append(layer.forward(torch.ones_like(inputs[0]))[RUN_INDEX] != 0)
            layer.stream.counter.copy_(counter)

    def record_and_update(*batches):
        run_batches = [
            (densify(batch.inputs)[RUN_INDEX], batch.labels[RUN_INDEX], batch.is_source[RUN_INDEX])
            for batch in batches
        ]
        steps.append((method.current_epoch, run_batches))
        update(*batches)

    for layer in method.modules():
        if isinstance(layer, Dropout):
            layer.register_forward_pre_hook(record_mask)
    method.update = record_and_update
    return steps, masks


@pytest.mark.parametrize(("name", "task"), CASES)
def test_steps_match_a_plain_loop(name, task):
    epochs = 9 if name == "co-teaching" else 3
    settings = {"tau": 0.4, "tau_t": 0.3, "ramp_epochs": 2, "confidence": 0.0, "epochs": epochs}
    if name != "bnet-no-c":
        settings["penalty_weight"] = 0.05
    runs = make_smoke_runs(name, task, seeds=(0, 1), iterations=3, **settings)
    setup = runs[0].setup
    data, _ = load_cohort(runs)
    method = build_method(setup, data)
    model = plain.make_model(
        setup.method, setup.settings, data.feature_store.input_shape, data.classes
    )
    initial = [weight.detach().clone() for weight in get_run_weights(method)]
    for parameter, weight in zip(model.parameters(), initial, strict=True):
        parameter.data.copy_(weight)

    steps, masks = record_steps(method)
    fit_method(method, data, CPU)

    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.forward = lambda x, p=layer.p: x * masks.pop(0) / (1 - p)
    model.start()
    assert len(steps) == 9
    for index, (epoch, batches) in enumerate(steps):
        model.step(epoch, index / len(steps), *batches)

    assert not masks
    actual, expected, initial = (
        torch.cat([weight.flatten() for weight in weights])
        for weights in (get_run_weights(method), model.parameters(), initial)
    )
    assert (actual - initial).abs().max() > 1e-3
    if data.feature_store.holds_images:  # Rounding can change the branch of a max-pool or ReLU.
        assert (actual - expected).norm() < 0.02 * (actual - initial).norm()
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-6)
