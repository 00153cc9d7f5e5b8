"""Formulas on the dtypes that `Pointwise` does not take. Each operator is a step, and so rounds as torch does."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.recording import arguments_of
from normopt.compiler.steps.base import LOWERINGS, Builder, Call, Step, require
from normopt.compiler.steps.functions import FUNCTIONS
from normopt.compiler.steps.pointwise import FORMULAS, Formula, Pointwise, number, truth
from normopt.compiler.views import View

OTHER_DTYPES = torch.float64, torch.float16, torch.bfloat16, torch.int16, torch.int8


@dataclass(frozen=True, eq=False)
class Float64(Step):
    """No rewrite changes it."""

    step: Pointwise

    @functools.cached_property
    def reads(self) -> list[View]:
        return self.step.reads

    @functools.cached_property
    def writes(self) -> list[View]:
        return [self.step.y]

    def mapped(self, function: Any) -> None:
        return None

    def call(self) -> Call:
        formula, y = self.step.formula, self.step.y
        step = Pointwise(truth(formula), y) if y.dtype is torch.bool else self.step
        return step.call(torch.float64) | {"kernel": "pointwise_float64"}


def other_dtypes(inputs: list[View], has_torch: bool) -> Collection[torch.dtype]:
    """Those that get this step. torch is faster, so a module has it just for a model's tables in float64."""
    if not has_torch:
        return OTHER_DTYPES
    return () if any(x.dtype in OTHER_DTYPES for x in inputs) else [torch.float64]


def _lower(
    name: str, function: Callable[..., Formula], plain: Callable[..., None], builder: Builder, outputs: list[View],
    *args: Any, **keywords: Any,
) -> None:  # fmt: skip
    given, y = [*args, *keywords.values()], outputs[0]
    if not any(x.dtype in OTHER_DTYPES for x in (y, *arguments_of(View, given))):
        return plain(builder, outputs, *args, **keywords)
    builder.require_unused(*outputs[1:])
    dtypes = {x.dtype for x in given if isinstance(x, View | Tensor)}
    # torch first brings the operands to one dtype, and so a number too; but not a factor or a divisor.
    require(y.dtype is not torch.bool or len(dtypes) == 1 or name == "copy")
    common = next(iter(dtypes)) if y.dtype is torch.bool else y.dtype
    if name in ("mul", "div") and common in (torch.float16, torch.bfloat16):
        common = torch.float32

    def operand(x: Any) -> Any:
        if isinstance(x, View | Tensor):
            return builder.view(x).expanded(y.shape)
        if not isinstance(x, int | float):
            return x
        require(common.is_floating_point or (common is not torch.bool and x == int(x) and abs(x) < 128))
        return number(torch.tensor(x, dtype=common, device="cpu").item())

    step = Pointwise(function(*map(operand, args), **{key: operand(x) for key, x in keywords.items()}), builder.view(y))
    require(all(view == y or view.buffer is not y.buffer for view in step.reads))
    require(y.dtype.is_floating_point or "pow" not in arguments_of(str, step.formula))
    builder.add(step)


for _name, _function in (FORMULAS | FUNCTIONS).items():
    if _name != "nan_to_num" and not _name.startswith("bitwise"):
        LOWERINGS[_name] = functools.partial(_lower, _name, _function, LOWERINGS[_name])
