"""Call a model for a check: from the same state, under the same noise, and leaving no trace."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from normopt import trees
from normopt.graph.calls import Inputs, arguments, invoke
from normopt.graph.modules import seeded
from normopt.graph.state import unchanged
from normopt.ops import seals

Call = Callable[..., Any]  # takes (model, *inputs)

_MAY_DROP_OUT = ("attention", "rnn", "lstm", "gru")  # torch tags these as random, whatever their dropout
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


@dataclass(frozen=True)
class Run:
    output: Any
    drew: bool  # random numbers, from a generator that could be seeded
    wrote: bool  # to the model's state, which has been put back since


class _SameNoise(TorchDispatchMode):
    """One seed gives other numbers in another dtype, layout or device. So each draw is made in one form, and cast."""

    lets_kernels_run = True  # none of them draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        draws = torch.Tag.nondeterministic_seeded in func.tags and not any(w in func.name() for w in _MAY_DROP_OUT)
        if (
            not draws
            or "out" in kwargs
            or getattr(kwargs.get("generator"), "device", torch.device("cpu")).type != "cpu"
        ):
            return func(*args, **kwargs)
        first = next(iter(trees.tensors(args)), None)
        dtype = kwargs.get("dtype") or (torch.get_default_dtype() if first is None else first.dtype)
        device = kwargs.get("device") or ("cpu" if first is None else first.device)
        takes = {argument.name for argument in func._schema.arguments}
        if (
            "dtype" in takes
            and dtype.is_floating_point
            and not func.name().startswith(("aten::randint", "aten::randp"))
        ):
            kwargs["dtype"] = torch.float64
        if "device" in takes:
            kwargs["device"] = torch.device("cpu")
        kwargs.pop("memory_format", None)
        drawn = func(*trees.map_tensors(_canonical, tuple(args)), **kwargs)
        if first is not None and func.overloadpacket.__name__.endswith("_"):
            return first.copy_(drawn)
        return trees.map_tensors(lambda y: y.to(device, dtype if y.is_floating_point() else y.dtype), drawn)


def _canonical(x: Tensor) -> Tensor:
    return x.to("cpu", torch.float64 if x.is_floating_point() else x.dtype).contiguous()


@contextlib.contextmanager
def all_seeded(seed: int) -> Iterator[None]:
    """As `seeded`, for Python's and NumPy's generators too."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        with seeded(seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _random_state() -> list[Any]:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy: Any = np.random.get_state()
    torchs = [state.cpu().numpy().tobytes() for state in (torch.get_rng_state(), *gpus)]
    return [*torchs, random.getstate(), numpy[1].tobytes(), numpy[2:]]


def run_once(model: Any, inputs: Inputs, dtype: torch.dtype | None = None, call: Call = invoke, seed: int = 0) -> Run:
    """With the noise that this seed gives to this form of the model."""
    owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
    generators = [x for x in arguments(inputs) if isinstance(x, torch.Generator)]
    with torch.no_grad(), all_seeded(seed), unchanged(owner, *generators) as touched:
        before = _random_state()
        output = call(model, *trees.fresh(inputs, dtype))
        drew = _random_state() != before
        copies = {id(y): seals.copy(y) for y in trees.tensors(output)}
    if any(isinstance(x, Tensor) for x in touched):  # the output may be one of those, which have been put back
        output = trees.map_tensors(lambda y: copies.get(id(y), y), output)
    own = [x for x in touched if isinstance(x, _GENERATORS)]
    return Run(output, drew or bool(own), len(touched) > len(own))


def observe(model: Any, inputs: Inputs, dtype: torch.dtype | None = None, call: Call = invoke) -> Run:
    """With the noise that every form of the model gets. Only a model that draws any pays for that."""

    def under_same_noise(*args: Any) -> Any:
        with _SameNoise():
            return call(*args)

    first = run_once(model, inputs, dtype, call)
    return run_once(model, inputs, dtype, under_same_noise) if first.drew else first


def run(model: Any, inputs: Inputs, dtype: torch.dtype | None = None, call: Call = invoke) -> Any:
    """The output for a copy of the inputs, without gradients."""
    return observe(model, inputs, dtype, call).output
