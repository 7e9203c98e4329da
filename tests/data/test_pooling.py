"""Tasks whose `source` is a list, and the class names and raw samples of a task."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.helpers import make_smoke_runs
from wudabench.data.cohorts import load_cohort
from wudabench.data.readers import read_dataset
from wudabench.data.registry import DATASETS, attach_fingerprints, is_stand_in
from wudabench.data.splits import load_raw_splits, load_splits
from wudabench.errors import UserError

pytestmark = pytest.mark.usefixtures("working_directory")


def make_run(source, data="{}", target="t", noise="none", **overrides):
    Path("task.yaml").write_text(
        f"tasks: {{mine: {{source: {source}, target: {target}}}}}\ndata: {data}"
    )
    runs = make_smoke_runs("dann", "task.yaml", noise=noise, **overrides)
    return attach_fingerprints(runs)[0][0]


def write_table(name, row_count, seed):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame(generator.normal(size=(row_count, 2)).round(4), columns=["x", "y"])
    table["label"] = generator.choice(["cat", "dog"], row_count)
    table.to_csv(f"{name}.csv", index=False)
    return table


def format_tables(*names):
    return {name: {"train": f"{name}.csv", "label": "label"} for name in names}


def test_built_in_source_is_the_concatenation_of_its_data_sets():
    run = make_run("[toy-reviews-2, toy-reviews-0]", target="toy-reviews-1")
    splits = load_splits(run)
    parts = [read_dataset(DATASETS[name]) for name in ("toy-reviews-2", "toy-reviews-0")]
    for pooled, expected in zip((splits.source, splits.held_out), zip(*parts)):
        np.testing.assert_array_equal(
            pooled.x.todense(), np.vstack([x.todense() for x, _ in expected])
        )
        np.testing.assert_array_equal(pooled.y, np.concatenate([y for _, y in expected]))
    assert is_stand_in(run.task.source)


def test_list_of_one_data_set_has_the_key_of_that_data_set():
    sources = "toy-features-0", "[toy-features-0]", "[toy-features-0, toy-features-2]"
    keys = [make_run(source, target="toy-features-1").key for source in sources]
    assert keys[0] == keys[1] != keys[2]


def test_pooled_tables_equal_one_file_with_all_the_rows():
    first, second = write_table("a", 30, 0), write_table("b", 20, 1)
    write_table("t", 20, 2)
    pd.concat([first, second]).to_csv("both.csv", index=False)
    # The second file differs in column order, case and separator, and has an extra.
    second = second[["label", "y", "x"]].rename(columns=str.upper).assign(extra=range(20))
    second.assign(LABEL=second.LABEL.str.title()).to_csv("b.csv", sep=";", index=False)
    data = format_tables("a", "b", "both", "t")
    pooled, expected = (load_splits(make_run(source, data)) for source in ("[a, b]", "both"))
    assert pooled.class_names == ("cat", "dog")
    for split, expected_split in zip(pooled.splits, expected.splits):
        np.testing.assert_array_equal(split.x, expected_split.x)
        np.testing.assert_array_equal(split.y, expected_split.y)


def test_key_covers_the_files_of_every_data_set():
    for seed, name in enumerate("abt"):
        write_table(name, 20, seed)
    key = make_run("[a, b]", format_tables(*"abt")).key
    write_table("b", 20, 9)
    assert make_run("[a, b]", format_tables(*"abt")).key != key


@pytest.mark.parametrize("overrides", [{}, {"max_rows": 25, "holdout": 0.2}])
def test_annotations_stay_with_their_rows(overrides):
    data = format_tables(*"abt")
    write_table("t", 20, 2)
    for seed, name in enumerate("ab"):
        table = write_table(name, 20, seed)
        table[f"{name}_vote"] = np.where(table.x > 0, "dog", "cat")
        table.loc[3, "label"] = ""
        table.to_csv(f"{name}.csv", index=False)
        data[name]["noisy"] = f"{name}_vote"
    run = make_run("[a, b]", data, noise="given", **overrides)
    raw_table = load_raw_splits(run).source.x
    assert list(raw_table.columns) == ["x", "y"]
    assert len(raw_table) == (20 if overrides else 38)
    assert load_cohort([run])[0].source.labels[0].tolist() == list(raw_table.x.astype(float) > 0)

    del data["b"]["noisy"]
    with pytest.raises(UserError, match="requires human annotations"):
        load_splits(make_run("[a, b]", data, noise="given"))


def test_image_directories_may_have_different_classes():
    levels = {"ant": 40, "bee": 120, "cow": 200}
    for domain, names in {"a": ["bee", "cow"], "b": ["ant", "cow"], "t": list(levels)}.items():
        for name in names:
            Path(domain, name).mkdir(parents=True)
            for index in range(2):
                Image.new("L", (9, 9), levels[name]).save(f"{domain}/{name}/{index}.png")
    splits = load_splits(make_run("[a, b]", {name: {"train": name} for name in "abt"}))
    assert splits.class_names == tuple(levels)
    assert splits.source.y.tolist() == [1, 1, 2, 2, 0, 0, 2, 2]
    assert splits.source.x[:, 0, 0, 0].tolist() == [120, 120, 200, 200, 40, 40, 200, 200]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("[]", "length >= 1"),
        ("[toy-features-0, toy-features-0]", "names a data set twice"),
        ("[toy-features-0, toy-features-1]", "includes the target"),
        ("[toy-features-0, toy-feature-2]", "unknown data set 'toy-feature-2'"),
        ("[toy-features-0, toy-reviews-0]", r"dense \[64\] for 'toy-features-0' and sparse"),
        ("[toy-features-0, a]", "'toy-features-0' has none"),
    ],
)
def test_invalid_source_list_is_rejected(source, message):
    write_table("a", 20, 0)
    with pytest.raises(UserError, match=message):
        load_splits(make_run(source, format_tables("a"), target="toy-features-1"))


def test_seeded_as_gives_two_tasks_the_same_noisy_labels():
    tasks = "office31-dslr-amazon,office31-dinov2-dslr-amazon,office31-dslr-webcam"
    labels = load_cohort(make_smoke_runs("dann", tasks))[0].source.labels
    assert labels[0].equal(labels[1])
    assert not labels[0].equal(labels[2])
