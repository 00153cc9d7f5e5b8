"""Record a model without its heavy arithmetic. A trace holds no activations, so it comes out the same."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.graph.dataflow import Trace, Value
from normopt.graph.modules import user_hooks

_HEAVY = {
    torch.conv1d, torch.conv2d, torch.conv3d, torch.conv_transpose2d, torch.matmul, Tensor.matmul, Tensor.__matmul__,
    nn.functional.linear, nn.functional.scaled_dot_product_attention, nn.functional.max_pool2d,
}  # fmt: skip
_PLAIN = Tensor, nn.Parameter


class _Seen(BaseException):
    """Stops a model that is about to act on the zeros, as a loop might for ever."""


def is_blind(trace: Trace) -> bool:
    """Whether nothing but torch's own operators has seen the values of its activations, and no shape follows them."""
    frames = [frame for frame in (*trace.frames, trace.caller) if frame]
    return not any(frame.branch or user_hooks(frame.module) for frame in frames) and not any(
        op.name == "hidden" or isinstance(op.function, torch._ops.OpOverloadPacket | torch._ops.OpOverload)
        or any(value.ragged or value.stored or _overwrites_state(value) for value in op.outputs)
        for op in trace.ops
    )  # fmt: skip


def _overwrites_state(value: Value) -> bool:
    """As `self.average.data.add_(x)` does."""
    return value.earlier is not None and value.earlier.constant and bool(value.earlier.homes())


class Sketch:
    """Knows the layout of each heavy operator's result. While it is `trusted`, it gives zeros so laid out."""

    def __init__(self, trusted: bool = False) -> None:
        self.trusted = trusted
        self._layouts: dict[Hashable, tuple[Any, ...]] = {}
        self._on_constants: set[Hashable] = set()

    def attempt(self, record: Callable[[], Trace]) -> Trace:
        """Again with real values if any code saw the zeros, or failed on them, as one that computes an index may."""
        if trusted := self.trusted:
            with contextlib.suppress(Exception, _Seen):
                if is_blind(trace := record()) and self.trusted:
                    return trace
        self.trusted = False
        try:
            return record()
        except Exception:  # so the zeros were not at fault
            self.trusted = trusted
            raise

    def values_matter(self) -> None:
        """Give up the recording on zeros, also if a bare `except` lets the model go on."""
        if self.trusted:
            self.trusted = False
            raise _Seen

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An operator on activations."""
        if (key := _key(function, args, kwargs)) is None:
            return function(*args, **kwargs)
        if self.trusted and key not in self._layouts and function is torch.conv2d and _is_plain(args, kwargs):
            empty = function(args[0][:0], *args[1:])
            self._layouts[key] = _layout(empty.new_empty(len(args[0]), *empty.shape[1:]))
        if self.trusted and key in self._layouts:
            return self._zeros(key)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.layout is torch.strided:
            self._layouts[key] = _layout(result)
        return result

    def compute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An operator on constants, whose values a pass or the model may go by."""
        self._on_constants.add(_key(function, args, kwargs))
        return function(*args, **kwargs)

    def repeat(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An operator of a call that has been recorded, and was blind."""
        key = _key(function, args, kwargs)
        is_spared = key in self._layouts and key not in self._on_constants
        return self._zeros(key) if is_spared else function(*args, **kwargs)

    def _zeros(self, key: Hashable) -> Tensor:
        shape, strides, dtype, device = self._layouts[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()


class Sketching(TorchFunctionMode):
    """For running the recorded calls once more, outside a recording."""

    def __init__(self, sketch: Sketch) -> None:
        super().__init__()
        self._sketch = sketch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._sketch.repeat(func, args, kwargs or {})


def _key(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """All that the layout of a heavy operator's result depends on. None for any other operator."""
    heavy = function in _HEAVY and "out" not in kwargs and not torch._C._is_any_autocast_enabled()
    if not heavy or any(type(x) not in _PLAIN or x.is_nested for x in trees.tensors((args, kwargs))):
        return None
    return function, repr(trees.map_tensors(_layout, (args, kwargs)))


def _is_plain(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a convolution's result is contiguous, whichever library computes it. An empty batch gives its shape."""
    return (
        not kwargs
        and args[0].dim() == 4
        and all(
            x.is_cpu and _layout(x)[1:3] == (torch.empty(x.shape, device="meta").stride(), args[0].dtype)
            for x in trees.tensors(args)
        )
    )


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride() if x.layout is torch.strided else x.layout, x.dtype, x.device
