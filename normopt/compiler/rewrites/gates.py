"""Cut a layer that computes a gate and what it weighs in one product into two, so that each gets an epilogue."""

from normopt.compiler.graph import Graph
from normopt.compiler.sizes import closed
from normopt.compiler.steps.convolution import Convolution
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import View
from normopt.ops.activations import ACTIVATIONS


def split_gates(graph: Graph) -> None:
    for step in graph.each(Convolution):
        y, readers = step.y, list(graph.readers[step.y.buffer])
        if len(readers) != 2 or graph.writers[y.buffer] != [step] or not (y.covers() and y.is_contiguous()):
            continue
        if not all(isinstance(reader, Pointwise) for reader in readers) or not any(map(_is_activation, readers)):
            continue
        width = y.shape[-1] // 2
        halves = {view for reader in readers for view in reader.reads if view.buffer is y.buffer}
        if (
            len(halves) != 2
            or {view.offset for view in halves} != {0, width}
            or not all(_is_half(view, y) for view in halves)
        ):
            continue
        apart = {view: View.new(view.shape) for view in halves}
        parts = [step.part(closed(view.offset), View.new((*y.shape[:-1], width))._replace(buffer=new.buffer))
                 for view, new in sorted(apart.items(), key=lambda item: closed(item[0].offset))]  # fmt: skip
        moved = [reader.mapped(lambda view: apart.get(view, view)) for reader in readers]  # noqa: B023
        if all(parts) and all(moved):
            graph.replace(step, *filter(None, parts))
            for old, new in zip(readers, filter(None, moved), strict=True):
                graph.replace(old, new)


def _is_activation(step: object) -> bool:
    return isinstance(step, Pointwise) and type(step.formula) is tuple and step.formula[0] in ACTIVATIONS


def _is_half(view: View, whole: View) -> bool:
    """Of each row."""
    return view.pitch() == 2 * view.shape[-1] == whole.shape[-1] and 2 * view.elements == whole.elements
