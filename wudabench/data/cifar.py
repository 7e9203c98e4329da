"""Readers of CIFAR-10N and STL-10, restricted to the nine classes that they share.

Labels are class names. An image is dropped if any label set calls it a frog, so that every noise
has the same samples.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

CIFAR10_CLASSES = np.array(
    ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
)
# In the order of STL-10's labels, which count from 1. Its "car" is CIFAR-10's "automobile".
STL10_CLASSES = np.array(
    ["airplane", "bird", "automobile", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"]
)
# The keys of CIFAR-10N's file, besides "clean_label".
NOISY_LABEL_SETS = ("random_label1", "random_label2", "random_label3", "aggre_label", "worse_label")


def read_cifar10n(paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Return images [sample, 32, 32, 3] and true labels. `paths` starts with the label file."""
    label_sets, is_kept = _load_label_sets(paths[0])
    # A record is a label byte, then the red, green and blue planes.
    records = np.concatenate([np.fromfile(path, np.uint8).reshape(-1, 3073) for path in paths[1:]])
    if not np.array_equal(CIFAR10_CLASSES[records[:, 0]], label_sets["clean_label"]):
        raise ValueError(f"its clean labels are not those of the images in {paths[1].parent}")
    images = records[is_kept, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), label_sets["clean_label"][is_kept]


def read_labels(path: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the noisy label sets and the true labels of the samples of `read_cifar10n`."""
    label_sets, is_kept = _load_label_sets(path)
    noisy_labels = {name: label_sets[name][is_kept] for name in NOISY_LABEL_SETS}
    return noisy_labels, label_sets["clean_label"][is_kept]


def read_stl10(paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray]:
    """Return images [sample, 96, 96, 3] and labels. `paths` has the file of each."""
    labels = STL10_CLASSES[np.fromfile(paths[1], np.uint8) - 1]
    # Each colour plane is stored in column-major order.
    images = np.fromfile(paths[0], np.uint8).reshape(len(labels), 3, 96, 96).transpose(0, 3, 2, 1)
    is_kept = labels != "monkey"
    return images[is_kept], labels[is_kept]


def _load_label_sets(path: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return every label set in `path`, and a mask of the samples that none labels as a frog."""
    import torch

    # The file is a pickle from NumPy 1. Allow only what rebuilds an integer array.
    reconstruct = np.empty(0).__reduce__()[0]
    allowed: list = [(reconstruct, "numpy.core.multiarray._reconstruct"), reconstruct]
    with torch.serialization.safe_globals([*allowed, np.ndarray, np.dtype, np.dtypes.Int64DType]):
        arrays = torch.load(path, weights_only=True)
    label_sets = {
        name: CIFAR10_CLASSES[arrays[name]] for name in ("clean_label", *NOISY_LABEL_SETS)
    }
    return label_sets, np.all([labels != "frog" for labels in label_sets.values()], axis=0)
