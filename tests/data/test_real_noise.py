"""Real label noise: the built-in crowd annotations, and a user's annotations in each format."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

from tests.helpers import make_smoke_runs, require_data
from wudabench.data.cohorts import load_cohort
from wudabench.data.download import AnnotationsFile
from wudabench.data.noise import Annotations
from wudabench.data.readers import read_dataset
from wudabench.data.registry import DATASETS, attach_fingerprints
from wudabench.errors import MissingDataError, UserError
from wudabench.recipes.runs import expand_grid

CLASSES = np.array(["cat", "dog", "fox"])
IMAGE_SETTINGS = {"network": "convolutional", "widths": [2] * 5}


@pytest.fixture
def table(tmp_path):
    """A table of 30 samples with true labels, which is also written as the target, t.csv."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=list("abc"))
    table["truth"] = np.resize(CLASSES, 30)
    table.to_csv(tmp_path / "t.csv", index=False)
    return table


@pytest.fixture
def image_list(tmp_path):
    """Write 12 images, and return `path label` lines with another root and noisy labels."""
    names = [f"{name}/frame_{number}.png" for name in CLASSES for number in range(4)]
    for index, name in enumerate(names):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (20 * index, 0, 0)).save(tmp_path / "photos" / name)
    return [f"/home/else/images/{name} {index % 3}" for index, name in enumerate(names)]


def make_user_runs(directory, source, target="t.csv", noise="given", **settings):
    domains = {"s": source, "t": {"train": target, "label": "truth"}}
    recipe = {"tasks": {"own": {"source": "s", "target": "t"}}, "data": domains}
    (directory / "task.yaml").write_text(yaml.safe_dump(recipe))
    runs = make_smoke_runs("dann", str(directory / "task.yaml"), noise=noise, **settings)
    return attach_fingerprints(runs)[0]


def make_image_list_runs(directory, lines):
    (directory / "list.txt").write_text("\n".join(lines))
    source = {"train": "photos", "noisy_file": "list.txt"}
    return make_user_runs(directory, source, "photos", **IMAGE_SETTINGS)


@pytest.mark.parametrize("seed", range(5))
def test_selected_labels_are_exactly_those_tied_for_the_best_rank(seed):
    generator = np.random.default_rng(seed)
    true_labels = generator.integers(3, size=40)

    def draw_label(index):
        return true_labels[index] if generator.random() < 0.5 else generator.integers(3)

    entries = [
        (index, f"w{annotator}", draw_label(index))
        for index in range(40)
        for annotator in generator.choice(9, generator.integers(1, 6), replace=False)
    ]
    accuracy = {
        annotator: np.mean(
            [label == true_labels[index] for index, name, label in entries if name == annotator]
        )
        for _, annotator, _ in entries
    }
    annotations = Annotations.from_arrays(*map(np.array, zip(*entries)), true_labels)
    rank_functions = {
        "vote": lambda annotator, label, counts: 0,
        "majority": lambda annotator, label, counts: -counts[label],
        "worst-voter": lambda annotator, label, counts: accuracy[annotator],
    }
    for noise, compute_rank in rank_functions.items():
        draws = np.array([annotations.select_labels(noise, generator) for _ in range(100)])
        for index in range(40):
            candidates = [entry[1:] for entry in entries if entry[0] == index]
            counts = Counter(label for _, label in candidates)
            ranks = [compute_rank(annotator, label, counts) for annotator, label in candidates]
            expected = {label for (_, label), rank in zip(candidates, ranks) if rank == min(ranks)}
            assert set(draws[:, index]) == expected


@require_data("film-sentences", "books-text")
def test_crowd_error_rates_match_the_published_rates():
    noises = ["none", "majority", "vote", "worst-voter"]
    data, ground_truth = load_cohort(expand_grid(["crowd-books"], ["dann"], "paper", noises, [0]))
    error_rates = (data.source.labels != ground_truth.source_labels).float().mean(dim=1)
    assert data.sizes == (4999, 1600)
    assert ground_truth.test_indices.shape[1] == 400
    assert error_rates.tolist() == pytest.approx([0, 0.11, 0.21, 0.40], abs=0.015)


@require_data("film-sentences")
def test_crowd_sentences_come_from_the_file_of_their_true_class():
    (sentences,) = read_dataset(DATASETS["film-sentences"])
    _, positive_path, negative_path = DATASETS["film-sentences"].paths
    for label, path in ((1, positive_path), (0, negative_path)):
        assert set(sentences.x[sentences.y == label]) <= set(path.read_text("latin-1").split("\n"))


def test_annotation_hash_ignores_annotator_names(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_DATA", str(tmp_path))
    texts = {
        "official": "A,1,0,1\nB,1,1,1\nA,2,0,0\n",
        "renamed": "W2,1,1,1\r\nW1,1,0,1\r\nW1,2,0,0",
        "reassigned": "A,1,0,1\nB,1,1,1\nB,2,0,0",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    expected = AnnotationsFile("official")._hash_content()
    renamed = AnnotationsFile("renamed", "other bytes", content_hash=expected)
    assert renamed.fingerprint() == expected
    with pytest.raises(UserError, match="modified"):
        AnnotationsFile("reassigned", "other bytes", content_hash=expected).fingerprint()


def test_held_out_samples_keep_their_annotations():
    full_data, full_truth = load_cohort(make_smoke_runs("dann", "crowd-dvd", noise="majority"))
    data, truth = load_cohort(make_smoke_runs("dann", "crowd-dvd", noise="majority", holdout=0.25))
    full_error_count = (full_data.source.labels != full_truth.source_labels).sum()
    error_count = (data.source.labels != truth.source_labels).sum()
    assert 0 < error_count <= full_error_count
    assert data.source.labels.sum() + truth.held_out_labels.sum() == full_data.source.labels.sum()


def test_noisy_column_supplies_the_labels_and_is_not_a_feature(table, tmp_path):
    noisy_labels = np.random.default_rng(1).integers(3, size=30)
    table.assign(Said=np.char.upper(CLASSES[noisy_labels])).to_csv(tmp_path / "s.csv", index=False)
    source = {"train": "s.csv", "label": "truth", "noisy": "said"}
    data, ground_truth = load_cohort(make_user_runs(tmp_path, source, noise="given,none"))
    assert data.source.labels.tolist() == [noisy_labels.tolist(), [0, 1, 2] * 10]
    assert data.feature_store.input_shape == (3,)
    assert ground_truth.source_labels[0].tolist() == [0, 1, 2] * 10


@pytest.mark.parametrize("id_column", ["Item", "row"])
def test_annotations_in_columns_and_in_a_file_give_the_same_labels(id_column, table, tmp_path):
    generator = np.random.default_rng(2)
    annotations = {name: generator.choice([*CLASSES, ""], 30) for name in ("ann", "bo")}
    annotations["cy"] = generator.choice(CLASSES, 30)
    table.loc[4, "truth"] = ""  # A dropped row must not shift the other rows' annotations.
    table.assign(**annotations).to_csv(tmp_path / "wide.csv", index=False)
    table.assign(item=generator.permutation(30) + 100).to_csv(tmp_path / "s.csv", index=False)
    ids = pd.read_csv(tmp_path / "s.csv").item if id_column == "Item" else range(1, 31)
    long_table = pd.DataFrame({id_column: ids, **annotations}).melt(
        id_column, var_name="Worker", value_name="Vote"
    )
    long_table.sample(frac=1, random_state=0).to_csv(tmp_path / "votes.csv", sep=";", index=False)
    if id_column == "row":
        table.to_csv(tmp_path / "s.csv", index=False)
    column_source = {"train": "wide.csv", "label": "truth", "noisy": list(annotations)}
    file_source = {"train": "s.csv", "label": "truth", "noisy_file": "votes.csv"}

    noises = "vote,majority,worst-voter"
    from_columns, _ = load_cohort(make_user_runs(tmp_path, column_source, noise=noises))
    from_file, _ = load_cohort(make_user_runs(tmp_path, file_source, noise=noises))
    assert from_columns.source.labels.tolist() == from_file.source.labels.tolist()
    assert from_columns.feature_store.input_shape == (3,)
    assert from_file.feature_store.input_shape == (3,)
    for index, label in zip(np.delete(np.arange(30), 4), from_file.source.labels[0]):
        assert CLASSES[label] in [labels[index] for labels in annotations.values()]
    with pytest.raises(UserError, match="several labels"):
        load_cohort(make_user_runs(tmp_path, column_source))


def test_image_list_is_matched_by_path_suffix_and_is_part_of_the_key(image_list, tmp_path):
    numbered_runs = make_image_list_runs(tmp_path, image_list[::-1])
    assert load_cohort(numbered_runs)[0].source.labels[0].tolist() == [0, 1, 2] * 4
    windows_lines = [line[:-1].replace("/", "\\") + "Dog" for line in image_list]
    named_runs = make_image_list_runs(tmp_path, windows_lines)
    assert load_cohort(named_runs)[0].source.labels[0].tolist() == [1] * 12
    assert named_runs[0].key != numbered_runs[0].key


@pytest.mark.parametrize(
    ("edit_lines", "message"),
    [
        (lambda lines: lines[1:], "no noisy label for 1 samples.*frame_0"),
        (lambda lines: [*lines, "cat/other.png 1"], "other.png', which is not in the source"),
        (lambda lines: [line[:-1] + "3" for line in lines], "numbered from 0"),
        (lambda lines: [line[:-1] + "owl" for line in lines], "'owl', which the source lacks"),
    ],
)
def test_image_list_that_does_not_match_the_source_is_rejected(
    edit_lines, message, image_list, tmp_path
):
    with pytest.raises(UserError, match=message):
        load_cohort(make_image_list_runs(tmp_path, edit_lines(image_list)))


@require_data("office31-dslr", "office31-webcam")
def test_image_list_relabels_the_built_in_office31(tmp_path):
    (dslr,) = read_dataset(DATASETS["office31-dslr"])
    shifted_labels = (np.unique(dslr.y, return_inverse=True)[1] + 1) % 31
    lines = (
        f"./dslr/images/{path.parent.name}/{path.name} {label}"
        for path, label in zip(dslr.x.paths, shifted_labels)
    )
    (tmp_path / "list.txt").write_text("\n".join(lines))
    (tmp_path / "task.yaml").write_text(
        "extends: office31\ntasks: {fixed: {source: office31-dslr, target: office31-webcam}}\n"
        "data: {office31-dslr: {noisy_file: list.txt}}\nnoise: [given]"
    )
    overrides = IMAGE_SETTINGS | {"backbone": None, "max_rows": 62, "image_size": 8}
    runs = expand_grid([str(tmp_path / "task.yaml")], ["dann"], "paper", None, [0], overrides)
    data, ground_truth = load_cohort(runs)
    assert data.classes == 31
    assert data.source.labels.equal((ground_truth.source_labels + 1) % 31)


def test_real_noise_is_rejected_for_a_task_without_annotations():
    with pytest.raises(UserError, match="'vote' requires human annotations"):
        load_cohort(make_smoke_runs("dann", noise="vote"))


def test_missing_or_incomplete_image_directory_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_DATA", str(tmp_path))
    with pytest.raises(MissingDataError, match="domain_adaptation_images"):
        DATASETS["office31-dslr"].fingerprint()
    (tmp_path / "office31/dslr/images/mug").mkdir(parents=True)
    with pytest.raises(UserError, match=r"has 0 images.*expected 498"):
        DATASETS["office31-dslr"].fingerprint()
