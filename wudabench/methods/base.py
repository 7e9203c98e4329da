"""The base class of batched methods, which train all the runs of a cohort as one model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from wudabench.data.pools import Batch, Pool
from wudabench.errors import UserError
from wudabench.methods.adapters import MethodAdapter
from wudabench.methods.inference import use_precision
from wudabench.methods.trainer_checks import check_trainer
from wudabench.networks import saved  # noqa: F401  Lets `load_from_checkpoint` rebuild `networks`.
from wudabench.networks.autograd import defer_gradients
from wudabench.networks.families import Networks
from wudabench.networks.optim import make_optimiser
from wudabench.sparse_rows import Inputs
from wudabench.utils.internals import has_step_hooks, increment_global_step
from wudabench.utils.seeding import make_generator

# A subclass may not override these: Lightning calls them once for many iterations, or never.
UNSUPPORTED_HOOKS = (
    "training_step",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "lr_scheduler_step",
    "configure_callbacks",
    "train_dataloader",
)


class UnsupportedMethodError(UserError):
    """The batched method `method_name` does something, stated in `reason`, that cannot work."""

    def __init__(self, method_name: str, reason: str) -> None:
        super().__init__(
            f"{method_name} {reason}. A batched method cannot do that. Subclass LightningModule "
            "instead of Method: a plain LightningModule supports it (docs/extending.md)"
        )


class StepRunner(Callback):
    """Runs a batched method's iterations. Pass a subclass to the Trainer to change how."""

    def run_iterations(self, iteration: Callable[[], None], count: int) -> None:
        """Call `iteration` `count` times."""
        for _ in range(count):
            iteration()


class Method(MethodAdapter, LightningModule):
    """A cohort of runs of one method. Tensors are [run, sample, …], and a loss is [run].

    A subclass builds its layers from `networks`, and defines `draw_epoch`, `update` and `forward`.
    On a GPU, `update` is captured as a CUDA graph once per epoch and replayed, provided that it
    changes state only by writing to tensors in place. `self.progress` follows such a tensor.
    """

    iterations_done: Tensor
    has_run_axis = True
    # Becomes True at the first call of `record_selection`.
    records_selection = False
    # Set to False in a method whose `update` reads tensors on the host or varies their shapes.
    capturable = True
    per_epoch_attributes: tuple[str, ...] = (
        "_epoch_batches",
        "_epoch_generators",
        "_logged_totals",
        "cursor",
        "selections",
    )

    def __init__(self, networks: Networks) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings = networks.settings
        self.random_keys = networks.keys
        self.epochs = self.settings.epochs
        self._sample_ndim = len(networks.input_shape)
        self.register_buffer("iterations_done", torch.zeros(1, dtype=torch.long))
        # By (purpose, epoch): one generator per run.
        self._epoch_generators: dict[tuple[str, int], list[np.random.Generator]] = {}
        # By name: this epoch's sum and count of the logged values, [2, run].
        self._logged_totals: dict[str, Tensor] = {}

    def __call__(self, inputs: Inputs, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`. Inputs [sample, …] give the reported head's logits [sample, class]."""
        if not (isinstance(inputs, Tensor) and inputs.ndim == 1 + self._sample_ndim):
            return super().__call__(inputs, *args, **kwargs)
        if len(self.random_keys) > 1:
            raise UserError(
                f"{type(self).__name__} has {len(self.random_keys)} runs, so its inputs must be "
                f"[run, sample, …]; got {list(inputs.shape)}"
            )
        with use_precision(self, self.settings, images=self._sample_ndim == 3):
            heads = super().__call__(inputs[None], *args, **kwargs)
        return next(iter(heads.values()))[0].float()

    # Methods that a subclass defines.

    def draw_epoch(self) -> Sequence[Tensor]:
        """Return this epoch's batches: one result of `self.draw` for each argument of `update`."""
        raise NotImplementedError

    def update(self, *batches: Any) -> None:
        """Train for one iteration on `batches`."""
        raise NotImplementedError

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        """Return each head's logits [run, sample, class]. The first head is the reported one."""
        raise NotImplementedError

    def end_epoch(self) -> None:
        """Run after each epoch, with current batch-norm statistics, so `probabilities` is valid."""

    def optimised_parts(self) -> Sequence[Sequence[nn.Module]]:
        """Return, for each optimiser, the modules that it updates."""
        return [[self]]

    # Methods that a subclass calls.

    @property
    def progress(self) -> Tensor:
        """The fraction of iterations completed, in [0, 1), with shape [1]."""
        return self.iterations_done / (self.epochs * self.settings.iterations)

    def randoms(self, purpose: str) -> list[np.random.Generator]:
        """Return a NumPy generator per run for `purpose`. It persists until the epoch ends."""
        cache_key = (purpose, self.current_epoch)
        if cache_key not in self._epoch_generators:
            stream_name = f"{purpose}/{self.current_epoch}"
            generators = [make_generator(key, stream_name) for key in self.random_keys]
            self._epoch_generators[cache_key] = generators
        return self._epoch_generators[cache_key]

    def draw(self, pool: Pool, size: int, purpose: str) -> Tensor:
        """Draw `size` samples from `pool` for each iteration of the epoch, seeded by `purpose`."""
        return pool.draw(self.settings.iterations, size, self.randoms(purpose))

    def descend(self, loss: Tensor, optimiser: int = 0) -> None:
        """Take one step on `loss` [run] with the optimiser at index `optimiser`.

        The weights of other optimisers receive no gradient.
        """
        selected = self.trainer.optimizers[optimiser]
        weights = [
            weight
            for group in selected.param_groups
            for weight in group["params"]
            if weight.requires_grad
        ]
        # A step hook may read `.grad`, which a deferred gradient does not fill.
        deferred_weights = () if has_step_hooks(selected) else weights
        with torch.autocast(self.device.type, enabled=False), defer_gradients(deferred_weights):
            loss.sum().backward(inputs=weights)
            selected.step()
            selected.zero_grad()

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Add `value`, [run] or a scalar, to the epoch's mean `name`. Ignore other arguments."""
        run_count = len(self.random_keys)
        if isinstance(value, Tensor):
            value = value.detach()
            is_scalar = value.is_floating_point() and not value.ndim and value.device == self.device
            if is_scalar and run_count > 1:
                name += " (cohort)"  # It is most likely a mean over all runs.
        if name not in self._logged_totals:
            self._logged_totals[name] = torch.zeros(
                2, run_count, dtype=torch.float64, device=self.device
            )
        total, count = self._logged_totals[name]
        total += value
        count += 1

    def scale_learning_rate(self, factor: float) -> None:
        """Set every learning rate to `factor` times its initial value. Call it between epochs."""
        for optimiser in self.trainer.optimizers:
            for group in optimiser.param_groups:
                group["lr"] = factor * group.setdefault("initial_lr", group["lr"])

    def record_selection(self, batch: Batch, weights: Tensor) -> None:
        """Record for the diagnostics the loss `weights` [run, n] of `batch`'s first n samples."""
        self.records_selection = True
        self.selections.scatter_add_(1, batch.rows[:, : weights.shape[1]], weights.float())

    # The `MethodAdapter` interface.

    @property
    def lightning_module(self) -> LightningModule:
        return self

    def get_logged_means(self, trainer: Trainer) -> dict[str, Tensor]:
        return {name: (total / count).cpu() for name, (total, count) in self._logged_totals.items()}

    def get_selection_weights(self) -> Tensor:
        weights = self.selections.gather(1, self.data.source.rows.to(self.device)).double()
        # A method that records no selection trains on every sample.
        return weights if self.records_selection else torch.ones_like(weights)

    def get_pseudo_labels(self) -> Tensor | None:
        return getattr(self, "pseudo_labels", None)

    # Lightning's hooks, and the training loop.

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        optimisers = []
        for modules in self.optimised_parts():
            parameters = nn.ModuleList(modules).parameters()
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            optimisers.append(make_optimiser(trainable, self.settings, lambda: self.progress))
        return optimisers

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer, self)
        self.data = self.trainer.datamodule  # type: ignore[attr-defined]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the buffers that `setup` registers, as `load_from_checkpoint` does not call it."""
        for name, value in checkpoint["state_dict"].items():
            if "." not in name and not hasattr(self, name):
                self.register_buffer(name, torch.empty_like(value, device=self.device))

    def on_fit_start(self) -> None:
        self.data.move_to(self.device)

    def on_train_epoch_start(self) -> None:
        self._epoch_generators = {}
        self._logged_totals = {}
        self._epoch_batches = [batches.to(self.device) for batches in self.draw_epoch()]
        # The iteration's index in the epoch. It is a tensor so that a replayed graph advances it.
        self.cursor = torch.zeros_like(self.iterations_done)
        # The total of `record_selection`'s weights for every sample in the feature store.
        self.selections = torch.zeros(
            len(self.random_keys), self.data.feature_store.size, device=self.device
        )

    def training_step(self, iteration_count: int, batch_idx: int) -> None:
        self.run_iterations(self.train_iteration, iteration_count)
        # Loggers and checkpoints depend on `global_step`. Lightning's optimiser wrapper would
        # count it, but at a cost in every iteration.
        increment_global_step(self.trainer)
        is_last_batch = batch_idx + 1 == self.trainer.num_training_batches
        if is_last_batch or self.trainer.global_step == self.trainer.max_steps:
            self.update_bn_statistics(self.data.target)
            self.end_epoch()
            _check_manual_optimisation(self)

    def predict_step(self, batch: Any, *indices: int) -> Tensor:
        """Return the logits [sample, class] of the inputs `batch`, or of its first element."""
        inputs = batch[0] if isinstance(batch, list | tuple) else batch
        return self(inputs.to(self.device))

    def run_iterations(self, iteration: Callable[[], None], count: int) -> None:
        """Run `iteration` `count` times with the Trainer's `StepRunner`, or eagerly without one."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        runners = (callback for callback in callbacks if isinstance(callback, StepRunner))
        next(runners, StepRunner()).run_iterations(iteration, count)

    def train_iteration(self) -> None:
        """Pass the batches at `self.cursor` to `update`, and advance the counters."""
        batches = []
        for epoch_batches in self._epoch_batches:
            indices, labels, is_source = epoch_batches.index_select(0, self.cursor)[0]
            batches.append(Batch(self.data.inputs(indices), indices, labels, is_source.bool()))
        with self._use_precision():
            self.update(*batches)
        self.cursor.add_(1)
        self.iterations_done.add_(1)


def check_hooks(method_class: type) -> None:
    """Raise `UnsupportedMethodError` if `method_class` overrides one of `UNSUPPORTED_HOOKS`."""
    for hook in UNSUPPORTED_HOOKS:
        if getattr(method_class, hook) is not getattr(Method, hook):
            raise UnsupportedMethodError(method_class.__name__, f"defines the batch hook `{hook}`")


def _check_manual_optimisation(method: Method) -> None:
    """Raise `UnsupportedMethodError` if `method` relies on Lightning to step anything.

    This runs after an epoch, because a method may step a scheduler in `update` or in `end_epoch`.
    """
    method_name = type(method).__name__
    if method.automatic_optimization:
        raise UnsupportedMethodError(method_name, "enables automatic optimisation")
    for config in method.trainer.lr_scheduler_configs:
        if config.scheduler.last_epoch < 1:
            scheduler_name = type(config.scheduler).__name__
            raise UnsupportedMethodError(
                method_name, f"relies on Lightning to step its scheduler, {scheduler_name}"
            )
