"""Find attention that is written as two products around a softmax."""

from typing import Any

import torch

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
    while scores and scores.covers() and (step := graph.source(scores, chain[-1])):
        chain.append(step)
        y, scaled = step.writes[0], _scaling(step)
        if scaled and (normalized or scaled[1] == 1):
            x, scale = scaled[0], scale * scaled[1]
        elif isinstance(step, Softmax) and not normalized and scores.axes[-1] == y.axes[-1]:
            x, normalized = step.x, True
        elif (
            normalized and isinstance(step, Pointwise) and len(step.reads) == 2 and step.formula == ("add", *step.reads)
        ):
            x, bias = sorted(step.reads, key=lambda view: view.buffer.data is not None or not view.covers())
            if bias.buffer is x.buffer:
                return
            biases.append((relocate(scores, y, bias), scale))
        elif normalized and isinstance(step, Matmul) and scores == y:
            total = _sum(biases)
            bare = Attention(step.a, step.b, second.b, None, second.y, scale, False)
            # The second product may read the same buffer on both sides.
            apart = all(second.b.buffer is not done.writes[0].buffer for done in chain[1:])
            if apart and (total or not biases) and (fused := bare.changed(bias=total)):
                graph.replace(second, fused)
                for done in chain[1:]:
                    graph.replace(done)
            return
        else:
            return
        scores = relocate(scores, y, x)


def _sum(terms: list[tuple[Any, float]]) -> View | None:
    """Of views times numbers. Unless there is just the one view, they must be constants."""
    views = [view for view, _ in terms]
    if len(terms) == 1 and terms[0][1] == 1:
        return views[0]
    if not terms or any(view is None or view.buffer.data is None for view in views):
        return None
    walks: list[Any] = [loops(axes) for axes in zip(*(view.axes for view in views), strict=True)]
    if None in walks:
        return None
    flat, total = [loop for walk in walks for loop in walk], torch.zeros((), dtype=torch.float32, device="cpu")
    for n, (view, factor) in enumerate(terms):
        sizes = [size if strides[n] else 1 for size, strides in flat]
        part = View.strided(view.buffer, view.offset, sizes, [strides[n] for _, strides in flat], view.dtype)
        if part.is_open():
            return None
        total = total + part.over(view.buffer.data) * factor
    whole = View.constant(total.contiguous()).expanded([size for size, _ in flat])
    factors = zip(whole.shape, whole.strides, strict=True)
    axes = tuple(merged([next(factors) for _ in walk]) for walk in walks)
    return whole._replace(shape=views[0].shape, axes=axes)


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
