"""`[NAME=]SHAPE[:DTYPE]`, which describes one input. Imports nothing heavy."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from normopt.errors import InputError, choose, require_at_most

MOST_AXES = 64  # torch's own limit, in most operators
_FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
_DTYPES = {name: name for name in (*_FLOATS.values(), "uint8", "int8", "int16", "int32", "int64", "bool")}
_DTYPES |= _FLOATS | {"long": "int64", "float": "float32"}


@dataclass(frozen=True)
class InputShape:
    sizes: tuple[int, ...]  # empty for a scalar
    name: str | None = None  # None for a positional argument
    dtype: str | None = None  # None for the model's floating-point type

    def __post_init__(self) -> None:
        require_few_axes(len(self.sizes))

    @classmethod
    def of(cls, shape: "Shape") -> "InputShape":
        return shape if isinstance(shape, InputShape) else cls(tuple(shape))

    def __str__(self) -> str:
        sizes = ",".join(map(str, self.sizes)) or "()"
        return f"{self.name + '=' if self.name else ''}{sizes}{':' + self.dtype if self.dtype else ''}"


Shape = Sequence[int] | InputShape


def require_few_axes(count: int, where: str = "--input-shape") -> None:
    require_at_most(count, MOST_AXES, "axes", where, "Give one size for each axis, as in 2,3,224,224.")


def parse_shape(text: str) -> Shape:
    """Sizes alone give a tuple, as they do when a zoo lists them as numbers."""
    name, equals, rest = (part.strip() for part in text.rpartition("="))
    shape, colon, dtype = (part.strip() for part in rest.partition(":"))
    sizes = re.split(r"[,xX\s]+", inner) if (inner := shape.strip("()[], ")) else []
    require_few_axes(len(sizes))
    whole = all(size.isdecimal() and 0 < len(size.lstrip("0")) < 19 for size in sizes)
    if not whole or not rest or (equals and not name.isidentifier()):
        raise InputError(
            f"--input-shape must be positive whole numbers, as in 2,3,224,224, not '{text}'. "
            "A keyword and a type go around them, as in pixel_mask=2,512,512:int64, and () is a scalar."
        )
    kind = _DTYPES[choose("dtype", dtype.removeprefix("torch."), _DTYPES, "--input-shape")] if colon else None
    numbers = tuple(map(int, sizes))
    return InputShape(numbers, name or None, kind) if name or kind else numbers
