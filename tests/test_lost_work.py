"""No command, process termination or full disk destroys existing files."""

import os
import random
import resource
import sys
import time
from multiprocessing import get_context
from pathlib import Path

import msgspec
import pytest

from tests.estimator.test_fit import fit  # noqa: F401
from wudabench.cli import main
from wudabench.cli.fit import OUTPUT_FILES
from wudabench.estimator import outputs
from wudabench.store import ResultStore, add_to_archive, read_results
from wudabench.utils.filesystem import resolve_current_file

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
PUBLISHED_RESULTS = read_results(Path(__file__).parents[1] / "reports/runs.jsonl.gz")
TERMINATED_EXIT_STATUS = 9


def snapshot_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def run_and_terminate_at(call_number, function):
    """Run `function` in a child process that exits at its `call_number`th file system call.

    Returns whether that call was reached. A timed signal would rarely arrive during a write.
    """

    def run_child():
        call_count = 0

        def count_call(event, arguments):
            nonlocal call_count
            if event == "open" or event.startswith(("os.", "shutil.", "ctypes.")):
                call_count += 1
                if call_count == call_number:
                    os._exit(TERMINATED_EXIT_STATUS)

        sys.addaudithook(count_call)
        function()

    process = get_context("fork").Process(target=run_child)
    process.start()
    process.join()
    assert process.exitcode in (0, TERMINATED_EXIT_STATUS)
    return process.exitcode == TERMINATED_EXIT_STATUS


@pytest.mark.parametrize("has_other_files", [False, True])
@pytest.mark.slow
def test_terminated_fit_leaves_old_or_new_model(has_other_files, fit, monkeypatch):  # noqa: F811
    write_files = outputs.write_files_atomically
    calls = []

    def record_and_write(*arguments):
        calls.append(arguments)
        write_files(*arguments)

    def read_current_files():
        return {name: resolve_current_file(Path("out", name)).read_bytes() for name in OUTPUT_FILES}

    monkeypatch.setattr(outputs, "write_files_atomically", record_and_write)
    assert fit() == 0
    assert fit("--seed=1", "--overwrite") == 0
    (output_directory, old_files), (_, new_files) = calls
    if has_other_files:
        (output_directory / "notes.txt").write_text("user notes")
    versions = []
    for call_number in range(1, 200):
        write_files(output_directory, old_files)
        was_terminated = run_and_terminate_at(
            call_number, lambda: write_files(output_directory, new_files)
        )
        versions.append([old_files, new_files].index(read_current_files()))
        if not was_terminated:
            break
    assert len(versions) > 20
    assert versions == sorted(versions)
    assert versions[0] < versions[-1]
    if has_other_files:
        assert (output_directory / "notes.txt").read_text() == "user notes"


def test_full_disk_leaves_old_model(fit):  # noqa: F811
    assert fit() == 0
    assert fit("--seed=1", out="new") == 0
    expected_files = snapshot_files(".")
    model_size = len(expected_files[Path("new/model.safetensors")])
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (model_size - 1, hard_limit))
    try:
        assert fit("--seed=1", "--overwrite") == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert snapshot_files(".") == expected_files


@pytest.mark.slow
def test_terminated_archive_write_leaves_complete_archive(tmp_path):
    path = tmp_path / "runs.jsonl.gz"

    def add_results():
        add_to_archive(PUBLISHED_RESULTS[100:400], path)

    start_time = time.monotonic()
    run_and_terminate_at(None, add_results)
    write_seconds = time.monotonic() - start_time
    generator = random.Random(0)
    result_counts = set()
    for call_number in range(1, 21):
        path.unlink()
        add_to_archive(PUBLISHED_RESULTS[:100], path)
        run_and_terminate_at(call_number, add_results)
        result_counts.add(len(read_results(path)))
        process = get_context("fork").Process(target=add_results)
        process.start()
        process.join(generator.random() * write_seconds)
        process.kill()
        process.join()
        result_counts.add(len(read_results(path)))
    assert result_counts == {100, 400}


@pytest.mark.parametrize("seed", range(3))
def test_archiving_preserves_store_and_drops_results_only_with_prune(seed, tmp_path, monkeypatch):
    def read_archived_keys():
        return {result.key for result in read_results(archive_path)}

    monkeypatch.chdir(tmp_path)
    generator = random.Random(seed)
    archive_path = Path("a.gz")
    originals = [
        result
        for result in PUBLISHED_RESULTS
        if (result.task, result.method, result.seed) == ("books-dvd", "dan", 0)
    ]
    variants = [
        msgspec.structs.replace(
            result, key=f"set{result.key}", definition="old", overrides={"tau": 0.3}
        )
        for result in originals
    ]
    add_to_archive([*generator.sample(variants, len(variants) - 1), originals[0]], archive_path)
    stored_results = [*generator.sample(originals, len(originals) - 1), variants[0]]
    ResultStore(Path("store")).merge(stored_results)
    store_files = snapshot_files("store")
    for command in ("results --store=store", "report --store=a.gz", "report --store=store"):
        previous_keys = read_archived_keys()
        assert main([*command.split(), "--archive=a.gz"]) == 0
        assert previous_keys <= read_archived_keys()
    assert snapshot_files("store") == store_files
    assert main(["results", "--store=store", "--archive=a.gz", "--prune"]) == 0
    assert read_archived_keys() == {path.stem for path in store_files}


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("notes.txt", "--archive=out/notes.txt"),
        ("results.csv", "--seeds=1"),
        ("report.html", "--seeds=1"),
        ("paper/table5.tex", "--seeds=1"),
    ],
)
def test_report_does_not_overwrite_user_file(name, option, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    results = [
        result for result in PUBLISHED_RESULTS if (result.task, result.seed) == ("books-dvd", 0)
    ]
    add_to_archive(results, Path("a.gz"))
    user_file = Path("out", name)
    user_file.parent.mkdir(parents=True)
    user_file.write_text("a,b\n1,2\n")
    expected_files = snapshot_files(".")
    assert main(["report", "--store=a.gz", "--out=out", option]) == 2
    assert name in capfd.readouterr().err
    assert snapshot_files(".") == expected_files


@pytest.mark.parametrize("input_option", ["source", "target", None])
def test_fit_does_not_overwrite_input_or_user_file(input_option, fit):  # noqa: F811
    Path("predictions.csv").write_bytes(Path(f"{input_option or 'source'}.csv").read_bytes())
    expected_files = snapshot_files(".")
    inputs = {input_option: "predictions.csv"} if input_option else {}
    assert fit("--overwrite", out=".", **inputs) == 2
    assert snapshot_files(".") == expected_files


def test_significance_tests_of_previous_grid_are_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["table", "grid", "--tasks=books-dvd", "--profile=smoke", "--workers=1"]
    assert main([*command, "--methods=dan,bnet"]) == 0
    assert any(tmp_path.rglob("grid-tests.*"))
    assert main([*command, "--methods=dan"]) == 0
    assert not any(tmp_path.rglob("grid-tests.*"))
