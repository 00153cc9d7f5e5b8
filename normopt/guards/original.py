"""The way back: what the rewrite replaced, from which the original can be put together around the rest."""

import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from normopt.graph import generated
from normopt.graph.computed_weights import is_wrapped, unwrapped
from normopt.graph.dataflow import Refused
from normopt.graph.modules import WEIGHT_HOOKS, cell_contents, is_ours
from normopt.layers.reporting import Reports

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
TENSORS = ("_parameters", "_buffers")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_SAMPLES = 64
Slot = tuple[str, str]  # one of nn.Module's tables, or "" for the attributes; and a name in it


class Absent:
    """The content of a slot that is not there. A class, so that it is still itself after pickling."""


class Attachment:
    """A guard's stand-in for a method of a module."""

    module: nn.Module
    method: str


def slots(module: nn.Module) -> dict[Slot, Any]:
    held = {("", name): x for name, x in vars(module).items() if name not in _BOOKKEEPING}
    return held | {(table, name): x for table in (*TENSORS, "_modules") for name, x in vars(module)[table].items()}


def same(a: Any, b: Any) -> bool:
    try:
        return a is b or (type(a) is type(b) and not isinstance(a, Tensor) and bool(a == b))
    except (RuntimeError, ValueError):  # it holds tensors or arrays
        return False


def _first_float(model: nn.Module) -> Tensor | None:
    return next((x for x in itertools.chain(model.parameters(), model.buffers()) if x.is_floating_point()), None)


def _own_keys(module: nn.Module) -> set[str]:
    names = {name for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None}
    return names - module._non_persistent_buffers_set


def _sample(x: Tensor) -> Tensor:
    rows = x.detach().movedim(1, -1) if x.dim() == 4 else x.detach()  # spares a channels_last weight a copy
    return rows.flatten()[:: max(1, x.numel() // _SAMPLES) | 1].to("cpu", copy=True)


class Original:
    """Made before a rewrite of `model`, which is a copy of `source`. It keeps only what the rewrite then replaces.

    All else is read from the converted model when it is needed, and so follows whatever has been done to that.
    """

    def __init__(self, model: nn.Module, source: nn.Module) -> None:
        self.model, self.dtype = model, getattr(_first_float(model), "dtype", None)
        self.paths = {module: path for path, module in model.named_modules()}
        self.keys = {module: _own_keys(module) for module in model.modules()}  # in a state_dict
        self.kinds: dict[nn.Module, type[nn.Module]] = {}
        self.replaced: dict[nn.Module, dict[Slot, tuple[Any, Any]]] = {}  # as it was, and as the rewrite left it
        self.restrided: set[tuple[nn.Module, Slot]] = set()
        self._samples: dict[tuple[nn.Module, Slot], Tensor] = {}
        self._start: dict[nn.Module, tuple[dict[Slot, Any], dict[Slot, Any]]] = {}
        for module, twin in zip(model.modules(), source.modules(), strict=True):
            if not isinstance(module, torch.jit.ScriptModule):
                self._note(module, twin)
        self._first_kinds = dict(self.kinds)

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
        return vars(self) | {"kinds": {module: generated.lineage(kind) for module, kind in self.kinds.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, kinds={module: generated.build(*kind) for module, kind in state["kinds"].items()})

    def attachable(self) -> set[nn.Module]:
        """The modules that may refer to this. torch cannot pickle an fx GraphModule that is part of a cycle."""
        graphs = [m for m in self.model.modules() if isinstance(m, fx.GraphModule | torch.jit.ScriptModule)]
        return set(self.model.modules()).difference(*(graph.modules() for graph in graphs))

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
                    before = before.detach() if isinstance(before, Tensor) else before
                    replaced[slot] = before, Tensor if isinstance(after, Tensor) else after
            if type(module) is self.kinds[module]:
                del self.kinds[module]
            if replaced:
                self.replaced[module] = replaced

    def rewritten_tensors(self) -> Iterator[tuple[nn.Module, Slot]]:
        """The places of the converted model's tensors that the original does not have, or has with other values."""
        for module in self.model.modules():
            if module not in self.keys:
                yield from ((module, slot) for slot, x in slots(module).items() if isinstance(x, Tensor))
            yield from ((module, slot) for slot, (_, new) in self.replaced.get(module, {}).items() if new is Tensor)

    def seal(self) -> None:
        """Once the converted model has its dtype."""
        self._start.clear()
        self._first_kinds.clear()
        for module, replaced in self.replaced.items():
            for (table, name), (old, new) in list(replaced.items()):
                if isinstance(old, Tensor) and new is Absent and generated.has_forward(type(module)):
                    # Its `forward` no longer reads this, but a setter or the user may.
                    like = next(self.model.parameters(), old)
                    was_cast = old.is_floating_point() and like.is_floating_point() and like.dtype != self.dtype
                    kept = old.to(like.device, like.dtype if was_cast else old.dtype, copy=True)
                    module.register_buffer(name, kept, persistent=False)
                    del replaced[table, name]
        self._samples = {(module, slot): _sample(slots(module)[slot]) for module, slot in self.rewritten_tensors()}

    def wants_gradients(self) -> bool:
        return any(
            getattr(vars(module)[table or "_buffers"].get(name), "requires_grad", False)
            for module, (table, name) in self._samples
        )

    def edited(self) -> nn.Module | None:
        """A module whose rewritten weights have since been changed, so that the original's no longer go with them."""
        for (module, (table, name)), old in () if torch.compiler.is_exporting() else self._samples.items():
            x = (vars(module)[table] if table else vars(module)).get(name)
            if not isinstance(x, Tensor):
                return module
            new = _sample(x)
            casts = (old.dtype, torch.float16, torch.bfloat16) if old.is_floating_point() else (old.dtype,)
            if not any(torch.equal(new, old.to(dtype).to(new.dtype)) for dtype in casts):
                return module
        return None

    @contextlib.contextmanager
    def assembled(self, root: nn.Module, hooks: bool = True, method: str = "") -> Iterator[dict[nn.Module, nn.Module]]:
        """The original of each module under `root`. What these store in themselves reaches the converted ones."""
        assembly = _Assembly(self, hooks)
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
                    if x is not old.get((table, name), Absent) and table != "_modules":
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
                twin._parameters[name] = x if x is None or isinstance(x, nn.Parameter) else nn.Parameter(x.detach())
            for table in HOOKS:
                vars(twin)[table].update({key: x for key, x in vars(module)[table].items() if not is_ours(x)})
            module.__dict__, module.__class__ = vars(twin), type(twin)

    def _store(self, module: nn.Module, table: str, name: str, x: Any) -> None:
        if (table, name) in (replaced := self.replaced.get(module, {})):
            replaced[table, name] = x, replaced[table, name][1]
        else:
            (vars(module)[table] if table else vars(module))[name] = x
            Reports.count += 1


class _Assembly:
    def __init__(self, original: Original, hooks: bool) -> None:
        self._original, self._hooks = original, hooks
        self._gradients = original.wants_gradients() and not torch.jit.is_tracing()
        self._open: set[FunctionType] = set()
        self.twins: dict[nn.Module, nn.Module] = {}
        self._like, self._in_model = _first_float(original.model), set(original.model.modules())

    def twin(self, module: nn.Module) -> nn.Module:
        if module in self.twins:
            return self.twins[module]
        if isinstance(module, torch.jit.ScriptModule):
            return self.twins.setdefault(module, module)
        twin = self.twins[module] = object.__new__(self._original.kinds.get(module, type(module)))
        state = vars(twin)
        state.update({name: copy.copy(x) for name, x in vars(module).items() if name in _BOOKKEEPING})
        for table in (*TENSORS, "_modules"):
            state[table] = {}
        for (table, name), x in self._slots(module).items():
            if x is not Absent and not isinstance(x, Attachment):
                (state[table] if table else state)[name] = self._bound(x)
        for table in (*HOOKS, "_state_dict_hooks", "_load_state_dict_pre_hooks"):
            for key, hook in list(state[table].items()):
                if is_ours(getattr(hook, "hook", hook)) or not (self._hooks or isinstance(hook, WEIGHT_HOOKS)):
                    del state[table][key]
                elif table in HOOKS and not isinstance(hook, WEIGHT_HOOKS):
                    state[table][key] = functools.partial(_for_module, hook, module)
        state["_non_persistent_buffers_set"] -= self._original.keys.get(module, set())
        return twin

    def _slots(self, module: nn.Module) -> dict[Slot, Any]:
        found, replaced = slots(module), self._original.replaced.get(module, {})
        for slot, x in found.items():
            if module not in self._in_model and module in self._original.paths:  # so `.to()` has missed it
                found[slot] = x = self._placed(x)
            if (module, slot) in self._original.restrided and x is not None:
                found[slot] = x.clone(memory_format=torch.contiguous_format)
        for slot, (old, given) in replaced.items():
            if given is Tensor or same(found.get(slot, Absent), given):  # or else the user has set it since
                found[slot] = self._placed(old)
                if slot[0] == "_parameters" and isinstance(old, Tensor) and old.is_floating_point() and self._gradients:
                    found[slot] = found[slot].detach().requires_grad_()  # so that a backward pass gets to a hook
        return {slot: found[slot] for slot in (*replaced, *found)} if module in self._original.kinds else found

    def _placed(self, x: Any) -> Any:
        if not isinstance(x, Tensor) or self._like is None:
            return x
        was_cast = x.is_floating_point() and self._like.dtype != self._original.dtype
        return x.to(self._like.device, self._like.dtype if was_cast else x.dtype)

    def _bound(self, x: Any) -> Any:
        """With the twins in place of the modules that it refers to."""
        if isinstance(x, nn.Module):
            return self.twin(x)
        if type(x) in (list, tuple) and any(isinstance(item, nn.Module) for item in x):
            return type(x)(map(self._bound, x))
        if type(x) is dict and any(isinstance(item, nn.Module) for item in x.values()):
            return {key: self._bound(item) for key, item in x.items()}
        if isinstance(x, Attachment):
            return MethodType(getattr(type(self.twin(x.module)), x.method), self.twin(x.module))
        if isinstance(x, MethodType) and isinstance(x.__self__, nn.Module):
            twin, is_own = self.twin(x.__self__), getattr(type(x.__self__), x.__name__, None) is x.__func__
            return MethodType(getattr(type(twin), x.__name__, x.__func__) if is_own else self._bound(x.__func__), twin)
        if type(x) is functools.partial:
            return functools.partial(self._bound(x.func), *map(self._bound, x.args), **x.keywords)
        if isinstance(x, FunctionType) and (x.__closure__ or x.__defaults__) and x not in self._open:
            self._open.add(x)  # a function may close over itself
            cells, defaults = tuple(map(self._cell, x.__closure__ or ())), tuple(map(self._bound, x.__defaults__ or ()))
            self._open.remove(x)
            function = FunctionType(x.__code__, x.__globals__, x.__name__, defaults, cells)
            function.__kwdefaults__ = x.__kwdefaults__
            return function
        return x

    def _cell(self, cell: CellType) -> CellType:
        return cell if (bound := self._bound(x := cell_contents(cell))) is x else CellType(bound)


def _for_module(hook: Callable[..., Any], module: nn.Module, twin: nn.Module, *arguments: Any) -> Any:
    """A hook may tell by the module which of its layers is running."""
    return hook(module, *arguments)
