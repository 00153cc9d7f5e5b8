"""What an operator or a layer of torch's does besides computing its result, which a plan would leave out."""

import functools
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from normopt.compiler.recording import arguments_of

_ATTENTION = {
    kind.forward.__code__ for kind in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
}


@functools.cache
def written_places(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(n, x.name) for n, x in arguments if x.alias_info and x.alias_info.is_write]


def obstacle_in(operator: Any, args: tuple[Any, ...], keywords: dict[str, Any], varies: bool) -> str | None:
    name, tags = operator._opname, operator.tags
    if torch.Tag.nondeterministic_seeded in tags:
        switch = "train" if name in ("lstm", "gru") else "dropout_p"
        places = [n for n, x in enumerate(operator._schema.arguments) if x.name == switch]
        if not places or (args[places[0]] if places[0] < len(args) else keywords.get(switch)):
            return f"it draws random numbers, in {name}"
    if varies and torch.Tag.dynamic_output_shape in tags:
        masks = [x for x in arguments_of(Tensor, args[1:]) if x.dtype in (torch.bool, torch.uint8)]
        if name != "index" or masks:
            return f"the data decides the shape of {name}'s result"
    if varies and operator.namespace != "aten" and (operator.namespace, name) != ("torchvision", "deform_conv2d"):
        return f"it calls {operator}, whose effects are not known"
    if "batch_norm" in name and any(x is True for x in args) and len(arguments_of(Tensor, args[3:])):
        return "a BatchNorm is in training mode"
    return f"it calls {name}" if name in ("set_", "resize_", "resize_as_") else None


def takes_fast_path(frame: FrameType) -> bool:
    """Whether torch's attention would run a fused kernel here, were it not recorded, and treat a mask another way."""
    if frame.f_code not in _ATTENTION:
        return False
    given = frame.f_locals
    layer, masks = given["self"], [x for name, x in given.items() if name.endswith("mask") and isinstance(x, Tensor)]
    if isinstance(layer, nn.MultiheadAttention):
        fits = given["query"] is given["key"] is given["value"] and not any(x.is_floating_point() for x in masks)
        return bool(masks) and fits and layer.batch_first
    layer = layer.layers[0] if isinstance(layer, nn.TransformerEncoder) and layer.layers else layer
    return bool(masks) and getattr(getattr(layer, "self_attn", None), "batch_first", False)
