"""Models for the gate's tests, which name them in zoos. Most misbehave in one way."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn


def small(blocks=2, between=False):
    """With `between`, an activation keeps each BatchNorm from its convolution."""
    layers = []
    for block in range(blocks):
        norm = nn.BatchNorm2d(4)
        layers += [nn.Conv2d(4 if block else 3, 4, 3, padding=1), *([nn.Tanh()] if between else []), norm, nn.ReLU()]
    return nn.Sequential(*layers)


def counted(file):
    """Leaves a mark for each time that it is built."""
    with open(file, "a") as marks:
        marks.write("x")
    return small()


def with_ordinary_malloc():
    assert "MALLOC_TRIM_THRESHOLD_" not in os.environ
    return small()


def crashes():
    print("last words", flush=True)
    os.kill(os.getpid(), signal.SIGSEGV)


def exits():
    os._exit(0)


def hangs(file=None):
    """`file` gets the ids of this process, of its supervisor, and of a process that it starts."""
    if file:
        helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(3600)"])
        Path(f"{file}.part").write_text(f"{os.getpid()} {os.getppid()} {helper.pid}")
        os.rename(f"{file}.part", file)
    time.sleep(3600)


def hangs_once(file):
    return small() if Path(file).exists() else hangs(file)


def hoards():
    kept = torch.ones(250_000_000)
    time.sleep(3600)
    return kept


class Tail(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.body, self.function = small(), function

    def forward(self, x):
        return self.function(self.body(x))


def overflows():
    return Tail(lambda x: (x - 100).sqrt())


def unexportable():
    return Tail(lambda x: x * float(x.detach().numpy().max()))


def falls_back():
    return Tail(lambda x: x.renorm(2, 1, 0.5))
