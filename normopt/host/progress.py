"""Steps are announced on the `normopt` logger, which the command line turns into a progress display."""

import contextlib
import io
import logging
import time
import warnings
from collections.abc import Iterator

log = logging.getLogger("normopt")


@contextlib.contextmanager
def step(name: str, seconds: dict[str, float] | None = None) -> Iterator[None]:
    """Announce a step, and add its duration to `seconds`."""
    log.info(name)
    start = time.perf_counter()
    try:
        yield
    finally:
        if seconds is not None:
            seconds[name] = round(seconds.get(name, 0) + time.perf_counter() - start, 3)


def detail(message: str) -> None:
    """Say how far a step has got. A live display shows it; a log file is spared."""
    log.info(message, extra={"detail": True})


def verbose() -> bool:
    return log.isEnabledFor(logging.DEBUG)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hold back the warnings, logs and graph dumps of an exporter, unless the logger is at DEBUG level."""
    if verbose():
        yield
        return
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(before)
