"""Nested inputs and outputs: tuples, lists, mappings, dataclasses and plain objects that hold tensors.

torch's pytree is private, and treats an unregistered dataclass as one leaf, which would hide its tensors.
"""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_LEAVES = (type(None), int, float, str, slice, torch.Size, torch.dtype, Tensor, nn.Module, type)


def branches(tree: Any) -> dict[Any, Any] | None:
    """The children of a container by key, or None for a leaf."""
    if type(tree) is dict:
        return dict(tree)
    if isinstance(tree, _LEAVES):
        return None
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, Mapping):
        return dict(tree)
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    attributes = getattr(tree, "__dict__", {})
    return dict(attributes) if any(isinstance(value, Tensor) for value in attributes.values()) else None


def leaves(tree: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    """Each leaf with its dotted name."""
    children = branches(tree)
    if children is None:
        yield name, tree
    else:
        for key, child in children.items():
            yield from leaves(child, f"{name}.{key}")


def tensors(tree: Any) -> list[Tensor]:
    """Not through `leaves`: the interceptor calls this twice for each op, and has no use for names."""
    if isinstance(tree, Tensor):
        return [tree]
    children = tree if type(tree) in (tuple, list) else (branches(tree) or {}).values()
    return [tensor for child in children if type(child) is not int for tensor in tensors(child)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers around `function` of each leaf."""
    children = branches(tree)
    if children is None:
        return function(tree)
    return with_children(tree, {key: map_leaves(function, child) for key, child in children.items()})


def with_children(tree: Any, mapped: dict[Any, Any]) -> Any:
    """A container like this one, with these in place of its `branches`."""
    if isinstance(tree, tuple | list):
        kind: Any = type(tree)
        return kind(*mapped.values()) if hasattr(tree, "_fields") else kind(list(mapped.values()))
    if type(tree) is dict:
        return mapped
    rebuilt = copy.copy(tree)
    for key, child in mapped.items():
        if isinstance(tree, Mapping):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is tuple:
        return tuple([child if type(child) is int else map_tensors(function, child) for child in tree])
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def fresh(tree: Any, dtype: torch.dtype | None = None) -> Any:
    """A copy that a model may overwrite, with its floating-point tensors in `dtype`."""
    return map_tensors(lambda x: x.detach().to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True), tree)


def plain(tree: Any, keep: Collection[str], name: str = "output") -> Any:
    """The leaves with these names, in tuples, lists and dicts alone, which every exporter understands."""
    children = branches(tree)
    if children is None:
        return tree
    kept = {
        key: plain(child, keep, f"{name}.{key}")
        for key, child in children.items()
        if any(leaf in keep for leaf, _ in leaves(child, f"{name}.{key}"))
    }
    if isinstance(tree, tuple | list):
        return list(kept.values()) if isinstance(tree, list) else tuple(kept.values())
    return {str(key): child for key, child in kept.items()}


def outline(tree: Any) -> str:
    """The structure as text: container types, keys, and every leaf that is not a tensor or a float."""
    children = branches(tree)
    if children is None:
        if isinstance(tree, Tensor):
            return "Tensor"
        return repr(tree) if tree is None or isinstance(tree, int | str | torch.Size) else type(tree).__name__
    if isinstance(tree, tuple | list):
        return f"{type(tree).__name__}({', '.join(outline(child) for child in children.values())})"
    return f"{type(tree).__name__}({', '.join(sorted(f'{key}={outline(c)}' for key, c in children.items()))})"
