"""Compare outputs with the original's, against a tolerance."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.errors import InputError
from normopt.verification.detections import align, detection_groups
from normopt.verification.verdict import Difference

DEFAULT_RTOL = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# A correct rewrite rounds about as much as the original, at other places.
ROUNDING_FACTOR = 4
# Beyond this, a check could no longer tell a right result from a wrong one.
LOOSEST_DEFAULT = 0.25
NOT_A_TENSOR = "python"  # the dtype of a float or an array among the outputs, which exports leave out


@dataclass(frozen=True)
class Tolerance:
    """An output may differ by `atol + rtol * scale`. If neither is set, the defaults for the dtype apply."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            number = isinstance(value, int | float) and not isinstance(value, bool)
            if value is not None and not (number and 0 <= value < math.inf):
                raise InputError(f"{name} must be a finite number that is not negative, such as 1e-4, not {value!r}.")

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None

    def allowed(self, dtype: torch.dtype, scale: float, rounding: float) -> float:
        """As a fraction of `scale`. `rounding` is the original's own error in `dtype`, as such a fraction too."""
        if self.is_default:
            return min(max(DEFAULT_RTOL.get(dtype, 1e-4), ROUNDING_FACTOR * rounding), LOOSEST_DEFAULT)
        return (self.rtol or 0.0) + (self.atol or 0.0) / (scale or 1.0)


@dataclass(frozen=True)
class Expected:
    """What the original returns for one input."""

    inputs: tuple[Any, ...]
    outputs: dict[str, Tensor]  # from the float64 run
    rounding: dict[str, float]  # how far the original in `dtype` is from that
    dtypes: dict[str, str]
    outline: str
    dtype: torch.dtype  # the precision that candidates work in


class InOrder(list[Tensor]):
    """The outputs of an exported file, whose runtime returns the tensors without their containers."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_numbers(output: Any) -> dict[str, Tensor]:
    return {
        name: torch.as_tensor(leaf).detach()
        for name, leaf in trees.leaves(output)
        if isinstance(leaf, Tensor | float) or hasattr(leaf, "__array_interface__")
    }


def _widen(x: Tensor) -> Tensor:
    return x.to("cpu", torch.complex128 if x.is_complex() else torch.float64)


def scale_of(x: Tensor) -> float:
    return float(_widen(x).abs().nan_to_num(0, 0, 0).max()) if x.numel() else 0.0


def gaps(actual: Tensor, expected: Tensor) -> Tensor:
    """Elementwise distances. Equal infinities, as in an attention mask, agree; a NaN never does."""
    actual, expected = _widen(actual), _widen(expected)
    return torch.where(actual == expected, 0, (actual - expected).abs()).nan_to_num(math.inf, math.inf)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """For labels, masks and other exact types: the fraction of elements that differ."""
    if not expected.numel():
        return 0.0
    if _is_exact(expected):
        return float((gaps(actual, expected) > 0).double().mean())
    return float(gaps(actual, expected).max()) / (scale_of(expected) or 1.0)


def _is_exact(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def compare(expected: Expected, output: Any, tolerance: Tolerance) -> list[Difference]:
    by_order = isinstance(output, InOrder)
    numbers = named_numbers(output)
    names = [name for name in expected.outputs if not by_order or expected.dtypes[name] != NOT_A_TENSOR]
    if by_order and len(numbers) == len(names):
        numbers = dict(zip(names, numbers.values(), strict=True))
    elif trees.outline(output) != expected.outline or by_order:
        problem = f"has the structure {trees.outline(output)[:120]}, not {expected.outline[:120]}"
        return [Difference("output", math.inf, 0.0, problem)]
    wanted, numbers = align(expected.outputs, numbers)
    # An empty tensor is no evidence, except that a detector is right to find nothing where the original does.
    detections = tuple(detection_groups(wanted))
    names = [name for name in names if wanted[name].numel() or numbers[name].numel() or name.startswith(detections)]
    return [_difference(name, numbers[name], wanted[name], expected, tolerance) for name in names]


def _difference(name: str, actual: Tensor, wanted: Tensor, expected: Expected, tolerance: Tolerance) -> Difference:
    allowed = tolerance.allowed(expected.dtype, 1.0 if _is_exact(wanted) else scale_of(wanted), expected.rounding[name])
    if _is_exact(wanted) and tolerance.is_default and wanted.numel() >= 1000:
        allowed = max(allowed, 2.5 / wanted.numel())  # in a map of labels, a pixel or two are ties
    problem = None
    if actual.shape != wanted.shape:
        problem = f"has the shape {list(actual.shape)}, not {list(wanted.shape)}"
    elif expected.dtypes[name] not in (dtype_name(actual.dtype), NOT_A_TENSOR):
        problem = f"is {dtype_name(actual.dtype)}, not {expected.dtypes[name]}"
    elif wanted.isnan().any():
        problem = "is NaN in the original itself; check its weights and the inputs"
    elif actual.isnan().any():
        problem = "contains NaN"
    elif wanted.numel() and not wanted.isfinite().any():
        problem = "is infinite in the original itself; check its weights and the inputs"
    error = math.inf if problem else relative_error(actual, wanted)
    if not problem and error > allowed and tolerance.is_default and expected.rounding[name] > LOOSEST_DEFAULT:
        problem = f"cannot be judged: the original is random, or too imprecise in {dtype_name(expected.dtype)}"
    return Difference(name, error, allowed, problem)
