"""A sweep on a real Slurm cluster, which `make test-slurm` starts."""

import os
import subprocess
import time

import pytest

from tests.helpers import COMMAND, run_wudabench
from wudabench.store import read_results

GRID = ["run", "--tasks=books-dvd", "--methods=bnet,co-tcl", "--profile=smoke", "--set=epochs=300"]


def read_metrics(store_path):
    return {result.key: (result.scores, result.curves) for result in read_results(store_path)}


@pytest.mark.slurm
def test_requeued_array_matches_local_results(tmp_path):
    environment = os.environ | {"WUDABENCH_CHECKPOINT_SECONDS": "0.2"}
    options = ["--slurm", "--partition=test", "--account=lab", "--workers=2", "--store=cluster"]
    with subprocess.Popen([*COMMAND, *GRID, *options], cwd=tmp_path, env=environment) as process:
        while (
            not any(tmp_path.glob("cluster/checkpoints/*/*.ckpt"))
            or len(list(tmp_path.glob("cluster/checkpoints/*"))) < 2
        ):
            assert process.poll() is None
            time.sleep(0.05)
        running_jobs = subprocess.check_output(["squeue", "-h", "-t", "R", "-o", "%i"], text=True)
        job_id = running_jobs.split()[0]
        # Slurm sends this signal before a time limit or a pre-emption.
        subprocess.run(["scancel", "--signal=USR2", job_id], check=True)
    assert process.returncode == 0
    log = (tmp_path / "cluster" / "slurm" / f"{job_id}_0_log.out").read_text()
    assert "Requeued job" in log
    assert "Job completed successfully" in log

    assert run_wudabench(*GRID, "--store=local", cwd=tmp_path).returncode == 0
    expected = read_metrics(tmp_path / "local")
    assert len(expected) == 8
    assert read_metrics(tmp_path / "cluster") == expected
