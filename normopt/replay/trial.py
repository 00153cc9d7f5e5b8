"""Replay a model that has no guards yet, to time it and to check it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from normopt.replay.replayer import Planner, Replayer, parts, parts_of

TRIAL_CALL = 2  # by this call there is a plan; the one before it may fill a cache


class _Replayed:
    def __init__(self, replayer: Replayer, module: nn.Module, method: str, is_part: bool) -> None:
        self.replayer, self.module, self.method, self.is_part = replayer, module, method, is_part

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        call = getattr(type(self.module), self.method).__get__(self.module)
        if self.is_part and parts.replayer is not self.replayer:
            return call(*args, **keywords)
        return self.replayer.serve(self.module, self.method, call, args, keywords)


@contextlib.contextmanager
def replaying(module: nn.Module, method: str, planner: Callable[[], Planner] | None) -> Iterator[Replayer | None]:
    """Within this, the method is planned by its TRIAL_CALL; unless it has been patched."""
    if planner is None or method in vars(module):
        yield None
        return
    replayer = Replayer(planner, TRIAL_CALL)
    inner = [part for part in parts_of(module) if replayer.opens and part is not module and "forward" not in vars(part)]
    methods = {module: method} | {part: "forward" for part in inner if not isinstance(part, ScriptModule)}
    for part, name in methods.items():
        vars(part)[name] = _Replayed(replayer, part, name, part is not module)
    try:
        yield replayer
    finally:
        for part, name in methods.items():
            del vars(part)[name]


def warm(module: nn.Module, call: Callable[[], Any]) -> None:
    """Make the plans for this call, if the module is being replayed. Its parts may need more than TRIAL_CALL calls."""
    for entry in [x for x in vars(module).values() if isinstance(x, _Replayed)]:
        entry.replayer.settle(call)
