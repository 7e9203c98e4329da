"""GPUs that are present but unusable, or that fail in the middle of a sweep."""

import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import CPU, make_smoke_runs
from wudabench.cli import main
from wudabench.data.registry import attach_fingerprints
from wudabench.engine.cohort_training import train_cohort
from wudabench.engine.devices import find_devices
from wudabench.store import ResultStore
from wudabench.sweep import processes, worker
from wudabench.sweep.runner import run_locally

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
RUN_ARGUMENTS = ["run", "--tasks=books-dvd", "--noise=S20", "--methods=dan", "--profile=smoke"]
DRIVER_ERROR = "The NVIDIA driver on your system is too old (found version 11040)"


@pytest.fixture
def old_driver(monkeypatch):
    """Simulate a GPU that torch detects, but on which initialising CUDA fails."""

    def raise_driver_error(*arguments):
        raise RuntimeError(DRIVER_ERROR)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("_lazy_init", "set_device", "get_rng_state_all"):
        monkeypatch.setattr(torch.cuda, name, raise_driver_error)
    monkeypatch.setattr(torch.accelerator, "current_stream", raise_driver_error)


@pytest.mark.parametrize("optimiser", ["adam", "sgd"])
def test_cpu_training_works_when_the_gpu_is_unusable(optimiser, old_driver):
    assert find_devices("cpu", 1) == [CPU]
    assert not train_cohort(make_smoke_runs("dan", optimiser=optimiser), CPU)[0].diverged
    assert torch.cuda.is_available()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.mark.parametrize("options", [[], ["--dry-run"]])
def test_unusable_gpu_error_gives_the_cause_and_suggests_the_cpu(
    options, old_driver, tmp_path, monkeypatch, capfd
):
    monkeypatch.setattr(processes, "get_start_method", lambda: "fork")  # Inherits the mocks.
    assert main([*RUN_ARGUMENTS, f"--store={tmp_path}", *options]) == 2
    message = capfd.readouterr().err
    assert DRIVER_ERROR in message
    assert "--device cpu" in message
    assert "Traceback" not in message
    assert not ResultStore(tmp_path).list_results()
    assert main([*RUN_ARGUMENTS, f"--store={tmp_path}", *options, "--device=cpu"]) == 0


def test_workers_are_spawned_when_a_gpu_is_visible(old_driver):
    assert processes.get_start_method() == "spawn"


def test_cuda_is_hidden_from_tests_that_fork():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize(
    ("faulty_seeds", "crashed_seeds"), [({5}, {5}), (set(range(40)), set(range(40)))]
)
def test_worker_is_replaced_after_losing_its_gpu(
    faulty_seeds, crashed_seeds, tmp_path, monkeypatch
):
    device_failures = []

    def train_or_lose_device(runs, *arguments):
        is_faulty = runs[0].setup.method.name == "dan" and faulty_seeds & {run.seed for run in runs}
        if device_failures or is_faulty:
            device_failures.append(True)
            with (tmp_path / "failure_marks").open("a") as file:
                file.write("x")
            raise RuntimeError("CUDA error: device-side assert triggered")
        return train_cohort(runs, *arguments)

    monkeypatch.setattr(worker, "train_cohort", train_or_lose_device)
    monkeypatch.setattr(worker, "is_device_lost", lambda device: bool(device_failures))
    runs = make_smoke_runs("dan", seeds=range(40), epochs=1) + make_smoke_runs("dann", epochs=1)
    status = run_locally(attach_fingerprints(runs)[0], ResultStore(tmp_path), "cpu", workers=1)
    assert {result.seed for result in status.failed} == crashed_seeds
    assert all("device-side assert" in result.error for result in status.failed)
    assert len(status.done) == 41 - len(crashed_seeds)
    assert not list(tmp_path.glob("checkpoints/*"))
    assert len((tmp_path / "failure_marks").read_text()) < 20


@pytest.mark.gpu
def test_sweep_continues_after_a_real_device_side_assert(tmp_path):
    (tmp_path / "faulty.py").write_text(
        "from wudabench.methods.single_network import SingleNetwork\n"
        "class Faulty(SingleNetwork):\n"
        "    def loss(self, features, logits, batch):\n"
        "        return logits.gather(-1, batch.rows[..., None] + 9).sum((1, 2))\n"
    )
    (tmp_path / "faulty.yaml").write_text("class_path: faulty.py:Faulty")
    options = [f"--methods={tmp_path / 'faulty.yaml'},dan", "--seeds=1", f"--store={tmp_path}"]
    subprocess.run([sys.executable, "-m", "wudabench", *RUN_ARGUMENTS, *options, "--device=cuda:0"])
    statuses = {result.method: result.status for result in ResultStore(tmp_path).list_results()}
    assert statuses == {"faulty": "crashed", "dan": "done"}
