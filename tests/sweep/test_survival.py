"""Sweeps under process termination, concurrency, out-of-memory errors and a full disk."""

import errno
import os
import random
import signal
import sys
import time
from multiprocessing import get_context
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import CPU
from wudabench.cli import main
from wudabench.data.registry import attach_fingerprints
from wudabench.engine.cohort_training import RunDirectories, train_cohort
from wudabench.recipes.runs import expand_grid
from wudabench.store import ResultStore, get_status, read_results
from wudabench.sweep import worker
from wudabench.sweep.processes import run_workers
from wudabench.sweep.slurm import _partition_runs
from wudabench.sweep.worker import Job, Worker
from wudabench.utils.filesystem import WriteError

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
TASKS = ["books-dvd", "synd-mnist"]
METHODS = ["bnet", "co-atda", "tcl", "swallowtail"]
TIMEOUT_SECONDS = 120


def make_runs(tasks=TASKS, methods=METHODS, seed_count=3, **overrides):
    runs = expand_grid(tasks, methods, "smoke", ["S20"], range(seed_count), overrides)
    return attach_fingerprints(runs)[0]


def start_sweep(store_path, *extra_options):
    """Start `wudabench run` in a new process group. It is forked, to avoid importing torch."""

    def run_command():
        os.setsid()
        grid = [f"--tasks={TASKS}", f"--methods={METHODS}", "--noise=S20", "--seeds=3"]
        options = ["--profile=smoke", "--device=cpu", f"--store={store_path}", *extra_options]
        sys.exit(main(["run", *grid, *options]))

    process = get_context("fork").Process(target=run_command)
    process.start()
    return process


def read_outcomes(store_path):
    return {
        result.key: (result.status, result.accuracy, result.scores, result.curves)
        for result in read_results(store_path)
    }


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def list_live_processes(group_id):
    process_ids = []
    for process_id in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{process_id}/stat") as file:
                state, _, process_group = file.read().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(process_group) == group_id and state != "Z":
            process_ids.append(process_id)
    return process_ids


def run_worker(runs, store):
    Worker(Job(runs, store, get_status(runs, store).outdated_timestamps), CPU).train_all()
    return get_status(runs, store)


@pytest.mark.slow
def test_results_are_unchanged_by_twenty_sigkills(tmp_path, monkeypatch):
    options = ["--set=epochs=12", "--set=confidence=0.3", "--workers=2"]
    start_sweep(tmp_path / "uninterrupted", *options).join()
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    store_path = tmp_path / "interrupted"
    generator = random.Random(0)
    resume_count = 0

    def snapshot_files():
        return {
            (name, os.stat(directory).st_mtime_ns)
            for directory, _, names in os.walk(store_path)
            for name in names
            if name.endswith(("ckpt", "json"))
        }

    def has_new_files(snapshot):
        try:
            return bool(snapshot_files() - snapshot)
        except FileNotFoundError:
            return True

    for _ in range(20):
        snapshot = snapshot_files()
        process = start_sweep(store_path, *options)
        # The delay starts at the first new file, so the signal arrives in training at any speed.
        wait_until(lambda snapshot=snapshot: has_new_files(snapshot))
        time.sleep(generator.uniform(0, 0.06))
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        wait_until(lambda process=process: not list_live_processes(process.pid))
        assert process.exitcode == -signal.SIGKILL
        resume_count += any(store_path.glob("checkpoints/*/*.ckpt"))
    start_sweep(store_path, *options).join()
    assert resume_count >= 10
    assert len(read_outcomes(store_path)) == 24
    assert read_outcomes(store_path) == read_outcomes(tmp_path / "uninterrupted")
    assert not list(store_path.glob("checkpoints/*"))


@pytest.mark.slow
def test_concurrent_sweeps_train_each_run_once(tmp_path, monkeypatch):
    log_path = tmp_path / "trained"

    def log_and_train(runs, *arguments):
        with log_path.open("a") as file:
            file.write("".join(f"{run.key} {os.getpid()}\n" for run in runs))
        return train_cohort(runs, *arguments)

    monkeypatch.setattr(worker, "train_cohort", log_and_train)
    processes = [start_sweep(tmp_path / "store", "--workers=1") for _ in range(4)]
    for process in processes:
        process.join()
    trained_keys, process_ids = zip(*map(str.split, log_path.read_text().splitlines()))
    expected_keys = sorted(run.key for run in make_runs())
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(set(process_ids)) > 1
    assert sorted(trained_keys) == expected_keys
    assert sorted(read_outcomes(tmp_path / "store")) == expected_keys


@pytest.mark.parametrize(
    ("signal_number", "expected_exit_code"),
    [
        (signal.SIGINT, 128 + signal.SIGINT),
        (signal.SIGTERM, 128 + signal.SIGTERM),
        (signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_signal_to_command_terminates_all_workers(signal_number, expected_exit_code, tmp_path):
    process = start_sweep(tmp_path, "--set=epochs=100000", "--workers=2")
    wait_until(lambda: len(list(tmp_path.glob("checkpoints/*"))) == 2)
    assert len(list_live_processes(process.pid)) == 3
    os.kill(process.pid, signal_number)
    process.join()
    assert process.exitcode == expected_exit_code
    wait_until(lambda: not list_live_processes(process.pid))


@pytest.mark.parametrize("stop_fraction", [0.2, 0.7])
def test_cohort_resumes_from_checkpoint_in_either_stage(stop_fraction, tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CHECKPOINT_SECONDS", "0")
    runs = make_runs(["books-dvd"], ["co-atda"], epochs=12)
    directories = RunDirectories(tmp_path, tmp_path)

    def interrupt_training(fraction):
        if fraction > stop_fraction:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        train_cohort(runs, CPU, directories, interrupt_training)
    fractions = []
    actual = train_cohort(runs, CPU, directories, fractions.append)
    expected = train_cohort(runs, CPU)
    assert fractions[0] > stop_fraction
    assert [metrics.curves for metrics in actual] == [metrics.curves for metrics in expected]


def test_out_of_memory_error_reduces_cohort_size(tmp_path, monkeypatch):
    def train_at_most_two(runs, *arguments):
        if len(runs) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return train_cohort(runs, *arguments)

    monkeypatch.setattr(worker, "train_cohort", train_at_most_two)
    status = run_worker(make_runs(["books-dvd"], ["dan"], seed_count=7), ResultStore(tmp_path))
    assert len(status.done) == 7
    assert max(result.cohort_size for result in status.done) == 2


def test_crash_affects_only_its_run_and_is_retried(tmp_path, monkeypatch):
    def train_unless_seed_one(runs, *arguments):
        assert all(run.seed != 1 for run in runs), "injected fault"
        return train_cohort(runs, *arguments)

    runs = make_runs(["books-dvd"], ["dan"])
    with monkeypatch.context() as patch:
        patch.setattr(worker, "train_cohort", train_unless_seed_one)
        (failed_result,) = run_worker(runs, ResultStore(tmp_path)).failed
    assert failed_result.seed == 1
    assert failed_result.status == "crashed"
    assert "injected fault" in failed_result.error
    assert len(run_worker(runs, ResultStore(tmp_path)).done) == 3


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "key"', b"[]", b'{"format": 1}', b"\xff"])
def test_corrupt_result_is_reported_and_retrained(content, tmp_path, capfd):
    arguments = ["run", "--tasks=books-dvd", "--noise=S20", "--methods=dan", "--seed=0"]
    (run,) = make_runs(["books-dvd"], ["dan"], seed_count=1)
    store = ResultStore(tmp_path)
    store.get_result_path(run.key).write_bytes(content)
    assert main([*arguments, "--profile=smoke", f"--store={tmp_path}"]) == 0
    assert f"{run.key}.json is corrupt" in capfd.readouterr().err
    assert store.get(run.key).status == "done"


def test_full_disk_raises_write_error_and_leaves_no_partial_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    runs = make_runs(["books-dvd"], ["dan"])
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(WriteError, match=r"cannot write .*No space left"):
        run_worker(runs, ResultStore(tmp_path))
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".json", ".tmp")]


@pytest.mark.slow
def test_spawned_worker_matches_in_process_training(tmp_path, monkeypatch):
    """Workers are spawned instead of forked on macOS, and wherever a GPU is visible."""
    runs = make_runs(["books-dvd"], ["bnet"], seed_count=1)
    monkeypatch.setattr(
        "wudabench.sweep.isolation.sys", SimpleNamespace(platform="darwin", modules=sys.modules)
    )
    run_workers(Job(runs, ResultStore(tmp_path), {}), [CPU])
    assert ResultStore(tmp_path).get(runs[0].key).curves == train_cohort(runs, CPU)[0].curves


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00", b"no-such-key"])
def test_corrupt_cohort_key_list_is_ignored(content, tmp_path):
    runs = make_runs(["books-dvd"], ["dan"])
    store = ResultStore(tmp_path)
    (store.create_checkpoint_directory(runs[:2]) / "runs.txt").write_bytes(content)
    assert sorted(map(len, _partition_runs(runs, store, 3))) == [1, 1, 1]


def test_training_continues_when_sigterm_is_ignored():
    """submitit ignores SIGTERM and requeues on the next SIGUSR2. Lightning would exit with 0."""
    previous_handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        runs = make_runs(["books-dvd"], ["dan"], seed_count=1)
        (metrics,) = train_cohort(runs, CPU, None, lambda _: signal.raise_signal(signal.SIGTERM))
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    assert len(metrics.curves["accuracy"]) == 3
