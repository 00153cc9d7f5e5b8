"""Runs in the XLA child: take steps of a model on the device, and note each time that it leaves it."""

import functools
import itertools
import pickle
import sys
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
import torch_xla
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch_xla.core import xla_model
from torch_xla.debug import metrics

from normopt import trees
from normopt.graph.callers import Callers
from normopt.graph.calls import invoke

Place = tuple[str, str, str | None]  # a module's path, the phase, and a line of code
_SCALAR = "aten::_local_scalar_dense"  # `.item()`, which torch-xla counts as a fallback
_marks = itertools.count(1)


def _transfers() -> int:
    data = metrics.metric_data("TransferFromDeviceTime")
    return data[0] if data else 0


class _Watcher(TorchFunctionMode):
    """Reads torch-xla's counters after each torch function, and after each node of the backward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.fallbacks: Counter[tuple[str, *Place]] = Counter()
        self.syncs: Counter[tuple[str, *Place]] = Counter()
        self._callers = Callers(model)
        self._nodes: set[Any] = set()
        self._counted: Counter[str] = Counter()
        metrics.clear_all()
        self._transfers = _transfers()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        module, line = self._callers.current()
        self.note("a scripted or compiled function", (module, "forward", line))
        if func is F.interpolate and torch_xla.runtime.device_type() == "CPU" and args[0].itemsize == 2:
            # Unlike a TPU, this device counts pixels in the tensor's own dtype, and bfloat16 cannot count past 256.
            result = func(args[0].float(), *args[1:], **(kwargs or {})).to(args[0].dtype)
        else:
            result = func(*args, **(kwargs or {}))
        self.note(getattr(func, "__name__", "unknown").strip("_"), (module, "forward", line))
        for tensor in trees.tensors(result):
            self._follow(tensor.grad_fn, (module, "backward", line))
        return result

    def _follow(self, last: Any, place: Place) -> None:
        pending = [last]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._nodes and node.next_functions:  # a leaf's node outlives the step
                self._nodes.add(node)
                node.register_hook(functools.partial(self._after_node, node.name(), place))
                pending += [source for source, _ in node.next_functions]

    def _after_node(self, name: str, place: Place, *gradients: Any) -> None:
        self.note(name, place)

    def note(self, function: str, place: Place) -> None:
        """Put down to this function and place whatever has been counted since the last time."""
        before, self._transfers = self._transfers, _transfers()
        counted = Counter({name: metrics.counter_value(name) or 0 for name in metrics.executed_fallback_ops()})
        new, self._counted = counted - self._counted, counted
        if new.pop(_SCALAR, 0) or (self._transfers > before and not new):  # a fallback fetches its arguments too
            self.syncs[function, *place] += 1
        for operation, count in new.items():
            self.fallbacks[operation, *place] += count


def to_device(model: nn.Module) -> nn.Module:
    """`model.to`, which also reaches tensors held as plain attributes."""
    for module in model.modules():
        for name, attribute in vars(module).items():
            if isinstance(attribute, Tensor):
                vars(module)[name] = attribute.detach().to(torch_xla.device())
    return model.to(torch_xla.device())


def _step(model: nn.Module, inputs: tuple[Any, ...], train: bool, mark: int) -> tuple[Any, _Watcher, int]:
    """The output, what was seen, and the number of compilations."""
    inputs = trees.map_tensors(lambda x: x.to(torch_xla.device()), inputs)
    watcher = _Watcher(model)
    with torch.set_grad_enabled(train), watcher:
        output = invoke(model, *inputs)
    watcher.note("a scripted or compiled function", ("", "forward", None))
    if losses := [y.float().square().mean() for y in trees.tensors(output) if y.requires_grad and train]:
        torch.stack(losses).sum().backward()
        watcher.note("backward", ("", "backward", None))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.sub_(parameter.grad, alpha=1e-6)
                    parameter.grad = None
    # A tensor whose size is this audit's own: programs cached by an earlier one would hide a recompilation.
    _marked = torch.zeros(mark, device=torch_xla.device())
    torch_xla.sync(wait=True)
    xla_model.wait_device_ops()
    return output, watcher, metrics.counter_value("UncachedCompile") or 0


def watch(parcel: bytes, search_path: list[str], train: bool) -> tuple[Counter, Counter, int, list[Tensor]]:
    """The fallbacks and syncs of a step, the compilations in a step that repeats others, and the first outputs."""
    sys.path += [folder for folder in search_path if folder not in sys.path]
    model, inputs = pickle.loads(parcel)
    step = functools.partial(_step, inputs=inputs, train=train, mark=next(_marks))
    try:
        model = to_device(model).train(train)
        output, first, _ = step(model)
        outputs = [y.detach().cpu() for y in trees.tensors(output)]
        del output
        # The first step may fill caches and create state, so the second may still be a new program.
        _, last, compilations = step(model)
        if compilations:
            _, last, compilations = step(model)
    finally:
        torch_xla._XLAC._clear_pending_irs(str(torch_xla.device()))
    return first.fallbacks | last.fallbacks, first.syncs | last.syncs, compilations, outputs
