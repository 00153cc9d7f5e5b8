"""Which axes of a model's inputs are the batch, the depth, the height and the width, and the inputs at other sizes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.graph.calls import Inputs, arguments
from normopt.graph.modules import seeded
from normopt.graph.shapes import batch_size, is_batched

Sizes = Mapping[str, int]  # by the name of the axis
SIDES = "height", "width", "depth"
_MOST_CHANNELS = 4  # of an image whose channels come last


def is_batch(axis: str) -> bool:
    return axis.startswith("batch")


class Axes:
    """The image is the input with the most axes. Another input has its height and width if it ends in them.

    Each group of positions in `free` has a batch of its own, as captions do beside images.
    """

    def __init__(self, example: Inputs, free: Collection[Collection[int]] = ()) -> None:
        tensors, batch = trees.tensors(example), batch_size(example)
        batched = [x for x in arguments(example) if is_batched(x, batch)]
        image = max(tensors, key=Tensor.dim)
        channels_last = image.dim() == 4 and image.shape[3] <= _MOST_CHANNELS < image.shape[1]
        area = image.shape[1:3] if channels_last else image.shape[-2:]
        frames_first = image.dim() == 5 and image.shape[2] in (1, 3) and image.shape[1] > _MOST_CHANNELS
        depth = 1 if frames_first else 2
        self.names: list[dict[int, str]] = []  # for each tensor, by position
        own = {position: f"batch_{n}" for n, group in enumerate(free, 1) for position in group}
        for position, x in enumerate(tensors):
            names = {0: "batch"} if any(x is other for other in batched) else {}
            names |= {0: own[position]} if position in own else {}
            first = 1 if channels_last and x.dim() == 4 else x.dim() - 2
            if image.dim() > 2 and first >= len(names) and x.shape[first : first + 2] == area:
                names |= {first: "height", first + 1: "width"}
                place = depth if x.dim() == 5 else 1  # a mask has no channels
                if image.dim() == 5 and x.dim() >= 4 and x.shape[place] == image.shape[depth]:
                    names[place] = "depth"
            self.names.append(names)
        self.sizes = {
            name: x.shape[n] for x, names in zip(tensors, self.names, strict=True) for n, name in names.items()
        }

    def only(self, axes: Collection[str]) -> list[dict[int, str]]:
        return [{axis: name for axis, name in own.items() if name in axes} for own in self.names]

    def with_batches(self, axes: Collection[str]) -> tuple[str, ...]:
        """An open batch stands for all of them."""
        return (*axes, *(name for name in self.sizes if "batch" in axes and is_batch(name) and name not in axes))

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
        height, width, depth = (self.sizes.get(name, 1) for name in SIDES)
        ladders = (
            [(height + 32, width + 64), (height + 64, width + 128), (2 * height, 3 * width), (2 * height, 2 * width)],
            [((height + 6) | 1, (width + 13) | 1), (height + 64, width + 32), (3 * height, 2 * width)],
            [((height * 3 // 4) | 1, width // 2 * 2 - 2), (height - 32, width + 32), (height, 2 * width)],
        )
        depths = (
            [depth + 8, 2 * depth, 2 * depth, depth],
            [(depth + 2) | 1, depth + 16, depth],
            [depth - 1, 3 * depth, depth],
        )
        seen = [{name: self.sizes[name] for name in SIDES if name in axes}]
        for ladder, slices in zip(ladders, depths, strict=True):
            points = (zip(SIDES, (*area, n), strict=True) for area, n in zip(ladder, slices, strict=True))
            steps = ({name: size for name, size in point if name in axes} for point in points)
            if found := next((s for s in steps if s not in seen and min(s.values()) > 1 and accepts(s)), None):
                seen.append(found)
                yield found


def free_batches(example: Inputs, accepts: Callable[[Inputs], bool]) -> list[list[int]]:
    """The groups of inputs whose first axis may have any length, whatever the batch."""
    tensors, plain = trees.tensors(example), Axes(example)
    groups: dict[int, list[int]] = {}
    for position, (x, names) in enumerate(zip(tensors, plain.names, strict=True)):
        if position and x.dim() > 1 and names.get(0, "batch") == "batch":
            groups.setdefault(len(x), []).append(position)

    def is_free(group: list[int]) -> bool:
        axes = Axes(example, [group])
        batch = axes.sizes.get("batch", 0) + 1  # neither length is 1, which would broadcast
        return batch > 1 and accepts(axes.resized(example, {"batch": batch, "batch_1": batch + axes.sizes["batch_1"]}))

    found = []
    for group in groups.values():
        unlike_images = [n for n in group if len(plain.names[n]) <= 1]
        choices = [group, *([unlike_images] if unlike_images and unlike_images != group else [])]
        found += next(([choice] for choice in choices if is_free(choice)), [])
    return found


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{name} {size}" for name, size in sizes.items())
