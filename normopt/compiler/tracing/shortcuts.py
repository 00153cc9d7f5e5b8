"""Stand-ins for torch's functions that fix a size before any operator is called, as in `F.avg_pool2d(x, x.shape[2:])`.

Each takes the function's arguments, and may return NotImplemented.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normopt.compiler.tracing.decompositions import as_tensor
from normopt.compiler.tracing.numbers import is_open
from normopt.compiler.tracing.tensors import Traced


def _global_pool(reduce: Any, x: Any = None, kernel_size: Any = None, *others: Any, **keywords: Any) -> Any:
    sides = list(kernel_size) if isinstance(kernel_size, Sequence) else [kernel_size] * 2
    if not isinstance(x, Traced) or x.dim() != 4 or not x.is_floating_point() or not any(map(is_open, sides)):
        return NotImplemented
    # With one window, the stride makes no difference. `F.max_pool2d` hands on its defaults.
    stride = others[0] if others else keywords.get("stride")
    plain = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False, "stride": stride}
    if others[1:] or stride not in (None, 1) or not all(plain.get(name, ...) == y for name, y in keywords.items()):
        return NotImplemented
    return reduce(x, (2, 3), True) if sides == list(x.shape[2:]) else NotImplemented


def _affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Any:
    """torch's own would ask which of the sizes is the least."""
    if not any(map(is_open, size)) or len(size) not in (4, 5) or not theta.is_floating_point():
        return NotImplemented
    return torch.affine_grid_generator(theta, size, bool(align_corners))


def _linspace(
    start: Any = 0, end: Any = 0, steps: Any = 0, dtype: Any = None, device: Any = None, **others: Any
) -> Any:
    """From the nearer end, as torch does it."""
    dtype, numbers = dtype or torch.get_default_dtype(), (start, end, steps)
    if others or not _are_open(numbers, dtype, device) or dtype not in (torch.float32, torch.float64) or steps < 1:
        return NotImplemented
    first, last, gaps, half = (_stacked(x, dtype) for x in (start, end, steps - 1, steps // 2))
    step, places = (last - first) / gaps.clamp_min(1), torch.arange(steps, dtype=dtype, device=device)
    sides = torch.addcmul(first, places, step), torch.addcmul(last, places - gaps, step)
    return torch.where(places < half.clamp_min(1), *sides)


def _are_open(numbers: Sequence[Any], dtype: Any, device: Any) -> bool:
    """Whether some are, and `_stacked` takes them all. It divides in float32."""
    kinds = int, float, torch.SymInt, *[torch.SymFloat] * (dtype is torch.float32)
    return any(map(is_open, numbers)) and all(type(x) in kinds for x in numbers) and str(device or "cpu") == "cpu"


def _stacked(data: Any, dtype: torch.dtype) -> Any:
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(part, dtype) for part in data])
    return as_tensor(data).to(dtype) if is_open(data) else torch.tensor(data, dtype=dtype, device="cpu")


def _assign_size(x: Tensor, index: Any, value: Any) -> Any:
    """As in `shapes[level, 0] = height`."""
    if x.dtype not in (torch.float32, torch.int64) or not _are_open([value], x.dtype, x.device):
        return NotImplemented
    x[index] = _stacked(value, x.dtype)
    return None


def _leaves(data: Any) -> list[Any]:
    return [leaf for part in data for leaf in _leaves(part)] if isinstance(data, list | tuple) else [data]


def _tensor_of_sizes(data: Any = None, dtype: Any = None, device: Any = None, **others: Any) -> Any:
    """As in `torch.tensor([width, height])`."""
    numbers = _leaves(data) if isinstance(data, list | tuple | torch.SymInt | torch.SymFloat) else []
    has_floats = any(type(x) in (float, torch.SymFloat) for x in numbers)
    dtype = dtype or (torch.get_default_dtype() if has_floats else torch.int64)
    return _stacked(data, dtype) if not others and _are_open(numbers, dtype, device) else NotImplemented


SHORTCUTS: dict[Any, Callable[..., Any]] = {
    torch.tensor: _tensor_of_sizes,
    torch.as_tensor: _tensor_of_sizes,
    Tensor.new_tensor: lambda x, data, dtype=None, **others: _tensor_of_sizes(data, dtype or x.dtype, **others),
    Tensor.__setitem__: _assign_size,
    torch.linspace: _linspace,
    F.affine_grid: _affine_grid,
    F.avg_pool2d: functools.partial(_global_pool, torch.mean),
    F.max_pool2d: functools.partial(_global_pool, torch.amax),
}
