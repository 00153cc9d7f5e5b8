"""Remove a copy by having its readers read its source, or its source's writers write its destination."""

from collections.abc import Iterable

from normopt.compiler.graph import Graph
from normopt.compiler.steps.base import Step
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import View, relocate


def drop_unused(graph: Graph) -> None:
    for step in reversed(graph.steps()[1:-1]):
        if not any(graph.readers[view.buffer] for view in step.writes) and not step.may_raise:
            graph.replace(step)


def remove_idle_copies(graph: Graph) -> None:
    """Those that change no layout, as a `contiguous()` may not once the lowering has chosen that."""
    for step in graph.each(Pointwise):
        if step.is_copy and step.y.covers() and step.formula._replace(buffer=step.y.buffer) == step.y:
            remove_copy(graph, step)


def remove_copies(graph: Graph) -> None:
    # A copy that is rewritten as another's neighbour is a new step, which only the next round sees.
    while any([step.is_copy and remove_copy(graph, step) for step in graph.each(Pointwise)]):  # noqa: C419
        pass


def remove_copy(graph: Graph, copy: Pointwise) -> bool:
    x, y = copy.formula, copy.y
    readers = [step for step in graph.readers[y.buffer] if step is not copy]
    users = dict.fromkeys(step for step in (*graph.writers[x.buffer], *graph.readers[x.buffer]) if step is not copy)
    own = x.buffer.data is None and x.buffer is not y.buffer and x.covers()
    if removed := (y.covers() and move(graph, readers, y, x)) or (own and move(graph, users, x, y)):
        graph.replace(copy)
    return removed


def move(graph: Graph, users: Iterable[Step], old: View, new: View) -> bool:
    """Let all these steps find the elements of `old`, which covers its buffer, in `new`; or none, if one cannot."""
    moved = {}
    for step in users:
        if not (other := step.mapped(lambda v: relocate(v, old, new) if v.buffer is old.buffer else v)):
            return False
        moved[step] = other
    for step, other in moved.items():
        graph.replace(step, other)
    return True
