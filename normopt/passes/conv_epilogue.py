from dataclasses import dataclass

from timm.layers import Conv2dSame
from torch import fx, nn

from normopt.graph.blocks import Block
from normopt.graph.recording import Recording
from normopt.graph.trace import Frame, Op, Refused, Value
from normopt.layers.epilogue_conv import EpilogueConv2d
from normopt.layers.same_conv import SameConv2d
from normopt.passes.base import Pass, Plan
from normopt.passes.fusion import activation_name, take_activation


@dataclass(frozen=True)
class ConvEpilogue(Pass):
    """Give each 2-D convolution the residual add and activation after it, which a GPU can run with its bias at once."""

    name = "conv-epilogue"
    optional = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        blocks = _Blocks(plan)
        for module, frames in recording.calls.items():
            if not isinstance(module, nn.Conv2d) or isinstance(module, EpilogueConv2d):
                continue
            with plan.considering(module):
                recording.require_changeable(module)
                if type(module) not in (nn.Conv2d, Conv2dSame, SameConv2d) or "weight" not in module._parameters:
                    raise Refused("it is not a plain convolution")
                if any(frame.keywords for frame in frames):
                    raise Refused("it is called with a keyword argument")
                if module.padding_mode != "zeros" or isinstance(module.padding, str):
                    raise Refused("its padding is not a number of zeros")
                sums = blocks.take_residual(frames)
                results = sums or [frame.outputs[0] for frame in frames]
                act = take_activation(plan.edits, results) or blocks.take_activation(frames, results)
                if parts := ["bias"] * (module.bias is not None) + ["residual"] * bool(sums) + [act or ""] * bool(act):
                    plan.edits.swap(module, EpilogueConv2d(module, type(module) is not nn.Conv2d, act), equivalent=True)
                    plan.match(module, ", ".join(parts))


def _only_reader(value: Value) -> Op | None:
    return value.readers[0] if len(value.readers) == 1 and not value.escape else None


def _residual_add(conv: Frame) -> Op | None:
    """The add in the caller's own code that joins this call's result to a tensor like it, if the call can wait."""
    result = conv.outputs[0]
    add = _only_reader(result)
    if add is None or add.name not in ("add", "iadd") or add.frame is not conv.parent or add.kwargs:
        return None
    others = [value for value in add.activations if value is not result]
    if len(add.args) != 2 or len(others) != 1 or add.outputs[0].memory is others[0].memory:
        return None
    if len({(value.shape, value.dtype, value.channels_last) for value in (result, *others)}) > 1:
        return None
    assert result.producer is not None
    return None if any(result.producer.time <= time <= add.time for time in conv.inputs[0].memory.writes) else add


class _Blocks:
    """The edits to the `forward` that calls a convolution. Where one is not possible, that part just stays outside."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._blocks: dict[nn.Module, _Caller | None] = {}

    def _caller(self, convs: list[Frame]) -> "_Caller | None":
        """The one module that makes these calls, if it makes them from one place."""
        recording, parents = self._plan.recording, [conv.parent for conv in convs]
        if parents[0] is None or (module := parents[0].module) is recording.model or parents != recording.calls[module]:
            return None
        if module not in self._blocks:
            try:
                recording.require_replaceable(module)
                plain = not isinstance(module, nn.Sequential) and all(p and p.method == "forward" for p in parents)
                self._blocks[module] = _Caller(recording, module) if plain else None
            except Refused:
                self._blocks[module] = None
        return self._blocks[module]

    def take_residual(self, convs: list[Frame]) -> list[Value] | None:
        """Plan to pass the other operand of the add to the convolution. Returns the sums."""
        adds = [add for conv in convs if (add := _residual_add(conv))]
        if len(adds) < len(convs) or len({add.slot for add in adds}) > 1 or not (block := self._caller(convs)):
            return None
        if not block.pass_residual(adds[0].frame.steps.index(convs[0]), adds[0].position):
            return None
        self._plan.edits.install(block)
        return [add.outputs[0] for add in adds]

    def take_activation(self, convs: list[Frame], results: list[Value]) -> str | None:
        """For an activation that is a function, or a module that also serves other places, as in torchvision."""
        places = set()
        for conv, result in zip(convs, results, strict=True):
            op = _only_reader(result)
            if op is None or conv.parent is None or not (name := activation_name(op)):
                return None
            step: Op | Frame = op if op.frame is conv.parent else op.frame
            if isinstance(step, Frame) and (
                step.steps != [op] or step.outputs != op.outputs or not step.returns_tensor
            ):
                return None
            if step not in conv.parent.steps:
                return None
            try:
                self._plan.recording.require_replaceable(op.frame.module)
            except Refused:
                return None
            places.add((conv.parent.steps.index(step), name))
        if len(places) > 1 or not (block := self._caller(convs)):
            return None
        ((position, name),) = places
        if not block.skip(position):
            return None
        self._plan.edits.install(block)
        return name


class _Caller(Block):
    def pass_residual(self, conv_position: int, add_position: int) -> bool:
        """Move the convolution down to the add, by when the other operand exists, and let it do the adding."""
        add, chain = self._nodes[add_position], [self._nodes[conv_position]]
        while len(chain[-1].users) == 1 and self._is_identity(following := next(iter(chain[-1].users))):
            chain.append(following)  # such as the place of a folded BatchNorm
        others = [operand for operand in add.args if operand is not chain[-1]]
        if list(chain[-1].users) != [add] or len(others) != 1:
            return False
        for node in chain:
            add.prepend(node)
        chain[0].args = *chain[0].args, others[0]
        add.replace_all_uses_with(chain[-1])
        self.graph.erase_node(add)
        return True

    def skip(self, position: int) -> bool:
        """Hand on the one tensor that a step takes."""
        node = self._nodes[position]
        if len(node.all_input_nodes) != 1:
            return False
        node.replace_all_uses_with(node.all_input_nodes[0])
        self.graph.erase_node(node)
        return True

    def _is_identity(self, node: fx.Node) -> bool:
        return node.op == "call_module" and type(self.module.get_submodule(str(node.target))) is nn.Identity
