"""End-to-end tests of the `wudabench` commands."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from tests.helpers import parse_csv_rows, run_wudabench
from wudabench.cli import build_parser, main
from wudabench.data.registry import DATASETS
from wudabench.recipes.tables import list_built_in_tables

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork"),
    pytest.mark.usefixtures("working_directory"),
]
CELL_OPTIONS = ["--tasks=books-dvd", "--noise=S20", "--methods=dan", "--profile=smoke"]


@pytest.mark.slow
def test_table_1_trains_once_and_is_then_read_from_the_store():
    command = ["table", 1, "--profile", "smoke"]
    first = run_wudabench(*command)
    # The second command passes None as a wandb agent does, and its code page cannot encode →.
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    second = run_wudabench(*command, "--seeds", "None", "--workers=None", env=environment)
    assert first.returncode == 0
    assert first.stdout.startswith("Profile: smoke")
    assert first.stderr.startswith("Training 128 of 128")
    assert "Warning" not in first.stderr
    assert second.stdout == first.stdout
    assert second.stderr == ""
    assert "synd-rendered-1k→mnist-5k" in second.stdout
    cells = parse_csv_rows(Path("results/smoke/table1.csv").read_text())
    assert len(cells) == 9 * 8
    # Nine iterations are too few for most runs to learn the source.
    assert all(cell["status"] == "done" or cell["status"].endswith(" at chance") for cell in cells)
    assert all(0 <= float(cell["mean"]) <= 100 for cell in cells)
    assert all("stand-in" in cell["provenance"] for cell in cells)


@pytest.mark.slow
def test_all_writes_every_output_and_report_reproduces_it_from_an_archive(monkeypatch):
    def list_reduced_tables(profile):
        """Keep a few rows and tasks: the tasks of a suite differ only in their data."""
        return [
            replace(config, rows=tuple(replace(r, tasks=r.tasks[::4]) for r in config.rows[:2]))
            for config in list_built_in_tables(profile)
        ]

    for module in ("cli.report", "report.builder"):
        monkeypatch.setattr(f"wudabench.{module}.list_built_in_tables", list_reduced_tables)
    short_training = ["--set=epochs=2", "--set=iterations=1", "--set=max_rows=60"]
    assert main(["all", "--profile=smoke", "--seeds=1", *short_training]) == 0
    for config in list_built_in_tables("smoke"):
        for extension in ("png", "pdf") if config.is_figure else ("md", "tex"):
            assert Path(f"results/smoke/{config.name}.{extension}").stat().st_size
    assert "not run" not in Path("results/report.html").read_text()
    assert main(["results", "--archive=runs.jsonl.gz"]) == 0
    # The HTML page embeds every figure, so skip rendering the figure files a second time.
    monkeypatch.setattr("wudabench.report.figures.RenderedFigure.make_files", lambda *arguments: {})
    assert main(["report", "--store=runs.jsonl.gz", "--out=regenerated", *short_training]) == 0
    assert Path("regenerated/report.html").read_text() == Path("results/report.html").read_text()


def test_diverged_run_fails_the_command_and_is_counted_in_its_cell(capfd):
    arguments = ["--tasks=bing-sun", "--methods=dan", "--profile=smoke", "--set=learning_rate=1e30"]
    assert main(["table", "grid", *arguments]) == 1
    assert re.search(r"\| \d+\.\d\d ± [\d.]+ \(2 diverged\) \|", capfd.readouterr().out)
    assert main(["status", *arguments, "--seeds=3"]) == 1
    assert capfd.readouterr().out.startswith("0 done, 2 failed, 1 missing")


def test_run_accepts_the_argument_syntax_of_a_wandb_agent(capfd):
    agent = ["--tasks=['books-dvd', 'dvd-books']", "--noise=None", "--seeds=1", "--dry-run=False"]
    settings = ["--tau=0.3", "--holdout=None"]
    assert main(["run", *agent, "--methods=dan", "--profile=smoke", *settings]) == 0
    rows = parse_csv_rows(capfd.readouterr().out)
    expected_columns = ["task", "noise", "method", "profile", "seed", "accuracy", "seconds"]
    assert list(rows[0])[:7] == expected_columns
    assert len(rows) == 4
    assert all(row["noisy_source_accuracy"] for row in rows)
    assert rows[0]["overrides"] == "tau=0.3 holdout=None"


def test_dry_run_lists_missing_runs_and_trains_nothing(capfd):
    assert main(["run", *CELL_OPTIONS, "--seed=1"]) == 0
    capfd.readouterr()
    assert main(["run", *CELL_OPTIONS, "--methods=dan,co-tcl", "--dry-run"]) == 0
    *run_lines, summary, estimate = capfd.readouterr().out.splitlines()
    assert run_lines[0] == "books-dvd S20 dan seed 0"
    assert summary == "3 of 4 runs to train"
    assert estimate.startswith("About")
    assert len(list(Path("results/store").glob("*.json"))) == 1


def test_merge_adds_only_missing_results(capfd):
    assert main(["run", *CELL_OPTIONS, "--seed=0", "--store=a"]) == 0
    assert main(["run", *CELL_OPTIONS, "--store=b"]) == 0
    assert main(["merge", "b", "--store=a"]) == 0
    assert "Added 1 results from b" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", *CELL_OPTIONS, "--methods=bnte"], "'bnte'; did you mean 'bnet'"),
        (["run", *CELL_OPTIONS, "--tasks=book-dvd"], "'book-dvd'"),
        (["run", *CELL_OPTIONS, "--noise=X20"], "'X20'"),
        (["run", *CELL_OPTIONS, "--noise=S120"], "'S120'"),
        (["run", *CELL_OPTIONS, "--set=epoch=2"], "'epoch'"),
        (["run", *CELL_OPTIONS, "--set=epochs=0"], "epochs"),
        (["run", *CELL_OPTIONS, "--set=epochs"], "name=value"),
        (["run", *CELL_OPTIONS, "--methods=bnet", "--set=branch_one=pear"], "'pear'"),
        (["run", *CELL_OPTIONS, "--profile=papr"], "'papr'"),
        (["run", *CELL_OPTIONS, "--device=cuda:99"], "'cuda:99'"),
        (["run", *CELL_OPTIONS, "--seeds=0"], "'0'"),
        (
            ["run", *CELL_OPTIONS, "--tasks=bing-sun", "--profile=paper"],
            "dense_bing_decaf7.mat is missing",
        ),
        (["table", "9", "--profile=smoke"], "'9'"),
        (["table", "5", "--profile=smoke", "--metric=f1"], "'f1'"),
        (["table", "7", "--profile=smoke", "--metric=ece"], "shows times"),
        (["results", "--store=nowhere"], "nowhere"),
        (["predict", "--model=nowhere", "--input=x.csv"], "nowhere"),
        (["data", "fetch", "mnsit"], "'mnsit'"),
    ],
)
def test_invalid_input_exits_2_with_a_message_and_writes_nothing(
    arguments, message, capfd, monkeypatch
):
    monkeypatch.setenv("WUDABENCH_DATA", "no-data")
    assert main(arguments) == 2
    assert message in capfd.readouterr().err
    assert not Path("results").exists()


def test_table_reports_missing_data_and_trains_the_other_tasks(capfd, monkeypatch):
    monkeypatch.setenv("WUDABENCH_DATA", "no-data")
    short_training = [
        "--profile=quick",
        "--methods=dan",
        "--noise=S20",
        "--epochs=1",
        "--iterations=1",
    ]
    Path("custom.yaml").write_text(
        "extends: objects\ntasks: {toy: {source: toy-features-0, target: toy-features-1}}"
    )
    assert main(["table", "grid", "--tasks=custom.yaml,bing-sun", *short_training]) == 0
    assert "dense_bing_decaf7.mat is missing" in capfd.readouterr().err
    cells = parse_csv_rows(Path("results/quick/grid.csv").read_text())
    assert [cell["status"] == "not run" for cell in cells] == [False, True, True]


def test_help_example_of_each_command_parses():
    for name in ("labelled.csv", "unlabelled.csv", "new.csv", "model"):
        Path(name).touch()
    parser = build_parser()
    for name, command in parser._subparsers._group_actions[0].choices.items():
        example = shlex.split(command.format_help().split("example:")[1].partition(">")[0])
        assert example[:2] == ["wudabench", name]
        parser.parse_with_settings(example[1:])


@pytest.mark.parametrize(
    ("logits_expression", "message"),
    [
        ("logits - logits.mean(dim=0)", "alone and in a cohort"),
        ("logits * torch.rand_like(logits)", "is reproducible"),
        (
            "logits + get_truth(self).target_labels[:, :1, None] * logits",
            "target labels shuffled",
        ),
        ("logits[0]", "trains (RuntimeError"),
    ],
)
@pytest.mark.slow
def test_check_detects_a_faulty_method(logits_expression, message, capfd):
    Path("faulty.yaml").write_text("class_path: faulty.py:Faulty")
    Path("faulty.py").write_text(
        "import torch\nfrom wudabench.methods.single_network import SingleNetwork\n"
        "from wudabench.engine.scoring import _recorders\n"
        "def get_truth(module): return _recorders[module.trainer.callbacks[-1]].ground_truth\n"
        "class Faulty(SingleNetwork):\n"
        "    def loss(self, features, logits, batch):\n"
        f"        return super().loss(features, {logits_expression}, batch)\n"
    )
    assert main(["check", "faulty.yaml"]) == 1
    failures = [line for line in capfd.readouterr().out.splitlines() if line.startswith("FAIL")]
    assert any(message in line for line in failures)


@pytest.mark.slow
def test_table_1_without_a_profile_suggests_standard_on_a_cpu(capfd, monkeypatch):
    monkeypatch.setitem(DATASETS, "synd-rendered-10k", DATASETS["synd-rendered-1k"])
    short_training = ["--set=epochs=1", "--set=iterations=1", "--set=max_rows=100"]
    assert main(["table", "1", *short_training]) == 0
    output = capfd.readouterr().out
    assert output.startswith("Published results")
    assert re.search(r"Profile standard.*About [\d.]+ min on this machine.*quick", output, re.S)
    assert "PROFILE=standard" in output.splitlines()[-1]
    assert main(["table", "1", "--profile=quick", *short_training]) == 0
    assert "standard" not in capfd.readouterr().out
