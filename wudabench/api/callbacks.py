"""The callbacks with which a user's Trainer trains and scores a method as a sweep does."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from wudabench.api.checkpoints import (
    TRAINING_STATE_KEY,
    compute_scoring_buffers,
    load_buffers,
    restore_training_state,
)
from wudabench.api.datamodule import RunDataModule, ground_truths
from wudabench.data.datamodule import SourceBatch, TargetBatch
from wudabench.engine.cohort_training import FirstStageCallback
from wudabench.engine.cuda_graphs import CudaGraphRunner
from wudabench.engine.metrics import compute_cohort_metrics
from wudabench.engine.scoring import (
    EPOCH_TARGET_SAMPLE_COUNT,
    compute_accuracy,
    compute_label_free_scores,
)
from wudabench.engine.trainer import configure_device, use_single_thread
from wudabench.errors import UserError
from wudabench.methods.adapters import make_adapter
from wudabench.methods.inference import has_run_axis
from wudabench.methods.trainer_checks import check_trainer
from wudabench.methods.validation import (
    START_HOOKS,
    find_overridden_hooks,
    use_validation_weights,
)
from wudabench.recipes.methods import ResolvedMethod, TrainerOptions
from wudabench.utils.seeding import seed_global_generators

# The number of decimals of a stored score.
SCORE_DECIMALS = 4


class LabelledOutput(NamedTuple):
    """`probabilities` [sample, class] for a batch of the user's own loader, with its `labels`."""

    probabilities: Tensor
    labels: Tensor


def evaluate_batch(module: LightningModule, batch: Any, *indices: int) -> LabelledOutput | None:
    """The `validation_step` and `test_step` of a module without its own.

    `EvaluationCallback` scores the DataModule's batches itself.
    """
    if isinstance(batch, SourceBatch | TargetBatch):
        return None
    if not (isinstance(batch, list | tuple) and len(batch) == 2):
        raise UserError(f"`dataloaders` must yield (inputs, labels), got a {type(batch).__name__}")
    logits = module(batch[0].to(module.device))
    if isinstance(logits, dict):
        logits = next(iter(logits.values()))
    return LabelledOutput(logits.float().softmax(dim=1).cpu(), batch[1].cpu())


class RunCallback(Callback):
    """Applies a sweep's process settings and seeds, for one call of a Trainer on `method_setup`.

    `method_setup` is None for a module that was loaded or built without `make_method`, unless the
    Trainer has a `RunDataModule`.
    """

    def __init__(self, method_setup: ResolvedMethod | None) -> None:
        self.method_setup = method_setup
        self.contexts = ExitStack()

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.contexts.callback(_remove_own_callbacks, trainer)
        check_trainer(trainer, module)
        self.contexts.enter_context(use_single_thread())
        device = trainer.strategy.root_device
        data = trainer.datamodule  # type: ignore[attr-defined]
        self.data = data if isinstance(data, RunDataModule) else None
        if self.data and self.method_setup:
            self.data.select_setup(self.method_setup)
            self.data.move_to(device)
            purpose = "training" if stage == "fit" else "scoring"
            self.contexts.enter_context(seed_global_generators(data.random_keys[0], purpose))
        self.prepare_stage(trainer, module)
        self.contexts.enter_context(configure_device(device))

    def prepare_stage(self, trainer: Trainer, module: LightningModule) -> None:
        """Do a subclass's part of `setup`."""

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.contexts.close()

    def on_exception(self, trainer: Trainer, module: LightningModule, error: BaseException) -> None:
        self.contexts.close()


class FitCallback(RunCallback):
    """Trains any first stage, and logs the scores that need no target label after each epoch."""

    # From a checkpoint, until it is restored.
    training_state: dict[str, Any] | None = None

    def prepare_stage(self, trainer: Trainer, module: LightningModule) -> None:
        if not (self.data and self.method_setup):
            raise UserError("Trainer.fit requires `datamodule=wudabench.make_datamodule(...)`")
        # A validation loop would call the module's hooks, which a sweep calls only in part.
        self._override_option(trainer, "limit_val_batches", 0)
        options = self.method_setup.method.trainer or TrainerOptions()
        for name, value in options.non_default_arguments.items():
            if getattr(trainer, name) == getattr(TrainerOptions(), name):
                self._override_option(trainer, name, value)
        if self.method_setup.first_stage:
            first_stage = FirstStageCallback(self.method_setup.first_stage)
            first_stage.setup(trainer, module, "fit")
            self.contexts.callback(first_stage.teardown, trainer, module, "fit")

    def _override_option(self, trainer: Trainer, name: str, value: Any) -> None:
        self.contexts.callback(setattr, trainer, name, getattr(trainer, name))
        setattr(trainer, name, value)

    def on_load_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.training_state = checkpoint.get(TRAINING_STATE_KEY)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.training_state:
            restore_training_state(module, self.training_state)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        assert self.data
        method = make_adapter(module, self.data)
        ground_truth = ground_truths[self.data]
        with method.use_scoring_state(trainer):
            scores = compute_label_free_scores(method, ground_truth, EPOCH_TARGET_SAMPLE_COUNT)
        _log_scores(module, scores)

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Leave a plain module with the target's batch-norm statistics, as a batched one has."""
        if not has_run_axis(module):
            final_device = module.device
            module.to(trainer.strategy.root_device)
            load_buffers(module, compute_scoring_buffers(trainer, module))
            module.to(final_device)
        super().teardown(trainer, module, stage)


class EvaluationCallback(RunCallback):
    """Scores a method in `Trainer.validate` and `.test`, and prepares it for `.predict`."""

    def prepare_stage(self, trainer: Trainer, module: LightningModule) -> None:
        # Batch norm counts as frozen in evaluation mode, which Lightning is about to set.
        self.modes = {layer: layer.training or not module.training for layer in module.modules()}
        self.weight_contexts = self.contexts.enter_context(ExitStack())
        self.has_started = False
        self.scores: Mapping[str, Tensor] = {}
        self.outputs: list[LabelledOutput] = []

    def _start_batch(
        self, trainer: Trainer, module: LightningModule, batch: Any, *indices: int
    ) -> None:
        """Before the first batch, when the user's hooks have swapped any weights, score them."""
        if self.has_started:
            return
        self.has_started = True
        if not has_run_axis(module) and find_overridden_hooks(trainer, module, START_HOOKS):
            self._use_swapped_weights(trainer, module)
        if not (self.data and isinstance(batch, SourceBatch | TargetBatch)):
            return
        method = make_adapter(module, self.data)
        ground_truth = ground_truths[self.data]
        if trainer.testing:
            probabilities = method.predict(ground_truth.test_indices)
            self.scores = _compute_test_scores(probabilities, ground_truth.test_labels)
        elif trainer.validating:
            with _use_modes(self.modes):
                self.scores = compute_label_free_scores(method, ground_truth)

    def _use_swapped_weights(self, trainer: Trainer, module: LightningModule) -> None:
        """Use the weights of a validation, unless this stage has hooks that select its own."""
        stage = "test" if trainer.testing else "predict"
        own_hooks = (f"on_{stage}_start", f"on_{stage}_epoch_start")
        if not (trainer.validating or find_overridden_hooks(trainer, module, own_hooks)):
            self.weight_contexts.enter_context(use_validation_weights(trainer, module))
        if self.data:
            method = make_adapter(module, self.data)
            self.weight_contexts.enter_context(method.preserve_buffers())
            with _use_modes(self.modes):
                method.update_bn_statistics(self.data.target)

    def _end_batch(
        self, trainer: Trainer, module: LightningModule, outputs: Any, *arguments: Any
    ) -> None:
        if isinstance(outputs, LabelledOutput):
            self.outputs.append(outputs)

    def _end_epoch(self, trainer: Trainer, module: LightningModule) -> None:
        self.weight_contexts.close()
        if self.outputs:
            probabilities, labels = (torch.cat(parts)[None] for parts in zip(*self.outputs))
            self.scores = _compute_test_scores(probabilities, labels)
        _log_scores(module, self.scores)

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _start_batch  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end = _end_batch  # type: ignore[assignment]
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_epoch  # type: ignore[assignment]


def _compute_test_scores(probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
    accuracy = compute_accuracy(probabilities.argmax(dim=-1), labels)
    return {"accuracy": accuracy} | compute_cohort_metrics(probabilities, labels)


def _log_scores(module: LightningModule, scores: Mapping[str, Tensor]) -> None:
    """Log `scores`, each of shape [1], with the values that a store would hold."""
    for name, values in scores.items():
        value = torch.tensor(round(values.item(), SCORE_DECIMALS), dtype=torch.float64)
        LightningModule.log(module, name, value, add_dataloader_idx=False)


@contextmanager
def _use_modes(modes: Mapping[torch.nn.Module, bool]) -> Iterator[None]:
    """Set each layer's `training` to its value in `modes`, until exit."""
    previous_modes = {layer: layer.training for layer in modes}
    for layer, training in modes.items():
        layer.training = training
    try:
        yield
    finally:
        for layer, training in previous_modes.items():
            layer.training = training


def _remove_own_callbacks(trainer: Any) -> None:
    """Remove what a method added to `trainer`, whose next call may be for another method."""
    trainer.callbacks = [
        callback
        for callback in trainer.callbacks
        if not isinstance(callback, RunCallback | CudaGraphRunner)
    ]
