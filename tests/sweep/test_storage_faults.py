"""Corrupt caches, conflicting results, edited outputs and file systems without `flock`."""

import errno
import os
import sys
import time
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace

from tests.helpers import CPU, make_smoke_runs
from wudabench.cli import main
from wudabench.data import spec
from wudabench.data.registry import DATASETS, attach_fingerprints
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.preprocessing import backbones
from wudabench.store import ResultStore, read_results
from wudabench.sweep.slurm import _get_log_directory
from wudabench.utils import filesystem

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.usefixtures("working_directory"),
]
GRID = ["--tasks=books-dvd", "--noise=S20", "--profile=smoke", "--workers=1"]


@pytest.fixture
def compute_features(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(backbones, "extract_features", lambda *_: np.arange(60.0).reshape(2, 30))
    texts = np.array(["a", "b"], object)
    return lambda: backbones.get_cached_features(texts, Mock(fingerprint="backbone"), None)


def corrupt_last_bytes(path):
    path.write_bytes(path.read_bytes()[:-100] + b"\1\0\0\0" * 25)


def test_corrupt_first_stage_is_trained_again(tmp_path):
    runs = make_smoke_runs("co-tcl")
    stage_directory = tmp_path / "stages"
    directories = RunDirectories(tmp_path, stage_directory)
    (expected,) = train_cohort(runs, CPU, directories)
    corrupt_last_bytes(next(stage_directory.iterdir()))
    assert train_cohort(runs, CPU, directories)[0].curves == expected.curves


def test_corrupt_features_are_computed_again(compute_features):
    expected = compute_features()
    corrupt_last_bytes(next(Path("features").glob("*.safetensors")))
    np.testing.assert_array_equal(compute_features(), expected)


def test_corrupt_generated_data_is_generated_again(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CACHE", str(tmp_path))
    dataset = DATASETS["toy-features-0"]
    expected = dataset.fingerprint()
    corrupt_last_bytes(dataset.cache_path)
    assert dataset.fingerprint() == expected


def test_complete_cache_is_read_without_writing(compute_features, monkeypatch):
    expected_features = compute_features()
    expected_fingerprint = DATASETS["toy-features-0"].fingerprint()
    raise_read_only = Mock(side_effect=OSError(errno.EROFS, "Read-only file system"))
    for module, name in ((filesystem, "acquire_lock"), (spec, "write_atomically")):
        monkeypatch.setattr(module, name, raise_read_only)
    np.testing.assert_array_equal(compute_features(), expected_features)
    assert DATASETS["toy-features-0"].fingerprint() == expected_fingerprint


def test_merge_reports_conflict_and_keeps_stored_result(capfd):
    assert main(["run", *GRID, "--methods=dan", "--store=store"]) == 0
    first, second = read_results(Path("store"))
    ResultStore(Path("incoming")).merge([replace(first, accuracy=12.5), second])
    capfd.readouterr()
    assert main(["merge", "incoming", "--store=store"]) == 0
    (message,) = capfd.readouterr().err.splitlines()
    assert first.key in message
    assert "12.5" in message
    assert ResultStore(Path("store")).get(first.key) == first


@pytest.mark.parametrize("other_method", [None, "dann"])
def test_prune_with_empty_or_wrong_store_preserves_archive(other_method, capfd):
    assert main(["run", *GRID, "--methods=dan", "--store=store"]) == 0
    assert main(["results", "--store=store", "--archive=runs.jsonl.gz"]) == 0
    Path("other").mkdir()
    if other_method:
        assert main(["run", *GRID, f"--methods={other_method}", "--store=other"]) == 0
    assert main(["results", "--store=other", "--archive=runs.jsonl.gz", "--prune"]) == 2
    assert "would drop 2 of the 2 runs" in capfd.readouterr().err
    assert len(read_results(Path("runs.jsonl.gz"))) == 2


@pytest.mark.parametrize("extension", ["md", "tex", "csv"])
def test_edited_output_is_not_replaced(extension, capfd):
    command = ["table", "grid", *GRID, "--methods=dan"]
    assert main(command) == 0
    assert main([*command, "--seeds=1"]) == 0
    path = Path(f"results/smoke/grid.{extension}")
    edited = path.read_text() + "an edit\n"
    path.write_text(edited)
    assert main(command) == 2
    assert f"{path} has been edited" in capfd.readouterr().err
    assert path.read_text() == edited


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_claim_of_a_dead_host_expires_without_flock(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOSYS, "no flock")))
    monkeypatch.setattr(filesystem, "LEASE_SECONDS", 0.5)
    runs, _ = attach_fingerprints(make_smoke_runs("dan"))
    store = ResultStore(tmp_path)

    def claim_and_exit():
        monkeypatch.setattr("socket.gethostname", lambda: "another-host")
        with store.claim(runs, 1) as claimed:
            os._exit(len(claimed))

    process = get_context("fork").Process(target=claim_and_exit)
    process.start()
    process.join()
    assert process.exitcode == 1
    deadline = time.monotonic() + 30
    claimed = []
    while not claimed and time.monotonic() < deadline:
        with store.claim(runs, 1) as claimed:
            time.sleep(0.05)
    assert claimed == runs


def test_slurm_log_path_avoids_percent_sign_of_store_path(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CACHE", str(tmp_path / "cache"))
    directory = _get_log_directory(ResultStore(tmp_path / "20%job"))
    assert "%" not in str(directory)
    assert directory.resolve() == tmp_path / "20%job/slurm"
