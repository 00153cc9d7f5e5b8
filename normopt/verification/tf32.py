"""Make float32 mean float32 on a GPU."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN rounds float32 to 10 bits of mantissa, and that error of 1e-3 would hide a wrong rewrite.

    torch has two sets of switches, and an old one raises when it is read after a new one has been set otherwise.
    So this sets both where it can read both, and puts back all that it found.
    """
    if not torch.cuda.is_initialized():  # nothing is on a GPU
        yield
        return
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
    with contextlib.ExitStack() as undo:
        for switch in switches:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # torch 2.9 deprecates it
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        with contextlib.suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
