"""Collect changes to a model, and make them all at once."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable

from torch import nn

from normopt.graph.blocks import Block
from normopt.graph.dataflow import Frame, Op, Refused, Value
from normopt.graph.modules import become, duplicate, shell, user_hooks
from normopt.graph.recording import Recording
from normopt.layers.untied import Untied


class Edits:
    """Nothing changes until `apply`. The `require` methods raise Refused for what `apply` could not do."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._swaps: dict[nn.Module, nn.Module] = {}
        self._equivalent: set[nn.Module] = set()
        self._ops: dict[nn.Module, dict[int, nn.Module | None]] = defaultdict(dict)
        self._calls: dict[nn.Module, dict[int, nn.Module]] = defaultdict(dict)
        self._edited: dict[nn.Module, Block] = {}
        self._blocks: dict[nn.Module, Block | Refused] = {}
        self.altered: set[Value] = set()  # the tensors that will hold other numbers than they did
        self._others: list[Callable[[], None]] = []

    def do(self, change: Callable[[], None]) -> None:
        """Make a change that leaves every module the class that it is."""
        self._others.append(change)

    def swap(self, module: nn.Module, replacement: nn.Module, equivalent: bool = False) -> None:
        """Replace a whole module. `equivalent` says that its tensors keep their names and values."""
        self._swaps[module] = replacement
        if equivalent:
            self._equivalent.add(module)

    def replace(self, op: Op, layer: nn.Module | None) -> None:
        """Call `layer` in place of an op, in every call of its module; with None, drop the op."""
        self._ops[op.frame.module][op.position] = layer

    def install(self, block: Block) -> None:
        """Put in a `forward` that the caller has edited."""
        self._edited[block.module] = block

    def require_editable(self, ops: list[Op]) -> None:
        """Refuse unless these ops, all from one module, can be replaced or dropped."""
        module = ops[0].frame.module
        if any(run.frame.method != "forward" for op in ops for run in self.recording.runs[op.slot]):
            raise Refused(f"it is in a method of {type(module).__name__} other than forward")
        if not self.is_chain(module, {op.position for op in ops}):
            for op in ops:
                self._block(module).operand(op)

    def untie(self, frames: list[Frame]) -> nn.Module:
        """Give each place that leads to these calls of one module its own copy of it. Returns the copied module."""
        while all(frame.parent is not None and frame.parent.method == "forward" for frame in frames):
            module = frames[0].module
            places = {(frame.parent.module, frame.parent.steps.index(frame)) for frame in frames if frame.parent}
            if len(places) > 1:
                for child in module.modules():
                    self.recording.require_replaceable(child)
                for caller, _ in places:
                    self.recording.require_replaceable(caller)
                    if type(caller) is not nn.Sequential:
                        self._block(caller)
                for caller, position in places:
                    self._calls[caller][position] = module
                return module
            frames = [frame.parent for frame in frames if frame.parent]
        raise Refused("the uses come from one line, an optional argument, or another method than forward")

    def _block(self, module: nn.Module) -> Block:
        if module not in self._blocks:
            try:
                self._blocks[module] = Block(self.recording, module)
            except Refused as refusal:
                self._blocks[module] = refusal
        if isinstance(block := self._blocks[module], Refused):
            raise Refused(str(block))
        return block

    def is_chain(self, module: nn.Module, positions: set[int]) -> bool:
        """Whether the module is just these ops and then some children, one after another, like BatchNormAct2d."""
        frames = self.recording.calls[module]
        for frame in frames:
            ops = [step for step in frame.steps if isinstance(step, Op)]
            if not (frame.tensors_only and frame.returns_tensor and len(frame.inputs) == 1):
                return False
            if frame.route() != frames[0].route() or {op.position for op in ops} != positions or 0 not in positions:
                return False
            if module is self.recording.model and len(ops) < len(frame.steps):
                return False  # the model keeps its class
            if frame.reads_sizes and any(op.name not in ("batch_norm", "instance_norm") for op in ops):
                return False  # an argument may have been computed from the size
            current = frame.inputs
            for step in frame.steps:
                if (step.activations if isinstance(step, Op) else step.inputs) != current:
                    return False
                if isinstance(step, Frame) and not (step.tensors_only and step.returns_tensor):
                    return False
                current = step.outputs
            if current != frame.outputs or any(value.stored for value in frame.values()):
                return False
        return True

    def _chain(self, module: nn.Module) -> nn.Module:
        names = {child: name.replace(".", "_") for name, child in module.named_modules()}
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for position, step in enumerate(self.recording.calls[module][0].steps):
            layer = self._ops[module][position] if isinstance(step, Op) else step.module
            if layer is not None and (type(layer) is not nn.Identity or user_hooks(layer)):
                name = step.name if isinstance(step, Op) else names.get(layer, "layer")
                layers[name if name not in layers else f"{name}_{position}"] = layer
        if len(layers) == 1 and not any(map(user_hooks, layers.values())):
            return next(iter(layers.values()))
        return nn.Sequential(layers) if layers else nn.Identity()

    def apply(self) -> None:
        for change in self._others:
            change()
        recording = self.recording
        chains = {m for m, ops in self._ops.items() if m not in self._calls and self.is_chain(m, set(ops))}
        blocks = {m: self._block(m) for m in {*self._ops, *self._calls} - chains if type(m) is not nn.Sequential}
        changed = {*self._swaps, *chains} - self._equivalent
        blocks |= self._edited
        reached = {m for m in changed if recording.outside_use(m, self._swaps.get(m))}
        # Children first: a chain that shrinks to one child takes over that child as it is by then.
        for module in dict.fromkeys(frame.module for trace in recording.traces for frame in trace.frames):
            if module in self._swaps or module in chains:
                replacement = self._swaps[module] if module in self._swaps else self._chain(module)
                replacement.training = module.training
                become(module, Untied(replacement, shell(module)) if module in reached else replacement)
            elif module in blocks:
                steps = recording.calls[module][0].steps
                for position, layer in self._ops.get(module, {}).items():
                    step = steps[position]
                    assert isinstance(step, Op)
                    blocks[module].replace(step, layer if layer is None else layer.train(module.training))
                for position, child in self._calls.get(module, {}).items():
                    blocks[module].redirect(position, duplicate(child))
                blocks[module].install()
            elif module in self._calls:
                names = list(module._modules)
                steps = recording.calls[module][0].steps
                for position, child in self._calls[module].items():
                    index = sum(isinstance(step, Frame) for step in steps[:position])
                    module._modules[names[index]] = duplicate(child)
