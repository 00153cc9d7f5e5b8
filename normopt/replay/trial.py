"""Replay a model that has no guards yet, to time it and to check it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from normopt.replay.replayer import Planner, Replayer

TRIAL_CALL = 2  # the call that is planned; the one before it may fill a cache


class _Replayed:
    def __init__(self, replayer: Replayer, module: nn.Module, method: str) -> None:
        self.replayer, self.module, self.method = replayer, module, method

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        call = getattr(type(self.module), self.method).__get__(self.module)
        return self.replayer.serve(self.module, self.method, call, args, keywords)


@contextlib.contextmanager
def replaying(module: nn.Module, method: str, planner: Callable[[], Planner] | None) -> Iterator[Replayer | None]:
    """Within this, the method is planned at its TRIAL_CALL; unless it has been patched."""
    if planner is None or method in vars(module):
        yield None
        return
    vars(module)[method] = _Replayed(replayer := Replayer(planner, TRIAL_CALL), module, method)
    try:
        yield replayer
    finally:
        del vars(module)[method]
