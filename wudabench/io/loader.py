"""`load_data`, the entry point for every input format, and the normalisation of labels."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wudabench.errors import UserError
from wudabench.io import image_lists
from wudabench.io.images import ImageFiles
from wudabench.io.matrices import read_arrays, read_svmlight
from wudabench.io.parsing import (
    ID_NAME,
    check_size_limit,
    find_columns,
    is_missing,
    normalise_categories,
    normalise_column_name,
    strip_zero_decimals,
    to_text,
)
from wudabench.io.tables import read_table

log = logging.getLogger("wudabench")

# File suffixes by reader. A suffix shared by tables and image lists is resolved from the content.
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".jsonl")
SVMLIGHT_SUFFIXES = (".svmlight", ".svm", ".libsvm")
ARRAY_SUFFIXES = (".npz", ".mat")
LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst")


@dataclass(frozen=True)
class LoadedData:
    """The samples of one file or directory.

    Args:
        x: A DataFrame, an array, a sparse matrix or `ImageFiles`.
        labels: Strings [sample], with "" for an unlabelled sample.
        ids: For images, by column name: the paths as written, and any id columns.
        numbers: After `drop_unusable_labels`, each sample's 1-based row number in the file.
    """

    x: Any
    labels: np.ndarray | None = None
    ids: Mapping[str, list[str]] = field(default_factory=dict)
    numbers: np.ndarray | None = None

    def drop_unusable_labels(self) -> "LoadedData":
        """Return the samples whose label is not blank and occurs at least twice.

        A unique label is either an error, such as a totals row, or too rare to learn.
        """
        assert self.labels is not None
        is_blank = self.labels == ""
        is_unique = ~pd.Series(self.labels).duplicated(keep=False).to_numpy() & ~is_blank
        examples = ", ".join(repr(label[:40]) for label in self.labels[is_unique][:5])
        if is_unique.mean() > 0.5:
            raise UserError(
                f"most labels occur only once ({examples}), so they are not classes. If the label "
                "is continuous, bin its values and use the bins as the label"
            )
        for mask, reason in (
            (is_blank, "without a label"),
            (is_unique, f"whose label is unique ({examples})"),
        ):
            if mask.any():
                log.warning(
                    "Dropped %d source rows %s, first at row %d.",
                    mask.sum(),
                    reason,
                    mask.argmax() + 1,
                )
        kept = np.flatnonzero(~(is_blank | is_unique))
        if len(kept) == len(self.labels):
            return replace(self, numbers=kept + 1)
        x = self.x.iloc[kept] if isinstance(self.x, pd.DataFrame) else self.x[kept]
        ids = {name: [values[index] for index in kept] for name, values in self.ids.items()}
        return LoadedData(x, self.labels[kept], ids, kept + 1)


@dataclass(frozen=True)
class ReadOptions:
    """What is known about a file before it is read.

    Args:
        columns: Column names that locate a table's header.
        images: Whether the samples are images. If None, it is inferred from a table's columns.
        ids: Columns that the user declared as ids.
        ignored: Columns that the user excluded.
    """

    columns: Collection[str] = ()
    images: bool | None = None
    ids: Collection[str] = ()
    ignored: Collection[str] = ()

    def match_source(self, source: LoadedData) -> "ReadOptions":
        """Return the options for a file with the same columns and input type as `source`."""
        columns = [str(name) for name in getattr(source.x, "columns", source.ids)]
        return replace(self, columns=columns, images=not isinstance(source.x, pd.DataFrame))


DEFAULT_READ_OPTIONS = ReadOptions()


def load_data(
    path: Path,
    labelled: bool,
    label: str | None = None,
    expected: ReadOptions = DEFAULT_READ_OPTIONS,
) -> LoadedData:
    """Read a data file or a directory of images. Raise `UserError` if it is invalid.

    Args:
        path: The file or directory.
        labelled: Whether to read labels.
        label: The name of the column or array of labels.
        expected: The expected columns and input type.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not path.is_dir():
        _check_file(path)
    with translate_read_errors(path):
        x, labels, ids = _read_samples(path, labelled, label, expected)
    sample_count = len(x) if isinstance(x, ImageFiles) else x.shape[0]
    if not sample_count:
        raise UserError(f"{path} has no rows")
    check_size_limit(path, "rows", sample_count)
    return LoadedData(x, read_labels(pd.Series(labels)) if labelled else None, ids)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise a parser's exception as a one-line `UserError` that names `path`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each parser raises different exception types on a corrupt file.
        advice = "; save it as UTF-8" if "utf" in str(error).lower() else ""
        cause = (str(error) or repr(error)).splitlines()[0][:200]
        raise UserError(f"cannot read {path}: {cause}{advice}") from error


def find_listed_images(path: Path, label: str | None) -> list[Path]:
    """Return the image files, if any, that the list or table at `path` refers to.

    `label` names the table's label column.
    """
    if path.suffix.lower() not in TABLE_SUFFIXES + LIST_SUFFIXES:
        return []
    expected = ReadOptions([label] if label else (), ignored=[label or ""])
    x = load_data(path, labelled=False, expected=expected).x
    return list(x.paths) if isinstance(x, ImageFiles) else []


def _check_file(path: Path) -> None:
    suffixes = TABLE_SUFFIXES + SVMLIGHT_SUFFIXES + ARRAY_SUFFIXES
    if path.suffix.lower() not in suffixes + LIST_SUFFIXES:
        raise UserError(
            f"cannot read {path}: expected a directory of images, or a file ending in "
            f"{', '.join(suffixes)}"
        )
    if not path.stat().st_size:
        raise UserError(f"{path} is empty")
    check_size_limit(path, "bytes", path.stat().st_size)


def _read_samples(
    path: Path, labelled: bool, label: str | None, expected: ReadOptions
) -> tuple[Any, Any, dict[str, list[str]]]:
    """Dispatch on the format of `path`. Return the inputs, the raw labels and the ids."""
    if path.is_dir():
        files = image_lists.list_images(path)
        x = ImageFiles(np.array([path / file for file in files]))
        ids = {"file": [file.as_posix() for file in files]}
        return x, image_lists.infer_directory_labels(files), ids
    suffix = path.suffix.lower()
    if suffix in SVMLIGHT_SUFFIXES:
        return *read_svmlight(path), {}
    if suffix in ARRAY_SUFFIXES:
        return *read_arrays(path, labelled, label), {}
    if suffix in LIST_SUFFIXES and expected.images is not False:
        image_list = image_lists.read_image_list(path)
        if image_list:
            names, labels = image_list
            return image_lists.resolve_image_paths(names, path), labels, {"file": names}
    return _load_table_samples(path, labelled, label, expected)


def _load_table_samples(
    path: Path, labelled: bool, label: str | None, expected: ReadOptions
) -> tuple[Any, Any, dict[str, list[str]]]:
    if labelled and not label:
        raise UserError(f"--label is required: name the column of {path} that holds the labels")
    label_names = [label] if labelled and label else []
    table = read_table(path, [*label_names, *expected.columns])
    labels = None
    if labelled:
        (label_column,) = find_columns(table, label_names)
        labels = table[label_column]
        table = table.drop(columns=label_column)
    if expected.images is False:
        return table, labels, {}
    excluded = [*expected.ids, *expected.ignored]
    image_column = image_lists.find_image_column(table, path, bool(expected.images), excluded)
    if image_column is None:
        return table, labels, {}
    id_keys = set(map(normalise_column_name, expected.ids))
    ids = {
        str(name): to_text(table[name]).tolist()
        for name in table.columns
        if name == image_column
        or normalise_column_name(name) in id_keys
        or ID_NAME.fullmatch(str(name))
    }
    if expected.images is None and len(ids) + len(expected.ignored) < table.shape[1]:
        log.warning(
            "%s: using the images in %r and ignoring the other columns.", path, image_column
        )
    return image_lists.resolve_image_paths(ids[str(image_column)], path), labels, ids


def read_labels(column: pd.Series) -> np.ndarray:
    """Return `column` as strings [sample], with "" for a missing label.

    All spellings of a class are replaced by its most frequent spelling.
    """
    text = strip_zero_decimals(to_text(column).reset_index(drop=True).astype(object))
    missing = is_missing(text)
    classes = set(text[~missing])
    markers = [
        marker
        for marker in text[missing].unique()
        if marker and not _is_class_name(marker, classes)
    ]
    if markers:
        log.warning("Read as missing labels: %s.", ", ".join(map(repr, markers)))
    text = text.mask(text.isin(markers), "")
    keys = _compute_label_keys(text)
    counts = pd.DataFrame({"key": keys, "text": text}).value_counts()
    most_frequent = counts.index.to_frame(index=False).drop_duplicates("key")
    labels = keys.map(most_frequent.set_index("key")["text"])
    for spelling, label in dict(zip(text[text != labels], labels[text != labels])).items():
        log.warning("The label %r is read as %r.", spelling, label)
    return labels.to_numpy(object)


def match_classes(labels: np.ndarray, classes: Sequence[str], origin: object) -> np.ndarray:
    """Return `labels` [sample] in the spelling of the source's `classes`.

    Raises `UserError`, naming the file `origin`, if a label is unknown or all are blank.
    """
    known = pd.Series(["", *classes], dtype=object)
    spellings = dict(zip(normalise_categories(known), known))
    for digit, boolean in (("0", "false"), ("1", "true")):
        name = spellings.get(digit) or spellings.get(boolean)
        if name:
            spellings = {digit: name, boolean: name} | spellings
    given = pd.Series(labels, dtype=object)
    matched = given.where(given.isin(known), normalise_categories(given).map(spellings))
    is_unknown = matched.isna()
    if is_unknown.any():
        raise UserError(
            f"{origin} has the label {given[is_unknown].iloc[0]!r}, which the source lacks"
        )
    if not (matched != "").any():
        raise UserError(f"{origin} has no labels")
    return matched.to_numpy(object)


def _compute_label_keys(text: pd.Series) -> pd.Series:
    """Return a key for each label. Labels with equal keys are one class.

    Keys ignore case, except for a single letter, for a repeated letter (the genotypes `AA`, `Aa`
    and `aa`), and when case is the only difference between the labels.
    """
    folded = normalise_categories(text)
    exact = normalise_categories(text, fold_case=False)
    if folded[folded != ""].nunique() == 1:
        return exact
    letter_keys = [key for key in folded.unique() if key.isalpha() and len(set(key)) == 1]
    return folded.mask(folded.isin(letter_keys), exact)


def _is_class_name(marker: str, classes: Collection[str]) -> bool:
    """Return whether the missing-value `marker` is a class, as it resembles the other `classes`."""
    if marker.lower() == "none":
        # "none" is a class beside "mild" and "severe", but not beside 0 and 1, and "None" is not
        # one beside "cat".
        case_tests = (str.islower, str.isupper, _is_capitalised)
        has_same_case = any(test(marker) and test(name) for name in classes for test in case_tests)
        is_boolean = bool({"true", "yes"} & set(map(str.lower, classes)))
        return len(classes) < 2 or (has_same_case and not is_boolean)
    if marker in ("NA", "Na"):  # A region beside "EU", or an element beside "Fe".
        codes = [name for name in classes if name.isalpha() and len(name) == 2]
        return 2 * sum(code.isupper() == marker.isupper() for code in codes) > len(classes)
    return marker in ("-", "--") and bool({"+", "++"} & set(classes))


def _is_capitalised(name: str) -> bool:
    return name[0].isupper() and not name.isupper()
