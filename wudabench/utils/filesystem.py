"""File locks, and atomic writes of one or several files, which survive a crash or a full disk."""

import ctypes
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import filelock
from filelock import BaseFileLock, FileLock

from wudabench.errors import UserError

# The errors with which a file system reports that it does not support `flock`.
NO_FLOCK_ERRORS = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)
# Time after which a lease expires. Its holder renews it three times in this period.
LEASE_SECONDS = 30
# Holds complete files that supersede those of the same names in its parent (docs/formats.md).
STAGING_DIRECTORY_NAME = ".wudabench-arriving"
# From fcntl.h: resolve a relative path against the working directory.
AT_FDCWD = -100
# Linux's RENAME_EXCHANGE flag, which equals macOS's RENAME_SWAP.
RENAME_EXCHANGE = 2


class WriteError(UserError):
    """A file could not be written, as when the disk is full or the directory is read-only."""


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, or else raise a `WriteError` and leave it unchanged."""
    with open_atomically(path) as file:
        file.write(content)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file, which replaces `path` if the block completes."""
    try:
        resolved_path = path.resolve()  # Replace a symbolic link's target, not the link.
        temporary_path = make_temporary_path(resolved_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(resolved_path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}") from error


def make_temporary_path(path: Path) -> Path:
    """Return a unique hidden path in the same directory as `path`."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")


def apply_umask(path: Path) -> None:
    """Give `path` the default permissions of a new file in its directory."""
    probe_path = make_temporary_path(path)
    probe_path.touch()
    try:
        shutil.copymode(probe_path, path)
    finally:
        probe_path.unlink()


def acquire_lock(path: Path, blocking: bool = True) -> BaseFileLock:
    """Acquire the lock file `path`. Unless `blocking`, raise `Timeout` if it is already locked.

    A dead process cannot keep the lock: the operating system releases its `flock`, and on a file
    system without `flock` the lock is a lease that expires.
    """
    lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(blocking=blocking)
    except OSError as error:
        if error.errno not in NO_FLOCK_ERRORS:
            raise
        lock = _get_lease(path.with_suffix(".lease"), os.getpid())
        lock.acquire(blocking=blocking)
    return lock


@cache
def _get_lease(path: Path, process_id: int) -> BaseFileLock:
    """Return one object per `path` and process, as it times how long the lease goes unrenewed."""
    return filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS)


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive inter-process lock for a read-modify-write of `path`."""
    resolved_path = path.resolve()
    lock_file_path = resolved_path.with_name(f".{resolved_path.name}.lock")
    try:
        lock = acquire_lock(lock_file_path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}") from error
    try:
        yield
    finally:
        # A process waiting on a deleted lock file creates a new one. Windows cannot delete it.
        with suppress(OSError):
            lock_file_path.unlink()
        lock.release()


def write_files_atomically(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, a mapping of names to contents, to `directory` as one transaction.

    After a crash, `resolve_current_file` finds either all the old files or all the new ones.
    """
    try:
        resolved_directory = directory.resolve()
        if _can_swap(resolved_directory, files) and _swap_directory(resolved_directory, files):
            return
        _write_through_staging(resolved_directory, files)
    except (OSError, WriteError) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        reason = getattr(cause, "strerror", cause)
        raise WriteError(f"cannot write {directory}: {reason}") from error


def resolve_current_file(path: Path) -> Path:
    """Return the location of the current version of `path`, from `write_files_atomically`."""
    staged_path = path.parent / STAGING_DIRECTORY_NAME / path.name
    return staged_path if staged_path.exists() else path


def _can_swap(directory: Path, names: Collection[str]) -> bool:
    if not directory.exists():
        return True
    has_no_other_files = {path.name for path in directory.iterdir()} <= set(names)
    return has_no_other_files and directory != Path.cwd() and os.access(directory.parent, os.W_OK)


def _swap_directory(directory: Path, files: Mapping[str, bytes]) -> bool:
    """Replace `directory` in one system call. Return False if unsupported, as for a mount point.

    `_write_through_staging` is atomic only for readers that call `resolve_current_file`. The swap
    is atomic for every program, so a crash cannot leave new predictions beside an old model.
    """
    temporary_directory = make_temporary_path(directory)
    try:
        _write_files(temporary_directory, files)
        if not directory.exists():
            temporary_directory.rename(directory)
            return True
        shutil.copymode(directory, temporary_directory)
        return _exchange_paths(os.fsencode(temporary_directory), os.fsencode(directory))
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _exchange_paths(first: bytes, second: bytes) -> bool:
    """Swap two paths atomically, which `os` has no function for. Return whether it succeeded."""
    libc = ctypes.CDLL(None) if sys.platform != "win32" else None
    if libc and hasattr(libc, "renameat2"):  # Linux
        return libc.renameat2(AT_FDCWD, first, AT_FDCWD, second, RENAME_EXCHANGE) == 0
    if libc and hasattr(libc, "renamex_np"):  # macOS
        return libc.renamex_np(first, second, RENAME_EXCHANGE) == 0
    return False


def _write_through_staging(directory: Path, files: Mapping[str, bytes]) -> None:
    """Write to a `directory` that cannot be swapped. Renaming the staging directory commits."""
    _move_staged_files(directory)
    staging_directory = directory / STAGING_DIRECTORY_NAME
    temporary_directory = make_temporary_path(staging_directory)
    try:
        _write_files(temporary_directory, files)
        temporary_directory.rename(staging_directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    _move_staged_files(directory)


def _move_staged_files(directory: Path) -> None:
    staging_directory = directory / STAGING_DIRECTORY_NAME
    if staging_directory.exists():
        for path in list(staging_directory.iterdir()):
            path.replace(directory / path.name)
        staging_directory.rmdir()


def _write_files(directory: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_atomically(directory / name, content)
