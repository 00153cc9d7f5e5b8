"""What a target gives: its recipes, its formats, its own checks, and whether it is tuned."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from normopt.errors import InputError
from normopt.formats.base import Format, Runtime, Written
from normopt.graph.calls import Inputs
from normopt.host.timing import Timing
from normopt.models.data import UserInputs
from normopt.replay.replayer import Planner
from normopt.report.records import Report
from normopt.verification.budget import drift
from normopt.verification.compare import Expected, Tolerance
from normopt.verification.judge import judge
from normopt.verification.reference import Reference
from normopt.verification.verdict import Verdict

Timer = Callable[[Mapping[str, nn.Module], Inputs], dict[str, Timing]]


class Untimed(Exception):
    """A target's timer cannot run the model. The recipe is then applied whole, and the message is a notice."""


@dataclass(frozen=True)
class Candidate:
    """A converted module, with the means to judge it."""

    model: nn.Module
    reference: Reference
    probes: dict[str, Expected]
    training_inputs: Inputs
    tolerance: Tolerance
    drift: Mapping[str, float] | None = None  # of narrow layers: the errors that show it to be as it was measured
    planner: Callable[[], Planner] | None = None  # with which its calls will be replayed

    def judge(self, reference: Reference, module: nn.Module, probes: list[Expected]) -> Verdict:
        """A copy of the module, by the standard that suits its precision."""
        if self.drift is None:
            return judge(reference, module, probes, self.tolerance)
        return drift(module, probes, self.drift)


@dataclass(frozen=True)
class Target:
    """Its fields are the options that only some targets take. Its methods add what they find to the report."""

    recipe: ClassVar[str]
    training_recipe: ClassVar[str]
    formats: ClassVar[tuple[str, ...]] = ()  # written by default; each is another copy of the weights
    needs_export: ClassVar[bool] = False  # whether the files are the point, so that a module alone is a failure
    served: ClassVar[str | None] = None  # the format that people run in place of the module
    timed: ClassVar[bool] = False  # whether timing that file, or the module, on the CPU tells how fast it will be
    tuned: ClassVar[bool] = False  # whether optional passes are timed, and dropped if they lose
    audited: ClassVar[bool] = False  # whether it has an audit, which `strict` judges
    examined: ClassVar[bool] = False  # whether `check` chooses kernels, and so needs every probe when loading too
    any_device: ClassVar[bool] = False  # whether its files are moved to another device than they are written on
    precisions: ClassVar[tuple[str, ...]] = ()  # the values of --precision that it takes
    narrows: ClassVar[bool] = True  # whether that changes the module's layers, and not only how a program multiplies
    narrows_gates: ClassVar[bool] = True  # also the tiny layers of squeeze-and-excite, which only makes files smaller

    audit: bool = True
    strict: bool = False
    chip: str | None = None
    precision: str | None = None
    min_agreement: float | None = None
    min_snr: float | None = None
    asked: tuple[str, ...] | None = None  # the formats, in place of the default ones

    def prepare(self) -> None:
        """Refuse options that cannot be met, and start what is slow to load."""
        if self.strict or self.chip:
            raise InputError(f"{'--strict' if self.strict else '--tpu'} is for the tpu target. Add --target tpu.")

    def unchecked(self) -> str | None:
        """A check of its own that this install cannot make, with the cause."""
        return None

    def added_formats(self, asked: Collection[str]) -> list[str]:
        """Those that its options need, whichever were asked for."""
        return []

    def timer(self, example: Inputs) -> Timer | None:
        """For tuning on a device of its own, if this machine has one."""
        return None

    def falls_back_to_bf16(self) -> bool:
        """Whether a layer of the module that misses int8 tries bf16 before float32."""
        return False

    def slower_narrow(self, layer: nn.Module) -> str | None:
        """Why the module should keep this layer in float32, whatever the budget."""
        return None

    def placed(self, model: nn.Module, example: Inputs) -> Callable[..., Any]:
        """The model as it computes on the target's own device, if this machine has one."""
        return model

    def runtime(self, format: Format) -> Runtime | None:
        """Where else on this machine a file of that format must be right."""
        return None

    def inspect(self, original: nn.Module, model: nn.Module, example: Inputs, batch: Inputs, report: Report) -> None:
        """Look at a rewrite that is not going to be checked. `batch` is for a training step."""

    def check(self, candidate: Candidate, report: Report) -> list[str]:
        """Check further a module that has passed. Returns the notices that a caller with no report must be given."""
        return []

    def check_files(
        self, candidate: Candidate, folder: Path, report: Report, exports: dict[str, Written], inputs: UserInputs | None
    ) -> None:
        """Look further at the exports, before they are published."""
