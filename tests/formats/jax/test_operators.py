"""Each entry of the table against torch. Set NORMOPT_DRAWS for more random calls of each."""

import functools
import operator
import os
import random

import pytest
import torch
from aten_cases import CASES
from torch import Tensor, fx

from normopt import trees
from normopt.formats import resizing
from normopt.formats.jax import capturing, format
from normopt.formats.jax.graph import Program

DRAWS = int(os.environ.get("NORMOPT_DRAWS", 2))
NAMES = sorted(CASES)
GROUP = 25  # operators in one program: compiling costs less that way


def overload(name):
    return functools.reduce(getattr, (name if "." in name else f"{name}.default").split("."), torch.ops.aten)


def calls(name):
    random.seed(name)
    torch.manual_seed(random.getrandbits(32))
    for _ in range(DRAWS):
        *args, last = CASES[name]()
        yield (args, last) if isinstance(last, dict) else ([*args, last], {})


def on_jax(names, folder):
    """For each operator: what was asked, what jax gave, and what torch gives."""
    graph, inputs, outputs, asked = fx.Graph(), [], [], []

    def node(value, *arguments):
        made = graph.create_node(*arguments)
        made.meta["val"] = value
        return made

    def placeholder(x):
        inputs.append(x)
        return node(x, "placeholder", f"input_{len(inputs)}")

    for name in names:
        for args, keywords in calls(name):
            result = overload(name)(*args, **keywords)
            call = node(result, "call_function", overload(name), tuple(trees.map_tensors(placeholder, args)), keywords)
            parts = [] if isinstance(result, Tensor) else [(n, y) for n, y in enumerate(result) if y.numel()]
            for output in [node(y, "call_function", operator.getitem, (call, n)) for n, y in parts] or [call]:
                outputs.append(output)
                asked.append((name, trees.map_tensors(lambda x: (x.dtype, *x.shape), args), keywords))
    graph.output(outputs)
    plain = capturing.plain_graph(fx.GraphModule({}, graph))
    format.write(Program(plain, {}, capturing.kind_of(inputs), list(range(len(outputs)))), {}, folder)
    actual = format.JAX.load(folder)(*inputs)
    return [(call, y, output.meta["val"]) for call, y, output in zip(asked, actual, outputs, strict=True)]


@pytest.mark.parametrize("start", range(0, len(NAMES), GROUP), ids=NAMES.__getitem__)
def test_entries_agree_with_torch(start, tmp_path):
    wrong = []
    for call, actual, expected in on_jax(NAMES[start : start + GROUP], tmp_path):
        try:
            torch.testing.assert_close(actual, expected.resolve_conj(), rtol=3e-5, atol=3e-5, equal_nan=True)
        except AssertionError as error:
            wrong.append(f"{call}: {error}")
    assert not wrong, "\n".join(wrong)


def test_every_entry_has_a_case():
    """Sizes and control flow need a captured model, and are in test_format.py."""
    untested = {name for name in format.known() - set(CASES) if not name.startswith(("python.", "sym_"))}
    assert untested == {"resize", "_assert_scalar", "_local_scalar_dense"}
    assert {overload(name) for name in set(CASES) - format.known()} == resizing.RESIZERS
