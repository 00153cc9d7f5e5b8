"""Let a convolution measure its results for the norm that follows, which then reads them only once."""

from dataclasses import replace

import torch

from normopt.compiler.graph import Graph
from normopt.compiler.steps.convolution import Convolution
from normopt.compiler.steps.group_norm import GroupNorm
from normopt.compiler.views import View


def hand_on_moments(graph: Graph) -> None:
    """It comes after the rewrites that move views, since they know a layer to have one result."""
    for norm in graph.each(GroupNorm):
        x, (layer, *others) = norm.x, graph.writers[norm.x.buffer] or [norm]
        if type(norm) is not GroupNorm or others or not isinstance(layer, Convolution) or layer.padding is None:
            continue
        y = layer.y
        if x.covers() and y.covers() and y.is_contiguous() and (y.shape[0], y.shape[-1]) == (x.shape[0], x.shape[-1]):
            moments = layer.moments or View.new((x.shape[0], 2, x.shape[-1]), torch.float64)
            graph.replace(layer, replace(layer, moments=moments))
            graph.replace(norm, replace(norm, moments=moments))
