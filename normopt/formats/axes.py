"""Which axes of a model's inputs are the batch, the height and the width, and the inputs at other sizes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.graph.calls import Inputs, arguments
from normopt.graph.modules import seeded
from normopt.graph.shapes import batch_size, is_batched

Sizes = Mapping[str, int]  # by the name of the axis
_MOST_CHANNELS = 4  # of an image whose channels come last


class Axes:
    """The image is the input with the most axes. Another input has its height and width if it ends in them."""

    def __init__(self, example: Inputs) -> None:
        tensors, batch = trees.tensors(example), batch_size(example)
        batched = [x for x in arguments(example) if is_batched(x, batch)]
        image = max(tensors, key=Tensor.dim)
        channels_last = image.dim() == 4 and image.shape[3] <= _MOST_CHANNELS < image.shape[1]
        area = image.shape[1:3] if channels_last else image.shape[-2:]
        self.names: list[dict[int, str]] = []  # for each tensor, by position
        for x in tensors:
            names = {0: "batch"} if any(x is other for other in batched) else {}
            first = 1 if channels_last and x.dim() == 4 else x.dim() - 2
            if image.dim() > 2 and first >= len(names) and x.shape[first : first + 2] == area:
                names |= {first: "height", first + 1: "width"}
            self.names.append(names)
        self.sizes = {
            name: x.shape[n] for x, names in zip(tensors, self.names, strict=True) for n, name in names.items()
        }

    def shapes(self, inputs: Inputs, sizes: Mapping[str, Any]) -> list[list[Any]]:
        return [
            [sizes.get(names.get(axis, ""), size) for axis, size in enumerate(x.shape)]
            for x, names in zip(trees.tensors(inputs), self.names, strict=True)
        ]

    def resized(self, inputs: Inputs, sizes: Sizes) -> Inputs:
        """Cut or repeated, and then shaken so that no two items are the same."""
        shapes = iter(self.shapes(inputs, sizes))

        def resize(x: Tensor) -> Tensor:
            for axis, size in enumerate(next(shapes)):
                x = x.index_select(axis, torch.arange(size, device=x.device) % max(x.shape[axis], 1))
            return x * (1 - 0.25 * torch.rand(x.shape)).to(x) if x.is_floating_point() else x.clone()

        with seeded():
            return trees.map_tensors(resize, inputs)

    def other_sizes(self, axes: Collection[str], accepts: Callable[[Sizes], bool]) -> Iterator[Sizes]:
        """Up to three resolutions that a model takes: a larger one, an odd one and a smaller one, none square."""
        height, width = self.sizes["height"], self.sizes["width"]
        ladders = (
            [(height + 32, width + 64), (height + 64, width + 128), (2 * height, 3 * width), (2 * height, 2 * width)],
            [((height + 6) | 1, (width + 13) | 1), (height + 64, width + 32), (3 * height, 2 * width)],
            [((height * 3 // 4) | 1, width // 2 * 2 - 2), (height - 32, width + 32), (height, 2 * width)],
        )
        seen = [{name: self.sizes[name] for name in ("height", "width") if name in axes}]
        for ladder in ladders:
            steps = ({n: size for n, size in zip(("height", "width"), s, strict=True) if n in axes} for s in ladder)
            if found := next((s for s in steps if s not in seen and min(s.values()) > 1 and accepts(s)), None):
                seen.append(found)
                yield found


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())
