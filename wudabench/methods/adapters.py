"""The engine's interface to a method, which hides whether it is batched or a plain LightningModule.

A batched `Method` implements `MethodAdapter` itself. Any other LightningModule is wrapped in a
`LightningModuleAdapter`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from torch import Tensor

from wudabench.data.datamodule import WudaDataModule
from wudabench.data.pools import Pool
from wudabench.errors import UserError
from wudabench.methods.inference import (
    TrainedNetwork,
    compute_head_probabilities,
    estimate_bn_statistics,
    use_precision,
)
from wudabench.methods.validation import load_validation_weights, use_validation_weights
from wudabench.recipes.settings import Settings
from wudabench.utils.seeding import make_generator, seed_global_generators


class MethodAdapter:
    """A method together with its data.

    Every tensor has a leading run axis. `indices` [run, sample] index the DataModule's samples.
    """

    data: WudaDataModule
    settings: Settings
    epochs: int
    # Additional keyword arguments for the Trainer.
    trainer_options: Mapping[str, Any] = {}
    # Whether an iteration may be captured as a CUDA graph.
    capturable = False
    # Attributes that are recreated in each epoch, and which a checkpoint therefore omits.
    per_epoch_attributes: tuple[str, ...] = ()

    # What differs between batched methods and plain LightningModules.

    @property
    def lightning_module(self) -> LightningModule:
        """The module to pass to `Trainer.fit`."""
        raise NotImplementedError

    def make_logger(self) -> Logger | None:
        """Return the logger that the Trainer needs for `get_logged_means`, if any."""
        return None

    def use_training_state(self) -> AbstractContextManager[None]:
        """Return the context in which to create and run the Trainer."""
        return nullcontext()

    def use_scoring_state(self, trainer: Trainer) -> AbstractContextManager[None]:
        """Return the context in which to score the method after an epoch of `trainer`."""
        return nullcontext()

    def prepare_for_prediction(self, trainer: Trainer) -> None:
        """Put the method permanently into its scoring state, after `trainer` has finished."""

    def get_logged_means(self, trainer: Trainer) -> dict[str, Tensor]:
        """Return this epoch's mean [run] of each value that was passed to `self.log`."""
        raise NotImplementedError

    def get_selection_weights(self) -> Tensor | None:
        """Return each source sample's total weight in this epoch, [run, sample], if known."""
        return None

    def get_pseudo_labels(self) -> Tensor | None:
        """Return the target's pseudo-labels [run, sample], if the method exposes them."""
        return None

    # What they have in common.

    def sample_indices(self, pool: Pool, count: int, purpose: str) -> Tensor:
        """Return up to `count` sorted indices from `pool` for each run.

        `purpose` seeds the draw, so the result is the same in every epoch.
        """
        pool_size = pool.rows.shape[1]
        if count >= pool_size:
            return pool.rows
        positions = [
            make_generator(key, purpose).permutation(pool_size)[:count]
            for key in self.data.random_keys
        ]
        return pool.rows.gather(1, torch.from_numpy(np.sort(positions)))

    def update_bn_statistics(self, pool: Pool) -> None:
        """Estimate the batch-norm statistics from a fixed subset of `pool`, with dropout off."""
        indices = self.sample_indices(pool, self.settings.statistics_rows, "statistics")
        with self._use_precision():
            estimate_bn_statistics(self.lightning_module, self.data.inputs, indices)

    def probabilities(self, indices: Tensor) -> dict[str, Tensor]:
        """Return each head's class probabilities [run, sample, class] for `indices`."""
        with self._use_precision():
            return compute_head_probabilities(self.lightning_module, self.data.inputs, indices)

    def predict(self, indices: Tensor) -> Tensor:
        """Return the reported head's probabilities [run, sample, class] for `indices`."""
        return next(iter(self.probabilities(indices).values()))

    def to_trained_network(self) -> TrainedNetwork:
        """Return a predictor for samples outside the DataModule. The cohort must have one run."""
        return TrainedNetwork(self.lightning_module, self.settings, self.data.channel_means)

    @contextmanager
    def preserve_buffers(self) -> Iterator[None]:
        """Restore all buffers on exit: batch-norm statistics, and the state of random streams."""
        backups = [(buffer, buffer.clone()) for buffer in self.lightning_module.buffers()]
        try:
            yield
        finally:
            for buffer, backup in backups:
                buffer.detach().copy_(backup)

    def _use_precision(self) -> torch.autocast:
        return use_precision(
            self.lightning_module, self.settings, self.data.feature_store.holds_images
        )


class LightningModuleAdapter(MethodAdapter):
    """Presents `module` as a cohort of one run on `data`. The Trainer receives `module` itself."""

    def __init__(self, module: LightningModule, data: WudaDataModule) -> None:
        run_count = len(data.random_keys)
        if run_count != 1:
            raise ValueError(
                f"{type(module).__name__} trains one run at a time, but `data` has {run_count} runs"
            )
        self.module = module
        self.data = data
        self.settings = data.settings
        self.epochs = data.settings.epochs

    @property
    def lightning_module(self) -> LightningModule:
        return self.module

    def make_logger(self) -> Logger:
        return EpochLogger()

    def use_training_state(self) -> AbstractContextManager[None]:
        return seed_global_generators(self.data.random_keys[0], "training")

    @contextmanager
    def use_scoring_state(self, trainer: Trainer) -> Iterator[None]:
        """Use the validation weights and the target's batch-norm statistics, until exit."""
        with (
            seed_global_generators(self.data.random_keys[0], "scoring"),
            use_validation_weights(trainer, self.module),
            self.preserve_buffers(),
        ):
            self.update_bn_statistics(self.data.target)
            yield

    def prepare_for_prediction(self, trainer: Trainer) -> None:
        load_validation_weights(trainer, self.module)
        self.update_bn_statistics(self.data.target)

    def get_logged_means(self, trainer: Trainer) -> dict[str, Tensor]:
        logger = trainer.logger
        return logger.compute_means(trainer) if isinstance(logger, EpochLogger) else {}

    def probabilities(self, indices: Tensor) -> dict[str, Tensor]:
        heads = super().probabilities(indices)
        logit_count = next(iter(heads.values())).shape[2]
        if logit_count != self.data.classes:
            raise UserError(
                f"{type(self.module).__name__}.forward returns {logit_count} logits per sample, "
                f"but the task has {self.data.classes} classes"
            )
        return heads


def make_adapter(module: LightningModule, data: WudaDataModule) -> MethodAdapter:
    """Return `module` itself if it is a batched method, and otherwise wrap it with `data`."""
    return module if isinstance(module, MethodAdapter) else LightningModuleAdapter(module, data)


class EpochLogger(Logger):
    """Averages over an epoch the values that a plain LightningModule passes to `self.log`."""

    name = "wudabench"
    version = 0

    def __init__(self) -> None:
        super().__init__()
        self.start_epoch({})

    def start_epoch(self, callback_metrics: Mapping[str, Tensor]) -> None:
        """Reset the totals. `callback_metrics` holds the values that earlier epochs logged."""
        self.totals: dict[str, float] = defaultdict(float)
        self.counts = Counter[str]()
        self.stale_metrics = dict(callback_metrics)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        for name, value in metrics.items():
            self.totals[name] += float(value)
            self.counts[name] += 1

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the result already records the recipe."""

    def compute_means(self, trainer: Trainer) -> dict[str, Tensor]:
        """Return the mean of each per-step value, and each per-epoch value, with shape [1]."""
        means = {
            name: float(value)
            for name, value in trainer.callback_metrics.items()
            if value is not self.stale_metrics.get(name)
        }
        for name, total in self.totals.items():
            if name != "epoch":
                means[name] = total / self.counts[name]
        # A value that is logged both per step and per epoch also appears under these two names.
        duplicates = {f"{name}_{suffix}" for name in means for suffix in ("step", "epoch")}
        return {
            name: torch.tensor([mean]) for name, mean in means.items() if name not in duplicates
        }
