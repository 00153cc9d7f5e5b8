"""Keep the original's checkpoint from being loaded over weights that a rewrite has changed."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from normopt.errors import InputError
from normopt.guards.original import Original
from normopt.ops.native.guards import observer

_MARK = "normopt"


class WrongLayout(InputError, RuntimeError):
    """A RuntimeError too, as torch's own refusal of a state_dict is."""


def _equal(a: Any, b: Tensor) -> bool:
    if not isinstance(a, Tensor) or a.shape != b.shape:
        return False
    slack = 1e-6 * float(b.abs().max()) if b.numel() and b.is_floating_point() else 0  # another machine's rounding
    return torch.allclose(a.to(b), b, rtol=0, atol=slack)


class Checkpoints:
    """The hooks on `state_dict` and `load_state_dict`."""

    def __init__(self, original: Original) -> None:
        self._original = original
        self._screened: set[nn.Module] = set()  # those whose share of a load an outer module has let through

    def install(self) -> None:
        rewritten = {module for module, _ in self._original.rewritten_tensors()} | self._original.replaced.keys()
        for module in self._original.attachable():
            if not rewritten.isdisjoint(module.modules()):
                module._register_state_dict_hook(self._mark)
                module._register_load_state_dict_pre_hook(self._screen, with_module=True)

    def _mark(self, module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
        metadata[_MARK] = {} if observer() else _fingerprints(state, prefix)

    def _screen(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        """Runs before anything is copied. torch hands it a copy of the dict, which it may change."""
        given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        if module in self._screened:
            self._screened.discard(module)
            return
        own = module.state_dict()
        with self._original.assembled(module) as twins:
            old = twins[module].state_dict()
        differing = {key for key in own | old if key not in own or key not in old or not _is(own[key], old[key])}
        concerned = sorted(differing & given.keys())
        mark, fingerprints = metadata.get(_MARK), _fingerprints(state, prefix)
        foreign = [key for key in concerned if not (key in own and _equal(given[key], own[key]))]
        known = not self._original.edited() and all(key in old and _equal(given[key], old[key]) for key in foreign)
        is_converted = set(concerned) == differing & own.keys() and (mark is not None or own.keys() != old.keys())
        if foreign and is_converted and not known:
            if changed := [
                key for key in foreign if mark and mark.get(key, fingerprints.get(key)) != fingerprints.get(key)
            ]:
                warnings.warn(
                    f"{prefix}{changed[0]} has been changed since state_dict() gave it. The conversion has rewritten "
                    "that tensor, so one from the original's checkpoint gives a wrong model. Load such a checkpoint "
                    "into the original, and convert that.",
                    stacklevel=1,
                )
        elif foreign:
            if not known:
                raise WrongLayout(
                    f"This state_dict seems to be the original model's, but the conversion has rewritten "
                    f"{len(concerned)} of its tensors, such as {prefix}{concerned[0]}. Nothing was loaded. "
                    "Load it into the original, and convert that. (If it is another conversion's, pass it as "
                    "state_dict() or torch.load gave it.)"
                )
            for key in differing:  # these are the very weights that were converted
                state.pop(prefix + key, None)
                state.update({prefix + key: own[key]} if key in own else {})
        self._screened = set(module.modules()) - {module}


def _fingerprints(state: dict[str, Any], prefix: str) -> dict[str, float]:
    """Each tensor's first value, which is enough to tell that it is another."""
    tensors = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
    real = {
        key: x for key, x in tensors.items() if type(x) is Tensor and x.is_cpu and x.is_floating_point() and x.numel()
    }
    return {key: x[(0,) * x.dim()].item() for key, x in real.items()}


def _is(a: Any, b: Any) -> bool:
    return not isinstance(a, Tensor) or (a.shape == b.shape and (a.data_ptr() == b.data_ptr() or torch.equal(a, b)))
