"""A plain LightningModule trains as Lightning documents, with all the features of built-ins."""

import os
import sys
from copy import deepcopy
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import wudabench
from tests.helpers import CPU, make_smoke_runs, parse_csv_rows, write_class_recipe
from wudabench.cli import main
from wudabench.data.cohorts import load_cohort
from wudabench.data.datamodule import DomainBatchLoader
from wudabench.data.splits import load_splits
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.engine.devices import assign_gpus
from wudabench.engine.trainer import ProgressTimer
from wudabench.methods.building import build_adapter, build_method
from wudabench.store import read_results
from wudabench.sweep.wandb import _get_curve_points
from wudabench.utils.seeding import seed_global_generators

pytestmark = pytest.mark.usefixtures("working_directory")
MODULES_PATH = Path(__file__).with_name("plain_modules.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


write_recipe = partial(write_class_recipe, MODULES_PATH)


def take_step(optimiser, loss, max_norm=None):
    optimiser.zero_grad()
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], max_norm)
    optimiser.step()


def compute_source_loss(network, batch):
    return F.cross_entropy(network(batch.source.inputs), batch.source.labels)


# Reference loops. Each takes a network, (epoch, batch) pairs and the module that the network comes
# from, and yields after every step.


def train_mean_teacher(network, batches, _):
    teacher = deepcopy(network)
    optimiser = torch.optim.SGD(network.parameters(), 0.1, 0.9)
    for step_count, (epoch, batch) in enumerate(batches, 1):
        optimiser.param_groups[0]["lr"] = 0.1 * 0.5**epoch
        noisy = batch.target.inputs + 0.1 * torch.randn_like(batch.target.inputs)
        consistency = F.mse_loss(network(noisy), teacher(batch.target.inputs).detach())
        take_step(optimiser, compute_source_loss(network, batch) + consistency)
        for average, current in zip(teacher.parameters(), network.parameters()):
            average.data.lerp_(current.data, 1 / (1 + step_count))
        yield


def train_two_optimisers(network, batches, module):
    critic = module.critic
    encoder, classifier = network
    main_optimiser = torch.optim.Adagrad(network.parameters(), 0.1)
    critic_optimiser = torch.optim.RMSprop(critic.parameters())
    for _, batch in batches:
        source, target = encoder(batch.source.inputs), encoder(batch.target.inputs)
        take_step(critic_optimiser, critic(target.detach()).mean() - critic(source.detach()).mean())
        loss = F.cross_entropy(classifier(source), batch.source.labels)
        take_step(main_optimiser, loss - critic(target).mean(), max_norm=0.1)
        yield


def train_gradient_penalty(network, batches, _):
    optimiser = torch.optim.SGD(network.parameters(), 0.1, 0.9)
    for _, batch in batches:
        loss = compute_source_loss(network, batch)
        gradients = torch.autograd.grad(loss, list(network.parameters()), create_graph=True)
        take_step(
            optimiser, loss + sum(gradient.square().sum() for gradient in gradients), max_norm=0.5
        )
        yield


def train_sample_memory(network, batches, module):
    optimiser = torch.optim.SGD(network.parameters(), 0.1, 0.9)
    memory = torch.zeros_like(module.memory)
    for _, batch in batches:
        probabilities = network(batch.target.inputs).softmax(1)
        indices = batch.target.rows
        memory[indices] = 0.7 * memory[indices] + 0.3 * probabilities.detach()
        loss = compute_source_loss(network, batch) - (probabilities * memory[indices]).sum(1).mean()
        take_step(optimiser, loss)
        yield


def train_frozen_trunk(network, batches, _):
    optimiser = torch.optim.SGD(network[1].parameters(), 0.1, 0.9)
    for _, batch in batches:
        take_step(optimiser, compute_source_loss(network, batch))
        yield


REFERENCE_LOOPS = {
    "MeanTeacher": train_mean_teacher,
    "TwoOptimisers": train_two_optimisers,
    "GradientPenalty": train_gradient_penalty,
    "SampleMemory": train_sample_memory,
    "FrozenTrunk": train_frozen_trunk,
}


def copy_state(module):
    return deepcopy(nn.Sequential(module.encoder, module.classifier).state_dict())


@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist"])
@pytest.mark.parametrize("class_name", REFERENCE_LOOPS)
def test_module_matches_a_pytorch_loop_at_every_step(class_name, task, monkeypatch):
    """This includes the batch-norm statistics, which scoring between epochs must not change."""
    clipping = "trainer: {gradient_clip_val: 0.5}" if class_name == "GradientPenalty" else ""
    (run,) = make_smoke_runs(write_recipe(class_name, clipping), task)
    actual = []

    def record_state(callback, trainer, module, *arguments):
        actual.append(copy_state(module))

    monkeypatch.setattr(ProgressTimer, "on_train_batch_end", record_state)
    train_cohort([run], CPU)

    data, _ = load_cohort([run])
    data.move_to(CPU)
    reference = build_method(run.setup, data)
    batches = (
        (epoch, batch)
        for epoch in range(3)
        for batch in DomainBatchLoader(data, lambda epoch=epoch: epoch)
    )
    with seed_global_generators(run.random_key, "training"):
        network = nn.Sequential(reference.encoder, reference.classifier)
        expected = [
            copy_state(reference) for _ in REFERENCE_LOOPS[class_name](network, batches, reference)
        ]
    assert len(actual) == 3 * run.setup.settings.iterations
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist", "bing-sun"])
def test_module_gets_torch_layers_and_the_weights_and_batches_of_built_in_methods(task):
    (plain_run,) = make_smoke_runs(write_recipe("Plain"), task)
    (batched_run,) = make_smoke_runs("source-only", task)
    data, _ = load_cohort([plain_run])
    data.move_to(CPU)
    adapter = build_adapter(plain_run.setup, data)
    batched = build_method(batched_run.setup, data)
    batched.data = data
    _, *layers = adapter.module.modules()
    assert all(type(layer).__module__.startswith("torch.nn") for layer in layers)
    torch.testing.assert_close(adapter.predict(data.target.rows), batched.predict(data.target.rows))
    batch = next(iter(DomainBatchLoader(data, lambda: 0)))
    indices, labels, _ = batched.draw_epoch()[0][0, :, 0]
    positions = [batch.source.rows, batch.target.rows + data.target.rows[0, 0]]
    assert torch.equal(torch.cat(positions), indices)
    assert torch.equal(batch.source.labels, labels.chunk(2)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("class_name", [*REFERENCE_LOOPS, "Unserialisable"])
def test_terminated_run_ends_with_the_same_results_and_weights(class_name, tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    runs = make_smoke_runs(write_recipe(class_name), epochs=4)
    saved_run_path = tmp_path / "saved"
    directories = RunDirectories(tmp_path, tmp_path, [saved_run_path])

    def exit_midway(fraction):
        if fraction > 0.6:
            os._exit(9)

    arguments = (runs, CPU, directories, exit_midway)
    process = get_context("fork").Process(target=train_cohort, args=arguments)
    process.start()
    process.join()
    fractions = []
    (resumed,) = train_cohort(runs, CPU, directories, fractions.append)
    resumed_weights = load_file(saved_run_path)
    new_directories = RunDirectories(tmp_path / "new", tmp_path, [saved_run_path])
    (expected,) = train_cohort(runs, CPU, new_directories)
    used_checkpoint = fractions[0] > 0.5
    assert used_checkpoint == (class_name != "Unserialisable")
    assert resumed.curves == expected.curves
    assert resumed.scores == expected.scores
    torch.testing.assert_close(resumed_weights, load_file(saved_run_path), rtol=0, atol=0)


def run_sweep(method, *options, task="books-dvd"):
    grid = [f"--tasks={task}", "--noise=S20", "--profile=smoke", "--store=store"]
    return main(["run", *grid, f"--methods={method}", *options])


def test_logged_values_are_stored_plotted_and_sent_to_wandb():
    grid = ["--tasks=books-dvd", f"--methods={write_recipe('MeanTeacher')}", "--profile=smoke"]
    assert main(["table", "grid", *grid, "--store=store"]) == 0
    result, *_ = read_results(Path("store"))
    assert result.curves["logged/steps"] == [5, 10, 15]
    assert min(result.curves["logged/consistency"]) > 0
    assert sum(name.startswith("logged/") for name in result.curves) == 2
    assert _get_curve_points([result], 1, "")[f"seed{result.seed}/logged/steps"] == 10
    assert Path("results/smoke/diagnostics-logged-MeanTeacher.png").exists()


def test_run_neither_depends_on_nor_changes_the_global_seed(monkeypatch):
    runs = make_smoke_runs(write_recipe("MeanTeacher"))
    (expected,) = train_cohort(runs, CPU)
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    state_before = torch.manual_seed(7).get_state()
    assert train_cohort(runs, CPU)[0].curves == expected.curves
    assert torch.equal(torch.get_rng_state(), state_before)


def test_scores_are_absent_from_callback_metrics():
    assert run_sweep(write_recipe("ReadsMetrics"), "--seeds=1") == 0


def test_error_in_user_code_prints_its_traceback_once(capfd):
    assert run_sweep(write_recipe("Faulty")) == 1
    stderr = capfd.readouterr().err
    assert stderr.count("Traceback") == 1
    assert "return batch.source.inputs.missing_attribute" in stderr
    with pytest.raises(AttributeError, match="missing_attribute"):
        run_sweep(write_recipe("Faulty"), "--debug")


def test_debug_trains_one_run_in_process_even_if_it_is_stored(monkeypatch, capfd):
    assert run_sweep(write_recipe("Plain")) == 0
    steps = []
    monkeypatch.setattr(ProgressTimer, "on_train_batch_end", lambda *arguments: steps.append(1))
    capfd.readouterr()
    assert run_sweep(f"dan,{write_recipe('Plain')}", "--debug") == 0
    assert len(steps) == 15
    assert [row["method"] for row in parse_csv_rows(capfd.readouterr().out)] == ["Plain"]


@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist"])
@pytest.mark.parametrize("method", ["bnet", str(EXAMPLES / "entropy.yaml")])
def test_saved_run_reproduces_its_stored_accuracy(method, task):
    assert run_sweep(method, "--seeds=1", task=task) == 0
    with pytest.raises(ValueError, match="--keep"):
        wudabench.load_run("store", seed=0)
    assert run_sweep(method, "--keep", "--workers=1", task=task) == 0
    test_split = load_splits(make_smoke_runs(method, task)[0]).test
    for result in read_results(Path("store")):
        saved_run = wudabench.load_run("store", task=task, seed=result.seed)
        assert 100 * np.mean(saved_run.predictions == test_split.y) == pytest.approx(
            result.accuracy
        )
        recomputed = saved_run.network(method).probabilities(test_split.x)
        np.testing.assert_allclose(recomputed, saved_run.probabilities, atol=1e-5)


def test_module_works_as_either_stage_and_in_the_estimator():
    Path("two_stage.yaml").write_text(f"extends: atda\nfirst_stage: {write_recipe('Plain')}")
    assert run_sweep("two_stage.yaml") == 0
    assert run_sweep(write_recipe("Plain", "first_stage: co-teaching"), "--dry-run") == 0
    x = np.random.default_rng(0).normal(size=(60, 3))
    method = write_recipe("SampleMemory")
    model = wudabench.WudaClassifier(method, {"epochs": 2}).fit(x, x[:, 0] > 0)
    model.save("model")
    assert np.mean(wudabench.WudaClassifier.load("model", method).predict(x) == (x[:, 0] > 0)) > 0.9


def test_workers_per_gpu_are_limited_by_the_default_and_the_core_count(monkeypatch):
    monkeypatch.setattr("wudabench.engine.devices.cpu_count", lambda: 6)
    assert assign_gpus([0], None) == [0] * 4
    assert assign_gpus([0, 1], None) == [0, 1] * 3


def test_entropy_example_is_short_and_does_not_import_wudabench():
    text = (EXAMPLES / "entropy.py").read_text()
    assert len(text.splitlines()) < 40
    assert "wudabench" not in text
