"""The optimisers' schedule, weight decay and backbone rate, against a loop on `torch.optim`."""

import math
from copy import deepcopy

import pytest
import torch
from torch import nn

from wudabench.engine.fake_cuda import use_fake_cuda
from wudabench.networks.optim import make_optimiser, make_torch_optimiser
from wudabench.networks.pretrained import FineTunedBody
from wudabench.recipes.settings import make_settings

STEP_COUNT = 6
RATE = 0.05
DECAY = 0.1
REFERENCES = {
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=DECAY),
    "adagrad": lambda groups: torch.optim.Adagrad(
        groups, initial_accumulator_value=0.1, eps=0, weight_decay=DECAY
    ),
    "adam": lambda groups: torch.optim.Adam(groups, weight_decay=DECAY),
    "adamw": lambda groups: torch.optim.AdamW(groups, weight_decay=DECAY),
}
FACTORS = {
    "inverse": lambda step: (1 + 0.001 * step * 20_000 / STEP_COUNT) ** -0.75,
    "cosine": lambda step: (1 + math.cos(math.pi * step / STEP_COUNT)) / 2,
}


def make_test_settings(**overrides):
    values = {"learning_rate": RATE, "weight_decay": DECAY, "nesterov": True, "epochs": 2}
    values |= {"iterations": STEP_COUNT // 2, "finetune": True, "backbone": "unused"}
    return make_settings(values | overrides)


def make_network(settings):
    torch.manual_seed(0)
    network = nn.Sequential(FineTunedBody(nn.Conv2d(3, 4, 3), settings), nn.Conv2d(4, 2, 1))
    return deepcopy(network)  # A copy, as of a teacher network, must keep the lower rate.


def take_step(network, optimiser, images):
    optimiser.zero_grad()
    network(images).square().mean().backward()
    optimiser.step()


def train_reference(settings, images):
    body, head = network = make_network(settings)
    groups = [
        {"params": body.parameters(), "lr": RATE / 10},
        {"params": head.parameters(), "lr": RATE},
    ]
    optimiser = REFERENCES[settings.optimiser](groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimiser, FACTORS[settings.schedule])
    for _ in range(STEP_COUNT):
        take_step(network, optimiser, images)
        scheduler.step()
    return network.state_dict()


@pytest.fixture
def images():
    return torch.randn(5, 3, 6, 6, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("factory", [make_optimiser, make_torch_optimiser])
@pytest.mark.parametrize("schedule", FACTORS)
@pytest.mark.parametrize("name", REFERENCES)
def test_optimiser_matches_torch_across_a_checkpoint(name, schedule, factory, images):
    settings = make_test_settings(optimiser=name, schedule=schedule)
    network = make_network(settings)
    optimiser = factory(network.parameters(), settings)
    for step in range(STEP_COUNT):
        if step == 2:
            state = deepcopy(optimiser.state_dict())
            optimiser = factory(network.parameters(), settings)
            optimiser.load_state_dict(state)
        take_step(network, optimiser, images)
    torch.testing.assert_close(network.state_dict(), train_reference(settings, images))


@pytest.mark.parametrize("name", REFERENCES)
def test_replayed_graph_follows_the_schedule(name, images):
    settings = make_test_settings(optimiser=name, schedule="inverse")
    expected = train_reference(settings, images)
    with use_fake_cuda():
        network, images = make_network(settings).to("cuda"), images.to("cuda")
        step_count = torch.zeros(1, device="cuda")
        optimiser = make_optimiser(network.parameters(), settings, lambda: step_count / STEP_COUNT)

        def run_iteration():
            take_step(network, optimiser, images)
            step_count.add_(1)

        run_iteration()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run_iteration()
        for _ in range(STEP_COUNT - 1):
            graph.replay()
        actual = {key: value.cpu() for key, value in network.state_dict().items()}
    torch.testing.assert_close(actual, expected)


def test_schedule_multiplies_a_changed_learning_rate():
    settings = make_test_settings(schedule="cosine", nesterov=False, weight_decay=0)
    weight = nn.Parameter(torch.zeros(1))
    optimiser = make_optimiser([weight], settings, lambda: 0.5)
    optimiser.param_groups[0]["lr"] = 3.0
    weight.grad = torch.ones(1)
    optimiser.step()
    assert weight.item() == pytest.approx(-1.5)
    assert optimiser.param_groups[0]["lr"] == 3.0


def test_parameter_group_keeps_its_own_learning_rate():
    settings = make_test_settings()
    first, second = make_network(settings), make_network(settings)
    groups = [{"params": first.parameters()}, {"params": second.parameters(), "lr": 1.0}]
    optimiser = make_torch_optimiser(groups, settings)
    rates = [(group["lr"], len(group["params"])) for group in optimiser.param_groups]
    assert rates == [(pytest.approx(RATE / 10), 2), (RATE, 2), (1.0, 4)]
