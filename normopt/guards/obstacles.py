"""What can stand between a call and the rewritten layers, and what to tell the user about it."""

import copy
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from normopt.graph.modules import seeded
from normopt.guards.conditions import Ledger
from normopt.guards.original import Original
from normopt.guards.slots import Attachment


@dataclass(frozen=True)
class Obstacle:
    cause: str
    exclude: str | None = None  # the module whose exclusion lifts it
    fatal: bool = False  # whether the original's layers cannot serve either

    def text(self) -> str:
        way_out = f"; convert with exclude=[{self.exclude!r}] (--exclude) to lift this" if self.exclude else ""
        return self.cause + way_out


class Obstacles:
    def __init__(self, original: Original, ledger: Ledger) -> None:
        self._original, self._ledger = original, ledger

    def at(self, module: nn.Module, how: str, fatal: bool = False) -> Obstacle:
        """`how` follows "fold-bn has rewritten conv"."""
        path = self._original.paths.get(module)
        name = "a layer" if path is None else path or "the model"
        return Obstacle(f"{self._ledger.passes.get(module, 'the conversion')} has rewritten {name}{how}", path, fatal)

    def on_path(self, module: nn.Module) -> Obstacle:
        return self.at(module, " for another path than this call takes")

    def edit(self, module: nn.Module, name: str) -> Obstacle:
        how = (
            f", so its `{name}` is not the original's, and what has been done to that since cannot be carried over. "
            "Edit or train the original and convert it again, or convert with train=True (--train)"
        )
        return self.at(module, how, fatal=True)

    def replacement(self, old: nn.Module, new: nn.Module | None) -> Obstacle:
        """The new layer runs among the original's, so it must owe nothing to weights that hold a neighbour's work."""
        folded = [x for module in old.modules() for x in self._original.snapshots.get(module, {}).values()]
        if folded and new is not None and not _is_independent(new, old, folded, self._original):
            how = (
                " to do a neighbour's work too, and the weights of the layer that has replaced it may have been made "
                "from its own. Replace it before converting"
            )
            return self.at(old, how, fatal=True)
        return self.at(old, ", which has been replaced since")


def _is_independent(new: nn.Module, old: nn.Module, folded: list[Tensor], original: Original) -> bool:
    """Whether each of its layers is a converted one, or has the original's weights or newly drawn ones."""
    olds = [x for module in old.modules() for x, _ in original.replaced.get(module, {}).values()]
    for layer in new.modules():
        if not isinstance(vars(layer).get("__deepcopy__"), Attachment):
            for name, x in itertools.chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False)):
                is_old = any(isinstance(y, Tensor) and y.shape == x.shape and torch.equal(y.to(x), x) for y in olds)
                if not (is_old or _is_fresh(layer, name, x, folded)):
                    return False
    return True


@torch.no_grad()
def _is_fresh(layer: nn.Module, name: str, x: Tensor, folded: list[Tensor]) -> bool:
    """Whether it is one number throughout, or is spread as its layer draws it and has none of the folded values."""
    values = x.detach().flatten().float().cpu()
    if not values.numel() or bool((values == values[0]).all() and (len(values) > 1 or values[0] in (0, 1))):
        return True
    if not hasattr(layer, "reset_parameters") or any(
        torch.isin(values, y.to(x.dtype).float().cpu()).float().mean() > 0.9 for y in folded
    ):
        return False
    with seeded():
        drawn = copy.deepcopy(layer).cpu()
        drawn.reset_parameters()  # type: ignore[operator]
    ours, theirs = values.sort().values, getattr(drawn, name).flatten().float().sort().values
    distance = (torch.searchsorted(theirs, ours) - torch.arange(len(ours))).abs().max() / len(ours)
    return bool(distance < 4.5 * len(ours) ** -0.5)  # Kolmogorov and Smirnov's test, at one in a hundred million
