"""`DatasetSpec`: the files of a built-in data set, or how to generate it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wudabench.data.download import DataFile
from wudabench.recipes.loader import hash_json
from wudabench.utils.cache import get_cache_directory, hash_file
from wudabench.utils.filesystem import WriteError, lock_path, write_atomically

# The values of `DatasetSpec.format` whose samples are images.
IMAGE_FORMATS = (
    *("idx", "image_mat", "image_directory", "cifar10n", "stl10", "load_packaged_mnist"),
    *("render_digits", "generate_toy_images", "generate_annotated_toy_images"),
)


@dataclass(frozen=True)
class DatasetSpec:
    """A built-in data set, which is either read from files or generated and cached.

    Args:
        name: Its name in task recipes and commands.
        format: With `files`, a key of `readers.READERS`. Without, a function of `synthetic`.
        files: Its files, in the order that the reader expects.
        stand_in: Whether it substitutes for real data, which its results must disclose.
        arguments: The keyword arguments of the `synthetic` function.
        class_names: The names of the classes, by label, if the labels are codes.
        builder: Writes `files` to the given paths. Only `wudabench data fetch` calls it.
    """

    name: str
    format: str
    files: tuple[DataFile, ...] = ()
    stand_in: bool = False
    arguments: dict[str, Any] = field(default_factory=dict)
    class_names: Mapping[int, str] = field(default_factory=dict)
    builder: Callable[[Sequence[Path]], None] | None = None

    @property
    def holds_images(self) -> bool:
        return self.format in IMAGE_FORMATS

    @property
    def cache_path(self) -> Path:
        return get_cache_directory() / f"{self.name}-{hash_json(self.arguments)[:8]}.safetensors"

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files] or [self.cache_path]

    @property
    def _checksum_path(self) -> Path:
        return self.cache_path.with_suffix(".sha256")

    def fingerprint(self) -> str:
        """Download or generate any absent file, and return a hash of the content."""
        if self.files:
            return hash_json([file.fingerprint() for file in self.files])
        # A complete cache may be read-only, so the lock is taken only to fill it.
        checksum = self._verify_cache()
        if checksum:
            return checksum
        with lock_path(self.cache_path):
            return self._verify_cache() or self._generate_cache()

    def _verify_cache(self) -> str | None:
        """Return the generated file's hash, or None if the file is absent or has changed.

        Keys include that hash, so it is recorded in a second file and not inside the first.
        """
        if not self.cache_path.exists():
            return None
        checksum = hash_file(self.cache_path)
        if not self._checksum_path.exists():
            with suppress(WriteError):
                write_atomically(self._checksum_path, checksum.encode())
            return checksum
        return checksum if self._checksum_path.read_bytes() == checksum.encode() else None

    def _generate_cache(self) -> str:
        import safetensors.numpy

        from wudabench.data import synthetic

        content = safetensors.numpy.save(getattr(synthetic, self.format)(**self.arguments))
        checksum = hashlib.sha256(content).hexdigest()
        write_atomically(self._checksum_path, checksum.encode())
        write_atomically(self.cache_path, content)
        return checksum
