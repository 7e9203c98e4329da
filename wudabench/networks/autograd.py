"""Matrix products whose weight gradients can stay factored until the optimiser applies them.

The gradient of a linear layer is a product, inputs.mT @ upstream. Materialising it for a 5000 × 50
layer in every run costs more than the rest of an iteration. So, within `defer_gradients`, the
backward pass only records the two factors, and a `FactorOptimiser` multiplies and applies them.

That context must cover one backward pass and the step that follows. Outside it, every weight gets
a dense gradient, so code that reads `.grad` works as usual.
"""

__lazy_modules__ = ["wudabench.networks.cpu_kernels"]

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from wudabench.networks.cpu_kernels import compile_add_gradient, compile_sparse_product
from wudabench.sparse_rows import Inputs, SparseRows, densify

logger = logging.getLogger("wudabench")

# By id(weight), the optimiser that can apply the weight's factors. An entry lasts as long as its
# optimiser, which keeps the weight, and thus the id, alive.
_factor_optimisers: WeakValueDictionary[int, "FactorOptimiser"] = WeakValueDictionary()
# By id(weight), the factors recorded in an open `defer_gradients` context. This is not a context
# variable, because a CUDA backward pass runs on another thread.
_deferred_factors: dict[int, list[Any]] = {}


class FactorOptimiser(torch.optim.Optimizer):
    """The base class of optimisers that can apply factored gradients.

    `parameters` may be parameter groups. `weight_decay` × a weight is added to its gradient.
    """

    def __init__(self, parameters: list[Any], learning_rate: float, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": learning_rate})
        groups = self.param_groups
        self.weights: list[Any] = [weight for group in groups for weight in group["params"]]
        self.weight_decay = weight_decay
        # The kernels for factored gradients take one learning rate, and no weight decay.
        self.accepts_factors = len(groups) == 1 and not weight_decay

    def enable_factored_grad(self, weight: Tensor) -> None:
        """Declare that `step` applies `get_grad_factors(weight)`."""
        _factor_optimisers[id(weight)] = self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set the gradients to None, without the overhead of torch's implementation."""
        for weight in self.weights:
            weight.grad = None


def supports_factored_grad(weight: Tensor) -> bool:
    """Return whether an optimiser can apply a factored gradient to `weight`."""
    return id(weight) in _factor_optimisers


def get_grad_factors(weight: Tensor) -> list[Any] | None:
    """Return the list of factor pairs of `weight`, or None if its gradient is not deferred."""
    return _deferred_factors.get(id(weight))


@contextmanager
def defer_gradients(weights: Iterable[Tensor]) -> Iterator[None]:
    """Keep gradients factored for those `weights` that support it and have no gradient hook."""
    factors: dict[int, list[Any]] = {
        id(weight): []
        for weight in weights
        if id(weight) in _factor_optimisers
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
    }
    _deferred_factors.update(factors)
    try:
        yield
    finally:
        for weight_id in factors:
            _deferred_factors.pop(weight_id, None)


def multiply_inputs(inputs: Inputs, weight: Tensor) -> Tensor:
    """Return `inputs` [run, sample, in] @ `weight` [run, in, out]."""
    if not weight.is_cpu:
        return _multiply_inputs_on_gpu(inputs, weight)
    if isinstance(inputs, SparseRows):
        return _CpuSparseProduct.apply(inputs, weight)
    return torch.bmm(inputs, weight)


def multiply_weights(first: Tensor, second: Tensor) -> Tensor:
    """Return `first`.mT @ `second`, for two weights [run, in, out]."""
    if supports_factored_grad(first) and supports_factored_grad(second):
        product = _CpuWeightProduct if first.is_cpu else _GpuWeightProduct
        return product.apply(first, second)
    return first.mT @ second


def _backpropagate_weight_product(
    weights: Sequence[Tensor],
    operands: Sequence[Tensor],
    upstream: Tensor,
    make_factors: Callable[[Tensor, Tensor], Any],
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of `multiply_weights`, or record their factors and return None.

    `operands` are the two `weights` in the precision of the forward pass. `make_factors` converts
    a left and a right factor to the form that the device's optimiser takes.
    """
    first, second = weights
    first_factors, second_factors = get_grad_factors(first), get_grad_factors(second)
    if first_factors is None or second_factors is None:
        upstream = upstream.to(first.dtype)
        return second @ upstream.mT, first @ upstream
    first_factors.append(make_factors(operands[1], upstream.mT))
    second_factors.append(make_factors(operands[0], upstream))
    return None, None


# CPU: factors are NumPy arrays, which the Numba kernels take.


def to_array(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as a contiguous array, which shares its memory where possible."""
    return np.ascontiguousarray(tensor.numpy(force=True))


class SparseFactors(NamedTuple):
    """The gradient matrix[rows].mT @ upstream, for a CSR `matrix` and `rows` [run, sample]."""

    matrix: tuple[np.ndarray, np.ndarray, np.ndarray]
    rows: np.ndarray
    upstream: np.ndarray

    def write_to(self, gradient: np.ndarray, run: int) -> None:
        """Overwrite `gradient` [in, out] with the product for `run`."""
        gradient.fill(0)
        self.add_to(gradient, run)

    def add_to(self, gradient: np.ndarray, run: int) -> None:
        """Add the product for `run` to `gradient` [in, out]."""
        add_gradient = compile_add_gradient(gradient.shape[1])
        add_gradient(self.matrix, self.rows[run], self.upstream[run], gradient)


class DenseFactors(NamedTuple):
    """The gradient left @ right, with the methods of `SparseFactors`."""

    left: np.ndarray
    right: np.ndarray

    @classmethod
    def from_tensors(cls, left: Tensor, right: Tensor) -> "DenseFactors":
        return cls(to_array(left), to_array(right))

    def write_to(self, gradient: np.ndarray, run: int) -> None:
        np.matmul(self.left[run], self.right[run], out=gradient)

    def add_to(self, gradient: np.ndarray, run: int) -> None:
        gradient += self.left[run] @ self.right[run]


class _CpuSparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Any, weight: Tensor) -> Tensor:
        ctx.inputs = inputs
        ctx.weight = weight
        ctx.matrix = inputs.matrix.indptr, inputs.matrix.indices, inputs.matrix.data
        ctx.row_indices = to_array(inputs.rows)
        width = weight.shape[2]
        output = weight.new_empty(*inputs.rows.shape, width)
        multiply = compile_sparse_product(width)
        multiply(ctx.matrix, ctx.row_indices, to_array(weight), output.numpy())
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor | None]:
        if upstream.requires_grad:  # A double backward pass needs torch operators.
            return None, ctx.inputs.dense().mT @ upstream
        factors = SparseFactors(ctx.matrix, ctx.row_indices, to_array(upstream))
        deferred_factors = get_grad_factors(ctx.weight)
        if deferred_factors is not None:
            deferred_factors.append(factors)
            return None, None
        gradient = torch.empty_like(ctx.weight)
        for run, run_gradient in enumerate(gradient.numpy()):
            factors.write_to(run_gradient, run)
        return None, gradient


class _CpuWeightProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.weights = first, second
        return torch.from_numpy(to_array(first).mT @ to_array(second))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return _backpropagate_weight_product(
            ctx.weights, ctx.weights, upstream, DenseFactors.from_tensors
        )


# GPU: factors are pairs of tensors (left, right), for dense inputs too.


@cache
def load_triton_kernels(device: torch.device) -> ModuleType | None:
    """Return the module `cuda_kernels`, or None if its self-test fails on `device`.

    Triton requires Linux, a C compiler and a recent GPU.
    """
    try:
        from wudabench.networks import cuda_kernels

        # Products of small integers are exact at any precision.
        left, right = (torch.arange(2 * 70 * 70, device=device) % 5.0).view(2, 1, 70, 70)
        weight, state = torch.zeros(2, 1, 70, 70, device=device)
        cuda_kernels.update_weight(weight, state, [(left.mT, right)], 1.0, 0.9)
        if not torch.equal(weight, -(left[..., None] * right[:, :, None]).sum(dim=1)):
            raise RuntimeError("the self-test's result differs from torch's")
    except Exception as error:
        logger.warning("Training on %s is slower, as Triton cannot run: %.200s", device, error)
        return None
    return cuda_kernels


def _multiply_inputs_on_gpu(inputs: Inputs, weight: Tensor) -> Tensor:
    has_sparse_kernel = isinstance(inputs, SparseRows) and load_triton_kernels(weight.device)
    if has_sparse_kernel or (supports_factored_grad(weight) and torch.is_grad_enabled()):
        return _GpuLinearProduct.apply(inputs, weight)
    return torch.bmm(densify(inputs), weight)


def _get_operand_dtype() -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else torch.float32


class _GpuLinearProduct(torch.autograd.Function):
    """Reads the weight in float32: a bf16 copy would cost more than the product."""

    @staticmethod
    def forward(ctx: Any, inputs: Any, weight: Tensor) -> Tensor:
        ctx.inputs = inputs
        ctx.weight = weight
        ctx.dtype = _get_operand_dtype()
        if isinstance(inputs, SparseRows):
            kernels: Any = load_triton_kernels(weight.device)
            return kernels.multiply_sparse(inputs.matrix, inputs.rows, weight.contiguous())
        with torch.autocast("cuda", enabled=False):
            return torch.bmm(inputs.float(), weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        input_gradient = upstream @ ctx.weight.mT if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return input_gradient, None
        left = densify(ctx.inputs).mT
        deferred_factors = get_grad_factors(ctx.weight)
        if deferred_factors is None:
            return input_gradient, left.float() @ upstream
        deferred_factors.append((left.detach().to(ctx.dtype), upstream.to(ctx.dtype)))
        return input_gradient, None


class _GpuWeightProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        ctx.weights = first, second
        ctx.operands = [weight.detach().to(_get_operand_dtype()) for weight in ctx.weights]
        return ctx.operands[0].mT @ ctx.operands[1]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return _backpropagate_weight_product(
            ctx.weights, ctx.operands, upstream, lambda left, right: (left, right)
        )
