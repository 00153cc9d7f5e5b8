"""Find the module on whose behalf a torch function is being called."""

import sys
from collections.abc import Iterator
from types import FrameType

from torch import nn

from normopt.graph import code

_NOT_THE_MODEL = ("torch.", "normopt.graph.", "normopt.layers.", "normopt.ops.", "normopt.targets.tpu.")


class Callers:
    """Reads the Python stack, which unlike hooks also sees weight hooks, `module.forward(x)` and other methods."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}

    def _stack(self) -> Iterator[tuple[FrameType, str | None]]:
        """Each frame from the inside out, with the path of the module whose method it runs."""
        frame: FrameType | None = sys._getframe(2)
        while frame is not None:
            first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
            yield frame, self._paths.get(id(first))
            frame = frame.f_back

    def current(self) -> tuple[str, str | None]:
        """The path of the innermost running module, and the line of its code unless that is torch's or normopt's."""
        line = None
        for frame, path in self._stack():
            if line is None and not frame.f_globals.get("__name__", "").startswith(_NOT_THE_MODEL):
                line = code.line_of(frame)
            if path is not None:
                return path, line
        return "", None

    def called(self) -> str:
        """The path of the innermost module that is running because it was called, as in `module(x)`."""
        return next((path for frame, path in self._stack() if path and frame.f_code.co_name == "_call_impl"), "")
