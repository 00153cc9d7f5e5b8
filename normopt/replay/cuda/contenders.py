"""The ways to run a fused step, and the trial that chooses among them."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from normopt.compiler.recording import Unplannable, map_arguments
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import Buffer, View
from normopt.errors import is_out_of_memory, summary
from normopt.host import launches
from normopt.kernels import Unsupported, require_cuda
from normopt.ops.trials import CUDNN, TORCH, TRITON, allowed_error, rounds_to_tf32
from normopt.replay.cuda import epilogues
from normopt.replay.cuda.memory import Memory
from normopt.replay.cuda.steps import Convolution, Fused, Maker, is_plain

Run = Callable[[Memory], None]


def contenders(step: Fused) -> dict[str, Run]:
    """By name, which starts with the maker's."""
    producer, epilogue = step.producer, step.epilogue
    if producer is None:
        return {TRITON: functools.partial(_pointwise, epilogue)}

    def then(make: Maker, rest: Pointwise, memory: Memory) -> None:
        if rest.is_copy and is_plain(rest.y) and rest.y.covers() and rest.y.is_contiguous():
            return memory.put(rest.y, make(memory))
        memory.put(producer.y, make(memory))
        _pointwise(rest, memory)
        memory.free([producer.y.buffer])

    def fused(launch: Callable[..., None], memory: Memory) -> None:
        launch(memory, epilogues.describe(epilogue, memory, producer.y))

    makers: dict[str, Maker] = {TORCH: lambda memory: producer.in_torch(memory.tensor), **producer.makers()}
    found: dict[str, Run] = {name: functools.partial(then, make, epilogue) for name, make in makers.items()}
    for name, make in producer.whole(epilogue).items():
        found[name] = functools.partial(then, make, Pointwise(producer.y, epilogue.y))
    return found | {name: functools.partial(fused, launch) for name, launch in producer.fusing().items()}


def _pointwise(step: Pointwise, memory: Memory) -> None:
    require_cuda().pointwise(epilogues.describe(step, memory))


def form_of(step: Fused) -> Hashable:
    """What is the same for the steps that can share a trial, as those of a model's repeated blocks."""
    buffers: dict[Buffer, int] = {}

    def form(view: View) -> Hashable:
        return buffers.setdefault(view.buffer, len(buffers)), view.offset % 16, *view[2:]

    fields = (
        [getattr(step.producer, field.name) for field in dataclasses.fields(step.producer)] if step.producer else []
    )
    return type(step.producer).__name__, map_arguments(form, View, (*fields, step.epilogue.formula, step.epilogue.y))


def choose(step: Fused, memory: Memory) -> str:
    """The fastest contender that is right on the values in `memory`, which it leaves as they are."""
    y = step.epilogue.y
    step = step.writing(y._replace(buffer=Buffer(y.buffer.size)))
    scratch, right, problem = [step.epilogue.y.buffer], {}, None

    def attempt(run: Run) -> None:
        memory.free(scratch)
        run(memory)

    expected, allowed = _standard(step, memory)
    for name, run in contenders(step).items():
        try:
            attempt(run)
            error = _error(epilogues.in_loops(step.epilogue, step.epilogue.y, memory), expected)
            if not error <= allowed:
                raise ArithmeticError(f"its result is off by {error:.1e} of its scale, and {allowed:.1e} is allowed")
            if name != CUDNN or _keeps_nan(step, memory):
                right[name] = functools.partial(attempt, run)
        except Unsupported:
            pass
        except Exception as error:  # Triton, its compilers, cuDNN and the driver each have their own kinds
            if is_out_of_memory(error):
                raise
            problem = summary(error)
            if type(error).__name__ != "OutOfResources":  # a tile for a larger GPU
                warnings.warn(f"The {name} kernel for {step} failed ({problem}), so it is not used.", stacklevel=1)
    if not right:
        raise Unplannable(f"no kernel serves {step} ({problem})")
    costs = launches.time_launches(right, memory.device) if len(right) > 1 else {}
    memory.free(scratch)
    return min(right, key=lambda name: costs[name].device) if costs else next(iter(right))


def _standard(step: Fused, memory: Memory) -> tuple[Tensor, float]:
    """The step's result from torch's operators in a wider dtype, and how far from that a kernel may be."""
    producer, epilogue, dtype = step.producer, step.epilogue, step.epilogue.y.dtype
    own, tf32 = 0.0, isinstance(producer, Convolution) and rounds_to_tf32(memory.device, not producer.linear)
    if producer:
        wide = View.new(producer.y.shape, torch.float64 if dtype is torch.float32 else torch.float32)
        formula = map_arguments(lambda view: wide if view == producer.y else view, View, epilogue.formula)
        epilogue = Pointwise(formula, epilogue.y)
        memory.tensor(wide).copy_(producer.in_torch(memory.tensor))
        rounded = epilogues.evaluate(epilogue, memory, torch.float32).to(dtype, copy=True)
        memory.tensor(wide).copy_(producer.in_torch(lambda view: memory.tensor(view).to(wide.dtype)))
    expected = epilogues.evaluate(epilogue, memory, torch.float64)
    # A formula can lose its digits in float32 itself, as a gate does that is nearly closed.
    lost = _error(epilogues.evaluate(epilogue, memory, torch.float32), expected)
    if producer:
        own = _error(rounded, expected)
        memory.free([wide.buffer])
    return expected, allowed_error(dtype, own, tf32) + (2 * lost if math.isfinite(lost) else 0)


def _error(actual: Tensor, expected: Tensor) -> float:
    """As a share of the largest finite value. Where torch gives an infinity or a NaN, a kernel must too."""
    rounded = expected.to(actual.dtype)
    alike = (actual == rounded) | (actual.isnan() & rounded.isnan())
    worst = (actual - expected).abs_().masked_fill_(alike, 0).nan_to_num_(math.inf, math.inf).max()
    return float(worst) / max(float(rounded.nan_to_num(0, 0, 0).abs_().max()), torch.finfo(actual.dtype).tiny)


def _keeps_nan(step: Fused, memory: Memory) -> bool:
    """Whether cuDNN's ReLU does."""
    assert step.producer is not None
    x = step.producer.x._replace(buffer=Buffer(step.producer.x.buffer.size))
    memory.tensor(View.new([x.buffer.size // x.dtype.itemsize], x.dtype)._replace(buffer=x.buffer)).fill_(math.nan)
    memory.free([step.epilogue.y.buffer])
    contenders(dataclasses.replace(step, producer=dataclasses.replace(step.producer, x=x)))[CUDNN](memory)
    memory.free([x.buffer])
    return bool(epilogues.in_loops(step.epilogue, step.epilogue.y, memory).isnan().any())
