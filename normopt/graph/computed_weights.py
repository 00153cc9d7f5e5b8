"""The tensors that torch computes for a module on each call: weight_norm, spectral_norm, pruning and the like."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from normopt.graph.dataflow import Refused, same_constant
from normopt.graph.modules import WEIGHT_HOOKS, duplicate, shell


def _weight_hooks(module: nn.Module) -> dict[int, object]:
    return {key: hook for key, hook in module._forward_pre_hooks.items() if isinstance(hook, WEIGHT_HOOKS)}


def is_wrapped(module: nn.Module) -> bool:
    return parametrize.is_parametrized(module) or bool(_weight_hooks(module))


def _computed_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    names = list(getattr(module, "parametrizations", ()))
    with torch.no_grad():
        for hook in _weight_hooks(module).values():
            hook(module, ())  # type: ignore[operator]
            names.append(getattr(hook, "name", None) or hook._tensor_name)  # type: ignore[attr-defined]
        return {name: getattr(module, name).detach().clone() for name in names}


def unwrapped(module: nn.Module) -> nn.Module:
    """The module with those tensors as parameters.

    torch's `remove_parametrizations` cannot be used: it edits a class that the caller's model shares with its copy.
    """
    scratch = duplicate(module)
    tensors, again = _computed_tensors(scratch), _computed_tensors(scratch)
    if not all(same_constant(tensors[name], again[name]) for name in tensors):
        raise Refused("the layer's weight differs from call to call")
    bare = shell(module)
    bare.__class__ = parametrize.type_before_parametrizations(module)
    bare._modules.pop("parametrizations", None)
    for key in _weight_hooks(module):
        del bare._forward_pre_hooks[key]
    bare._state_dict_hooks.clear()  # spectral_norm and weight_norm add hooks for the keys that go here
    bare._load_state_dict_pre_hooks.clear()
    for name, tensor in tensors.items():
        vars(bare).pop(name, None)
        for suffix in ("_g", "_v", "_u", "_orig", "_mask"):
            bare._parameters.pop(name + suffix, None)
            bare._buffers.pop(name + suffix, None)
        bare.register_parameter(name, nn.Parameter(tensor, requires_grad=tensor.is_floating_point()))
    return bare
