"""Where one concatenation is a part of another, as in a DenseNet, let the larger stand for both."""

from collections import defaultdict

from normopt.compiler.graph import Graph
from normopt.compiler.rewrites.copies import move, remove_copy
from normopt.compiler.sizes import Int, total
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import Buffer, View


def share_concatenations(graph: Graph) -> None:
    pieces: dict[Buffer, list[Pointwise]] = defaultdict(list)
    for step in graph.each(Pointwise):
        if step.is_copy:
            pieces[step.y.buffer].append(step)
    alike: dict[View, list[list[Pointwise]]] = defaultdict(list)  # by their first piece
    for buffer, copies in pieces.items():
        if len(copies) > 1 and len(copies) == len(graph.writers[buffer]):
            alike[copies[0].formula].append(copies)
    for group in (group for group in alike.values() if len(group) > 1):
        largest = max(group, key=len)
        shared = [_share(graph, copies, largest) for copies in group if copies is not largest]
        if any(shared):  # now, or a pointwise reader would be spread over the pieces
            for copy in [step for step in graph.writers[largest[0].y.buffer] if isinstance(step, Pointwise)]:
                if copy in graph.places:
                    remove_copy(graph, copy)


def _share(graph: Graph, copies: list[Pointwise], largest: list[Pointwise]) -> bool:
    if not all(step in graph.places for step in (*copies, *largest)):
        return False
    pairs = list(zip(copies, largest, strict=False))
    whole = _joined([small.y for small, _ in pairs])
    part = _joined([large.y for _, large in pairs])
    if not whole or not part or not whole.covers() or whole.shape != part.shape:
        return False
    if any(small.formula != large.formula for small, large in pairs):
        return False
    if not move(graph, graph.readers[whole.buffer], whole, part):
        return False
    for n, (small, large) in enumerate(pairs):  # the earlier of each two stays
        first, second = sorted((small, large), key=graph.places.__getitem__)
        graph.replace(second)
        graph.replace(first, kept := Pointwise(large.formula, large.y))
        largest[n] = kept
    return True


def _joined(views: list[View]) -> View | None:
    """The one view that these make, if they follow on each other along an axis."""
    first = views[0]
    for axis, factors in enumerate(first.axes):
        if len(factors) == 1:
            whole = first.narrowed(axis, 0, total(view.shape[axis] for view in views))
            start: Int = 0
            for view in views:
                if view != whole.narrowed(axis, start, view.shape[axis]):
                    break
                start += view.shape[axis]
            else:
                return whole
    return None
