"""Triton's interpreter, made strict about memory and quicker."""

import dataclasses

import numpy
import torch
from torch.utils._pytree import tree_leaves

from normopt.ops.seals import span


def _extent(x):
    """A plan's kernel gets the first element alone, and may go on to the end of that buffer."""
    storage = x.untyped_storage()
    return x.data_ptr(), x.data_ptr() + span(x) if x.dim() else storage.data_ptr() + storage.nbytes()


def watch(monkeypatch):
    """A load or store outside the tensors of its launch fails, where it would go unnoticed or crash the process."""
    from triton.runtime import interpreter

    extents, patched = [], set()
    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__

    def noting(self, *arguments, **options):
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        extents[:] = map(_extent, tensors)
        patched.clear()
        return launch(self, *arguments, **options)

    def quickly(self, *arguments, **options):
        # The interpreter patches triton.language again on every inner call, which takes most of its time.
        if (module := self.fn.__module__) in patched or module.startswith("normopt"):
            return self.rewrite()(*arguments, **options)
        patched.add(module)
        return call(self, *arguments, **options)

    def checked(name, mask_position):
        access = getattr(interpreter.InterpreterBuilder, name)

        def within_bounds(self, pointers, *rest):
            addresses = pointers.data[numpy.broadcast_to(rest[mask_position].data, pointers.data.shape).astype(bool)]
            if addresses.size:
                low, high = int(addresses.min()), int(addresses.max())
                assert any(start <= low and high < end for start, end in extents), "out of bounds"
            return access(self, pointers, *rest)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, within_bounds)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", noting)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", quickly)
    checked("create_masked_load", 0)
    checked("create_masked_store", 1)
    _spare_bookkeeping(monkeypatch, interpreter)


def _spare_bookkeeping(monkeypatch, interpreter):
    """None of this changes a value or a check."""
    builder, numpy_dtype, dtypes = interpreter.interpreter_builder, interpreter._get_np_dtype, {}
    # It works out each integer sum again in 64 bits, for an assertion that the interpreter does not make.
    assert not builder.options.debug
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    # Only the compiler reads the type of a tensor's shape.
    monkeypatch.setattr(interpreter.tl.core, "_type_for_tuple_values", lambda *_: None)

    def remembered(dtype):
        if dtype.name not in dtypes:
            dtypes[dtype.name] = numpy_dtype(dtype)
        return dtypes[dtype.name]

    monkeypatch.setattr(interpreter, "_get_np_dtype", remembered)


def only_the_last_program(monkeypatch):
    """For a tensor that is too large to interpret in full."""
    from triton.runtime import interpreter

    launch = interpreter.GridExecutor.__call__

    def last(self, *arguments, **options):
        index = interpreter.TensorHandle(numpy.array([self.grid[0] - 1], numpy.int32), interpreter.tl.int32)
        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_get_program_id", lambda self, axis: index)
        self.grid = (1,)
        return launch(self, *arguments, **options)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", last)
