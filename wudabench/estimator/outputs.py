"""The files that `wudabench fit` writes: predictions, suspect labels, a report and the model."""

__lazy_modules__ = ["wudabench.report.tables", "wudabench.report.writers"]

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from wudabench.estimator.model import EncodedData, FitResult, FittedModel
from wudabench.io.loader import LoadedData
from wudabench.report.tables import Entry, Table
from wudabench.report.writers import render_html
from wudabench.results import format_csv
from wudabench.utils.filesystem import write_files_atomically

# The number of suspect labels that report.html lists.
REPORTED_SUSPECT_COUNT = 20
# The output columns. An id column with one of these names gets the prefix `input_`.
RESERVED_COLUMNS = ("row", "given", "suggested", "score", "prediction", "confidence")


def format_predictions_csv(model: FittedModel, data: LoadedData, probabilities: np.ndarray) -> str:
    """Return predictions.csv for the [sample, class] `probabilities` of `model` on `data`."""
    columns = {
        **_get_id_columns(model, data),
        "prediction": model.classes[probabilities.argmax(axis=1)].tolist(),
        "confidence": _format_probabilities(probabilities.max(axis=1)),
    }
    return _format_csv(columns)


def write_fit_outputs(
    result: FitResult, encoded: EncodedData, source: LoadedData, target: LoadedData, directory: Path
) -> float:
    """Write all outputs atomically, and return the estimated noise rate of the source labels.

    Args:
        result: The fit on `encoded`.
        encoded: The encoding of `source` and `target`.
        source: The source as it was loaded, for its ids and row numbers.
        target: The target as it was loaded, for its ids.
        directory: The output directory.
    """
    model = result.model
    posteriors = result.compute_source_posteriors()
    probabilities = model.predict_proba_encoded(encoded.target)
    error_probabilities = 1 - posteriors[np.arange(len(posteriors)), encoded.labels]
    noise_rate = error_probabilities.mean()
    order = np.argsort(-error_probabilities, kind="stable")
    assert source.numbers is not None
    suspects = {
        "row": source.numbers[order].tolist(),
        "given": model.classes[encoded.labels[order]].tolist(),
        "suggested": model.classes[posteriors[order].argmax(axis=1)].tolist(),
        "score": _format_probabilities(error_probabilities[order]),
    }
    for name, ids in _get_id_columns(model, source).items():
        suspects[name] = [ids[index] for index in order]
    report = render_html(
        "fit.html",
        method=result.method_label,
        reasons=result.reasons,
        columns=model.encoder.columns and model.encoder.columns.describe(),
        source_rows=len(error_probabilities),
        target_rows=len(probabilities),
        noise=noise_rate,
        confidence=probabilities.max(axis=1).mean(),
        classes=_make_class_table(
            model.classes, encoded.labels, error_probabilities, probabilities
        ),
        suspects=_make_suspect_table(suspects),
    )
    texts = {
        "predictions.csv": format_predictions_csv(model, target, probabilities),
        "suspects.csv": _format_csv(suspects),
        "report.html": report,
    }
    files = model.serialize() | {name: text.encode() for name, text in texts.items()}
    write_files_atomically(directory, files)
    return float(noise_rate)


def _get_id_columns(model: FittedModel, data: LoadedData) -> dict[str, Sequence[Any]]:
    ids = model.encoder.columns.get_ids(data.x) if model.encoder.columns else data.ids
    return {
        f"input_{name}" if name in RESERVED_COLUMNS else name: values
        for name, values in ids.items()
    }


def _format_csv(columns: Mapping[str, Sequence[Any]]) -> str:
    return format_csv([list(columns), *zip(*columns.values())])


def _format_probabilities(values: np.ndarray) -> list[str]:
    return [f"{value:.4f}" for value in values.clip(0, 1)]


def _make_class_table(
    classes: np.ndarray,
    labels: np.ndarray,
    error_probabilities: np.ndarray,
    target_probabilities: np.ndarray,
) -> Table:
    source_counts = np.bincount(labels)
    noise_rates = np.bincount(labels, error_probabilities) / source_counts
    predicted_counts = np.bincount(target_probabilities.argmax(axis=1), minlength=len(classes))
    target_prior = target_probabilities.mean(axis=0)
    columns = {
        "Class": [str(label) for label in classes],
        "Source samples": [f"{count:,}" for count in source_counts],
        "Estimated noise rate": [f"{rate:.0%}" for rate in noise_rates],
        "Target predictions": [f"{count:,}" for count in predicted_counts],
        "Estimated target prior": [f"{fraction:.0%}" for fraction in target_prior],
    }
    return _make_table("Source samples are counted by their given label.", columns)


def _make_suspect_table(suspects: Mapping[str, Sequence[Any]]) -> Table:
    caption = (
        "The score is the probability that the given label is wrong. suspects.csv has every row."
    )
    columns = {name: values[:REPORTED_SUSPECT_COUNT] for name, values in suspects.items()}
    return _make_table(caption, columns)


def _make_table(caption: str, columns: Mapping[str, Sequence[Any]]) -> Table:
    """Return a table for HTML only: it has no name, title or CSV records."""
    rows = [[Entry(str(value)) for value in row] for row in zip(*columns.values())]
    return Table("", "", caption, list(columns), rows, [])
