"""Make the example input, if the machine can afford it."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from normopt.errors import InputError, unknown
from normopt.graph.calls import Inputs, join
from normopt.graph.modules import float_dtype, seeded
from normopt.models.input_shapes import InputShape, Shape
from normopt.models.memory import require_affordable


def example_inputs(model: nn.Module, shapes: Sequence[Shape], method: str | None = None, usual: bool = False) -> Inputs:
    """`usual`: the shapes are the model's own."""
    require_affordable(model, shapes, lambda: _inputs(model, shapes, method, _hollow), usual=usual)
    with seeded():
        return _inputs(model, shapes, method, _values)


def _inputs(model: nn.Module, shapes: Sequence[Shape], method: str | None, make: Callable[..., Tensor]) -> Inputs:
    args, keywords = [], {}
    for shape in map(InputShape.of, shapes):
        dtype = getattr(torch, shape.dtype or "float32")
        x = make(shape, (float_dtype(model) or torch.float32) if dtype.is_floating_point else dtype)
        if shape.name:
            keywords[shape.name] = x
        else:
            args.append(x)
    return join(tuple(args), keywords, method)


def _hollow(shape: InputShape, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape.sizes, device="meta", dtype=dtype)


def _values(shape: InputShape, dtype: torch.dtype) -> Tensor:
    if dtype != torch.bool and "mask" not in (shape.name or ""):
        if dtype.is_floating_point:
            return torch.randn(shape.sizes).to(dtype)
        if dtype.itemsize <= 2 or len(shape.sizes) > 3:  # pixels
            return torch.randint(min(256, torch.iinfo(dtype).max + 1), shape.sizes, dtype=dtype)
    # Ones and then zeros are valid as a padding mask of either polarity, and as indices into any table.
    *rows, length = shape.sizes or (1,)
    ends = torch.linspace(0.75, 0.5, rows[0]).view(-1, *[1] * len(rows)) if rows else torch.tensor(0.5)
    ones = torch.arange(length) < (ends * length).floor().clamp(min=1)
    return ones.expand(*rows, length).reshape(shape.sizes).to(dtype).contiguous()


def require_precision(shapes: Sequence[Shape], precision: str | torch.dtype | None) -> None:
    """Every floating-point input has the precision of the conversion, so no other may be asked for."""
    own = str(precision or torch.float32).removeprefix("torch.")
    for shape in map(InputShape.of, shapes):
        if shape.dtype not in (None, own) and getattr(torch, str(shape.dtype)).is_floating_point:
            raise InputError(f"--input-shape {shape}: the model's floats are {own}. Choose their type with --dtype.")


def parameters_of(model: nn.Module, method: str | None) -> Mapping[str, inspect.Parameter]:
    """Those of the method that is to be converted, which may also be a child module."""
    if not callable(function := getattr(model, method or "forward", None)):
        own = [name for name in dir(model) if not name.startswith("_") and not hasattr(nn.Module, name)]
        methods = [name for name in own if callable(inspect.getattr_static(model, name, model._modules.get(name)))]
        raise unknown("method", str(method), ["forward", *methods], type(model).__name__)
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    except (TypeError, ValueError):  # it is scripted or built in
        return inspect.signature(lambda *args, **kwargs: None).parameters


def check_keywords(model: nn.Module, shapes: Sequence[Shape], method: str | None) -> list[str]:
    """Refuse keywords that the method cannot take. Returns notices about those that `**kwargs` may swallow."""
    parameters, where = parameters_of(model, method), f"{type(model).__name__}.{method or 'forward'}"
    names = [name for shape in shapes if (name := InputShape.of(shape).name)]
    own = [name for name, p in parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    given = own[: len(shapes) - len(names)] + names
    if twice := [name for name in names if given.count(name) > 1]:
        raise InputError(f"--input-shape gives '{twice[0]}' of {where} twice. Remove one.")
    strangers = [name for name in names if name not in own]
    if strangers and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        raise unknown("argument", strangers[0], own, f"--input-shape for {where}")
    needed = [name for name in own if name not in given and parameters[name].default is inspect.Parameter.empty]
    if names and needed:
        raise InputError(f"{where} also needs '{needed[0]}'. Add --input-shape {needed[0]}=SHAPE.")
    return [
        f"{where} has no argument '{name}', so it went to **kwargs, which may ignore it. Did you mean '{near[0]}'?"
        for name in strangers
        if (near := difflib.get_close_matches(name, own, n=1, cutoff=0.8))
    ]
