"""Data files and image directories that are published inside a tar archive."""

import shutil
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from wudabench.data.download import DataFile, ImageDirectory, get_data_directory, hash_images
from wudabench.errors import MissingDataError, UserError
from wudabench.utils.filesystem import WriteError, make_temporary_path


@dataclass(frozen=True, kw_only=True)
class ArchivedFile(DataFile):
    """A member of `archive`, which has the same path there as in the data directory.

    `sibling_names` are the names of all the members that are unpacked together with it.
    """

    archive: DataFile
    sibling_names: tuple[str, ...]

    @property
    def remedy(self) -> str:
        return f"Get {' or '.join(self.archive.urls)} and unpack it in {get_data_directory()}"

    def download(self, needed_for: DataFile | None = None) -> None:
        # `WUDABENCH_MIRROR` serves a data directory, in which the archive is usually unpacked.
        mirrored_file = DataFile(self.name, self.checksum, self.archive.mirrors)
        if mirrored_file.uses_custom_mirror and not self.archive.path.exists():
            try:
                return mirrored_file.download()
            except MissingDataError:
                pass
        with _unpack_archive(self, self.archive, self.sibling_names) as directory:
            for name in self.sibling_names:
                _move_if_absent(directory / name, get_data_directory() / name)


@dataclass(frozen=True, kw_only=True)
class ArchivedImageDirectory(ImageDirectory):
    """One domain of a data set that `archive` holds as `*/*/DOMAIN/CLASS/NAME`.

    The archive is generated on request and has no stable checksum. `content_hashes` has the name
    and the `hash_images` value of each domain instead.
    """

    archive: DataFile
    content_hashes: tuple[tuple[str, str], ...]

    @property
    def remedy(self) -> str:
        return f"Get it from {' or '.join(self.archive.urls)} and put its classes in {self.path}"

    def download(self, needed_for: DataFile | None = None) -> None:
        with _unpack_archive(self, self.archive, None) as directory:
            for domain, content_hash in self.content_hashes:
                unpacked_path = next(directory.glob(f"*/*/{domain}"), directory / domain)
                images = ImageDirectory(str(unpacked_path.absolute())).list_images()
                if hash_images(images) != content_hash:
                    raise ValueError(f"its directory {domain} has the wrong checksum")
                sibling = replace(self, name=f"{Path(self.name).parent}/{domain}")
                _move_if_absent(unpacked_path, sibling.path)


def list_archived_files(
    archive: DataFile, directory_name: str, checksums: Mapping[str, str]
) -> tuple[DataFile, ...]:
    """Return the files in `directory_name` of `archive`. `checksums` maps names to SHA-256."""
    names = tuple(f"{directory_name}/{name}" for name in checksums)
    return tuple(
        ArchivedFile(name, checksum, archive=archive, sibling_names=names)
        for name, checksum in zip(names, checksums.values())
    )


@contextmanager
def _unpack_archive(
    file: DataFile, archive: DataFile, member_names: tuple[str, ...] | None
) -> Iterator[Path]:
    """Yield a temporary directory with the members of `archive`, which is needed for `file`.

    `member_names` selects the members; None selects all. An archive that had to be downloaded is
    deleted once the block completes, and one that the user supplied is kept.
    """
    is_supplied = archive.path.is_file()
    if not is_supplied:
        archive.download(needed_for=file)
    directory = make_temporary_path(archive.path.parent / "unpacked")

    def filter_member(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo | None:
        is_selected = member.isfile() and (member_names is None or member.name in member_names)
        return tarfile.data_filter(member, path) if is_selected else None

    try:
        with tarfile.open(archive.path, "r|*") as tar_file:
            tar_file.extractall(directory, filter=filter_member)
        yield directory
    except (tarfile.TarError, EOFError, zlib.error, ValueError, FileNotFoundError) as error:
        raise UserError(f"{archive.path} is corrupt ({error}); delete it and retry") from error
    except OSError as error:
        raise WriteError(f"cannot unpack {archive.path}: {error.strerror}") from error
    finally:
        shutil.rmtree(directory, ignore_errors=True)
    if not is_supplied:
        archive.path.unlink(missing_ok=True)


def _move_if_absent(unpacked_path: Path, destination: Path) -> None:
    if not destination.exists():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(unpacked_path, destination)
