"""Runs in the child of `isolation.py`: forks a process for each job, and holds it to its limits.

It imports torch once and computes nothing, so a fork is safe and starts at once. If its standard input closes,
because the gate has ended in whatever way, it ends the job and itself.
"""

import contextlib
import faulthandler
import gc
import logging
import os
import pickle
import select
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from normopt.gate.isolation import Share
from normopt.gate.job import check, preload
from normopt.gate.outcome import Failure, Job, Outcome
from normopt.host.machine import processors
from normopt.host.progress import log

_POLL_SECONDS = 0.05
_LOG_BYTES = 6000


def _work(job: Job, share: Share, scratch: Path) -> NoReturn:
    """The forked process. Its log, its current step and its outcome go to files, which outlive a crash."""
    status = 1
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number, name, flags in ((0, os.devnull, os.O_RDONLY), (1, scratch / "log", os.O_WRONLY | os.O_CREAT)):
            os.dup2(os.open(name, flags), number)
        os.dup2(1, 2)
        faulthandler.enable(2, all_threads=False)
        faulthandler.register(signal.SIGUSR1, 2, all_threads=False)
        with contextlib.suppress(OSError):  # if Linux runs out of memory, it is to kill this rather than the gate
            Path("/proc/self/oom_score_adj").write_text("1000")
        with contextlib.suppress(OSError):  # a remote worker may not have the folder, nor need it
            os.chdir(job.folders[0])
        sys.path += job.folders
        tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
        log.setLevel(logging.INFO)
        log.propagate = False
        log.addHandler(logging.FileHandler(scratch / "steps", encoding="utf-8"))
        torch.set_num_threads(share.threads or min(torch.get_num_threads(), processors()))  # torch ignores quotas
        outcome = check(job.entry, scratch)
        (scratch / "outcome").write_bytes(pickle.dumps(outcome))
        psutil.wait_procs(_end_descendants(os.getpid()), timeout=5)  # once reaped, their time counts as this job's
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _end_descendants(pid: int) -> list[psutil.Process]:
    """Also those that have left the process group."""
    descendants = psutil.Process(pid).children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    return descendants


def _resident(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def _watch(pid: int, seconds: float, memory: float) -> tuple[bool, int]:
    """Wait until the process ends or passes a limit. Returns whether its time ran out, and its peak memory."""
    child, deadline = psutil.Process(pid), time.monotonic() + seconds
    family, listed, peak = [child], time.monotonic(), 0
    while child.status() != psutil.STATUS_ZOMBIE and peak <= memory:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            raise SystemExit  # nothing is sent during a job, so this is the end of the input
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGUSR1)  # it prints where it is
            time.sleep(0.5)
            return True, peak
        if time.monotonic() > listed + 1:  # listing reads the whole process table
            family, listed = [child, *child.children(recursive=True)], time.monotonic()
        peak = max(peak, _resident(family))
    return False, peak


def _tail(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_BYTES))
        return file.read().decode(errors="replace").strip()
    return ""


def _death(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code >= 0:
        return f"exited with status {code}"
    hint = ", which is how the system ends a process when memory runs out," if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def supervise(job: Job, share: Share) -> Outcome:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the job is ended too
    entry = job.entry
    memory = entry.memory_gb * 1e9 if entry.memory_gb else share.memory
    preload(entry)
    gc.freeze()  # or each collection in the child would walk, and so copy, all that is imported
    with tempfile.TemporaryDirectory(prefix="normopt-gate-", ignore_cleanup_errors=True) as folder:
        scratch, start = Path(folder), time.monotonic()
        if not (pid := os.fork()):
            _work(job, share, scratch)
        try:
            late, peak = _watch(pid, entry.timeout, memory)
        finally:
            _end_descendants(pid)
            for kill in (os.kill, os.killpg):  # the group holds those that a crash has orphaned
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(pid, signal.SIGKILL)
            _, status, usage = os.wait4(pid, 0)
        peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        finished = status == 0 and (scratch / "outcome").exists()
        outcome = pickle.loads((scratch / "outcome").read_bytes()) if finished else Outcome()
        at = f"at the step '{(_tail(scratch / 'steps').splitlines() or ['Starting'])[-1]}'"
        if peak > memory:
            used = f"It took {peak / 1e9:.1f} GB{'' if finished else f' {at}'}, and may take {memory / 1e9:.1f}"
            outcome.failures.append(Failure("memory", f"{used}. Raise memory_gb, or use smaller input_shapes."))
        elif late and not finished:
            message = f"It was stopped after {entry.timeout:g} s {at}. Raise timeout if it is only slow."
            outcome.failures.append(Failure("timeout", message))
        elif not finished:
            outcome.failures.append(Failure("crash", f"Its process {_death(status)} {at}."))
        outcome.log = _tail(scratch / "log") if outcome.failures else ""
    outcome.seconds, outcome.cpu_seconds = round(time.monotonic() - start, 2), round(usage.ru_utime + usage.ru_stime, 2)
    outcome.peak_memory_gb = round(peak / 1e9, 2)
    return outcome
