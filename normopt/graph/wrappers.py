"""Find the calls that only hand a tensor on: to nothing, as an emptied module does, or from child to child."""

from torch import nn

from normopt.graph import code
from normopt.graph.blocks import Block
from normopt.graph.dataflow import Frame, Op, Refused
from normopt.graph.recording import Recording


class Wrappers:
    """A wrapper is worth skipping if that skips an emptied module, or brings one of the `wanted` layers into view."""

    def __init__(self, recording: Recording, wanted: tuple[type, ...]) -> None:
        self._recording = recording
        self._wanted = wanted
        self._known: dict[nn.Module, bool] = {}

    def unwrap(self, step: Op | Frame) -> list[Op | Frame]:
        """The steps that do this step's work."""
        if isinstance(step, Frame) and self._is_wrapper(step.module):
            return [leaf for inner in step.steps for leaf in self.unwrap(inner)]
        return [step]

    def skipped(self, step: Op | Frame) -> list[nn.Module]:
        """The modules that `unwrap` leaves out."""
        if isinstance(step, Frame) and self._is_wrapper(step.module):
            return [step.module, *(module for inner in step.steps for module in self.skipped(inner))]
        return []

    def may_bypass(self, module: nn.Module) -> bool:
        """Whether nothing would miss the module's call. Here the layout hooks count too."""
        try:
            self._recording.require_replaceable(module, by_subclass=True)
        except Refused:
            return False
        return not module._forward_hooks and not module._forward_pre_hooks

    def _is_wrapper(self, module: nn.Module) -> bool:
        if module not in self._known:
            self._known[module] = self.may_bypass(module) and self._examine(module)
        return self._known[module]

    def _examine(self, module: nn.Module) -> bool:
        frames = self._recording.calls[module]
        if not all(_hands_on(frame) and frame.route() == frames[0].route() for frame in frames):
            return False
        steps = frames[0].steps
        if not steps:  # DropPath has none either, but must still be called: it wakes up in training mode
            return type(module) in (nn.Identity, nn.Sequential)
        leaves = [leaf for step in steps for leaf in self.unwrap(step)]
        if leaves == steps and not any(type(child) in self._wanted for child in frames[0].route()):
            return False
        if not set(frames[0].route()) <= set(module.modules()):
            return False
        if type(module).forward is nn.Sequential.forward:
            return True
        # A block of several layers stays a call, as people hook blocks to get features.
        return len(leaves) <= 1 and (code.is_library(type(module).__module__) or self._is_pure(module))

    def _is_pure(self, module: nn.Module) -> bool:
        try:
            Block(self._recording, module, equivalent=True)
        except Refused:
            return False
        return True


def _hands_on(frame: Frame) -> bool:
    current = frame.inputs
    for step in (frame, *frame.steps):
        if not (isinstance(step, Frame) and step.tensors_only and step.returns_tensor and step.inputs == current):
            return False
        current = current if step is frame else step.outputs
    return len(current) == 1 and current == frame.outputs and not any(value.stored for value in frame.values())
