"""Discovery of image files and their labels in directories, `path label` lists and tables."""

import logging
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wudabench.errors import UserError
from wudabench.io.images import ImageFiles
from wudabench.io.parsing import RawColumn, check_size_limit, match_pattern, normalise_column_name

log = logging.getLogger("wudabench")

# File suffixes that are read as images.
EXTENSIONS = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
IMAGE_PATH = rf".+?\.(?i:{'|'.join(sorted(extension[1:] for extension in EXTENSIONS))})"
# One line of an image list: a path and an optional label, either of which may be quoted.
LIST_ENTRY = re.compile(rf'"?({IMAGE_PATH})"?(?:[\s,;]+"?(.*?)"?)?')
# Directory names that denote a data split rather than a class.
SPLIT_NAME = re.compile(
    r"(?i)(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval|holdout)[ _-]?(set|data|images|\d+)?"
)
# A table with more unassigned columns is taken to hold features precomputed from its images.
MAX_IMAGE_TABLE_COLUMNS = 8


def list_images(directory: Path) -> list[Path]:
    """Return the sorted relative paths of the images under `directory`, skipping hidden files."""
    paths = (
        Path(root, name).relative_to(directory)
        for root, _, names in os.walk(directory, followlinks=True)
        for name in names
    )
    visible = [
        path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts)
    ]
    images = sorted(path for path in visible if path.suffix.lower() in EXTENSIONS)
    skipped = sorted(set(visible) - set(images))
    if skipped:
        log.warning(
            "%s: skipped %d files that are not images, such as %s",
            directory,
            len(skipped),
            skipped[0],
        )
    if not images:
        raise UserError(f"{directory} contains no images ({', '.join(sorted(EXTENSIONS))})")
    check_size_limit(directory, "images", len(images))
    return images


def infer_directory_labels(files: Sequence[Path]) -> list[str]:
    """Return the class directory of each relative path in `files`, or "" if it has none.

    Leading directories that name data splits, or that contain all the files, are skipped.
    """
    directories = [file.parts[:-1] for file in files]
    while True:
        names = {parts[0] for parts in directories if parts}
        split_names = [name for name in names if SPLIT_NAME.fullmatch(name)]
        is_common_parent = len(names) == 1 and any(parts[1:] for parts in directories)
        # A single split-like name among other names is a class: "train" is also a vehicle.
        if not (is_common_parent or len(split_names) > 1):
            return [parts[0] if parts else "" for parts in directories]
        directories = [parts[1:] for parts in directories]


def read_image_list(path: Path) -> tuple[list[str], list[str]] | None:
    """Return the image paths and labels in `path`, a headerless file of `path label` lines.

    Returns None if the first line does not have that form.
    """
    with path.open(encoding="utf-8-sig") as file:
        lines = (line for line in map(str.strip, file) if line and not line.startswith("#"))
        first_entry = LIST_ENTRY.fullmatch(next(lines, "")[:4096])
        if not first_entry:
            return None
        entries = [first_entry.groups("")]
        for line in lines:
            entry = LIST_ENTRY.fullmatch(line)
            if not entry:
                raise UserError(
                    f"{path} is an image list, but the line {line[:60]!r} is not `path label`"
                )
            entries.append(entry.groups(""))
    return [name for name, _ in entries], [label for _, label in entries]


def find_image_column(
    table: pd.DataFrame, path: Path, required: bool, excluded: Collection[str]
) -> Any:
    """Return the label of the column of image paths, or None if `table` holds tabular features.

    Args:
        table: The table to search.
        path: Its file, against which relative image paths are resolved.
        required: Whether the samples are already known to be images.
        excluded: Columns to which the user has assigned another role.
    """
    excluded_keys = {normalise_column_name(name) for name in excluded}
    names = [name for name in table.columns if normalise_column_name(name) not in excluded_keys]
    if len(names) > MAX_IMAGE_TABLE_COLUMNS and not required:
        return None
    samples = {name: RawColumn(table[name].iloc[:100]).sample for name in names}
    path_columns = [
        name
        for name, sample in samples.items()
        if len(sample) and match_pattern(sample, IMAGE_PATH).mean() > 0.9
    ]
    resolved = [name for name in path_columns if _find_root(samples[name].tolist(), path)]
    if len(resolved) > 1:
        raise UserError(
            f"{path} has image paths in both {resolved[0]!r} and {resolved[1]!r}; "
            "exclude one with --ignore"
        )
    if resolved:
        return resolved[0]
    # A sole column of paths is used even if its files are missing, so that they are reported.
    if path_columns and (required or len(names) == 1):
        return path_columns[0]
    return None


def resolve_image_paths(names: Sequence[str], list_path: Path) -> ImageFiles:
    """Resolve the image paths `names`, read from `list_path`. Raise if a file is missing."""
    check_size_limit(list_path, "images", len(names))
    root = _find_root(names, list_path) or list_path.parent
    paths = [root / name.replace("\\", "/") for name in names]
    for index, path in enumerate(paths):
        if not path.is_file():
            raise UserError(
                f"{list_path}, row {index + 1}: there is no image {names[index]!r} in {root}"
            )
    return ImageFiles(np.array(paths))


def _find_root(names: Sequence[str], list_path: Path) -> Path | None:
    """Return the directory to which the paths `names` are relative."""
    parent = list_path.absolute().parent
    roots = parent, Path.cwd(), parent.parent, parent / list_path.stem, parent / "images"
    sample = [name.replace("\\", "/") for name in names[:10]]
    for root in roots:
        if any(os.path.isfile(root / name) for name in sample):
            return root
    return None
