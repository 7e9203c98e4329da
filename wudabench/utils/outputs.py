"""Writing generated files without overwriting a user's files or a user's edits."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from wudabench.errors import UserError
from wudabench.utils.filesystem import lock_path, write_atomically

# By suffix, a pattern that the output of every release matches, even if it is copied or moved.
SIGNATURES = {
    ".md": rb"\A### .*\n\n\|.*\n\| ---(?s:.*)\n(.*Profile \w+|Supported: every comparison)",
    ".tex": rb"\A% Needs \\usepackage\{booktabs,graphicx\}",
    ".csv": rb"\A(rows?,method,(status,seeds|ours,paper|difference,ci95_low),"
    rb"|method,mean_rank,|task,noise,method,profile,seed,accuracy,"
    rb"|row,given,suggested,score\b|(.*,)?prediction,confidence\r?\n)",
    ".html": rb"\n  \.supported \{ background",
    ".yaml": rb"\A# Tuned by wudabench\.",
    ".json": rb'"wudabench": "',
    ".safetensors": rb'"channel_means"|"panel\.bias"',
    ".png": rb"tEXtSoftware\0wudabench",
    # Matplotlib's default metadata would also have a creation date.
    # The second form is Matplotlib's default metadata, which releases up to 0.2 wrote.
    ".pdf": rb"/Creator \(wudabench\)"
    rb"|<< /Creator \(Matplotlib[^>]*\(Matplotlib pdf backend[^)]*\)\s*>>",
}
# How much of a file is searched for its signature.
MAX_SEARCHED_BYTES = 2**22
# The file in each output directory that holds its `Manifest`.
MANIFEST_NAME = ".wudabench-outputs.json"

# By file name, the checksums of the contents that wudabench may have written.
type Manifest = dict[str, list[str]]


def is_generated_file(path: Path) -> bool:
    """Return whether `path` has the signature of a file that wudabench wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        content = file.read(MAX_SEARCHED_BYTES)
    if path.suffix == ".png" and b"Software\0Matplotlib" in content:
        # In release 0.1, only the PDF version of a figure had a signature.
        return is_generated_file(path.with_suffix(".pdf"))
    return bool(re.search(SIGNATURES[path.suffix], content))


def check_replaceable(paths: Iterable[Path]) -> None:
    """Raise a `UserError` if writing to any of `paths` would lose a user's work."""
    for path in paths:
        conflict = _find_conflict(path)
        if conflict:
            raise UserError(
                f"{path} {conflict}, so nothing was replaced; move it, or choose another --out"
            )


def write_outputs(files: Mapping[Path, bytes | None]) -> None:
    """Write `files`, a mapping of paths to contents, unless one conflicts with a user's file.

    A content of None marks an obsolete output, which is deleted if it is generated and unedited.
    """
    check_replaceable(path for path, content in files.items() if content is not None)
    contents_by_directory: dict[Path, dict[str, bytes | None]] = defaultdict(dict)
    for path, content in files.items():
        if content is not None or (path.exists() and not _find_conflict(path)):
            contents_by_directory[path.parent][path.name] = content
    for directory, contents in contents_by_directory.items():
        with lock_path(directory / MANIFEST_NAME):
            _write_directory(directory, contents)


def _write_directory(directory: Path, contents: Mapping[str, bytes | None]) -> None:
    manifest = _read_manifest(directory)
    checksums = {
        name: _compute_checksum(data) for name, data in contents.items() if data is not None
    }
    # Accept the old and the new content until all is written, so that a crash is not an edit.
    pending = {name: [checksum] for name, checksum in checksums.items()}
    for name in pending:
        if (directory / name).exists():
            pending[name].append(_compute_checksum((directory / name).read_bytes()))
    _write_manifest(directory, manifest | pending)
    for name, content in contents.items():
        if content is None:
            (directory / name).unlink(missing_ok=True)
        else:
            write_atomically(directory / name, content)
    manifest |= {name: [checksum] for name, checksum in checksums.items()}
    existing = {name: entry for name, entry in manifest.items() if (directory / name).exists()}
    _write_manifest(directory, existing)


def _find_conflict(path: Path) -> str | None:
    """Return the reason why `path` must not be replaced, or None."""
    # An empty file can be replaced: a shell creates one for `> results.csv`.
    if not (path.exists() and path.stat().st_size):
        return None
    if not is_generated_file(path):
        return "was not written by wudabench"
    checksums = _read_manifest(path.parent).get(path.name)
    if checksums and _compute_checksum(path.read_bytes()) not in checksums:
        return "has been edited since wudabench wrote it"
    return None


def _compute_checksum(content: bytes) -> str:
    """Hash `content` with normalised line endings, as git may convert them."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:24]


def _read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_NAME
    try:
        return msgspec.json.decode(path.read_bytes(), type=Manifest)
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is corrupt ({error}); delete it") from error


def _write_manifest(directory: Path, manifest: Manifest) -> None:
    content = msgspec.json.format(msgspec.json.encode(manifest, order="sorted"))
    write_atomically(directory / MANIFEST_NAME, content + b"\n")
