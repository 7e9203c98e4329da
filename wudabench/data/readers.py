"""Readers of the built-in data sets.

Each takes a data set's `paths`, and returns its training split followed by any test split.
"""

__lazy_modules__ = ["sklearn.datasets"]

import gzip
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import scipy.io
import scipy.sparse
from sklearn.datasets import load_svmlight_file

from wudabench.data import cifar
from wudabench.data.download import ImageDirectory
from wudabench.data.noise import Annotations
from wudabench.data.spec import DatasetSpec
from wudabench.errors import UserError
from wudabench.io.images import ImageFiles
from wudabench.recipes.tasks import parse_noise

# The generators whose token counts are cached as dense arrays and read as sparse matrices.
SPARSE_GENERATORS = ("generate_toy_reviews", "generate_toy_annotations")


class Split(NamedTuple):
    """Inputs `x` [sample, …] and labels `y` [sample].

    Images are `ImageFiles`, or uint8 arrays [sample, height, width] with an optional channel axis.
    """

    x: Any
    y: np.ndarray

    def take(self, indices: np.ndarray | slice) -> "Split":
        """Return the samples at `indices`."""
        rows = getattr(self.x, "iloc", self.x)  # A user's raw table is a DataFrame.
        return Split(rows[indices], self.y[indices])


def read_dataset(dataset: DatasetSpec) -> list[Split]:
    """Return the splits of `dataset`, after downloading or generating any absent file."""
    if not all(path.exists() for path in dataset.paths):
        dataset.fingerprint()
    try:
        if dataset.files:
            return READERS[dataset.format](dataset.paths)
        return _read_generated(dataset.cache_path, sparse=dataset.format in SPARSE_GENERATORS)
    except MemoryError:
        raise
    except Exception as error:  # Each parser raises different types for a corrupt file.
        remedy = dataset.files[0].remedy if dataset.files else "Delete it to have it regenerated"
        raise UserError(f"{dataset.paths[0]} is corrupt ({error}). {remedy}") from error


def read_annotations(dataset: DatasetSpec) -> Annotations | None:
    """Return the annotations of the training split of `dataset`, or None if it has none."""
    if dataset.format == "annotated_sentences":
        annotators, sentence_numbers, labels, _ = _read_annotation_columns(dataset.paths[0])
        sample_indices = np.unique(sentence_numbers, return_inverse=True)[1]
    elif dataset.format == "generate_toy_annotations":
        arrays = safetensors.numpy.load_file(dataset.cache_path)
        sample_indices, annotators, labels = arrays["votes"]
    elif dataset.format == "cifar10n":
        return _make_label_set_annotations(*cifar.read_labels(dataset.paths[0]))
    elif dataset.format == "generate_annotated_toy_images":
        arrays = safetensors.numpy.load_file(dataset.cache_path)
        return _make_label_set_annotations(arrays, arrays["train_y"])
    else:
        return None
    return Annotations.from_arrays(sample_indices, annotators, labels, read_dataset(dataset)[0].y)


def _make_label_set_annotations(
    arrays: Mapping[str, np.ndarray], true_labels: np.ndarray
) -> Annotations:
    label_sets = {parse_noise(name).type: arrays[name] for name in cifar.NOISY_LABEL_SETS}
    return Annotations.from_label_sets(label_sets, true_labels)


def _read_idx(paths: Sequence[Path]) -> list[Split]:
    """Read MNIST's gzipped IDX files. `paths` alternates between images and labels."""

    def read_payload(path: Path, header_size: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_size)

    return [
        Split(read_payload(image_path, 16).reshape(-1, 28, 28), read_payload(label_path, 8))
        for image_path, label_path in zip(paths[::2], paths[1::2])
    ]


def _read_image_mat(paths: Sequence[Path]) -> list[Split]:
    """Read SVHN's format, in which label 10 is the digit 0. One file is split 80/20 by index."""
    files = [scipy.io.loadmat(path) for path in paths]
    splits = [Split(file["X"].transpose(3, 0, 1, 2), file["y"].ravel() % 10) for file in files]
    if len(splits) == 2:
        return splits
    train_size = len(splits[0].y) * 4 // 5
    return [splits[0].take(slice(train_size)), splits[0].take(slice(train_size, None))]


def _read_reviews(paths: Sequence[Path]) -> list[Split]:
    options = {"n_features": 5000, "zero_based": True, "dtype": np.float32}
    return [Split(*load_svmlight_file(path, **options)) for path in paths]


def _read_feature_mat(paths: Sequence[Path]) -> list[Split]:
    file = scipy.io.loadmat(paths[0])
    labels = file["label"] if "label" in file else file["labels"]
    return [Split(file["fts"].astype(np.float32), labels.ravel())]


def _read_image_directory(paths: Sequence[Path]) -> list[Split]:
    files = ImageDirectory(str(paths[0].absolute())).list_images()
    return [Split(ImageFiles(np.array(files)), np.array([file.parent.name for file in files]))]


def _read_labelled_lines(paths: Sequence[Path]) -> list[Split]:
    """Read lines that hold a label, a tab and a text."""
    splits = []
    for path in paths:
        labels, texts = zip(*(line.split("\t", 1) for line in _read_lines(path)))
        splits.append(Split(np.array(texts, object), np.array(labels, int)))
    return splits


def _read_annotated_sentences(paths: Sequence[Path]) -> list[Split]:
    """Read the sentences of `paths[1:]` that `paths[0]` annotates.

    Sentences are numbered from 1 across both files, skipping the lines that are not ASCII.
    """
    lines = [line for path in paths[1:] for line in _read_lines(path) if line.isascii()]
    texts = np.array(lines, object)
    _, sentence_numbers, _, true_labels = _read_annotation_columns(paths[0])
    sentence_numbers, first_indices = np.unique(sentence_numbers, return_index=True)
    return [Split(texts[sentence_numbers - 1], true_labels[first_indices])]


def _read_annotation_columns(path: Path) -> list[np.ndarray]:
    """Return the annotators, sentence numbers, annotated labels and true labels."""
    annotators, *columns = np.loadtxt(path, str, delimiter=",", unpack=True, encoding="latin-1")
    return [annotators, *(column.astype(int) for column in columns)]


def _read_lines(path: Path) -> list[str]:
    return [line.decode("latin-1") for line in path.read_bytes().splitlines()]


def _read_generated(path: Path, sparse: bool) -> list[Split]:
    arrays = safetensors.numpy.load_file(path)
    convert = scipy.sparse.csr_matrix if sparse else np.asarray
    names = [name for name in ("train", "test") if f"{name}_x" in arrays]
    return [Split(convert(arrays[f"{name}_x"]), arrays[f"{name}_y"]) for name in names]


# The reader of each `DatasetSpec.format`.
READERS = {
    "idx": _read_idx,
    "image_mat": _read_image_mat,
    "reviews": _read_reviews,
    "feature_mat": _read_feature_mat,
    "image_directory": _read_image_directory,
    "cifar10n": lambda paths: [Split(*cifar.read_cifar10n(paths))],
    "stl10": lambda paths: [Split(*cifar.read_stl10(paths))],
    "labelled_lines": _read_labelled_lines,
    "annotated_sentences": _read_annotated_sentences,
}
