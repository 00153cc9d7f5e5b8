"""torch's control-flow operators start Dynamo, which then tries to compile normopt's own tracers, and fails."""

import contextlib
import traceback
from collections.abc import Iterator

from normopt.errors import InputError, summary

_OPERATORS = {f"torch._higher_order_ops.{name}": name for name in ("cond", "while_loop", "map", "scan")}


@contextlib.contextmanager
def explaining_control_flow() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if name := _OPERATORS.get(frame.f_globals.get("__name__", "")):
                raise InputError(
                    f"normopt cannot follow the model through torch's `{name}` operator ({summary(cause)}). "
                    "Write it as a Python `if` or loop, or convert the modules around it one by one."
                ) from cause
        raise
