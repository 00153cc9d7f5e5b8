# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""LayerNorm and RMSNorm of rows that fit in registers. The gain and the bias are part of the epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from .formulas import Epilogue, block_of, finish
from .launching import launch
from .tiles import load
from .tiling import WARP, alignment, ceil_div, power_of_two

LONGEST_ROW = 8192


@triton.jit(do_not_specialize=["pitch", "rows", "columns"])
def layer_norm_rows(
    x, pitch, eps, CENTRE: tl.constexpr,
    rows, columns, tensors, sizes, down, across, numbers, FORMULA: tl.constexpr, ALIGNS: tl.constexpr,
    BR: tl.constexpr, BC: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    row, column, live_rows, live = block_of(rows, columns, BR, BC, ALIGNS[0])
    start, share = x + row * (pitch // ALIGN * ALIGN), 1.0 / columns
    values = load(start + column, live_rows & live)
    if CENTRE:  # through one of the values, so that a large mean costs no digits
        values = tl.where(live, values - load(start, live_rows), 0.0)
        values = tl.where(live, values - tl.sum(values, 1, keep_dims=True) * share, 0.0)
    result = values * tl.rsqrt(tl.sum(values * share * values, 1, keep_dims=True) + eps)
    finish(result, row, column, live_rows, live, tensors, sizes, down, across, numbers, FORMULA, ALIGNS)


def layer_norm(x: Tensor, pitch: int, eps: float, centre: bool, epilogue: Epilogue) -> None:
    block_columns = power_of_two(epilogue.columns)
    elements = max(block_columns, 1024 if epilogue.rows < 2048 else 2048)
    blocks = elements // block_columns, block_columns, alignment(pitch, x.element_size())
    programs, warps = ceil_div(epilogue.rows, blocks[0]), max(elements // (16 * WARP), 4)
    launch(layer_norm_rows, programs, warps, x, pitch, eps, centre, *epilogue, *blocks)
