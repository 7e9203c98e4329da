"""A run's metrics beyond accuracy: balanced accuracy, macro-F1 and calibration error."""

import math

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error, multiclass_stat_scores

from wudabench.data.pools import UNLABELLED
from wudabench.results import ADDITIONAL_METRICS, ClassCounts

# The number of equal-width confidence bins of the calibration error (Guo et al., 2017).
CALIBRATION_BIN_COUNT = 15


def compute_metrics(probabilities: Tensor, labels: Tensor) -> tuple[dict[str, float], ClassCounts]:
    """Return one run's metrics in percent, by name, and its per-class counts.

    As in scikit-learn, balanced accuracy averages over the classes in `labels`, and macro-F1 over
    those in `labels` or in the predictions. `ece` is NaN if `probabilities` is not finite.

    Args:
        probabilities: [sample, class].
        labels: [sample]. Samples with the label `UNLABELLED` are ignored.
    """
    is_labelled = labels != UNLABELLED
    class_count = probabilities.shape[1]
    confidences, predicted = probabilities.max(dim=1)
    if not is_labelled.all():
        confidences = confidences[is_labelled]
        predicted = predicted[is_labelled]
        labels = labels[is_labelled]
    statistics = multiclass_stat_scores(
        predicted, labels, class_count, average=None, validate_args=False
    )
    correct, false_positives, _, _, support = statistics.reshape(class_count, -1).T
    predicted_counts = correct + false_positives
    # An absent class gives 0/0, which `nanmean` omits.
    recalls = correct.double() / support
    f1_scores = 2 * correct.double() / (support + predicted_counts)
    metrics = {
        "balanced_accuracy": 100 * recalls.nanmean().item(),
        "macro_f1": 100 * f1_scores.nanmean().item(),
        "ece": 100 * compute_calibration_error(confidences, predicted == labels),
    }
    counts = ClassCounts(
        support=tuple(support.tolist()),
        predicted=tuple(predicted_counts.tolist()),
        correct=tuple(correct.tolist()),
    )
    return metrics, counts


def compute_cohort_metrics(probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return each metric [run] of `probabilities` [run, sample, class] and `labels`, by name."""
    runs = [compute_metrics(*pair)[0] for pair in zip(probabilities.cpu(), labels)]
    return {
        name: torch.tensor([metrics[name] for metrics in runs], dtype=torch.float64)
        for name in ADDITIONAL_METRICS
    }


def compute_calibration_error(confidences: Tensor, is_correct: Tensor) -> float:
    """Return the expected calibration error, in [0, 1], of the predictions' `confidences`."""
    if not confidences.isfinite().all():
        return math.nan
    # The multiclass function sums in float32, which is inexact for many confidences near 1.
    # torchmetrics would treat a value above 1, a rounding error, as a logit.
    confidences = confidences.double().clamp(max=1)
    return binary_calibration_error(
        confidences, is_correct.long(), CALIBRATION_BIN_COUNT, validate_args=False
    ).item()
