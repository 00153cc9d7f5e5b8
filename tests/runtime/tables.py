"""Writes programs by hand, and runs them."""

import math
import os

import pytest
import torch

from normopt.compiler.file import write
from normopt_runtime import kernels
from normopt_runtime.program import Program, pack

not_sanitized = pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan holds on to freed memory")


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def dense_strides(shape):
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def per_axis(sizes, shape):
    return [sizes] * (len(shape) - 2) if isinstance(sizes, int) else list(sizes)


def as_bytes(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy()


def permuted(view, *axes):
    memory, dtype, offset, shape, strides = view
    return [memory, dtype, offset, [shape[axis] for axis in axes], [strides[axis] for axis in axes]]


def channels(view, start, stop):
    memory, dtype, offset, shape, strides = view
    return [memory, dtype, offset + start, [*shape[:-1], stop - start], strides]


def expanded(view, shape):
    memory, dtype, offset, old, strides = view
    old, strides = [1] * (len(shape) - len(old)) + old, [0] * (len(shape) - len(old)) + strides
    return [memory, dtype, offset, list(shape), [0 if n == 1 else step for n, step in zip(old, strides, strict=True)]]


class Table:
    """A program in the making, with its constants and an example of its inputs."""

    def __init__(self, *axes):
        self.table = {"axes": list(axes), "sizes": [], "conditions": [], "buffers": {}, "filters": {}}
        self.table |= {"inputs": [], "outputs": [], "steps": []}
        self.constants, self.examples = {}, []

    def size(self, operation, a, b):
        self.table["sizes"].append([f"s{len(self.table['sizes'])}", operation, a, b])
        return self.table["sizes"][-1][0]

    def product(self, *factors):
        result = math.prod(factor for factor in factors if isinstance(factor, int))
        for factor in factors:
            result = result if isinstance(factor, int) else self.size("mul", result, factor)
        return result

    def buffer(self, shape, dtype=torch.float32, reuses=None):
        name = f"b{len(self.table['buffers'])}"
        self.table["buffers"][name] = {"bytes": self.product(dtype.itemsize, *shape)}
        if reuses:
            self.table["buffers"][name]["reuses"] = reuses[0]
        return [name, name_of(dtype), 0, list(shape), [self.product(*shape[axis + 1 :]) for axis in range(len(shape))]]

    def input(self, example, shape=None):
        self.examples.append(example.contiguous())
        self.table["inputs"].append(self.buffer(shape or example.shape, example.dtype))
        return list(self.table["inputs"][-1])

    def output(self, shape, dtype=torch.float32):
        self.table["outputs"].append(self.buffer(shape, dtype))
        return list(self.table["outputs"][-1])

    def constant(self, tensor):
        name = f"c{len(self.constants)}"
        self.constants[name] = tensor.contiguous()
        return [name, name_of(tensor.dtype), 0, list(tensor.shape), dense_strides(tensor.shape)]

    def filter(self, weight, groups=1, stride=1, dilation=1, **flags):
        """Takes the weight in the order of torch's ordinary convolutions."""
        name, (constant, dtype, _, shape, _) = f"f{len(self.table['filters'])}", self.constant(weight.movedim(1, -1))
        geometry = {"stride": per_axis(stride, shape), "dilation": per_axis(dilation, shape), "groups": groups}
        self.table["filters"][name] = {"weight": constant, "dtype": dtype, "shape": shape, **geometry, **flags}
        return name

    def step(self, kernel, **fields):
        self.table["steps"].append({"kernel": kernel, **fields})
        return fields.get("y")

    def conv(self, x, y, filter, padding=0, kernel="conv", **fields):
        usual = {"join": "add_before", "planar": False} | ({"winograd": False} if kernel == "conv" else {})
        return self.step(kernel, x=x, y=y, filter=filter, padding=per_axis(padding, x[3]), **usual | fields)

    def map(self, operation, y, *inputs):
        return self.step("pointwise", y=y, inputs=list(inputs), code=[[operation, *range(len(inputs))]])

    def program(self, instruction_set=None):
        build, constants = kernels.load(instruction_set), {name: as_bytes(x) for name, x in self.constants.items()}
        filters = {name: pack(build, f, constants[f["weight"]], 2) for name, f in self.table["filters"].items()}
        return Program(build, self.table, constants, filters)

    def write(self, path, **interface):
        inputs, outputs = (range(len(self.table[side])) for side in ("inputs", "outputs"))
        names = {"inputs": [f"x{i}" for i in inputs], "outputs": [f"y{i}" for i in outputs]}
        structure = {"list": [{"output": i} for i in outputs]}
        write(path, self.table, self.constants, names | {"structure": structure} | interface)
        return path

    def results(self):
        """The outputs for the example: in each build, in the arena on two threads and out of it on one."""
        for instruction_set in kernels.runnable() or [None]:
            program = self.program(instruction_set)
            for program.separate, threads in ((False, 2), (True, 1)):
                yield run(program.bind(self.example_axes()), self.examples, threads)

    def example_axes(self):
        shapes = zip(self.table["inputs"], self.examples, strict=True)
        sizes = {name: size for view, x in shapes for name, size in zip(view[3], x.shape, strict=True)}
        return [sizes[axis] for axis in self.table["axes"]]


def run(binding, inputs, threads=2, **options):
    buffers = [*inputs, *(torch.full([size], 255, dtype=torch.uint8) for size in binding.external[len(inputs) :])]
    assert tuple(buffer.nbytes for buffer in buffers) == binding.external
    binding.run([buffer.data_ptr() for buffer in buffers], threads, **options)
    return [
        buffers[y.buffer].view(getattr(torch, y.dtype)).as_strided(y.shape, y.strides, y.offset)
        for y in binding.outputs
    ]
