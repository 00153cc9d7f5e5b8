"""Where a model's code has branched on a tensor that depends on sizes alone, as in `if mask.all():`."""

from dataclasses import dataclass
from typing import ClassVar

from normopt.compiler.steps.base import Builder, Call, Step, dense, lowers, require
from normopt.compiler.views import View


@dataclass(frozen=True, eq=False)
class Check(Step):
    """Refuses a shape at which `x` is false. With a result, it runs once for each shape as other steps do."""

    needs: ClassVar = {"x": View.is_contiguous, "y": View.is_contiguous}
    may_raise = True

    x: View
    y: View
    text: str

    def call(self) -> Call:
        return {"kernel": "check", "x": dense(self.x, 1), "y": dense(self.y, 1), "text": self.text}


@lowers("_functional_assert_async")
def _check(builder: Builder, outputs: list[View], x: View, text: str, _: object) -> None:
    require(x.dtype is outputs[0].dtype and x.dtype.itemsize == 1)
    builder.add(Check(builder.view(x), outputs[0], text))
