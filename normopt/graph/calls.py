"""The inputs of a model: a tuple of its positional arguments, which may end in a `Named`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

Inputs = tuple[Any, ...]


@dataclass
class Named:
    """The part of a call that goes by name."""

    method: str
    keywords: dict[str, Any]


def join(args: Inputs, keywords: Mapping[str, Any] | None = None, method: str | None = None) -> Inputs:
    method = method or "forward"
    return (*args, Named(method, dict(keywords or {}))) if keywords or method != "forward" else tuple(args)


def split(inputs: Inputs) -> tuple[Inputs, dict[str, Any], str]:
    """The opposite of `join`."""
    if inputs and isinstance(named := inputs[-1], Named):
        return inputs[:-1], named.keywords, named.method
    return inputs, {}, "forward"


def arguments(inputs: Inputs) -> list[Any]:
    args, keywords, _ = split(inputs)
    return [*args, *keywords.values()]


def map_arguments(function: Callable[[Any], Any], inputs: Inputs) -> Inputs:
    args, keywords, method = split(inputs)
    return join(tuple(map(function, args)), {name: function(x) for name, x in keywords.items()}, method)


def invoke(model: Callable[..., Any], *inputs: Any) -> Any:
    """Call a module as the inputs say. Any other callable, such as an exported file, gets them as they are."""
    if not isinstance(model, nn.Module):
        return model(*inputs)
    args, keywords, method = split(inputs)
    return (model if method == "forward" else getattr(model, method))(*args, **keywords)
