"""CIFAR-10N, STL-10, PACS and Office-Home: their formats, archives and directories."""

import hashlib
import io
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import make_smoke_runs, require_data
from wudabench.data import cifar
from wudabench.data.archives import ArchivedImageDirectory, list_archived_files
from wudabench.data.cohorts import load_cohort
from wudabench.data.download import DataFile
from wudabench.data.readers import read_annotations, read_dataset
from wudabench.data.registry import DATASETS, attach_fingerprints
from wudabench.data.splits import load_splits
from wudabench.errors import MissingDataError, UserError
from wudabench.recipes.loader import hash_json
from wudabench.recipes.runs import expand_grid
from wudabench.recipes.tasks import load_tasks, parse_noise

FROG = 6
MEMBERS = {"set/a.bin": b"a", "set/b.bin": b"b"}


@pytest.fixture
def server(server_url, monkeypatch):
    """The base URL of a local server, from which a failed download is not retried."""
    monkeypatch.setattr("wudabench.data.download.RETRY_COUNT", 0)
    return f"{server_url}/"


def write_archive(path, members):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"


def make_archived_files(checksum, url):
    checksums = {name[4:]: hashlib.sha256(content).hexdigest() for name, content in MEMBERS.items()}
    return list_archived_files(DataFile("set.tar.gz", checksum, (url,)), "set", checksums)


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*.*"))


def write_cifar10n(generator):
    """Write 100 images in the official layout. Return them, and the label sets."""
    images = generator.integers(256, size=(100, 32, 32, 3), dtype=np.uint8)
    names = ("clean_label", *cifar.NOISY_LABEL_SETS)
    label_sets = {name: generator.integers(10, size=100) for name in names}
    label_path, *batch_paths = DATASETS["cifar10n"].paths
    label_path.parent.mkdir(parents=True)
    batch_paths[0].parent.mkdir()
    torch.save(label_sets, label_path)
    for path, indices in zip(batch_paths, np.split(np.arange(100), 5)):
        with path.open("wb") as file:
            for index in indices:
                file.write(bytes([label_sets["clean_label"][index]]))
                file.writelines(images[index, :, :, channel].tobytes() for channel in range(3))
    return images, label_sets


def test_cifar10n_gives_each_published_label_set_without_frogs(data_directory):
    images, label_sets = write_cifar10n(np.random.default_rng(0))
    kept = [i for i in range(100) if all(labels[i] != FROG for labels in label_sets.values())]
    (split,) = read_dataset(DATASETS["cifar10n"])
    np.testing.assert_array_equal(split.x, images[kept])
    np.testing.assert_array_equal(split.y, cifar.CIFAR10_CLASSES[label_sets["clean_label"][kept]])
    annotations = read_annotations(DATASETS["cifar10n"])
    for name in cifar.NOISY_LABEL_SETS:
        labels = annotations.select_labels(parse_noise(name).type, np.random.default_rng(0))
        np.testing.assert_array_equal(labels, cifar.CIFAR10_CLASSES[label_sets[name][kept]])


def test_cifar10n_label_file_may_hold_only_arrays(data_directory):
    _, label_sets = write_cifar10n(np.random.default_rng(0))
    torch.save(label_sets | {"other": io.BytesIO()}, DATASETS["cifar10n"].paths[0])
    with pytest.raises(UserError, match=r"CIFAR-10_human\.pt is corrupt"):
        read_dataset(DATASETS["cifar10n"])


def test_stl10_is_column_major_and_has_the_classes_of_cifar10n(data_directory):
    images = np.random.default_rng(0).integers(256, size=(10, 96, 96, 3), dtype=np.uint8)
    image_path, label_path = DATASETS["stl10"].paths
    image_path.parent.mkdir(parents=True)
    image_path.write_bytes(b"".join(image.tobytes(order="F") for image in images))
    label_path.write_bytes(bytes(range(1, 11)))
    (split,) = read_dataset(DATASETS["stl10"])
    np.testing.assert_array_equal(split.x, np.delete(images, 7, axis=0))
    assert " ".join(split.y) == "airplane bird automobile cat deer dog horse ship truck"


@require_data("cifar10n")
def test_cifar10n_has_the_documented_error_rates():
    label_sets, true_labels = cifar.read_labels(DATASETS["cifar10n"].paths[0])
    rates = [round(100 * np.mean(labels != true_labels), 1) for labels in label_sets.values()]
    assert (len(true_labels), rates) == (43_428, [16.0, 16.9, 16.3, 8.1, 38.0])


def test_label_sets_follow_subsampling_and_do_not_depend_on_the_seed():
    runs = make_smoke_runs("dann", "cifar10n", [0, 1], "worse_label", max_rows=50, holdout=0.2)
    data, _ = load_cohort(runs)
    (split,) = read_dataset(DATASETS["toy-image-votes"])
    worst_labels = read_annotations(DATASETS["toy-image-votes"]).label_sets["worst-voter"]
    labels_by_image = {image.tobytes(): label for image, label in zip(split.x, worst_labels)}
    expected = [labels_by_image[image.tobytes()] for image in load_splits(runs[0]).source.x]
    assert data.source.labels.tolist() == [expected, expected]


def test_label_set_of_cifar10n_is_rejected_for_other_annotations():
    with pytest.raises(UserError, match="'random2' is a label set of cifar10n"):
        load_splits(make_smoke_runs("dann", "crowd-dvd", noise="random2")[0])


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [
        ("random_label1 Random-1 rand1", "random1"),
        ("aggre_label aggre Aggregate", "majority"),
        ("worse_label worst worst_voter", "worst-voter"),
        ("clean_label clean F0", "none"),
        ("m40 M40.0", "M40"),
    ],
)
def test_noise_spellings_have_one_name(spellings, expected):
    assert {str(parse_noise(spelling)) for spelling in spellings.split()} == {expected}


def test_built_in_task_names_ignore_separators():
    assert load_tasks("PACS-art-painting", "paper") == load_tasks("pacs-art_painting", "paper")
    assert len(load_tasks("office-home", "paper")) == 12


def test_archive_is_downloaded_once_and_only_its_needed_members_are_kept(
    server, data_directory, tmp_path, capsys
):
    checksum = write_archive(tmp_path / "set.tar.gz", MEMBERS | {"set/unused.bin": b"c"})
    for file in make_archived_files(checksum, server):
        assert file.fingerprint() == file.checksum
    assert list_files(data_directory) == list(MEMBERS)
    assert capsys.readouterr().err.count("Downloading") == 1


def test_archive_with_the_wrong_checksum_is_not_unpacked(server, data_directory, tmp_path):
    write_archive(tmp_path / "set.tar.gz", MEMBERS)
    with pytest.raises(MissingDataError, match=r"set/a\.bin .* wrong checksum.*set\.tar\.gz"):
        make_archived_files(f"md5:{'0' * 32}", server)[0].fingerprint()
    assert not list_files(data_directory)


@pytest.mark.parametrize("is_unpacked", [True, False])
def test_custom_mirror_may_serve_the_archive_or_its_members(
    is_unpacked, server, tmp_path, monkeypatch
):
    checksum = write_archive(tmp_path / "set.tar.gz", MEMBERS)
    if is_unpacked:
        with tarfile.open(tmp_path / "set.tar.gz") as archive:
            archive.extractall(tmp_path, filter="data")
        (tmp_path / "set.tar.gz").unlink()
    monkeypatch.setenv("WUDABENCH_MIRROR", server)
    file = make_archived_files(checksum, f"{server}absent/")[1]
    assert file.fingerprint() == file.checksum


def test_supplied_archive_is_unpacked_offline_and_kept(data_directory):
    data_directory.mkdir()
    archive_path = data_directory / "set.tar.gz"
    file = make_archived_files(write_archive(archive_path, MEMBERS), "http://127.0.0.1/")[0]
    content = archive_path.read_bytes()
    archive_path.write_bytes(content[:40])
    with pytest.raises(UserError, match=r"set\.tar\.gz is corrupt"):
        file.fingerprint()
    archive_path.write_bytes(content)
    file.fingerprint()
    assert list_files(data_directory) == ["set.tar.gz", *MEMBERS]


def test_archived_image_directories_are_verified_by_content(server, data_directory, tmp_path):
    members = {"repository/PACS/photo/dog/1.jpg": b"1", "repository/PACS/sketch/dog/2.png": b"2"}
    write_archive(tmp_path / "commit.tar.gz", members | {"repository/README.md": b""})
    hashes = [hash_json([("dog", hashlib.sha256(text).hexdigest())]) for text in members.values()]
    directory = ArchivedImageDirectory(
        "pacs/sketch",
        image_count=1,
        archive=DataFile("pacs/commit.tar.gz", mirrors=(server,)),
        content_hashes=(("photo", hashes[0]), ("sketch", hashes[1])),
    )
    assert directory.fingerprint() == hashes[1]
    assert list_files(data_directory) == ["pacs/photo/dog/1.jpg", "pacs/sketch/dog/2.png"]
    with pytest.raises(UserError, match="photo has the wrong checksum"):
        replace(directory, name="other/photo", content_hashes=(("photo", "0"),)).fingerprint()
    assert not (data_directory / "other").exists()


@pytest.mark.parametrize(
    ("root", "last_domain", "image_size"),
    [("officehome", "Real World", 8), ("OfficeHomeDataset_10072016", "Real_World", 9)],
)
def test_officehome_reads_generated_directories(
    root, last_domain, image_size, data_directory, caplog
):
    for domain_index, domain in enumerate(("Art", "Clipart", "Product", last_domain)):
        for name in ("Alarm_Clock", "Bike", "TV"):
            (data_directory / root / domain / name).mkdir(parents=True)
            for index in range(image_size - 7):
                image = Image.new("L", (12, 10), 50 * domain_index)
                image.save(data_directory / root / domain / name / f"{index}.jpg")
    overrides = {"backbone": None, "image_size": image_size}
    runs, errors = attach_fingerprints(
        expand_grid(["officehome"], ["dann"], "paper", ["none"], [0], overrides)
    )
    assert (len(runs), errors) == (12, [])
    assert "expected 4357, so its results are not comparable" in caplog.text
    splits = load_splits(runs[-1])
    assert splits.class_names == ("Alarm_Clock", "Bike", "TV")
    assert (splits.source.x.mean(), splits.target.x.mean()) == (150, 100)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "officehome-realworld",
            r"no automatic download.*OfficeHomeDataset.*officehome/Real World",
        ),
        ("pacs-photo", r"pacs/photo is missing.*WUDABENCH_OFFLINE.*Homework3-PACS"),
        ("stl10", r"test_X\.bin is missing.*stl10_binary\.tar\.gz and unpack it in"),
    ],
)
def test_missing_data_set_says_how_to_get_it(name, message, data_directory):
    with pytest.raises(MissingDataError, match=message):
        DATASETS[name].fingerprint()
