"""Find the module on whose behalf a torch function is being called."""

import sys
from collections.abc import Iterator
from types import FrameType

from torch import nn

from normopt.graph import code


class Callers:
    """Reads the Python stack, which unlike hooks also sees weight hooks, `module.forward(x)` and other methods."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}

    def current(self) -> tuple[str, str | None]:
        """The path of the innermost running module, and the line of its code unless that is torch's or normopt's."""
        line = None
        for frame in _stack():
            if line is None and not frame.f_globals.get("__name__", "").startswith(("torch.", "normopt.")):
                line = code.line_of(frame)
            if (
                frame.f_code.co_argcount
                and (owner := id(frame.f_locals.get(frame.f_code.co_varnames[0]))) in self._paths
            ):
                return self._paths[owner], line
        return "", None


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back
