"""What a conversion took for granted about each module, and whether that is still so."""

import copy
import threading
from collections import ChainMap
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from normopt.graph.modules import is_ours
from normopt.graph.profiling import Ran
from normopt.graph.reads import BOOKKEEPING, HOOKS, TABLES, Reader, TooMuch, by_shape, class_members, names_in
from normopt.graph.watch import Watch
from normopt.guards import edits, tracers
from normopt.guards.assembly import reaches_into
from normopt.guards.obstacles import Obstacle, Obstacles
from normopt.guards.original import Original
from normopt.guards.slots import is_attached
from normopt.ops import seals

Place = tuple[Any, str]  # a module, or the id of a class's or a Python module's namespace; and a name in it
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{table}") for table in HOOKS]
_MOST_RESTLESS = 32
_looking = threading.RLock()


@dataclass(eq=False)
class Premise:
    """About one module. What its code reads is either *baked* into a rewrite, or can only choose a path."""

    module: nn.Module
    kind: type  # the original's class
    inner: bool  # whether its calls are other than the original's, so that a hook or a new layer would see that
    recoded: bool  # whether the code that called its children is gone
    ran: Ran | None = None  # None if nothing that its code reads can break a rewrite
    holders: list[nn.Module] = field(default_factory=list)  # the inner modules whose attributes that code can read
    bakes: bool = False
    live: Collection[str] = ()  # the attributes that its new code still reads
    stores: bool = False  # whether it keeps tensors from call to call, whose values are data
    constants: dict[str, Tensor] = field(default_factory=dict)  # its tensors that are baked, as they were

    def __post_init__(self) -> None:
        self.children, self.hooks, self.now_kind = dict(self.module._modules), set(self.user_hooks()), type(self.module)
        self.settings: dict[Place, Hashable] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Premise":
        """The copy of an fx GraphModule has a class of its own."""
        twin = memo[id(self)] = object.__new__(Premise)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        if self.now_kind is type(self.module):
            twin.now_kind = type(twin.module)
        return twin

    def user_hooks(self) -> dict[int, Any]:
        return {key: hook for table in HOOKS for key, hook in vars(self.module)[table].items() if not is_ours(hook)}

    def read(self, watch: Watch, original: Original) -> dict[Place, Hashable]:
        if self.ran is None:
            return {}
        module, found, names = self.module, {}, set[str]()
        reader = Reader(watch, by_shape if self.stores else by_value, original.paths, follows_calls=True)
        reader.add_codes(self.ran.codes, {"forward", *self.ran.names})
        reader.read(self.kind)
        used = set(self.ran.names).union(*map(names_in, self.ran.foreign()))
        while new := reader.names - names - BOOKKEEPING:  # an attribute may be a function, which names more
            names |= new
            for holder in (module, *self.holders):
                watch.add(own := vars(holder))
                shared = [] if holder is module else class_members(original.kinds.get(holder, type(holder)), watch)
                members = ChainMap(own, *shared)
                named = set[str]().union(*(new.intersection(table) for table in members.maps))
                for name in sorted(own.keys() - BOOKKEEPING if reader.reflects and holder is module else named):
                    x = members[name]
                    is_method = isinstance(x, FunctionType | property) and name not in own
                    if not (
                        is_method
                        or name in original.exposed.get(holder, ())
                        or is_attached(holder, name, x)
                        or edits.is_hollow(x)
                        or (holder is not module and type(x) is torch.Size and name not in used)  # as a last size is
                    ):
                        found[holder, name] = reader.read(x, name)
        for name, x in original.held_back(module, watch).items():
            if not edits.is_hollow(x):
                found[module, name] = by_value(x, watch) if isinstance(x, Tensor) else x
        if module is original.model:  # its guard has been reached all the same
            found.pop((module, "forward"), None)
        # A library's Python module gains names as others are imported, and code that ran cannot have read those.
        known = reader.shared if self.settings is None else self.settings
        return found | {key: x for key, x in reader.shared.items() if key in known or key[0] in reader.growing}


def by_value(x: Tensor, watch: Watch) -> Hashable:
    watch.add_tensor(x)
    return edits.contents(x) if seals.is_plain(x) or x.device.type == "xla" else (type(x), x.dim())


class State(NamedTuple):
    watch: Watch  # holds for as long as the rest is true
    key: Hashable  # the changes that can only choose another path
    obstacle: Obstacle | None  # a change that the rewritten layers would not follow


class Premises:
    def __init__(self, premises: list[Premise], original: Original, obstacles: Obstacles, inner: set[nn.Module]):
        self._premises, self._original, self._obstacles, self._inner = premises, original, obstacles, inner
        self.forget()
        self.look()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_states": {}, "_last": None}

    def forget(self) -> None:
        self._states: dict[Premise, State] = {}
        # With it, those that changed last time. They may on each call, and so are kept out of its watch.
        self._last: tuple[State, list[Premise]] | None = None

    def look(self) -> State:
        last = self._last
        is_steady = last and last[0].watch.holds()
        if last and is_steady and all(self._states[premise].watch.holds() for premise in last[1]):
            return last[0]
        with _looking, tracers.unobserved():
            suspects = last[1] if last and is_steady else self._premises
            changed = [p for p in suspects if p not in self._states or not self._states[p].watch.holds()]
            self._states |= {premise: self._examine(premise) for premise in changed}
            if last and is_steady:
                watch, restless = last[0].watch, last[1]
            else:
                restless = changed if len(changed) <= _MOST_RESTLESS else []
                watch = Watch(state.watch for premise, state in self._states.items() if premise not in restless)
            obstacles = [state.obstacle for state in self._states.values() if state.obstacle]
            if scaled := self._original.scaled_throughout():
                obstacles.append(self._obstacles.edit(*scaled))
            if any(list(map(watch.add, _GLOBAL_HOOKS))) and self._inner:
                obstacles.append(Obstacle("a hook for all modules would see the rewritten ones"))
            key = frozenset((premise.module, state.key) for premise, state in self._states.items() if state.key)
            state = State(watch, key, max(obstacles, key=lambda found: found.fatal, default=None))
            self._last = state, restless
        return state

    def put_back(self, root: nn.Module) -> None:
        """What a converted `state_dict` does not hold goes back to how it was converted, when one is loaded."""
        inside, original = {root, *root.modules(), *self._original.removed}, self._original
        for premise in (premise for premise in self._premises if premise.module in inside):
            for name in premise.constants.keys() & original.exposed.get(premise.module, ()):
                if not edits.is_same(vars(premise.module).get(name), premise.constants[name]):
                    vars(premise.module)[name] = seals.copy(premise.constants[name])
            for slot, old in original.statistics.get(premise.module, {}).items():
                original.replaced[premise.module][slot] = old.clone(), Tensor

    def watch(self) -> Watch:
        """Holds for as long as nothing changes at all."""
        with _looking:
            return Watch([self.look().watch, *(state.watch for state in self._states.values())])

    def _examine(self, premise: Premise) -> State:
        module, watch, at = premise.module, Watch(), self._obstacles.at
        for watched in (module, vars(module), *(vars(module)[table] for table in (*TABLES, *HOOKS))):
            watch.add(watched)
        obstacles = [*self._tensors(premise, watch), *self._children(premise)]
        try:
            now = premise.read(watch, self._original)
        except (TooMuch, RecursionError):
            now = premise.settings or {}
            obstacles.append(at(module, ", whose code can reach too much Python data to watch"))
        then = premise.settings = now if premise.settings is None else premise.settings
        changed = {place: now.get(place) for place in then | now if now.get(place) != then.get(place)}
        for holder, name in changed:
            is_hollow = isinstance(holder, nn.Module) and edits.is_hollow(vars(holder).get(name))
            is_live = name in premise.live and (holder is module or name == "training")
            if not is_hollow and ((premise.bakes and not is_live) or (premise.inner and name == "forward")):
                what = "eval mode" if name == "training" else f"the `{name}` that it had then"
                obstacles.append(at(module, f" for {what}"))
        added = [hook for key, hook in premise.user_hooks().items() if key not in premise.hooks]
        if added and (premise.inner or any(self._could_break(hook, module) for hook in added)):
            obstacles.append(at(module, ", which has been given a hook since"))
        reclassed = type(module) is not premise.now_kind
        (self._original.reclassed.add if reclassed else self._original.reclassed.discard)(module)
        if reclassed and (premise.inner or premise.bakes):
            is_lost = premise.recoded and isinstance(module, fx.GraphModule)  # whose class holds the rewritten code
            how = ", which has been given another class since" + ". Do that before converting" * is_lost
            obstacles.append(at(module, how, fatal=is_lost))
        children = () if module._modules == premise.children else tuple(module._modules.items())
        reordered = () if list(module._modules) == list(premise.children) else tuple(module._modules)
        key: Any = (frozenset(changed.items()), children, reordered, type(module))
        is_new = any(key[:3]) or reclassed
        return State(watch, key if is_new else None, max(obstacles, key=lambda found: found.fatal, default=None))

    def _could_break(self, hook: Any, module: nn.Module) -> bool:
        """It runs within the guarded call, where a rewritten layer is not right on its own."""
        return (
            module is not self._original.model
            and reaches_into(hook, module)
            and not self._inner.isdisjoint(module.modules())
        )

    def _children(self, premise: Premise) -> list[Obstacle]:
        now = premise.module._modules
        if list(now.items()) == list(premise.children.items()):
            return []
        gone = {name: child for name, child in premise.children.items() if child not in now.values()}
        found = [self._obstacles.replacement(old, now.get(name)) for name, old in gone.items() if old in self._inner]
        return found + [self._obstacles.at(premise.module, ", whose layers have been changed since")] * premise.recoded

    def _tensors(self, premise: Premise, watch: Watch) -> list[Obstacle]:
        module, original, found = premise.module, self._original, []
        rewritten = original.snapshots.get(module, {})
        original.factors.pop(module, None)
        original.loaded.discard(module)
        original.folded_again.discard(module)
        for name, old in (premise.constants | rewritten).items():
            x = next((table[name] for table in (module._parameters, module._buffers) if name in table), None)
            was_in_table = any((table, name) in original.replaced.get(module, ()) for table in TABLES)
            x = (
                vars(module).get(name) if x is None and not (was_in_table and name in rewritten) else x
            )  # where `prune` puts what it computes
            if edits.is_same(x, old):
                if x is not None and x.dtype == old.dtype and seals.is_large(x) and seals.can_share(x):
                    (rewritten if name in rewritten else premise.constants)[name] = seals.copy(x)
            elif edits.is_hollow(x):
                continue
            elif edits.is_same(x, original.accepted.get((module, name))):
                original.loaded.add(module)
            elif name not in rewritten:
                found.append(self._obstacles.at(module, f" for the `{name}` that it had then"))
            elif edits.is_folded_again(
                module._parameters, rewritten, {key: original.untied(module, key) for key in rewritten}
            ):
                original.folded_again.add(module)
                found.append(self._obstacles.at(module, ", into which its norm has been folded again since"))
            elif (factor := edits.factor(x, old, original.untied(module, name))) is not None:
                original.factors.setdefault(module, {})[name] = factor
                found.append(self._obstacles.at(module, f", whose `{name}` has been edited since"))
            else:
                found.append(self._obstacles.edit(module, name))
            if isinstance(x, Tensor):
                # A launch of a kernel breaks a seal, and to compare a layer's weights again would wait for the GPU.
                by_version = seals.is_remote(x) and name in rewritten and not x.is_inference()
                watch.add_tensor(x, values=not by_version)
                watch.add_probe(lambda x=x: x._version) if by_version else None  # type: ignore[misc]
        (original.stale.add if found else original.stale.discard)(module)
        return found
