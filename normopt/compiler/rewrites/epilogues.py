"""Let a kernel apply the activation, residual add or gate that follows it, as it writes."""

import torch

from normopt.compiler.graph import Graph
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import View, relocate
from normopt.ops.activations import ACTIVATIONS


def fuse_epilogues(graph: Graph) -> None:
    for step in graph.each(Pointwise):
        if len({x.buffer for x in step.reads}) < len(step.reads):
            continue
        match step.formula:
            case "mul_add", ("at_most", View() as x, 0.0), View() | float() as slope, ("relu", same) if same == x:
                if isinstance(slope, float):
                    slope = View.constant(torch.tensor(slope, dtype=torch.float32, device="cpu")).expanded(x.shape)
                _fuse(graph, step, "leaky", x, slope)
            case View():
                continue
            case name, *operands if name in ("add", "mul", *ACTIVATIONS) and operands == step.reads:
                # The later of two kernels, so that nothing has to wait longer than it did.
                times = {x: max(map(graph.places.__getitem__, graph.writers[x.buffer]), default=()) for x in operands}
                order = sorted(times, key=times.__getitem__, reverse=True)
                any(_fuse(graph, step, name, x, *(other for other in order if other != x)) for x in order)


def _fuse(graph: Graph, step: Pointwise, operation: str, x: View, *others: View) -> bool:
    if not (host := graph.source(x, step)) or not x.covers():
        return False
    y, *moved = (relocate(host.writes[0], x, view) for view in (step.y, *others))
    fused = None if None in (y, *moved) else host.followed_by(operation, moved[0] if moved else None)
    if not (fused := fused and fused.changed(y=y)):
        return False
    graph.replace(host)
    graph.replace(step, fused)
    return True
