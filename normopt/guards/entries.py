"""Put a guard in front of a model's methods. They become attributes, so that its modules keep their classes."""

import copy
import operator
import weakref
from typing import Any

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from normopt import trees
from normopt.errors import CheckFailed
from normopt.graph import generated
from normopt.graph.modules import duplicate, stored_tensors
from normopt.graph.reads import HOOKS
from normopt.guards import tracers
from normopt.guards.checkpoints import is_checkpoint_hook
from normopt.guards.guard import Guard, running
from normopt.guards.slots import Absent, Attachment
from normopt.ops import seals
from normopt.ops.observers import in_backward_pass, saves_through_hooks
from normopt.replay.replayer import parts

# Hugging Face's names for writing a checkpoint that the original's class is to read.
_SAVING = ("save_pretrained", "push_to_hub")

_entries: "weakref.WeakValueDictionary[str, Entry]" = weakref.WeakValueDictionary()


class Entry(Attachment):
    """One guarded method of one module. `kind` has the rewritten method, if the module's class does not."""

    _checkpointed = False  # whether its last call under a checkpoint came from inside the model

    def __init__(self, guard: Guard, module: nn.Module, method: str, kind: type | None = None) -> None:
        self.__setstate__({"guard": guard, "module": module, "method": method, "kind": kind})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.guard: Guard = state["guard"]
        self.module: nn.Module = state["module"]
        self.method: str = state["method"]
        self.kind: type | None = state.get("kind")
        self.__name__, self.token = self.method, str(id(self))  # Dynamo would make a number symbolic
        _entries[self.token] = self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a method is pickled; but a released pickle, which holds its guard, is pickled again as it came."""
        return super().__reduce_ex__(protocol) if self.guard.reopener is None else (getattr, (self.module, self.method))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Entry":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def __wrapped__(self) -> Any:
        """The method without the guard. `inspect` and the like look here."""
        return getattr(self.kind or type(self.module), self.method).__get__(self.module)

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__  # torch.export reads it

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        outer = running.guard
        if not is_dynamo_compiling() and saves_through_hooks():
            if not in_backward_pass():
                self._checkpointed = outer is self.guard
            elif self._checkpointed and outer is not self.guard:
                return self._recompute(args, keywords)
        if outer is self.guard:
            if parts.replayer is not None and parts.replayer is self.guard.replayer:
                return parts.replayer.serve(self.module, self.method, self.__wrapped__, args, keywords)
            return getattr(self.kind or type(self.module), self.method)(self.module, *args, **keywords)
        compiles = is_dynamo_compiling() or tracers.compiler_listens()
        if compiles and not _is_clear(self.token, tuple(keywords), *args, *keywords.values()):
            return torch.compiler.disable(self.__call__)(*args, **keywords)
        if not compiles and fx.Proxy in map(type, (*args, *keywords.values())):
            return self._trace(args, keywords)
        running.guard = self.guard
        try:
            if compiles:
                return getattr(self.kind or type(self.module), self.method)(self.module, *args, **keywords)
            return self.guard.serve(self.module, self.method, self.__wrapped__, args, keywords)
        finally:
            running.guard = outer

    def _recompute(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A checkpoint inside the model repeats this part of a call that has passed, and needs it done the same way."""
        outer, running.guard = running.guard, self.guard
        try:
            return self.__wrapped__(*args, **keywords)
        finally:
            running.guard = outer

    def _trace(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """torch.fx gets the original's code, which calls each rewritten layer on its own, and so through its guard."""
        tracer: Any = next(x for x in (*args, *keywords.values()) if isinstance(x, fx.Proxy)).tracer
        module, original = self.module, self.guard.original
        is_rewritten = original.kinds.get(module, type(module)) is not type(module) or module in original.replaced
        if is_rewritten and module is not tracer.root and self.method == "forward":
            return tracer.create_proxy("call_module", tracer.path_of_module(module), args, keywords)
        return getattr(type(module), self.method)(module, *args, **keywords)


def _is_clear(token: str, names: tuple[str, ...], *values: Any) -> bool:
    """Dynamo runs this as it compiles, on the real arguments. It compiles again for any that take another path."""
    return bool(torch.compiler.disable(_route_is_clear)(_entries[token], names, values))


# All that `torch.compiler.assume_constant_result` does, besides importing Dynamo.
_is_clear._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _route_is_clear(entry: Entry, names: tuple[str, ...], values: tuple[Any, ...]) -> bool:
    split, guard = len(values) - len(names), entry.guard
    keywords = dict(zip(names, values[split:], strict=True))
    with tracers.unobserved():
        route = guard.route(entry.module, entry.method, values[:split], keywords, False)
    state, alive = hash(guard.look()[1:]), weakref.ref(guard)  # Dynamo's cache outlives the model
    tracers.compile_again_unless(lambda: (found := alive()) is not None and hash(found.look()[1:]) == state)
    return route.obstacle is None


class _OnTensors(Entry):
    """For a method that could run layers, but may as well be there to change them."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return (super().__call__ if trees.tensors((args, keywords)) else self.__wrapped__)(*args, **keywords)


class _Added(Entry):
    """For a layer that the original does not have."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if running.guard is not self.guard:
            raise CheckFailed(
                f"This {type(self.module).__name__} was added by the conversion, and does a part of another layer's "
                "work, so it cannot be called on its own. Take the layers that you need before converting."
            )
        return type(self.module).forward(self.module, *args, **keywords)


class _Saving(Entry):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """A checkpoint for the original's class has to hold the original's weights."""
        self.guard.require_original(f"{self.method}() has to write the original's weights")
        return self.guard.original.call(self.module, self.method, args, keywords)


class _Scriptable(Entry):
    def __call__(self) -> nn.Module:
        """TorchScript compiles every path, and no guard: it gets the original where a path could break a rewrite."""
        if not self.guard.has_other_paths(self.module):
            return bare(self.module, share_tensors=True)
        self.guard.require_original("A script holds paths that need the original's layers")
        with self.guard.original.assembled(self.module) as twins:
            return twins[self.module]


class _Replicating(Entry):
    def __call__(self) -> nn.Module:
        """A replica for DataParallel shares its attributes, which would lead back to this module."""
        if self.module is self.guard.original.model and self.guard.has_other_paths(self.module):
            raise CheckFailed(
                "DataParallel's replicas have no guards, and some calls of this model need them. Use a copy of it on "
                "each device, or DistributedDataParallel."
            )
        replica: nn.Module = self.__wrapped__()
        _strip(replica)
        return replica


class _Moving(Entry):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        """The weights that arrive on XLA are looked at now, so that no call has to wait for the device."""
        module = self.__wrapped__(*args, **keywords)
        if any(x.device.type == "xla" for x in stored_tensors(self.module).values()):
            self.guard.look()
        return module


class _Copying(Entry):
    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        """A deep copy is of the rewritten layers, unlike a pickle."""
        kind, is_graph = type(self.module), isinstance(self.module, fx.GraphModule)  # of which each has its own class
        twin = memo[id(self.module)] = kind.__new__(kind) if is_graph else object.__new__(kind)
        twin.__setstate__(copy.deepcopy(self.module.__getstate__(), memo))
        if isinstance(twin, fx.GraphModule):
            twin.graph = twin.graph
        return twin


class _Pickling(Entry):
    def __call__(self, protocol: int) -> tuple[Any, ...]:
        """Each module is stored as its original. The model also stores how it is converted again."""
        guard, module = self.guard, self.module
        is_model = module is guard.original.model
        record = guard.record() if is_model and guard.reopener else None
        if record is None:
            guard.require_original("A part of a converted model is pickled as its original", module)
        reduced: Any = guard.original.plain(module).__reduce_ex__(protocol)
        make, arguments, *state = reduced
        if added := guard.added.get(module):  # a hook may be a local function, and the next call installs it again
            hooks = {
                name: type(x)(item for item in x.items() if item[0] not in added)
                for name, x in state[0].items()
                if name in HOOKS
            }
            state[0] = {name: x for name, x in (state[0] | hooks).items() if name not in added}
        if record is not None:
            kinds = tuple(x for x in arguments[:1] if isinstance(x, type))
            return guard.reopener, kinds, (make, arguments, state[0] if state else None, record)
        return operator.call, (make, *arguments), *state  # pickle would insist on the class that the module has now


def install(guard: Guard, methods: dict[nn.Module, list[str]], others: list[str]) -> None:
    """A module whose `forward` was generated gets its own class back, so that only a guarded call runs that code."""
    original = guard.original
    for module, names in methods.items():
        fast = type(module) if generated.is_only_forward_of(type(module), original.kinds.get(module)) else None
        module.__class__ = original.kinds[module] if fast else type(module)
        kinds: dict[str, type[Entry]] = dict.fromkeys(names, Entry if module in original.paths else _Added)
        kinds |= dict.fromkeys(others if module is original.model else (), _OnTensors)
        kinds |= {name: _Saving for name in _SAVING if hasattr(module, name)}
        kinds |= {"__prepare_scriptable__": _Scriptable, "_replicate_for_data_parallel": _Replicating}
        kinds |= {"_apply": _Moving} if module is original.model else {}
        kinds |= {"__reduce_ex__": _Pickling} if module in original.paths else {}
        if isinstance(module, fx.GraphModule) or not hasattr(module, "__deepcopy__"):
            kinds["__deepcopy__"] = _Copying
        for name, kind in kinds.items():
            vars(module).setdefault(name, kind(guard, module, name, fast))  # what the user has patched stays


def guards_in(model: nn.Module) -> list[Guard]:
    found = (x.guard for module in model.modules() for x in vars(module).values() if isinstance(x, Entry))
    return list(dict.fromkeys(found))


def bare(model: nn.Module, share_tensors: bool = False, scripted: bool = False) -> nn.Module:
    """A copy of the rewritten layers alone, for an exporter. Its file holds one path; unless it is `scripted`."""
    guards, memo = guards_in(model), dict[int, Any]()
    for x in () if share_tensors else (*model.parameters(), *model.buffers()):
        memo[id(x)] = nn.Parameter(seals.copy(x), x.requires_grad) if isinstance(x, nn.Parameter) else seals.copy(x)
    for guard in guards:
        exposed = [vars(module).get(name) for module, names in guard.original.exposed.items() for name in names]
        memo |= dict.fromkeys(map(id, [guard, guard.original, *filter(lambda x: x is not None, exposed)]), Absent)
    twin = duplicate(model, share_tensors, memo)
    for module in twin.modules():
        _strip(module)
    if scripted and any(guard.has_other_paths(model) for guard in guards):
        vars(twin)["__prepare_scriptable__"] = _Constant(vars(model)["__prepare_scriptable__"])
    return twin


class _Constant:
    """Calls a function, and is not copied."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self) -> Any:
        return self.function()

    def __deepcopy__(self, memo: Any) -> "_Constant":
        return self


def _strip(module: nn.Module) -> None:
    for name, x in list(vars(module).items()):
        if isinstance(x, Entry) or x is Absent:
            module.__class__ = getattr(x, "kind", None) or type(module)
            del vars(module)[name]
        elif name in ("_state_dict_hooks", "_load_state_dict_pre_hooks"):
            vars(module)[name] = type(x)({key: hook for key, hook in x.items() if not is_checkpoint_hook(hook)})
