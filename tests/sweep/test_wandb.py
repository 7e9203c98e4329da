"""The real wandb client and agent, offline and against a stub on the loopback address."""

import gzip
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import yaml

from tests.helpers import run_wudabench
from wudabench.cli import main
from wudabench.recipes.tables import get_built_in_table
from wudabench.store import ResultStore, read_results

SWEEP_FILES = Path(__file__).parents[2] / "tasks" / "wandb"
GRID = ["--tasks=books-dvd", "--noise=S20", "--profile=smoke", "--seeds=2", "--store=store"]
# Bytes in the header of a `.wandb` file, and in that of each of its records.
HEADER_SIZE = 7


def make_environment(directory, **variables):
    directories = {
        f"WANDB_{name}DIR": str(directory) for name in ("", "CONFIG_", "CACHE_", "DATA_")
    }
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | directories | {"PATH": path, "NO_PROXY": "127.0.0.1"} | variables


def read_offline_log(run_directory):
    """Return the history and summary in an offline run's file of length-prefixed records."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = next(run_directory.glob("*.wandb")).read_bytes()
    history = []
    summary = {}
    position = HEADER_SIZE
    assert len(content) < 32_768, "records would span blocks"
    while position < len(content):
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        record = Record.FromString(
            content[position + HEADER_SIZE : position + HEADER_SIZE + length]
        )
        position += HEADER_SIZE + length
        items = [*record.history.item, *record.summary.update]
        values = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        if record.history.item:
            history.append(values)
        else:
            summary.update(values)
    return history, summary


@pytest.mark.slow
def test_offline_run_of_each_cell_matches_store_and_can_be_pulled(tmp_path, monkeypatch):
    process = run_wudabench(
        "run", *GRID, "--methods=dan,tcl", "--wandb", cwd=tmp_path, env=make_environment(tmp_path)
    )
    assert process.returncode == 0, process.stderr
    directories = list(tmp_path.glob("wandb/offline-run-*"))
    assert len(directories) == 2
    for directory in directories:
        cell = read_results(directory / "files" / "results.jsonl.gz")
        assert cell == [ResultStore(tmp_path / "store").get(result.key) for result in cell]
        history, summary = read_offline_log(directory)
        for result in cell:
            logged_curve = [step[f"seed{result.seed}/accuracy"] for step in history]
            assert logged_curve == result.curves["accuracy"]
        accuracies = [result.accuracy for result in cell]
        assert summary["oracle_accuracy_mean"] == pytest.approx(fmean(accuracies))
        assert summary["oracle_accuracy_std"] == pytest.approx(stdev(accuracies))
        metric = yaml.safe_load((SWEEP_FILES / "search.yaml").read_text())["metric"]["name"]
        expected_mean = fmean(result.scores["noisy_source_accuracy"] for result in cell)
        assert summary[metric] == pytest.approx(expected_mean)

    def make_mock_file(directory):
        def download(root):
            return open(shutil.copy(directory / "files" / "results.jsonl.gz", root))

        return SimpleNamespace(name="results.jsonl.gz", download=download)

    runs = [
        SimpleNamespace(files=lambda directory=directory: [make_mock_file(directory)])
        for directory in directories
    ]
    monkeypatch.setattr(
        "wandb.Api", lambda: SimpleNamespace(sweep=lambda path: SimpleNamespace(runs=runs))
    )
    assert main(["pull", "team/project/sweep", f"--store={tmp_path / 'pulled'}"]) == 0
    assert len(read_results(tmp_path / "pulled")) == 4


class StubHandler(http.server.BaseHTTPRequestHandler):
    """A wandb server that gives an agent one command, and rejects the upload of its results."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body
        query = json.loads(body).get("query", "")
        server = self.server
        data = {
            "viewer": {
                "id": "1",
                "entity": "team",
                "username": "user",
                "flags": "{}",
                "teams": {"edges": []},
            }
        }
        if "createAgent" in query:
            data = {"createAgent": {"agent": {"id": "agent"}}}
        elif "agentHeartbeat" in query:
            commands = server.commands
            server.commands = []
            data = {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        elif "upsertBucket" in query:  # Simulates an outage during the upload.
            return self.send_error(403)
        elif "sweep(" in query:
            sweep = {
                "id": "1",
                "name": "sweep",
                "state": "RUNNING",
                "config": server.sweep,
                "runs": {"edges": []},
            }
            data = {"project": {"sweep": sweep}}
        response = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(response)))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_real_agent_stores_results_of_cell_despite_outage(tmp_path):
    sweep = (SWEEP_FILES / "table5.yaml").read_text()
    cell = yaml.safe_load(sweep)["parameters"]["cell"]["values"][0]
    parameters = {
        "cell": cell,
        "profile": "smoke",
        "seeds": 2,
        "slurm": False,
        "workers": None,
        "learning_rate": 1e-05,
    }
    arguments = {name: {"value": value} for name, value in parameters.items()}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StubHandler) as server:
        server.sweep = sweep
        server.commands = [
            {"type": "run", "run_id": "run1", "program": "wudabench", "args": arguments}
        ]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        environment = make_environment(
            tmp_path, WANDB_BASE_URL=url, WANDB_API_KEY="0" * 40, WANDB_MODE="online"
        )
        command = [sys.executable, "-m", "wandb", "agent", "--count=1", "team/wudabench/sweep"]
        process = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=200
        )
        server.shutdown()
    assert "wandb failed" in process.stderr, process.stderr
    results = read_results(tmp_path / "results" / "store")
    actual = {
        (
            f"{result.task} {result.noise} {result.method}",
            result.seed,
            result.settings["learning_rate"],
            result.status,
        )
        for result in results
    }
    assert actual == {(cell, 0, 1e-5, "done"), (cell, 1, 1e-5, "done")}


@pytest.mark.parametrize("number", "1234567")
def test_sweep_file_is_current_and_lists_each_cell_once(number, capsys):
    assert main(["sweep-file", number]) == 0
    text = capsys.readouterr().out
    assert text == (SWEEP_FILES / f"table{number}.yaml").read_text(), "run `make sweep-files`"
    cells = {run.key for run in get_built_in_table(f"table{number}").runs("paper", [0], {})}
    assert len(yaml.safe_load(text)["parameters"]["cell"]["values"]) == len(cells)
