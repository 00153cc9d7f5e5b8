"""Plans for the CPU: a compiled program, bound to one shape, on the runtime that also runs native files."""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import normopt_runtime.program as runtime
from normopt.compiler.opening import Compiled, attempts, compiled
from normopt.compiler.program import plain_weight
from normopt.compiler.recording import Recording
from normopt.compiler.sizes import evaluated
from normopt.compiler.steps.convolution import Filter
from normopt.compiler.views import View
from normopt.host.progress import log
from normopt.kernels import Unsupported
from normopt.ops import backend, seals
from normopt.ops.native import memory
from normopt.ops.native.narrow import NarrowConvolver, choose_dot


class _AllButNarrow:
    def __contains__(self, kernel: object) -> bool:
        return not isinstance(kernel, NarrowConvolver)


@dataclass(frozen=True)
class CpuPlanner:
    winograd: bool = True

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
        first = [{n: name for n, name in own.items() if not n} for own in every]
        choices = every, first, [{}] * len(inputs)
        for names, found in zip(choices, attempts(call, inputs, choices, winograd=self.winograd), strict=True):
            if isinstance(found, Exception):
                log.debug("These sizes cannot stay open: %s", names, exc_info=found)
            elif not found.repeats_itself():
                break
        else:
            names, found = choices[-1], compiled(recording, self.winograd)
        places = [(i, n) for i, own in enumerate(names) for n in own]
        return CpuPlan(CpuProgram(backend.chosen_kernels(), found, places, inputs), inputs)


@dataclass(eq=False)
class _Packed:
    filter: Any


_packs: "weakref.WeakValueDictionary[Hashable, _Packed]" = weakref.WeakValueDictionary()


def _packed(kernels: ModuleType, description: dict[str, Any], filter: Filter) -> _Packed:
    """One for all the programs that have this weight."""
    dot = filter.weight.dtype is torch.float32 or choose_dot(kernels, filter.weight.dtype)
    key = kernels, dot, seals.contents(filter.weight), filter.stride, filter.dilation, filter.groups
    if (found := _packs.get(key)) is None:
        weight = plain_weight(filter)
        found = _packs[key] = _Packed(runtime.pack(kernels, description, _bytes(weight), torch.get_num_threads()))
    return found


def _bytes(x: Tensor) -> Any:
    """Of a dense tensor, which must be kept. NumPy's view would make it copy memory that it shares."""
    return (ctypes.c_char * x.nbytes).from_address(seals.address(x))


class CpuProgram:
    """`places` has the input and the axis that gives each of the program's sizes."""

    def __init__(self, kernels: Any, found: Compiled, places: Sequence[tuple[int, int]], inputs: list[Tensor]) -> None:
        program, recording = found.program(), found.recording
        self.kernels, self.places, self.axes = kernels, places, list(recording.axes.sizes)
        self.is_open, self.assemble = bool(recording.axes.open()), recording.assemble
        self.kinds = [type(step).__name__ for step in found.steps[1:-1]]
        self.texts = [str(step) for step in found.steps[1:-1]]
        self.tolerance, self.callbacks = max(step.tolerance for step in found.steps), program.callbacks
        # Those of a view, which has a place among the program's outputs; or a constant.
        pairs = zip(found.outputs, recording.outputs, recording.strides, strict=True)
        self.outputs = [x if isinstance(x, Tensor) else own if x.axes == old.axes else None for x, old, own in pairs]  # type: ignore[union-attr]
        self._kept = program.constants, {
            name: _packed(kernels, program.table["filters"][name], filter) for name, filter in program.filters.items()
        }  # fmt: skip
        constants = {name: _bytes(x) for name, x in program.constants.items()}
        filters = {name: packed.filter for name, packed in self._kept[1].items()}
        self.native = runtime.Program(kernels, program.table, constants, filters)
        self.dtypes = [[x.dtype for x in (*step.reads, *step.op.outputs)] for step in self.callbacks]
        memory.keepers.add(self)

    def release(self) -> None:
        self.native.release()


class CpuPlan:
    def __init__(self, program: CpuProgram, inputs: list[Tensor]) -> None:
        self.program, self.tolerance, self.is_open = program, program.tolerance, program.is_open
        self.sizes = tuple([inputs[i].shape[n] for i, n in program.places])
        self._binding = binding = program.native.bind(self.sizes)
        self._by_name = dict(zip(program.axes, self.sizes, strict=True))
        self._strides = []  # for each input that has to be copied
        for x, (*_, shape, strides) in zip(inputs, binding.inputs, strict=True):
            if tuple(shape) != x.shape:
                raise runtime.Refused("the program is for another shape")
            fits = all(size == 1 or a == b for size, a, b in zip(shape, strides, x.stride(), strict=True))
            self._strides.append(None if fits else strides)
        bound = iter(binding.outputs)
        self._outputs: list[Any] = []
        for own in program.outputs:
            if not isinstance(own, Tensor):
                place, dtype, offset, shape, strides = next(bound)
                strides = strides if own is None else [evaluated(stride, self._by_name) for stride in own]
                own = place - len(inputs), getattr(torch, dtype), offset, tuple(shape), tuple(strides)  # type: ignore[assignment]
            self._outputs.append(own)
        self._blocks = [self._block(n, size) for n, size in enumerate(binding.external[len(inputs) :])]

    def _block(self, place: int, size: int) -> tuple[Any, ...]:
        """How to allocate an output's buffer: as that output, if it is the only one there and fills it."""
        users = [x for x in self._outputs if type(x) is tuple and x[0] == place]
        _, dtype, offset, shape, strides = users[0]
        whole = View.strided(None, offset, shape, strides, dtype)  # type: ignore[arg-type]
        if (
            len(users) == 1
            and whole.elements * dtype.itemsize == size
            and all(whole.axes[n] == () or strides[n] for n in range(len(shape)))
        ):
            return shape, strides, dtype, True
        return (size // dtype.itemsize,), (1,), dtype, False

    def resized(self, inputs: list[Tensor]) -> "CpuPlan | None":
        try:
            return CpuPlan(self.program, inputs)
        except runtime.Refused:
            return None

    def __call__(self, inputs: list[Tensor], seconds: list[float] | None = None) -> Any:
        """If `seconds` is given, each step's time is added to it."""
        program = self.program
        inputs = [
            x if strides is None else x.new_empty_strided(x.shape, strides).copy_(x)
            for x, strides in zip(inputs, self._strides, strict=True)
        ]
        blocks = [memory.empty(program.kernels, shape, strides, dtype) for shape, strides, dtype, _ in self._blocks]
        addresses = (*map(seals.address, inputs), *map(Tensor.data_ptr, blocks))
        try:
            times = self._binding.run(addresses, torch.get_num_threads(), self._call_back, seconds is not None)
        except runtime.Declined as error:
            raise Unsupported(str(error)) from None
        if seconds is not None:
            seconds += times
        return program.assemble(
            [x.clone() if isinstance(x, Tensor) else self._result(blocks, *x) for x in self._outputs]
        )

    def _result(self, blocks: list[Tensor], place: int, dtype: torch.dtype, *geometry: Any) -> Tensor:
        """No view, in autograd's eyes, although outputs that share memory go on doing so."""
        block = blocks[place]
        return (
            block
            if self._blocks[place][3]
            else block.new_empty(0, dtype=dtype).set_(block.untyped_storage(), *geometry)
        )

    def _call_back(self, number: int, operands: Sequence[tuple[int, Any, Any]]) -> None:
        tensors = [_tensor(dtype, *x) for dtype, x in zip(self.program.dtypes[number], operands, strict=True)]
        self.program.callbacks[number].run(tensors, self._by_name)


def _tensor(dtype: torch.dtype, address: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
