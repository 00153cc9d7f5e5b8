"""Trace again where a function such as `len`, `int` or `max` has tied a size, with a version that leaves it open."""

import contextlib
import sys
import traceback
from collections.abc import Callable
from typing import Any

from normopt.compiler.recording import Recording
from normopt.compiler.sizes import Axes
from normopt.graph.bytecode import instructions, start
from normopt.graph.conversions import NAMES, Scope, open_conversions
from normopt.graph.places import is_model_code
from normopt.host.progress import log


def with_open_conversions(trace: Callable[[Callable[[], Any]], Recording]) -> Recording:
    """`trace` calls its argument whenever it notes a condition."""
    culprits: dict[tuple[int, str], Scope] = {}

    def note() -> None:
        suspects = {"max", "min"}
        for frame, line in traceback.walk_stack(sys._getframe()):
            suspects |= NAMES if frame.f_code is Axes.fix.__code__ else set()
            if is_model_code(frame):
                # Only the names on that line, since other threads may be running this module's code.
                code = instructions(frame.f_code) if suspects & {*frame.f_code.co_names} else ()
                names = {x.argval for x in code if x.opname == "LOAD_GLOBAL" and start(x)[0] == line}
                culprits.update({(id(frame.f_globals), name): frame.f_globals for name in names & suspects})
                return

    recording, tried = trace(note), 0
    while tried < len(culprits):
        tried = len(culprits)
        try:
            with contextlib.ExitStack() as stack:
                for (_, name), scope in list(culprits.items()):
                    stack.enter_context(open_conversions([scope], names={name}))
                recording = trace(note)
        except Exception:  # the code needs a plain number after all
            log.debug("A size cannot stay open", exc_info=True)
            break
    return recording
