"""All that a conversion can be asked for. Imports nothing heavy, so that a misspelling is answered at once."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from normopt.errors import choose
from normopt.formats import FORMATS
from normopt.targets import TARGETS
from normopt.targets.tpu import TPUS

if TYPE_CHECKING:
    import torch

    from normopt.conversion.recipe import Recipe
    from normopt.targets.base import Target

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
DTYPES |= {name: name for name in DTYPES.values()}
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
    input_shapes: Sequence[Sequence[int]] = ()
    inputs: PathLike | None = None
    rtol: float | None = None
    atol: float | None = None
    tune: bool = True
    audit: bool = True
    strict: bool = False
    tpu: str | None = None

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
        )

    def make_target(self) -> "Target":
        return TARGETS[self.target](self.audit, self.strict, self.tpu)


def _several(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
