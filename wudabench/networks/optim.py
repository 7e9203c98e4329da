"""Optimisers. All are elementwise, so one instance serves every run of a cohort."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wudabench.networks import autograd, cpu_kernels
from wudabench.networks.autograd import FactorOptimiser, SparseFactors, get_grad_factors, to_array
from wudabench.networks.pretrained import BackboneParameter
from wudabench.networks.schedules import ProgressSource, attach_schedule
from wudabench.recipes.settings import Settings

# SGD's momentum.
MOMENTUM = 0.9
# The initial value of Adagrad's sum of squared gradients.
INITIAL_ACCUMULATOR = 0.1
# Adam moves every weight by about the learning rate, so a linear layer with more inputs than this
# gets a proportionally lower rate.
MAX_UNSCALED_FAN_IN = 1024
# The minimum number of weights per run for which a layer's Triton kernel saves more than it costs.
MIN_FACTORED_LAYER_SIZE = 2**16
# The variants of Adam, by the value of the setting `optimiser`.
ADAM_TYPES = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def make_optimiser(
    parameters: Iterable[nn.Parameter],
    settings: Settings,
    get_progress: ProgressSource | None = None,
) -> torch.optim.Optimizer:
    """Return the optimiser that `settings` selects, for `parameters` with a run axis.

    `get_progress` is passed to `attach_schedule`.
    """
    weights = list(parameters)
    groups = _group_by_learning_rate(weights, settings, linear_ndim=3)
    rate, weight_decay = settings.learning_rate, settings.weight_decay
    # On a CPU, torch's fused updates round a tensor's last elements differently from the others,
    # which would make a run's result depend on its index in the cohort.
    on_gpu = weights[0].is_cuda
    optimiser: torch.optim.Optimizer
    if settings.optimiser in ADAM_TYPES:
        optimiser = ADAM_TYPES[settings.optimiser](
            groups, weight_decay=weight_decay, fused=on_gpu, capturable=on_gpu
        )
    elif settings.optimiser == "sgd" and on_gpu:
        optimiser = GpuOptimiser(groups, rate, MOMENTUM, 0, weight_decay, settings.nesterov)
    elif settings.optimiser == "sgd":
        for group in groups:  # A backbone's tensors belong to one run each.
            group["fused"] = all(type(weight) is BackboneParameter for weight in group["params"])
        optimiser = _make_sgd(groups, settings, fused=False)
    elif on_gpu:
        optimiser = GpuOptimiser(groups, rate, None, INITIAL_ACCUMULATOR, weight_decay)
    else:
        optimiser = Adagrad(groups, rate, weight_decay)
    attach_schedule(optimiser, settings, get_progress)
    return optimiser


def make_torch_optimiser(
    parameters: Iterable[Any], settings: Settings, get_progress: ProgressSource | None = None
) -> torch.optim.Optimizer:
    """Return the `torch.optim` equivalent of `make_optimiser`, for a plain LightningModule.

    `parameters` may be parameter groups. With one run the updates can be fused on a CPU too, so
    they round differently from those of `make_optimiser`.
    """
    groups = list(parameters)
    if any(isinstance(group, dict) for group in groups):
        groups = [part for group in groups for part in _split_user_group(group, settings)]
    else:
        groups = _group_by_learning_rate(groups, settings, linear_ndim=2)
    options: dict[str, Any] = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    optimiser: torch.optim.Optimizer
    if settings.optimiser == "sgd":
        optimiser = _make_sgd(groups, settings, fused=True)
    elif settings.optimiser == "adagrad":
        optimiser = torch.optim.Adagrad(
            groups, initial_accumulator_value=INITIAL_ACCUMULATOR, eps=0, **options
        )
    else:
        optimiser = ADAM_TYPES[settings.optimiser](groups, fused=True, **options)
    attach_schedule(optimiser, settings, get_progress)
    return optimiser


def _make_sgd(groups: list[dict[str, Any]], settings: Settings, fused: bool) -> torch.optim.SGD:
    return torch.optim.SGD(
        groups,
        settings.learning_rate,
        MOMENTUM,
        weight_decay=settings.weight_decay,
        nesterov=settings.nesterov,
        fused=fused,
    )


def _group_by_learning_rate(
    weights: list[Any], settings: Settings, linear_ndim: int | None
) -> list[dict[str, Any]]:
    """Group `weights` by learning rate. Those with `linear_ndim` axes are linear layers."""
    groups: dict[float, list[nn.Parameter]] = {}
    for weight in weights:
        scale = 1.0
        if isinstance(weight, BackboneParameter):
            scale = settings.backbone_lr_scale
        elif settings.optimiser in ADAM_TYPES and weight.ndim == linear_ndim:
            scale = min(1, MAX_UNSCALED_FAN_IN / weight.shape[1])
        groups.setdefault(settings.learning_rate * scale, []).append(weight)
    return [{"params": group, "lr": group_rate} for group_rate, group in groups.items()]


def _split_user_group(group: dict[str, Any], settings: Settings) -> list[dict[str, Any]]:
    """Give a backbone's weights in `group` their own learning rate, unless `group` sets `lr`."""
    if "lr" in group or not settings.finetune:
        return [group]
    weights = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
    return [group | part for part in _group_by_learning_rate(weights, settings, linear_ndim=None)]


class Adagrad(FactorOptimiser):
    """Adagrad without ε, for `parameters` on a CPU. It applies factored gradients."""

    def __init__(
        self, parameters: list[Any], learning_rate: float, weight_decay: float = 0
    ) -> None:
        super().__init__(parameters, learning_rate, weight_decay)
        for weight in self.weights:
            self.state[weight]["squares"] = torch.full_like(weight, INITIAL_ACCUMULATOR)
            if self.accepts_factors:
                self.enable_factored_grad(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            self._step_group(group["params"], np.float32(group["lr"]))
        return loss

    def _step_group(self, weights: list[Any], learning_rate: np.float32) -> None:
        # The weights whose gradient is factored, but is not one sparse product.
        remaining = []
        for weight in weights:
            squares = self.state[weight]["squares"]
            factors = get_grad_factors(weight)
            if not factors:
                if weight.grad is not None:
                    gradient = weight.grad
                    if self.weight_decay:
                        gradient = gradient.add(weight, alpha=self.weight_decay)
                    _apply_dense_adagrad(weight, squares, gradient, learning_rate)
            elif weight.grad is None and [type(term) for term in factors] == [SparseFactors]:
                apply_adagrad = cpu_kernels.compile_sparse_adagrad(weight.shape[2])
                apply_adagrad(*factors[0], to_array(weight), squares.numpy(), learning_rate)
            else:
                remaining.append(weight)
        if remaining:
            self._step_each_run(remaining, learning_rate)

    def _step_each_run(self, weights: list[Any], learning_rate: np.float32) -> None:
        """Materialise and apply gradients one run at a time, so that they fit the CPU cache.

        A run's gradients are all computed before any is applied, because one of `weights` can be
        a factor of another's gradient.
        """
        states = [(to_array(weight), self.state[weight]["squares"].numpy()) for weight in weights]
        gradients = [np.empty_like(values[0]) for values, _ in states]
        factor_lists: list[Any] = [get_grad_factors(weight) for weight in weights]
        for run in range(len(weights[0])):
            for weight, factors, gradient in zip(weights, factor_lists, gradients):
                factors[0].write_to(gradient, run)
                for term in factors[1:]:
                    term.add_to(gradient, run)
                if weight.grad is not None:
                    gradient += weight.grad[run].numpy()
            for (values, squares), gradient in zip(states, gradients):
                cpu_kernels.apply_adagrad(values[run], squares[run], gradient, learning_rate)


def _apply_dense_adagrad(
    weight: Tensor, squares: Tensor, gradient: Tensor, learning_rate: np.float32
) -> None:
    if weight.is_contiguous():
        cpu_kernels.apply_adagrad(
            to_array(weight), squares.numpy(), to_array(gradient), learning_rate
        )
    else:
        squares.addcmul_(gradient, gradient)
        weight.addcdiv_(gradient, squares.sqrt(), value=-float(learning_rate))


class GpuOptimiser(FactorOptimiser):
    """SGD or Adagrad on a GPU. One kernel computes and applies a large layer's gradient.

    Args:
        parameters: The parameters, or groups of them.
        learning_rate: The default learning rate. A schedule makes a group's `lr` a scalar tensor.
        momentum: SGD's momentum, or None for Adagrad without ε.
        initial_state: The initial value of the momentum buffer or the sum of squares.
        weight_decay: The multiple of a weight that is added to its gradient.
        nesterov: Whether SGD's momentum is Nesterov's.
    """

    def __init__(
        self,
        parameters: list[Any],
        learning_rate: float,
        momentum: float | None,
        initial_state: float,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(parameters, learning_rate, weight_decay)
        self.momentum = momentum
        self.nesterov = nesterov
        # The CPU optimisers use the same keys, so a checkpoint can be resumed on either device.
        self.state_key = "momentum_buffer" if momentum else "squares"
        has_kernel = self.accepts_factors and not nesterov
        for weight in self.weights:
            self.state[weight][self.state_key] = torch.full_like(weight, initial_state)
            is_large = weight.ndim == 3 and weight[0].numel() >= MIN_FACTORED_LAYER_SIZE
            is_factorable = has_kernel and is_large and weight.is_contiguous()
            if is_factorable and autograd.load_triton_kernels(weight.device):
                self.enable_factored_grad(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        learning_rate = self.param_groups[0]["lr"]
        factored = [weight for weight in self.weights if get_grad_factors(weight)]
        for weight, factors in zip(factored, _copy_aliased_factors(factored)):
            kernels: Any = autograd.load_triton_kernels(weight.device)
            state = self.state[weight][self.state_key]
            kernels.update_weight(weight, state, factors, learning_rate, self.momentum)
            weight.grad = None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                self._apply_dense_gradients(weights, group["lr"])
        return loss

    def _apply_dense_gradients(self, weights: list[Any], learning_rate: Tensor | float) -> None:
        directions: Any = [weight.grad for weight in weights]
        states = [self.state[weight][self.state_key] for weight in weights]
        if self.weight_decay:
            directions = torch._foreach_add(directions, weights, alpha=self.weight_decay)
        if self.momentum:
            torch._foreach_mul_(states, self.momentum)
            torch._foreach_add_(states, directions)
            if self.nesterov:
                directions = torch._foreach_add(directions, states, alpha=self.momentum)
            else:
                directions = states
        else:
            torch._foreach_addcmul_(states, directions, directions)
        if isinstance(learning_rate, Tensor):  # A scalar argument would be frozen in a CUDA graph.
            directions = torch._foreach_mul(directions, learning_rate)
            learning_rate = 1.0
        if self.momentum:
            torch._foreach_add_(weights, directions, alpha=-learning_rate)
        else:
            roots = torch._foreach_sqrt(states)
            torch._foreach_addcdiv_(weights, directions, roots, -learning_rate)


def _copy_aliased_factors(weights: list[Any]) -> list[list[Any]]:
    """Return the factors of `weights`, cloning any that is a weight updated before it is read."""
    updated_pointers = set()
    factor_lists = []
    for weight in weights:
        updated_pointers.add(weight.data_ptr())
        factors = [
            (left.clone() if left.data_ptr() in updated_pointers else left, right)
            for left, right in get_grad_factors(weight) or ()
        ]
        factor_lists.append(factors)
    return factor_lists
