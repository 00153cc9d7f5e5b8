"""What can stand between a call and the rewritten layers, and what to tell the user about it."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from torch import nn

from normopt.graph.dataflow import Home
from normopt.guards.conditions import Ledger
from normopt.guards.original import Original
from normopt.guards.watch import Changes, Watch


@dataclass(frozen=True)
class Obstacle:
    cause: str
    exclude: str | None = None  # the module whose exclusion lifts it
    certain: bool = False  # whether the rewritten layers would give a wrong result, and not just a hook a wrong view
    warning: bool = False  # the original's layers cannot serve either: the call goes on, and the user is warned
    doubt: str | None = None  # what the original's layers take for granted, which the user is warned of

    def text(self) -> str:
        way_out = f"; convert with exclude=[{self.exclude!r}] (--exclude) to lift this" if self.exclude else ""
        return self.cause + way_out


class Obstacles:
    def __init__(
        self, original: Original, ledger: Ledger, watch: Watch, baked: Collection[Home], bypassed: Collection[nn.Module]
    ) -> None:
        self._original, self._ledger, self._watch = original, ledger, watch
        self._baked, self._bypassed = set(baked), set(bypassed)

    def _name(self, module: nn.Module) -> str:
        return self._original.paths.get(module) or "the model"

    def _at(self, module: nn.Module, cause: str, certain: bool = False) -> Obstacle:
        return Obstacle(cause, self._original.paths.get(module) or None, certain)

    def _rewrite(self, module: nn.Module) -> str:
        return f"{self._ledger.passes.get(module, 'the conversion')} has rewritten {self._name(module)}"

    def on_path(self, module: nn.Module) -> Obstacle:
        return self._at(module, f"{self._rewrite(module)} for another path than this call takes", certain=True)

    def among(self, changes: Changes) -> Obstacle | None:
        """The first change that the rewritten layers would not follow. The rest only make a signature new."""
        ledger, baked = self._ledger, [home for home in changes.attributes if home in self._baked]
        if any(name == "training" for _, name in baked):
            cause = (
                "This model was converted for inference, so it does not run in training mode as the original does. "
                "Call .eval(), or convert with train=True (--train)"
            )
            return Obstacle(cause, warning=True)
        for parent, children in changes.children.items():
            gone: set[Any] = set(self._watch.children[parent].values()) - {*children.values(), None}
            for child in gone:
                holds_folds = any(module is child for module, _ in ledger.lost) and any(
                    True for _ in child.parameters()
                )
                if holds_folds and ledger.is_altered(child) and not _is_another(child, parent, self._watch, children):
                    cause = (
                        f"{self._rewrite(child)} to do a neighbour's work too, and the layer that has replaced it may "
                        "not. Replace it before converting"
                    )
                    return Obstacle(cause, warning=True)
                if ledger.is_altered(child) or child in self._bypassed or parent in ledger.recoded:
                    found = self._at(child, f"{self._rewrite(child)}, which has been replaced since")
                    doubt = f"{found.cause}. The new layer must not be made from its weights, which hold a fold."
                    return dataclasses.replace(found, doubt=doubt if holds_folds and ledger.is_altered(child) else None)
        for module, name in (*baked, *changes.tensors):
            return self._at(module, f"{self._rewrite(module)} for the `{name}` that it had then", certain=True)
        for module in changes.hooked:
            if module not in self._original.paths and ledger.is_altered(module):
                return Obstacle("A hook is on a layer that the conversion made. Add it before converting", warning=True)
            if ledger.is_altered(module) or module in self._bypassed:
                return self._at(module, f"{self._rewrite(module)}, which has been given a hook since")
        return None


def _is_another(old: nn.Module, parent: nn.Module, watch: Watch, children: dict[str, nn.Module]) -> bool:
    """Whether its replacement has weights of other shapes, as a new head does, and so was not made from its own."""
    name = next(name for name, child in watch.children[parent].items() if child is old)
    shapes = {x.shape for x in children[name].parameters()} if children.get(name) is not None else set()
    emptied = type(children.get(name)) is nn.Identity
    return emptied or (bool(shapes) and next(old.parameters()).shape not in shapes)
