"""What a model computes with besides the tensors of its state_dict, and its constructor may not reproduce."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.graph.calls import Inputs, invoke
from normopt.graph.state import unchanged

_MODULE_FIELDS = vars(nn.Module()).keys()


class _Reads(TorchFunctionMode):
    """Notes which of some tensors are computed with. A look at a shape or a dtype does not count."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.unread = {id(x) for x in tensors}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if trees.tensors(result) or getattr(func, "__name__", "") not in ("__get__", "size", "dim", "numel", "__len__"):
            self.unread -= {id(x) for x in trees.tensors((args, kwargs))}
        return result


def _attributes(model: nn.Module) -> dict[str, Any]:
    """Plain attributes that are tensors, or lists, tuples and dicts of nothing else, by their dotted names."""
    registered = {id(x) for x in (*model.parameters(), *model.buffers())}
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_FIELDS and (leaves := _leaves(value))
        if all(type(x) is Tensor and x.layout == torch.strided and id(x) not in registered for x in leaves)
    }


def _leaves(value: Any, depth: int = 3) -> list[Any]:
    keyed = type(value) is dict and all(isinstance(key, str) for key in value)
    if not depth or not (keyed or type(value) in (list, tuple)):
        return [value]
    return [leaf for child in (value.values() if keyed else value) for leaf in _leaves(child, depth - 1)]


def constants(model: nn.Module, inputs: Inputs) -> dict[str, Any]:
    """The attributes that a call reads and leaves as they are. One that it writes may hold the user's last input."""
    if not (held := _attributes(model)):
        return {}
    with torch.no_grad(), unchanged(model) as touched:
        with _Reads(trees.tensors(held)) as reads:
            invoke(model, *trees.fresh(inputs))
        after = _attributes(model)
    passed_over = reads.unread | set(map(id, touched))
    return {
        name: value
        for name, value in held.items()
        if after.get(name) is value and passed_over.isdisjoint(map(id, (value, *trees.tensors(value))))
    }


def assign(model: nn.Module, name: str, value: Any) -> None:
    """To a plain attribute or a buffer that the model has, if only as None. Nothing else is replaced."""
    path, _, last = name.rpartition(".")
    if (owner := dict(model.named_modules(remove_duplicate=False)).get(path)) is None or last in _MODULE_FIELDS:
        return
    if last in owner._buffers and isinstance(value, Tensor):
        owner._buffers[last] = value
    elif (last in vars(owner) or not hasattr(owner, last)) and not callable(vars(owner).get(last)):
        vars(owner)[last] = value
