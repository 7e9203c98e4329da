"""Files written by earlier releases load without loss. Add a fixture for each new format."""

import json
import shutil
from pathlib import Path

import msgspec
import pandas as pd
import pytest

from tests.helpers import make_smoke_runs, parse_csv_rows
from wudabench.cli import main
from wudabench.data.splits import load_splits
from wudabench.engine.saved_runs import load_saved_run
from wudabench.estimator.model import FORMAT_VERSION
from wudabench.io.parsing import RawColumn
from wudabench.preprocessing.schema import CategoryColumnV1
from wudabench.store import read_results

FIXTURES = Path(__file__).parent
INPUT_OPTION = f"--input={FIXTURES / 'rows.csv'}"


def test_format_1_store_keeps_every_field():
    (result,) = read_results(FIXTURES / "store-1")
    stored = json.loads(next((FIXTURES / "store-1").glob("*.json")).read_text())
    assert stored.items() <= json.loads(msgspec.json.encode(result)).items()


@pytest.mark.parametrize("name", [f"model-{version}" for version in range(1, FORMAT_VERSION + 1)])
def test_released_model_reproduces_its_predictions(name, capsys):
    assert main(["predict", f"--model={FIXTURES / name}", INPUT_OPTION]) == 0
    actual = parse_csv_rows(capsys.readouterr().out)
    expected = parse_csv_rows((FIXTURES / name / "predictions.csv").read_text())
    assert [row["prediction"] for row in actual] == [row["prediction"] for row in expected]
    actual_confidences = [float(row["confidence"]) for row in actual]
    expected_confidences = [float(row["confidence"]) for row in expected]
    assert actual_confidences == pytest.approx(expected_confidences, abs=2e-4)


def test_format_1_category_keeps_each_missing_value_marker_as_a_level():
    column = CategoryColumnV1("town", ("", "n/a", "oslo"))
    cells = RawColumn(pd.Series(["N/A", "", "Oslo"]))
    assert column.read(cells).argmax(axis=1).tolist() == [1, 0, 2]


def test_format_1_saved_run_reproduces_its_probabilities():
    saved_run = load_saved_run(FIXTURES / "kept-1.safetensors")
    inputs = load_splits(make_smoke_runs("dann")[0]).test.x
    actual = saved_run.network().probabilities(inputs)
    assert actual == pytest.approx(saved_run.probabilities, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "command"),
    [("store-1", ["results", "--store"]), ("model-1", ["predict", INPUT_OPTION, "--model"])],
    ids=["store", "model"],
)
def test_later_format_is_rejected_and_not_modified(name, command, tmp_path, capsys):
    directory = shutil.copytree(FIXTURES / name, tmp_path / name)
    file = next(directory.glob("*.json"))
    content = '{"format": 99}'
    file.write_text(content)
    assert main([*command, str(directory)]) == 2
    assert "format 99" in capsys.readouterr().err
    assert file.read_text() == content
