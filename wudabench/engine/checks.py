"""Checks that a method must pass for its results to be valid. `check_method` is the entry point."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from wudabench.data.cohorts import assemble_cohort, load_cohort
from wudabench.data.readers import Split
from wudabench.data.splits import TaskSplits, load_splits
from wudabench.engine.cuda_graphs import EAGER_ITERATIONS
from wudabench.engine.devices import has_plain_stage
from wudabench.engine.fake_cuda import use_fake_cuda
from wudabench.engine.scoring import SilentScoring, find_finite_runs
from wudabench.engine.trainer import fit_method, use_single_thread
from wudabench.errors import UserError, format_error, format_user_traceback
from wudabench.methods.base import UnsupportedMethodError
from wudabench.methods.building import build_adapter, build_method
from wudabench.methods.state import snapshot_state
from wudabench.networks.layers import Linear
from wudabench.recipes.methods import ResolvedMethod
from wudabench.recipes.runs import Run, expand_grid
from wudabench.utils.seeding import get_global_states, seed_global_generators

# The task on which each network family is checked, at the `smoke` profile.
TASK_BY_NETWORK = {"shallow": "books-dvd", "convolutional": "synd-mnist", "deep": "bing-sun"}
# Overrides for those tasks: enough iterations for a captured one to be replayed twice.
CHECK_SETTINGS = {"iterations": EAGER_ITERATIONS + 3}
# The settings that a sweep's check copies from the real task.
INHERITED_SETTINGS = ("optimiser", "augment", "schedule", "weight_decay", "nesterov")
# Rounding may vary with the cohort size by this much. A dependence on other runs is far larger.
COHORT_TOLERANCE = 1e-4
# The maximum difference in a probability between eager and replayed training.
REPLAY_TOLERANCE = 1e-6
CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)


class CheckResult(NamedTuple):
    """The outcome of one check, with the text that `wudabench check` prints for it."""

    passed: bool
    description: str


def check_method(method: str | ResolvedMethod, on_gpu: bool = True) -> list[CheckResult]:
    """Train `method` for a few iterations on small tasks, and check its behaviour.

    Args:
        method: A method's name or recipe path, as `wudabench check` passes, is checked on every
            network family, with one result per check. One resolved stage of a batched method, as a
            sweep passes, is checked only for unsupported operations, on its own family. That
            returns no results.
        on_gpu: Whether to check it on the fake CUDA device too.

    Raises:
        UnsupportedMethodError: A batched method uses an unsupported operation.
    """
    if isinstance(method, ResolvedMethod):
        _reject_unsupported_operations(method, on_gpu)
        return []
    results = []
    for task in TASK_BY_NETWORK.values():
        runs = _make_runs(task, method, seed_count=3, overrides={})
        if runs[0].setup.method.trains_on == "clean-target":
            description = "ignores target labels: its recipe sets `trains_on: clean-target`"
            return [CheckResult(False, description)]
        for passed, description in _check_runs(runs, on_gpu):
            results.append(CheckResult(passed, f"{task}: {description}"))
    return results


def _check_runs(runs: Sequence[Run], on_gpu: bool) -> Iterator[tuple[bool, str]]:
    """Yield (passed, description) for each check of `runs`, which differ only in their seed."""
    splits = load_splits(runs[0])
    trains_in_cohorts = not has_plain_stage(runs[0].setup)
    try:
        single = _train_and_predict(runs[-1:], splits)
        shuffled = _train_and_predict(runs[-1:], _shuffle_target_labels(splits))
        cohort = _train_and_predict(runs, splits) if trains_in_cohorts else single
    except UserError:
        raise
    except Exception as error:
        yield False, f"trains ({format_error(error)})\n{format_user_traceback(error)}".strip()
        return
    yield bool(cohort.isfinite().all()), "trains to finite predictions"
    yield torch.equal(single, shuffled), "is reproducible, with the target labels shuffled"
    if trains_in_cohorts:
        is_independent = torch.allclose(cohort[-1:], single, rtol=0, atol=COHORT_TOLERANCE)
        yield is_independent, "gives the same result alone and in a cohort"
    if on_gpu:
        violation = _find_cuda_violation(runs[-2:] if trains_in_cohorts else runs[-1:])
        detail = f" ({violation})" if violation else ""
        yield not violation, f"trains on a fake CUDA device{detail}"


def _reject_unsupported_operations(setup: ResolvedMethod, on_gpu: bool) -> None:
    runs = _make_stage_runs(setup)
    method_name = setup.code.name
    try:
        with use_single_thread(), seed_global_generators("trial", "training"):
            states_before = snapshot_state(get_global_states(), by_content=True)
            is_finite = _is_second_run_finite(runs, inject_nan=False)
            states_after = snapshot_state(get_global_states(), by_content=True)
    except UnsupportedMethodError:
        raise
    except Exception:  # The method may need the real task. If not, the sweep reports this error.
        return
    if states_after != states_before:
        raise UnsupportedMethodError(
            method_name, "draws from a global generator, as torch.rand and nn.Dropout do"
        )
    mixes_runs = False
    with suppress(Exception), use_single_thread():  # The method may raise on the injected NaN.
        mixes_runs = is_finite and not _is_second_run_finite(runs, inject_nan=True)
    if mixes_runs:
        raise UnsupportedMethodError(
            method_name,
            "mixes the runs of a cohort, as gradient clipping by norm or a mean over all axes does",
        )
    violation = _find_cuda_violation(runs) if on_gpu else None
    if violation:
        raise UnsupportedMethodError(method_name, f"cannot be replayed on a GPU ({violation})")


def _make_runs(task: str, method: str, seed_count: int, overrides: dict[str, object]) -> list[Run]:
    seeds = list(range(seed_count))
    return expand_grid([task], [method], "smoke", ["S20"], seeds, CHECK_SETTINGS | overrides)


def _make_stage_runs(setup: ResolvedMethod) -> list[Run]:
    """Return two runs of the stage `setup` on the small task of its network family."""
    task = TASK_BY_NETWORK["convolutional" if setup.settings.finetune else setup.settings.network]
    overrides = {name: getattr(setup.settings, name) for name in INHERITED_SETTINGS}
    runs = _make_runs(task, "source-only", seed_count=2, overrides=overrides)
    recipe = msgspec.structs.replace(setup.method, trains_on="noisy-source")
    small_setup = ResolvedMethod(recipe, runs[0].setup.settings, setup.code, trunk=None)
    return [replace(run, setup=small_setup) for run in runs]


def _find_cuda_violation(runs: Sequence[Run]) -> str | None:
    """Return why `runs` would fail on a GPU, or None.

    This always uses the fake CUDA device, because a real GPU's kernels are not deterministic.
    """
    splits = load_splits(runs[0])
    try:
        with use_fake_cuda():
            eager = _train_and_predict(runs, splits, GPU, capture=False)
            replayed = _train_and_predict(runs, splits, GPU)
    except Exception as error:
        return format_error(error)
    if torch.allclose(replayed, eager, rtol=0, atol=REPLAY_TOLERANCE, equal_nan=True):
        return None
    return (
        "a replayed iteration gives a different result: store values that change within an epoch "
        "in tensors and update them in place, or set `capturable = False`"
    )


def _shuffle_target_labels(splits: TaskSplits) -> TaskSplits:
    shuffle = np.random.default_rng(0).permutation
    target, test = (Split(x, shuffle(y)) for x, y in (splits.target, splits.test))
    return replace(splits, target=target, test=test)


def _train_and_predict(
    runs: Sequence[Run], splits: TaskSplits, device: torch.device = CPU, capture: bool = True
) -> Tensor:
    """Train `runs` on `splits`, and return the target's probabilities [run, sample, class]."""
    data, ground_truth = assemble_cohort(runs, [splits] * len(runs))
    method = build_adapter(runs[0].setup, data)
    method.capturable &= capture
    with use_single_thread():
        fit_method(method, data, device, [SilentScoring(ground_truth)])
        return method.predict(data.target.rows).cpu()


def _is_second_run_finite(runs: Sequence[Run], inject_nan: bool) -> bool:
    """Train `runs`, with NaN in the first run's weights if `inject_nan`, and test the second run.

    A NaN propagates through any dependence between runs, even a clipping norm below its threshold.
    """
    data, _ = load_cohort(runs)
    method = build_method(runs[0].setup, data)
    for layer in method.modules():
        if inject_nan and isinstance(layer, Linear):
            layer.weight.data[0] = torch.nan
    with np.errstate(all="ignore"):
        fit_method(method, data, CPU)
    return bool(find_finite_runs(method)[1])
