"""The way back: what the rewrite replaced, from which the original can be put together around the rest."""

import collections
import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from normopt.graph import generated
from normopt.graph.computed_weights import is_wrapped, unwrapped
from normopt.graph.dataflow import Home, Refused
from normopt.graph.modules import is_ours
from normopt.graph.reads import HOOKS
from normopt.graph.watch import Watch
from normopt.guards import edits
from normopt.guards.assembly import Assembly
from normopt.guards.slots import Absent, Slot, first_float, same, slots
from normopt.ops import seals

_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _own_keys(module: nn.Module) -> set[str]:
    names = {name for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None}
    return names - module._non_persistent_buffers_set


class Original:
    """Made before a rewrite of `model`, which is a copy of `source`. It keeps only what the rewrite then replaces.

    All else is read from the converted model when it is needed, and so follows whatever has been done to that.
    """

    guard: Any  # which knows what has been done to the converted model

    def __init__(self, model: nn.Module, source: nn.Module) -> None:
        self.model, self.dtype = model, getattr(first_float(model), "dtype", None)
        self.paths = {module: path for path, module in model.named_modules()}
        self.keys = {module: _own_keys(module) for module in model.modules()}  # in a state_dict
        self.kinds: dict[nn.Module, type[nn.Module]] = {}
        self.replaced: dict[nn.Module, dict[Slot, tuple[Any, Any]]] = {}  # as it was, and as the rewrite left it
        self.restrided: set[tuple[nn.Module, Slot]] = set()
        self._begin()
        self.dtypes.update({module: getattr(first_float(module), "dtype", None) for module in self.paths})
        self._start: dict[nn.Module, tuple[dict[Slot, Any], dict[Slot, Any]]] = {}
        for module, twin in zip(model.modules(), source.modules(), strict=True):
            if not isinstance(module, torch.jit.ScriptModule):
                self._note(module, twin)
        self._first_kinds = dict(self.kinds)

    def _begin(self) -> None:
        self.snapshots: dict[nn.Module, dict[str, Tensor]] = {}  # of the tensors that a rewrite gave other values
        self.exposed: dict[nn.Module, set[str]] = {}  # what a rewrite took away, and is a plain attribute now
        self.removed: set[nn.Module] = set()  # the original's modules that the converted model does not hold
        self.tied: set[Home] = set()  # the tensors that share their values with one that was replaced
        self.baked: set[Home] = set()  # the other tensors whose values a rewrite has taken
        self.factors: dict[nn.Module, dict[str, Tensor]] = {}  # by which the user has multiplied rewritten ones
        self.folded_again: set[nn.Module] = set()  # by a library, so that their originals have the folded weights now
        self.accepted: dict[Home, Tensor] = {}  # from another conversion's state_dict
        self.statistics: dict[nn.Module, dict[Slot, Tensor]] = {}  # the original's of rewritten buffers, at first
        self.stale: set[nn.Module] = set()  # the modules whose `state_dict` would not tell what they compute
        self.reclassed: set[nn.Module] = set()  # the modules that the user has given another class
        self.dtypes: dict[nn.Module, Any] = {}  # of each module's first floats, before any cast
        self.loaded: set[nn.Module] = set()  # the modules that have those now, and so have no original

    def _note(self, module: nn.Module, twin: nn.Module) -> None:
        """Tensors are taken from the source, which is alive anyway, so that the copy's can be freed."""
        held, plain = slots(module), module
        if is_wrapped(module):  # torch's parametrized classes cannot be pickled
            with contextlib.suppress(Refused):
                plain = twin = unwrapped(twin)
        old = held if plain is module else slots(plain)
        old |= {slot: x for slot, x in slots(twin).items() if isinstance(x, Tensor)}
        marks = {slot: weakref.ref(x) for slot, x in slots(module).items() if isinstance(x, Tensor)}
        self.kinds[module], self._start[module] = type(plain), (old, marks)
        if isinstance(twin, fx.GraphModule):  # whose class an edit changes in place
            self.kinds[module] = generated.with_forward(nn.Module, twin.graph)

    def __getstate__(self) -> dict[str, Any]:
        kinds = {module: generated.lineage(kind) for module, kind in self.kinds.items()}
        return getattr(self, "_released", vars(self)) | {"kinds": kinds}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_samples" in state:  # from a released pickle, which is pickled again as it came
            self._released = state
            self._begin()
        vars(self).update(state, kinds={module: generated.build(*kind) for module, kind in state["kinds"].items()})

    def attachable(self) -> set[nn.Module]:
        modules = {*self.model.modules(), *self.paths}
        return modules.difference(*(m.modules() for m in modules if isinstance(m, torch.jit.ScriptModule)))

    def finish(self) -> None:
        """Once the passes are done; and again if there are more, until `seal`."""
        self.kinds, self.replaced = dict(self._first_kinds), {}
        for module, (old, marks) in self._start.items():
            new, replaced = slots(module), {}
            if is_wrapped(module):  # still, so the rewrite has left it alone
                del self.kinds[module]
                continue
            for slot in old | new:
                before, after = old.get(slot, Absent), new.get(slot, Absent)
                if slot in marks and marks[slot]() is after is not None:
                    if after.dim() == 4 and before.stride() != after.stride():
                        self.restrided.add((module, slot))
                elif not same(before, after):
                    replaced[slot] = before, Tensor if isinstance(after, Tensor) else after
            if type(module) is self.kinds[module]:
                del self.kinds[module]
            if replaced:
                self.replaced[module] = replaced

    def rewritten_tensors(self) -> Iterator[tuple[nn.Module, Slot]]:
        """The places of the converted model's tensors that the original does not have, or has with other values."""
        for module in dict.fromkeys((*self.model.modules(), *self.paths)):
            if module not in self.keys:
                yield from ((module, slot) for slot, x in slots(module).items() if isinstance(x, Tensor))
            yield from ((module, slot) for slot, (_, new) in self.replaced.get(module, {}).items() if new is Tensor)

    def seal(self) -> None:
        """Once the converted model has its dtype."""
        modules, attachable = set(self.model.modules()), self.attachable()
        live = {id(x): (module, name) for module in modules for (_, name), x in slots(module).items()}
        olds = [old for replaced in self.replaced.values() for old, _ in replaced.values() if isinstance(old, Tensor)]
        uses, copies = collections.Counter(map(id, olds)), {id(x): seals.copy(x, private=True) for x in olds}
        for module, replaced in self.replaced.items():
            for (table, name), (old, new) in replaced.items():
                if isinstance(old, Tensor):
                    shared = (mark := self._start[module][1].get((table, name))) and mark()
                    is_live = shared is not None and live.get(id(shared), (module,))[0] is not module
                    self.tied |= {live[id(shared)]} if is_live else set()
                    self.tied |= {(module, name)} if is_live or uses[id(old)] > 1 else set()
                    replaced[table, name] = (old := shared if is_live else copies[id(old)]), new
                is_lost = id(old) not in live if isinstance(old, Tensor) else table == "_modules" and old not in modules
                is_free = all(key != name for _, key in slots(module))
                if new is Absent and is_lost and is_free and module in attachable:
                    vars(module)[name] = old
                    self.exposed.setdefault(module, set()).add(name)
        for x in (*self.model.parameters(), *self.model.buffers()):
            seals.seal_if_large(x, private=True)
        self._start.clear()
        self._first_kinds.clear()
        self.take_snapshots()

    def take_snapshots(self) -> None:
        """Not of a layer that has the original's values under the original's names, as those are edited alike."""
        self.converted = {*self.model.modules(), *self.paths}  # unlike the layers that the user adds
        self.removed = self.paths.keys() - set(self.model.modules())
        found: dict[nn.Module, dict[str, Tensor]] = {}
        for module, slot in self.rewritten_tensors():
            found.setdefault(module, {})[slot[1]] = slots(module)[slot]
        for module, tensors in found.items():
            olds = {name: old for (_, name), (old, _) in self.replaced.get(module, {}).items() if _is_float(old)}
            kept = {name: x for (_, name), x in slots(module).items() if name in olds}
            if tensors.keys() != olds.keys() or not all(edits.is_same(kept[name], olds[name].cpu()) for name in olds):
                self.snapshots[module] = {name: seals.copy(x if x.is_cpu else x.cpu()) for name, x in tensors.items()}
                buffers = {slot: old for slot, (old, new) in self.replaced.get(module, {}).items() if new is Tensor}
                self.statistics[module] = {
                    s: x.clone() for s, x in buffers.items() if s[0] == "_buffers" and _is_float(x)
                }

    def held_back(self, module: nn.Module, watch: Watch) -> dict[str, Any]:
        """What the converted module does not read of the original's, and the user or the way back can still change."""
        found, replaced = {name: x for (_, name), x in slots(module).items()}, self.replaced.get(module, {})
        is_folded = module in self.snapshots  # so that a bias which it is given would come after the fold
        held: dict[str, Any] = {name: "absent" for name, x in module._parameters.items() if x is None and is_folded}
        for (table, name), (old, new) in replaced.items():
            is_child = table == "_modules" and name in self.exposed.get(module, ())
            if is_child or (isinstance(old, Tensor) and new is None):
                held[name] = found.get(name, Absent)
            elif table == "_buffers" and name in self.snapshots.get(module, ()):  # as running statistics do in training
                held[f"original {name}"] = old
                watch.add(replaced)
        return held

    def untied(self, module: nn.Module, name: str) -> Tensor | None:
        """The original's tensor of this name, unless an edit of it would reach another layer too."""
        olds = (old for (_, key), (old, _) in self.replaced.get(module, {}).items() if key == name and _is_float(old))
        return None if (module, name) in self.tied else next(olds, None)

    def scaled_throughout(self) -> Home | None:
        """A loop over `parameters()` scales every folded one, and misses those that the folds have taken."""
        folded = [(m, name) for m, names in self.snapshots.items() for name in names if name in m._parameters]
        is_all = len(folded) > 1 and all(name in self.factors.get(module, ()) for module, name in folded)
        lost = (slot for module, names in self.exposed.items() for slot in self.replaced[module] if slot[1] in names)
        return folded[0] if is_all and any(table == "_parameters" for table, _ in lost) else None

    def wants_gradients(self) -> bool:
        weights = (module._parameters.get(name) for module, names in self.snapshots.items() for name in names)
        return any(x is not None and x.requires_grad for x in weights)

    def was_cast(self) -> bool:
        return getattr(first_float(self.model), "dtype", None) != self.dtype

    def is_uncast(self, module: nn.Module, table: str, name: str, old: Any) -> bool:
        """Whether this tensor of the original's is kept here alone, in the dtype that it was converted in."""
        return _is_float(old) and (name in self.snapshots.get(module, ()) or name in self.exposed.get(module, ()))

    def plain(self, module: nn.Module) -> nn.Module:
        """The original of one module, around the children that it has now; unless those have none to stand for."""
        return Assembly(self, hooks=True, deep=False).twin(module)

    @contextlib.contextmanager
    def assembled(self, root: nn.Module, hooks: bool = True, method: str = "") -> Iterator[dict[nn.Module, nn.Module]]:
        """The original of each module under `root`. What these store in themselves reaches the converted ones."""
        assembly = Assembly(self, hooks)
        vars(assembly.twin(root)).pop(method, None)  # a wrapper around the method that is called has already run
        start = {module: slots(twin) for module, twin in assembly.twins.items() if twin is not module}
        first_new_hook = RemovableHandle.next_id
        try:
            yield assembly.twins
        finally:
            for module, old in start.items():
                for table in (*HOOKS, *_HOOK_OPTIONS) if first_new_hook != RemovableHandle.next_id else ():
                    added = vars(assembly.twins[module])[table].items()  # as transformers does at the first need
                    vars(module)[table].update({key: hook for key, hook in added if key >= first_new_hook})
                for (table, name), x in slots(assembly.twins[module]).items():
                    trained = table == "_buffers" and module.training and (table, name) in self.replaced.get(module, ())
                    is_twin = table == "_modules" and ((table, name) in old or x in assembly.twins.values())
                    if (x is not old.get((table, name), Absent) or trained) and not is_twin:
                        self._store(module, table, name, x)

    def call(self, module: nn.Module, method: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        with self.assembled(module, method=method) as twins:
            return getattr(twins[module], method)(*args, **keywords)

    def restore(self) -> None:
        """Turn the converted model itself back into the original."""
        with self.assembled(self.model) as twins:
            pass
        modules: dict[Any, Any] = {twin: module for module, twin in twins.items()}
        for module, twin in twins.items():
            twin._modules = {name: modules.get(child, child) for name, child in twin._modules.items()}
            for name, x in twin._parameters.items():
                own = module._parameters.get(name)
                if (module, ("_parameters", name)) in self.restrided and x is not None and own is not None:
                    own.data, x = x.detach(), own  # the same object, so that it stays tied, or frozen
                twin._parameters[name] = x if x is None or isinstance(x, nn.Parameter) else nn.Parameter(x.detach())
            for table in HOOKS:
                vars(twin)[table].update({key: x for key, x in vars(module)[table].items() if not is_ours(x)})
            module.__dict__, module.__class__ = vars(twin), type(twin)

    def _store(self, module: nn.Module, table: str, name: str, x: Any) -> None:
        replaced = self.replaced.get(module, {})
        kept = [slot for slot, (_, new) in replaced.items() if slot[1] == name and new is Tensor]
        if name in self.exposed.get(module, ()):
            table = ""
        elif kept and name not in self.snapshots.get(module, ()):
            table = kept[0][0]
        elif (table, name) in replaced:
            replaced[table, name] = x, replaced[table, name][1]
            return
        (vars(module)[table] if table else vars(module))[name] = x
