"""Readers for svmlight, NumPy (.npz) and MATLAB (.mat) files."""

__lazy_modules__ = ["scipy.io", "scipy.sparse", "sklearn.datasets"]

import math
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
from sklearn.datasets import load_svmlight_file

from wudabench.errors import UserError
from wudabench.io.parsing import check_size_limit

# Conventional array names, in lookup order.
FEATURE_ARRAY_NAMES = ("X", "x", "fts", "features", "data", "images")
LABEL_ARRAY_NAMES = ("y", "Y", "label", "labels")


def read_svmlight(path: Path) -> tuple[Any, np.ndarray]:
    """Return the sparse features [sample, feature] and the labels [sample] in `path`."""
    # Detecting the index base per file could shift one domain's columns relative to the other's.
    return load_svmlight_file(path, zero_based=True)


def read_arrays(path: Path, labelled: bool, label: str | None) -> tuple[Any, Any]:
    """Return the features and, if `labelled`, the labels of the .npz or .mat file `path`.

    `label` names the label array, and defaults to the first of `LABEL_ARRAY_NAMES` present.
    """
    is_npz = path.suffix.lower() == ".npz"
    if is_npz:
        _check_npz_size(path)
        arrays = np.load(path, allow_pickle=False)
    else:
        _check_mat_size(path)
        arrays = scipy.io.loadmat(path, spmatrix=True)
    if "indptr" in arrays:  # Written by scipy.sparse.save_npz.
        x = scipy.sparse.load_npz(path)
    else:
        x = _find_array(path, arrays, FEATURE_ARRAY_NAMES)
    if x.ndim == 4 and not is_npz and x.shape[2] in (1, 3) and x.shape[3] not in (1, 3):
        x = x.transpose(3, 0, 1, 2)  # MATLAB stores images with the sample axis last.
    if scipy.sparse.issparse(x):
        x = scipy.sparse.csr_matrix(x)
    if not labelled:
        return x, None
    labels = _find_array(path, arrays, [label] if label else LABEL_ARRAY_NAMES).ravel()
    if len(labels) != x.shape[0]:
        raise UserError(f"{path} has {x.shape[0]} rows but {len(labels)} labels")
    if labels.dtype == object:  # MATLAB cell arrays wrap each string in a nested array.
        return x, [np.ravel(item)[0] for item in labels]
    return x, labels


def _find_array(path: Path, arrays: Mapping[str, Any], names: Collection[str]) -> Any:
    for name in names:
        if name in arrays:
            return arrays[name]
    expected = " or ".join(map(repr, names))
    available = ", ".join(repr(name) for name in arrays if not name.startswith("__"))
    raise UserError(f"{path} has no array named {expected}; it has {available}")


def _check_npz_size(path: Path) -> None:
    """Check sizes from the headers only: a small file can decompress to exceed the memory."""
    with zipfile.ZipFile(path) as archive:
        for name in filter(lambda name: name.endswith(".npy"), archive.namelist()):
            with archive.open(name) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
            _check_array_size(path, shape, dtype.itemsize)


def _check_mat_size(path: Path) -> None:
    for _, shape, matlab_class in scipy.io.whosmat(path):
        if matlab_class.endswith("8"):
            _check_array_size(path, shape, item_size=1)
        elif matlab_class != "sparse":
            _check_array_size(path, shape, item_size=4 if matlab_class == "single" else 8)


def _check_array_size(path: Path, shape: tuple[int, ...], item_size: int) -> None:
    if len(shape) < 3:  # Images are exempt, because they are downscaled on loading.
        check_size_limit(path, "cells", math.prod(shape))
    check_size_limit(f"{path}, decompressed,", "bytes", math.prod(shape) * item_size)
