"""Rewrite the `forward` of one module, with its children as leaves."""

import contextlib
import inspect
import itertools
from typing import Any

from torch import fx, nn

from normopt.graph import code
from normopt.graph.dataflow import Frame, Op, Refused, Value, same_constant
from normopt.graph.generated import with_forward
from normopt.graph.modules import become, shell
from normopt.graph.recording import Recording
from normopt.graph.symbolic import Locator, Tracer
from normopt.graph.transcript import Transcript


def _are_tensors(args: tuple[Any, ...]) -> bool:
    """Whether each argument is a tensor, or a plain list or tuple of them."""
    return all(isinstance(x, Value) for arg in args for x in (arg if type(arg) in (list, tuple) else [arg]))


def _overwrites_a_constant(frame: Frame) -> bool:
    """As in `total = torch.zeros(8)`, and then `total += y`. A graph would keep that tensor from call to call."""
    constants = {value for step in frame.steps for value in step.inputs if value.constant}
    return any(
        time >= op.time for value in constants for op in value.readers if op.activations for time in value.memory.writes
    )


class _SideEffect(Refused):
    pass


class Block:
    """An fx graph of one module's `forward`: traced and checked against the recording, or else written from it.

    `equivalent` promises that the module's children stay as they are, so that its other methods are safe.
    """

    def __init__(self, recording: Recording, module: nn.Module, equivalent: bool = False) -> None:
        self.module = module
        self._shell = shell(module)
        self._name = type(module).__name__
        frames = recording.calls[module]
        if not equivalent and (others := code.entry_methods(module)):
            raise self._refusal(f"{others[0]}() runs the same layers")
        self._require_plain(frames)
        locator: Locator | Transcript
        try:
            locator = self._traced(frames)
        except Refused as refusal:
            locator = self._transcribed(frames, refusal, equivalent)
        self.graph = locator.graph
        self._nodes = locator.nodes
        self._varying = locator.varying
        self._tensors = locator.tensors
        self._prune_state = not recording.outside_use(module)
        self._used_before = self._attributes_used()

    def _refusal(self, cause: str) -> Refused:
        return Refused(f"{self._name}.forward would have to be rewritten, but {cause}")

    def _traced(self, frames: list[Frame]) -> Locator:
        parameters = inspect.signature(self.module.forward).parameters.values()
        positional = all(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
        if not positional or any(
            f.kwargs or len(f.args) != len(parameters) or not _are_tensors(f.args) for f in frames
        ):
            raise self._refusal("it has arguments that are optional or not tensors")
        before, tracer = self._fingerprint(), Tracer(frames[0].args)
        try:
            locator = Locator(self._shell, tracer.trace(self._shell))
            route = locator.locate(frames[-1])
        except Exception as error:
            raise self._refusal("torch.fx cannot trace it") from error
        if any(self._fingerprint().get(name) != mark for name, mark in before.items()):
            raise _SideEffect(str(self._refusal("it changes the module's attributes")))
        if tracer.changed_a_list():
            raise _SideEffect(str(self._refusal("it changes a list that it is given")))
        if route != frames[0].route():
            raise self._refusal("torch.fx traces another path than the one it takes")
        return locator

    def _transcribed(self, frames: list[Frame], refusal: Refused, equivalent: bool) -> Transcript:
        """A fusion is not worth it: a call with other options would then have to run the original's layers."""
        if not equivalent and not isinstance(refusal, _SideEffect):
            with contextlib.suppress(ValueError, KeyError, TypeError, SyntaxError):
                shells = [shell(self.module) for _ in frames]
                first, *others = map(Transcript, shells, frames)
                if all(str(other.graph) == str(first.graph) for other in others):
                    constants = zip(*(twin._buffers.values() for twin in shells), strict=True)
                    if all(same_constant(found[0], x) for found in constants for x in found):
                        compile(first.graph.python_code("self").src, "", "exec")
                        self._shell = shells[0]
                        return first
        raise refusal

    def _require_plain(self, frames: list[Frame]) -> None:
        if any(frame.route() != frames[0].route() for frame in frames):
            raise self._refusal("it takes different paths on different calls")
        if any(value.stored for frame in frames for value in frame.values()):
            raise self._refusal("it handles a tensor that is stored")
        if any(_overwrites_a_constant(frame) for frame in frames):
            raise self._refusal("it writes to a tensor that would be made just once")
        if any("autocast" in names for f in code.methods(self.module).values() for names in code.names_used(f)):
            raise self._refusal("it switches autocast")
        if code.switches_gradients(self.module):
            raise self._refusal("it switches gradients off, or has a backward pass of its own")

    def _fingerprint(self) -> dict[str, tuple[int, int]]:
        return {
            name: (id(value), len(value) if isinstance(value, list | dict) and not name.startswith("_") else 0)
            for name, value in vars(self._shell).items()
        }

    def _attributes_used(self) -> set[str]:
        return {str(n.target).split(".")[0] for n in self.graph.nodes if n.op in ("get_attr", "call_module")}

    def operand(self, op: Op) -> fx.Node:
        """The node for the op's one activation. Refuses if anything else that it takes depends on the input."""
        node = self._nodes[op.position]
        varying = [source for source in node.all_input_nodes if source in self._varying]
        if node.op == "call_module" or len(varying) != 1 or varying[0] not in self._tensors:
            raise Refused("an argument is computed from the input's size or passed in by the caller")
        return varying[0]

    def _adopt(self, layer: nn.Module, stem: str) -> str:
        name = next(f"{stem}_{n}" for n in range(1, 1 << 30) if not hasattr(self._shell, f"{stem}_{n}"))
        self._shell.add_module(name, layer)
        return name

    def replace(self, op: Op, layer: nn.Module | None) -> None:
        """Call `layer` on the op's activation instead of the op; with None, hand the activation on."""
        node, result = self._nodes[op.position], self.operand(op)
        if layer is not None:
            with self.graph.inserting_before(node):
                result = self.graph.call_module(self._adopt(layer, op.name), (result,))
            self._varying.add(result)
            self._tensors.add(result)
        node.replace_all_uses_with(result)
        self._erase(node)

    def _erase(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        self.graph.erase_node(node)
        for source in sources:
            if not source.users and not source._erased and source not in self._varying and source.op != "placeholder":
                self._erase(source)

    def unwrap(self, replacements: list[list[Op | Frame]]) -> None:
        """Put in each step's place the calls that do its work. Places then count along the new steps."""
        paths = {child: path for path, child in self._shell.named_modules()}
        nodes = []
        for node, steps in zip(self._nodes, replacements, strict=True):
            layers = [paths.get(step.module) for step in steps if isinstance(step, Frame)]
            # The op of a layout hook has the node of the call that it follows.
            if node.op != "call_module" or layers == [node.target] or None in layers or len(layers) < len(steps):
                if len(steps) != 1:
                    raise self._refusal("it calls a layer in an unusual way")
                nodes.append(node)
                continue
            result: Any = node.args[0]
            with self.graph.inserting_before(node):
                for layer in layers:
                    nodes.append(result := self.graph.call_module(str(layer), (result,)))
            node.replace_all_uses_with(result)
            self.graph.erase_node(node)
        self._nodes = nodes

    def absorb(self, host: int, taken: tuple[int, ...], add: int | None, act: str | None, with_hooks: bool) -> bool:
        """Replace a run of steps by `layer(x, residual, act)`, unless something else refers to a tensor in it."""
        run = [self._nodes[place] for place in (host, *taken)]
        addition = None if add is None else self._nodes[add]
        if run[0].op != "call_module" or any(list(a.users) != [b] for a, b in itertools.pairwise(run)):
            return False
        if any(len(node.all_input_nodes) != 1 + (node is addition) for node in run):
            return False  # an argument is computed, if only from a size
        residual = addition and next(node for node in addition.all_input_nodes if node not in run)
        arguments = run[0].args[0], residual, act
        with self.graph.inserting_before(addition or run[0]):
            if with_hooks:
                fused = self.graph.call_module(str(run[0].target), arguments)
            else:
                fused = self.graph.call_method("forward", (self.graph.get_attr(str(run[0].target)), *arguments))
        run[-1].replace_all_uses_with(fused)
        for node in reversed(run):
            self.graph.erase_node(node)
        return True

    def redirect(self, position: int, layer: nn.Module) -> None:
        """Make one call of a child go to `layer`."""
        node = self._nodes[position]
        node.target = self._adopt(layer, str(node.target).replace(".", "_"))

    def install(self) -> None:
        """Give the module a subclass of its class, whose `forward` is the edited graph."""
        for name in self._used_before - self._attributes_used() if self._prune_state else ():
            if name in self._shell._parameters or name in self._shell._buffers:
                delattr(self._shell, name)
        for node in self.graph.nodes:
            node.type = None
        if isinstance(self.module, fx.GraphModule):  # it already has a class of its own, and its own ways to copy it
            become(self.module, self._shell)
            self.module.graph = self.graph
            return
        self._shell.__class__ = with_forward(type(self.module), self.graph)
        become(self.module, self._shell)
