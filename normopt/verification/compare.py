"""Compare outputs with the original's, against a tolerance."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.errors import InputError
from normopt.graph.calls import invoke
from normopt.verification.detections import align, detection_groups, unpartnered
from normopt.verification.scales import ROUNDING_FACTOR, scales
from normopt.verification.verdict import Difference

DEFAULT_RTOL = {torch.float64: 1e-6, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# Beyond this, a check could no longer tell a right result from a wrong one.
LOOSEST_DEFAULT = 0.25
_FEW = 1 << 16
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


def is_wide(dtype: torch.dtype, rounding: float) -> bool:
    """Whether the original's own error widens the default tolerance by so much that the user must be told."""
    return ROUNDING_FACTOR * rounding > min(10 * DEFAULT_RTOL.get(dtype, 1e-4), 0.8 * LOOSEST_DEFAULT)


@dataclass(frozen=True)
class Expected:
    """What the original returns for one input."""

    inputs: tuple[Any, ...]
    outputs: dict[str, Tensor]  # from the float64 run
    rounding: dict[str, float]  # how far the original in `dtype` is from that
    dtypes: dict[str, str]
    outline: str
    dtype: torch.dtype  # the precision that candidates work in
    rounded: dict[str, Tensor] = field(
        default_factory=dict
    )  # from the run in `dtype`, where it lines up with the other
    runs: Callable[[], dict[str, Tensor]] | None = None  # if the model draws noise: samples of it under other seeds
    cause: str | None = None  # of a large `rounding`, to follow "it"
    overflows: bool = False  # in `dtype`, so that its rounding says nothing
    call: Callable[..., Any] = invoke  # takes (model, *inputs)
    contrived: bool = False  # whether the inputs were searched for, as the model refuses noise
    copied: tuple[int, ...] = ()  # the positions of the tensors for which it takes nothing but about the example's
    # The original in `dtype`, several times over with its weights rounded in other ways. It is slow.
    rerounded: Callable[[], list[dict[str, Tensor]]] | None = None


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
    if actual.is_floating_point() and expected.is_floating_point() and actual.device == expected.device:
        # In two passes, unless a value is not finite. A difference of near floats is exact in their own precision.
        wide = expected.to(torch.promote_types(expected.dtype, torch.float32))
        if math.isfinite(gap := _largest(actual - wide)):
            return gap / (_largest(wide) or 1.0)
    return float(gaps(actual, expected).max()) / (scale_of(expected) or 1.0)


def _largest(x: Tensor) -> float:
    low, high = x.aminmax()
    return float(torch.maximum(-low, high))


def _is_exact(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def by_name(expected: Expected, output: Any) -> dict[str, Tensor] | None:
    """A candidate's tensors under the original's names, or None if its output has another structure."""
    numbers = named_numbers(output)
    if not isinstance(output, InOrder):
        return numbers if trees.outline(output) == expected.outline else None
    names = [name for name in expected.outputs if expected.dtypes[name] != NOT_A_TENSOR]
    return dict(zip(names, numbers.values(), strict=True)) if len(numbers) == len(names) else None


def compare(expected: Expected, output: Any, tolerance: Tolerance) -> list[Difference]:
    if (given := by_name(expected, output)) is None:
        problem = f"has the structure {trees.outline(output)[:120]}, not {expected.outline[:120]}"
        return [Difference("output", math.inf, 0.0, problem)]
    wanted, numbers = align(expected.outputs, given)
    # An empty tensor is no evidence, except that a detector is right to find nothing where the original does.
    detections = tuple(detection_groups(wanted))
    names = [name for name in wanted if name in numbers]
    names = [name for name in names if wanted[name].numel() or numbers[name].numel() or name.startswith(detections)]
    found = {name: _judged(name, numbers[name], wanted[name], expected, tolerance) for name in names}
    for prefix in detections:
        if all(found[f"{prefix}{key}"].passed for key in ("boxes", "scores")):
            scores = found[name := f"{prefix}scores"]
            fault, notice = unpartnered(expected.outputs, given, prefix, scores.tolerance)
            found[name] = replace(scores, error=math.inf if fault else scores.error, problem=fault, notice=notice)
    return list(found.values())


def _judged(name: str, actual: Tensor, wanted: Tensor, expected: Expected, tolerance: Tolerance) -> Difference:
    rounding, working = expected.rounding[name], dtype_name(expected.dtype)
    problem = None
    if actual.shape != wanted.shape:
        problem = f"has the shape {list(actual.shape)}, not {list(wanted.shape)}"
    elif expected.dtypes[name] not in (dtype_name(actual.dtype), NOT_A_TENSOR):
        problem = f"is {dtype_name(actual.dtype)}, not {expected.dtypes[name]}"
    elif wanted.isnan().any():
        problem = "is NaN in the original itself; check its weights and the inputs"
    elif wanted.numel() and not wanted.isfinite().any():
        problem = "is infinite in the original itself; check its weights and the inputs"
    if problem:
        return Difference(name, math.inf, tolerance.allowed(expected.dtype, scale_of(wanted), rounding), problem)
    judged = functools.partial(difference, name, actual, wanted, rounding, expected.dtype, tolerance)
    found = judged(rounded := expected.rounded.get(name))
    # A few small values show too little of the original's rounding. If the verdict hangs on that, more runs show it.
    is_close = found.passed and rounded is not None and _could_fail(actual, wanted, found.tolerance)
    if is_close and expected.rerounded and not judged(rounded, suspicious=True).passed:
        runs = [run[name] for run in expected.rerounded() if name in run and run[name].shape == wanted.shape]
        if runs and not (closer := judged(rounded, runs)).passed:
            found = closer
    if found.passed:
        return found
    if expected.overflows:
        problem = f"is spoilt by an overflow: the original {expected.cause}; use bfloat16 or float32"
    elif actual.isnan().any():
        problem = "contains NaN" + ", as after an overflow of float16" * (expected.dtype == torch.float16)
    elif (actual.isinf().cpu() & wanted.isfinite()).any():
        problem = f"overflows {working}: it is infinite where the original's is not"
    elif tolerance.is_default and rounding > LOOSEST_DEFAULT:
        problem = f"cannot be judged: the original is too imprecise in {working}"
        problem += f", where it {expected.cause}" if expected.cause else ""
    return replace(found, problem=problem)


def _could_fail(actual: Tensor, wanted: Tensor, allowed: float) -> bool:
    """Whether the output has few values, of which one is off by more than this fraction of itself."""
    return wanted.numel() <= _FEW and bool((gaps(actual, wanted) > allowed * wanted.abs()).any())


def difference(
    name: str,
    actual: Tensor,
    wanted: Tensor,
    rounding: float,
    dtype: torch.dtype,
    tolerance: Tolerance,
    rounded: Tensor | None = None,
    rerounded: Sequence[Tensor] = (),
    suspicious: bool = False,
) -> Difference:
    """Of two tensors of one shape, at the element that is furthest beyond what its scale allows."""
    whole = 1.0 if _is_exact(wanted) else scale_of(wanted)
    allowed = tolerance.allowed(dtype, whole, rounding)
    if _is_exact(wanted) and tolerance.is_default and wanted.numel() >= 1000:
        allowed = max(allowed, 2.5 / wanted.numel())  # in a map of labels, a pixel or two are ties
    if _is_exact(wanted) or not wanted.numel():
        return Difference(name, relative_error(actual, wanted), allowed)
    errors = gaps(actual, wanted)
    own: Tensor | float = rounding * whole
    if rounded is not None and (largest := scale_of(shown := gaps(rounded, wanted))):
        own = shown * max(1.0, own / largest)  # a file may be held to a coarser precision than that run's
    if rerounded and isinstance(own, Tensor):  # the worst of many runs is about twice a single one's
        own = own.maximum(torch.stack([gaps(run, wanted) for run in rerounded]).amax(0).nan_to_num(0, whole) / 2)
    usual = Tolerance().allowed(dtype, whole, rounding)
    scale = scales(_widen(wanted), errors, own, dtype, usual, 1 + len(rerounded), suspicious)
    worst = ((errors - (tolerance.atol or 0.0)) / scale).argmax()
    gap, size = float(errors.flatten()[worst]), float(scale.flatten()[worst])
    if size >= whole:
        return Difference(name, gap / size, allowed)
    index = [int(i) for i in torch.unravel_index(worst, wanted.shape)]
    part = f"{index}, which is {size:.2g} beside {whole:.2g} elsewhere"
    return Difference(name, gap / size, tolerance.allowed(dtype, size, rounding), part=part)
