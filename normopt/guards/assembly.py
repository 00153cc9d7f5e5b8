"""Put the original's modules together from the converted ones and what the rewrite replaced."""

import copy
import functools
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from normopt.errors import CheckFailed
from normopt.graph.modules import WEIGHT_HOOKS, cell_contents, is_ours
from normopt.graph.reads import BOOKKEEPING, HOOKS, names_in
from normopt.guards.slots import TENSORS, Absent, Attachment, Slot, first_float, is_attached, same, slots
from normopt.layers.layout import LAYOUT_HOOKS

if TYPE_CHECKING:
    from normopt.guards.original import Original


class Assembly:
    """Makes a twin of each module. Unless it is `deep`, a twin has the converted module's children, for pickle."""

    def __init__(self, original: "Original", hooks: bool, deep: bool = True) -> None:
        self._original, self._hooks, self._deep = original, hooks, deep
        self._gradients = deep and torch.is_grad_enabled() and original.wants_gradients() and not torch.jit.is_tracing()
        self._open: set[FunctionType] = set()
        self._placements: dict[Any, tuple[Tensor, Tensor]] = {}  # so that tied weights stay one tensor
        self.twins: dict[nn.Module, nn.Module] = {}

    def twin(self, module: nn.Module) -> nn.Module:
        if module in self.twins:
            return self.twins[module]
        guard = getattr(vars(module).get("__prepare_scriptable__"), "guard", self._original.guard)
        if isinstance(module, torch.jit.ScriptModule) or guard is not self._original.guard:  # which keeps it right
            return self.twins.setdefault(module, module)
        kind = self._original.kinds.get(module, type(module))
        if isinstance(module, fx.GraphModule) and not self._deep:  # which is pickled by its graph
            kind = type(type(module).__name__, (type(module),), {})
        if parametrize.is_parametrized(module) and kind is not type(module):
            kind = type(kind.__name__, (kind,), {name: getattr(type(module), name) for name in module.parametrizations})  # type: ignore[union-attr]
        elif module in self._original.reclassed:
            kind = type(module)
        twin = self.twins[module] = object.__new__(kind)
        state = vars(twin)
        state.update({name: copy.copy(x) for name, x in vars(module).items() if name in BOOKKEEPING})
        for table in (*TENSORS, "_modules"):
            state[table] = {}
        for (table, name), x in self._slots(module).items():
            if x is not Absent and not is_attached(module, name, x):
                (state[table] if table else state)[name] = self._bound(x)
        for table in (*HOOKS, "_state_dict_hooks", "_load_state_dict_pre_hooks"):
            for key, hook in list(state[table].items()):
                is_added = hook in LAYOUT_HOOKS if table in HOOKS else is_ours(getattr(hook, "hook", hook))
                if is_added or not (self._hooks or isinstance(hook, WEIGHT_HOOKS)):
                    del state[table][key]
                elif (
                    table in HOOKS and self._deep and not (isinstance(hook, WEIGHT_HOOKS) or reaches_into(hook, module))
                ):
                    state[table][key] = functools.partial(_for_module, hook, module)
        state["_non_persistent_buffers_set"] -= self._original.keys.get(module, set())
        return twin

    def _slots(self, module: nn.Module) -> dict[Slot, Any]:
        original = self._original
        found, replaced = slots(module), original.replaced.get(module, {})
        exposed, rewritten = original.exposed.get(module, ()), original.snapshots.get(module, ())
        kept = {name for (_, name), (_, new) in replaced.items() if new is Tensor and name not in rewritten}
        shown = {
            slot[1]: found.pop(slot)
            for slot in list(found)
            if slot[1] in exposed or (slot[1] in kept and slot in replaced)
        }
        for slot, x in found.items():
            if module in original.removed:  # so `.to()` has missed it
                found[slot] = x = self._placed(x, module)
            if (module, slot) in original.restrided and x is not None and self._deep:
                found[slot] = x.clone(memory_format=torch.contiguous_format)
        for slot, (old, given) in replaced.items():
            if old is not Absent and (slot[1] in exposed or slot[1] in kept):  # the one that the user can reach
                x = shown.get(slot[1], Absent)
            elif module in original.folded_again and slot[1] in rewritten:
                x = original.snapshots[module][slot[1]].clone(memory_format=torch.contiguous_format)
            elif given is Tensor or same(found.get(slot, Absent), given):  # or else the user has set it since
                factor = original.factors.get(module, {}).get(slot[1]) if isinstance(old, Tensor) else None
                x = old if factor is None else old * factor.to(old)
            else:
                continue
            found[slot] = self._placed(x, module)
            if slot[0] == "_parameters" and isinstance(x, Tensor) and not isinstance(found[slot], nn.Parameter):
                found[slot] = self._parameter(found[slot])
        return {slot: found[slot] for slot in (*replaced, *found)} if module in original.kinds else found

    def _parameter(self, x: Tensor) -> Tensor:
        if not self._deep:
            return nn.Parameter(x, requires_grad=False)
        if self._gradients and x.is_floating_point():  # so that a backward pass gets to a hook
            x = x.detach().requires_grad_()
            x.register_post_accumulate_grad_hook(_refuse_to_train)
        return x

    def _placed(self, x: Any, module: nn.Module) -> Any:
        """As `.to()` has placed the tensors of that module; or of the nearest around it that has any."""
        if not isinstance(x, Tensor):
            return x
        original, path = self._original, self._original.paths.get(module, "")
        like = None if module in original.removed else first_float(module)
        while like is None and module is not original.model:
            path = path.rpartition(".")[0]
            module = self._by_path[path]
            like = None if module in original.removed else first_float(module)
        if like is None:
            return x
        was_cast = x.is_floating_point() and like.dtype != (original.dtypes.get(module) or original.dtype)
        place = like.device, like.dtype if was_cast else x.dtype
        return self._placements.setdefault((id(x), *place), (x, x.to(*place)))[1]

    @functools.cached_property
    def _by_path(self) -> dict[str, nn.Module]:
        return {path: module for module, path in self._original.paths.items()}

    def _bound(self, x: Any) -> Any:
        """With the twins in place of the modules that it refers to."""
        if not self._deep and not (self._original.loaded and isinstance(x, nn.Module)):
            return MethodType(getattr(type(x.module), x.method), x.module) if isinstance(x, Attachment) else x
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


def reaches_into(hook: Any, module: nn.Module) -> bool:
    """Whether the hook's code names a layer or a tensor within the module."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    code = getattr(hook, "__code__", None) or getattr(type(hook).__call__, "__code__", None)
    held = (
        name for layer in module.modules() for (_, name), x in slots(layer).items() if isinstance(x, Tensor | nn.Module)
    )
    return code is not None and not names_in(code).isdisjoint(held)


def _refuse_to_train(_: Tensor) -> None:
    raise CheckFailed(
        "This call ran the original's layers, whose gradients do not reach the rewritten weights. To train, convert "
        "with train=True (--train). For the gradients of activations, call requires_grad_() on the input alone."
    )


def _for_module(hook: Callable[..., Any], module: nn.Module, twin: nn.Module, *arguments: Any) -> Any:
    """A hook may tell by the module which of its layers is running."""
    return hook(module, *arguments)
