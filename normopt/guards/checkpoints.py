"""Keep the original's checkpoint from being loaded over weights that a rewrite has changed."""

from typing import Any

import torch
from torch import Tensor, nn

from normopt.errors import InputError
from normopt.guards import old_keys
from normopt.guards.original import Original
from normopt.guards.slots import slots
from normopt.ops import seals
from normopt.ops.observers import observer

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

    _is_screening = False

    def __init__(self, original: Original) -> None:
        self._original = original
        self._screened: set[nn.Module] = set()  # those whose share of a load an outer module has let through

    def install(self) -> None:
        rewritten = {module for module, _ in self._original.rewritten_tensors()} | self._original.replaced.keys()
        for module in self._original.attachable():
            if module is self._original.model or not rewritten.isdisjoint(module.modules()):
                module._register_state_dict_hook(self._mark)
                module._register_load_state_dict_pre_hook(self._screen, with_module=True)

    def _mark(self, module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
        """Once the original's layers have other weights than were converted, only their `state_dict` tells it all."""
        original = self._original
        if observer():
            metadata[_MARK] = {}
            return
        obstacle = original.guard.look().obstacle
        if original.stale and not (self._is_screening or original.loaded or (obstacle and obstacle.fatal)):
            for key in [key for key in state if key.startswith(prefix)]:
                del state[key]
            with original.assembled(module) as twins:
                state.update(twins[module].state_dict(prefix=prefix))
            return
        names = original.snapshots.get(module, ())
        metadata[_MARK] = {name: mark for name in names if (mark := _fingerprint(state.get(prefix + name)))}
        for x in state.values() if module is original.model else ():
            seals.lend(x) if isinstance(x, Tensor) else None

    def _screen(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
        """Runs before anything is copied. torch hands it a copy of the dict, which it may change."""
        given = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        if module in self._screened:
            self._screened.discard(module)
            return self._accept(module, given, metadata)
        obstacle = self._original.guard.look().obstacle
        was_edited, self._is_screening = bool(obstacle and obstacle.fatal) or self._original.loaded, True
        try:
            own = module.state_dict()
        finally:
            self._is_screening = False
        with self._original.assembled(module) as twins:
            old = twins[module].state_dict()
        was_fused = self._rename(module, state, prefix, given, own, old)
        differing = {key for key in own | old if key not in own or key not in old or not _is(own[key], old[key])}
        concerned = sorted(differing & given.keys())
        foreign = [key for key in concerned if not (key in own and _equal(given[key], own[key]))]
        known = not was_edited and all(key in old and _equal(given[key], old[key]) for key in foreign)
        is_marked = _MARK in metadata or was_fused or own.keys() != old.keys()
        is_converted = set(concerned) == differing & own.keys() and is_marked
        if foreign and (known or not is_converted):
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
        elif foreign:  # the whole of another conversion, with what its own rewrites have taken
            for path, layer in module.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
                for name, x in ((name, state.get(f"{path}.{name}".lstrip("."))) for _, name in slots(layer)):
                    if (layer, name) in self._original.baked and isinstance(x, Tensor):
                        self._original.accepted[layer, name] = x.detach().to("cpu", copy=True)
        if is_converted and not (foreign and known):
            self._original.guard.premises().put_back(module)
        self._screened = set(module.modules()) - {module}
        self._accept(module, {key: state[prefix + key] for key in own if prefix + key in state}, metadata)

    @staticmethod
    def _rename(module: nn.Module, state: dict[str, Any], prefix: str, given: dict[str, Any], *ours: Any) -> bool:
        """Bring an earlier release's keys up to date, in `state` and in `given`. Returns whether it had any."""
        try:
            new = old_keys.renamed(module, given, *ours)
        except old_keys.NoPlace as lost:
            raise WrongLayout(
                f"This state_dict seems to be from an earlier normopt, whose fused layer had {prefix}{lost}. Nothing "
                "was loaded. Load the original's weights into the original, and convert that. If you no longer have "
                "them, load this state_dict with that release, and save the whole module with torch.save."
            ) from None
        gone = given.keys() - new.keys()
        for key in gone:
            del state[prefix + key], given[key]
        given |= new
        state.update({prefix + key: x for key, x in new.items()})
        return bool(gone)

    def _accept(self, module: nn.Module, given: dict[str, Any], metadata: dict[str, Any]) -> None:
        """Tell the guard which values are another conversion's. It refuses a call with any others."""
        for name in self._original.snapshots.get(module, {}).keys() & given.keys():
            x, mark = given[name], metadata.get(_MARK, {}).get(name)
            if isinstance(x, Tensor) and (not isinstance(mark, tuple) or _matches(x, mark)):
                self._original.accepted[module, name] = x.detach().to("cpu", copy=True)


def is_checkpoint_hook(hook: Any) -> bool:
    return isinstance(getattr(getattr(hook, "hook", hook), "__self__", None), Checkpoints)


def _fingerprint(x: Any) -> tuple[float, float] | None:
    """Enough to tell that a tensor has been edited since `state_dict` gave it, in any layout."""
    if not (isinstance(x, Tensor) and seals.is_plain(x) and x.is_cpu and x.is_floating_point()):
        return None
    return float(x.detach().sum(dtype=torch.float64)), float(torch.linalg.vector_norm(x.detach(), dtype=torch.float64))


def _matches(x: Tensor, mark: tuple[float, ...]) -> bool:
    found = _fingerprint(x.detach().cpu()) or (0.0, 0.0)
    slack = torch.finfo(x.dtype).eps * mark[1] if x.is_floating_point() else 0
    return all(abs(ours - theirs) <= 4 * slack for ours, theirs in zip(found, mark, strict=True))


def _is(a: Any, b: Any) -> bool:
    return not isinstance(a, Tensor) or (a.shape == b.shape and (a.is_set_to(b) or torch.equal(a, b)))
