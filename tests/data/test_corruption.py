"""`F` and `M` noise: the corruption of one image, and of a task's source."""

from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
from PIL import Image

from tests.helpers import make_smoke_runs
from wudabench.data.cohorts import load_cohort
from wudabench.data.corruption import corrupt_image
from wudabench.data.registry import attach_fingerprints
from wudabench.data.splits import load_raw_splits, load_splits
from wudabench.errors import UserError
from wudabench.io import pixel_cache
from wudabench.io.images import load_pixels
from wudabench.preprocessing import backbones


@pytest.fixture
def image_task(tmp_path, monkeypatch):
    """The path of a recipe for 40 source and 8 target image files."""
    monkeypatch.setenv("WUDABENCH_CACHE", str(tmp_path / "cache"))
    generator = np.random.default_rng(0)
    for domain, count in (("source", 40), ("target", 8)):
        for index in range(count):
            path = tmp_path / domain / f"class{index % 2}" / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(path)
    (tmp_path / "task.yaml").write_text(
        "extends: digits\ntasks: {mine: {source: a, target: b}}\n"
        "data: {a: {train: source}, b: {train: target}}"
    )
    return str(tmp_path / "task.yaml")


def load_task(task, noise, seed=0, **overrides):
    return load_splits(make_smoke_runs("dann", task, [seed], noise, **overrides)[0])


def find_changed(inputs, clean_inputs):
    return (np.asarray(inputs) != np.asarray(clean_inputs)).reshape(len(inputs), -1).any(axis=1)


@pytest.mark.parametrize("size", [120, 260])
def test_corruption_is_a_gaussian_blur_with_half_of_the_cells_replaced(size):
    # Red stays above blue in the blurred image, so exactly the replaced pixels are grey.
    blocks = np.random.default_rng(0).integers(100, size=(10, 10, 3)) + np.array([150, 80, 0])
    pixels = blocks.repeat(size // 10, axis=0).repeat(size // 10, axis=1).astype(np.uint8)
    corrupted = np.asarray(corrupt_image(Image.fromarray(pixels), np.random.default_rng(1)))
    is_grey = corrupted[..., 0] == corrupted[..., 2]
    cell_means = is_grey.reshape(10, size // 10, 10, size // 10).mean(axis=(1, 3))
    assert set(cell_means.ravel()) == {0, 1}
    assert cell_means.mean() == pytest.approx(0.5, abs=0.15)
    assert scipy.stats.kstest(corrupted[is_grey, 0] / 255, "beta", (0.5, 0.5)).statistic < 0.04
    sigma = 8 * size / 256
    expected = scipy.ndimage.gaussian_filter(
        pixels.astype(float), (sigma, sigma, 0), mode="nearest"
    )
    assert np.abs(corrupted - expected)[~is_grey].mean() < 0.7


@pytest.mark.parametrize("task", ["cifar10n", "pacs-photo", "office31-dslr-amazon"])
def test_seeds_and_rates_select_among_the_same_corrupted_copies(task):
    clean = load_task(task, "none")
    all_corrupted = load_task(task, "F100").source.x
    masks = {}
    for noise, seed in (("F40", 0), ("F40", 1), ("F20", 0)):
        splits = load_task(task, noise, seed)
        mask = masks[noise, seed] = find_changed(splits.source.x, clean.source.x)
        assert mask.mean() == pytest.approx(int(noise[1:]) / 100, abs=0.11)
        np.testing.assert_array_equal(splits.source.x[mask], all_corrupted[mask])
        np.testing.assert_array_equal(splits.source.y, clean.source.y)
        np.testing.assert_array_equal(splits.target.x, clean.target.x)
        np.testing.assert_array_equal(splits.test.x, clean.test.x)
    assert (masks["F40", 0] >= masks["F20", 0]).all()
    assert (masks["F40", 0] != masks["F40", 1]).any()


def test_mixed_noise_is_corruption_and_independent_label_noise_at_half_the_rate():
    data, truth = load_cohort(make_smoke_runs("dann", "pacs-photo", noise="M40,F20,S20,none"))
    mixed, corrupted, _, clean = data.source.rows
    inputs = [data.feature_store.get_part(rows) for rows in (mixed, corrupted, clean)]
    np.testing.assert_array_equal(inputs[0], inputs[1])
    assert data.source.labels[0].equal(data.source.labels[2])
    assert data.source.labels[1].equal(truth.source_labels[1])
    is_flipped = (data.source.labels[0] != truth.source_labels[0]).numpy()
    assert is_flipped[find_changed(inputs[0], inputs[2])].mean() == pytest.approx(0.2, abs=0.11)


def test_held_out_images_are_corrupted_like_the_training_images():
    held_outs = [load_task("mnist-synd", noise).held_out.x for noise in ("F40", "none")]
    assert find_changed(*held_outs).mean() == pytest.approx(0.4, abs=0.11)


def test_raw_splits_are_the_images_that_the_run_trains_on(image_task):
    for task in (image_task, "mnist-synd"):
        (run,) = make_smoke_runs("dann", task, noise="F40", holdout=0.25)
        for raw, encoded in zip(load_raw_splits(run).splits, load_splits(run).splits):
            np.testing.assert_array_equal(load_pixels(raw.x, 12, {}), encoded.x)


def test_features_of_corrupted_images_are_computed_once(image_task, tmp_path, monkeypatch):
    (tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "model" / name).write_text("{}")
    sample_counts = []

    def extract_features(samples, backbone, ranges):
        sample_counts.append(len(samples))
        return load_pixels(samples, 2, ranges).reshape(len(samples), -1).astype(np.float32)

    monkeypatch.setattr(backbones, "extract_features", extract_features)
    settings = {"backbone": str(tmp_path / "model"), "network": "shallow", "widths": [4]}
    clean = load_task(image_task, "none", **settings)
    for seed, noise in enumerate(("F40", "F40", "M80")):
        # A different `image_size` bypasses the cache in memory, and leaves the one on disk.
        splits = load_task(image_task, noise, seed, image_size=8 + seed, **settings)
        assert 0.15 < find_changed(splits.source.x, clean.source.x).mean() < 0.65
    assert sample_counts == [40, 8, 40]


def test_memory_mapped_pixels_for_fine_tuning_get_the_same_noise(image_task, monkeypatch):
    monkeypatch.setattr(pixel_cache, "MAX_UNCACHED_BYTES", 0)
    monkeypatch.setattr(pixel_cache, "MAX_IN_MEMORY_BYTES", 0)
    settings = {"finetune": True, "trunk": "torch.nn.Flatten"}
    for task in (image_task, "cifar10n"):
        inputs = load_task(task, "F40", **settings).source.x
        assert isinstance(inputs, pixel_cache.MappedImages)
        np.testing.assert_array_equal(np.asarray(inputs), load_task(task, "F40").source.x)
    mapped, in_memory = (
        load_cohort(make_smoke_runs("dann", "cifar10n", noise="I40", **overrides))[0]
        for overrides in (settings, {})
    )
    assert mapped.source.labels.equal(in_memory.source.labels)


@pytest.mark.parametrize("task", ["books-dvd", "crowd-dvd", "bing-sun"])
def test_built_in_source_without_images_is_rejected_before_any_download(task):
    with pytest.raises(UserError, match=f"'M40' corrupts images.*the source of {task}"):
        attach_fingerprints(make_smoke_runs("dann", task, noise="M40"))


@pytest.mark.usefixtures("working_directory")
def test_user_source_without_images_is_rejected():
    np.savez("rows.npz", X=np.eye(8), y=np.arange(8) % 2)
    Path("task.yaml").write_text(
        "tasks: {mine: {source: a, target: a}}\ndata: {a: {train: rows.npz}}"
    )
    with pytest.raises(UserError, match=r"requires images, but got dense \[8\] for 'a'"):
        load_task("task.yaml", "F40")
