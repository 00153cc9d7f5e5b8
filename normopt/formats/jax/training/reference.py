"""A training step of the original in torch, on the random numbers that the program draws."""

import contextlib
import dataclasses
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from normopt import trees
from normopt.errors import ExportError
from normopt.formats.jax.format import worker
from normopt.formats.jax.training.capturing import state_of
from normopt.formats.jax.training.noise import Drawing
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import cast, duplicate, seeded
from normopt.graph.profiling import code_by_module
from normopt.graph.reads import Codes, Reader, TooMuch
from normopt.graph.state import unchanged
from normopt.graph.watch import Watch
from normopt.host.autograd import own_backward
from normopt.verification.running import all_seeded

CHILD = "normopt.formats.jax.training.in_child"
_PLAIN_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_RARE_SEED = 0x5EED_CAFE  # which no model sets by itself


@dataclass(frozen=True)
class Outcome:
    output: Any  # in tuples, lists and dicts
    buffers: dict[str, Tensor]
    gradients: dict[str, Tensor]

    def tensors(self) -> dict[str, Tensor]:
        buffers = {f"buffer {name}": x for name, x in self.buffers.items()}
        gradients = {f"gradient of {name}": x for name, x in self.gradients.items()}
        return dict(trees.leaves(self.output)) | buffers | gradients


def key_of(seed: int) -> np.ndarray:
    return np.array([0, seed], np.uint32)


def drawing(seed: int, dtype: torch.dtype) -> Drawing:
    def numbers(number: int, shape: Sequence[int]) -> Tensor:
        return torch.tensor(worker.call(f"{CHILD}:uniform", key_of(seed), number, math.prod(shape))).reshape(shape)

    return Drawing(numbers, dtype)


def plain(output: Any) -> Any:
    return trees.plain(output, [name for name, leaf in trees.leaves(output) if isinstance(leaf, Tensor)])


def loss_weights(output: Any) -> Any:
    """The loss is the sum of each output times these."""
    with seeded():
        return trees.map_tensors(lambda y: torch.randn(y.shape, dtype=torch.float32).bfloat16().float(), output)


class _Float64(TorchDispatchMode):
    """Also where the model asks for float32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "dtype" in kwargs and kwargs["dtype"] is not None and kwargs["dtype"].is_floating_point:
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)


@contextlib.contextmanager
def _computing_in(dtype: torch.dtype) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if dtype == torch.float64:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
            stack.enter_context(_Float64())
        yield


def take_step(model: nn.Module, inputs: Inputs, seed: int, dtype: torch.dtype) -> Outcome:
    """On a copy. The buffers are those after the forward pass, which a checkpoint would move again."""
    with torch.inference_mode(False), torch.enable_grad(), seeded(), own_backward():
        model = duplicate(model)
        model = cast(model, dtype) if dtype == torch.float64 else model
        model.zero_grad()
        # A reentrant checkpoint passes nothing back to its parameters unless its input requires a gradient.
        inputs = trees.map_tensors(
            lambda x: x.requires_grad_().clone() if x.is_floating_point() else x, trees.fresh(inputs, dtype)
        )
        with _computing_in(dtype), drawing(seed, dtype) as draws:
            output = plain(invoke(model, *inputs))
        parameters, buffers = state_of(model)
        outcome = Outcome(trees.fresh(output), trees.fresh(buffers), {})
        pairs = zip(trees.tensors(output), trees.tensors(loss_weights(output)), strict=True)
        if terms := [(y * weight).real.sum() for y, weight in pairs if y.requires_grad]:
            with _computing_in(dtype), draws:
                torch.stack(terms).sum().backward()
    learnt = {name: x for name, x in parameters.items() if x.is_floating_point()}
    gradients = {name: torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for name, x in learnt.items()}
    return dataclasses.replace(outcome, gradients=gradients)


class _OneSeed(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and torch.initial_seed() != _RARE_SEED:
            raise ExportError(
                "forward sets torch's seed, and the program draws from its key alone; keep fixed noise in a buffer"
            )
        return func(*args, **(kwargs or {}))


def require_pure(model: nn.Module, inputs: Inputs) -> Any:
    """Raises for what a capture would freeze, or drop. Returns the output."""
    for path, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            raise ExportError(f"{path or 'the model'} has a backward hook; remove it, or use a torch.autograd.Function")
    parameters, buffers = state_of(model)
    if not any(x.requires_grad for x in parameters.values()):
        raise ExportError("no parameter requires a gradient; call model.requires_grad_() before converting")
    with torch.no_grad(), all_seeded(0), unchanged(model) as touched:
        start, stored = _outside_noise(), trees.fresh(buffers)

        def call(inputs: Inputs) -> Any:
            """From the same buffers, under the same noise."""
            for name, x in state_of(model)[1].items():
                x.copy_(stored[name])
            with seeded(_RARE_SEED), _OneSeed():
                return trees.fresh(plain(invoke(model, *trees.fresh(inputs))))

        def moved() -> dict[str, Tensor]:
            return {f"how it updates {name}": x.clone() for name, x in state_of(model)[1].items()}

        output = call(inputs)  # which may fill a cache
        if changed := _shapes(state_of(model)[1]).items() ^ _shapes(stored).items():
            raise ExportError(f"forward creates or resizes the buffer {min(changed)[0]}; do that in __init__")
        with unchanged(model) as changing:
            ran = code_by_module(model, lambda: call(inputs))
        codes = {code: scope for one in ran.values() for code, scope in one.codes.items()}
        shared = _shared_state(model, codes)
        before = _outside_state(model, changing) | dict(trees.leaves(output, "its own output")) | moved()
        with contextlib.suppress(Exception):
            call(trees.map_tensors(lambda x: 3 * x if x.is_floating_point() else x, inputs))
        after = dict(trees.leaves(call(inputs), "its own output")) | _outside_state(model, changing) | moved()
        changed_globals = [key[1] for key, x in _shared_state(model, codes).items() if shared.get(key, x) != x]
        drew = _outside_noise() != start
    if drew or any(isinstance(x, _PLAIN_GENERATORS) for x in touched):
        raise ExportError(
            "forward draws from Python's or NumPy's random numbers, which the program would hold as constants; "
            "draw with torch.rand, and choose with torch.where"
        )
    if names := [name for name, value in before.items() if not _same(value, after.get(name))] or changed_globals:
        raise ExportError(
            f"forward changes {names[0]} from one call to the next, and the program has no state but the "
            "state_dict's; keep what it remembers in a persistent buffer"
        )
    return output


def _shapes(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: tuple(x.shape) for name, x in tensors.items()}


def _outside_noise() -> Any:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:]


def _outside_state(model: nn.Module, changing: list[Any]) -> dict[str, Any]:
    """The numbers and tensors that the modules hold besides their state_dict, and the numbers in `changing`.

    That has the attributes of any helper object, such as a schedule, to which a call writes.
    """
    found, kept = {}, set(map(id, state_of(model)[1].values()))
    for path, module in model.named_modules():
        own = {name: x for name, x in vars(module).items() if name not in ("_parameters", "_buffers", "_modules")}
        own |= {name: x for name, x in module._buffers.items() if id(x) not in kept}
        for name, x in own.items():
            for place, leaf in trees.leaves(x, f"{path}.{name}".lstrip(".")):
                if isinstance(leaf, int | float | Tensor):
                    found[place] = leaf.clone() if isinstance(leaf, Tensor) else leaf
    numbers: dict[str, list[Any]] = {}
    for table in changing:
        for name, x in table.items() if isinstance(table, dict) else ():
            if isinstance(x, int | float | np.number):
                numbers.setdefault(str(name), []).append(x)
    return found | {name: x for name, x in numbers.items() if name not in found}


def _shared_state(model: nn.Module, codes: Codes) -> dict[tuple[int, str], Any]:
    """What this code can read outside the modules: globals, the attributes of classes, and what methods close over."""
    reader = Reader(Watch(), own=set(model.modules()))
    with contextlib.suppress(TooMuch, RecursionError):
        reader.add_codes(codes)
        for kind in dict.fromkeys(map(type, model.modules())):
            reader.read(kind)
    return reader.shared


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(torch.isclose(a, b.to(a), equal_nan=True).all())
    return repr(a) == repr(b)
