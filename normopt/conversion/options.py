"""All that a conversion can be asked for. Imports nothing heavy, so that a misspelling is answered at once."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from normopt.errors import InputError, choose, require_at_most
from normopt.formats import FORMATS
from normopt.models.input_shapes import Shape
from normopt.targets import TARGETS
from normopt.targets.tpu import TPUS

if TYPE_CHECKING:
    import torch

    from normopt.conversion.recipe import Recipe
    from normopt.targets.base import Target

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
DTYPES |= {name: name for name in DTYPES.values()}
PRECISIONS = {"int8": "int8", "bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
TASKS = ("classify", "detect", "segment", "embed", "dense")
AXES = ("batch", "depth", "height", "width")
LOWEST_OPSET = 17
MOST_INPUTS = 1000
PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is a flag of `normopt convert`. Their order is that of the words in a gate entry's name."""

    target: str = "cpu"
    formats: Iterable[str] | None = None  # None for the target's
    recipe: "PathLike | Recipe | None" = None
    skip: Sequence[str] = ()
    exclude: Sequence[str] = ()
    dtype: "str | torch.dtype | None" = None
    train: bool = False
    checkpoint: PathLike | None = None
    checkpoint_key: str | None = None
    ema: bool = True
    random_weights: bool = False
    model_args: dict[str, Any] = field(default_factory=dict)
    input_shapes: Sequence[Shape] = ()
    inputs: PathLike | None = None
    rtol: float | None = None
    atol: float | None = None
    tune: bool = True
    audit: bool = True
    strict: bool = False
    tpu: str | None = None
    dynamic: Sequence[str] = ()
    opset: int | None = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    embed_preprocessing: bool = False
    method: str | None = None
    precision: str | None = None
    calibration: PathLike | Iterable[Any] | None = None
    min_agreement: float | None = None
    min_snr: float | None = None
    task: str | None = None
    metric: "str | Callable[[Any], float] | None" = None
    max_drop: float | None = None
    symmetric: bool = False
    keep_outputs: Sequence[str] = ()
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    labels: PathLike | Sequence[str] | None = None
    share_example: bool = False  # only for Python: the command line makes its example up

    def __post_init__(self) -> None:
        """Gives each name its one spelling."""
        formats = (choose("format", name, FORMATS) for name in _several(self.formats or ()))
        vars(self).update(
            target=choose("target", self.target, TARGETS),
            formats=None if self.formats is None else tuple(dict.fromkeys(formats)),
            skip=_several(self.skip),
            exclude=_several(self.exclude),
            dtype=DTYPES[choose("dtype", self.dtype, DTYPES)] if isinstance(self.dtype, str) else self.dtype,
            tpu=self.tpu and choose("TPU", self.tpu, TPUS),
            precision=self.precision and PRECISIONS[choose("precision", str(self.precision), PRECISIONS)],
            task=None if self.task is None else choose("task", str(self.task), TASKS),
            dynamic=_axes(self.dynamic),
            input_names=_names("--input-name", self.input_names),
            output_names=_names("--output-name", self.output_names),
            keep_outputs=tuple(dict.fromkeys(_names("--keep-output", _as_texts(self.keep_outputs)))),
            mean=_numbers("--mean", self.mean),
            std=_numbers("--std", self.std),
            labels=_as_listed(self.labels),
        )
        require_at_most(len(self.input_shapes), MOST_INPUTS, "shapes", "--input-shape", "Give one for each input.")
        _require_unit_scale(self.mean or (), self.std or ())
        if self.opset is not None and not (type(self.opset) is int and self.opset >= LOWEST_OPSET):
            raise InputError(f"--opset must be a whole number from {LOWEST_OPSET} up, not {self.opset!r}.")
        self._check_budget()

    def _check_budget(self) -> None:
        if self.min_agreement is not None and not _is_between(self.min_agreement, 0, 1):
            raise InputError(f"--min-agreement must be a fraction from 0 to 1, as in 0.98, not {self.min_agreement!r}.")
        if self.min_snr is not None and not _is_between(self.min_snr, -math.inf, math.inf):
            raise InputError(f"--min-snr must be a number of decibels, as in 40, not {self.min_snr!r}.")
        if not self.precision and (self.min_agreement, self.min_snr) != (None, None):
            raise InputError("--min-agreement and --min-snr are the budget of --precision. Add --precision.")
        if not self.precision and self.calibration is not None:
            raise InputError("--calibration is the data for --precision. Add --precision int8.")
        if not self.precision and self.task:
            raise InputError("--task says how --precision is judged. Add --precision.")
        if self.task == "dense" and self.min_agreement is not None:
            raise InputError("--task dense has no answers for --min-agreement to count. Use --min-snr or --metric.")
        if not (self.metric is None or callable(self.metric) or _names_function(self.metric)):
            raise InputError(f"--metric must name a function, as in evaluate.py:accuracy, not {self.metric!r}.")
        if self.max_drop is not None and not _is_between(self.max_drop, 0, sys.float_info.max):
            raise InputError(f"--max-drop must be 0 or more, in the metric's units, as in 0.01, not {self.max_drop!r}.")
        if self.max_drop is not None and self.metric is None:
            raise InputError("--max-drop is how far --metric may fall. Add --metric file.py:function.")
        if self.symmetric and self.precision != "int8":
            raise InputError("--symmetric is a form of the int8 ONNX file. Add --precision int8.")
        if self.precision and not self.narrows() and (self.metric or self.task not in (None, "classify", "dense")):
            raise InputError(
                f"The {self.target} target holds --precision to --min-snr, and a classifier to --min-agreement. "
                f"Leave out {'--metric' if self.metric else '--task'}."
            )

    def narrows(self) -> bool:
        """Whether the module is to get narrow layers."""
        return bool(self.precision) and TARGETS[self.target].narrows

    def make_target(self) -> "Target":
        formats = None if self.formats is None else tuple(self.formats)
        budget = self.min_agreement, self.min_snr
        return TARGETS[self.target](self.audit, self.strict, self.tpu, self.precision, *budget, formats)


def _names_function(spec: Any) -> bool:
    return isinstance(spec, str) and all(spec.rpartition(":"))


def _is_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high


def _axes(texts: Iterable[str]) -> tuple[str, ...]:
    words = (word for text in _several(texts) for word in str(text).replace(",", " ").split())
    chosen = {choose("axis", word, AXES, "--dynamic") for word in words}
    return tuple(axis for axis in AXES if axis in chosen)


def _names(flag: str, given: Iterable[str]) -> tuple[str, ...]:
    names = _several(given)
    if not all(isinstance(name, str) and name.strip() and name.isprintable() for name in names):
        raise InputError(f"{flag} must be text that is not empty, not {list(names)}.")
    return names


def _as_texts(names: Any) -> list[str]:
    """An output of a tuple may be named by its index."""
    listed: Any = [names] if isinstance(names, str | int) else names or ()
    return [str(name) if type(name) is int else name for name in listed]


def _as_listed(labels: Any) -> Any:
    is_listed = isinstance(labels, Iterable) and not isinstance(labels, str | Mapping)
    return tuple(labels) if is_listed else labels


def _numbers(flag: str, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    values = given.replace(",", " ").split() if isinstance(given, str) else given
    values = values.reshape(-1).tolist() if hasattr(values, "reshape") else values
    try:
        numbers = tuple(map(float, values if isinstance(values, Iterable) else [values]))
    except (TypeError, ValueError):
        numbers = (math.nan,)
    if not all(map(math.isfinite, numbers)) or not numbers:
        raise InputError(f"{flag} must be a number for each channel, as in 0.5,0.5,0.5, not {given!r}.")
    return numbers


def _require_unit_scale(mean: Sequence[float], std: Sequence[float]) -> None:
    if any(x <= 0 for x in std):
        raise InputError(f"--std divides the pixels, so it must be above 0, not {','.join(map(str, std))}.")
    if any(x > 1 for x in mean) or any(x > 16 for x in std):
        pairs = (("--mean", mean), ("--std", std))
        scaled = " ".join(f"{flag} {','.join(f'{x / 255:.7g}' for x in values)}" for flag, values in pairs if values)
        raise InputError(f"--mean and --std are for pixels from 0 to 1. If yours are for 0 to 255, pass {scaled}.")


def _several(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
