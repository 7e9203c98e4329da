"""When the wandb run is opened and how it is finished, tested with a mock client."""

import signal
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from wudabench.cli import main, sweep

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
CELL = ["run", "--tasks=books-dvd", "--noise=S20", "--profile=smoke", "--seeds=1", "--wandb"]


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    client = MagicMock()
    client.init.return_value.dir = str(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", client)
    return client


def test_preempted_cell_is_marked_for_requeueing(wandb, monkeypatch):
    monkeypatch.setattr(sweep, "run_locally", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        main([*CELL, "--methods=dan"])
    calls = [(name, options) for name, _, options in wandb.init.return_value.method_calls]
    assert calls == [("mark_preempting", {}), ("finish", {"exit_code": 1})]


@pytest.mark.parametrize(("learning_rate", "exit_code"), [(0.01, 0), (1e38, 1)])
def test_wandb_run_finishes_with_exit_code_of_its_cell(learning_rate, exit_code, wandb):
    options = ["--methods=dan", "--optimiser=sgd", f"--learning_rate={learning_rate}"]
    assert main([*CELL, *options]) == exit_code
    wandb.init.return_value.finish.assert_called_once_with(exit_code=exit_code)
    wandb.init.return_value.mark_preempting.assert_not_called()


def test_failed_upload_fails_the_command_and_the_run(wandb):
    wandb.init.return_value.save.side_effect = ConnectionError("offline")
    assert main([*CELL, "--methods=dan"]) == 1
    wandb.init.return_value.finish.assert_called_once_with(exit_code=1)
    assert len(list(Path("results/store").glob("*.json"))) == 1


def test_config_has_method_arguments_and_long_name_is_truncated(wandb):
    Path("long.yaml").write_text(f"extends: dan\nname: {'x' * 150}\ninit_args: {{weight: 0.25}}")
    assert main([*CELL, "--methods=long.yaml"]) == 0
    assert wandb.init.call_args.kwargs["config"]["init_args"] == {"weight": 0.25}
    assert len(wandb.init.call_args.kwargs["name"]) < 128
