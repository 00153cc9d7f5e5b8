"""Notice when a model's own code makes a decision from the size of a tensor.

Recording at a few shapes cannot be trusted to land on both sides of `if x.shape[-1] > 256`. timm, torchvision and
torch are not watched: their size checks are padding arithmetic and assertions.
"""

import sys
from collections.abc import Callable
from typing import Any

from normopt.graph import code

Report = Callable[[bool], None]  # takes whether the batch size is involved


class WatchedSize(int):
    """An int that reports being compared, and whose arithmetic gives more of the same."""

    report: Report
    batch: bool
    derived: bool

    def __new__(cls, size: int, report: Report, batch: bool, derived: bool = False) -> "WatchedSize":
        self = super().__new__(cls, size)
        self.report, self.batch, self.derived = report, batch, derived
        return self

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)

    def decides(self) -> None:
        frame = sys._getframe(2)
        if not code.is_library(frame.f_globals.get("__name__", "")) and not code.only_guards(frame):
            self.report(self.batch)

    def __bool__(self) -> bool:
        if self.derived:
            self.decides()
        return int(self) != 0


def _comparison(name: str) -> Callable[[WatchedSize, Any], Any]:
    def method(self: WatchedSize, other: Any) -> Any:
        # `pad > 0` and `batch == 1` are covered by the recorded shapes; `size % 16 == 0` is not.
        if isinstance(other, int | float) and (abs(other) > 1 or (self.derived and name in ("__eq__", "__ne__"))):
            self.decides()
        return getattr(int, name)(self, other) if isinstance(other, int) else getattr(float(self), name)(other)

    return method


def _arithmetic(name: str) -> Callable[[WatchedSize, Any], Any]:
    def method(self: WatchedSize, other: Any) -> Any:
        result = getattr(int, name)(self, other)
        batch = self.batch or getattr(other, "batch", False)
        return WatchedSize(result, self.report, batch, derived=True) if type(result) is int else result

    return method


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(WatchedSize, f"__{_name}__", _comparison(f"__{_name}__"))
for _name in ("add", "sub", "mul", "floordiv", "mod", "and"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(WatchedSize, _method, _arithmetic(_method))
