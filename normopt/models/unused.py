"""Leave out the parts of a model that have no weights, where the call that is converted can do without them."""

import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import seeded
from normopt.graph.state import unchanged


def outputs_of(model: nn.Module, example: Inputs) -> dict[str, Tensor] | None:
    """By name. None if the call fails."""
    try:
        with torch.no_grad(), seeded(), unchanged(model):
            leaves = trees.leaves(invoke(model, *trees.fresh(example)))
            return {name.removeprefix("output."): y.clone() for name, y in leaves if isinstance(y, Tensor)}
    except Exception:
        return None


def remove(model: nn.Module, parts: Iterable[str]) -> None:
    """None is how a model marks a part that it was built without; code that needs the part then raises."""
    for part in parts:
        path, _, name = part.rpartition(".")
        owner: Any = model.get_submodule(path)
        for table in (owner._modules, owner._parameters, owner._buffers):
            if name in table:
                table[name] = None


def leave_out(model: nn.Module, keys: Collection[str], example: Inputs) -> tuple[list[str], list[str]] | None:
    """Remove the tensors of these keys. Returns the parts and the outputs that went; None if the model needs them.

    They are first filled with NaN, which shows each output that they reach, whatever values they might have had.
    """
    state = model.state_dict()
    parts = sorted({_largest_part(key, keys, state) for key in keys})
    owners = (model.get_submodule(part.rpartition(".")[0]) for part in parts if part in state)
    # Half a layer is damage, as a layer runs without its bias.
    if any(not owner._modules for owner in owners) or not all(state[key].is_floating_point() for key in keys):
        return None
    for key in keys:
        state[key].fill_(math.nan)
    before = outputs_of(model, example)
    remove(model, parts)
    after = outputs_of(model, example)
    if not before or not after or not all(name in before and torch.equal(y, before[name]) for name, y in after.items()):
        return None
    return parts, [name for name in before if name not in after]


def _largest_part(key: str, keys: Collection[str], state: Collection[str]) -> str:
    """The outermost module around a key that has nothing but such keys; or else the key."""
    names = key.split(".")
    for path in (".".join(names[:count]) for count in range(1, len(names))):
        if all(name in keys or name.endswith("num_batches_tracked") for name in state if name.startswith(f"{path}.")):
            return path
    return key
