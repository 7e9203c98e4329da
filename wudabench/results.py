"""The record of one run, as stored in stores and archives, and its CSV export."""

import csv
import hashlib
import io
import logging
from collections.abc import Container, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from wudabench.errors import UserError, make_unknown_name_error

log = logging.getLogger("wudabench")
# The version of the stored format. A result with a higher one is rejected.
FORMAT_VERSION = 1
# How many conflicting pairs of results are logged individually.
MAX_REPORTED_CONFLICTS = 10
# Prefix of the names of the curves that a method logs itself.
LOGGED_PREFIX = "logged/"
# The scores that use no target label, and so are valid for model selection.
LABEL_FREE_SCORES = ("noisy_source_accuracy", "target_information")
# The `Result` fields in the first columns of the CSV export.
LEADING_COLUMNS = ("task", "noise", "method", "profile", "seed", "accuracy", "seconds", "status")
# The `Result` fields that follow the scores and the data.
TRAILING_COLUMNS = ("stand_in", "cohort_size", "hardware", "finished", "key")


class Metric(NamedTuple):
    """How a metric is displayed and ranked. Every metric is in percent."""

    # In the case that it has within a sentence.
    label: str
    lower_is_better: bool = False


# The metrics of a run's target predictions after the last epoch, by name.
METRICS = {
    "accuracy": Metric("accuracy"),
    "balanced_accuracy": Metric("balanced accuracy"),
    "macro_f1": Metric("macro-F1"),
    "ece": Metric("expected calibration error", lower_is_better=True),
}
# The metrics that `Result.metrics` holds.
ADDITIONAL_METRICS = tuple(name for name in METRICS if name != "accuracy")


def check_metric_name(name: str) -> None:
    """Raise a `UserError` unless `name` is in `METRICS`."""
    if name not in METRICS:
        raise make_unknown_name_error("metric", name, METRICS)


class ClassCounts(msgspec.Struct, frozen=True, gc=False):
    """Counts of the scored target samples, by class index."""

    # The samples whose true label is the class.
    support: tuple[int, ...]
    # The samples whose prediction is the class.
    predicted: tuple[int, ...]
    # The samples for which both hold.
    correct: tuple[int, ...]


class CorruptResultError(Exception):
    """A stored result cannot be decoded, or is stored under another run's key."""


class Result(msgspec.Struct, kw_only=True, gc=False):
    """The outcome and provenance of one run. docs/formats.md describes each field."""

    format: int = FORMAT_VERSION
    key: str
    definition: str

    task: str
    noise: str
    method: str
    profile: str
    seed: int

    # A diverged run would diverge again, so it is final. A crashed run is retried.
    status: Literal["done", "diverged", "crashed"]
    error: str = ""
    # Set only for a crash in user code.
    traceback: str = ""
    accuracy: float | None = None
    # Empty, and None, in a result of a release that recorded only the accuracy.
    metrics: dict[str, float | None] = {}
    class_counts: ClassCounts | None = None
    scores: dict[str, float | None] = {}
    curves: dict[str, list[float | None]] = {}
    # False if the trained network is at chance level on the source; None if that was not measured.
    learned_source: bool | None = None
    seconds: float = 0.0
    cohort_size: int = 1

    task_label: str
    method_label: str
    data: tuple[str, str]
    stand_in: bool
    fingerprint: str
    recipe: dict[str, Any]
    settings: dict[str, Any]
    overrides: dict[str, Any] = {}
    versions: dict[str, str]
    hardware: str
    finished: str

    @property
    def is_scored(self) -> bool:
        """Whether there is an accuracy. A diverged run has one, except in release 0.1.0."""
        return self.accuracy is not None

    @property
    def request_hash(self) -> str:
        """A hash of how the run was requested. Unlike `key`, it ignores code, recipe and data."""
        request = [self.task, self.noise, self.method, self.profile, self.seed, self.overrides]
        return hashlib.sha256(msgspec.json.encode(request, order="sorted")).hexdigest()[:24]

    def conflicts_with(self, other: "Result") -> bool:
        """Return whether this and `other`, a result of the same run, have different accuracies."""
        if not (self.is_scored and other.is_scored):
            return False
        curves_differ = self.curves.get("accuracy") != other.curves.get("accuracy")
        return self.accuracy != other.accuracy or curves_differ

    def get_metric(self, name: str) -> float | None:
        """Return the value of the metric `name`, one of `METRICS`, in percent.

        It is None if the run crashed, if the result lacks it, or for the `ece` of a diverged run.
        """
        check_metric_name(name)
        if name == "accuracy":
            return self.accuracy
        return self.metrics.get(name)

    def lacks_metric(self, name: str) -> bool:
        """Return whether the run was scored by a release that did not record the metric `name`."""
        check_metric_name(name)
        return self.is_scored and name != "accuracy" and name not in self.metrics

    def lacks_curve(self, curve: str) -> bool:
        """Return whether the score `curve` has only a final value, as in release 0.1.0."""
        return self.scores.get(curve) is not None and curve not in self.curves

    def should_replace(self, stored: "Result | None") -> bool:
        """Return whether this result is more complete than `stored`, that of the same run."""
        if not stored:
            return True
        if stored.status == "crashed" and self.status != "crashed":
            return True
        if self.is_scored and not stored.is_scored:
            return True
        if any(stored.lacks_metric(name) for name in ADDITIONAL_METRICS if name in self.metrics):
            return self.status == "done" or stored.status == "diverged"
        adds_curve = any(
            stored.lacks_curve(name) and name in self.curves for name in LABEL_FREE_SCORES
        )
        return self.status == "done" and adds_curve


class _Header(msgspec.Struct):
    """The part of a result that every format version has."""

    format: int


_RESULT_DECODER = msgspec.json.Decoder(Result)


def decode_result(content: bytes, origin: object) -> Result:
    """Decode the JSON `content`. `origin` identifies its location in error messages."""
    try:
        version = msgspec.json.decode(content, type=_Header).format
        if version > FORMAT_VERSION:
            raise UserError(
                f"{origin} has format {version}, but the latest supported is {FORMAT_VERSION}; "
                "upgrade wudabench"
            )
        return _RESULT_DECODER.decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CorruptResultError(f"{origin} is corrupt ({error})") from error


def drop_superseded(results: Iterable[Result], requested_keys: Container[str] = ()) -> list[Result]:
    """Of the `results` with one request hash, keep those in `requested_keys`, else the newest."""
    versions_by_request: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: result.finished):
        versions_by_request.setdefault(result.request_hash, []).append(result)
    current_results = []
    for versions in versions_by_request.values():
        requested_versions = [result for result in versions if result.key in requested_keys]
        current_results += requested_versions or versions[-1:]
    return current_results


def report_conflicts(pairs: Sequence[tuple[Result, Result]]) -> None:
    """Log a warning for each of `pairs`: a result that is kept, and one that conflicts with it."""
    for kept, discarded in pairs[:MAX_REPORTED_CONFLICTS]:
        run = f"{kept.task} {kept.noise} {kept.method} seed {kept.seed} (key {kept.key})"
        values = [f"{result.accuracy} on {result.hardware}" for result in (kept, discarded)]
        log.warning("Two results of %s conflict: kept accuracy %s, discarded %s.", run, *values)
    if len(pairs) > MAX_REPORTED_CONFLICTS:
        log.warning("In total, %d pairs of results conflict.", len(pairs))


def get_sort_key(result: Result) -> tuple[Any, ...]:
    """Return the key by which `result` is sorted in archives and exports."""
    return result.profile, result.task, result.noise, result.method, result.seed, result.key


def make_result_rows(results: Iterable[Result]) -> list[list[Any]]:
    """Return a header row, followed by one row for each of `results`, sorted."""
    header = [
        *LEADING_COLUMNS,
        *LABEL_FREE_SCORES,
        "source_data",
        "target_data",
        "overrides",
        *TRAILING_COLUMNS,
        *ADDITIONAL_METRICS,
        *(f"class_{name}" for name in ClassCounts.__struct_fields__),
    ]
    rows = [
        [
            *(getattr(result, name) for name in LEADING_COLUMNS),
            *(result.scores.get(name) for name in LABEL_FREE_SCORES),
            *result.data,
            " ".join(f"{name}={value}" for name, value in result.overrides.items()),
            *(getattr(result, name) for name in TRAILING_COLUMNS),
            *(result.metrics.get(name) for name in ADDITIONAL_METRICS),
            *(getattr(result.class_counts, name, None) for name in ClassCounts.__struct_fields__),
        ]
        for result in sorted(results, key=get_sort_key)
    ]
    return [header, *rows]


def format_results_csv(results: Iterable[Result]) -> str:
    """Return `results` as CSV text, with one row per run. Spaces separate per-class counts."""
    return format_csv(map(_join_counts, row) for row in make_result_rows(results))


def _join_counts(value: Any) -> Any:
    return " ".join(map(str, value)) if isinstance(value, tuple) else value


def format_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Return `rows` as CSV text, in which no cell can run as a spreadsheet formula."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to non-numeric text that a spreadsheet would evaluate."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        try:
            float(value)
        except ValueError:
            return f"'{value}"
    return value
