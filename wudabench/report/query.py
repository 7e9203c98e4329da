"""Look-up of results by the runs that the current recipes define, which excludes stale results."""

__lazy_modules__ = ["wudabench.data.registry"]

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np

from wudabench.data.registry import find_local_fingerprint
from wudabench.errors import UserError
from wudabench.recipes.runs import Run, expand_grid, list_departures
from wudabench.recipes.tables import Row
from wudabench.recipes.tasks import has_user_files, load_tasks
from wudabench.report.selection import Rule, find_rule
from wudabench.results import Result, check_metric_name

# The annotation of runs whose accuracy on their source domain is at chance level.
AT_CHANCE = "at chance"
# The texts of a cell without results, and of one whose results lack the requested metric.
NOT_RUN = "not run"
NOT_RECORDED = "not recorded"
# `Result.hardware` ends with this for a CPU. It is stored data, and is omitted from captions.
CPU_HARDWARE_SUFFIX = ", one core a cohort"


@dataclass(frozen=True)
class Cell:
    """The results of one method on one table row.

    Attributes:
        series: One list for each task × noise, ordered by seed from seed 0.
    """

    series: Sequence[Sequence[Result]]

    @property
    def seed_count(self) -> int:
        """The number of seeds that every task and noise has."""
        return min(map(len, self.series))

    def limit_seeds(self, seed_count: int) -> "Cell":
        """Return the cell restricted to its first `seed_count` seeds."""
        return Cell([series[:seed_count] for series in self.series])

    def filter_hardware(self, hardware: str) -> "Cell":
        """Return the cell restricted to the results that were trained on `hardware`."""
        return Cell([[r for r in series if r.hardware == hardware] for series in self.series])

    def get_results(self, seed_count: int) -> list[Result]:
        """Return the results of the first `seed_count` seeds of each series."""
        return [result for series in self.series for result in series[:seed_count]]

    def describe_absence(self, metric: str) -> str:
        """Return the reason why `get_values` gives no values of `metric` for all seeds."""
        results = self.get_results(self.seed_count)
        if not results:
            return NOT_RUN
        if metric != "seconds" and any(result.lacks_metric(metric) for result in results):
            return NOT_RECORDED
        failure_count = sum(_get_value(result, metric) is None for result in results)
        return f"failed ({failure_count} of {len(results)})"

    def describe_degenerate_runs(self) -> str:
        """Return the counts of scored runs that diverged or did not learn their source."""
        results = self.get_results(self.seed_count)
        counts = {
            "diverged": sum(result.status == "diverged" for result in results),
            AT_CHANCE: sum(result.learned_source is False for result in results),
        }
        return ", ".join(f"{count} {label}" for label, count in counts.items() if count)

    def get_values(self, seed_count: int, metric: str = "accuracy") -> np.ndarray | None:
        """Return `metric`, "seconds" or one of `METRICS`, as [task × noise, `seed_count`].

        Return None if any of those runs is missing or has no such value.
        """
        if not 0 < seed_count <= self.seed_count:
            return None
        values = [_get_value(result, metric) for result in self.get_results(seed_count)]
        return None if None in values else np.array(values).reshape(-1, seed_count)


class ResultIndex:
    """The results of one profile, indexed by run definition and data fingerprint.

    Args:
        results: The local results. Those of other profiles are ignored.
        profile: The name of the profile.
        overrides: The `--set` values with which the runs were trained.
        max_seeds: The maximum number of seeds in a cell. None sets no limit.
        rule: Selects the epoch at which a run is scored. None selects the last.
        published: Published results, which are used where `results` lacks a run.
        metric: The name of the metric that outputs show, one of `METRICS`.
    """

    def __init__(
        self,
        results: Iterable[Result],
        profile: str,
        overrides: Mapping[str, Any] | None = None,
        max_seeds: int | None = None,
        rule: Rule | None = None,
        published: Collection[Result] = (),
        metric: str = "accuracy",
    ) -> None:
        check_metric_name(metric)
        self.metric = metric
        self.profile = profile
        self.overrides = dict(overrides or {})
        self.max_seeds = max_seeds
        self.rule = rule
        local = sorted(results, key=lambda result: result.finished)
        self._published_keys = {r.key for r in published} - {r.key for r in local}
        # By task and then by fingerprint, the position of the latest result on that content.
        self._recency: dict[tuple[Any, ...], dict[str, int]] = defaultdict(dict)
        # By run definition and then by fingerprint.
        self._results: dict[str, dict[str, Result]] = defaultdict(dict)
        for position, result in enumerate(r for r in (*published, *local) if r.profile == profile):
            inputs = (result.task, result.data, result.settings.get("backbone"))
            self._recency[inputs][result.fingerprint] = position
            self._results[result.definition][result.fingerprint] = result
        self._fingerprint_cache: dict[tuple[Any, ...], str | None] = {}
        self._task_presence: dict[str, bool] = {}
        self._series_cache: dict[tuple[str, ...], list[Result]] = {}
        # Both by key, for the results that have been looked up.
        self._accessed_results: dict[str, Result] = {}
        self._departures: dict[str, list[str]] = {}

    @property
    def directory_name(self) -> str:
        """The output subdirectory, which no other profile, rule or metric shares."""
        return self.profile + make_output_suffix(self.rule, self.metric)

    def get_cell(self, row: Row, method: str) -> Cell:
        """Return the results of `method` on the tasks and noises of `row`."""
        return Cell(
            [
                self._get_series(task, noise, method, row)[: row.seeds]
                for task, noise in product(row.tasks, row.noises)
            ]
        )

    def get_accessed_results(self) -> list[Result]:
        """Return every result that has been looked up, as stored, without any rule applied."""
        return list(self._accessed_results.values())

    def covers(
        self, other: "ResultIndex", rows: Sequence[Row], methods: Sequence[str], max_seeds: int = 1
    ) -> bool:
        """Return whether this index has scores wherever `other` has results in `rows` × `methods`.

        Each cell needs as many seeds as `other` has, up to `max_seeds`.
        """
        requirements = [
            (row, method, min(max_seeds, other.get_cell(row, method).seed_count))
            for row, method in product(rows, methods)
        ]
        return all(
            self.get_cell(row, method).get_values(seed_count, self.metric) is not None
            for row, method, seed_count in requirements
            if seed_count
        )

    def describe_provenance(self, cells: Sequence[Cell], is_short: bool = False) -> str:
        """Return caption text with the profile, data, seeds and hardware of `cells`.

        If `is_short`, the text ends after the seeds.
        """
        results = [result for cell in cells for result in cell.get_results(cell.seed_count)]
        sentences = [self.rule.caption] if self.rule else []
        sentences.append(self._describe_profile(results))
        if results:
            seed_counts = {cell.seed_count for cell in cells if cell.seed_count}
            seeds_note = ", or n where shown" if len(seed_counts) > 1 else ""
            sentences.append(f"Data: {_describe_data(results)}")
            sentences.append(f"Seeds: {max(seed_counts)}{seeds_note}")
        if is_short or not results:
            return ". ".join(sentences) + "."
        sentences.append(f"Hardware: {describe_hardware(result.hardware for result in results)}")
        sentences += self._describe_departures(results)
        sentences += _describe_mixed_versions(results)
        published_labels = dict.fromkeys(
            result.method_label for result in results if result.key in self._published_keys
        )
        if len(published_labels) > 1 and all(r.key in self._published_keys for r in results):
            sentences.append("All are wudabench's published runs")
        elif published_labels:
            sentences.append(f"From wudabench's published runs: {', '.join(published_labels)}")
        return ". ".join(sentences) + "."

    def _get_series(self, task: str, noise: str, method: str, row: Row) -> list[Result]:
        """Return the results of consecutive seeds from 0, up to the first that is missing."""
        cache_key = (task, noise, method, str(row.overrides), str(row.select))
        if cache_key in self._series_cache:
            return self._series_cache[cache_key]
        if not self._has_task(task):  # Resolving a run is slow, and most tasks may be absent.
            return []
        overrides = {**self.overrides, **row.overrides}
        rule = find_rule(row.select) if row.select else self.rule
        (run,) = expand_grid([task], [method], self.profile, [noise], [0], overrides)
        departures = list_departures(run, self.overrides)
        series = []
        for seed in range(self.max_seeds) if self.max_seeds else count():
            by_fingerprint = self._results.get(replace(run, seed=seed).definition)
            if not by_fingerprint:
                break
            stored = by_fingerprint.get(self._get_fingerprint(run) or "")
            if not stored:
                break
            scored = rule.rescore(stored) if rule else stored
            if not scored:
                break
            series.append(scored)
            self._accessed_results[stored.key] = stored
            self._departures[stored.key] = departures
        self._series_cache[cache_key] = series
        return series

    def _has_task(self, address: str) -> bool:
        if address not in self._task_presence:
            (task,) = load_tasks(address, self.profile)
            self._task_presence[address] = any(inputs[0] == task.name for inputs in self._recency)
        return self._task_presence[address]

    def _get_fingerprint(self, run: Run) -> str | None:
        """Return the fingerprint of the data content whose results count for `run`'s task."""
        task = run.task
        backbone = run.setup.settings.backbone
        cache_key = (task.name, task.source, task.target, backbone)
        if cache_key not in self._fingerprint_cache:
            recency = self._recency[task.name, (task.source.name, task.target.name), backbone]
            self._fingerprint_cache[cache_key] = _select_fingerprint(run, recency)
        return self._fingerprint_cache[cache_key]

    def _describe_profile(self, results: Sequence[Result]) -> str:
        overrides = "".join(f", {name}={value}" for name, value in self.overrides.items())
        text = f"Profile {self.profile}{overrides}"
        if self.profile not in ("paper", "standard"):
            return f"{text}: smaller networks and shorter training than the paper's"
        if self.profile == "standard" and any(
            result.settings["network"] == "convolutional" for result in results
        ):
            return f"{text}: a smaller digit network and shorter training than the paper's"
        return text

    def _describe_departures(self, results: Sequence[Result]) -> list[str]:
        """Return a sentence on the settings that differ from the task's, or an empty list."""
        results_by_departure: dict[str, list[Result]] = defaultdict(list)
        for result in results:
            departures = list(self._departures[result.key])
            # A method's code can lengthen its training, which no setting shows.
            epoch_count = len(result.curves.get("accuracy", ()))
            if epoch_count > result.settings.get("epochs", epoch_count):
                departures.append(f"{epoch_count} epochs")
            for departure in departures:
                results_by_departure[departure].append(result)
        result_counts = Counter(result.method_label for result in results)
        entries = []
        for departure, affected_results in results_by_departure.items():
            labels = dict.fromkeys(result.method_label for result in affected_results)
            scope = "all methods" if len(labels) == len(result_counts) > 1 else "; ".join(labels)
            if len(affected_results) < sum(result_counts[label] for label in labels):
                scope += ", in some rows"
            entries.append(f"{departure} ({scope})")
        return [f"Departures from the task's settings: {', '.join(entries)}"] if entries else []


def count_shared_seeds(cells: Iterable[Cell]) -> int:
    """Return the number of seeds on which to compare the non-empty `cells`, or 0 if all are empty.

    That is the number that all of them have. Cells with one seed are ignored if more than two
    thirds have several, so that a first trial of one method does not remove every deviation.
    """
    seed_counts = [cell.seed_count for cell in cells if cell.seed_count]
    replicated_counts = [seed_count for seed_count in seed_counts if seed_count > 1]
    if 3 * len(replicated_counts) > 2 * len(seed_counts):
        return min(replicated_counts)
    return min(seed_counts, default=0)


def make_output_suffix(rule: Rule | None, metric: str) -> str:
    """Return the suffix, such as "-source-ece", that a `rule` and a `metric` give output names."""
    rule_suffix = f"-{rule.name}" if rule else ""
    return rule_suffix if metric == "accuracy" else f"{rule_suffix}-{metric}"


def describe_hardware(hardware_names: Iterable[str]) -> str:
    """Return the distinct `hardware_names`, values of `Result.hardware`, as caption text."""
    return "; ".join(sorted({name.removesuffix(CPU_HARDWARE_SUFFIX) for name in hardware_names}))


def _get_value(result: Result, metric: str) -> float | None:
    if metric == "seconds":
        return result.seconds if result.is_scored else None
    return result.get_metric(metric)


def _describe_data(results: Sequence[Result]) -> str:
    # The name of a pooled source joins those of its members with "+".
    names = (name for result in results for domain in result.data for name in domain.split("+"))
    text = ", ".join(dict.fromkeys(names))
    backbones = {
        (result.settings["backbone"], bool(result.settings.get("finetune")))
        for result in results
        if result.settings.get("backbone")
    }
    for backbone, is_fine_tuned in sorted(backbones):
        text += f"; fine-tuned {backbone}" if is_fine_tuned else f"; frozen features of {backbone}"
    if any(result.stand_in for result in results):
        text += " (stand-in data, not the paper's)"
    return text


def _describe_mixed_versions(results: Sequence[Result]) -> list[str]:
    """Return a sentence on the libraries that have several versions, or an empty list."""
    versions_by_library = defaultdict(set)
    for result in results:
        for library, version in result.versions.items():
            versions_by_library[library].add(version)
    entries = [
        f"{library} {' and '.join(sorted(versions))}"
        for library, versions in sorted(versions_by_library.items())
        if len(versions) > 1
    ]
    return [f"Mixed versions: {', '.join(entries)}"] if entries else []


def _select_fingerprint(run: Run, recency: Mapping[str, int]) -> str | None:
    """Return the fingerprint of `run`'s current files, or else the most recent in `recency`.

    `recency` maps each fingerprint that has results to the position of its latest result.
    A built-in data set is identified by name, and is read only if it has several fingerprints.
    """
    source, target = run.task.source, run.task.target
    backbone = run.setup.settings.backbone
    is_user_backbone = backbone and Path(backbone).is_absolute()
    is_user_defined = has_user_files(source, target) or is_user_backbone
    if not is_user_defined and len(recency) == 1:
        return next(iter(recency))
    current = find_local_fingerprint(source, target, backbone)
    if current in recency or (is_user_defined and current):
        return current
    if is_user_defined and len(recency) > 1:
        raise UserError(
            f"the files of the task {run.task.name!r} are missing, and its results come from "
            f"{len(recency)} different versions of them; restore the files to select one"
        )
    return max(recency, key=recency.__getitem__)
