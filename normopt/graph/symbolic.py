"""Trace one `forward` with torch.fx, and match its nodes to the recorded steps."""

import operator
from typing import Any

import torch
from torch import fx, nn

from normopt import trees
from normopt.graph.dataflow import Frame, Value
from normopt.graph.interceptor import Interceptor
from normopt.graph.state import unchanged


class _Proxy(fx.Proxy):
    """fx turns `x += y` into `x + y`, which is wrong when `x` has an alias. This proxy keeps it in place."""


def _keep_in_place(name: str) -> None:
    def method(self: _Proxy, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", getattr(operator, name), (self, other), {})

    setattr(_Proxy, f"__{name}__", method)


for _name in ("iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"):
    _keep_in_place(_name)


class Tracer(fx.Tracer):
    proxy_buffer_attributes = True
    trace_asserts = True

    def __init__(self, args: tuple[Any, ...]) -> None:
        super().__init__()
        self._args = args

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        """fx cannot loop over a list of tensors, such as the levels of a pyramid: give it the items."""
        forward, (module, *proxies) = super().create_args_for_root(root_fn, is_module, concrete_args)

        def unpacked(proxy: Any, recorded: Any) -> Any:
            if isinstance(recorded, Value):
                return proxy
            length = self.create_proxy("call_function", len, (proxy,), {})
            torch._assert(length == len(recorded), f"this module was converted for {len(recorded)} tensors")
            return type(recorded)(proxy[index] for index in range(len(recorded)))

        arguments = list(map(unpacked, proxies, self._args))
        self.lists = [(items, list(items)) for items in arguments if isinstance(items, list)]
        return forward, [module, *arguments]

    def changed_a_list(self) -> bool:
        return any(list(map(id, items)) != list(map(id, before)) for items, before in self.lists)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class Locator(fx.Interpreter):
    """Runs a graph under the interceptor to learn which node makes which step."""

    def __init__(self, module: nn.Module, graph: fx.Graph) -> None:
        super().__init__(module, graph=graph)
        self.interceptor = Interceptor(module)
        self.nodes: list[fx.Node] = []  # by step
        self.varying: set[fx.Node] = set()  # the nodes that depend on an argument, if only on its size
        self.tensors: set[fx.Node] = set()

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        self.nodes += [n] * (len(self.interceptor.frame.steps) - len(self.nodes))
        if n.op == "placeholder" or self.varying.intersection(n.all_input_nodes):
            self.varying.add(n)
        if isinstance(result, torch.Tensor):
            self.tensors.add(n)
        return result

    def locate(self, frame: Frame) -> list[Any]:
        with unchanged(self.module):
            self.interceptor.follow(self.run, trees.map_leaves(stand_in, frame.args))
        return self.interceptor.frame.route()


def stand_in(value: Value) -> torch.Tensor:
    """A tensor like the recorded one."""
    tensor = torch.randn(value.shape) if value.dtype.is_floating_point else torch.zeros(value.shape)
    return tensor.to(value.device, value.dtype)
