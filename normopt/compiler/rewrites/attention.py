"""Find attention that is written as two products around a softmax."""

import functools
from typing import Any

from normopt.compiler.graph import Graph
from normopt.compiler.steps.attention import Attention, Matmul
from normopt.compiler.steps.base import Step
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.steps.rows import Softmax
from normopt.compiler.views import View, loops, merged, relocate


def fuse_attention(graph: Graph) -> None:
    for second in graph.each(Matmul):
        _fuse(graph, second)


def _scaling(step: Step | None) -> tuple[View, float] | None:
    """What a step copies, or multiplies by a number."""
    match step.formula if isinstance(step, Pointwise) else None:
        case View() as x:
            return x, 1.0
        case ("mul", View() as x, float() as factor) | ("mul", float() as factor, View() as x):
            return x, factor
        case ("div", View() as x, float() as divisor) if divisor:
            return x, 1 / divisor
    return None


def _fuse(graph: Graph, second: Matmul) -> None:
    """Follows the second product's left side back, in that side's own shape, to the first product."""
    scores: Any = second.a
    chain: list[Step] = [second]
    scale, biases, normalized = 1.0, [], False
    gain: View | None = None  # of each row of the scores, as for each head of Swin V2
    while scores and scores.covers() and (step := graph.source(scores, chain[-1])):
        chain.append(step)
        y, scaled = step.writes[0], _scaling(step)
        if scaled and (normalized or scaled[1] == 1):
            x, scale = scaled[0], scale * scaled[1]
        elif isinstance(step, Softmax) and not normalized and scores.axes[-1] == y.axes[-1]:
            x, normalized = step.x, True
        elif normalized and not gain and (operation := _of_two(step)):
            x, other = sorted(step.reads, key=lambda view: view.buffer.data is not None or not view.covers())
            if other.buffer is x.buffer or not (moved := relocate(scores, y, other)):
                return
            if operation == "add":
                biases.append((moved, scale))
            elif any(stride for _, stride in moved.axes[-1]):
                return
            else:
                gain = moved._replace(shape=(*moved.shape[:-1], 1), axes=(*moved.axes[:-1], ()))
        elif normalized and isinstance(step, Matmul) and scores == y:
            (total, before), q = _sum(biases), step.a
            if gain:
                before.append(Pointwise(("mul", q, gain.expanded(q.shape)), q := View.new(q.shape)))
            bare = Attention(q, step.b, second.b, None, second.y, scale, False)
            # The second product may read the same buffer on both sides.
            apart = all(second.b.buffer is not done.writes[0].buffer for done in chain[1:])
            fits = (total or not biases) and all(x.checked() for x in before)
            if apart and fits and (fused := bare.changed(bias=total)):
                graph.replace(second, *before, fused)
                for done in chain[1:]:
                    graph.replace(done)
            return
        else:
            return
        scores = relocate(scores, y, x)


def _of_two(step: Step) -> str | None:
    """Whether it adds or multiplies two views."""
    formula = step.formula if isinstance(step, Pointwise) and len(step.reads) == 2 else None
    return next((name for name in ("add", "mul") if formula == (name, *step.reads)), None)


def _sum(terms: list[tuple[View, float]]) -> tuple[View | None, list[Pointwise]]:
    """Of views times numbers; and the step that computes it, unless it is one of those or a constant."""
    views = [view for view, _ in terms]
    if not terms or (len(terms) == 1 and terms[0][1] == 1):
        return views[0] if terms else None, []
    walks: list[Any] = [loops(axes) for axes in zip(*(view.axes for view in views), strict=True)]
    if None in walks:
        return None, []
    flat = [loop for walk in walks for loop in walk]
    sizes = [size if any(strides) else 1 for size, strides in flat]
    parts: list[tuple[Any, float]] = [
        (View.strided(view.buffer, view.offset, sizes, [strides[n] for _, strides in flat], view.dtype), factor)
        for n, (view, factor) in enumerate(terms)
    ]
    if all(part.buffer.data is not None and not part.is_open() for part, _ in parts):
        values: Any = sum(part.over(part.buffer.data) * factor for part, factor in parts)
        total, steps = View.constant(values.contiguous()), []
    else:
        scaled = [part if factor == 1 else ("mul", part, factor) for part, factor in parts]
        steps = [Pointwise(functools.reduce(lambda a, b: ("add", a, b), scaled), total := View.new(sizes))]
    whole = total.expanded([size for size, _ in flat])
    factors = zip(whole.shape, whole.strides, strict=True)
    axes = tuple(merged([next(factors) for _ in walk]) for walk in walks)
    return whole._replace(shape=views[0].shape, axes=axes), steps


def absorb_scales(graph: Graph) -> None:
    """Attention scales its scores anyway, so its queries and keys need not be."""
    for step in graph.each(Attention):
        for name in ("q", "k"):
            view = getattr(step, name)
            source = graph.source(view, step)
            if source and (scaled := _scaling(source)) and [x.buffer for x in step.reads].count(view.buffer) == 1:
                x = relocate(view, source.writes[0], scaled[0])
                if x and (absorbed := step.changed(**{name: x}, scale=step.scale * scaled[1])):
                    graph.replace(source)
                    graph.replace(step, step := absorbed)
