"""GPU training, on the fake CUDA device by default and on a real one with `pytest -m gpu`."""

import gc
import weakref
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch

from tests.helpers import CPU, make_smoke_runs
from wudabench.data.cohorts import load_cohort
from wudabench.data.feature_store import FeatureStore
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.engine.fake_cuda import use_fake_cuda
from wudabench.engine.trainer import fit_method
from wudabench.methods.building import build_method
from wudabench.recipes.methods import get_built_in_methods
from wudabench.sweep.estimates import time_iteration

# The remember rate, the batch sizes and the pseudo-labels all change between epochs.
VARYING_SETTINGS = {
    "tau": 0.5,
    "tau_t": 0.4,
    "ramp_epochs": 1,
    "confidence": 0.0,
    "epochs": 2,
    "iterations": 5,
}
EXAMPLE = str(Path(__file__).parents[2] / "examples/ordinary_dann.yaml")
PLAIN_METHODS = ["shot", "gearnet"]
CASES = [(name, "books-dvd") for name in get_built_in_methods() if name not in PLAIN_METHODS]
CASES += [(name, "synd-mnist") for name in ("bnet", "dan", "tcl", "co-teaching", "swallowtail")]
CASES += [(name, "bing-sun") for name in ("bnet", "dann", "swallowtail", "linear", "cdan")]


def train_and_get_state(runs, device, capture=True):
    data, _ = load_cohort(runs)
    method = build_method(runs[0].setup, data)
    method.capturable &= capture
    fit_method(method, data, device)
    state = method.state_dict() | {"selections": method.selections}
    return {name: tensor.cpu() for name, tensor in state.items()}


@pytest.mark.parametrize(("name", "task"), CASES)
@pytest.mark.slow
def test_graph_replay_matches_eager_training(name, task, gpu):
    runs = make_smoke_runs(name, task, seeds=(0, 1), **VARYING_SETTINGS)
    replayed = train_and_get_state(runs, gpu)
    eager = train_and_get_state(runs, gpu, capture=False)
    torch.testing.assert_close(replayed, eager, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("optimiser", ["sgd", "adagrad", "adam"])
def test_gpu_scores_match_cpu_scores(optimiser, gpu):
    runs = make_smoke_runs("co-atda", seeds=(0, 1), optimiser=optimiser, **VARYING_SETTINGS)
    for gpu_metrics, cpu_metrics in zip(train_cohort(runs, gpu), train_cohort(runs, CPU)):
        assert gpu_metrics.curves["accuracy"] == pytest.approx(
            cpu_metrics.curves["accuracy"], abs=3
        )
        assert gpu_metrics.scores == pytest.approx(cpu_metrics.scores, rel=0.1)


def test_cohort_resumes_from_its_checkpoint(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    runs = make_smoke_runs("bnet", **VARYING_SETTINGS)
    directories = RunDirectories(tmp_path, tmp_path)
    fractions = []
    (expected,) = train_cohort(runs, gpu, directories)
    (resumed,) = train_cohort(runs, gpu, directories, fractions.append)
    assert fractions == [1]
    assert resumed.scores == pytest.approx(expected.scores, abs=1e-3)


@pytest.mark.parametrize("name", [EXAMPLE, *PLAIN_METHODS], ids=lambda name: Path(name).stem)
@pytest.mark.parametrize("task", ["books-dvd", "synd-mnist"])
def test_plain_module_trains_resumes_and_is_saved(name, task, gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    runs = make_smoke_runs(name, task)
    directories = RunDirectories(tmp_path, tmp_path, [tmp_path / "saved"])
    fractions = []
    (expected,) = train_cohort(runs, gpu, directories)
    (resumed,) = train_cohort(runs, gpu, directories, fractions.append)
    assert fractions[0] > 2 / 3
    assert resumed.scores == pytest.approx(expected.scores, abs=1e-3)
    assert (tmp_path / "saved").exists()


def test_large_sparse_matrix_is_not_densified(gpu):
    """As a dense matrix it would need 4 TB."""
    rng = np.random.default_rng(0)
    size = 10**6
    coordinates = rng.integers(5, size=40), rng.integers(size, size=40)
    matrix = scipy.sparse.csr_matrix((rng.random(40), coordinates), (size, size), np.float32)
    feature_store = FeatureStore([matrix])
    indices = torch.tensor([[4, 0, size - 1], [2, 2, 1]])
    feature_store.move_to(gpu)
    actual = feature_store.gather(indices.to(gpu), None).dense().cpu().flatten(0, 1).numpy()
    np.testing.assert_array_equal(actual, matrix[indices.flatten().numpy()].toarray())


def test_sparse_training_matches_dense_training(gpu, monkeypatch):
    runs = make_smoke_runs("bnet", seeds=(0, 1), **VARYING_SETTINGS)
    dense = train_and_get_state(runs, gpu)
    monkeypatch.setattr("wudabench.sparse_rows.MAX_DENSE_CELLS", 0)
    torch.testing.assert_close(train_and_get_state(runs, gpu), dense, rtol=1e-3, atol=1e-4)


def test_timing_trial_frees_its_graphs_without_garbage_collection(gpu, monkeypatch):
    graphs = []

    class TrackedGraph(torch.cuda.CUDAGraph):
        def replay(self):
            graphs.append(weakref.ref(self))
            super().replay()

    runs = make_smoke_runs("dan")
    data, _ = load_cohort(runs)
    gc.disable()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "CUDAGraph", TrackedGraph)
            time_iteration(build_method(runs[0].setup, data), data, gpu, 2)
        assert graphs
        assert not any(graph() for graph in graphs)
    finally:
        gc.enable()


@pytest.mark.parametrize("user_precision", ["none", "tf32"])
def test_tf32_is_enabled_during_training_and_restored_afterwards(user_precision, gpu):
    matmul = torch.backends.cuda.matmul
    precisions = set()
    runs = make_smoke_runs("dan")
    matmul.fp32_precision = user_precision
    try:
        train_cohort(runs, gpu, report=lambda fraction: precisions.add(matmul.fp32_precision))
        train_cohort(runs, CPU)
        assert precisions == {"tf32"}
        assert matmul.fp32_precision == user_precision
    finally:
        matmul.fp32_precision = "none"


def test_second_gpu_captures_on_a_separate_stream():
    runs = make_smoke_runs("dan", **VARYING_SETTINGS)
    with use_fake_cuda(2) as kernels:
        first, second = (
            train_and_get_state(runs, torch.device("cuda", index)) for index in range(2)
        )
    assert kernels.capture_count == 4
    torch.testing.assert_close(first, second, rtol=0, atol=0)
