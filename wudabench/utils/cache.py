"""The cache directory, and array files with a checksum, so that a corrupt one is recomputed."""

__lazy_modules__ = [
    "numpy",
    "platformdirs",
    "safetensors",
    "safetensors.numpy",
    "wudabench.utils.filesystem",
]

import hashlib
import logging
import os
from pathlib import Path

import numpy as np
import platformdirs
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from wudabench.utils.filesystem import write_atomically

log = logging.getLogger("wudabench")


def get_cache_directory() -> Path:
    """Return `$WUDABENCH_CACHE`, or else the platform's cache directory for wudabench."""
    return Path(os.environ.get("WUDABENCH_CACHE") or platformdirs.user_cache_dir("wudabench"))


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def save_cached_arrays(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Write `arrays` and their checksum atomically to the safetensors file `path`."""
    metadata = {"sha256": _compute_checksum(arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def load_cached_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Return the arrays at `path`, or None if it is absent or its checksum is missing or wrong."""
    try:
        with safe_open(path, "np") as file:
            checksum = (file.metadata() or {}).get("sha256")
        arrays = safetensors.numpy.load_file(path)
        if checksum == _compute_checksum(arrays):
            return arrays
    except FileNotFoundError:
        return None
    except SafetensorError:
        pass
    log.warning("%s has no valid checksum, so its content is recomputed.", path)
    return None


def _compute_checksum(arrays: dict[str, np.ndarray]) -> str:
    checksum = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        checksum.update(f"{name}{array.dtype}{array.shape}".encode())
        checksum.update(np.ascontiguousarray(array).data)
    return checksum.hexdigest()
