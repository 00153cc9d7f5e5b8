"""Run a job in a process of its own, through a supervisor. Each thread that calls `run` at once gets its own."""

import threading
from dataclasses import dataclass

from normopt.errors import ExportError
from normopt.gate.outcome import Job, Outcome
from normopt.host.child import Child
from normopt.host.machine import memory, processors


@dataclass(frozen=True)
class Share:
    """What one job may use of the machine."""

    threads: int | None  # None for torch's default, within the CPU quota
    memory: float  # in bytes, unless the entry sets its own limit

    @classmethod
    def among(cls, jobs: int) -> "Share":
        return cls(max(1, processors() // jobs) if jobs > 1 else None, 0.9 * memory() / jobs)


_SUPERVISOR = "normopt.gate.supervisor"
# Dask sets this for its workers. It makes malloc fetch each large tensor afresh from the system, which slows the
# original and not the converted module, and so can double a speed-up.
_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": None}
_lock = threading.Lock()
_idle: list[Child] = []
_busy: set[Child] = set()


def run(job: Job, share: Share, cancelled: threading.Event | None = None) -> Outcome:
    with _lock:
        if cancelled and cancelled.is_set():
            return Outcome.failed("error", "The gate was interrupted.")
        supervisor = (
            _idle.pop() if _idle else Child("The process that supervises it", _SUPERVISOR, _ENVIRONMENT, detached=True)
        )
        supervisor.start()
        _busy.add(supervisor)
    try:
        return supervisor.call(f"{_SUPERVISOR}:supervise", job, share)
    except (ExportError, OSError) as error:
        return Outcome.failed("crash", f"{error}.")
    finally:
        with _lock:
            _busy.remove(supervisor)
            _idle.append(supervisor)


def interrupt(cancelled: threading.Event) -> None:
    """End the jobs that are running, and keep those that wait on `cancelled` from starting."""
    with _lock:
        cancelled.set()
        for supervisor in _busy:
            supervisor.interrupt()
