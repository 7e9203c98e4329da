"""Where results are stored, and how they are read back.

A store is a directory with one JSON file per run, which many processes and machines can share.
An archive is one file of gzipped JSON, with one result per line. docs/formats.md describes both.
"""

__lazy_modules__ = ["pandas", "wudabench.results"]

import gzip
import logging
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pandas as pd
from filelock import Timeout

from wudabench.errors import UserError
from wudabench.recipes.loader import get_built_in_directory, hash_json
from wudabench.recipes.runs import Run
from wudabench.results import (
    ADDITIONAL_METRICS,
    CorruptResultError,
    Result,
    check_metric_name,
    decode_result,
    drop_superseded,
    get_sort_key,
    make_result_rows,
    report_conflicts,
)
from wudabench.utils.filesystem import WriteError, acquire_lock, lock_path, write_atomically

log = logging.getLogger("wudabench")
# The file in a cohort's checkpoint directory that lists the keys of its runs.
COHORT_KEYS_FILE_NAME = "runs.txt"
# The `Result` fields that identify a run in the per-epoch DataFrame of `load_results`.
IDENTIFYING_COLUMNS = ("task", "noise", "method", "profile", "seed", "key")


class ResultStore:
    """A directory of results, with the locks, checkpoints and weights of their runs.

    Args:
        directory: Created on the first write.
        saves_weights: Whether a run is complete only once its weights are saved.
        required_curves: By `Run.definition`, the curves that a complete result must have.
    """

    def __init__(
        self,
        directory: Path,
        saves_weights: bool = False,
        required_curves: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        if directory.is_file():
            raise UserError(f"{directory} is a file, but a writable store must be a directory")
        self.directory = directory
        self.saves_weights = saves_weights
        self.required_curves = required_curves or {}
        self.stage_directory = directory / "stages"

    def get_result_path(self, key: str) -> Path:
        """Return the path of the result of the run `key`."""
        return self.directory / f"{key}.json"

    def get_weights_path(self, key: str) -> Path:
        """Return the path of the weights and predictions that `--keep` saves for the run `key`."""
        return self.directory / "kept" / f"{key}.safetensors"

    def is_incomplete(self, result: Result) -> bool:
        """Return whether the run of `result` must be retrained for a score, weights or a curve."""
        if not result.is_scored:
            return True
        lacks_weights = self.saves_weights and not self.get_weights_path(result.key).exists()
        lacks_curve = any(map(result.lacks_curve, self.required_curves.get(result.definition, ())))
        return result.status == "done" and (lacks_weights or lacks_curve)

    def get(self, key: str, warn_if_corrupt: bool = True) -> Result | None:
        """Return the result of the run `key`, or None if its file is missing or corrupt."""
        path = self.get_result_path(key)
        try:
            result = decode_result(path.read_bytes(), path)
            if result.key != key:
                raise CorruptResultError(f"{path} contains the result of run {result.key}")
        except FileNotFoundError:
            return None
        except CorruptResultError as error:
            if warn_if_corrupt:
                log.warning("%s; its run counts as missing", error)
            return None
        return result

    def put(self, result: Result) -> None:
        """Write `result` atomically, replacing any result with the same key."""
        if not result.key.isalnum():
            raise UserError(f"a run's key must be alphanumeric, got {result.key!r}")
        write_atomically(self.get_result_path(result.key), msgspec.json.encode(result))

    def list_results(self) -> list[Result]:
        """Return every readable result, in no particular order."""
        results = (self.get(path.stem) for path in self.directory.glob("*.json"))
        return [result for result in results if result]

    def merge(self, results: Iterable[Result]) -> int:
        """Add those of `results` that are new or more complete, and return how many there were."""
        added_count = 0
        conflicts = []
        for result in results:
            stored = self.get(result.key)
            if result.should_replace(stored):
                self.put(result)
                added_count += 1
                if stored and result.conflicts_with(stored):
                    conflicts.append((result, stored))
            elif stored and stored.conflicts_with(result):
                conflicts.append((stored, result))
        report_conflicts(conflicts)
        return added_count

    def record_request(self, results: Iterable[Result]) -> None:
        """Mark `results` as the current versions of their runs, even if newer ones are stored.

        Newer ones exist after an edit to a recipe is reverted. A read-only store is not marked.
        """
        with suppress(WriteError):
            for result in results:
                path = self.directory / "requested" / result.request_hash
                if not path.exists() or path.read_bytes() != result.key.encode():
                    write_atomically(path, result.key.encode())

    def get_requested_keys(self) -> set[str]:
        """Return the keys that `record_request` has marked as current."""
        return {path.read_text("latin-1") for path in self.directory.glob("requested/[!.]*")}

    @contextmanager
    def claim(self, runs: Iterable[Run], limit: int) -> Iterator[list[Run]]:
        """Lock and yield up to `limit` of those `runs` that no other process has locked."""
        claimed_runs: list[Run] = []
        with ExitStack() as locks:
            for run in runs:
                if len(claimed_runs) == limit:
                    break
                path = self._get_lock_path(run.key)
                try:
                    locks.callback(acquire_lock(path, blocking=False).release)
                except Timeout:
                    continue
                except OSError as error:
                    raise WriteError(f"cannot lock {path}: {error.strerror}") from error
                claimed_runs.append(run)
            yield claimed_runs
        # Deleting a lock file is safe only after a final result, which its next holder will find.
        for run in claimed_runs:
            result = self.get(run.key, warn_if_corrupt=False)
            if result and result.status != "crashed":
                with suppress(OSError):  # This fails on Windows while another worker has it open.
                    self._get_lock_path(run.key).unlink()

    def _get_lock_path(self, key: str) -> Path:
        return self.directory / "claims" / f"{key}.lock"

    def create_checkpoint_directory(self, runs: Sequence[Run]) -> Path:
        """Return the checkpoint directory of the cohort `runs`, with their keys listed in it.

        The list lets another worker reassemble the cohort to resume it.
        """
        keys = [run.key for run in runs]
        directory = self.directory / "checkpoints" / hash_json(keys)
        write_atomically(directory / COHORT_KEYS_FILE_NAME, "\n".join(keys).encode())
        return directory

    def list_interrupted_cohorts(self) -> dict[Path, list[str]]:
        """Return the run keys by checkpoint directory, including those of cohorts in training."""
        cohorts = {}
        for directory in self.directory.glob("checkpoints/*"):
            try:
                keys = (directory / COHORT_KEYS_FILE_NAME).read_text(errors="replace").split()
            except OSError:  # Another process is creating or removing the directory.
                continue
            if (
                hash_json(keys) == directory.name
            ):  # Otherwise the list is corrupt: restart its runs.
                cohorts[directory] = keys
        return cohorts

    def drop_checkpoints(self, runs: Sequence[Run]) -> None:
        """Remove the checkpoint directory of every cohort that includes one of `runs`."""
        run_keys = {run.key for run in runs}
        for directory, cohort_keys in self.list_interrupted_cohorts().items():
            if run_keys.intersection(cohort_keys):
                shutil.rmtree(directory, ignore_errors=True)


@dataclass
class SweepStatus:
    """The state of a grid's runs in a store."""

    done: list[Result] = field(default_factory=list)
    # Diverged or crashed.
    failed: list[Result] = field(default_factory=list)
    missing: list[Run] = field(default_factory=list)
    # Missing runs, crashed runs, and runs that lack required weights, curves or a metric.
    to_run: list[Run] = field(default_factory=list)
    upload_failed: bool = False

    @property
    def results(self) -> list[Result]:
        return self.done + self.failed

    @property
    def outdated_timestamps(self) -> dict[str, str]:
        """By run key, the `finished` timestamp of each result that is to be replaced."""
        pending_keys = {run.key for run in self.to_run}
        return {
            result.key: result.finished for result in self.results if result.key in pending_keys
        }

    def add_result(self, result: Result) -> None:
        """Count `result` as done or failed."""
        if result.status == "done":
            self.done.append(result)
        else:
            self.failed.append(result)

    def __str__(self) -> str:
        return f"{len(self.done)} done, {len(self.failed)} failed, {len(self.missing)} missing"


def get_status(runs: Iterable[Run], store: ResultStore, metric: str = "accuracy") -> SweepStatus:
    """Return which of `runs` are done, failed, missing or to be retrained in `store`.

    A run whose result lacks `metric`, one of `METRICS`, is to be retrained.
    """
    check_metric_name(metric)
    status = SweepStatus()
    for run in runs:
        result = store.get(run.key)
        if result:
            status.add_result(result)
        else:
            status.missing.append(run)
        if not result or store.is_incomplete(result) or result.lacks_metric(metric):
            status.to_run.append(run)
    return status


def format_failures(failed_results: Sequence[Result]) -> list[str]:
    """Return one message for each distinct error among `failed_results`."""
    results_by_error: dict[str, list[Result]] = {}
    for result in failed_results:
        results_by_error.setdefault(f"{result.status}: {result.error}", []).append(result)
    messages = []
    for error, (first, *others) in results_by_error.items():
        message = f"{first.task} {first.noise} {first.method} seed {first.seed}"
        if others:
            message += f" and {len(others)} more"
        message += f" {error}"
        if first.traceback:
            message += f"\n{first.traceback}"
        messages.append(message)
    return messages


def get_published_archive() -> Path:
    """Return the path of the archive that is distributed with wudabench."""
    return get_built_in_directory("reports") / "runs.jsonl.gz"


def read_results(path: Path) -> list[Result]:
    """Return all results in the store or archive at `path`."""
    return ResultStore(path).list_results() if path.is_dir() else _read_archive(path)


def read_current_results(path: Path) -> list[Result]:
    """Return the results at `path`, except those superseded by another version of their run."""
    requested_keys = ResultStore(path).get_requested_keys() if path.is_dir() else set()
    return drop_superseded(read_results(path), requested_keys)


def add_to_archive(results: Sequence[Result], path: Path, prune: bool = False) -> list[Result]:
    """Add `results` to the archive at `path`, and return its new contents.

    With `prune`, the runs that are not in `results` are removed.
    """
    with lock_path(path):
        try:
            archived_results = _read_archive(path) if path.exists() else []
        except UserError as error:
            raise UserError(f"{error}. The file was not modified") from error
        archived_by_key = {result.key: result for result in archived_results}
        if prune:
            _check_prune(list(archived_by_key.values()), results, path)
        merged_by_key = {} if prune else dict(archived_by_key)
        conflicts = []
        for result in results:
            archived = archived_by_key.get(result.key)
            kept, discarded = result, archived
            if archived and not result.should_replace(archived):
                kept, discarded = archived, result
            merged_by_key[result.key] = kept
            if discarded and kept.conflicts_with(discarded):
                conflicts.append((kept, discarded))
        report_conflicts(conflicts)
        sorted_results = sorted(merged_by_key.values(), key=get_sort_key)
        lines = msgspec.json.Encoder().encode_lines(sorted_results)
        write_atomically(path, gzip.compress(lines, compresslevel=6, mtime=0))
    return sorted_results


def _check_prune(archived: Sequence[Result], results: Sequence[Result], path: Path) -> None:
    """Reject a prune that drops most runs without replacing them, as a wrong `--store` would."""
    request_hashes = {result.request_hash for result in results}
    dropped_count = sum(result.request_hash not in request_hashes for result in archived)
    if dropped_count > len(archived) / 2:
        raise UserError(
            f"--prune would drop {dropped_count} of the {len(archived)} runs in {path}, so the "
            "file was not modified. Check --store; to keep only these runs, give --archive a "
            "new file"
        )


def _read_archive(path: Path) -> list[Result]:
    try:
        with gzip.open(path) as lines:
            return [
                decode_result(line, f"line {line_number} of {path}")
                for line_number, line in enumerate(lines, 1)
            ]
    except FileNotFoundError as error:
        raise UserError(f"there is no store or archive at {path}") from error
    except (OSError, EOFError, zlib.error, CorruptResultError) as error:
        raise UserError(f"{path} is not a readable archive of results: {error}") from error


def make_results_frame(results: Iterable[Result]) -> pd.DataFrame:
    """Return `results` as a DataFrame with one row per run, sorted."""
    header, *rows = make_result_rows(results)
    return pd.DataFrame(rows, columns=header).astype(dict.fromkeys(ADDITIONAL_METRICS, float))


def load_results(
    store: str | Path | None = None, curves: bool = False, superseded: bool = False
) -> pd.DataFrame:
    """Return results as a DataFrame with one row per run.

    The metrics `accuracy`, `balanced_accuracy`, `macro_f1` and `ece` are in percent, and NaN where
    a result lacks them. `class_support`, `class_predicted` and `class_correct` count by class.

    Args:
        store: The path of a store or an archive. By default, the published results are read.
        curves: Return one row per epoch of each run instead, with one column per curve.
        superseded: Include the results of other versions of a run's code, recipe or data.
    """
    read = read_results if superseded else read_current_results
    results = sorted(read(Path(store or get_published_archive())), key=get_sort_key)
    if not curves:
        return make_results_frame(results)
    records = [
        {name: getattr(result, name) for name in IDENTIFYING_COLUMNS}
        | {"epoch": epoch + 1}
        | {name: curve[epoch] for name, curve in result.curves.items() if epoch < len(curve)}
        for result in results
        for epoch in range(max(map(len, result.curves.values()), default=0))
    ]
    if not records:
        return pd.DataFrame(columns=[*IDENTIFYING_COLUMNS, "epoch"])
    return pd.DataFrame(records)
