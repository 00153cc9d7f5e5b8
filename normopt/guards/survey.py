"""Work out, once a rewrite is done, which code could break it, and so what the guards have to look at."""

import inspect
from collections import defaultdict

from torch import Tensor, nn

from normopt.graph import code, generated, reach
from normopt.graph.dataflow import Frame, Home, Trace
from normopt.guards.conditions import Ledger
from normopt.guards.original import Original

_TABLES = vars(nn.Module()).keys() - {"training"}


class Survey:
    """`before` are the traces of the original, and `after` those of the converted model."""

    def __init__(self, original: Original, ledger: Ledger, before: list[Trace], after: list[Trace], trains: bool):
        self._original, self._ledger = original, ledger
        self._frames: dict[nn.Module, list[Frame]] = defaultdict(list)
        for frame in (frame for trace in before for frame in trace.frames):
            self._frames[frame.module].append(frame)
        called = {frame.module for trace in after for frame in trace.frames}
        self.bypassed = self._frames.keys() - called
        changed = {module for module, kind in original.kinds.items() if type(module).forward is not kind.forward}
        changed |= {module for module, found in original.replaced.items() if any(t == "_modules" for t, _ in found)}
        self._changed = changed | self.bypassed
        ledger.recoded = set() if trains else self._changed  # a layer for training takes every path of its original
        ledger.lost = {
            (m, name)
            for m, found in original.replaced.items()
            for (_, name), (old, _) in found.items()
            if isinstance(old, Tensor)
        }
        self._in_use = {value.home for trace in after for values in trace.state.values() for value in values}
        self._parents: dict[nn.Module, list[nn.Module]] = defaultdict(list)
        for module in original.keys:
            for child in self._children(module):
                self._parents[child].append(module)
        self.suspects = self._find_suspects()
        self.entries = {module: self._guarded(module) for module in original.attachable() if self._is_entry(module)}

    def may_report(self) -> list[nn.Module]:
        """Those whose code is replaced or passed over anyway. Tools that look for torch's layers need their classes."""
        found = self._changed & self._original.attachable() - {self._original.model}
        return [m for m in found if not (type(m).__module__.startswith("torch.") and "weight" in m._parameters)]

    def _kind(self, module: nn.Module) -> type[nn.Module]:
        return self._original.kinds.get(module, type(module))

    def _children(self, module: nn.Module) -> list[nn.Module]:
        old = [old for old, _ in self._original.replaced.get(module, {}).values()]
        return [x for x in (*module._modules.values(), *old) if isinstance(x, nn.Module)]

    def _methods(self, module: nn.Module) -> list[str]:
        return ["forward", *code.entry_methods(module)]

    def _guarded(self, module: nn.Module) -> list[str]:
        """Of an inner module, not the methods that are steps of `forward`: their results may lead on to its layers."""
        steps = () if module is self._original.model else reach.from_methods(self._kind(module), "forward").names
        return [name for name in self._methods(module) if name == "forward" or name not in steps]

    def other_methods(self) -> list[str]:
        """The model's other public methods that could get at an altered tensor."""
        model = self._original.model
        return [
            name
            for name, method in code.methods(model).items()
            if not name.startswith("_") and not hasattr(nn.Module, name) and name not in self._methods(model)
            if code.answers(method) and self._ledger.is_at_risk(model, reach.from_methods(self._kind(model), name))
        ]

    def _mentions(self, module: nn.Module) -> reach.Mentions:
        """Of the original's code."""
        return reach.from_methods(self._kind(module), *self._methods(module))

    def _ancestors(self, module: nn.Module) -> set[nn.Module]:
        found: set[nn.Module] = set()
        pending = [module]
        while pending:
            pending += (more := set(self._parents[pending.pop()]) - found)
            found |= more
        return found

    def _takes_options(self, module: nn.Module) -> bool:
        """Whether its caller has a say in its path."""
        frames = self._frames.get(module)
        if not frames:
            return self._kind(module).forward is not nn.Module.forward  # a ModuleList is never called
        if not all(frame.tensors_only for frame in frames):
            return True
        return len(inspect.signature(self._kind(module).forward).parameters) != len(frames[0].args) + 1

    def _find_suspects(self) -> set[nn.Module]:
        """The modules whose code handles an altered tensor, or could; and those that tell such a module what to do."""
        ledger = self._ledger
        marked = {*ledger.passes, *(module for module, _ in ledger.lost)}
        suspects = {*ledger.inputs, *ledger.recoded}
        for module in set().union(*map(self._ancestors, marked)):
            if ledger.is_at_risk(module, self._mentions(module)):
                suspects.add(module)
        for module in set().union(*map(self._ancestors, suspects)):  # as in `self.block.raw = raw`
            mentions = self._mentions(module)
            for inner, opened in reach.within_reach(module, mentions).items():
                shared = opened and inner in suspects and mentions.other & self._mentions(inner).other - {"training"}
                suspects |= {module} if any(self._is_setting(inner, name) for name in shared or ()) else set()
        return suspects.union(*(self._ancestors(module) for module in suspects if self._takes_options(module)))

    def _is_entry(self, module: nn.Module) -> bool:
        """The model; and an inner module that can be called on its own, in more ways than were recorded."""
        if module is self._original.model:
            return True
        if module not in self._frames or not module._modules or self._ledger.is_altered(module):
            return False
        named = module in self._original.model._modules.values()  # as in `model.features(x)`
        several = len(self._guarded(module)) > 1 and any(inner in self.suspects for inner in module.modules())
        return named or several or self.is_open(module)

    def is_open(self, module: nn.Module) -> bool:
        """Whether a size or an option could send it down a path that breaks a rewrite."""
        frames = self._frames.get(module, [])
        sized = any(frame.reads_sizes for frame in frames) and self.minds_sizes(module)
        return sized or (module in self.suspects and bool(frames) and self._takes_options(module))

    def minds_sizes(self, module: nn.Module) -> bool:
        """torch.fx cannot trace a decision from a size, and the libraries' own layers are known to make none."""
        known = code.is_library(self._kind(module).__module__) and not self._children(module)
        return module in self.suspects and not known and not generated.has_forward(type(module))

    def attributes(self) -> tuple[set[Home], set[Home]]:
        """Those that can choose a path, and those whose value a rewrite has taken."""
        deciding, baked = set(), set()
        for module in self.suspects | self._changed:
            kind, own = self._kind(module), self._mentions(module).other
            around = [self._mentions(outer).other for outer in self._ancestors(module) & self.suspects]
            names = {name for name in own | (set().union(*around) - {"training"}) if self._is_setting(module, name)}
            if module in self._changed:
                read = () if module in self.bypassed else reach.from_methods(type(module), "forward").other
                baked |= {(module, name) for name in (names & own) - set(read)}
            if module in self.suspects and (module not in self._ledger.recoded or self._children(module)):
                deciding |= {(module, name) for name in names}
                deciding |= {(module, "forward")} if module._modules and kind is not nn.Sequential else set()
            if module in self.suspects and module not in self._ledger.recoded:  # as in `if self.head.raw:`
                for inner, opened in reach.within_reach(module, self._mentions(module)).items():
                    deciding |= {
                        (inner, name)
                        for name in own - {"training"}
                        if opened and name in vars(inner) and name not in _TABLES
                    }
        return deciding - baked, baked

    def _is_setting(self, module: nn.Module, name: str) -> bool:
        """An attribute that it has, or had, or takes from its class; or that its code asks whether it has."""
        if name.startswith(("__", "_reversed_padding")) or name in vars(nn.Module) or name in _TABLES:
            return False
        if ("", name) in self._original.replaced.get(module, {}) or name in vars(module):
            return True
        if hasattr(kind := self._kind(module), name):
            return isinstance(getattr(kind, name), bool | int | float | str | tuple | list | None)
        asks = {"getattr", "hasattr"} & self._mentions(module).other
        return bool(asks) and name in self._mentions(module).strings and not hasattr(module, name)

    def baked_tensors(self, constants: set[Home]) -> set[Home]:
        """Of these, those that the user can still reach, but that are not simply a layer's own weights."""
        settings = (v for module in self.suspects for frame in self._frames.get(module, ()) for v in frame.settings)
        return {
            (module, name)
            for module, name in constants.union(*(value.homes() for value in settings))
            if isinstance(getattr(module, name, None), Tensor)
            and ((module, name) not in self._ledger.lost or name in module._non_persistent_buffers_set)
            and (module._modules or (module, name) not in self._in_use)
        }
