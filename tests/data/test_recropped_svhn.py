"""Building `svhn-recropped` from an archive of images and bounding boxes."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from wudabench.cli import main
from wudabench.data.readers import read_dataset
from wudabench.data.recropped_svhn import ARCHIVE
from wudabench.data.registry import DATASETS
from wudabench.errors import MissingDataError

ANNOTATION = """<annotation><object><name>{}</name><bndbox>
<xmin>20</xmin><ymin>4</ymin><xmax>28</xmax><ymax>36</ymax></bndbox></object></annotation>"""


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_DATA", str(tmp_path))
    ARCHIVE.path.parent.mkdir()


def add_file(archive, name, content):
    member = tarfile.TarInfo(f"svhn-dataset/{name}")
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def test_fetch_crops_a_square_around_each_digit_in_numeric_order():
    images = np.random.default_rng(0).integers(256, size=(3, 40, 50, 3), dtype=np.uint8)
    # The split, the image's number, the annotation's number and the label.
    entries = [("train", 10, 10, 0), ("train", 9, 9, 7), ("test", 11, 1, 3)]
    with tarfile.open(ARCHIVE.path, "w:gz") as archive:
        for image, (split, number, annotation, label) in zip(images, entries):
            png = io.BytesIO()
            Image.fromarray(image).save(png, "png")
            add_file(archive, f"images/{split}/{number}.png", png.getvalue())
            xml = ANNOTATION.format(label).encode()
            add_file(archive, f"annotations/{split}/{annotation}.xml", xml)
    assert main(["data", "fetch", "svhn-recropped"]) == 0
    train, test = read_dataset(DATASETS["svhn-recropped"])
    assert [*train.y, *test.y] == [7, 0, 3]
    np.testing.assert_array_equal([*train.x, *test.x], images[[1, 0, 2], 4:36, 8:40])


def test_missing_files_name_the_fetch_command():
    with pytest.raises(MissingDataError, match="wudabench data fetch svhn-recropped"):
        DATASETS["svhn-recropped"].fingerprint()


def test_corrupt_archive_is_named(capsys):
    ARCHIVE.path.write_bytes(b"not an archive")
    assert main(["data", "fetch", "svhn-recropped"]) == 2
    assert f"{ARCHIVE.path} is corrupt" in capsys.readouterr().out
