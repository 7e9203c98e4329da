"""The sections of the analysis page. report/templates/analysis.html lays them out."""

import math
from typing import Any

import numpy as np
import torch

from wudabench.analysis import charts
from wudabench.analysis.samples import get_input_type, make_previews
from wudabench.data.splits import load_raw_splits
from wudabench.engine.diagnostics import RunDiagnostics
from wudabench.engine.metrics import CALIBRATION_BIN_COUNT, compute_metrics
from wudabench.errors import UserError
from wudabench.recipes.runs import Run
from wudabench.report.writers import render_html
from wudabench.results import METRICS, Result

# The number of misclassified samples on the page, by input type.
ERROR_COUNTS = {"image": 24, "text": 12, "table": 12, "vector": 12}
# Above this number of classes, a matrix is also an image, because no phone fits its table.
MAX_NARROW_CLASS_COUNT = 10
# Above this number of classes, it is only an image.
MAX_TABLE_CLASS_COUNT = 70
# The number of off-diagonal entries that are listed under a matrix.
LISTED_PAIR_COUNT = 5
# In percentage points, the difference in accuracy that exceeds the rounding of a stored result.
ACCURACY_TOLERANCE = 1e-3

# The values from which the template renders one section.
type Section = dict[str, Any]


def render_analysis(run: Run, result: Result, diagnostics: RunDiagnostics) -> str:
    """Return the HTML page of `run`, whose stored `result` and kept `diagnostics` are given."""
    metrics, _ = compute_metrics(
        torch.from_numpy(diagnostics.probabilities), torch.from_numpy(diagnostics.labels)
    )
    accuracy = 100 * np.mean(diagnostics.predictions == diagnostics.labels)
    metrics = {"accuracy": accuracy} | metrics
    noise = _describe_matrix(diagnostics.compute_noise_matrix(), "Given label")
    bins = diagnostics.compute_reliability()
    return render_html(
        "analysis.html",
        result=result,
        matches_result=abs(accuracy - (result.accuracy or 0)) < ACCURACY_TOLERANCE,
        has_first_stage=bool(run.setup.first_stage),
        has_corrupted_images=bool(run.noise.corruption_rate),
        metrics={
            METRICS[name].label: value for name, value in metrics.items() if math.isfinite(value)
        },
        class_names=diagnostics.class_names,
        confusion=_describe_matrix(diagnostics.compute_confusion_matrix(), "Predicted class"),
        noise=noise,
        reliability_chart=charts.draw_reliability(bins) if len(bins) else None,
        bin_count=CALIBRATION_BIN_COUNT,
        mean_confidence=100 * diagnostics.probabilities.max(axis=1).mean(dtype=float),
        features=_describe_features(diagnostics),
        training=_describe_training(diagnostics, 100 - noise["error_percent"]),
        errors=_describe_errors(run, diagnostics),
    )


def _describe_matrix(counts: np.ndarray, column_label: str) -> Section:
    """Describe `counts` [true class, class], whose columns are named `column_label`."""
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    off_diagonal = counts - np.diag(counts.diagonal())
    largest = np.argsort(-off_diagonal, axis=None, kind="stable")[:LISTED_PAIR_COUNT]
    is_narrow = len(counts) <= MAX_NARROW_CLASS_COUNT
    return {
        "counts": counts,
        "fractions": fractions,
        "column_label": column_label,
        "sample_count": counts.sum(),
        "error_percent": 100 * off_diagonal.sum() / counts.sum(),
        "has_table": len(counts) <= MAX_TABLE_CLASS_COUNT,
        "chart": None if is_narrow else charts.draw_matrix(fractions, column_label),
        "largest_pairs": [
            divmod(int(index), len(counts)) for index in largest if off_diagonal.flat[index]
        ],
    }


def _describe_features(diagnostics: RunDiagnostics) -> Section:
    try:
        points = diagnostics.compute_embedding()
    except UserError as error:
        return {"failure": str(error)}
    class_count = len(diagnostics.class_names)
    class_colours = charts.get_class_colours(class_count)
    has_legend = class_count <= charts.MAX_LEGEND_CLASS_COUNT
    is_numbered = not has_legend and class_count <= charts.MAX_NUMBERED_CLASS_COUNT
    is_target = points.domain == "target"
    error_indices = np.flatnonzero(diagnostics.predictions != diagnostics.labels)
    is_error = is_target & points.sample_index.isin(error_indices)
    domain_colours = np.where(is_target, charts.ORANGE, charts.BLUE).tolist()
    error_colours = np.select([is_error, is_target], [charts.ORANGE, charts.GREY], "none")
    return {
        "failure": None,
        "layer": diagnostics.feature_layer,
        "width": diagnostics.features.shape[1],
        "sample_count": is_target.sum(),
        "distance": diagnostics.compute_proxy_a_distance(),
        "is_numbered": is_numbered,
        "panels": [
            {
                "title": "By domain",
                "chart": charts.draw_embedding(points, domain_colours),
                "legend": [("source", charts.BLUE), ("target", charts.ORANGE)],
            },
            {
                "title": "By true class",
                "chart": charts.draw_embedding(
                    points, [class_colours[label] for label in points.label], is_numbered
                ),
                "legend": list(zip(diagnostics.class_names, class_colours)) if has_legend else [],
            },
            {
                "title": "The target's errors",
                "chart": charts.draw_embedding(points, error_colours.tolist()),
                "legend": [("correct", charts.GREY), ("misclassified", charts.ORANGE)],
            },
        ],
    }


def _describe_training(diagnostics: RunDiagnostics, clean_percent: float) -> Section:
    """Describe the curves. `clean_percent` of all source labels are correct."""
    curves = diagnostics.curves
    accuracy_curves = {"Target accuracy": curves["accuracy"]}
    section: Section = {
        "accuracy_chart": charts.draw_curves(accuracy_curves, "Percent", None),
        "exposes_pseudo_labels": "pseudo_labels" in curves,
        "pseudo_label_chart": None,
        "selection_chart": None,
    }
    if _has_values(curves.get("pseudo_label_precision", [])):
        precision_curves = accuracy_curves | {"Precision": curves["pseudo_label_precision"]}
        section["pseudo_label_chart"] = charts.draw_curves(precision_curves, "Percent", None)
        counts = {"Pseudo-labelled samples": curves["pseudo_labels"]}
        section["pseudo_label_count_chart"] = charts.draw_curves(counts, "Samples", None)
    selection_curve = curves.get("clean_selected", [])
    if _has_values(selection_curve):
        section["selection_chart"] = charts.draw_curves(
            {"Trained on": selection_curve}, "Correct labels (%)", ("Whole source", clean_percent)
        )
        section["is_selection_constant"] = len(set(selection_curve)) == 1 < len(selection_curve)
    return section


def _has_values(curve: charts.Curve) -> bool:
    return any(value is not None for value in curve)


def _describe_errors(run: Run, diagnostics: RunDiagnostics) -> Section:
    inputs = load_raw_splits(run).test.x
    input_type = get_input_type(inputs)
    indices = diagnostics.find_confident_errors(ERROR_COUNTS[input_type])
    samples = [
        {
            "index": index,
            "label": diagnostics.class_names[diagnostics.labels[index]],
            "prediction": diagnostics.class_names[diagnostics.probabilities[index].argmax()],
            "confidence": 100 * diagnostics.probabilities[index].max(),
            "preview": preview,
        }
        for index, preview in zip(indices, make_previews(inputs, indices))
    ]
    return {"input_type": input_type, "samples": samples}
