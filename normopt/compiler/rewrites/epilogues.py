"""Let a kernel apply the activation, residual add or gate that follows it, as it writes."""

from normopt.compiler.graph import Graph
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import View, relocate
from normopt.ops.activations import ACTIVATIONS


def fuse_epilogues(graph: Graph) -> None:
    for step in graph.each(Pointwise):
        if type(step.formula) is not tuple or list(step.formula[1:]) != step.reads:
            continue
        if step.formula[0] in ("add", "mul", *ACTIVATIONS) and len({x.buffer for x in step.reads}) == len(step.reads):
            # The later of two kernels, so that nothing has to wait longer than it did.
            times = {x: max(map(graph.places.__getitem__, graph.writers[x.buffer]), default=()) for x in step.reads}
            any(_fuse(graph, step, x) for x in sorted(times, key=times.__getitem__, reverse=True))


def _fuse(graph: Graph, step: Pointwise, x: View) -> bool:
    if not (host := graph.source(x, step)) or not x.covers():
        return False
    y, *others = (relocate(host.writes[0], x, view) for view in (step.y, *step.reads) if view != x)
    fused = None if None in (y, *others) else host.followed_by(step.formula[0], others[0] if others else None)
    if not (fused := fused and fused.changed(y=y)):
        return False
    graph.replace(host)
    graph.replace(step, fused)
    return True
