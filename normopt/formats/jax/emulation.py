"""What a TPU's matrix unit does to float32 by default: it rounds the operands to bfloat16, and sums in float32."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_OPERANDS = {
    getattr(torch.ops.aten, name).default: positions
    for names, positions in (("convolution mm bmm mv dot", (0, 1)), ("addmm baddbmm addbmm addmv", (1, 2)))
    for name in names.split()
}


class _Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _OPERANDS.get(func, ())
        args = [x.bfloat16().float() if n in operands and x.dtype == torch.float32 else x for n, x in enumerate(args)]
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def bfloat16_products() -> Iterator[None]:
    """torch's fused attention and LSTM would hide their products, so they are off."""
    onednn: Any = torch.backends.mkldnn
    with contextlib.ExitStack() as undo, sdpa_kernel(SDPBackend.MATH), BaseTorchFunctionMode(), _Rounding():
        undo.callback(setattr, onednn, "enabled", onednn.enabled)
        onednn.enabled = False
        yield
