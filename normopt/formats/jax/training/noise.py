"""Every random operator as a function of uniform numbers, which the program draws from its key.

The capture decomposes by this table. The check runs the original by it, on the numbers that the program will draw.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from normopt import trees
from normopt.errors import ExportError
from normopt.formats.jax.training.autograd import marks

Uniform = Callable[[Sequence[int]], Tensor]  # of a shape: multiples of 2**-23, from 0 up to but not including 1
_HALF_STEP = 2.0**-24
_MOST_INTEGERS = 2**16  # beyond that, some would come up visibly more often than others


def _gaussian(uniform: Uniform, shape: Sequence[int]) -> Tensor:
    return math.sqrt(2) * torch.erfinv(2 * (uniform(shape) + _HALF_STEP) - 1)


def _normal(uniform: Uniform, mean: Any, std: Any = 1.0, size: Any = None) -> Tensor:
    """torch passes no gradient back through this draw."""
    given = trees.tensors((mean, std))
    y = mean + std * _gaussian(uniform, torch.broadcast_shapes(*(x.shape for x in given)) if size is None else size)
    return marks.stop_gradient(y) if uniform is _primitive else y


def _bernoulli(uniform: Uniform, x: Tensor, p: Any = None) -> Tensor:
    return uniform(x.shape) < (x if p is None else p)


def _integers(uniform: Uniform, shape: Sequence[int], *bounds: int) -> Tensor:
    low, high = (0, *bounds)[-2:]
    if isinstance(high - low, int) and high - low > _MOST_INTEGERS:
        raise ExportError(f"randint is asked for more than {_MOST_INTEGERS} different values; draw from fewer")
    return ((uniform(shape) * (high - low)).long() + low).clamp(max=high - 1)


# By the operator's name, less any ending for its in-place or functional form.
_FORMULAS: dict[str, Any] = {
    "rand": lambda uniform, size: uniform(size),
    "rand_like": lambda uniform, x: uniform(x.shape),
    "uniform": lambda uniform, x, low=0.0, high=1.0: low + (high - low) * uniform(x.shape),
    "bernoulli": _bernoulli,
    "randn": _gaussian,
    "randn_like": lambda uniform, x: _gaussian(uniform, x.shape),
    "normal": _normal,
    "normal_functional": lambda uniform, x, mean=0.0, std=1.0: mean + std * _gaussian(uniform, x.shape),
    "exponential": lambda uniform, x, rate=1.0: -torch.log(uniform(x.shape) + _HALF_STEP) / rate,
    "randint": lambda uniform, *args: _integers(uniform, args[-1], *args[:-1]),
    "randint_like": lambda uniform, x, *bounds: _integers(uniform, x.shape, *bounds),
    "randperm": lambda uniform, count: uniform([count]).sort(stable=True).indices,
}


def _formula(operator: Any) -> Callable[..., Tensor] | None:
    name = operator.overloadpacket.__name__
    return _FORMULAS.get("normal_functional" if name == "normal_" else name.removesuffix("_"))


def _draw(operator: Any, uniform: Uniform, *args: Any, dtype: Any = None, generator: Any = None, **_: Any) -> Tensor:
    if generator is not None:
        raise ExportError("forward draws from a torch.Generator of its own; leave out generator=")
    formula, name = _formula(operator), operator.overloadpacket.__name__
    assert formula
    if operator is torch.ops.aten.bernoulli_.float and len(args) == 1:
        args = (*args, 0.5)
    like = next(iter(trees.tensors(args)), None)
    default = torch.int64 if name in ("randint", "randperm") else torch.get_default_dtype()
    return formula(uniform, *args).to(dtype or (default if like is None else like.dtype))


def _primitive(shape: Sequence[int]) -> Tensor:
    return torch.ops.normopt_noise.uniform(shape)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p in (0, 1):  # torch draws nothing for these
        kept = torch.full_like(x, train is False or p == 0, dtype=torch.bool)
        return x * kept, kept
    kept = _primitive(x.shape) < 1 - p
    return x * kept / (1 - p), kept


def _rrelu(
    uniform: Uniform, x: Tensor, _: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, *rest: Any
) -> tuple[Tensor, Tensor]:
    """With the slopes, which torch's backward pass reads."""
    slopes = low + (high - low) * uniform(x.shape) if training else torch.full_like(x, (low + high) / 2)
    slopes = torch.where(x > 0, 1, slopes).to(x.dtype)
    return x * slopes, slopes


_library = torch.library.Library("normopt_noise", "DEF")
_library.define("uniform(SymInt[] size) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("uniform", lambda size: torch.rand(size, dtype=torch.float32), "CompositeExplicitAutograd")
torch.library.register_fake("normopt_noise::uniform", lambda size: torch.empty(size, dtype=torch.float32), lib=_library)
fx.node.has_side_effect(torch.ops.normopt_noise.uniform.default)  # a draw that nothing reads still has its number


def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    packets = [getattr(aten, name) for name in _FORMULAS]
    operators = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    pure = [operator for operator in operators if not operator._schema.is_mutable]
    table = {operator: functools.partial(_draw, operator, _primitive) for operator in pure}
    rrelu = functools.partial(_rrelu, _primitive)
    return {**table, aten.rrelu_with_noise_functional.default: rrelu, aten.native_dropout.default: _dropout}


class Drawing(TorchDispatchMode):
    """Gives the model's nth draw `numbers(n, shape)`, in this dtype."""

    def __init__(self, numbers: Callable[[int, Sequence[int]], Tensor], dtype: torch.dtype) -> None:
        super().__init__()
        self._numbers, self._dtype = numbers, torch.promote_types(dtype, torch.float32)
        self._draws: dict[int, int] = {}

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        # A draw is known by the state of torch's generator, which a checkpoint rewinds to get the same masks again.
        number = self._draws.setdefault(int(torch.randint(2**62, ())), len(self._draws))
        return self._numbers(number, shape).to(self._dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (torch.ops.aten.rrelu_with_noise, torch.ops.aten.rrelu_with_noise_):
            y, slopes = _rrelu(self._uniform, *args)
            args[1].copy_(slopes)
            return args[0].copy_(y) if func.overloadpacket.__name__.endswith("_") else y
        if func.namespace != "aten" or not _formula(func):
            return func(*args, **(kwargs or {}))
        drawn = _draw(func, self._uniform, *args, **(kwargs or {}))
        return args[0].copy_(drawn) if func._schema.is_mutable else drawn
