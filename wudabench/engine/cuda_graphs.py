"""Replaying a method's iteration as a CUDA graph, which removes Python's overhead from it."""

import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer

from wudabench.methods.base import StepRunner
from wudabench.methods.state import (
    SCALAR_TYPES,
    find_changed_names,
    get_attributes,
    snapshot_state,
)

log = logging.getLogger("wudabench")
# The number of iterations that run eagerly in each epoch, as a warm-up before the capture.
EAGER_ITERATIONS = 2


class CudaGraphRunner(StepRunner):
    """Captures an iteration on `device` and replays it.

    It captures again in every epoch, so batch sizes, learning rates and pseudo-labels are never
    stale. The warm-up iterations are the epoch's first real ones, so nothing has to be undone.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph: torch.cuda.CUDAGraph | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Torch's default capture stream stays on the first GPU that ever captured.
        self.stream = torch.cuda.Stream(self.device)
        self.module = module
        self.has_warned = False

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.graph = None
        self.warm_up_count = 0
        store = trainer.datamodule.feature_store  # type: ignore[attr-defined]
        self.is_replayable = not store.reads_from_host

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Free the graph and its memory now.

        The garbage collector could free it during another graph's capture, and invalidate that.
        """
        self.graph = None

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self.on_train_end(trainer, module)

    def run_iterations(self, iteration: Callable[[], None], count: int) -> None:
        for _ in range(count):
            if self.warm_up_count < EAGER_ITERATIONS:
                self._run_warm_up(iteration)
            elif self.is_replayable:
                self._replay_graph(iteration)
            else:
                iteration()

    def _replay_graph(self, iteration: Callable[[], None]) -> None:
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                iteration()  # This records the kernels without running them.
        self.graph.replay()

    def _run_warm_up(self, iteration: Callable[[], None]) -> None:
        # An epoch's first iteration may initialise state, so only the last warm-up is checked.
        is_last = self.warm_up_count == EAGER_ITERATIONS - 1
        state_before = _snapshot_python_state(self.module) if is_last else None
        main_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main_stream)
        with torch.cuda.stream(self.stream):
            iteration()
        main_stream.wait_stream(self.stream)
        self.warm_up_count += 1
        if state_before:
            changed_names = find_changed_names(state_before, _snapshot_python_state(self.module))
            if changed_names:
                self._disable_replay(changed_names[0])

    def _disable_replay(self, changed_name: str) -> None:
        if not self.has_warned:
            log.warning(
                "%s trains without a CUDA graph, which is slower, because a graph would freeze "
                "`%s`. Store that value in a buffer, and update the buffer in place.",
                type(self.module).__name__,
                changed_name,
            )
        self.has_warned = True
        self.is_replayable = False


def _snapshot_python_state(module: LightningModule) -> dict[str, Any]:
    """Return fingerprints of the state that a replay of `module`'s iteration would not update."""
    module_class = type(module)
    state = get_attributes(module) | dict(module.named_buffers()) | dict(module.named_parameters())
    scopes = {
        module_class.__name__: module_class,
        "global": sys.modules.get(module_class.__module__),
    }
    for scope_name, scope in scopes.items():
        state |= {
            f"{scope_name}.{name}": value
            for name, value in getattr(scope, "__dict__", {}).items()
            if isinstance(value, (*SCALAR_TYPES, list, dict)) and not name.startswith("__")
        }
    for index, optimiser in enumerate(module.trainer.optimizers):
        state[f"optimiser {index}'s settings"] = optimiser.param_groups
    for index, config in enumerate(module.trainer.lr_scheduler_configs):
        state[f"scheduler {index}"] = config.scheduler.last_epoch
    return snapshot_state(state, by_content=False)
