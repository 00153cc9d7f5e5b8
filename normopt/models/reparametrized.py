"""Weights that a checkpoint or a model keeps in parts: pruned, weight-normed or spectral-normed."""

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# The keys of the parts, under torch's hooks and under its parametrizations. The first has the weight's shape.
_FORMS = (
    ("mask", ("{}_orig", "{}_mask")),
    ("norm", ("{}_v", "{}_g")),
    ("norm", ("parametrizations.{}.original1", "parametrizations.{}.original0")),
    ("spectral", ("{}_orig", "{}_u", "{}_v")),
    ("spectral", ("parametrizations.{}.original", "parametrizations.{}.0._u", "parametrizations.{}.0._v")),
)


def find(names: Collection[str]) -> dict[str, tuple[str, list[str]]]:
    """For each weight that is in parts: its kind, and their keys."""
    found = {}
    for kind, forms in _FORMS:
        first = re.compile(r"(.*\.|)" + re.escape(forms[0]).replace(r"\{\}", r"(\w+)"))
        for match in filter(None, map(first.fullmatch, names)):
            parts = [match[1] + form.format(match[2]) for form in forms]
            if all(part in names for part in parts):
                found[match[1] + match[2]] = kind, parts
    return found


def _owner(name: str, layers: Mapping[str, nn.Module]) -> nn.Module | None:
    """The layer that has this key, under whatever prefix."""
    parts = name.split(".")
    return next((layers[end] for start in range(len(parts)) if (end := ".".join(parts[start:])) in layers), None)


def joined(tensors: dict[str, Tensor], layers: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """With each weight whole, unless the model keeps it in the same parts. `layers` has the model's, by their keys."""
    tensors = dict(tensors)
    for name, (kind, keys) in find(tensors).items():
        if all(_owner(key, layers) is not None for key in keys):
            continue
        whole, *rest = (tensors[key].double() for key in keys)
        try:
            if kind == "mask":
                whole = whole * rest[0]
            elif kind == "norm":
                whole = whole * rest[0] / _norm(whole, rest[0].shape)
            else:
                rows = whole.transpose(0, 1) if isinstance(_owner(name, layers), _TRANSPOSED) else whole
                whole = whole / (rest[0] @ rows.reshape(len(rows), -1) @ rest[1])
        except (RuntimeError, ValueError):  # they only have such names, and will be reported as unexpected
            continue
        tensors = {key: x for key, x in tensors.items() if key not in keys} | {name: whole}
    return tensors


def parted(state: dict[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With each whole weight in the parts that the model keeps it in, where those can give it back."""
    state = dict(state)
    for name, (kind, keys) in find(own).items():
        if name in state and kind != "spectral" and state[name].shape == own[keys[0]].shape and keys[0] not in state:
            whole = state.pop(name)
            second = torch.ones_like(whole) if kind == "mask" else _norm(whole.double(), own[keys[1]].shape)
            # A row of zeros has no direction, and any will do.
            state |= {keys[0]: whole if kind == "mask" else whole + (second == 0), keys[1]: second}
    return state


def _norm(weight: Tensor, shape: torch.Size) -> Tensor:
    """Over the axes that a weight norm's magnitude of this shape does not have."""
    if not shape:
        return weight.norm()
    if len(shape) != weight.dim():
        raise ValueError("not a weight norm")
    return weight.square().sum_to_size(shape).sqrt()
