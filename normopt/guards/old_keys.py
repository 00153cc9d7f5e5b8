"""Read a state_dict that an earlier release's `cpu` module gave. Its fused layers had keys and forms of their own."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

_SQUEEZE_EXCITE = re.compile(r"(.*\.|)(reduce|expand)_(weight|bias)")
# A second name for the norm after a concatenation, and the grid that an int8 layer rounded a residual to.
_NEEDLESS = re.compile(r"(.*\.|)(?:cat_\d+\.norm\.\w+|output_scale|output_zero_point)")
_FUSED_NORM = re.compile(r"(.*\.|)(?:(?:batch|group)_norm_\d+\.(?:weight|bias)|[a-z_]+_\d+\.running_var)")


class NoPlace(Exception):
    """Names a key that is a fused layer's, and whose place in the plain layers is not certain."""


def renamed(
    module: nn.Module, given: Mapping[str, Any], own: Mapping[str, Any], old: Mapping[str, Any]
) -> dict[str, Any]:
    """`given` under the keys of `own`, which is the module's state_dict. `old` is its original's."""
    layers = {f"{path}." if path else "": layer for path, layer in module.named_modules(remove_duplicate=False)}
    state = dict(given)
    for key, x in given.items():
        if key in own or key in old:
            if key.endswith("running_var") and key in own:
                state[key] = _variance(key, layers[key.removesuffix("running_var")], given, own[key])
        elif (found := _SQUEEZE_EXCITE.fullmatch(key)) and found[1] in layers:
            matrix = given.get(f"{found[1]}{found[2]}_weight")
            place = _layer_like(matrix, found[1], own, key) + found[3]
            if place not in own or own[place].numel() != x.numel():
                raise NoPlace(key)
            state[place] = state.pop(key).reshape(own[place].shape)
        elif (found := _NEEDLESS.fullmatch(key)) and found[1] in layers:
            del state[key]
        elif _is_fused_norm(key, given, layers):
            raise NoPlace(key)
    return state


def _layer_like(matrix: Any, block: str, own: Mapping[str, Any], key: str) -> str:
    """The prefix of the one layer in the block whose weight has this matrix's shape."""
    weights = {name: x for name, x in own.items() if name.startswith(block) and name.endswith(".weight")}
    found = [name for name, x in weights.items() if x.shape[:2] == getattr(matrix, "shape", None)]
    if len(found) != 1:
        raise NoPlace(key)
    return found[0].removesuffix("weight")


def _variance(key: str, norm: nn.Module, given: Mapping[str, Any], own: Tensor) -> Any:
    """A spelt-out BatchNorm was stored as its scale and shift, with a mean of 0, and a variance and an eps of 0.5."""
    variance, mean = given[key], given.get(key.removesuffix("var") + "mean")
    if not isinstance(variance, Tensor) or not isinstance(mean, Tensor) or variance.is_meta:
        return variance
    if isinstance(norm, nn.modules.batchnorm._NormBase) or mean.any() or (variance != 0.5).any() or (own == 0.5).all():
        return variance
    if not isinstance(eps := getattr(norm, "eps", None), float):
        raise NoPlace(key)
    return torch.full_like(variance, 1 - eps)


def _is_fused_norm(key: str, given: Mapping[str, Any], layers: Mapping[str, nn.Module]) -> bool:
    """One that stood for a call of a function, in a module that keeps its tensors under other names."""
    prefix = key.rpartition(".")[0] + "." * ("." in key)
    if f"{prefix}num_batches_tracked" in given:
        return False
    found = _FUSED_NORM.fullmatch(key)
    return key.endswith("running_var") if prefix in layers else bool(found and found[1] in layers)
