"""Call functions in a child process, so that a library's native abort ends the child and becomes an exception."""

import atexit
import contextlib
import importlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

from normopt.errors import ExportError
from normopt.host.progress import verbose


class Crashed(ExportError):
    """The child process ended while it was working."""


class Child:
    """Starts on first use, and again after a crash. `library` is imported at once; `name` is for messages.

    `environment` is laid over this process's, and None removes a variable.
    A `detached` child gets no Ctrl-C from the terminal.
    """

    def __init__(self, name: str, library: str, environment: Mapping[str, str | None], detached: bool = False) -> None:
        self._name, self._library, self._environment, self._detached = name, library, environment, detached
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        atexit.register(self.stop)

    def start(self) -> subprocess.Popen[bytes]:
        """Returns without waiting, so that the child's imports overlap with other work."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.stop()
                self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-c", "from normopt.host.child import serve; serve()", self._library],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=None if verbose() else self._log,
                    env={key: value for key, value in {**os.environ, **self._environment}.items() if value is not None},
                    start_new_session=self._detached,
                )
            return self._process

    def call(self, function: str, *arguments: Any) -> Any:
        """`function` is named as "package.module:function"."""
        with self._lock:
            process = self.start()
            assert process.stdin and process.stdout
            logged = os.fstat(self._log.fileno()).st_size
            try:
                pickle.dump((function, arguments), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                failure, answer = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                ending = _ending(process.wait())
                self._log.seek(logged)
                cause = _cause(self._log.read().decode(errors="replace"))
                self.stop()
                raise Crashed(f"{self._name} {ending} ({cause})") from None
            except BaseException:
                self.stop()  # its next answer would be to this request
                raise
        if isinstance(failure, OSError):
            raise failure
        if failure:
            raise ExportError(f"{self._name} fails ({failure})")
        return answer

    def interrupt(self) -> None:
        """From any thread. A call that is under way raises Crashed."""
        if process := self._process:
            process.terminate()

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.terminate()  # so that it can end the processes that it has started
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()
            with contextlib.suppress(OSError), process, self._log:
                pass


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"crashed: {signal.strsignal(-status)}" if status < 0 else f"stopped with status {status}"


def _cause(log: str) -> str:
    """A failed check is followed by a native stack trace, so the last line is only the second choice."""
    lines = log.strip().splitlines() or ["--verbose shows its log"]
    return next((line for line in lines if "Check failed" in line), lines[-1]).rpartition("] ")[2].strip()[:200]


def serve() -> None:
    """The child's side: answer pickled requests until standard input closes."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not end up among the answers
    os.register_at_fork(after_in_child=answers.close)  # or a crash here would go unseen while the fork lives
    importlib.import_module(sys.argv[1])
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        answer: tuple[Any, Any]
        try:
            answer = None, pkgutil.resolve_name(function)(*arguments)
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                answer = OSError(error.errno, error.strerror), None
            else:
                answer = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}", None
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del arguments, answer  # a model may be large, and the next request far off
    os._exit(0)  # tearing torch down would take a second
