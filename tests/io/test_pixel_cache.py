"""Images in the pixel cache, against the same images decoded into memory."""

import numpy as np
import pytest
import torch

from wudabench.data.feature_store import FeatureStore, compute_channel_means
from wudabench.io import pixel_cache
from wudabench.io.images import load_pixels
from wudabench.io.pixel_cache import MappedImages, load_cached_pixels
from wudabench.preprocessing.features import compute_gradient_histograms

IMAGES = np.random.default_rng(0).integers(256, size=(2, 9, 20, 24, 3), dtype=np.uint8)
PIXELS = [load_pixels(images, 16, {}) for images in IMAGES]


@pytest.fixture(autouse=True)
def map_all_images(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_CACHE", str(tmp_path))
    monkeypatch.setattr(pixel_cache, "MAX_UNCACHED_BYTES", 0)
    monkeypatch.setattr(pixel_cache, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(pixel_cache, "DECODING_CHUNK_SIZE", 2)


def test_selections_and_concatenations_match_arrays():
    first, second = (load_cached_pixels(images, 16, {}) for images in IMAGES)
    actual = np.concatenate([first[2:], second, first[[0]]])
    expected = np.concatenate([PIXELS[0][2:], PIXELS[1], PIXELS[0][[0]]])
    for indices in (np.arange(17) % 3 > 0, np.array([9, 0, 9, 4, 10]), slice(1, None), slice(0)):
        actual, expected = actual[indices], expected[indices]
        assert isinstance(actual, MappedImages) and actual.shape == expected.shape
        np.testing.assert_array_equal(np.asarray(actual), expected)
    np.testing.assert_array_equal(second[3], PIXELS[1][3])
    np.testing.assert_array_equal(np.concatenate([first, PIXELS[1]]), np.concatenate(PIXELS))
    np.testing.assert_array_equal(*map(compute_gradient_histograms, (first, PIXELS[0])))


def test_images_are_decoded_again_only_if_their_file_is_truncated(monkeypatch):
    (path,) = load_cached_pixels(IMAGES[0], 16, {}).paths
    with monkeypatch.context() as patch:
        patch.delattr(pixel_cache, "load_pixels")
        patch.setattr(pixel_cache, "MAX_IN_MEMORY_BYTES", 2**20)
        np.testing.assert_array_equal(load_cached_pixels(IMAGES[0], 16, {}), PIXELS[0])
    path.write_bytes(path.read_bytes()[:-1])
    np.testing.assert_array_equal(load_cached_pixels(IMAGES[0], 16, {}), PIXELS[0])
    assert load_cached_pixels(IMAGES[0][::-1], 16, {}).paths != (path,)


def test_feature_store_gathers_from_files_and_arrays():
    parts = [load_cached_pixels(IMAGES[0], 16, {}), PIXELS[1]]
    means = compute_channel_means(*parts)
    pixels = torch.from_numpy(np.concatenate(PIXELS)).float()
    torch.testing.assert_close(means, pixels.mean((0, 1, 2)))
    store = FeatureStore(parts)
    store.move_to(torch.device("cpu"))
    indices = torch.tensor([[17, 0, 8], [9, 9, 3]])
    expected = ((pixels[indices] - means) / 255).permute(0, 1, 4, 2, 3)
    assert store.reads_from_host
    assert torch.equal(store.gather(indices, means.repeat(2, 1)), expected)
