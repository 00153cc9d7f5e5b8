# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def, assignment, var-annotated"
"""Evaluate a pointwise formula on a tile and store it: as a kernel of its own, or as the epilogue of another.

The formula is a compile-time constant, so each gets code of its own. Offsets have 32 bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .activations import activate
from .launching import launch
from .tiles import load, store
from .tiling import SMALL, WARP, block_for, ceil_div


class Epilogue(NamedTuple):
    """What becomes of a matrix. The first tensor is written, and the others are read.

    A row's number has a digit for each of several loops, the innermost first. A tensor has a stride for each digit,
    and one for the columns; or none, along a side on which it does not vary.
    """

    rows: int
    columns: int
    tensors: tuple[Tensor, ...]
    sizes: tuple[int, ...]  # of the loops but the outermost
    down: tuple[tuple[int, ...], ...]
    across: tuple[tuple[int, ...], ...]
    numbers: tuple[float, ...]
    # Operations such as "add 0 1", joined by commas. The values are numbered: the kernel's own result, the tensors
    # that are read, the numbers, and each operation's result. The last operation's is stored.
    formula: str
    aligns: tuple[int, ...]  # a power of two that divides the columns, and then one for each tensor's row strides


@triton.constexpr_function
def _length(formula):
    return formula.count(",") + 1


@triton.constexpr_function
def _word(formula, operation, place):
    word = [*formula.split(",")[operation].split(), "0", "0"][place]
    return int(word) if place else word


@triton.jit
def _tanh(a):
    """By its series near zero, where the quotient would cancel."""
    s = a * a
    series = a * (1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    return tl.where(s < 0.0625, series, 1 - 2 / (1 + tl.exp(2 * a)))


@triton.jit
def _apply(a, b, c, NAME: tl.constexpr):
    if NAME == "add":
        y = a + b
    elif NAME == "sub":
        y = a - b
    elif NAME == "mul":
        y = a * b
    elif NAME == "div":
        y = tl.div_rn(*tl.broadcast(a, b))  # `/` is approximate, and may put 49 / 49 under 1
    elif NAME == "mul_add":
        y = a * b + c
    elif NAME == "at_least":
        y = tl.where(a < b, b, a)
    elif NAME == "at_most":
        y = tl.where(a > b, b, a)
    elif NAME == "abs":
        y = tl.abs(a)
    elif NAME == "sqrt":
        y = tl.sqrt_rn(a)
    elif NAME == "exp":
        y = tl.exp(a)
    elif NAME == "sigmoid":
        y = 1 / (1 + tl.exp(-a))
    elif NAME == "tanh":
        y = _tanh(a)
    elif NAME == "copy":
        y = a
    else:
        y = activate(a, NAME)
    return y


@triton.jit
def _locate(digits, column, live_rows, live_columns, down, across, ALIGN: tl.constexpr):
    """A tensor's offsets and mask, which have only the sides along which it varies."""
    offsets, mask = tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1)
    for n in tl.static_range(len(down)):
        offsets += digits[n] * (down[n] // ALIGN * ALIGN)
        mask &= live_rows
    for n in tl.static_range(len(across)):
        offsets += column * across[n]
        mask &= live_columns
    return offsets, mask


@triton.jit
def finish(
    result, row, column, live_rows, live_columns,
    tensors, sizes, down, across, numbers, FORMULA: tl.constexpr, ALIGNS: tl.constexpr,
):  # fmt: skip
    """`row` is a column vector and `column` a row vector; the rest is an `Epilogue`'s."""
    digits, values = (), (result,)
    for n in tl.static_range(len(sizes)):
        digits, row = digits + (row % sizes[n],), row // sizes[n]  # noqa: RUF005 (Triton has no `*`)
    digits += (row,)
    for n in tl.static_range(1, len(tensors)):
        offsets, mask = _locate(digits, column, live_rows, live_columns, down[n], across[n], ALIGNS[n + 1])
        values += (load(tensors[n] + offsets, mask),)
    for n in tl.static_range(len(numbers)):
        values += (tl.full((1, 1), numbers[n], tl.float32),)
    for n in tl.static_range(_length(FORMULA)):
        a, b, c = values[_word(FORMULA, n, 1)], values[_word(FORMULA, n, 2)], values[_word(FORMULA, n, 3)]
        values += (_apply(a, b, c, _word(FORMULA, n, 0)),)
    offsets, _ = _locate(digits, column, live_rows, live_columns, down[0], across[0], ALIGNS[1])
    offsets, mask = tl.broadcast(offsets, live_rows & live_columns)
    store(tensors[0] + offsets, tl.broadcast_to(values[len(values) - 1], offsets.shape), mask)


@triton.jit
def block_of(rows, columns, BR: tl.constexpr, BC: tl.constexpr, ALIGN: tl.constexpr):
    """This program's rows and columns, and which of them exist."""
    blocks = (columns + BC - 1) // BC
    row = tl.program_id(0) // blocks * BR + tl.arange(0, BR)[:, None]
    column = tl.program_id(0) % blocks * BC + tl.arange(0, BC)[None, :]
    return row, column, row < rows, column < columns // ALIGN * ALIGN


@triton.jit(do_not_specialize=["rows", "columns"])
def pointwise_tiles(
    rows, columns, tensors, sizes, down, across, numbers, FORMULA: tl.constexpr, ALIGNS: tl.constexpr,
    BR: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    row, column, live_rows, live_columns = block_of(rows, columns, BR, BC, ALIGNS[0])
    nothing = tl.zeros((1, 1), tl.float32)
    finish(nothing, row, column, live_rows, live_columns, tensors, sizes, down, across, numbers, FORMULA, ALIGNS)


def blocks_for(rows: int, columns: int, per_thread: int, widest: int) -> tuple[int, int, int]:
    """The programs of four warps, and the rows and columns of each."""
    elements = 4 * WARP * per_thread
    block_columns = block_for(columns, min(widest, elements))
    block_rows = elements // block_columns
    return ceil_div(rows, block_rows) * ceil_div(columns, block_columns), block_rows, block_columns


def pointwise(epilogue: Epilogue) -> None:
    transposes = any(across not in ((), (1,)) for across in epilogue.across)
    per_thread = 8 if epilogue.rows * epilogue.columns <= SMALL else 16
    widest = 32 if transposes and epilogue.rows > 16 else 256 if epilogue.rows > 16 else 2048
    programs, *blocks = blocks_for(epilogue.rows, epilogue.columns, per_thread, widest)
    # torch rounds a product before it adds to it, and so finds that 10 * 0.1 - 1 is 0.
    launch(pointwise_tiles, programs, 4, *epilogue, *blocks, enable_fp_fusion=False)
