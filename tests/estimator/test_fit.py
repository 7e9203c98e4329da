"""`fit`, `predict` and `compare`, through the command line, on realistically formatted files."""

import json
import signal
import subprocess
import sys
from functools import reduce
from itertools import product
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from PIL import Image
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import roc_auc_score

from tests.helpers import parse_csv_rows
from wudabench.cli import main
from wudabench.io import parsing
from wudabench.methods.base import Method

SHORT_TRAINING = ["--set=epochs=2", "--set=iterations=15"]
# One class name needs escaping in CSV, and the other in HTML.
CLASS_NAMES = np.array(["=1+1", "<b>"])


def make_table(seed, row_count=120):
    """Return a table with 20% label noise, its true class indices, and its mislabelled mask."""
    generator = np.random.default_rng(seed)
    labels = np.sort(generator.integers(2, size=row_count))
    tokens = [["dull", "slow", "poor"], ["warm", "quick", "great"]]
    weights = (1200 + 300 * labels + 60 * generator.normal(size=row_count)).round(2)
    is_age_missing = generator.random(row_count) < 0.1
    ages = (labels + generator.normal(size=row_count)).round(1)
    towns = generator.choice(["Köln", "Oslo", "New York"], row_count)
    notes = [f"it was {', '.join(generator.choice(tokens[label], 3))} all told" for label in labels]
    is_mislabelled = generator.random(row_count) < 0.2
    table = pd.DataFrame(
        {
            "Item ID": [f"{row:04}" for row in range(row_count)],
            "net weight": weights,
            "age": np.where(is_age_missing, np.nan, ages),
            "town": towns,
            "note": notes,
            "kind": CLASS_NAMES[labels ^ is_mislabelled],
        }
    )
    return table, labels, is_mislabelled


SOURCE, _, IS_MISLABELLED = make_table(0)
TARGET, TARGET_LABELS, _ = make_table(1)


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Write both tables to a new working directory, and return a function that runs `fit`."""
    monkeypatch.chdir(tmp_path)
    SOURCE.to_csv("source.csv", index=False)
    TARGET.drop(columns="kind").to_csv("target.csv", index=False)

    def run_fit(*options, source="source.csv", target="target.csv", out="out"):
        """Return the exit status. --set or --method in `options` adds `SHORT_TRAINING`."""
        if any(option.startswith(("--set", "--method")) for option in options):
            options = (*SHORT_TRAINING, *options)
        paths = [f"--source={source}", f"--target={target}", f"--out={out}"]
        return main(["fit", *paths, "--label=kind", *options])

    return run_fit


def read_output(name, directory="out"):
    return Path(directory, name).read_text(encoding="utf-8")


@pytest.mark.parametrize("options", [[], ["--set=iterations=60"]], ids=["ensemble", "network"])
def test_fit_predicts_ranks_suspects_and_keeps_labels_as_text(options, fit):
    assert fit(*options) == 0

    predictions = pd.DataFrame(parse_csv_rows(read_output("predictions.csv")))
    assert list(predictions) == ["Item ID", "prediction", "confidence"]
    assert list(predictions["Item ID"]) == list(TARGET["Item ID"])
    assert np.mean(predictions.prediction == np.array(["'=1+1", "<b>"])[TARGET_LABELS]) > 0.95

    suspects = pd.DataFrame(parse_csv_rows(read_output("suspects.csv")))
    row_indices = suspects.row.astype(int) - 1
    scores = suspects.score.astype(float)
    assert scores.is_monotonic_decreasing
    assert roc_auc_score(IS_MISLABELLED[row_indices], scores) > 0.97
    assert list(suspects.given.str.lstrip("'")) == list(SOURCE.kind[row_indices])

    report = read_output("report.html")
    lists_ensemble_weights = "weighted by leave-one-out" in report
    assert lists_ensemble_weights == (not options)
    assert "&lt;b&gt;" in report
    assert "<td><b>" not in report


def make_csv_writer(prefix="", suffix="", transform=lambda table: table, **options):
    """Return a writer of `transform(table)` as CSV with `options`, in `prefix` and `suffix`."""

    def write_csv(table, path):
        text = prefix + transform(table).to_csv(index=False, **options) + suffix
        path.write_bytes(text.encode())

    return write_csv


def respell_headers(table):
    return table.rename(columns=lambda name: f" {name.upper().replace(' ', '_')} ")


def add_thousands_separators(table):
    return table.assign(**{"net weight": table["net weight"].map("{:,}".format)})


def write_workbook(table, path):
    # The leading space keeps the class name from being stored as a formula.
    table.replace("=1+1", " =1+1").to_excel(path, index=False, startrow=2)


WRITERS = {
    "semicolons.csv": make_csv_writer(sep=";", decimal=","),
    "tabs.TSV": make_csv_writer(sep="\t", lineterminator="\r\n"),
    "bom.csv": make_csv_writer(prefix="\N{BYTE ORDER MARK}"),
    "headers.csv": make_csv_writer(transform=respell_headers),
    "reordered.csv": make_csv_writer(transform=lambda table: table[table.columns[::-1]]),
    "indexed.csv": pd.DataFrame.to_csv,
    "thousands.csv": make_csv_writer(transform=add_thousands_separators),
    "uppercase.csv": make_csv_writer(
        transform=lambda table: table.assign(town=table.town.str.upper())
    ),
    "title.csv": make_csv_writer(prefix="Survey, spring 2026\n\n"),
    "blank-rows.csv": make_csv_writer(prefix="\n", suffix="\n,,,,\n  \n"),
    "book.xlsx": write_workbook,
    "columns.parquet": pd.DataFrame.to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_variant_gives_the_same_result_as_plain_csv(name, fit, tmp_path):
    WRITERS[name](SOURCE, tmp_path / f"s-{name}")
    WRITERS[name](TARGET, tmp_path / f"t-{name}")
    assert fit() == 0
    assert fit(source=f"s-{name}", target=f"t-{name}", out="other") == 0
    for file, columns in (
        ("predictions.csv", ["prediction", "confidence"]),
        ("suspects.csv", ["row", "score"]),
    ):
        expected = pd.read_csv(f"out/{file}")[columns]
        actual = pd.read_csv(f"other/{file}")[columns]
        pd.testing.assert_frame_equal(actual, expected)


def test_rows_with_unusable_labels_are_reported_and_keep_their_row_numbers(fit, capfd):
    extra = pd.DataFrame([{"net weight": "kg"}, {"net weight": 99999, "kind": "Total"}])
    pd.concat([extra[:1], SOURCE, extra[1:]])[SOURCE.columns].to_csv("more.csv", index=False)
    assert fit() == 0
    assert fit(source="more.csv", out="other") == 0
    assert "'Total'" in capfd.readouterr().err
    assert read_output("predictions.csv") == read_output("predictions.csv", "other")
    assert pd.read_csv("other/suspects.csv").row.equals(pd.read_csv("out/suspects.csv").row + 1)


@pytest.mark.parametrize("options", [[], ["--method=swallowtail"], ["--method=co-atda"]])
def test_prediction_is_independent_of_other_rows_and_their_order(options, fit, capfd):
    assert fit(*options) == 0
    expected = parse_csv_rows(read_output("predictions.csv"))
    for indices in ([7], list(range(119, -1, -1))):
        TARGET.iloc[indices].to_csv("new.csv", index=False)
        capfd.readouterr()
        assert main(["predict", "--model=out", "--input=new.csv"]) == 0
        assert parse_csv_rows(capfd.readouterr().out) == [expected[index] for index in indices]


def test_existing_output_is_replaced_only_with_overwrite(fit):
    assert fit() == 0
    original = read_output("predictions.csv")
    assert fit("--seed=1") == 2
    assert read_output("predictions.csv") == original
    assert fit("--seed=1", "--overwrite") == 0
    assert read_output("predictions.csv") != original


def make_csv_with_cell(column, value):
    """Return `SOURCE` as CSV, with `value` in row 5 of `column`."""
    table = SOURCE.astype(object)
    table.loc[4, column] = value
    return table.to_csv(index=False)


# The content of each file, by a fragment of the expected error message.
INVALID_FILES = {
    "no column 'kind'": SOURCE.drop(columns="kind").to_csv(index=False),
    "no column 'extra'": SOURCE.assign(extra="x").to_csv(index=False),
    "only one class, 'one'": SOURCE.assign(kind="one").to_csv(index=False),
    "is empty": "",
    "has no rows": "age,kind\n",
    "row 5, column 'age': 'inf'": make_csv_with_cell("age", np.inf),
    "row 5, column 'age': 'about 3'": make_csv_with_cell("age", "about 3"),
    "duplicate column names": SOURCE.assign(AGE=1).to_csv(index=False),
    "--decimal": "age;kind\n" + "1,234;a\n2,345;b\n" * 10,
    "3 cells where the header has 2": "age,kind\n1,a\n2,b,c\n",
    "not classes": SOURCE.assign(kind=SOURCE["net weight"]).to_csv(index=False),
    "UTF-8": SOURCE.to_csv(index=False).encode("cp1252"),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_gives_a_one_line_error_with_the_cause(cause, fit, tmp_path, capfd):
    content = INVALID_FILES[cause]
    (tmp_path / "bad.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert fit(source="bad.csv") == 2
    (message,) = capfd.readouterr().err.splitlines()
    assert cause in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("unit", ["bytes", "rows", "columns", "cells", "rows × classes"])
def test_size_limit_is_enforced(unit, fit, monkeypatch, capfd):
    monkeypatch.setitem(parsing.LIMITS, unit, 3)
    assert fit() == 2
    assert f"{unit}; the limit is 3" in capfd.readouterr().err


def test_array_formats_give_equal_predictions(fit):
    generator = np.random.default_rng(0)
    x = generator.integers(1, 9, size=(60, 6)).astype(float)
    y = generator.integers(2, size=60)
    np.savez("data.npz", X=x, kind=y)
    scipy.io.savemat("data.mat", {"fts": scipy.sparse.csc_matrix(x), "kind": y[None].astype(float)})
    dump_svmlight_file(x, y, "data.svmlight", zero_based=False)
    for suffix in ("npz", "mat", "svmlight"):
        assert fit(source=f"data.{suffix}", target=f"data.{suffix}", out=suffix) == 0
        assert read_output("predictions.csv", suffix) == read_output("predictions.csv", "npz")


def test_pickled_object_in_npz_is_rejected_without_being_executed(fit, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    np.savez("data.npz", X=np.array([[Payload()]]), kind=[1])
    assert fit(source="data.npz") == 2
    assert not (tmp_path / "executed").exists()


def test_trunk_named_in_model_file_is_not_imported(fit, tmp_path):
    assert fit("--method=swallowtail") == 0
    (tmp_path / "code.py").write_text("open('executed', 'w')")
    metadata = json.loads(read_output("model.json"))
    metadata["settings"]["trunk"] = "code.py:Trunk"
    (tmp_path / "out/model.json").write_text(json.dumps(metadata))
    assert main(["predict", "--model=out", "--input=target.csv"]) == 0
    assert not (tmp_path / "executed").exists()


@pytest.fixture
def image_directory(tmp_path):
    """Write 40 images whose classes differ only in colour, and some files that are not images."""
    generator = np.random.default_rng(0)
    root = tmp_path / "images"
    for index in range(40):
        directory = root / ("red", "green")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(80, size=(20, 24, 3)) + 150 * np.eye(3)[index % 2]
        suffix = "JPG" if index % 3 else "png"
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.{suffix}")
    for name in ("Thumbs.db", "red/.DS_Store", "red/._1.png", "green/notes.txt"):
        (root / name).write_text("not an image")
    return root


def test_images_are_classified_by_colour_and_other_files_are_skipped(fit, image_directory):
    assert fit("--set=image_size=12", source="images", target="images") == 0
    rows = parse_csv_rows(read_output("predictions.csv"))
    assert len(rows) == 40
    assert all(row["file"].startswith(row["prediction"]) for row in rows)


def test_corrupt_image_is_an_error(fit, image_directory, capfd):
    (image_directory / "red/broken.png").write_bytes(b"\x89PNG")
    assert fit(source="images", target="images") == 2
    assert "broken.png is not a readable image" in capfd.readouterr().err


def test_compare_scores_on_target_labels_only_when_requested(fit, capfd):
    TARGET.assign(kind=CLASS_NAMES[TARGET_LABELS]).to_csv("target.csv", index=False)
    command = ["compare", "--source=source.csv", "--label=kind", "--target=target.csv"]
    command += [*SHORT_TRAINING, "--methods=dann,swallowtail,auto", "--seeds=2"]

    assert main(command) == 0
    label_free = {row["method"]: row for row in parse_csv_rows(capfd.readouterr().out)}
    assert "oracle_accuracy" not in label_free["dann"]
    evidence = [float(row["evidence"]) for row in label_free.values()]
    assert evidence == sorted(evidence, reverse=True)
    assert evidence[0] > 0

    assert main([*command, "--target-label"]) == 0
    oracle = parse_csv_rows(capfd.readouterr().out)
    assert all(label_free[row["method"]].items() <= row.items() for row in oracle)
    accuracies = [float(row["oracle_accuracy"]) for row in oracle]
    assert accuracies[0] >= 80
    assert accuracies[0] >= accuracies[1]


def make_random_format_table(generator, row_count):
    """Return three columns of random types and formats, two of them with empty cells."""
    amounts = generator.normal(0, 2000, row_count)
    decimal_mark = generator.choice([".", ","])
    separators = str.maketrans(".,", ".," if decimal_mark == "." else ",.")
    minutes = generator.integers(10**6, size=row_count)
    timestamps = pd.Timestamp("2024") + pd.to_timedelta(minutes, "min")
    date_formats = ["%d/%m/%Y %H:%M", "%m/%d/%Y", "%Y-%m-%d"]
    tokens = ["so", "it", '"was', "bad,", "好"]
    columns = {
        "price": [
            f"{amount:,.{generator.choice([0, 2])}f} €".translate(separators) for amount in amounts
        ],
        "date": timestamps.strftime(date_formats[generator.integers(3)]),
        "duration": [
            f"{seconds // 60}:{seconds % 60:02}"
            for seconds in generator.integers(600, size=row_count)
        ],
        "note": [" ".join(generator.choice(tokens, 7)) for _ in range(row_count)],
        "paid": generator.choice(["yes", "No", "TRUE"], row_count),
    }
    table = pd.DataFrame({name: columns[name] for name in generator.permutation(list(columns))[:3]})
    return table.mask(generator.random(table.shape) < [0.1, 0.1, 0], "")


@pytest.mark.parametrize("seed", range(6))
def test_row_subsets_parse_as_the_target_did_and_inputs_are_unmodified(seed, fit, capfd):
    generator = np.random.default_rng(seed)
    table = make_random_format_table(generator, 160)
    csv_options = {"index": False, "sep": ",;\t"[seed % 3]}
    table[:100].assign(kind=generator.integers(3, size=100)).to_csv("source.csv", **csv_options)
    table[100:].to_csv("target.csv", **csv_options)
    input_paths = [Path("source.csv"), Path("target.csv")]
    original_inputs = [path.read_bytes() for path in input_paths]

    assert fit() == 0
    expected = parse_csv_rows(read_output("predictions.csv"))
    assert len(expected) == 60
    for size in (1, 1, 1, 2, 3, 30):
        indices = generator.integers(60, size=size)
        table[100:].iloc[indices].to_csv("new.csv", **csv_options)
        capfd.readouterr()
        assert main(["predict", "--model=out", "--input=new.csv"]) == 0
        assert parse_csv_rows(capfd.readouterr().out) == [expected[index] for index in indices]
    assert [path.read_bytes() for path in input_paths] == original_inputs


def test_blank_line_in_a_single_column_file_is_a_row(fit):
    SOURCE[["note", "kind"]].to_csv("source.csv", index=False)
    Path("target.csv").write_text("\n".join(["note", *TARGET.note[:5], "", *TARGET.note[5:]]))
    assert fit("--set=iterations=60") == 0
    predictions = [
        row["prediction"] == "<b>" for row in parse_csv_rows(read_output("predictions.csv"))
    ]
    assert np.mean(predictions[:5] + predictions[6:] == TARGET_LABELS) > 0.97


@pytest.mark.parametrize(
    "setting", ["max_rows=50", "holdout=0.2", "cohort_size=2", "image_size=9", "tau=0.3"]
)
def test_setting_without_effect_is_rejected(setting, fit, capfd):
    assert fit(f"--set={setting}") == 2
    assert setting.split("=")[0] in capfd.readouterr().err


def test_word_weights_setting_changes_the_predictions(fit):
    assert fit("--method=auto") == 0
    assert fit("--set=word_weights=tfidf", "--id=None", out="other") == 0
    assert read_output("predictions.csv") != read_output("predictions.csv", "other")


def test_word_weights_setting_is_rejected_without_text(fit):
    assert fit("--set=word_weights=tfidf", "--ignore=note") == 2


def test_model_with_custom_trunk_loads_only_when_the_trunk_is_given(fit, capfd):
    Path("custom.py").write_text("from torch import nn\nclass Trunk(nn.Tanh): pass")
    assert fit("--set=trunk=custom.py:Trunk") == 0
    command = ["predict", "--model=out", "--input=target.csv"]
    assert main(command) == 2
    assert "--set trunk=" in capfd.readouterr().err
    assert main([*command, "--set=trunk=custom.py:Trunk"]) == 0
    assert capfd.readouterr().out == read_output("predictions.csv")


@pytest.mark.parametrize(
    ("options", "min_rejections_per_field"), [([], 4), (["--method=swallowtail"], 5)]
)
def test_edited_model_file_never_gives_a_traceback(options, min_rejections_per_field, fit, capfd):
    assert fit(*options) == 0
    original = read_output("model.json")
    field_paths = [(name,) for name in json.loads(original)]
    field_paths += [
        ("columns", "kinds"),
        ("columns", "vocabulary"),
        ("settings", "widths"),
        ("init_args", "balance"),
        ("columns", "kinds", 0, "kind"),
    ]
    values = [None, [], ["a"], [1], "a matrix", 3, {"a": 1}]
    rejection_count = 0
    for (*parents, name), value in product(field_paths, values):
        metadata = json.loads(original)
        reduce(getitem, parents, metadata)[name] = value
        Path("out/model.json").write_text(json.dumps(metadata))
        rejection_count += main(["predict", "--model=out", "--input=target.csv"]) == 2
    assert rejection_count > min_rejections_per_field * len(field_paths)


def test_sigint_during_training_exits_with_130_and_writes_nothing(fit, monkeypatch):
    monkeypatch.setattr(Method, "train_iteration", lambda self: signal.raise_signal(signal.SIGINT))
    assert fit("--method=bnet") == 130
    assert not Path("out").exists()


@pytest.mark.slow
def test_default_method_fits_and_predicts_without_importing_torch(fit):
    fit_command = ["fit", "--source=source.csv", "--label=kind", "--target=target.csv", "--out=out"]
    script = f"""
import sys
from wudabench.cli import main
assert main({fit_command}) == 0
assert main(["predict", "--model=out", "--input=target.csv"]) == 0
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["swallowtail", "bnet"])
def test_network_predicts_without_importing_lightning(method, fit):
    assert fit(f"--method={method}") == 0
    script = """
import sys
from wudabench.cli import main
assert main(["predict", "--model=out", "--input=target.csv"]) == 0
assert "pytorch_lightning" not in sys.modules
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0
    assert process.stdout == read_output("predictions.csv")
