"""Join neighbouring pointwise steps into one pass over memory."""

from typing import Any

from normopt.compiler.graph import Graph
from normopt.compiler.recording import arguments_of, map_arguments
from normopt.compiler.sizes import usual
from normopt.compiler.steps.pointwise import Formula, Pointwise
from normopt.compiler.views import View, relocate

_MOST_OPERATIONS = 24


def fuse_formulas(graph: Graph) -> None:
    for step in graph.each(Pointwise):
        _fuse(graph, step)


def _fuse(graph: Graph, step: Pointwise) -> None:
    for x in step.reads:
        sources: list[Any] = graph.sources(x, step)
        if not sources or not all(isinstance(source, Pointwise) for source in sources):
            continue
        fused = [_inlined(step, sources[0])] if sources[0].y.covers() else _spread(step, x, sources)
        if all(new and len(arguments_of(str, new.formula)) <= _MOST_OPERATIONS for new in fused):
            for source in sources:
                graph.replace(source)
            graph.replace(step, *fused)  # type: ignore[arg-type]
            for new in filter(None, fused):
                _fuse(graph, new)
            return


def _substituted(formula: Formula, parts: dict[View, Formula], y: View | None) -> Pointwise | None:
    if y is None or None in parts.values():
        return None
    return Pointwise(map_arguments(lambda view: parts.get(view, view), View, formula), y).checked()


def _inlined(step: Pointwise, source: Pointwise) -> Pointwise | None:
    """The source's formula at each place where the step reads its result; unless that would repeat much of it."""
    views, parts = [view for view in step.reads if view.buffer is source.y.buffer], {}
    if not source.is_copy and len(views) * usual(step.y.elements) > usual(source.y.elements):
        return None
    for view in views:
        moved = {x: relocate(view, source.y, x) for x in source.reads}
        parts[view] = None if None in moved.values() else map_arguments(moved.get, View, source.formula)
    return _substituted(step.formula, parts, step.y)


def _spread(step: Pointwise, x: View, pieces: list[Pointwise]) -> list[Pointwise | None]:
    """The step on each piece of a concatenation."""
    if not x.covers() or any(view != x and view.buffer is x.buffer for view in step.reads):
        return [None]
    return [
        _substituted(
            step.formula,
            {view: piece.formula if view == x else relocate(piece.y, x, view) for view in step.reads},
            relocate(piece.y, x, step.y),
        )
        for piece in pieces
    ]
