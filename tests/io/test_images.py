"""Image decoding across storage formats, and labels from directories, lists and tables."""

from functools import partial

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from wudabench.io.loader import load_data
from wudabench.preprocessing.encoder import Encoder

IMAGES = np.random.default_rng(0).integers(256, size=(6, 16, 16)).astype(np.uint8)


def store_as_alpha(intensity, image):
    return np.dstack([np.full((16, 16, 3), intensity, np.uint8), image])


CONVERSIONS = {
    "16 bits.png": lambda image: image.astype(np.uint16) * 257,
    "12 bits.png": lambda image: image.astype(np.uint16) * 16,
    "narrow range.tif": lambda image: image.astype(np.uint16) + 30_000,
    "signed.tif": lambda image: image.astype(np.int16) * 4 - 1000,
    "32 bits.tif": lambda image: image.astype(np.int32) * 100_000,
    "floats.tif": lambda image: image.astype(np.float32) / 255,
    "small floats.tif": lambda image: image.astype(np.float64) * 1e-7,
    "16-bit colour.png": lambda image: np.dstack([image] * 3).astype(np.uint16) * 3,
    "float colour.tif": lambda image: np.dstack([image] * 3).astype(np.float32) / 255,
    "white foreground.png": partial(store_as_alpha, 255),
    "black foreground.png": partial(store_as_alpha, 0),
    "grey and alpha.png": lambda image: np.dstack([np.full_like(image, 255), image]),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_decoding_preserves_image_content(name, tmp_path):
    encode_tiff = partial(imagecodecs.tiff_encode, photometric="rgb" if "colour" in name else None)
    encode = imagecodecs.png_encode if name.endswith("png") else encode_tiff
    for index, image in enumerate(IMAGES):
        (tmp_path / f"{index} {name}").write_bytes(encode(CONVERSIONS[name](image)))
    files = load_data(tmp_path, labelled=False).x
    encoder = Encoder("images", image_size=16)
    pixels, _ = encoder.fit_transform(files, files)
    assert abs(np.corrcoef(pixels[..., 0].ravel(), IMAGES.ravel())[0, 1]) > 0.999
    assert np.ptp(pixels) > 127
    assert np.array_equal(encoder.transform(files[2:3]), pixels[2:3])


@pytest.mark.parametrize("array", [IMAGES / 255, IMAGES[:, None].repeat(3, 1), 1.0 * IMAGES])
def test_float_and_channels_first_arrays_decode_exactly(array):
    pixels, _ = Encoder("images", image_size=16).fit_transform(array, array)
    assert np.array_equal(pixels[..., 1], IMAGES)


def save_images(directory, names):
    for name, image in zip(names, IMAGES):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / name)


IMAGE_LISTS = {
    "list.txt": "my images/b.png cat\nmy images/a.png dog\n",
    "tabs.txt": "my images\\b.png\tcat\r\n\r\nmy images\\a.png\tdog\r\n",
    "table.csv": "species,photo,by\ncat,my images/b.png,me\ndog,my images/a.png,you\n",
}


@pytest.mark.parametrize("name", IMAGE_LISTS)
def test_list_or_table_of_paths_gives_images_and_labels(name, tmp_path):
    save_images(tmp_path, ["my images/b.png", "my images/a.png"])
    (tmp_path / name).write_text(IMAGE_LISTS[name])
    data = load_data(tmp_path / name, labelled=True, label="species")
    pixels, _ = Encoder("images", image_size=16).fit_transform(data.x, data.x)
    assert data.labels.tolist() == ["cat", "dog"]
    assert np.array_equal(pixels[..., 0], IMAGES[:2])


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["train/cat", "train/dog", "val/cat"], ["cat", "dog", "cat"]),
        (["all/Test/dog", "all/Training/cat"], ["dog", "cat"]),
        (["train", "val"], ["", ""]),
        (["car", "train"], ["car", "train"]),
    ],
)
def test_split_directories_are_not_labels(directories, expected, tmp_path):
    save_images(tmp_path, [f"{directory}/0.png" for directory in directories])
    assert load_data(tmp_path, labelled=True).labels.tolist() == expected
