"""Triton kernels for a GPU. An update is memory-bound, so each reads a weight at most once.

Kernel arguments have Triton's annotations, which mypy cannot read.
"""

import os
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from wudabench.sparse_rows import DeviceSparse

# mypy: allow-untyped-defs


# The shape of the weight tile that one program updates.
TILE_ROWS, TILE_COLUMNS = 64, 128
# The block size along the inner axis of a product of factors.
TILE_DEPTH = 64
# The update kernel's warps per program.
WARP_COUNT = 4
# The update kernel's software pipelining stages.
STAGE_COUNT = 1

# Triton warns that this default will change unless it is set.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


def multiply_sparse(matrix: DeviceSparse, rows: Tensor, weight: Tensor) -> Tensor:
    """Return `matrix`[`rows`] @ `weight`, for `rows` [run, sample] and `weight` [run, in, out]."""
    run_count, height, width = weight.shape
    out = weight.new_empty(*rows.shape, width)
    columns = _choose_block_size(width, 128)
    _multiply_kernel[rows.numel(), triton.cdiv(width, columns)](
        *(matrix.starts, matrix.columns, matrix.values, rows.contiguous(), weight, out),
        *(rows.numel() // run_count, height, width, columns, 2048 // columns),
        num_warps=2,
    )
    return out


def update_weight(
    weight: Tensor,
    state: Tensor,
    factors: Sequence[tuple[Tensor, Tensor]],
    learning_rate: float,
    momentum: float | None,
) -> None:
    """Update `weight` [run, in, out] and its optimiser `state` in place.

    The gradient is `weight.grad` plus left @ right for each pair in `factors`. The rule is SGD
    with `momentum`, or Adagrad if `momentum` is None.
    """
    run_count, height, width = weight.shape
    gradient = weight.grad
    # The kernel takes two pairs of factors. Any others are multiplied here.
    for left, right in factors[2:]:
        gradient = (left @ right).float() + (0 if gradient is None else gradient)
    terms = tuple(
        (left, right, left.stride(), right.stride(), left.shape[2]) for left, right in factors[:2]
    )
    columns = _choose_block_size(width, TILE_COLUMNS)
    _update_kernel[triton.cdiv(width, columns) * triton.cdiv(height, TILE_ROWS), run_count](
        *(weight, state, None if gradient is None else gradient.contiguous()),
        *(terms[0], terms[-1], learning_rate, height, width),
        *(momentum, len(terms), TILE_ROWS, columns),
        *(_choose_block_size(term[-1], TILE_DEPTH) for term in (terms[0], terms[-1])),
        num_warps=WARP_COUNT,
        num_stages=STAGE_COUNT,
    )


def _choose_block_size(length: int, max_size: int) -> int:
    """Return a power of two for an axis of `length`. `tl.dot` requires at least 16."""
    return min(max(triton.next_power_of_2(length), 16), max_size)


@triton.jit(do_not_specialize=["rows_per_run"])
def _multiply_kernel(
    starts, indices, values, rows, weight, out, rows_per_run, height,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ENTRIES: tl.constexpr,
):  # fmt: skip
    output_row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(rows + output_row)
    end = tl.load(starts + row + 1)
    weight += output_row // rows_per_run * height * WIDTH
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    for start in range(tl.load(starts + row), end, ENTRIES):
        entries = start + tl.arange(0, ENTRIES)
        row_offsets = tl.load(indices + entries, entries < end, 0).to(tl.int64) * WIDTH
        mask = (entries < end)[:, None] & (columns < WIDTH)[None, :]
        tile = tl.load(weight + row_offsets[:, None] + columns[None, :], mask, 0.0)
        total += tl.load(values + entries, entries < end, 0.0)[:, None] * tile
    tl.store(out + output_row * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


@triton.jit
def _add_product(total, term, run, rows, columns, height, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    left, right, left_strides, right_strides, depth = term
    left += run * left_strides[0] + rows[:, None] * left_strides[1]
    right += run * right_strides[0] + columns[None, :] * right_strides[2]
    for start in range(0, depth, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left_mask = (rows < height)[:, None] & (inner < depth)[None, :]
        right_mask = (inner < depth)[:, None] & (columns < WIDTH)[None, :]
        left_block = tl.load(left + inner[None, :].to(tl.int64) * left_strides[2], left_mask, 0.0)
        right_block = tl.load(
            right + inner[:, None].to(tl.int64) * right_strides[1], right_mask, 0.0
        )
        total = tl.dot(left_block, right_block, total)
    return total


@triton.jit
def _update_kernel(
    weight, state, dense_gradient, first, second, learning_rate, height,
    WIDTH: tl.constexpr, MOMENTUM: tl.constexpr, TERMS: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, FIRST_DEPTH: tl.constexpr, SECOND_DEPTH: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    run = tl.program_id(1).to(tl.int64)
    tiles_per_row = tl.cdiv(WIDTH, COLUMNS)
    rows = (tile // tiles_per_row * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tile % tiles_per_row * COLUMNS + tl.arange(0, COLUMNS)
    offsets = (run * height + rows[:, None]) * WIDTH + columns[None, :]
    mask = (rows < height)[:, None] & (columns < WIDTH)[None, :]

    gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
    gradient = _add_product(gradient, first, run, rows, columns, height, WIDTH, FIRST_DEPTH)
    if TERMS == 2:
        gradient = _add_product(gradient, second, run, rows, columns, height, WIDTH, SECOND_DEPTH)
    if dense_gradient is not None:
        gradient += tl.load(dense_gradient + offsets, mask, 0.0)

    if MOMENTUM is None:
        # Adagrad does not change a weight row whose gradient is zero, so the row is not read.
        mask &= (tl.sum(tl.abs(gradient), 1) != 0)[:, None]
        new_state = tl.load(state + offsets, mask, 1.0) + gradient * gradient
        change = gradient * tl.rsqrt(new_state)
    else:
        new_state = MOMENTUM * tl.load(state + offsets, mask, 0.0) + gradient
        change = new_state
    new_weight = tl.load(weight + offsets, mask, 0.0) - learning_rate * change
    tl.store(state + offsets, new_state, mask)
    tl.store(weight + offsets, new_weight, mask)
