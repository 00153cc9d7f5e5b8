"""Run calls of ATen operators through jax's table, forwards and backwards."""

import functools
import operator
import random
from dataclasses import dataclass

import torch
from aten_cases import CASES
from torch import Tensor, fx, nn

from normopt import trees
from normopt.formats.jax import capturing, format

_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}
# Through a serialised program, as a user gets it.
_IN_CHILD = """
import jax, numpy as np
from normopt.formats.jax.lowering import evaluate

def run(graph, inputs, weights, shapes, precision):
    names = {(size, n) for shape, x in zip(shapes, inputs) for size, n in zip(shape, x.shape) if isinstance(size, str)}
    scope = jax.export.SymbolicScope([f"{size} >= {min(n, 6)}" for size, n in names])
    inputs = list(map(jax.numpy.asarray, inputs))
    shapes = [jax.export.symbolic_shape(", ".join(map(str, shape)), scope=scope) for shape in shapes]
    kinds = [jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, inputs)]
    program = jax.export.export(jax.jit(lambda *xs: evaluate(graph, precision, *xs)))(*kinds)

    def loss(xs):
        outputs = program.call(*xs)
        return sum((y * w).real.sum() for y, w in zip(outputs, weights) if w is not None), outputs

    if weights is None:
        return list(map(np.asarray, jax.jit(program.call)(*inputs))), []
    gradients, outputs = jax.jit(jax.grad(loss, has_aux=True, allow_int=True))(inputs)
    return list(map(np.asarray, outputs)), [np.zeros(0) if g.dtype == jax.float0 else np.conj(g) for g in gradients]

def answers(graph, calls):
    program = jax.jit(lambda xs: evaluate(graph, None, *xs)[0])
    return [np.asarray(program(inputs)) for inputs in calls]
"""


@dataclass(repr=False)
class Call:
    name: str
    args: list
    keywords: dict

    def __repr__(self):
        return f"{self.name}{trees.map_tensors(lambda x: (x.dtype, *x.shape), self.args)}{self.keywords}"

    def target(self):
        name = self.name if "." in self.name else f"{self.name}.default"
        return functools.reduce(getattr, name.split("."), torch.ops.aten)

    def tensors(self):
        return trees.tensors(self.args)

    def tracked(self):
        """Its arguments, as leaves of autograd's graph. Running statistics cannot be."""
        fixed = self.args[3:5] if "_no_training" in self.name or self.name == "instance_norm" else ()

        def track(x):
            is_real = x.is_floating_point() or x.is_complex()
            return x.clone().requires_grad_(is_real and not any(x is y for y in fixed))

        return trees.map_tensors(track, self.args)

    @torch.enable_grad()
    def is_differentiable(self):
        if "nearest" in self.name and 1.03125 in (self.args[-1] or ()):
            return False  # where a factor leaves the size alone, torch's backward reads other pixels than its forward
        try:
            trees.tensors(self.target()(*self.tracked(), **self.keywords))[0].abs().sum().backward()
        except RuntimeError:
            return False
        return True


def calls(names, draws):
    drawn = []
    for name in names:
        random.seed(name)
        torch.manual_seed(random.getrandbits(32))
        for _ in range(draws):
            *args, last = CASES[name]()
            drawn.append(Call(name, args, last) if isinstance(last, dict) else Call(name, [*args, last], {}))
    return drawn


@torch.enable_grad()
def graph_of(drawn, differentiable=False):
    """One graph of all these calls, its inputs, torch's outputs, and the call that each of those is from."""
    graph, inputs, outputs, labels = fx.Graph(), [], [], []

    def node(value, *arguments):
        made = graph.create_node(*arguments)
        made.meta["val"] = value
        return made

    def placeholder(x):
        inputs.append(x)
        return node(x, "placeholder", f"input_{len(inputs)}")

    for call in drawn:
        args = call.tracked() if differentiable else call.args
        result = call.target()(*args, **call.keywords)
        whole = node(result, "call_function", call.target(), tuple(trees.map_tensors(placeholder, args)), call.keywords)
        parts = [] if isinstance(result, Tensor) else [(n, y) for n, y in enumerate(result) if y.numel()]
        for output in [node(y, "call_function", operator.getitem, (whole, n)) for n, y in parts] or [whole]:
            outputs.append(output)
            labels.append(call)
    graph.output(outputs)
    return capturing.plain_graph(fx.GraphModule({}, graph)), inputs, [y.meta["val"] for y in outputs], labels


def module_graph(function, inputs, open_axis=None):
    """With torch's decompositions of what the table lacks. `function` takes a list of tensors and returns one."""
    module = type("Module", (nn.Module,), {"forward": lambda self, xs: function(xs)})()
    sizes = open_axis and ([{open_axis % x.dim(): torch.export.Dim.AUTO} for x in inputs],)
    exported = torch.export.export(module, ([x.detach() for x in inputs],), dynamic_shapes=sizes, strict=False)
    with torch.enable_grad():
        return capturing.describe(exported, format.known())[0].graph, function(inputs)


def on_torch(inputs, outputs):
    """A random weight for each element of the outputs, and the inputs' gradients. None where there is none."""
    weights = [torch.randn_like(y) if y.requires_grad else None for y in outputs]
    with torch.enable_grad():
        sum((y * w).real.sum() for y, w in zip(outputs, weights, strict=True) if w is not None).backward()
    return weights, [x.grad for x in inputs]


def on_jax(graph, inputs, weights=None, shapes=None, precision=None):
    """The outputs; and with `weights`, the inputs' gradients. A name among the `shapes` is an open size."""
    arrays = [xs and [x if x is None else format.to_array(x) for x in xs] for xs in (inputs, weights)]
    given = graph, *arrays, [list(shape) for shape in shapes or [x.shape for x in inputs]], precision
    results = format.worker.call("builtins:eval", "exec(source) or run(*given)", {"source": _IN_CHILD, "given": given})
    return [[format.to_tensor(y) for y in ys] for ys in results]


def answers(graph, several):
    """The first output for each of several lists of inputs, from one compilation."""
    given = graph, [list(map(format.to_array, inputs)) for inputs in several]
    names = {"source": _IN_CHILD, "given": given}
    return list(map(format.to_tensor, format.worker.call("builtins:eval", "exec(source) or answers(*given)", names)))


def assert_agree(labels, actual, expected, tolerance=3e-5):
    wrong = []
    for label, own, wanted in zip(labels, actual, expected, strict=True):
        if wanted is not None:
            try:
                own = own.to(wanted.dtype) if _NARROWED.get(wanted.dtype) == own.dtype else own
                wanted = wanted.detach().resolve_conj()
                torch.testing.assert_close(own, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
            except AssertionError as error:
                wrong.append(f"{label}: {' '.join(str(error).split())}")
    assert not wrong, "\n".join(wrong)
