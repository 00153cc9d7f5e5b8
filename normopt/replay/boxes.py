"""Let the Python code between a model's programs reach the kernels for torchvision's `nms` and `roi_align`.

A torch function mode would slow every other operator of that code. So the two get a kernel under the dispatch key just
above the CPU's, where autograd, autocast and tracers have had their turn. Any other caller is passed on to torchvision.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from normopt.kernels import Unsupported
from normopt.ops import backend
from normopt.ops.native import boxes

_KEY = torch._C.DispatchKey.BackendSelect
_libraries: list[torch.library.Library] = []  # whose kernels last as long as they do
_registering = threading.Lock()


def reroute(is_wanted: Callable[[], bool]) -> None:
    """From now on, if torchvision is loaded. `is_wanted` is asked at each call, on the caller's thread."""
    if _libraries or "torchvision.ops" not in sys.modules:
        return
    with _registering:
        if not _libraries:
            _libraries.append(library := torch.library.Library("torchvision", "IMPL"))
            for kernel in boxes.nms, boxes.roi_align:
                if packet := getattr(torch.ops.torchvision, kernel.__name__, None):  # its extension may be missing
                    choose = functools.partial(_choose, is_wanted, kernel, packet.default)
                    library.impl(kernel.__name__, choose, _KEY.name, with_keyset=True)


def _choose(is_wanted: Callable[[], bool], kernel: Callable[..., Any], operator: Any, keys: Any, *args: Any) -> Any:
    if is_wanted() and (kernels := backend.chosen_kernels()):
        with contextlib.suppress(Unsupported):
            return kernel(kernels, *args)
    return operator.redispatch(keys.remove(_KEY), *args)
