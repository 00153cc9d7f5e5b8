"""Run a job in a process of its own, through a supervisor. Each thread that calls `run` at once gets its own."""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass

from normopt.gate.outcome import Job, Outcome
from normopt.machine import memory, processors


@dataclass(frozen=True)
class Share:
    """What one job may use of the machine."""

    threads: int | None  # None for torch's default
    memory: float  # in bytes, unless the entry sets its own limit

    @classmethod
    def among(cls, jobs: int) -> "Share":
        return cls(max(1, processors() // jobs) if jobs > 1 else None, 0.9 * memory() / jobs)


class _Supervisor:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        reading, writing = os.pipe()
        self._answers = os.fdopen(reading, "rb")
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "normopt.gate.supervisor", str(writing)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[writing],
            start_new_session=True,  # Ctrl-C is for the gate to handle
        )
        os.close(writing)

    def ask(self, job: Job, share: Share) -> Outcome:
        assert self.process.stdin
        try:
            pickle.dump((job, share), self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            outcome = Outcome.failed(
                "crash", f"The process that supervises it ended with status {self.process.wait()}."
            )
            self._log.seek(0)
            outcome.log = self._log.read().decode(errors="replace")[-4000:].strip()
            return outcome

    def close(self) -> None:
        self.process.terminate()
        with contextlib.suppress(OSError), self.process, self._answers, self._log:
            pass


_lock = threading.Lock()
_idle: list[_Supervisor] = []
_busy: set[_Supervisor] = set()


def run(job: Job, share: Share, cancelled: threading.Event | None = None) -> Outcome:
    with _lock:
        if cancelled and cancelled.is_set():
            return Outcome.failed("error", "The gate was interrupted.")
        while _idle and _idle[-1].process.poll() is not None:
            _idle.pop().close()
        supervisor = _idle.pop() if _idle else _Supervisor()
        _busy.add(supervisor)
    try:
        return supervisor.ask(job, share)
    finally:
        with _lock:
            _busy.remove(supervisor)
            _idle.append(supervisor)


def interrupt(cancelled: threading.Event) -> None:
    """End the jobs that are running, and keep those that wait on `cancelled` from starting."""
    with _lock:
        cancelled.set()
        for supervisor in _busy:
            supervisor.process.terminate()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()
