"""Inputs of a tensor subclass that only carries metadata, as MONAI's and torchvision's transforms return."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.kernels import Unsupported

# The homes of the `__torch_function__`s that are known to compute what torch does, and to wrap the result.
_WRAPPING = "torch._tensor", "monai.data.meta_tensor", "torchvision.tv_tensors._tv_tensor"
# A class may have these and override nothing that computes. Python 3.13 and 3.14 add the last four.
_HARMLESS = {
    "__deepcopy__", "__weakref__", "__firstlineno__", "__static_attributes__", "__annotate_func__",
    "__annotations_cache__",
}  # fmt: skip


def has_attributes(x: Tensor) -> bool:
    """As after `x.scale = 2`. Those with an underscore are the notes of torch's own tools."""
    return bool(own := x.__dict__) and any(name[0] != "_" for name in own)


def carries_metadata(x: Tensor) -> bool:
    return _only_wraps(type(x))  # type: ignore[arg-type]


@functools.cache
def _only_wraps(kind: type[Tensor]) -> bool:
    own = {
        name
        for base in kind.__mro__[: kind.__mro__.index(Tensor)]
        if base.__module__ not in _WRAPPING
        for name in vars(base)
    }
    overrides = any(hasattr(Tensor, name) and not hasattr(type, name) for name in own - _HARMLESS)
    return not overrides and kind.__torch_function__.__module__ in _WRAPPING


def could_tell(names: Collection[str], tensors: list[Tensor]) -> bool:
    """Whether code with these names could tell one of the tensors from a plain one."""
    own = {name for x in tensors if type(x) is not Tensor for name in (*dir(x), *(k.__name__ for k in type(x).__mro__))}
    return any(name in names for name in own - {*dir(Tensor), "Tensor", "object"} | {"type", "__class__"} if own)


def plain(tensors: list[Tensor]) -> list[Tensor]:
    return [x if type(x) is Tensor else x.as_subclass(Tensor) for x in tensors]


class Wrapping:
    """A plan for plain tensors. The subclass sees its whole call as one function."""

    def __init__(self, plan: Any) -> None:
        self._plan, self.tolerance = plan, plan.tolerance

    def __call__(self, inputs: list[Tensor]) -> Any:
        def wrap(y: Tensor) -> Tensor:
            if y.shape[:1] != inputs[0].shape[:1]:
                raise Unsupported("the metadata of a batch may have to be divided")
            return torch.overrides.handle_torch_function(lambda *_: y, inputs, *inputs)  # type: ignore[no-any-return]

        return trees.map_tensors(wrap, self._plan(plain(inputs)))
