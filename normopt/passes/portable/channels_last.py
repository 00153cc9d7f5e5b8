import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.errors import summary
from normopt.graph import aliasing, reach, shapes
from normopt.graph.calls import Inputs
from normopt.graph.dataflow import Cause, Frame, Op, Refused, Trace, Value
from normopt.graph.hazards import FEATURE_EXTRACTORS
from normopt.graph.interceptor import Interceptor
from normopt.graph.modules import duplicate, float_dtype, is_ours, snapshot, user_hooks
from normopt.graph.recording import Recording
from normopt.graph.rerouting import rerouted
from normopt.graph.sketch import Sketch
from normopt.layers.layout import (
    ORDINARY_GRADIENTS,
    enter_layout,
    has_channels_last_strides,
    leave_layout,
    restore_layout,
)
from normopt.layers.optimizers import align_fused_optimizers
from normopt.layers.std_conv import KernelStdConv2d
from normopt.passes.analysis import fragile, weighted
from normopt.passes.base import Pass, Plan, Site
from normopt.verification.compare import Tolerance, compare
from normopt.verification.reference import Reference
from normopt.verification.running import run_once
from normopt.verification.verdict import Verdict


class _Step(enum.Enum):
    WEIGHT = "channels_last weight"
    INPUT = "channels_last input"
    RESTORE = "ordinary layout restored after it"
    LEAVE = "ordinary layout for its statistics"


Changes = list[tuple[str, _Step]]  # by module path, so that they can be made on a copy too

_SHOWN = Cause(
    "later code reads strides, or writes through a reshape that is a view in one layout and a copy in the other",
    "Compute a new tensor instead of writing through reshape(), flatten() or contiguous(), and read no strides.",
)
_FRAGILE = Cause(
    "in channels_last, torch can crash or miscompute this convolution, or a later one",
    "Pad with F.pad, give a convolution of one input channel the same stride on both axes, and slice the input of a "
    "strided 1x1 convolution instead.",
)


@dataclass(frozen=True)
class ChannelsLast(Pass):
    """Run 2-D convolutions in channels_last. Callers still pass and get ordinary tensors."""

    name = "channels-last"
    trainable = True
    optional = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        sites: dict[nn.Module, _Step] = {}
        kept = _keeping_their_layout(recording, not plan.frozen)
        for op in recording.first_runs():
            if op.name in ("conv2d", "conv_transpose2d") and weighted.is_weighted(op):
                with plan.considering(op.frame.module):
                    if step := _way_in(recording, op):
                        if op.frame.module in kept:
                            raise Refused(kept[op.frame.module])
                        sites[op.frame.module] = step
        if not sites:
            return
        changes = [(recording.paths[module], step) for module, step in sites.items()]
        norms = [(recording.paths[norm], _Step.LEAVE) for norm in _norms_to_spare(recording, plan.trainable)]
        try:
            changes += _confine(recording, changes, norms)
            viewed = _viewed_norms(recording) if plan.trainable else []
            twins = {module: rerouted(recording, module, ORDINARY_GRADIENTS) for module in viewed}
        except Refused as refusal:
            cause = Cause(str(refusal), "Find the block at fault, and leave its layers in their layout with --exclude.")
            plan.refusals += [Site(recording.path(module), cause.text, cause=cause) for module in sites]
        else:
            for path, step in changes:
                plan.match(recording.model.get_submodule(path), step.value)
            for module, twin in twins.items():
                plan.edits.swap(module, twin, equivalent=True)
            plan.edits.do(functools.partial(_change, recording.model, changes + norms))
            if not plan.frozen:
                plan.edits.do(align_fused_optimizers)


def _keeping_their_layout(recording: Recording, trains: bool) -> dict[nn.Module, Cause]:
    """A convolution hands its input's layout on, so where one tensor must keep its own, so must all before it."""

    def makers(values: set[Value]) -> set[nn.Module]:
        return {value.producer.frame.module for value in values if value.producer and "conv" in value.producer.name}

    model, workload = recording.model, recording.workload
    if any(fragile.is_fragile_layer(layer, trains) for layer in recording.paths.keys() - recording.calls.keys()):
        return dict.fromkeys(recording.calls, _FRAGILE)  # there is no telling what it will be given
    shown = makers(recording.layout_bound)
    if shown:  # which may be for no more than `x = x.contiguous(); x += y`
        traces = [aliasing.Separating(model, workload.evolving).run(*call) for call in workload.calls(model)]
        on_other_paths = [value for trace in recording.traces for value in aliasing.asked_about(trace)]
        shown = makers(aliasing.with_sources(on_other_paths).union(*map(aliasing.layout_bound, traces)))
    failing = [op.outputs[0] for trace in recording.traces for op in trace.ops if fragile.is_fragile(op, trains)]
    feeding = aliasing.with_sources(failing, stop=lambda _: False)  # `contiguous` leaves the strides of a single pixel
    return dict.fromkeys(shown, _SHOWN) | dict.fromkeys(makers(feeding), _FRAGILE)


def _norms_to_spare(recording: Recording, trainable: bool) -> Iterator[nn.Module]:
    """The layers that may take statistics with torch's kernels, and have had the ordinary layout so far."""
    for module in recording.paths:
        is_batch_norm = isinstance(module, nn.BatchNorm2d) and (trainable or module.running_mean is None)
        if (is_batch_norm or isinstance(module, nn.GroupNorm)) and not is_ours(type(module)):
            given = (value for frame in recording.calls.get(module, ()) for value in frame.inputs)
            if all(value.contiguous for value in given) and leave_layout not in module._forward_pre_hooks.values():
                yield module


def _viewed_norms(recording: Recording) -> list[nn.Module]:
    """The modules that take an instance norm of images, or spell one with `F.batch_norm`."""
    ops = (op for op in recording.first_runs() if op.name in ORDINARY_GRADIENTS and len(op.inputs[0].shape) == 4)
    modules = dict.fromkeys(op.frame.module for op in ops)
    return [module for module in modules if not isinstance(module, nn.BatchNorm2d) and not is_ours(type(module))]


def _is_inexact(op: Op) -> bool:
    """Whether it takes such statistics in channels_last, outside any layer that `leave_layout` could stand before."""
    takes_statistics = op.name == "group_norm" or (op.name == "batch_norm" and op.arg(5, "training", False))
    in_layer = isinstance(op.frame.module, nn.GroupNorm | nn.BatchNorm2d) or is_ours(type(op.frame.module))
    return bool(takes_statistics) and not in_layer and op.inputs[0].channels_last


def _way_in(recording: Recording, op: Op) -> _Step | None:
    """How this convolution gets the layout, or None if it has it."""
    module, weight = op.frame.module, op.arg(1, "weight")
    recording.require_replaceable(module, by_subclass=True)
    if not weight.computed and module._parameters.get("weight") is weight.data is not None:
        return None if has_channels_last_strides(weight.data) else _Step.WEIGHT
    if op.frame.tensors_only and len(op.frame.inputs) == 1:
        return None if enter_layout in module._forward_pre_hooks.values() else _Step.INPUT
    raise Refused("its weight is not the `weight` of a layer")


def _change(model: nn.Module, changes: Changes) -> None:
    for path, step in changes:
        module: Any = model.get_submodule(path)
        # The kernel that standardises a weight keeps its layout, which spares the convolution a copy each way.
        if step is _Step.WEIGHT or (step is _Step.INPUT and type(module) is KernelStdConv2d):
            weight = module.weight.data
            _, channels, height, width = weight.shape
            strides = channels * height * width, 1, channels * width, channels  # a 1x1 kernel needs no copy for them
            module.weight.data = weight.contiguous(memory_format=torch.channels_last).as_strided(weight.shape, strides)
        if step is _Step.INPUT:
            module.register_forward_pre_hook(enter_layout)
        elif step is _Step.LEAVE:
            module.register_forward_pre_hook(leave_layout)
        elif step is _Step.RESTORE:
            module.register_forward_hook(restore_layout)


def _at_risk(value: Value) -> bool:
    """Whether it is not in the ordinary layout; or is so only because it has one pixel, as it may not always."""
    return not value.contiguous or (value.channels_last and value.shape[1] > 1)


class _Trial(Interceptor):
    """Notes the ops that need the ordinary layout, and gives it to them so that the run goes on."""

    def __init__(self, model: nn.Module, sketch: Sketch) -> None:
        super().__init__(model, sketch=sketch)
        self.sensitive: list[Op] = []

    def call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name not in ("view", "view_as", "view_as_complex"):
            return super().call(name, function, args, kwargs)
        needs_copy = False

        def patient(x: torch.Tensor, *rest: Any, **options: Any) -> Any:
            nonlocal needs_copy
            try:
                return function(x, *rest, **options)
            except RuntimeError:
                needs_copy = True
            return function(x.contiguous(), *rest, **options)

        result = super().call(name, patient, args, kwargs)
        op = self.trace.ops[-1] if self.trace.ops else None
        if op and op.function is patient and (needs_copy or (op.inputs[0].contiguous and _at_risk(op.inputs[0]))):
            self.sensitive.append(op)
        return result


def _confine(recording: Recording, changes: Changes, norms: Changes) -> Changes:
    """Try the layout on a copy. Returns the modules after which the ordinary layout must come back.

    The `norms` get their hooks last: off the CPU, or on a bundled kernel, they hand channels_last on.
    """
    state = (value for trace in recording.traces for values in trace.state.values() for value in values)
    scripted = any(isinstance(module, torch.jit.ScriptModule) for module in recording.paths)
    twin = (duplicate if scripted or any(value.memory.writes for value in state) else snapshot)(recording.model)
    paths = {module: path for path, module in twin.named_modules()}
    _change(twin, changes)
    workload = recording.workload
    borders: dict[nn.Module, None] = {}

    def tried(call: Callable[..., Any], inputs: Inputs) -> Trace:
        trace = (trial := _Trial(twin, workload.sketch)).run(call, inputs)
        for op in (*trial.sensitive, *filter(_is_inexact, trace.ops)):
            borders.update(_producers(trace, op.inputs[0], op.frame))
        return trace

    def restore(trace: Trace, module: nn.Module, pairs: list[tuple[Value, Value]], shared: set[Value]) -> None:
        """For results, each with its original. A hook's copy would part the `shared`, so those get it earlier."""
        copies_shared = not all(old.contiguous or old.channels_last for old in shared)
        for old, new in pairs:
            earlier = old in shared or copies_shared
            borders.update(_producers(trace, new, trace.frames[-1]) if earlier else {module: None})

    forwards, entries = workload.calls(twin)[:2], workload.calls(twin)[2:]
    try:
        for forward, before in zip(forwards, recording.traces, strict=False):
            trace = workload.sketch.attempt(functools.partial(tried, *forward))
            for value in (value for op in trace.ops for value in op.outputs):
                if value.seen_by and value.seen_by.method == "forward_features" and value.channels_last:
                    borders |= _producers(trace, value, trace.frames[-1])
            for frame in trace.frames:
                if paths[frame.module] in FEATURE_EXTRACTORS:
                    pairs = [(value, value) for value in frame.outputs if value.channels_last]
                    restore(trace, frame.module, pairs, _shared([], frame.outputs))
            results = zip(before.outputs, trace.outputs, strict=False)
            pairs = [(old, new) for old, new in results if old.contiguous and _at_risk(new)]
            restore(trace, twin, pairs, _shared(before.inputs, before.outputs))
        views = any("view" in reach.from_methods(type(module), "forward").called for module in recording.calls)
        for entry in entries if views else ():
            workload.sketch.attempt(functools.partial(tried, *entry))
        restores = [(paths[module], _Step.RESTORE) for module in borders]
        _change(twin, restores + norms)
        for forward, before in zip(forwards, recording.traces, strict=False):
            if aliasing.sharing(workload.trace(twin, *forward)) != aliasing.sharing(before):
                raise Refused("a change of layout would copy a tensor whose memory is shared")
        _require_same_result(recording, twin)
    except Refused:
        raise
    except Exception as error:
        raise Refused(f"the model fails in channels_last ({summary(error)})") from error
    return restores


def _producers(trace: Trace, value: Value, consumer: Frame) -> dict[nn.Module, None]:
    """The nearest modules that `value` comes from, outside the calls that are still running at `consumer`."""
    running = set(consumer.ancestors())
    unfit = {frame.module for frame in trace.frames if user_hooks(frame.module) or _shared([], frame.outputs)}
    returned_by = {v: f for f in trace.frames if f not in running and f.module not in unfit for v in f.outputs}
    found: dict[nn.Module, None] = {}
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        if not _at_risk(current):
            continue
        if current in returned_by:
            found[returned_by[current].module] = None
        elif current.producer is not None:
            pending += [source for source in current.producer.activations if source not in seen]
            seen.update(current.producer.activations)
    return found


def _shared(inputs: list[Value], outputs: list[Value]) -> set[Value]:
    """The results that have the memory of another, or of an argument."""
    memories = [value.memory for value in inputs + outputs]
    return {value for value in outputs if memories.count(value.memory) > 1}


def _require_same_result(recording: Recording, twin: nn.Module) -> None:
    """For what code that no recording sees into, such as a C++ extension, makes of a layout."""

    def is_close(old: torch.Tensor, new: torch.Tensor) -> bool:
        if not old.is_floating_point() or not old.numel():
            return True
        return not (old - new).abs().max() > max(1e-3, 16 * torch.finfo(old.dtype).eps) * old.abs().max()

    model, workload = recording.model, recording.workload
    inputs = shapes.lightest(workload.second, workload.example)
    actual = run_once(twin, inputs).output
    if any(frame.branch for frame in recording.main.frames):
        return
    pairs = zip(trees.tensors(run_once(model, inputs).output), trees.tensors(actual), strict=True)
    if all(is_close(old, new) for old, new in pairs):
        return
    # It also sets the order of sums, which some models magnify. Only a run in float64 tells that apart.
    expected = Reference(model, float_dtype(model) or torch.float32).expect(inputs)
    if not Verdict.of(compare(expected, actual, Tolerance())):
        raise Refused("the model gives another result in channels_last")
