"""normopt.h through ctypes. It needs no torch."""

import ctypes as c
from pathlib import Path

import numpy as np

import normopt_runtime

FOLDER = Path(normopt_runtime.__file__).parent
OK, BAD_ARGUMENT, CANNOT_OPEN, BAD_FILE, REFUSED, DECLINED, OUT_OF_MEMORY = range(7)
DTYPES = [None, "f4", "u1", "i1", None, "f2", "?", "i2", "i4", "i8", "f8", "c8", "c16"]
Shape = c.c_int64 * 16


class Tensor(c.Structure):
    _fields_ = (("data", c.c_void_p), ("bytes", c.c_size_t), ("dtype", c.c_int), ("rank", c.c_int), ("shape", Shape))


class Spec(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("dtype", c.c_int),
        ("rank", c.c_int),
        ("shape", Shape),
        ("axes", c.c_char_p * 16),
    )


class Info(c.Structure):
    _fields_ = (
        *((name, c.c_int) for name in ("input_count", "output_count", "label_count")),
        *((name, c.POINTER(Spec)) for name in ("inputs", "outputs")),
        ("labels", c.POINTER(c.c_char_p)),
        *((name, c.c_char_p) for name in ("interface_json", "instruction_set")),
        ("threads", c.c_int),
    )


library = c.CDLL(FOLDER / "libnormopt.so")
library.normopt_last_error.restype, library.normopt_describe.restype = c.c_char_p, c.POINTER(Info)


class Failed(Exception):
    """With the status and the message."""


def call(function, *args):
    if status := getattr(library, f"normopt_{function}")(*args):
        raise Failed(status, library.normopt_last_error().decode(errors="replace"))


def tensors(*arrays):
    codes = {np.dtype(name): code for code, name in enumerate(DTYPES) if name}
    described = [Tensor(x.ctypes.data, x.nbytes, codes[x.dtype], x.ndim, Shape(*x.shape)) for x in arrays]
    return (Tensor * len(arrays))(*described)


class Model:
    def __init__(self, source, threads=2):
        """Takes a path, or a file's bytes."""
        self.handle = c.c_void_p()
        if isinstance(source, bytes):
            call("load_memory", source, c.c_size_t(len(source)), threads, c.byref(self.handle))
        else:
            call("load", bytes(source), threads, c.byref(self.handle))
        self.info = library.normopt_describe(self.handle).contents

    def output_shapes(self, *arrays):
        outputs = (Tensor * self.info.output_count)()
        call("output_shapes", self.handle, tensors(*arrays), len(arrays), outputs, len(outputs))
        return outputs

    def outputs_for(self, *arrays):
        outputs = self.output_shapes(*arrays)
        return [np.full(y.bytes, 255, "u1").view(DTYPES[y.dtype]).reshape(y.shape[: y.rank]) for y in outputs]

    def run(self, inputs, outputs):
        call("run", self.handle, inputs, len(inputs), outputs, len(outputs))

    def __call__(self, *arrays):
        results = self.outputs_for(*arrays)
        self.run(tensors(*arrays), tensors(*results))
        return results

    def __del__(self):
        library.normopt_free(self.handle)
