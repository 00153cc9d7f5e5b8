from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn

from normopt.errors import BackendMissing, InputError
from normopt.formats import FORMATS
from normopt.formats.base import Written
from normopt.formats.screen import InputScreen
from normopt.formats.subject import Request
from normopt.graph.calls import Inputs
from normopt.host.progress import step
from normopt.models.data import UserInputs
from normopt.report.records import Report
from normopt.targets.base import Candidate, Target
from normopt.targets.tpu import audit, estimates, rounding


class Tpu(Target):
    recipe, training_recipe = "tpu", "train-tpu"
    needs_export = audited = True
    formats = ("jax",)
    precisions, narrows = ("bf16",), False

    def _program(self, asked: Collection[str]) -> str:
        """The format that a TPU runs."""
        return "stablehlo" if "stablehlo" in asked and "jax" not in asked and not self.precision else "jax"

    def _writes_jax(self) -> bool:
        return self.asked is None or "jax" in (*self.asked, *self.added_formats(self.asked))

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
        return [self._program(asked)] if self.chip or self.precision else []

    def inspect(self, original: nn.Module, model: nn.Module, example: Inputs, batch: Inputs, report: Report) -> None:
        if self.audit:
            audit.audit(original, model, batch if report.train else example, report, self.strict, self._writes_jax())
        if self.chip:
            estimates.estimate(original, model, example, self.chip, self._program(self.asked or ()), report, Request())

    def check(self, candidate: Candidate, report: Report) -> list[str]:
        if self.audit:
            probe = None if report.train else candidate.probes["example"]
            inputs = probe.inputs if probe else candidate.training_inputs
            original = candidate.reference.rounded
            model, tolerance = candidate.model, candidate.tolerance
            audit.audit(original, model, inputs, report, self.strict, self._writes_jax(), probe, tolerance)
        return []

    def check_files(
        self, candidate: Candidate, folder: Path, report: Report, exports: dict[str, Written], inputs: UserInputs | None
    ) -> None:
        program = self._program([file.format for file in report.files])
        passed = {file.format: folder / file.path for file in report.files if file.verdict}
        if self.precision and program in passed:
            with step("Measuring the cost of bfloat16", report.seconds):
                runner, written = FORMATS[program].load(passed[program]), exports[program]
                path, example = FORMATS[program].path, inputs.example if inputs else candidate.probes["example"].inputs
                takes = InputScreen(example, path, written).takes
                report.rounding = rounding.measure(
                    candidate, lambda *given: runner(*written.arguments(given)), inputs, path, takes
                )
            report.problems += rounding.overspent(report.rounding, self.min_agreement, self.min_snr)
        elif passed and report.passed and candidate.reference.dtype == torch.float32:
            with step("Emulating a TPU's rounding", report.seconds):
                report.rounding = rounding.measure(candidate, rounding.emulated(candidate.model), inputs, None)
        if self.chip and program in passed and report.passed:
            original, example = candidate.reference.rounded, candidate.probes["example"].inputs
            request = Request(pixels=exports[program].pixels, precision=self.precision)
            estimates.estimate(original, passed[program], example, self.chip, program, report, request)
