"""A `.normopt` file as a function on numpy arrays."""

import functools
import json
import numbers
import os
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from normopt_runtime import kernels
from normopt_runtime.errors import BadFile
from normopt_runtime.interface import Interface, TensorSpec
from normopt_runtime.program import Layout

_KEPT_BINDINGS = 64
_MOST_THREADS = 4096


def load(path: str | os.PathLike[str], threads: int | None = None) -> "Model":
    """Opens a `.normopt` file, or a bundle's folder that holds one. Raises `BadFile`.

    A call uses `threads` threads: by default, one for each core that this process may use.
    """
    if threads is not None and not (isinstance(threads, numbers.Integral) and 1 <= int(threads) <= _MOST_THREADS):
        raise ValueError(f"threads must be None or an integer from 1 to {_MOST_THREADS}, not {threads!r}")
    build = kernels.load(os.environ.get("NORMOPT_INSTRUCTION_SET") or None)
    try:
        return Model(build, os.fsencode(path), int(threads or 0))
    except MemoryError:
        raise MemoryError(f"there is not enough memory to load {os.fsdecode(path)}") from None


class Model:
    """Takes arrays by position or by name, and returns new ones in the model's own structure. `load` makes one.

    Several threads may call it at once. It no longer needs its file.
    """

    def __init__(self, build: ModuleType, path: bytes, threads: int) -> None:
        self._build = build
        native, file, threads, inputs, outputs, text = build.load_model(path, threads)
        try:
            interface = json.loads(text)
            self._interface = Interface(file, inputs, outputs, interface.get("structure"))
            metadata = interface.get("metadata") or {}
            self.labels: list[str] | None = _optional(metadata, "labels", list)
            self.preprocessing: dict[str, Any] | None = _optional(metadata, "preprocessing", dict)
            self.source: dict[str, Any] | None = _optional(metadata, "source", dict)
        except (ValueError, RecursionError) as error:
            raise BadFile(f"{file} is malformed: {error!s:.400}. Convert the model again.") from None
        self.path: str = file
        self.threads: int = threads
        self.inputs: tuple[TensorSpec, ...] = self._interface.inputs
        self.outputs: tuple[TensorSpec, ...] = self._interface.outputs
        # Not of a method: with a cycle, a dropped model's memory would wait for the collector.
        self._call_for = functools.lru_cache(_KEPT_BINDINGS)(functools.partial(_Call, build, native))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._interface.arrays(args, kwargs)
        try:
            return self._interface.assemble(self._call_for(tuple([x.shape for x in arrays])).run(arrays, self.threads))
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

    def __init__(self, build: ModuleType, model: object, shapes: tuple[tuple[int, ...], ...]) -> None:
        binding, external, inputs, outputs, _ = build.bind_model(model, shapes, False)
        self._run = functools.partial(build.run_model, model, binding)
        self._dtypes = [np.dtype(x.dtype) for x in map(Layout._make, inputs)]
        self._output_bytes = external[len(shapes) :]
        self._outputs = []
        for y in map(Layout._make, outputs):
            dtype = np.dtype(y.dtype)
            offset, strides = y.offset * dtype.itemsize * all(y.shape), [step * dtype.itemsize for step in y.strides]
            self._outputs.append((y.shape, dtype, y.buffer, offset, strides))

    def run(self, arrays: list[np.ndarray], threads: int) -> list[np.ndarray]:
        buffers = [
            x if x.dtype == dtype and x.flags.c_contiguous and x.flags.aligned else x.astype(dtype, "C")
            for x, dtype in zip(arrays, self._dtypes, strict=True)
        ]
        buffers += [np.empty(size, np.uint8) for size in self._output_bytes]
        self._run(buffers, threads)
        return [np.ndarray(shape, dtype, buffers[i], offset, steps) for shape, dtype, i, offset, steps in self._outputs]


def _optional(metadata: dict[str, Any], key: str, kind: type) -> Any:
    value = metadata.get(key)
    if value is not None and type(value) is not kind:
        raise ValueError(f"{key!r} is no {kind.__name__}")
    return value
