"""A `.normopt` file as a function on numpy arrays."""

import functools
import math
import numbers
import os
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from normopt_runtime import container, kernels
from normopt_runtime.container import field
from normopt_runtime.errors import BadFile, Declined, Refused
from normopt_runtime.interface import Interface, Shapes, TensorSpec
from normopt_runtime.program import Binding

_KEPT_BINDINGS = 64
_MOST_THREADS = 4096


def load(path: str | os.PathLike[str], threads: int | None = None) -> "Model":
    """Opens a `.normopt` file, or a bundle's folder that holds one. Raises `BadFile`.

    A call uses `threads` threads: by default, one for each core that this process may use.
    """
    if threads is not None and not (isinstance(threads, numbers.Integral) and 1 <= int(threads) <= _MOST_THREADS):
        raise ValueError(f"threads must be None or an integer from 1 to {_MOST_THREADS}, not {threads!r}")
    build, file = kernels.load(os.environ.get("NORMOPT_INSTRUCTION_SET") or None), container.find(path)
    with open(file, "rb", buffering=0) as opened:
        try:
            return Model(build, file, opened.fileno(), int(threads or build.usable_cores()))
        except BadFile:
            raise
        except (ValueError, RecursionError) as error:
            raise _damaged(file, error) from None
        except MemoryError:
            raise MemoryError(f"there is not enough memory to load {file}") from None


class Model:
    """Takes arrays by position or by name, and returns new ones in the model's own structure. `load` makes one.

    Several threads may call it at once. It no longer needs its file.
    """

    def __init__(self, build: ModuleType, file: str, descriptor: int, threads: int) -> None:
        self._build = build
        table, interface, tensors = container.read(file, descriptor, build.checksum)
        program = build.load_program(table, tensors, descriptor, threads)
        self._interface = Interface(file, table, interface)
        # Not of a method: with a cycle, a dropped model's memory would wait for the collector.
        bind = functools.partial(_Call, build, file, program, self._interface)
        self._call_for = functools.lru_cache(_KEPT_BINDINGS)(bind)
        if not self._interface.axes:  # then all can be checked at once
            self._call_for(tuple(spec.shape for spec in self._interface.inputs))
        metadata = field(interface, "metadata", dict, {})

        self.path, self.threads = file, threads
        self.inputs: tuple[TensorSpec, ...] = self._interface.inputs
        self.outputs: tuple[TensorSpec, ...] = self._interface.outputs
        self.labels: list[str] | None = _optional(metadata, "labels", list)
        self.preprocessing: dict[str, Any] | None = _optional(metadata, "preprocessing", dict)
        self.source: dict[str, Any] | None = _optional(metadata, "source", dict)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._interface.arrays(args, kwargs)
        try:
            return self._interface.assemble(self._call_for(tuple([x.shape for x in arrays])).run(arrays, self.threads))
        except Declined as error:
            raise Declined(f"{self.path} cannot take these values: {error}. Check the input for NaNs.") from None
        except MemoryError:
            shapes = ", ".join(str(list(x.shape)) for x in arrays)
            raise MemoryError(f"there is not enough memory to run {self.path} on {shapes}") from None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<{self.path}: ({inputs}) -> ({outputs}), {self._build.INSTRUCTION_SET}, threads={self.threads}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a loaded model cannot be pickled or copied; call normopt_runtime.load in each process")

    def __del__(self) -> None:
        self._build.release_memory()  # the kernels' scratch space, which outlives a call


class _Call:
    """All about a call that depends on its shapes alone."""

    def __init__(self, build: ModuleType, file: str, program: object, interface: Interface, shapes: Shapes) -> None:
        sizes = interface.axis_sizes(shapes)
        given = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
        self._refusal = f"{file} does not hold for {given}. This fails: "
        try:
            self._binding = binding = Binding(build, program, list(sizes.values()), separate=False)
        except Refused as error:
            if not sizes:
                raise _damaged(file, error) from None
            raise Refused(f"{self._refusal}{error}") from None
        self._dtypes = [spec.dtype for spec in interface.inputs]
        for x, dtype, size in zip(binding.inputs, self._dtypes, binding.external, strict=False):
            strays = any(n > 1 and x.strides[i] != math.prod(x.shape[i + 1 :]) for i, n in enumerate(x.shape))
            if size != math.prod(x.shape) * dtype.itemsize or (size and (x.offset or strays)):
                raise _damaged(file, "an input is not dense")
        self._output_bytes = binding.external[len(shapes) :]
        self._outputs = []
        for y, (_, dtype, _) in zip(binding.outputs, interface.outputs, strict=True):
            offset, strides = y.offset * dtype.itemsize * all(y.shape), [step * dtype.itemsize for step in y.strides]
            self._outputs.append((y.shape, dtype, y.buffer, offset, strides))

    def run(self, arrays: list[np.ndarray], threads: int) -> list[np.ndarray]:
        buffers = [
            x if x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned else x.astype(dtype, "C")
            for x, dtype in zip(arrays, self._dtypes, strict=True)
        ]
        buffers += [np.empty(size, np.uint8) for size in self._output_bytes]
        try:
            self._binding.run(buffers, threads)
        except Refused as error:
            raise Refused(f"{self._refusal}{error}") from None
        return [np.ndarray(shape, dtype, buffers[i], offset, steps) for shape, dtype, i, offset, steps in self._outputs]


def _optional(metadata: dict[str, Any], key: str, kind: type) -> Any:
    return None if metadata.get(key) is None else field(metadata, key, kind)


def _damaged(file: str, reason: object) -> BadFile:
    return BadFile(f"{file} is damaged or malformed: {reason!s:.400}. Copy it again, or convert the model again.")
