"""StableHLO through torch-xla, run on XLA's CPU device. torch-xla is only ever imported in a child process."""

import atexit
import contextlib
import importlib.metadata
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normopt.backends import pt2
from normopt.backends.base import Backend, Runner, Subject, Written
from normopt.backends.screening import screen_stablehlo
from normopt.errors import ExportError
from normopt.progress import verbose


def missing() -> str | None:
    try:
        version = importlib.metadata.version("torch-xla")
    except importlib.metadata.PackageNotFoundError:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return "torch-xla has wheels for Linux x86-64 only"
        return "torch-xla is not installed; in normopt's source folder, run: pip install '.[xla]'"
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        return f"torch-xla {version} does not work with torch {torch.__version__}; run: pip install '.[xla]'"
    return None


class _Worker:
    """The child that runs `xla_worker.py`. It starts on first use, and again after a crash."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def _start(self) -> subprocess.Popen[bytes]:
        # Without these, torch-xla looks for a TPU, and may ask a cloud metadata server for one.
        environment = os.environ | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        command = [sys.executable, "-P", str(Path(__file__).with_name("xla_worker.py"))]
        errors = None if verbose() else self._log
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment)

    def ask(self, *request: Any) -> Any:
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                failure, answer = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError):
                status = process.wait()
                self._log.seek(0)
                lines = self._log.read().decode(errors="replace").strip().splitlines() or ["--verbose shows its log"]
                self.stop()
                raise ExportError(f"XLA stopped with status {status} ({lines[-1][:200]})") from None
            except BaseException:
                self.stop()  # its next answer would be to this request
                raise
        if isinstance(failure, OSError):
            raise failure
        if failure:
            raise ExportError(failure)
        return answer

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with contextlib.suppress(OSError), process, self._log:
                pass


_worker = _Worker()


def export(subject: Subject, path: Path) -> Written:
    if any(x.dtype == torch.bfloat16 for x in subject.example):
        raise ExportError("torch-xla saves weights through NumPy, which has no bfloat16; use float32")
    program = path.with_name("stablehlo.pt2")
    try:
        pt2.save(pt2.capture(subject, dynamic_batch=False), program)
        _worker.ask("export", str(program.resolve()), str(path.resolve()))
    finally:
        program.unlink(missing_ok=True)
    return Written()


def load(path: Path) -> Runner:
    screen_stablehlo(path)
    folder, token = str(path.resolve()), os.urandom(8)

    def run(*inputs: Tensor) -> list[Tensor]:
        return [torch.from_numpy(y) for y in _worker.ask("run", folder, token, [x.cpu().numpy() for x in inputs])]

    return run


STABLEHLO = Backend("stablehlo", "XLA on the CPU", export, load, missing)
