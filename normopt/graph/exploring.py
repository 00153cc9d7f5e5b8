"""Find the calls that stand for a model's use, and what its code does in them, in as few runs as will do."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.graph import shapes
from normopt.graph.calls import Inputs, invoke
from normopt.graph.dataflow import Home, Trace, same_constant
from normopt.graph.modules import stored_tensors, user_hooks
from normopt.graph.profiling import Ran, beyond_guards, code_by_module
from normopt.graph.reads import HOOKS, Description, Reader, TooMuch
from normopt.graph.recording import Workload
from normopt.graph.sketch import Sketch, Sketching
from normopt.graph.state import unchanged
from normopt.graph.watch import Watch
from normopt.ops import seals

Call = tuple[Callable[..., Any], Inputs]


class Explored(NamedTuple):
    workload: Workload
    ran: dict[nn.Module, Ran]
    traces: list[Trace] | None  # of the workload's calls; None if they took an evolving tensor for a constant


def explore(model: nn.Module, example: Inputs, is_settled: bool = False) -> Explored:
    """Raises what the model does on its example. It takes another call if that can be recorded."""
    hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    workload = Workload(example, sketch=Sketch(trusted=not hooks and not any(map(user_hooks, model.modules()))))
    traces = [workload.trace(model, model, example)]

    def takes(inputs: Inputs, call: Callable[..., Any] = model) -> bool:
        try:
            traces.append(workload.trace(model, call, inputs))
        except Exception:
            return False
        return True

    batch = shapes.other_batch(example, takes)
    resolution = shapes.other_resolution(batch or example, takes)
    if not (batch or resolution):
        traces.append(workload.trace(model, model, example))
    del traces[1:-1]  # the last one is of `workload.second`
    light, entries = shapes.lightest(example, batch, resolution), shapes.entry_points(model)
    entries = {name: entry for name, entry in entries.items() if takes(light, functools.partial(entry, model))}
    workload, ran = _profile(model, Workload(example, batch, resolution, entries, sketch=workload.sketch))
    if workload.hooks_itself and not workload.remembers and not is_settled and (added := _settle(model, example)):
        found = explore(model, example, is_settled=True)
        return found._replace(workload=replace(found.workload, added=added))
    return Explored(workload, ran, None if workload.evolving else traces)


def _settle(model: nn.Module, example: Inputs) -> dict[nn.Module, set[Any]]:
    """Let a model install its own hooks, as transformers' do at their first call, so that the passes see them.

    Only if it does no more than add hooks and attributes, which a pickle can leave out again.
    """

    def keys(module: nn.Module) -> set[Any]:
        return {*vars(module), *(key for table in HOOKS for key in vars(module)[table])}

    before, start, is_all = {module: keys(module) for module in model.modules()}, _state(model), False
    with unchanged(model, unless=lambda: is_all), torch.no_grad():
        invoke(model, *trees.fresh(example))
        added = {module: new for module, old in before.items() if (new := keys(module) - old)}
        aside = {m: {name: vars(m).pop(name) for name in list(vars(m)) if name in new} for m, new in added.items()}
        is_all = _state(model) == start
        for module, attributes in aside.items():
            vars(module).update(attributes)
    return added if is_all else {}


def _profile(model: nn.Module, workload: Workload) -> tuple[Workload, dict[nn.Module, Ran]]:
    """Run the calls one after another, as a user does. Each trace started from the same state."""
    # Under any mode, torch's attention layers leave their fused path, whose code must be seen too.
    is_sketched = workload.sketch.trusted and not any(isinstance(m, nn.MultiheadAttention) for m in model.modules())

    def run(calls: list[Call]) -> None:
        for call, inputs in calls:
            inputs = trees.fresh(inputs)
            with Sketching(workload.sketch) if is_sketched else contextlib.nullcontext():
                invoke(call, *inputs)

    first, *others = workload.calls(model)
    with unchanged(model) as touched, torch.no_grad():
        start, hooks = _stored(model), _count_hooks(model)
        ran = code_by_module(model, lambda: run([first]))
        is_stateful = bool(_changed(start, _stored(model)))
        hooks_itself = _count_hooks(model) > hooks
        left = None if is_sketched else _state(model)
        ran = code_by_module(model, lambda: run(others), ran)
        goes_on = not is_sketched and left != _state(model)
        unguardable = beyond_guards(ran, lambda: run([(model, workload.lightest)]))
    if is_sketched and (touched or unguardable):  # a later call may then take a path that no trace has shown blind
        workload.sketch.trusted = False
        return _profile(model, workload)
    evolving = _evolving(model, workload.example) if is_stateful else frozenset()
    remembers = bool(evolving or goes_on or (touched and left != _state_after_another(model, workload)))
    found = replace(workload, evolving=evolving, unguardable=unguardable)
    return replace(found, hooks_itself=hooks_itself, remembers=remembers), ran


def _state(model: nn.Module) -> Description:
    """Equal to another only if the model holds the same, other than its hooks."""
    try:
        return Reader(Watch(), lambda x, _: seals.contents(x) if seals.is_plain(x) else id(x)).read(model)
    except (TooMuch, RecursionError):
        return object()


def _state_after_another(model: nn.Module, workload: Workload) -> Description:
    """After a first call whose values, and if possible sizes, are not the example's."""

    def other(x: Tensor) -> Tensor:
        return x / 2 + 0.25 if x.is_floating_point() else x // 2 + 1 if x.dtype is torch.uint8 else x.clone()

    with unchanged(model), torch.no_grad(), contextlib.suppress(Exception):
        invoke(model, *trees.map_tensors(other, workload.second))
        return _state(model)
    return object()


def _count_hooks(model: nn.Module) -> int:
    return sum(len(user_hooks(module)) for module in model.modules())


def _stored(model: nn.Module) -> dict[Home, Tensor]:
    return {home: x.clone() for home, x in stored_tensors(model).items() if home[1] not in home[0]._parameters}


def _changed(old: dict[Home, Tensor], new: dict[Home, Tensor]) -> frozenset[Home]:
    return frozenset(home for home, x in new.items() if not same_constant(x, old.get(home)))


def _evolving(model: nn.Module, inputs: Inputs) -> frozenset[Home]:
    """A running average or a frame counter, but not a cache, or a weight that is renormalised in place."""

    def after(scale: float) -> dict[Home, Tensor]:
        invoke(model, *trees.map_tensors(lambda x: x * scale if x.is_floating_point() else x.clone(), inputs))
        return _stored(model)

    with unchanged(model), torch.no_grad():
        return _changed(after(1), after(0.9))
