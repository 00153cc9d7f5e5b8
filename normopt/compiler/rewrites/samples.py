"""Sum weighted samples as they are taken, as in deformable attention. The samples then never reach memory."""

import dataclasses
import functools
from typing import Any, NamedTuple

from normopt.compiler.graph import Graph
from normopt.compiler.steps.base import Step, split
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.steps.rows import Reduce
from normopt.compiler.steps.sampling import MOST_TERMS, Sample
from normopt.compiler.views import View, relocate


class _Part(NamedTuple):
    """Of the terms of a sum."""

    old: Sample
    steps: tuple[Pointwise, Sample]  # which replace the product
    total: View  # the sum, in the shape of the new sample's result


def sum_samples(graph: Graph) -> None:
    for step in graph.each(Reduce):
        products = graph.sources(step.x, step) if step.operation == "sum" and step.x.covers() else []
        parts: list[Any] = [_part(graph, product, step) for product in products]
        if parts and all(part and part.total == parts[0].total for part in parts):
            for product, part in zip(products, parts, strict=True):
                graph.replace(part.old)
                graph.replace(product, *part.steps)
            formula = functools.reduce(lambda a, b: ("add", a, b), [part.steps[1].y for part in parts])
            graph.replace(step, Pointwise(formula, parts[0].total))


def _part(graph: Graph, product: Step, step: Reduce) -> _Part | None:
    if not isinstance(product, Pointwise) or len(product.reads) != 2 or product.formula != ("mul", *product.reads):
        return None
    for samples, factors in product.reads, product.reads[::-1]:
        old = graph.source(samples, product)
        if isinstance(old, Sample) and not old.gains and samples.covers() and factors.buffer is not samples.buffer:
            break
    else:
        return None
    outer, _, inner = step.sizes
    terms = View.new(step.sizes)._replace(buffer=step.x.buffer)
    sums = View.strided(step.y.buffer, step.y.offset, step.sizes, (inner, 0, 1), step.y.dtype)
    gains, places = relocate(old.y, samples, factors), relocate(old.y, samples, product.y)
    total = places and relocate(places, terms, sums)
    if not gains or not total or not total.axes[1] or any(stride for _, stride in gains.axes[2]):
        return None
    # Runs of neighbouring points must go to one sum.
    (batch, points, channels), (*rest, (count, stride)) = old.y.shape, total.axes[1]
    total = total._replace(shape=(batch, points // count, channels), axes=(total.axes[0], tuple(rest), total.axes[2]))
    if stride or count not in range(MOST_TERMS + 1) or total.is_expanded() or total.elements != outer * inner:
        return None
    dense = View.new([batch, points])
    new = dataclasses.replace(
        old, grid=split(old.grid.permuted(0, 1, 3), 1, count), gains=split(dense, 1, count), y=View.new(total.shape)
    )
    copy = Pointwise(gains._replace(shape=gains.shape[:2], axes=gains.axes[:2]), dense)
    return _Part(old, (copy, new), total)
