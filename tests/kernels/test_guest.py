"""The kernels inside somebody's server: which threads they start, what survives a fork, and what memory goes back."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import os, signal, sys, time
from pathlib import Path
import torch

torch.set_num_threads(2)
x = torch.ones(1 << 20)

def load():
    from normopt import kernels
    return kernels.load()

def relu(threads, count=len(x)):
    import numpy
    given, result = numpy.arange(count, dtype="float32") - 9, numpy.empty(count, "float32")
    from normopt_runtime.program import Program
    x, y = ([name, "float32", 0, [1, count], [count, 1]] for name in "xy")
    table = {"axes": [], "sizes": [], "conditions": [], "buffers": dict.fromkeys("xy", {"bytes": 4 * count})}
    steps = [{"kernel": "pointwise", "y": y, "inputs": [x], "code": [["relu", 0]]}]
    program = Program(load(), table | {"inputs": [x], "outputs": [y], "steps": steps}, {}, {})
    program.bind([]).run([given, result], threads)
    assert (result == given.clip(0)).all()

def tasks(name=None):
    found = []
    for task in Path("/proc/self/task").iterdir():
        try:
            status = dict(line.partition(":\\t")[::2] for line in (task / "status").read_text().splitlines())
        except OSError:  # it has just ended
            continue
        found += [status] if name in (None, status["Name"]) else []
    return found

def eventually(holds):
    for _ in range(600):
        if holds():
            return
        time.sleep(0.1)
    sys.exit("it never happened")

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(90)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the child hung or failed"

def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
"""


def serve(program, cores="4"):
    environment = {**os.environ, "NORMOPT_CORES": cores}
    command = [sys.executable, "-P", "-c", PRELUDE + program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


def test_own_threads_come_when_needed_sleep_take_no_signals_and_let_the_process_end():
    serve("""
relu(2)
relu(3, count=5000)
before = len(tasks())
assert not tasks("normopt"), "torch's threads were there to borrow, and the small call needed none"
relu(16)
assert len(tasks()) == before + 3
eventually(lambda: [task["State"][0] for task in tasks("normopt")] == ["S"] * 3)
for task in tasks("normopt"):
    assert all(int(task["SigBlk"], 16) >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM))
""")


def test_one_core_gets_one_thread():
    program = """
relu(1)
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
before = len(tasks())
relu(16)
assert len(tasks()) == before
"""
    serve(program, cores="")


def test_a_thread_that_cannot_start_is_done_without():
    serve("""
import ctypes
relu(1)
libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
libc.pthread_attr_init(attributes)
def stacks(size):
    assert libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(size)) == 0
    assert libc.pthread_setattr_default_np(attributes) == 0
before = len(tasks())
stacks(1 << 60)
relu(4)
assert len(tasks()) == before
stacks(8 << 20)
relu(4)
assert len(tasks()) == before + 3
""")


def test_torch_and_the_kernels_work_on_both_sides_of_a_fork():
    serve("""
def work():
    relu(2)
    relu(3)
    assert (x + x).sum() == 2 * len(x)
work()
in_child(lambda: (work(), in_child(work)))
work()
""")


def test_threads_that_were_lost_before_the_import_are_neither_borrowed_nor_ended():
    serve("""
x + x
def work():
    relu(2)
    eventually(lambda: tasks("normopt"))
    in_child(lambda: relu(2))
in_child(work)
""")


def test_memory_of_one_size_serves_another():
    serve("""
load()
before = resident()
for floats, count in (1 << 16, 400), (5 << 20, 5), (3 << 18, 33), (1 << 24, 1):
    results = [torch.from_dlpack(load().allocate((floats, 1))).fill_(n) for n in range(count)]
    assert all(x[0] == x[-1] == n for n, x in enumerate(results))
    del results
assert resident() < before + 160
""")


@pytest.mark.parametrize("then", ["load().release_memory()", "pass"])
def test_idle_memory_goes_back(then):
    serve(f"""
load()
before = resident()
results = [torch.from_dlpack(load().allocate((1 << 18, 1))).fill_(1) for _ in range(200)]
kept = results[-1]  # at the top of the heap
assert resident() > before + 150
del results
{then}
assert {then == "pass"} or resident() < before + 50
eventually(lambda: resident() < before + 50 and not tasks("normopt-memory"))
assert kept.sum() == len(kept)
""")
