"""Learning-rate schedules, which an optimiser applies itself at each step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wudabench.recipes.settings import Settings

# `inverse` is (1 + INVERSE_RATE × progress) ** -INVERSE_POWER. Over 20,000 iterations, that is
# TLlib's (1 + 0.001 × iteration) ** -0.75.
INVERSE_RATE = 20
INVERSE_POWER = 0.75
# The key, in the first parameter group, of the step count. A checkpoint thus holds it.
STEP_COUNT_KEY = "schedule_step_count"

# Returns the completed fraction of training, as a number or a tensor with one element.
type ProgressSource = Callable[[], Tensor | float]


def compute_schedule_factor(schedule: str, progress: Tensor) -> Tensor:
    """Return the learning rate's factor under `schedule`, "inverse" or "cosine", at `progress`."""
    progress = progress.clamp(max=1)
    if schedule == "inverse":
        return (1 + INVERSE_RATE * progress) ** -INVERSE_POWER
    return (1 + (math.pi * progress).cos()) / 2


def attach_schedule(
    optimiser: Optimizer, settings: Settings, get_progress: ProgressSource | None
) -> None:
    """Make `optimiser` follow `settings.schedule`.

    It does so through step hooks, which also keep `Method.descend` from deferring gradients.
    Without `get_progress`, the schedule spans `epochs` × `iterations` of the optimiser's steps.
    """
    if settings.schedule != "constant":
        hooks = _ScheduleHooks(settings, get_progress)
        optimiser.register_step_pre_hook(hooks.scale_rates)
        optimiser.register_step_post_hook(hooks.restore_rates)


class _ScheduleHooks:
    """Scales the learning rates for the duration of a step, so other schedulers compose with it.

    If the progress is on a GPU, so are the scaled rates, which a replayed CUDA graph recomputes.
    """

    def __init__(self, settings: Settings, get_progress: ProgressSource | None) -> None:
        self.schedule = settings.schedule
        self.total_steps = settings.epochs * settings.iterations
        self.get_progress = get_progress
        self.base_rates: list[float] = []

    def scale_rates(self, optimiser: Optimizer, *_: Any) -> None:
        self.restore_rates(optimiser)  # If the previous step raised, the rates are still scaled.
        groups = optimiser.param_groups
        if self.get_progress:
            progress = self.get_progress()
        else:
            step_count = groups[0].get(STEP_COUNT_KEY, 0)
            groups[0][STEP_COUNT_KEY] = step_count + 1
            progress = step_count / self.total_steps
        if not isinstance(progress, Tensor):
            progress = torch.tensor(progress)
        factor = compute_schedule_factor(self.schedule, progress.reshape(()))
        self.base_rates = [group["lr"] for group in groups]
        for group in groups:
            group["lr"] = group["lr"] * (factor if factor.is_cuda else factor.item())

    def restore_rates(self, optimiser: Optimizer, *_: Any) -> None:
        for group, rate in zip(optimiser.param_groups, self.base_rates):
            group["lr"] = rate
        self.base_rates = []
