"""Do less arithmetic in the layers that mix each pixel's channels, by reordering linear maps."""

import math
from collections.abc import Iterator
from dataclasses import replace

from normopt.compiler.graph import Graph
from normopt.compiler.sizes import usual
from normopt.compiler.steps.base import Step
from normopt.compiler.steps.convolution import Convolution
from normopt.compiler.steps.images import Resample
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import View

_ELEMENT_COST = 40  # of resizing or adding one, in multiply-adds


def _is_plain(step: object) -> bool:
    """Whether it is a matrix and a bias, on each pixel."""
    return isinstance(step, Convolution) and step.is_pointwise() and not (step.other or step.act) and step.slope is None


def _plain_layers(graph: Graph) -> Iterator[Convolution]:
    return (layer for layer in graph.each(Convolution) if _is_plain(layer))


def mix_before_resizing(graph: Graph) -> None:
    """Each part of a layer's input that is an enlarged image, as in a decoder, is multiplied while it is small."""
    for layer in _plain_layers(graph):
        pieces = _pieces(graph, layer)
        resizes = [_enlarging(graph, piece, reader, layer.y) for piece, _, reader in pieces]
        if not any(resizes):
            continue
        steps: list[Step] = []
        total, bias = None, layer.bias
        # The others come last, so that their epilogues take the sums.
        for (piece, first, _), resize in sorted(zip(pieces, resizes, strict=True), key=lambda pair: not pair[1]):
            filter = replace(layer.filter, weight=layer.filter.weight[:, first : first + piece.shape[-1]])
            x, term = resize.x if resize else piece, View.new(layer.y.shape)
            y = View.new((*x.shape[:-1], term.shape[-1])) if resize else term
            steps.append(replace(layer, x=x, y=y, filter=filter, bias=bias))
            steps += [replace(resize, x=y, y=term)] if resize else []
            if total:
                steps.append(Pointwise(("add", total, term), term := View.new(term.shape)))
            total, bias = term, None
        steps[-1] = replace(steps[-1], y=layer.y)  # type: ignore[call-arg]
        for step in {*graph.writers[layer.x.buffer], *(resize for resize in resizes if resize)}:
            graph.replace(step)
        graph.replace(layer, *steps)


def _pieces(graph: Graph, layer: Convolution) -> list[tuple[View, int, Step]]:
    """Those that its input joins along the channels: each with its first channel, and the step that reads it."""
    x, copies, pieces = layer.x, graph.sources(layer.x, layer), []
    for copy in copies if len(copies) > 1 and x.covers() else ():
        if isinstance(copy, Pointwise) and copy.is_copy and len(copy.y.shape) == len(x.shape):
            piece, first = copy.formula.moved_last(1), copy.y.offset
            if isinstance(first, int) and copy.y.moved_last(1) == x.narrowed(-1, first, piece.shape[-1]):
                pieces.append((piece, first, copy))
    fits = all(layer.changed(x=piece) and isinstance(piece.shape[-1], int) for piece, _, _ in pieces)
    return [*pieces] if pieces and len(pieces) == len(copies) and fits else [(x, 0, layer)]


def _enlarging(graph: Graph, x: View, reader: Step, y: View) -> Resample | None:
    """The interpolation that writes `x`, if it would cost less after the layer that makes `y`. It keeps a bias."""
    step = graph.source(x, reader)
    if not isinstance(step, Resample) or step.y != x or "align_corners" not in step.down.keys() & step.across.keys():
        return None
    inputs, outputs = usual(x.shape[-1]), usual(y.shape[-1])
    saved = inputs * outputs * (1 - usual(step.x.elements) / usual(x.elements))
    return step if saved > _ELEMENT_COST * (2 * outputs - inputs) and saved > 0 else None


def merge_layers(graph: Graph) -> None:
    """Two with nothing between them become one, unless that is more work, as it is for a low-rank pair."""
    for second in _plain_layers(graph):
        first = graph.source(second.x, second)
        if not isinstance(first, Convolution) or not _is_plain(first) or first.y.shape[-1] != second.x.shape[-1]:
            continue
        if not (second.x.covers() and second.x.is_contiguous() and first.y.is_contiguous()):
            continue
        before, after = (layer.filter.weight.flatten(1) for layer in (first, second))
        if len(after) * before.shape[1] > before.numel() + after.numel():
            continue
        weight = (after.double() @ before.double()).float()
        bias = second.bias if first.bias is None else after.double() @ first.bias.double()
        bias = bias if first.bias is None or second.bias is None else bias + second.bias  # type: ignore[operator]
        if not math.isfinite(weight.sum()):
            continue
        is_alike = second.padding is not None and first.x.shape[:-1] == second.y.shape[:-1]
        shape = second.filter.weight.shape[2:] if is_alike else (1, 1)
        ones = (1,) * len(shape)
        filter = replace(second.filter, weight=weight.view(*weight.shape, *shape), stride=ones, dilation=ones)
        merged = replace(second, x=first.x, filter=filter, bias=None if bias is None else bias.float())
        graph.replace(first)
        graph.replace(second, merged if is_alike else replace(merged, padding=None))
