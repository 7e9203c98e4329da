"""Reading and hashing the files that a user's task recipe names.

Noisy labels come from columns of the training table, a table of annotations, or a `path label`
list. This is the only module of `wudabench.data` that imports the readers of users' tables.
Reports import it to hash files, so it must not import torch, or the encoder, which does.
"""

__lazy_modules__ = ["wudabench.data.noise", "wudabench.data.pooling", "wudabench.data.readers"]

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wudabench.data.noise import Annotations
from wudabench.data.pooling import pool_annotations, pool_splits
from wudabench.data.readers import Split
from wudabench.errors import UserError
from wudabench.io.image_lists import read_image_list
from wudabench.io.images import ImageFiles
from wudabench.io.loader import (
    DEFAULT_READ_OPTIONS,
    LIST_SUFFIXES,
    LoadedData,
    ReadOptions,
    find_listed_images,
    load_data,
    match_classes,
    read_labels,
    translate_read_errors,
)
from wudabench.io.parsing import (
    find_columns,
    index_columns,
    normalise_column_name,
    strip_zero_decimals,
    to_text,
)
from wudabench.io.tables import read_table
from wudabench.recipes.loader import hash_json
from wudabench.recipes.tasks import Domain
from wudabench.utils.cache import hash_file

# The accepted names of the annotator column of a `noisy_file`, in order of precedence.
ANNOTATOR_COLUMNS = ("voter", "worker", "annotator", "rater")
# The accepted names of its label column, in order of precedence.
LABEL_COLUMNS = ("vote", "label", "answer")
# The name of the column that identifies a sample by its row number, from 1.
ROW_NUMBER_COLUMN = "row"


def hash_user_domain(domain: Domain) -> str:
    """Return a hash of the content of `domain.train`, `domain.test` and any images they list."""
    paths = filter(None, (domain.train, domain.test))
    return hash_json([_hash_path(Path(path), domain.label) for path in paths])


def _hash_path(path: Path, label_column: str | None) -> str:
    if path.is_dir():
        files = (file for file in sorted(path.rglob("*")) if file.is_file())
        return hash_json([(file.relative_to(path).as_posix(), hash_file(file)) for file in files])
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    return hash_json([hash_file(file) for file in (path, *find_listed_images(path, label_column))])


def read_raw_splits(
    source: Domain, target: Domain
) -> tuple[list[Split], list[Split], Annotations | None, list[str]]:
    """Read the files of `source` and `target`, without encoding them.

    Returns the source's splits, the target's splits, any annotations of the source, and the columns
    that hold or identify those annotations, which must not become features.
    """
    members = source.members
    for domain in (*members, target):
        if not domain.train:
            raise UserError(
                f"a task on user-supplied files requires `train` for each of its data sets, "
                f"but {domain.name!r} has none"
            )
    files, kept_by_file, classes = _read_training_files(members)
    splits_by_member = []
    annotations_by_member: list[Annotations | None] = []
    annotation_columns = []
    for member, file, kept_indices in zip(members, files, kept_by_file):
        assert file.labels is not None
        train = Split(file.x, file.labels)
        if len(kept_indices) < len(train.y):
            train = train.take(kept_indices)
        options = DEFAULT_READ_OPTIONS.match_source(file)
        splits_by_member.append(
            [train, *_read_scored_splits(member, [member.test], options, classes)]
        )
        annotations = None
        if member.noisy or member.noisy_file:
            annotations, columns = read_user_annotations(
                member, file.x, file.labels, kept_indices, classes
            )
            annotation_columns += columns
        annotations_by_member.append(annotations)
    sources = pool_splits([member.name for member in members], splits_by_member, annotation_columns)
    options = DEFAULT_READ_OPTIONS.match_source(files[0])
    targets = _read_scored_splits(target, [target.train, target.test], options, classes)
    if len(members) > 1:
        annotation_columns = []  # Pooling has removed them.
    return sources, targets, pool_annotations(annotations_by_member), annotation_columns


def _read_training_files(
    domains: Sequence[Domain],
) -> tuple[list[LoadedData], list[np.ndarray], list[str]]:
    """Return the training file of each of `domains`, its usable samples' indices, and the classes.

    Spellings are unified, and rare labels found, over all the files together.
    """
    files = []
    for domain in domains:
        options = ReadOptions(domain.noisy_columns, ignored=domain.noisy_columns)
        files.append(load_data(Path(domain.train or ""), True, domain.label, options))
    labels_by_file: list[Any] = [file.labels for file in files]
    labels = np.concatenate(labels_by_file)
    if len(files) > 1:
        labels = read_labels(pd.Series(labels))
    usable_indices = LoadedData(np.arange(len(labels)), labels).drop_unusable_labels().x
    is_usable = np.isin(np.arange(len(labels)), usable_indices)
    boundaries = np.cumsum(list(map(len, labels_by_file)))[:-1]
    return (
        [replace(file, labels=part) for file, part in zip(files, np.split(labels, boundaries))],
        [np.flatnonzero(part) for part in np.split(is_usable, boundaries)],
        np.unique(labels[is_usable]).tolist(),
    )


def _read_scored_splits(
    domain: Domain, paths: list[str | None], options: ReadOptions, classes: list[str]
) -> list[Split]:
    """Read those of `paths` that are set. Every row must be labelled with one of `classes`."""
    splits = []
    for path in filter(None, paths):
        data = load_data(Path(path), True, domain.label, options)
        assert data.labels is not None
        is_blank = data.labels == ""
        if is_blank.any():
            raise UserError(
                f"{path}, row {is_blank.argmax() + 1} has no label, which scoring requires"
            )
        splits.append(Split(data.x, match_classes(data.labels, classes, path)))
    return splits


def read_user_annotations(
    domain: Domain,
    x: Any,
    true_labels: Any,
    kept_indices: np.ndarray | None = None,
    class_names: Sequence[str] | None = None,
) -> tuple[Annotations, list[str]]:
    """Return the annotations of `domain`, and the columns of `x` that hold or identify them.

    Args:
        domain: A domain with `noisy` or `noisy_file`.
        x: The inputs of its training file, before any sample is dropped.
        true_labels: The true label of each sample of `x`.
        kept_indices: The samples of `x` to keep, which are renumbered from 0. By default, all.
        class_names: The sorted classes. By default, those of the kept samples.
    """
    origin = Path(domain.noisy_file or domain.train or domain.name)
    # `entries` has one row per annotation, with the columns sample_index, annotator and label.
    with translate_read_errors(origin):
        if domain.noisy_file:
            entries, annotation_columns = _read_annotation_file(domain, x)
        else:
            entries, annotation_columns = _read_annotation_columns(domain, x)
    if kept_indices is None:
        kept_indices = np.arange(len(true_labels))
    entries = entries.assign(
        sample_index=pd.Index(kept_indices).get_indexer(entries.sample_index),
        label=read_labels(entries.label),
    )
    entries = entries.query("sample_index >= 0 and label != ''")
    unannotated = np.setdiff1d(np.arange(len(kept_indices)), entries.sample_index)
    if len(unannotated):
        index = kept_indices[unannotated[0]]
        example = x.paths[index] if isinstance(x, ImageFiles) else f"row {index + 1}"
        raise UserError(
            f"{origin} has no noisy label for {len(unannotated)} samples of {domain.name!r}, "
            f"such as {example}"
        )
    classes = np.array(class_names, object) if class_names else np.unique(true_labels[kept_indices])
    labels = classes[_find_class_indices(entries.label, list(map(str, classes)), origin)]
    annotations = Annotations.from_arrays(
        entries.sample_index.to_numpy(),
        entries.annotator.to_numpy(str),
        labels,
        true_labels[kept_indices],
    )
    return annotations, annotation_columns


def _find_class_indices(labels: pd.Series, classes: list[str], origin: Path) -> np.ndarray:
    """Return the index in `classes` of each of `labels`.

    A label is a class name or, if no class name is a number, an index into the classes in
    alphabetical order.
    """
    if labels.str.fullmatch(r"\d{1,9}").all() and not any(map(str.isdecimal, classes)):
        alphabetical_indices = labels.to_numpy(int)
        if alphabetical_indices.max() >= len(classes):
            raise UserError(
                f"{origin} has the label {alphabetical_indices.max()}, but the {len(classes)} "
                "classes are numbered from 0, in alphabetical order"
            )
        return np.argsort([name.casefold() for name in classes])[alphabetical_indices]
    return pd.Index(classes).get_indexer(match_classes(labels.to_numpy(), classes, origin))


def _make_entries(sample_indices: Any, annotators: Any, labels: Any) -> pd.DataFrame:
    return pd.DataFrame({"sample_index": sample_indices, "annotator": annotators, "label": labels})


def _read_annotation_columns(domain: Domain, x: Any) -> tuple[pd.DataFrame, list[str]]:
    """Read `domain.noisy`, which names one column of the training table per annotator."""
    names = list(domain.noisy_columns)
    if not domain.train:
        raise UserError(
            f"`noisy` is {names}, but the built-in data set {domain.name!r} has no columns; "
            "use `noisy_file`"
        )
    x_is_table = isinstance(x, pd.DataFrame)
    table = x if x_is_table else read_table(Path(domain.train), names)
    entries_by_annotator = (
        _make_entries(range(len(table)), name, to_text(table[name]).array)
        for name in find_columns(table, names)
    )
    return pd.concat(entries_by_annotator, ignore_index=True), names if x_is_table else []


def _read_annotation_file(domain: Domain, x: Any) -> tuple[pd.DataFrame, list[str]]:
    """Read `domain.noisy_file`: a `path label` list, or a table with one row per annotation."""
    path = Path(domain.noisy_file or "")
    has_images = isinstance(x, ImageFiles)
    if domain.noisy:
        raise UserError(
            f"{domain.name!r} accepts `noisy` or `noisy_file`, not both; "
            f"got {list(domain.noisy_columns)} and {path}"
        )
    if has_images and path.suffix.lower() in LIST_SUFFIXES:
        image_list = read_image_list(path)
        if image_list:
            return _make_entries(_find_image_indices(image_list[0], x, path), "", image_list[1]), []

    table = read_table(path, [*ANNOTATOR_COLUMNS, *LABEL_COLUMNS, ROW_NUMBER_COLUMN])
    # Both map a normalised column name to the name as it is written.
    file_columns = index_columns(table)
    source_columns = index_columns(x) if isinstance(x, pd.DataFrame) else {}
    annotator_column = _pop_first(file_columns, ANNOTATOR_COLUMNS)
    label_column = _pop_first(file_columns, (*LABEL_COLUMNS, normalise_column_name(domain.label)))
    keys = [key for key in file_columns if key in source_columns or key == ROW_NUMBER_COLUMN]
    if has_images and not keys:
        keys = list(file_columns)
    if not label_column or len(keys) != 1:
        raise UserError(
            f"{path} needs the columns `voter` and `vote`, and one that identifies the sample: "
            f"an id column of {domain.name!r}, an image path, or `row`, numbered from 1; "
            f"got {list(table.columns)}"
        )

    (key,) = keys
    requested_ids = _normalise_ids(table[file_columns[key]]).tolist()
    if has_images and key != ROW_NUMBER_COLUMN:
        sample_indices = _find_image_indices(requested_ids, x, path)
    else:
        if key in source_columns:
            source_ids = x[source_columns[key]]
        else:
            sample_count = len(x) if has_images else x.shape[0]
            source_ids = pd.Series(range(1, sample_count + 1))
        sample_indices = _find_indices(requested_ids, _normalise_ids(source_ids).tolist(), path)
    annotators = _normalise_ids(table[annotator_column]) if annotator_column else ""
    entries = _make_entries(sample_indices, annotators, to_text(table[label_column]).array)
    return entries, [source_columns[key]] if key in source_columns else []


def _pop_first(columns: dict[str, Any], keys: Iterable[str]) -> Any:
    """Remove and return the entry of the first of `keys` that is in `columns`, or return None."""
    return next((columns.pop(key) for key in keys if key in columns), None)


def _normalise_ids(column: pd.Series) -> np.ndarray:
    return strip_zero_decimals(to_text(column).astype(object)).to_numpy()


def _find_image_indices(paths: Sequence[str], images: ImageFiles, origin: Path) -> np.ndarray:
    """Return the index in `images` of each of `paths`.

    A list's paths may come from another machine, so only the shortest suffixes that distinguish the
    images are compared.
    """
    for depth in count(1):
        suffixes = ["/".join(path.parts[-depth:]) for path in images.paths]
        if len(set(suffixes)) == len(set(images.paths)):
            break
    requested = ["/".join(path.replace("\\", "/").split("/")[-depth:]) for path in paths]
    return _find_indices(requested, suffixes, origin)


def _find_indices(requested_ids: list[str], source_ids: list[str], origin: Path) -> np.ndarray:
    index = pd.Index(source_ids)
    if index.has_duplicates:
        duplicate = index[index.duplicated()][0]
        raise UserError(
            f"the labels in {origin} require unique ids, but the source has {duplicate!r} twice"
        )
    indices = index.get_indexer(requested_ids)
    if (indices < 0).any():
        unknown_id = requested_ids[indices.argmin()]
        raise UserError(f"{origin} has a label for {unknown_id!r}, which is not in the source")
    return indices
