from collections.abc import Collection
from pathlib import Path

from torch import nn

from normopt.errors import BackendMissing, InputError
from normopt.formats import FORMATS
from normopt.graph.calls import Inputs
from normopt.report.records import Report
from normopt.targets.base import Candidate, Target
from normopt.targets.tpu import audit, estimates


class Tpu(Target):
    recipe, training_recipe = "tpu", "train-tpu"
    needs_export = audited = True

    @property
    def formats(self) -> tuple[str, ...]:  # type: ignore[override]
        return "pt2", self._program()

    def _program(self, asked: Collection[str] = ()) -> str:
        """The format that a TPU runs. Where torch-xla is installed, jax's has to be asked for."""
        return "jax" if "jax" in asked or FORMATS["stablehlo"].missing() else "stablehlo"

    def prepare(self) -> None:
        if self.strict and not self.audit:
            raise InputError("--strict judges the audit, which --no-audit leaves out. Pass one of them.")
        if self.chip and (cause := estimates.missing()):
            raise BackendMissing(f"Cannot compile for TPU {self.chip}: {cause}.")
        if self.audit:
            audit.warm_up()

    def unchecked(self) -> str | None:
        return (cause := audit.missing()) and f"XLA fallbacks are not looked for: {cause}."

    def added_formats(self, asked: Collection[str]) -> list[str]:
        return [self._program(asked)] if self.chip else []

    def inspect(self, original: nn.Module, model: nn.Module, example: Inputs, batch: Inputs, report: Report) -> None:
        if self.audit:
            audit.audit(original, model, batch if report.train else example, report, self.strict)
        if self.chip:
            estimates.estimate(original, model, example, self.chip, self._program(), report)

    def check(self, candidate: Candidate, report: Report) -> list[str]:
        if self.audit:
            probe = None if report.train else candidate.probes["example"]
            inputs = probe.inputs if probe else candidate.training_inputs
            original = candidate.reference.rounded
            audit.audit(original, candidate.model, inputs, report, self.strict, probe, candidate.tolerance)
        return []

    def check_files(self, candidate: Candidate, folder: Path, report: Report) -> None:
        program = self._program([file.format for file in report.files])
        if self.chip and any(file.format == program and file.verdict for file in report.files):
            original, example = candidate.reference.rounded, candidate.probes["example"].inputs
            estimates.estimate(original, folder / FORMATS[program].path, example, self.chip, program, report)
