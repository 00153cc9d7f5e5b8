"""Fold affine maps into neighbouring weights, if every recorded call agrees. The fold passes share this."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from normopt.graph.dataflow import Op, Refused, Slot
from normopt.ops.reference import is_round
from normopt.passes.analysis import algebra
from normopt.passes.analysis.algebra import Affine
from normopt.passes.analysis.norms import AffineRun, run_at
from normopt.passes.analysis.routes import Absorption, DeadEnd, Route
from normopt.passes.analysis.weighted import DeformableLayer, WeightedLayer, is_deformable
from normopt.passes.base import Plan

Layer = WeightedLayer | DeformableLayer


class Shared(Refused):
    """The fold would be exact if each of these calls had a layer of its own."""

    def __init__(self, ops: list[Op]) -> None:
        super().__init__("the layer's output is also used where the fold does not apply")
        self.frames = [op.frame for op in ops]


class _Later(Exception):
    """The site overlaps one that is already planned. The next round sees it again."""


@dataclass
class _Change:
    layer: Layer
    input: Affine | None = None
    output: Affine | None = None


class Folding:
    """One round of folds. `finish` must be called after the last one."""

    def __init__(self, plan: Plan, compensate: bool = False) -> None:
        self.plan = plan
        self.recording = plan.recording
        self._largest = torch.finfo(plan.dtype).max
        self._headroom = min(self._largest, 1e38) ** 0.25 if compensate else 0.0
        self._layers: dict[Op, Layer] = {}
        self._changes: dict[Layer, _Change] = {}
        self._dropped: set[Slot] = set()
        self._crossed: set[Slot] = set()

    def remove(self, first: Op) -> None:
        """Fold the affine run that starts at this op backward or, failing that, forward; and drop its ops."""
        module = first.frame.module
        self.recording.require_changeable(module)
        runs = [run_at(op) for op in self.recording.runs[first.slot]]
        if any(run is None or runs[0] is None or len(run.ops) != len(runs[0].ops) for run in runs):
            raise Refused("it differs from call to call")
        sites = [run for run in runs if run is not None]
        for site in sites:
            self.recording.require_any_layout(site.source, site.result)
        if self._settle(module, sites, (self._backward, self._forward), sites[0].ops):
            for op in sites[0].ops:
                self.plan.edits.replace(op, None)

    def push_forward(self, sites: list[AffineRun]) -> bool:
        """Fold the affine tail of each run of one op into what follows. The caller takes it out of the op."""

        def route(site: AffineRun) -> Route:
            found = Route()
            found.forward(site.result, site.affine)
            return found

        return self._settle(sites[0].ops[0].frame.module, sites, (route,), [])

    def _settle(
        self,
        module: nn.Module,
        sites: list[AffineRun],
        directions: tuple[Callable[[AffineRun], Route], ...],
        dropped: list[Op],
    ) -> bool:
        refusals: list[Refused] = []
        for direction in directions:
            try:
                routes = self._routes(sites, direction)
                agreed = self._agree([absorption for route in routes for absorption in route.absorptions])
                if dropped and not sites[0].is_batch_norm:
                    _require_no_new_rounding(agreed)
                if dropped:
                    self.plan.edits.require_editable(dropped)
                if any(getattr(self._changes.get(layer), side, None) for layer, side in agreed):
                    raise _Later
                self._claim({op.slot for op in dropped}, {op.slot for route in routes for op in route.crossed})
            except Refused as refusal:
                refusals.append(refusal)
                continue
            except _Later:
                return False
            for (layer, side), affine in agreed.items():
                setattr(self._changes.setdefault(layer, _Change(layer)), side, affine)
            self.plan.edits.altered.update(value for route in routes for value in route.altered)
            targets = dict.fromkeys(self.recording.path(layer.module) for layer, _ in agreed)
            self.plan.match(module, f"folded into {', '.join(targets)}")
            return True
        if shared := next((refusal for refusal in refusals if isinstance(refusal, Shared)), None):
            try:
                untied = self.plan.edits.untie(shared.frames)
            except Refused as obstacle:
                raise Refused(f"{shared}, and it cannot be untied: {obstacle}") from None
            self.plan.match(untied, "untied: each use has a copy of its own")
            return False
        reasons = [refusal for refusal in refusals if not isinstance(refusal, DeadEnd)]
        raise reasons[0] if reasons else Refused(f"no layer can absorb it: it {' and '.join(map(str, refusals))}")

    def _routes(self, sites: list[AffineRun], direction: Callable[[AffineRun], Route]) -> list[Route]:
        routes: list[Route] = []
        for site in sites:
            try:
                routes.append(direction(site))
            except Refused:
                main = [other for other in sites if other.ops[0] in self.recording.main.ops]
                if site in main and any(self._succeeds(direction, other) for other in main if other is not site):
                    raise Shared([other.ops[0] for other in sites]) from None
                raise
        return routes

    def _succeeds(self, direction: Callable[[AffineRun], Route], site: AffineRun) -> bool:
        try:
            for absorption in direction(site).absorptions:
                self.recording.require_changeable(absorption.op.frame.module)
        except Refused:
            return False
        return True

    def _backward(self, site: AffineRun) -> Route:
        route = Route(self._headroom)
        route.backward(site.source, site.affine, site.ops[0])
        if any(absorption.side == "input" for absorption in route.absorptions):
            _require_no_writes(site, until=float("inf"))
        return route

    def _forward(self, site: AffineRun) -> Route:
        route = Route()
        route.forward(site.result, site.affine)
        _require_no_writes(site, until=max(absorption.op.time for absorption in route.absorptions))
        return route

    def _agree(self, absorptions: list[Absorption]) -> dict[tuple[Layer, str], Affine]:
        """Check that each layer gets the same map in all its runs, and can hold the result."""
        groups: dict[tuple[Layer, str], list[Absorption]] = defaultdict(list)
        for absorption in absorptions:
            groups[self._layer(absorption.op), absorption.side].append(absorption)
        for (layer, side), group in groups.items():
            affine = group[0].affine
            reached = {absorption.op for absorption in group}
            if len(reached) < len(group):
                raise Refused("the tensor before it is used twice")
            if side == "input" and affine.shifts and layer.pads_same and layer.weight[0, 0].numel() > 1:
                raise Refused("the next convolution pads with zeros, which the shift would leak into")
            if reached != set(layer.runs) or not all(affine.equals(absorption.affine) for absorption in group):
                raise Shared(layer.runs)
            if not (affine.scale.isfinite().all() and affine.shift.isfinite().all()):
                raise Refused("its scale or shift is not finite; check the running variance")
            if side == "input" and affine.shift.abs().max() > (4 if self.plan.dtype.itemsize == 2 else 256):
                raise Refused(
                    "it removes a large mean, which the next layer would have to cancel at a loss of precision"
                )
            if self._largest < 1e30 and not self._fits(layer, side, affine):
                raise Refused(f"the folded weights would overflow {str(self.plan.dtype).removeprefix('torch.')}")
        return {key: group[0].affine for key, group in groups.items()}

    def _fits(self, layer: Layer, side: str, affine: Affine) -> bool:
        before, after = (affine, None) if side == "input" else (None, affine)
        folded = algebra.absorb(layer.weight, layer.bias, before, after, layer.groups, layer.transposed)
        return all(tensor is None or bool(tensor.abs().max() <= self._largest) for tensor in folded)

    def _layer(self, op: Op) -> Layer:
        if op not in self._layers:
            self.recording.require_changeable(op.frame.module)
            layer = (DeformableLayer if is_deformable(op) else WeightedLayer)(self.plan.edits, op)
            self._layers |= dict.fromkeys(layer.runs, layer)
        return self._layers[op]

    def _claim(self, dropped: set[Slot], crossed: set[Slot]) -> None:
        if (dropped | crossed) & self._dropped or dropped & self._crossed:
            raise _Later
        self._dropped |= dropped
        self._crossed |= crossed

    def finish(self) -> None:
        for change in self._changes.values():
            layer = change.layer
            layer.set_weights(
                *algebra.absorb(layer.weight, layer.bias, change.input, change.output, layer.groups, layer.transposed)
            )


def _require_no_new_rounding(maps: dict[tuple[Layer, str], Affine]) -> None:
    """`box(mask) / 9` is 1 inside the mask, and nine times a rounded ninth may not be."""
    for (layer, _), affine in maps.items():
        if is_round(layer.weight) and not is_round(affine.scale.reshape(-1)):
            raise Refused("the layer's weights are round numbers, whose sums are exact, and would no longer be")


def _require_no_writes(site: AffineRun, until: float) -> None:
    """Once the ops are dropped, their input and result are one tensor: a write to either would reach both."""
    writes = site.source.memory.writes + site.result.memory.writes
    if any(site.ops[-1].time < time < until for time in writes):
        raise Refused("the tensor is changed in place while it is still needed")
