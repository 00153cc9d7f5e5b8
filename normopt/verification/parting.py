"""Find the module at which another program parts from a model, given only that program's inner tensors, unnamed.

Each tensor is reduced to a few signed sums, which are close if the tensors are. A step of the model is cleared if the
program holds its result, or that of any step that depends on it: a convolution that was fused with its BatchNorm has
no counterpart, but the BatchNorm has. The first step that is not cleared is where they part.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from normopt import trees
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import duplicate, seeded

_SUMS = 64
_RECOGNISABLE = 0.5  # unrelated tensors are about 1 apart, or more


class _Sketcher:
    def __init__(self) -> None:
        self._signs = torch.empty(0)

    def __call__(self, x: Tensor) -> Tensor:
        flat = x.detach().to("cpu", torch.float64).flatten().nan_to_num(1e30, 0, 0)
        flat = nn.functional.pad(flat, (0, -len(flat) % _SUMS))
        while len(self._signs) < len(flat):
            generator = torch.Generator().manual_seed(len(self._signs))
            self._signs = torch.cat([self._signs, torch.randn(max(len(self._signs), 2**16), generator=generator)])
        return (flat * self._signs[: len(flat)]).view(-1, _SUMS).sum(0)


@dataclass(eq=False)
class _Step:
    module: str
    parents: list["_Step"]
    weighted: bool  # whether it reads a weight
    distance: float  # to the nearest of the program's tensors


class _Follower(TorchFunctionMode):
    """Notes each step that depends on the inputs, with how near the program comes to its result."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self.sketch = _Sketcher()
        by_size = defaultdict(list)
        for x in tensors:
            if x.is_floating_point() and x.numel():
                by_size[x.numel()].append(self.sketch(x))
        self.known = {size: torch.stack(sketches) for size, sketches in by_size.items()}
        self.modules = [""]
        self.makers = WeakTensorKeyDictionary()
        self.steps: list[_Step] = []

    def distance(self, x: Tensor) -> float:
        if x.numel() not in self.known or not x.is_floating_point() or not bool((x != x.flatten()[0]).any()):
            return math.inf
        sketches = map(self.sketch, (x, x.movedim(1, -1)) if x.dim() == 4 else (x,))  # the file may be channels-last
        return min(float((self.known[x.numel()] - own).norm(dim=1).min() / own.norm()) for own in sketches)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        read = trees.tensors((args, kwargs))
        if parents := [self.makers[x] for x in read if x in self.makers]:
            weighted = any(x.is_floating_point() and x not in self.makers for x in read)
            for y in trees.tensors(args[0] if func is Tensor.__setitem__ else result):
                self.makers[y] = _Step(self.modules[-1], parents, weighted, self.distance(y))
                self.steps.append(self.makers[y])
        return result


def parting_module(model: nn.Module, inputs: Inputs, tensors: Iterable[Tensor], rounding: float) -> str | None:
    """`tensors` are the program's on these inputs. Two that are within `rounding` of each other count as the same."""
    model, inputs, follower = duplicate(model).eval(), trees.fresh(inputs), _Follower(tensors)

    def leave(*_: Any) -> None:
        follower.modules.pop()

    for path, module in model.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(lambda *_, path=path: follower.modules.append(path), prepend=True)
            module.register_forward_hook(leave, always_call=True)
    for x in trees.tensors(inputs):
        follower.makers[x] = _Step("", [], False, 0.0)
    with torch.no_grad(), seeded(), follower:
        outputs = trees.tensors(invoke(model, *inputs))

    used = {follower.makers[y] for y in outputs if y in follower.makers}
    cleared = {step for step in follower.steps if step.distance <= rounding}
    for step in reversed(follower.steps):
        for group in (used, cleared):
            group.update(step.parents if step in group else ())
    return _first_at_fault([step for step in follower.steps if step in used and step not in cleared])


def _first_at_fault(steps: list[_Step]) -> str | None:
    """The first with weights or with a counterpart: a pad or a view before that is not to blame."""
    for step in steps:
        if step.weighted or step.distance < _RECOGNISABLE:
            return step.module or "(model)"
    return steps[0].module or "(model)" if steps else None
