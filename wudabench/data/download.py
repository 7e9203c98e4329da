"""The files of the built-in data sets: locating, downloading and verifying them."""

import gzip
import hashlib
import logging
import os
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from wudabench.errors import MissingDataError, UserError
from wudabench.recipes.loader import hash_json
from wudabench.recipes.tasks import strip_separators
from wudabench.utils.cache import get_cache_directory, hash_file
from wudabench.utils.filesystem import apply_umask

log = logging.getLogger("wudabench")

# The suffixes of the images in a built-in data set's directory.
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
# The connect timeout and the read timeout of a download.
TIMEOUT_SECONDS = (10, 60)
# How often a failed download is retried from the same URL.
RETRY_COUNT = 2


def get_data_directory() -> Path:
    """Return `WUDABENCH_DATA`, or the `data` subdirectory of the cache."""
    return Path(os.environ.get("WUDABENCH_DATA") or get_cache_directory() / "data")


@dataclass(frozen=True)
class DataFile:
    """One file of a built-in data set.

    Args:
        name: Its path relative to the data directory.
        checksum: Its official SHA-256, or "md5:…" for an archive that is only downloaded, or None
            to accept any content.
        mirrors: The base URLs that serve it.
        manual_source: Where to get it if there are no `mirrors`.
        unpacked_md5: The MD5 of a gzip file's decompressed content. It is verified instead of
            `checksum`, because the same content can be compressed in many ways.
    """

    name: str
    checksum: str | None = None
    mirrors: tuple[str, ...] = ()
    manual_source: str = ""
    unpacked_md5: str | None = None

    @property
    def path(self) -> Path:
        return get_data_directory() / self.name

    @property
    def uses_custom_mirror(self) -> bool:
        return bool(self.mirrors and os.environ.get("WUDABENCH_MIRROR"))

    @property
    def urls(self) -> list[str]:
        """The URLs to try. `WUDABENCH_MIRROR` replaces the public mirrors."""
        if self.uses_custom_mirror:
            return [f"{os.environ['WUDABENCH_MIRROR'].rstrip('/')}/{self.name}"]
        return [mirror + self.path.name for mirror in self.mirrors]

    @property
    def remedy(self) -> str:
        """The sentence of an error message that says how to obtain the file."""
        origin = " or ".join(self.urls) or self.manual_source
        return f"Get it from {origin} and put it at {self.path}"

    def fingerprint(self) -> str:
        """Download the file if it is absent, verify it, and return a hash of its content."""
        if not self.path.is_file():
            self.download()
        content_hash = self._hash_content()
        if not self._is_official(content_hash):
            raise UserError(
                f"{self.name} is corrupt or modified: its checksum is not the official one. "
                f"{self.remedy}. To use modified data, name it in a custom task recipe."
            )
        return content_hash

    def _is_official(self, content_hash: str) -> bool:
        expected = self.unpacked_md5 or self.checksum
        return not expected or content_hash == expected

    def _hash_content(self) -> str:
        if not self.unpacked_md5:
            return hash_file(self.path)
        try:
            return hashlib.md5(gzip.decompress(self.path.read_bytes())).hexdigest()
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return "not an archive"

    def download(self, needed_for: "DataFile | None" = None) -> None:
        """Download the file, or raise a `MissingDataError` about `needed_for` or else itself."""
        import pooch

        pooch.get_logger().setLevel("WARNING")
        urls = self.urls
        reason = "it has no automatic download"
        if urls and os.environ.get("WUDABENCH_OFFLINE"):
            urls = []
            reason = "downloads are disabled by WUDABENCH_OFFLINE"
        name = self.path.name
        for url in urls:
            print(f"Downloading {url}", file=sys.stderr)
            downloader = pooch.HTTPDownloader(
                progressbar=sys.stderr.isatty(), timeout=TIMEOUT_SECONDS
            )
            client = pooch.Pooch(
                self.path.parent, "", {name: self.checksum}, {name: url}, RETRY_COUNT
            )
            try:
                client.fetch(name, downloader=downloader)
                apply_umask(self.path)  # pooch writes a temporary file with mode 0600.
                return
            except OSError as error:
                reason = f"the download failed ({error.strerror or type(error).__name__})"
            except ValueError:
                reason = "the download had the wrong checksum"
        missing_file = needed_for or self
        raise MissingDataError(
            f"{missing_file.name} is missing and {reason}. {missing_file.remedy}"
        )


@dataclass(frozen=True)
class BuiltFile(DataFile):
    """A file built from a download too large to start implicitly.

    `manual_source` is the command that builds it.
    """

    @property
    def remedy(self) -> str:
        return f"Run {self.manual_source}"


@dataclass(frozen=True)
class AnnotationsFile(DataFile):
    """A CSV file of crowd annotations, whose first column names the annotator.

    `content_hash` covers each annotator's annotations but not the names, so that an anonymised
    copy counts as the same data.
    """

    content_hash: str = ""

    def _is_official(self, content_hash: str) -> bool:
        return content_hash == self.content_hash or hash_file(self.path) == self.checksum

    def _hash_content(self) -> str:
        by_annotator: dict[str, list[str]] = {}
        for line in self.path.read_text("latin-1").split():
            annotator, _, annotation = line.partition(",")
            by_annotator.setdefault(annotator, []).append(annotation)
        return hash_json(sorted(map(sorted, by_annotator.values())))


@dataclass(frozen=True)
class ImageDirectory(DataFile):
    """A directory of `CLASS/NAME.jpg` or `.png` files.

    Public copies differ in their bytes, so only `image_count` is verified.

    Args:
        image_count: The number of images in the official data set.
        requires_count: Whether another count is an error. Otherwise it gives a warning.
        other_roots: Other accepted names of the first component of `name`.
    """

    image_count: int = 0
    requires_count: bool = True
    other_roots: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        """The existing directory, ignoring case and separators, or else the one at `name`."""
        default_path = get_data_directory() / self.name
        if default_path.is_dir():
            return default_path
        root, *components = self.name.split("/")
        for root_name in (root, *self.other_roots):
            path = _find_directory(get_data_directory(), [root_name, *components])
            if path:
                return path
        return default_path

    def list_images(self) -> list[Path]:
        """Return the images' paths, sorted by class and then by name."""
        candidates = self.path.glob("[!.]*/[!.]*")
        paths = (path for path in candidates if path.suffix.lower() in IMAGE_SUFFIXES)
        return sorted(paths, key=lambda path: path.parts)

    def fingerprint(self) -> str:
        if not self.path.is_dir():
            self.download()
        paths = self.list_images()
        if len(paths) != self.image_count:
            message = (
                f"{self.name} has {len(paths)} images in its class directories, "
                f"expected {self.image_count}"
            )
            if self.requires_count or not paths:
                raise UserError(f"{message}. {self.remedy}")
            _warn_once(f"{message}, so its results are not comparable with published ones.")
        return hash_images(paths)


def hash_images(paths: Sequence[Path]) -> str:
    """Return a hash of the classes and the contents of the images at `paths`."""
    return hash_json([(path.parent.name, hash_file(path)) for path in paths])


def _find_directory(parent: Path, names: Sequence[str]) -> Path | None:
    """Return the directory at the components `names` of `parent`, ignoring case and separators."""
    if not names:
        return parent
    for path in sorted(parent.glob("*/")):
        if strip_separators(path.name) == strip_separators(names[0]):
            match = _find_directory(path, names[1:])
            if match:
                return match
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
