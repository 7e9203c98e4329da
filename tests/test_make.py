"""The Makefile's Python version checks, and `make gpu-check` with --tiny."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu_check, speed

ROOT = Path(__file__).parents[1]


def write_fake_python(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho {version}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def run_make(tmp_path, monkeypatch):
    # Under `make test`, these would turn the command into a sub-make, which prints more.
    for variable in ("MAKEFLAGS", "MAKELEVEL", "MFLAGS"):
        monkeypatch.delenv(variable, raising=False)
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "reports").symlink_to(ROOT / "reports")
    return lambda *arguments: subprocess.run(
        ["make", *arguments], cwd=tmp_path, capture_output=True, text=True
    )


@pytest.mark.parametrize("version", ["3.9", "3.14"])
def test_older_python_is_rejected_before_installing(version, run_make, tmp_path):
    process = run_make("table1", f"PYTHON={write_fake_python(tmp_path / 'old', version)}")
    assert process.returncode != 0
    assert f"is {version}" in process.stderr
    assert "needs Python 3.15" in process.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize(("venv_version", "is_rebuilt"), [("3.11", True), ("3.15", False)])
def test_venv_is_rebuilt_only_when_its_python_version_differs(
    venv_version, is_rebuilt, run_make, tmp_path
):
    write_fake_python(tmp_path / ".venv/bin/python", venv_version)
    (tmp_path / ".venv/installed").touch()
    python = write_fake_python(tmp_path / "new", "3.15")
    commands = run_make("--dry-run", "table1", f"PYTHON={python}").stdout
    assert ("venv --clear" in commands) == is_rebuilt
    assert ("--only-binary :all:" in commands) == is_rebuilt


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_tiny_gpu_check_passes_on_a_cpu(tmp_path, monkeypatch):
    def measure_case(implementation, timeout, **case):
        """Use a subprocess for only one of the four cases: its imports take ten seconds."""
        if implementation == "wudabench" and case["run_count"] == 4:
            return speed.measure_in_subprocess(implementation, timeout, **case)
        return speed.TIMERS[implementation](case)

    monkeypatch.setattr(gpu_check, "measure_in_subprocess", measure_case)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--tiny", f"--out={tmp_path}/out.md"])
    exit_status = gpu_check.main()
    output = (tmp_path / "out.md").read_text()
    assert exit_status == 0, output
    assert "not a GPU run" in output
    assert output.count("× plain") == 2


def test_gpu_check_continues_after_a_check_raises(tmp_path):
    checks = {"First": lambda: 1 / 0, "Second": lambda: (True, "fine")}
    assert gpu_check.run_checks(checks, "Title", tmp_path / "out.md") == 1
    assert (tmp_path / "out.md").read_text().splitlines()[2:] == [
        "- **First**, FAILED: division by zero",
        "- **Second**, passed: fine",
    ]


def test_fresh_clone_shows_the_published_table_before_installing(run_make, tmp_path):
    process = run_make("table1", f"PYTHON={write_fake_python(tmp_path / 'old', '3.9')}")
    assert process.stdout.startswith("Published results")
    assert (ROOT / "reports/standard/table1.md").read_text() in process.stdout
