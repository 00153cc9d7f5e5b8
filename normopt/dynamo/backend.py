"""The entry point: decide how each graph that Dynamo hands over is run. Its guards keep all that is decided on."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from normopt import ops
from normopt.dynamo.folding import fold_affines
from normopt.dynamo.gradients import Recomputing
from normopt.dynamo.inputs import Programs, example_of, is_weight
from normopt.dynamo.outputs import take_known_outputs
from normopt.errors import InputError
from normopt.host.progress import log
from normopt.replay.cpu import CpuPlanner

_SET_GRAD = torch._C._set_grad_enabled


def compile_graph(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` is for Inductor, and changes nothing here."""
    planner = functools.partial(CpuPlanner, _winograd(options or {}), fold_affines)
    if reason := _obstacle(module):
        log.info(f"normopt: this graph runs on torch's operators: {reason}.")
        return module.forward
    known = take_known_outputs(graph := copy.deepcopy(module.graph))
    own = fx.GraphModule(module, copy.deepcopy(graph))
    switches = graph.find_nodes(op="call_function", target=_SET_GRAD)
    may_record = torch.is_grad_enabled() or any(node.args[0] for node in switches)
    for node in switches:
        graph.erase_node(node)
    programs = Programs(graph, fx.GraphModule(module, graph).forward, planner)
    call = Recomputing(own, programs) if may_record else programs
    return lambda *args: tuple([known[n](args) if n in known else y for n, y in enumerate(call(*args))])


def _winograd(options: Mapping[str, Any]) -> bool:
    if options.keys() - {"winograd"} or not isinstance(winograd := options.get("winograd", True), bool):
        raise InputError(f'The normopt backend takes only options={{"winograd": False}} or True, not {dict(options)}.')
    return winograd


def _obstacle(module: fx.GraphModule) -> str | None:
    """What the replayer would not see, or would only find out by compiling."""
    graph = module.graph
    weights = [example_of(node) for node in graph.find_nodes(op="placeholder") if is_weight(node)]
    if not ops.native_status().available:
        return "the bundled kernels are not built"
    if not any(x.dim() > 1 and x.dtype is torch.float32 and x.device.type == "cpu" for x in weights):
        return "it has no float32 matrix or filter on the CPU"
    if any(module.children()):
        return "it has subgraphs, as torch.cond makes"
    switches = graph.find_nodes(op="call_function", target=_SET_GRAD)
    if switches and switches[-1].args[0] != torch.is_grad_enabled():
        return "it leaves gradients switched on or off"
    return next((f"it calls {node.name} for its effect" for node in graph.nodes if _changes_a_setting(node)), None)


def _changes_a_setting(node: fx.Node) -> bool:
    """It takes no value and gives none. The start of a `with` block gives one to its end, if the graph has that."""
    is_alone = node.op == "call_function" and not node.users and not node.all_input_nodes
    is_known = node.target in (_SET_GRAD, torch._C._log_api_usage_once)
    return is_alone and not is_known and not isinstance(example_of(node), Tensor)
