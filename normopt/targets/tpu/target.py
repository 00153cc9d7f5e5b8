from pathlib import Path

from torch import nn

from normopt.errors import BackendMissing, InputError
from normopt.formats.stablehlo import STABLEHLO
from normopt.graph.calls import Inputs
from normopt.report.records import Report
from normopt.targets.base import Candidate, Target
from normopt.targets.tpu import audit, estimates


class Tpu(Target):
    recipe, training_recipe = "tpu", "train-tpu"
    formats = ("pt2", "stablehlo")
    needs_export = audited = True

    def prepare(self) -> None:
        if self.strict and not self.audit:
            raise InputError("--strict judges the audit, which --no-audit leaves out. Pass one of them.")
        if self.strict and (cause := audit.missing()):
            raise BackendMissing(f"--strict needs the audit on torch-xla: {cause}.")
        if self.chip and (cause := estimates.missing()):
            raise BackendMissing(f"Cannot compile for TPU {self.chip}: {cause}.")
        if self.audit:
            audit.warm_up()

    def unchecked(self) -> str | None:
        return (cause := audit.missing()) and f"XLA fallbacks are not looked for: {cause}."

    def added_formats(self) -> list[str]:
        return ["stablehlo"] if self.chip else []

    def inspect(self, original: nn.Module, model: nn.Module, example: Inputs, batch: Inputs, report: Report) -> None:
        if self.audit:
            audit.audit(original, model, batch if report.train else example, report, self.strict)
        if self.chip:
            estimates.estimate(original, model, example, self.chip, report)

    def check(self, candidate: Candidate, report: Report) -> list[str]:
        if self.audit:
            probe = None if report.train else candidate.probes["example"]
            inputs = probe.inputs if probe else candidate.training_inputs
            original = candidate.reference.rounded
            audit.audit(original, candidate.model, inputs, report, self.strict, probe, candidate.tolerance)
        return []

    def check_files(self, candidate: Candidate, folder: Path, report: Report) -> None:
        if self.chip and any(file.format == "stablehlo" and file.verdict for file in report.files):
            example = candidate.probes["example"].inputs
            estimates.estimate(candidate.reference.rounded, folder / STABLEHLO.path, example, self.chip, report)
