from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from normopt.graph.blocks import Block
from normopt.graph.dataflow import Frame, Op, Value
from normopt.graph.recording import Recording
from normopt.graph.wrappers import Wrappers
from normopt.layers.epilogue_conv import EpilogueConv2d
from normopt.layers.norm_act import FusedBatchNormAct
from normopt.passes.analysis.fusion import activation_name
from normopt.passes.base import Pass, Plan

# Their `forward` takes a residual and an activation.
_HOSTS = (EpilogueConv2d, FusedBatchNormAct)

Step = Op | Frame


@dataclass(frozen=True)
class _Epilogue:
    """The steps that a layer takes over, by their place among the block's steps."""

    host: int
    taken: tuple[int, ...]
    add: int | None
    act: str | None
    visible: bool  # whether some module of the original returns the result


@dataclass(frozen=True)
class FuseBlocks(Pass):
    """Let a layer take over the residual add and activation after it, and stop calling emptied modules."""

    name = "fuse-blocks"
    optional = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        wrappers = Wrappers(recording, _HOSTS)
        bypassed: set[nn.Module] = set()
        for module, frames in reversed(recording.calls.items()):  # outermost first
            if module is recording.model or isinstance(module, nn.Sequential) or module in bypassed:
                continue
            calls = [[leaf for step in frame.steps for leaf in wrappers.unwrap(step)] for frame in frames]
            if not any(isinstance(step, Frame) and type(step.module) in _HOSTS for step in calls[0]):
                continue
            found = [list(_epilogues(plan, wrappers, *call)) for call in zip(frames, calls, strict=True)]
            epilogues = [epilogue for epilogue in found[0] if all(epilogue in other for other in found)]
            if not epilogues and calls[0] == frames[0].steps:
                continue
            with plan.considering(module):
                recording.require_replaceable(module, by_subclass=True)
                block = Block(recording, module, equivalent=True)
                block.unwrap([wrappers.unwrap(step) for step in frames[0].steps])
                fused = [epilogue for epilogue in epilogues if _fuse(block, epilogue)]
                if fused or calls[0] != frames[0].steps:
                    plan.edits.install(block)
                    plan.edits.altered.update(steps[e.host].outputs[0] for steps in calls for e in fused)
                    plan.match(module, _describe(fused))
                    bypassed |= {m for step in frames[0].steps for m in wrappers.skipped(step)}


def _fuse(block: Block, epilogue: _Epilogue) -> bool:
    # A hook on the layer would see a tensor that the original never shows, which verification takes for a fault.
    return block.absorb(epilogue.host, epilogue.taken, epilogue.add, epilogue.act, with_hooks=epilogue.visible)


def _describe(fused: list[_Epilogue]) -> str:
    parts = [part for e in fused for part in ("residual add" if e.add is not None else None, e.act) if part]
    return "fused " + ", ".join(dict.fromkeys(parts)) if parts else "emptied modules are not called"


def _epilogues(plan: Plan, wrappers: Wrappers, block: Frame, steps: list[Step]) -> Iterator[_Epilogue]:
    used: set[int] = set()
    places = {op: place for place, step in enumerate(steps) if (op := _sole_op(plan, wrappers, step))}

    def reader(value: Value) -> Op | None:
        op = value.readers[0] if len(value.readers) == 1 and not value.escape and value not in block.outputs else None
        return op if op in places and places[op] not in used else None

    for host, step in enumerate(steps):
        if not isinstance(step, Frame) or type(step.module) not in _HOSTS or getattr(step.module, "act", None):
            continue
        if len(step.args) != 1 or not step.tensors_only or not wrappers.may_bypass(step.module):
            continue
        value, taken, add, act = step.outputs[0], [], None, None
        if (op := reader(value)) and _adds_residual(op, value) and not _written_before(step, op):
            value, add = op.outputs[0], places[op]
            taken.append(add)
        if (op := reader(value)) and (act := activation_name(op)):
            value = op.outputs[0]
            taken.append(places[op])
        if taken:
            used.update(taken)
            yield _Epilogue(host, tuple(taken), add, act, value in block.outputs or steps[taken[-1]] not in places)


def _sole_op(plan: Plan, wrappers: Wrappers, step: Step) -> Op | None:
    """The op that a step is, or the activation that it consists of."""
    if isinstance(step, Op):
        return step
    op = step.steps[0] if len(step.steps) == 1 else None
    if isinstance(op, Op) and activation_name(op) and wrappers.may_bypass(step.module):
        return op if plan.edits.is_chain(step.module, {0}) else None
    return None


def _adds_residual(op: Op, value: Value) -> bool:
    if op.name not in ("add", "iadd") or op.kwargs or len(op.args) != 2 or len(set(op.activations)) != 2:
        return False
    other = op.args[op.args[0] is value]
    alike = len({(v.shape, v.dtype, v.contiguous, v.channels_last) for v in (value, other, op.outputs[0])}) == 1
    return alike and op.outputs[0].memory is not other.memory


def _written_before(host: Frame, add: Op) -> bool:
    """Whether the layer's input changes before the addition, which is where the layer will be called."""
    start = min(step.time for step in host.steps if isinstance(step, Op))
    return any(start < time < add.time for time in host.inputs[0].memory.writes)
