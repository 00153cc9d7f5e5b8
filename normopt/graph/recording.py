"""Several traces of one model, and what they allow a pass to change."""

import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from normopt.graph import aliasing, reach, shapes
from normopt.graph.calls import Inputs
from normopt.graph.dataflow import HOOK, RETURNED, Cause, Frame, Home, Op, Refused, Slot, Trace, Value
from normopt.graph.hazards import Hazards
from normopt.graph.interceptor import Interceptor
from normopt.graph.modules import WEIGHT_HOOKS, user_hooks
from normopt.graph.sketch import Sketch, is_blind


@dataclass(frozen=True)
class Workload:
    """The calls that stand for the model's use: a trace is evidence only for the path that it took."""

    example: Inputs
    other_batch: Inputs | None = None
    other_resolution: Inputs | None = None
    entry_points: dict[str, Callable[..., Any]] = field(default_factory=dict)
    evolving: frozenset[Home] = frozenset()  # the stored tensors that each call changes further
    sketch: Sketch = field(default_factory=Sketch, compare=False)
    unguardable: dict[nn.Module, str] = field(default_factory=dict)  # whose code reads what cannot be watched, and how
    remembers: bool = False  # whether what a call leaves in the model depends on its input, or on earlier calls
    hooks_itself: bool = False  # whether a call installs hooks
    added: dict[nn.Module, set[Any]] = field(default_factory=dict)  # by such a call: hooks' keys, attributes' names

    @property
    def second(self) -> Inputs:
        return self.other_resolution or self.other_batch or self.example

    @property
    def lightest(self) -> Inputs:
        return shapes.lightest(self.example, self.other_batch, self.other_resolution)

    def calls(self, model: nn.Module) -> list[tuple[Callable[..., Any], Inputs]]:
        """`forward` at two shapes, and then the other entry points."""
        entries = [(functools.partial(entry, model), self.lightest) for entry in self.entry_points.values()]
        return [(model, self.example), (model, self.second), *entries]

    def trace(self, model: nn.Module, call: Callable[..., Any], inputs: Inputs) -> Trace:
        return self.sketch.attempt(lambda: Interceptor(model, self.evolving, self.sketch).run(call, inputs))


class Recording:
    """What a model did on a workload. It describes the model until the next edit."""

    def __init__(
        self, model: nn.Module, workload: Workload, exclude: Sequence[str] = (), traces: list[Trace] | None = None
    ) -> None:
        """`traces` are those of the workload's calls, where they have just been made."""
        self.model = model
        self.workload = workload
        self.paths = {module: path for path, module in model.named_modules()}
        self.traces = traces or [workload.trace(model, call, inputs) for call, inputs in workload.calls(model)]
        workload.sketch.trusted = all(map(is_blind, self.traces))
        self.calls: dict[nn.Module, list[Frame]] = defaultdict(list)
        self.runs: dict[Slot, list[Op]] = defaultdict(list)
        for trace in self.traces:
            for frame in trace.frames:
                self.calls[frame.module].append(frame)
            for op in trace.ops:
                self.runs[op.slot].append(op)
        self.excluded = excluded_modules(model, exclude)
        self.calls = dict(self.calls)
        self._hazards = Hazards(model, self.calls, (module for trace in self.traces for module in trace.written))
        for trace in self.traces:
            if trace.caller and trace.caller.branch:
                self._hazards.protect_other_paths(trace.caller)
        for module, how in workload.unguardable.items():  # which could choose any path, as the data can
            named = reach.from_methods(type(module), "forward")
            for frame in self.calls.get(module, ()):
                self._hazards.protect_other_paths(replace(frame, branch=how, at_stake=named, held=list(frame.values())))

    @property
    def main(self) -> Trace:
        """The trace of the example input."""
        return self.traces[0]

    @functools.cached_property
    def layout_bound(self) -> set[Value]:
        """The values whose layout may show in a result."""
        return set().union(*map(aliasing.layout_bound, self.traces))

    def require_any_layout(self, source: Value, result: Value) -> None:
        """Refuse unless `result` may come to be laid out as `source` is, or otherwise than it was."""
        alike = (source.contiguous and result.contiguous) or (source.channels_last and result.channels_last)
        if not alike and result in self.layout_bound:
            raise Refused("it changes the tensor's layout, on which later code depends")

    def release(self) -> None:
        """Let go of the weights, once the model has changed. A trace is a cycle, which Python frees only later."""
        for op in (op for trace in self.traces for op in trace.ops):
            for value in op.inputs:
                value.data = None

    def path(self, module: nn.Module) -> str:
        return self.paths.get(module) or "(model)"

    def first_runs(self) -> Iterator[Op]:
        """One op for each place in the code that `forward` reached, in order."""
        seen: set[Slot] = set()
        for op in (*self.traces[0].ops, *self.traces[1].ops):
            if op.slot not in seen and op.frame.method == "forward":
                seen.add(op.slot)
                yield op

    def require_replaceable(self, module: nn.Module, by_subclass: bool = False) -> None:
        """Refuse unless the module may be swapped for one that computes the same function."""
        if module in self.excluded:
            raise Refused("excluded by --exclude")
        if user_hooks(module):
            raise Refused(HOOK)
        if "forward" in vars(module) and not isinstance(module, torch.jit.ScriptModule):
            raise Refused(Cause("the layer's forward has been patched", "Patch it after converting."))
        if module in self._hazards.frozen:
            raise Refused(self._hazards.frozen[module])
        if module in self._hazards.typed and not by_subclass:
            raise Refused(self._hazards.typed[module])

    def require_changeable(self, module: nn.Module) -> None:
        """Refuse unless the module may compute something else, given that its recorded neighbours make up for it."""
        self.require_replaceable(module)
        if module in self._hazards.pinned:
            raise Refused(self._hazards.pinned[module])

    def outside_use(self, module: nn.Module, replacement: nn.Module | None = None) -> bool:
        """Whether code outside the module's own calls uses its tensors or children.

        Asking only for the shape or dtype of a tensor does not count if `replacement` has one like it.
        """
        for child in module.modules():
            if child is not module and any(self._reaches_in(f, module) for f in self.calls.get(child, ())):
                return True
        hooked = any(isinstance(hook, WEIGHT_HOOKS) for hook in module._forward_pre_hooks.values())
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if hooked and name.endswith(("_g", "_v", "_u", "_orig", "_mask")):
                continue  # torch's weight hooks read these just before the call, and go when the layer goes
            twin = getattr(replacement, name, None)
            matched = twin is not None and twin.shape == tensor.shape
            for value in (value for trace in self.traces for value in trace.state.get(id(tensor), ())):
                frames = [op.frame for op in value.readers] + ([] if matched else value.inspectors)
                if value.seen_by is RETURNED or any(self._reads_through(f, module, tensor) for f in frames):
                    return True
        attributes = [value for trace in self.traces for value in trace.attributes.get(module, ()) if value.constant]
        return any(not op.frame.within(module) for value in attributes for op in value.readers)

    @staticmethod
    def _reaches_in(frame: Frame, module: nn.Module) -> bool:
        """Whether a call of one of the module's children comes from a caller that does not hold that child too."""
        assert frame.parent is not None
        return not frame.within(module) and frame.module not in frame.parent.module.children()

    @staticmethod
    def _reads_through(frame: Frame, module: nn.Module, tensor: torch.Tensor) -> bool:
        """Whether a read of the module's tensor may go through the module. A tied layer uses its own attribute."""
        reader = frame.module
        tied = any(tensor is own for own in (*reader.parameters(recurse=False), *reader.buffers(recurse=False)))
        return not frame.within(module) and (not tied or module in set(reader.modules()))


def excluded_modules(model: nn.Module, globs: Sequence[str]) -> set[nn.Module]:
    """The modules whose path matches a glob, and all that they contain."""
    return {
        child
        for path, module in model.named_modules(remove_duplicate=False)
        if any(fnmatch.fnmatchcase(path, glob) for glob in globs)
        for child in module.modules()
    }
