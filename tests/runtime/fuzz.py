"""Mutates `.normopt` files and their calls. Each must give a result or a documented error, and never a crash.

    python tests/runtime/fuzz.py FOLDER [--rounds N] [--first N] [--keep FILE]

Every `.normopt` under FOLDER is a seed. A round depends on its number and the seeds alone. NORMOPT_INSTRUCTION_SET
chooses the build. After a crash, FILE holds the mutant and FILE.round its number.
"""

import argparse
import collections
import contextlib
import copy
import faulthandler
import functools
import json
import math
import os
import random
import tempfile
from pathlib import Path

import c_interface
import numpy as np
import raw_files

import normopt_runtime
from normopt_runtime import BadFile, Declined, Refused, kernels

SIZES = [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 70, 128, 129, 200]
WILD = [-(2**63), -1, 0, 2**15, 2**16, 2**24, 2**31 - 1, 2**31, 2**32, 2**40, 2**62, 2**63 - 1, 2**64]
ODD = [
    None,
    True,
    False,
    0.5,
    1e-30,
    1e30,
    1e300,
    -1.0,
    math.nan,
    "",
    "\0",
    "\ud800",
    "x" * 999,
    [],
    {},
    [[]],
    [1] * 70,
]
BYTES = {
    "float32": 4,
    "uint8": 1,
    "int8": 1,
    "bfloat16": 2,
    "float16": 2,
    "bool": 1,
    "int16": 2,
    "int64": 8,
    "complex128": 16,
}
WORDS = [
    [*BYTES],
    ["add", "sub", "mul", "floordiv", "mod", "min", "max", "eq", "ne", "le", "lt", "and", "or"],
    ["add_before", "add_after", "mul_after"],
    ["relu", "relu6", "silu", "gelu", "hardswish", "gelu_tanh"],
    ["nearest", "nearest_exact", "linear", "cubic"],
    ["reflect", "replicate"],
]
BARRED = ["", "amx_int8,amx_bf16", "amx_int8,amx_bf16,vnni,bf16,usdot", "amx_int8,vnni,byte_pairs,usdot,sdot"]
MOST_BYTES = 1 << 26  # of one call, so that rounds stay quick


def places(tree):
    """Each (container, key) in a tree of JSON."""
    for key in tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def fixed_views(tree):
    """The views that have no open size."""
    found = [holder[key] for holder, key in places(tree)]
    views = [x for x in found if isinstance(x, list) and list(map(type, x)) == [str, str, int, list, list]]
    return [view for view in views if all(type(n) is int for n in view[3] + view[4])]


def mutate_anywhere(tree):
    everywhere = list(places(tree))
    if not everywhere:
        return
    holder, key = random.choice(everywhere)
    donor, its_key = random.choice(everywhere)
    value, kind = holder[key], random.random()
    if type(value) is int and kind < 0.8:
        holder[key] = random.choice([value + 1, value - 1, value * 2, random.choice(SIZES), random.choice(WILD)])
    elif isinstance(value, str) and kind < 0.8:
        names = [other[k] for other, k in everywhere if isinstance(other[k], str) and other[k][:1] == value[:1]]
        holder[key] = random.choice(next((words for words in WORDS if value in words), names))
    elif kind < 0.85:
        holder[key] = copy.deepcopy(random.choice([donor[its_key], random.choice(ODD + WILD)]))
    elif kind < 0.93 or isinstance(holder, dict):
        del holder[key]
    else:
        holder.insert(key, copy.deepcopy(value))


def lay_out(view, sizes, gap):
    """Gives the view new sizes, and keeps the order of its axes in memory. `gap` lies after each innermost run."""
    step, strides = 1, view[4]
    for n, axis in enumerate(sorted(range(len(sizes)), key=lambda axis: (strides[axis], -axis))):
        if strides[axis]:
            strides[axis], step = step, step * sizes[axis] + gap * (n == 0)
    view[3] = sizes


def resize(table):
    """Changes one size wherever it occurs, or in one view, so that the steps often still fit together."""
    views, new = fixed_views(table["steps"]), random.choice(SIZES)
    if sizes := [size for view in views for size in view[3]]:
        old, everywhere, gap = random.choice(sizes), random.random() < 0.8, random.choice([0, 0, 0, 1, 16])
        for view in views if everywhere else [random.choice(views)]:
            if old in view[3]:
                lay_out(view, [new if size == old else size for size in view[3]], gap)
        for f in table["filters"].values() if everywhere else ():
            channels = f["shape"][3] * f["groups"]
            f["groups"] = new if f["groups"] == old else f["groups"]
            f["shape"][0] = new if f["shape"][0] == old else f["shape"][0]
            f["shape"][3] = (new if channels == old else channels) // f["groups"]


def change_geometry(table):
    """Windows, strides, paddings, scales and flags, which need not fit the sizes."""
    step = random.choice(table["steps"])
    fields = [(holder, key) for holder, key in places(step) if isinstance(holder, dict)]
    pairs = [holder[key] for holder, key in fields if key in ("padding", "window", "stride")]
    choices = [(pair, axis) for pair in pairs if isinstance(pair, list) for axis in (0, 1)]
    choices += [(holder, key) for holder, key in fields if type(holder[key]) in (int, bool, float)]
    if f := table["filters"].get(step.get("filter")):
        choices += [(f[key], axis) for key in ("stride", "dilation") for axis in (0, 1)]
        choices += [(f["shape"], 1), (f["shape"], 2)]
    for holder, key in random.sample(choices, min(len(choices), random.randint(1, 3))):
        number = random.choice([0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 7, 9, 20] if random.random() < 0.97 else WILD)
        holder[key] = not holder[key] if type(holder[key]) is bool else type(holder[key])(number)
    if random.random() < 0.3:
        step[random.choice([key for key in step if key in ("other", "bias", "act", "weight")] or ["act"])] = None


def refit(table, tensors):
    """Makes each buffer and constant exactly as large as its views need, so that a sanitizer sees any overrun."""
    needs = {}
    for name, dtype, offset, shape, strides in fixed_views(table["steps"]):
        elements = offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        needs[name] = max(needs.get(name, (0,)), (elements * BYTES.get(dtype, 8), dtype, elements))
    for f in table["filters"].values():
        needs[f["weight"]] = (math.prod(f["shape"]) * BYTES[f["dtype"]],)
    for name, (size, *_) in needs.items():
        if name in tensors and 0 <= size < MOST_BYTES // 16:
            tensors[name] = np.resize(np.frombuffer(tensors[name], np.uint8), size).tobytes()
        elif name in table["buffers"] and not table["axes"]:
            table["buffers"][name]["bytes"] = size
    for view in fixed_views([table["inputs"], table["outputs"]]):
        if view[0] in needs and not table["axes"]:
            _, dtype, elements = needs[view[0]]
            view[1:] = "int16" if dtype == "bfloat16" else dtype, 0, [elements], [1]


def mutant(seed):
    contents, tensors = copy.deepcopy(seed)
    table, kind = contents["table"], random.random()
    if kind < 0.55:
        for _ in range(random.randint(1, 4)):
            random.choice([resize, change_geometry])(table)
        refit(table, tensors)
    elif kind < 0.85:
        for _ in range(random.choice([1, 1, 1, 2, 5])):
            mutate_anywhere(random.choice([table, table, table, contents]))
    data = raw_files.assemble(contents, tensors)
    if kind < 0.9:
        return data
    if kind < 0.95:
        header, body = raw_files.split(data)
        mutate_anywhere(header)
        return raw_files.join(header, body)
    at = random.randrange(random.choice([9, min(400, len(data)), len(data)]))
    return data[:at] + random.choice([b"", random.randbytes(1) + data[at + 1 :], random.randbytes(3) + data[at:]])


def argument(spec, axes):
    shape = [n if isinstance(n, int) else axes.setdefault(n, random.choice([0, *SIZES[:19]])) for n in spec.shape]
    if random.random() < 0.03:
        shape = random.choice([shape[1:], [*shape, 1], [n + 1 for n in shape]])
    if len(shape) > 32 or any(n < 0 for n in shape) or math.prod(max(n, 1) for n in shape) * 16 > MOST_BYTES:
        return np.zeros(1, spec.dtype)
    values = np.random.default_rng(0).random(shape, np.float32) * 9
    if values.size and spec.dtype.kind == "f" and random.random() < 0.1:
        values = np.array(values)
        values.flat[random.randrange(values.size)] = random.choice([math.nan, math.inf, -6e4])
    x = np.asarray(values).astype(spec.dtype if random.random() < 0.97 else "float64")
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(shape)
    return random.choice([x, x, x, x.astype(x.dtype.newbyteorder()), np.flip(x), x.copy("F"), unaligned])


def bind_warily(bind, model, shapes, _):
    """Often keeps the buffers apart, since an overrun within the arena would not show."""
    _, external, _, _, arena_bytes = bound = bind(model, shapes, False)
    if arena_bytes + sum(external) > 4 * MOST_BYTES:
        raise MemoryError
    return bind(model, shapes, True) if random.random() < 0.7 else bound


def try_from_c(path, inputs):
    with contextlib.suppress(c_interface.Failed):
        model = c_interface.Model(path.read_bytes())
        dense = [np.array(x, x.dtype.newbyteorder("="), order="C") for x in inputs]
        if sum(y.bytes for y in model.output_shapes(*dense)) < MOST_BYTES:
            model(*dense)


def try_file(path):
    os.environ["NORMOPT_WITHOUT"] = random.choice(BARRED)
    try:
        model = normopt_runtime.load(path, random.choice([1, 2, 3]))
    except (BadFile, MemoryError):
        return "bad file"
    repr(model)
    axes = {}
    inputs = [argument(spec, axes) for spec in model.inputs]
    try:
        result = model(*inputs)
    except (BadFile, Declined, Refused, MemoryError) as error:
        return type(error).__name__
    except TypeError as error:
        assert " takes (" in str(error)
        return "TypeError"
    for y in result if isinstance(result, list) else ():
        if isinstance(y, np.ndarray) and y.size < MOST_BYTES:
            y.tobytes()  # reads every element
    if random.random() < 0.3:
        try_from_c(path, inputs)
    return "ran"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    seeds = [raw_files.read(path) for folder in options.folders for path in sorted(folder.rglob("*.normopt"))]
    if not seeds:
        parser.error("there is no .normopt file in those folders")
    faulthandler.enable()
    for build in map(kernels.load, kernels.runnable()):
        build.bind_model = functools.partial(bind_warily, build.bind_model)
    outcomes = collections.Counter()
    with contextlib.ExitStack() as stack:
        path = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()), "mutant")
        for number in range(options.first, options.first + options.rounds):
            random.seed(number)
            Path(f"{path}.round").write_text(str(number))
            path.write_bytes(mutant(seeds[number % len(seeds)]))
            outcomes[try_file(path)] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
