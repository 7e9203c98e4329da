"""The list of built-in data sets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wudabench.data import origins
from wudabench.data.archives import ArchivedImageDirectory, list_archived_files
from wudabench.data.download import AnnotationsFile, BuiltFile, DataFile, ImageDirectory
from wudabench.data.spec import DatasetSpec
from wudabench.recipes.tasks import strip_separators

# The names of the sentiment labels.
POLARITIES = {0: "negative", 1: "positive"}
SIGNED_POLARITIES = {-1: "negative", 1: "positive"}


def list_datasets() -> list[DatasetSpec]:
    """Return every built-in data set, with the paper's first and the stand-ins last."""
    return [
        *_list_paper_datasets(),
        *_list_additional_datasets(),
        *_list_vision_datasets(),
        *_list_stand_ins(),
    ]


def _list_paper_datasets() -> list[DatasetSpec]:
    mnist_files = tuple(
        DataFile(f"mnist/{name}", checksum, origins.MNIST_MIRRORS, unpacked_md5=md5)
        for name, (checksum, md5) in origins.MNIST_FILES.items()
    )
    synd_files = tuple(
        DataFile(f"synd/{name}", checksum, origins.SYND_MIRRORS)
        for name, checksum in origins.SYND_FILES.items()
    )
    svhn_files = tuple(
        DataFile(f"svhn/{name}", checksum, origins.SVHN_MIRRORS)
        for name, checksum in origins.SVHN_FILES.items()
    )
    datasets = [
        DatasetSpec("mnist", "idx", mnist_files),
        DatasetSpec("synd", "image_mat", synd_files),
        DatasetSpec("svhn", "image_mat", svhn_files),
    ]
    for domain, checksums in origins.AMAZON_FILES.items():
        files = tuple(
            DataFile(f"amazon/{domain}_{split}.svmlight", checksum, origins.AMAZON_MIRRORS)
            for split, checksum in checksums.items()
        )
        datasets.append(DatasetSpec(domain, "reviews", files, class_names=SIGNED_POLARITIES))
    for domain in ("bing", "caltech256", "imagenet", "sun"):
        file = DataFile(f"objects/dense_{domain}_decaf7.mat", manual_source=origins.DECAF_SOURCE)
        datasets.append(DatasetSpec(domain, "feature_mat", (file,)))
    return datasets


def _list_additional_datasets() -> list[DatasetSpec]:
    """Return Office-31, the crowd-labelled sentences and the review texts."""
    datasets = []
    for domain, image_count in origins.OFFICE31_IMAGE_COUNTS.items():
        directory = ImageDirectory(
            f"office31/{domain}/images",
            manual_source=origins.OFFICE31_SOURCE,
            image_count=image_count,
        )
        datasets.append(DatasetSpec(f"office31-{domain}", "image_directory", (directory,)))
    annotations_file = AnnotationsFile(
        "crowd_polarity/SP.csv",
        origins.ANNOTATION_CHECKSUM,
        origins.ANNOTATION_MIRRORS,
        content_hash=origins.ANNOTATION_CONTENT_HASH,
    )
    sentence_files = (
        DataFile(f"crowd_polarity/{name}", checksum, origins.SENTENCE_MIRRORS)
        for name, checksum in origins.SENTENCE_FILES.items()
    )
    files: tuple[DataFile, ...] = (annotations_file, *sentence_files)
    datasets.append(
        DatasetSpec("film-sentences", "annotated_sentences", files, class_names=POLARITIES)
    )
    for domain, checksums in origins.REVIEW_TEXT_FILES.items():
        files = tuple(
            DataFile(f"review_texts/{domain}.task.{split}", checksum, origins.REVIEW_TEXT_MIRRORS)
            for split, checksum in zip(("train", "test"), checksums)
        )
        name = f"{domain.partition('_')[0]}-text"
        datasets.append(DatasetSpec(name, "labelled_lines", files, class_names=POLARITIES))
    return datasets


def _list_vision_datasets() -> list[DatasetSpec]:
    """Return CIFAR-10N, STL-10, PACS and Office-Home."""
    cifar_files = list_archived_files(
        DataFile(
            "cifar-10-binary.tar.gz", origins.CIFAR10_ARCHIVE_CHECKSUM, origins.CIFAR10_MIRRORS
        ),
        "cifar-10-batches-bin",
        origins.CIFAR10_FILES,
    )
    labels_file = DataFile(
        "cifar10n/CIFAR-10_human.pt", origins.CIFAR10N_CHECKSUM, origins.CIFAR10N_MIRRORS
    )
    stl_files = list_archived_files(
        DataFile("stl10_binary.tar.gz", origins.STL10_ARCHIVE_CHECKSUM, origins.STL10_MIRRORS),
        "stl10_binary",
        origins.STL10_FILES,
    )
    datasets = [
        DatasetSpec("cifar10n", "cifar10n", (labels_file, *cifar_files)),
        DatasetSpec("stl10", "stl10", stl_files),
    ]
    directory: ImageDirectory
    for domain, image_count in origins.PACS_IMAGE_COUNTS.items():
        directory = ArchivedImageDirectory(
            f"pacs/{domain}",
            image_count=image_count,
            archive=DataFile(f"pacs/{origins.PACS_COMMIT}.tar.gz", mirrors=origins.PACS_MIRRORS),
            content_hashes=tuple(origins.PACS_CONTENT_HASHES.items()),
        )
        datasets.append(DatasetSpec(f"pacs-{domain}", "image_directory", (directory,)))
    for domain, image_count in origins.OFFICEHOME_IMAGE_COUNTS.items():
        directory = ImageDirectory(
            f"officehome/{domain}",
            manual_source=origins.OFFICEHOME_SOURCE,
            image_count=image_count,
            requires_count=False,
            other_roots=("OfficeHomeDataset_10072016",),
        )
        name = f"officehome-{strip_separators(domain)}"
        datasets.append(DatasetSpec(name, "image_directory", (directory,)))
    return datasets


def _build_svhn(paths: Sequence[Path]) -> None:
    from wudabench.data.recropped_svhn import build_recropped_svhn

    build_recropped_svhn(paths)


def _make_synthetic(name: str, function_name: str, **arguments: Any) -> DatasetSpec:
    return DatasetSpec(name, function_name, stand_in=True, arguments=arguments)


def _list_stand_ins() -> list[DatasetSpec]:
    svhn_subset = DataFile("svhn/svhn_10k.mat", manual_source=origins.USER_SUPPLIED_SOURCE)
    command = "`wudabench data fetch svhn-recropped`, which downloads about 0.7 GB of images"
    recropped_files = tuple(
        BuiltFile(f"svhn_recropped/{name}", manual_source=command) for name in origins.SVHN_FILES
    )
    datasets = [
        DatasetSpec(
            "svhn-recropped", "image_mat", recropped_files, stand_in=True, builder=_build_svhn
        ),
        DatasetSpec("svhn-10k", "image_mat", (svhn_subset,), stand_in=True),
        _make_synthetic("mnist-5k", "load_packaged_mnist"),
        _make_synthetic("synd-rendered", "render_digits", train=100_000, test=10_000),
        _make_synthetic("synd-rendered-10k", "render_digits", train=10_000, test=2_000),
        _make_synthetic("synd-rendered-1k", "render_digits", train=1_000, test=200),
    ]
    for domain in ("amazon", "dslr", "webcam"):
        path = f"office_caltech10/{domain}.mat"
        file = DataFile(path, manual_source=origins.USER_SUPPLIED_SOURCE)
        datasets.append(DatasetSpec(f"office-{domain}", "feature_mat", (file,), stand_in=True))
    for index in range(4):
        datasets += [
            _make_synthetic(f"toy-reviews-{index}", "generate_toy_reviews", domain=index),
            _make_synthetic(f"toy-features-{index}", "generate_toy_features", domain=index),
        ]
    datasets.append(_make_synthetic("toy-votes", "generate_toy_annotations"))
    datasets.append(_make_synthetic("toy-image-votes", "generate_annotated_toy_images"))
    datasets.append(_make_synthetic("toy-images", "generate_toy_images", domain=1))
    datasets.append(_make_synthetic("toy-images-2", "generate_toy_images", domain=2))
    # These have the shape of the Amazon reviews, for timing where those are absent.
    for index in range(2):
        name = f"toy-reviews-large-{index}"
        datasets.append(
            _make_synthetic(name, "generate_toy_reviews", domain=index, words=5000, rows=2000)
        )
    return datasets
