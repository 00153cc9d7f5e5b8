"""From torch.export's program to plain data, in the operators of the lowering's table."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from normopt import trees
from normopt.errors import ExportError
from normopt.formats.jax.graph import Graph, Kind, Node, Program, Value
from normopt.formats.jax.ratios import ROUNDINGS, Scaling
from normopt.formats.sizes import formulas
from normopt.host.autograd import own_backward

# They say where a tensor lies, or repeat its dtype, which each node carries.
_IDLE_KEYWORDS = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype", "implicit")
_WEIGHTED = ("convolution", "linear")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


def _name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removeprefix("aten.").removesuffix(".default")
    return f"python.{target.__name__}"


def describe(
    exported: ExportedProgram,
    known: Collection[str],
    precision: str | None = None,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    keeps: Callable[[str, Any, Any], bool] = lambda *_: False,
) -> tuple[Program, dict[str, Tensor]]:
    """The program and its weights. Operators that are not `known` are decomposed, as far as torch can.

    `keeps` chooses, by name, arguments and keywords, the calls that stay although no output needs them.
    """
    table = torch.export.default_decompositions()
    for kept in [target for target in table if _name(target) in known]:
        del table[kept]
    table.update(dict(decompositions or {}))
    lstm = torch.ops.aten.lstm.input
    with contextlib.nullcontext() if lstm in table else formulas.by_formula(lstm):
        exported = exported.run_decompositions(table)
    signature, nodes = exported.graph_signature, {node.name: node for node in exported.graph.nodes}
    results = zip(signature.output_specs, exported.graph.output_node().args[0], strict=True)
    calls = [node for node in nodes.values() if node.op == "call_function"]
    staying = [node for node in calls if keeps(_name(node.target), node.args, node.kwargs)]
    wanted = [x for spec, x in results if spec.kind == OutputKind.USER_OUTPUT]
    graph = plain_graph(exported.graph_module, wanted, staying)
    live = {node.name for node in graph.nodes}
    returned = {value.name for value in graph.outputs}
    stored = {**exported.state_dict, **exported.constants}
    weights, names, inputs = {}, [], []
    for spec in signature.input_specs:
        node = nodes[spec.arg.name]
        users = [user for user in node.users if user.name in live]
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(node)
        elif users or node.name in returned:
            if spec.target in signature.buffers_to_mutate.values():
                raise ExportError(f"each call changes {spec.target} and reads it, and a jax program keeps no state")
            multiplied = all(_name(user.target) in _WEIGHTED and user.args[1] is node for user in users)
            narrow = precision is not None and multiplied and node.name not in returned
            weights[str(spec.target)] = storable(str(spec.target), stored[spec.target], narrow)
            names.append(node.name)
    graph = Graph([*names, *(node.name for node in inputs)], graph.nodes, graph.outputs)
    outputs = exported.call_spec.out_spec.unflatten(list(range(len(graph.outputs))))
    outputs = trees.plain(outputs, [name for name, _ in trees.leaves(outputs)])
    kinds = {name: kind_of(weight) for name, weight in weights.items()}
    return Program(graph, kinds, [kind_of(node.meta["val"]) for node in inputs], outputs, precision), weights


def storable(name: str, weight: Any, narrow: bool = False) -> Tensor:
    """jax has no 64-bit types unless its user turns them on."""
    dtype = {torch.float64: torch.float32, torch.int64: torch.int32}.get(weight.dtype, weight.dtype)
    dtype = torch.bfloat16 if narrow else torch.complex64 if weight.is_complex() else dtype
    stored = weight.detach().to("cpu", dtype).contiguous()
    if weight.dtype == torch.int64 and not torch.equal(stored.long(), weight.cpu()):
        raise ExportError(f"{name} holds integers of more than 32 bits, which a jax program does not have")
    return stored


def kind_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [kind_of(part) for part in value]
    if not isinstance(value, Tensor):
        return None
    sizes = [int(text) if text.isdecimal() else text for text in map(str, value.shape)]
    return Kind(str(value.dtype).removeprefix("torch."), tuple(sizes))


def plain_graph(module: fx.GraphModule, outputs: Any = None, staying: Collection[fx.Node] = ()) -> Graph:
    """The nodes that the outputs need, and the tests of sizes that the exporter has left to run time."""
    outputs = module.graph.output_node().args[0] if outputs is None else outputs
    needed = {*outputs, *staying} | {node for node in module.graph.nodes if _tests_a_size(node)}
    for node in reversed(module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)

    def plain(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            is_branch = argument.op == "get_attr"
            return plain_graph(operator.attrgetter(str(argument.target))(module)) if is_branch else Value(argument.name)
        if isinstance(argument, list | tuple):
            return [plain(part) for part in argument]
        return None if isinstance(argument, torch.dtype | torch.layout | torch.memory_format) else argument

    nodes = []
    for node in module.graph.nodes:
        if node in needed and node.op == "call_function":
            name, args = _spelling(node)
            kwargs = {key: plain(x) for key, x in node.kwargs.items() if key not in _IDLE_KEYWORDS}
            nodes.append(Node(node.name, name, plain(args), kwargs, kind_of(node.meta.get("val")), *_origin(node)))
    return Graph([node.name for node in module.graph.find_nodes(op="placeholder")], nodes, plain(outputs))


def _tests_a_size(node: fx.Node) -> bool:
    return node.target is torch.ops.aten._assert_scalar.default


def _spelling(node: fx.Node) -> tuple[str, Any]:
    """Its name and arguments for the table. A case that an entry cannot take gets a name that the table lacks."""
    name, args = _name(node.target), node.args
    first = args[0].meta.get("val") if args and isinstance(args[0], fx.Node) else None
    if name in ("clamp", "clamp.Tensor", "fmax", "fmin"):
        return name, (args[0], _slope_at_bound(node.target), *args[1:])
    if (rounding := name.removeprefix("python.")) in ROUNDINGS and rounding != name:
        size, scaling = _unscaled(args[0])
        return ("python.scaled_size", (size, scaling, rounding)) if size else (name, args)
    if name == "as_strided" and isinstance(first, Tensor) and (first.storage_offset() or not first.is_contiguous()):
        return "as_strided of a view", ()
    return name, args


def _unscaled(node: Any) -> tuple[fx.Node | None, Scaling]:
    """The size that a float comes from, if it comes by multiplying and dividing by constants."""
    if isinstance(node.meta["val"], torch.SymInt):
        return node, ()
    if node.target not in (operator.mul, operator.truediv, torch.sym_float):
        return None, ()
    x, *rest = node.args[::-1] if node.target is operator.mul and isinstance(node.args[0], int | float) else node.args
    constants = [y for y in rest if isinstance(y, int | float)]
    if isinstance(x, fx.Node) and constants == rest:
        size, scaling = _unscaled(x)
        return size, (*scaling, *((_name(node.target).removeprefix("python."), y) for y in constants))
    return None, ()


@functools.cache
def _slope_at_bound(clamp: Any) -> float:
    """It differs between releases of torch."""
    with torch.inference_mode(False), torch.enable_grad(), own_backward():
        x = torch.zeros((), requires_grad=True, device="cpu")
        bound = 0 if clamp is torch.ops.aten.clamp.default else x.detach()
        return float(torch.autograd.grad(clamp(x, bound), x)[0])


def _origin(node: fx.Node) -> tuple[str, str | None]:
    """The innermost module, and the innermost line that is the model's own."""
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = [(Path(file), line) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    lines = [f"{file.name}:{line}" for file, line in frames if not any(map(file.is_relative_to, _LIBRARIES))]
    return modules[-1] if modules else "", lines[-1] if lines else None


def lacking(graph: Graph, known: Collection[str]) -> Iterator[Node]:
    for node in graph.nodes:
        if node.operator not in known:
            yield node
        for branch in (argument for argument in node.args if isinstance(argument, Graph)):
            yield from lacking(branch, known)
