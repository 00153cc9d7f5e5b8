"""Plans for the CPU: a compiled program, bound to one shape, on the runtime that also runs native files."""

import collections
import ctypes
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import normopt_runtime.program as runtime
from normopt.compiler.opening import Compiled, Fold, Names, attempts, compiled
from normopt.compiler.program import plain_weight
from normopt.compiler.recording import Recording, arguments_of
from normopt.compiler.sizes import Size, value
from normopt.compiler.steps.convolution import Filter, Layer
from normopt.compiler.views import View
from normopt.host.progress import log
from normopt.kernels import Unsupported
from normopt.ops import backend, seals
from normopt.ops.native import memory
from normopt.ops.native.narrow import NarrowConvolver, choose_microkernel

# Ways to shrink an axis. A model may need its sides to be multiples of its stride.
_SMALLER: tuple[Callable[[int], int], ...] = lambda n: n // 2, lambda n: n // 64 * 32 or n // 2


class _AllButNarrow:
    def __contains__(self, kernel: object) -> bool:
        return not isinstance(kernel, NarrowConvolver)


@dataclass(frozen=True)
class CpuPlanner:
    winograd: bool = True
    fold: Fold | None = None  # for a model whose layers no pass has folded

    spelt_out = _AllButNarrow()
    bakes_weights = opens = True

    def takes(self, x: Tensor) -> bool:
        return x.is_cpu

    def setting(self, x: Tensor) -> None:
        return None

    def why_not_now(self) -> None:
        return None

    def plan(self, recording: Recording, call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> "CpuPlan":
        """With every size open; or else the first of each input; or else as it was recorded."""
        every = [{n: f"{i}.{n}" for n, size in enumerate(x.shape) if size > 1 or not n} for i, x in enumerate(inputs)]
        first: Names = [{0: own[0]} if own else {} for own in every]
        choices: tuple[Names, ...] = every, first, [{}] * len(inputs)
        tried = attempts(call, inputs, choices, winograd=self.winograd, fold=self.fold)
        for names, found in zip(choices, tried, strict=True):
            if isinstance(found, Exception):
                log.debug("These sizes cannot stay open: %s", names, exc_info=found)
            elif not found.repeats_itself():
                break
        else:
            names, found = choices[-1], compiled(recording, self.winograd, fold=self.fold)
        places = [(i, n) for i, own in enumerate(names) for n in own]
        return CpuPlan(CpuProgram(backend.chosen_kernels(), found, places), inputs)


@dataclass(eq=False)
class _Packed:
    filter: Any


_packs: "weakref.WeakValueDictionary[Hashable, _Packed]" = weakref.WeakValueDictionary()


def _packed(kernels: ModuleType, description: dict[str, Any], filter: Filter) -> _Packed:
    """One for all the programs that have this weight."""
    microkernel = filter.weight.dtype is torch.float32 or choose_microkernel(kernels, filter.weight.dtype)
    key = kernels, microkernel, filter.key()
    if (found := _packs.get(key)) is None:
        weight = plain_weight(filter)
        found = _packs[key] = _Packed(runtime.pack(kernels, description, _bytes(weight), torch.get_num_threads()))
    return found


def _bytes(x: Tensor) -> Any:
    """Of a dense tensor, which must be kept. NumPy's view would make it copy memory that it shares."""
    return (ctypes.c_char * x.nbytes).from_address(seals.address(x))


class _Result(NamedTuple):
    """An output that the program writes."""

    strides: tuple[int, ...] | None  # as they were recorded; the program's only guess at those of an axis of size 1
    fills: bool  # whether it is the whole of its buffer, and the only output there


def _results(found: Compiled) -> list[_Result]:
    views = arguments_of(View, found.outputs)
    users, results = collections.Counter(view.buffer for view in views), []
    for x, old, own in zip(found.outputs, found.recording.outputs, found.recording.strides, strict=True):
        if isinstance(x, View):
            is_kept = isinstance(old, View) and x.axes == old.axes and not arguments_of(Size, own)
            results.append(_Result(tuple(map(value, own)) if is_kept else None, users[x.buffer] == 1 and x.covers()))
    return results


class CpuProgram:
    """`places` has the input and the axis that gives each of the program's sizes."""

    def __init__(self, kernels: Any, found: Compiled, places: Sequence[tuple[int, int]]) -> None:
        program, recording = found.program(), found.recording
        self.kernels, self.places, self.axes = kernels, places, list(recording.axes.sizes)
        self.open_places: list[tuple[int, int]] = [
            place for place, axis in zip(places, self.axes, strict=True) if axis in recording.axes.open()
        ]
        self.is_open, self.assemble = bool(self.open_places), recording.assemble
        self.kinds = [type(step).__name__ for step in found.steps[1:-1]]
        self.texts = [str(step) for step in found.steps[1:-1]]
        # The address of the weight that each step multiplies by.
        self.weights = [isinstance(step, Layer) and seals.address(step.filter.weight) for step in found.steps[1:-1]]
        self.tolerance, self.callbacks = max(step.tolerance for step in found.steps), program.callbacks
        self.results = _results(found)
        self.constant_results = {n: x for n, x in enumerate(found.outputs) if isinstance(x, Tensor)}
        packs = {name: _packed(kernels, program.table["filters"][name], x) for name, x in program.filters.items()}
        self._kept = program.constants, packs
        constants = {name: _bytes(x) for name, x in program.constants.items()}
        self.native = runtime.Program(kernels, program.table, constants, {name: x.filter for name, x in packs.items()})
        memory.keepers.add(self)

    def release(self) -> None:
        self.native.release()


class _Output(NamedTuple):
    """A result at one shape."""

    block: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    fills: bool

    def allocation(self, size: int) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
        """The shape, strides and dtype of its block, which has this many bytes."""
        if self.fills:
            return self.shape, self.strides, self.dtype
        return (-(-size // self.dtype.itemsize),), (1,), self.dtype

    def tensor(self, blocks: list[Tensor]) -> Tensor:
        """No view, in autograd's eyes, although outputs that share memory go on doing so."""
        block = blocks[self.block]
        if self.fills:
            return block
        return block.new_empty(0, dtype=self.dtype).set_(block.untyped_storage(), self.offset, self.shape, self.strides)


def _strides_to_copy_to(x: Tensor, layout: runtime.Layout) -> tuple[int, ...] | None:
    """None for an input that the program can read where it is."""
    if layout.shape != x.shape:
        raise runtime.Refused("the program is for another shape")
    along = zip(layout.shape, layout.strides, x.stride(), strict=True)
    return None if all(size == 1 or ours == theirs for size, ours, theirs in along) else layout.strides


class CpuPlan:
    """Raises Refused for inputs that the program does not hold for."""

    def __init__(self, program: CpuProgram, inputs: list[Tensor]) -> None:
        self.program, self.tolerance, self.is_open = program, program.tolerance, program.is_open
        self.sizes = tuple([inputs[i].shape[n] for i, n in program.places])
        self._binding = binding = program.native.bind(self.sizes)
        self._strides = [_strides_to_copy_to(x, layout) for x, layout in zip(inputs, binding.inputs, strict=True)]
        self._outputs = [
            _Output(x.buffer - len(inputs), getattr(torch, x.dtype), x.offset, x.shape, strides or x.strides, fills)
            for x, (strides, fills) in zip(binding.outputs, program.results, strict=True)
        ]
        users = {x.block: x for x in self._outputs}
        self._blocks = [users[n].allocation(size) for n, size in enumerate(binding.external[len(inputs) :])]

    def resized(self, inputs: list[Tensor]) -> "CpuPlan | None":
        try:
            return CpuPlan(self.program, inputs)
        except runtime.Refused:
            return None

    @property
    def tied(self) -> dict[tuple[int, int], int]:
        sizes = {(i, n): size for i, x in enumerate(self._binding.inputs) for n, size in enumerate(x.shape) if size > 1}
        return {place: size for place, size in sizes.items() if place not in self.program.open_places}

    def other_shapes(self, inputs: list[Tensor]) -> Iterator[list[list[int]]]:
        """Along every open axis, or else the batch. Each is smaller in all, so a check takes no more memory."""
        every = self.program.open_places
        choices: list[list[tuple[int, int]]] = [every, [(i, n) for i, n in every if not n]]
        for places, smaller in itertools.product(choices, _SMALLER):
            shapes = [list(x.shape) for x in inputs]
            for i, n in places:
                shapes[i][n] = smaller(shapes[i][n]) or 2
            if 0 < sum(map(math.prod, shapes)) < sum(x.numel() for x in inputs):
                yield shapes

    def __call__(self, inputs: list[Tensor], seconds: list[float] | None = None) -> Any:
        """If `seconds` is given, each step's time is added to it."""
        program = self.program
        inputs = [
            x if strides is None else x.new_empty_strided(x.shape, strides).copy_(x)
            for x, strides in zip(inputs, self._strides, strict=True)
        ]
        blocks = [memory.empty(program.kernels, *block) for block in self._blocks]
        addresses = (*map(seals.address, inputs), *map(Tensor.data_ptr, blocks))
        try:
            times = self._binding.run(addresses, torch.get_num_threads(), self._call_back, seconds is not None)
        except (runtime.Declined, runtime.Refused) as error:
            raise Unsupported(str(error)) from None
        if seconds is not None:
            seconds += times or ()
        results = [x.tensor(blocks) for x in self._outputs]
        for place, constant in program.constant_results.items():
            results.insert(place, constant.clone())
        return program.assemble(results)

    def _call_back(self, number: int, operands: Sequence[tuple[int, Any, Any]]) -> None:
        step = self.program.callbacks[number]
        tensors = [_tensor(view.dtype, *x) for view, x in zip(step.operands, operands, strict=True)]
        step.run(tensors, dict(zip(self.program.axes, self.sizes, strict=True)))


def _tensor(dtype: torch.dtype, address: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
