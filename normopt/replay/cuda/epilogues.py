"""Hand a pointwise step to the Triton kernels, and work it out in torch to check them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.sizes import all_closed
from normopt.compiler.steps.pointwise import Formula, Pointwise
from normopt.compiler.views import Loop, View, loops
from normopt.kernels import require_cuda
from normopt.ops.activations import ACTIVATIONS
from normopt.replay.cuda.memory import Memory

_IN_TORCH: dict[str, Callable[..., Tensor]] = ACTIVATIONS | {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "abs", "sqrt", "exp", "sigmoid", "tanh")},
    "mul_add": lambda a, b, c: a * b + c,
    "at_least": torch.maximum,
    "at_most": torch.minimum,
}


def walk(step: Pointwise, result: View | None = None) -> list[Loop] | None:
    """The step's loops, with the strides of `y` and of each view that it reads. The last loop is over the columns.

    `result` is the contiguous view that a kernel computes in registers, and whose order the loops must then have.
    """
    if result is None:
        return step.tiled_loops
    views = [step.y, *step.reads]
    flat = [view.merged_rows() for view in views]
    rows, columns = (loops([view.axes[side] for view in flat]) for side in (0, 1))
    if rows is None or columns is None or len(columns) > 1:
        return None
    return rows + (columns or [(1, (0,) * len(views))])


def describe(step: Pointwise, memory: Memory, result: View | None = None) -> Any:
    """The kernels' `Epilogue`."""
    found = walk(step, result)
    assert found is not None
    *rows, (columns, across) = found
    views = {n: view for n, view in enumerate((step.y, *step.reads)) if not n or view != result}
    down = [tuple(strides[n] for _, strides in reversed(rows)) for n in views]
    numbers, operations = step.program([result, *list(views.values())[1:]])
    widest = 16 // step.y.dtype.itemsize
    return require_cuda().Epilogue(
        math.prod(size for size, _ in rows),
        columns,
        tuple(map(memory.start, views.values())),
        tuple(size for size, _ in reversed(rows[1:])),
        tuple(strides if any(strides) else () for strides in down),
        tuple((across[n],) if across[n] else () for n in views),
        tuple(numbers),
        ",".join(" ".join(map(str, operation)) for operation in operations),
        tuple(math.gcd(widest, *all_closed(strides)) for strides in ((columns,), *down)),
    )


def in_loops(step: Pointwise, view: View, memory: Memory) -> Tensor:
    """One of the step's views, with an axis for each of its loops."""
    assert step.loops is not None
    n = [step.y, *step.reads].index(view)
    sizes, strides = [size for size, _ in step.loops], [strides[n] for _, strides in step.loops]
    start = memory.start(view)
    return start.as_strided(all_closed(sizes), all_closed(strides), start.storage_offset())


def evaluate(step: Pointwise, memory: Memory, dtype: torch.dtype) -> Tensor:
    """With an axis for each of the step's loops."""

    @functools.cache
    def value(formula: Formula) -> Tensor:
        if isinstance(formula, View):
            return in_loops(step, formula, memory).to(dtype)
        if isinstance(formula, float):
            return torch.full((), formula, dtype=dtype, device=memory.device)
        return _IN_TORCH[formula[0]](*map(value, formula[1:]))

    try:
        return value(step.formula)
    finally:
        value.cache_clear()
