"""The report's contents. Their field names are the keys of `report.json` and of `--json`."""

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from normopt.formats.base import Port
from normopt.passes.base import Site
from normopt.replay.coverage import Coverage
from normopt.report.precision import Precision
from normopt.report.shortfall import Shortfall
from normopt.report.tpu import Audit, Compilation, Rounding
from normopt.verification.accuracy import Accuracy
from normopt.verification.dataset import Agreement
from normopt.verification.metric import Score
from normopt.verification.verdict import Verdict

_MOST_ADVISED_RTOL = 0.05  # beyond that, an error is a fault and not rounding
CALL_NAMES = {
    "batch_norm": "BatchNorm",
    "computed_weight": "weights computed per call",
    "group_norm": "GroupNorm",
    "layer_norm": "LayerNorm",
    "rms_norm": "RMSNorm",
    "instance_norm": "InstanceNorm",
}


@dataclass(frozen=True)
class PassReport:
    name: str
    matches: list[Site]
    refusals: list[Site]
    seconds: float

    def refusals_by_reason(self) -> dict[str, list[str]]:
        """The modules kept for each reason, the commonest reason first."""
        groups = defaultdict(list)
        for site in self.refusals:
            groups[site.detail].append(site.module)
        return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


@dataclass(frozen=True)
class FileReport:
    """An export. It has a verdict if it was written and run; otherwise `problem` says why not."""

    format: str
    path: str
    runtime: str
    size: int = 0
    dynamic_batch: bool = False
    any_resolution: bool = False
    verdict: Verdict | None = None
    problem: str | None = None
    open_axes: list[str] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    example_shapes: list[list[int]] = field(default_factory=list)  # sizes that its inputs are known to take
    frozen: dict[str, str] = field(default_factory=dict)  # the model's arguments that it holds as constants
    opset: int | None = None
    ir_version: int | None = None
    second_runtime: str | None = None
    second_verdict: Verdict | None = None
    notices: list[str] = field(default_factory=list)
    precision: str | None = None  # of its layers, if that is not its dtype

    def accepts(self) -> str:
        sides = [axis for axis in self.open_axes if axis in ("height", "width")]
        resolution = "any resolution" if self.any_resolution else f"any {sides[0]}" if sides else "fixed resolution"
        resolution += ", any depth" * ("depth" in self.open_axes)
        return f"{'any' if self.dynamic_batch else 'fixed'} batch, {resolution}" + (
            f"; in {self.precision}" if self.precision else ""
        )

    def checks(self) -> list["Check"]:
        runs = ((self.runtime, self.verdict), (self.second_runtime or "", self.second_verdict))
        return [Check(self.path, runtime, verdict, self) for runtime, verdict in runs if verdict is not None]


@dataclass(frozen=True)
class Speed:
    """The module beside the original, on the machine that converted it."""

    original: float  # median seconds per call
    converted: float
    speedup: float
    batch_size: int | None
    threads: int
    changes: list[str]  # what tuning did to the recipe
    device: str | None = None  # the GPU's name, if it ran on one
    training: bool = False  # whether the times are of a training step, forward and backward

    def text(self) -> str:
        batch = f"batch {self.batch_size}, " if self.batch_size else ""
        digits = 1 if self.original >= 1e-3 else 3
        times = f"{self.original * 1e3:.{digits}f} ms -> {self.converted * 1e3:.{digits}f} ms"
        where = self.device or f"{self.threads} thread{'s' * (self.threads > 1)}"
        peer = "the original's training step" if self.training else "the original"
        return "; ".join([f"{self.speedup:.2f}x {peer} ({times}, {batch}{where})", *self.changes])


@dataclass(frozen=True)
class Photos:
    """How photos reach the files."""

    preprocessing: dict[str, Any]  # as in the manifest
    assumed: bool  # it is ImageNet's, as the model has no config
    embedded: bool
    images: list[int]  # their positions among a file's inputs
    mask: int | None  # that of the input that says where the padding is


class Check(NamedTuple):
    name: str
    runtime: str
    verdict: Verdict
    file: FileReport | None = None


@dataclass
class Report:
    model: str
    weights: str
    target: str
    recipe: dict[str, Any]
    dtype: str
    train: bool
    input_shapes: list[list[int]]
    passes: list[PassReport] = field(default_factory=list)
    calls_before: dict[str, int] = field(default_factory=dict)
    calls_after: dict[str, int] = field(default_factory=dict)
    verdict: Verdict | None = None  # on the module; None if it was not checked
    speed: Speed | None = None  # None if it was not tuned
    audit: Audit | None = None  # None unless the target is tpu
    compilation: Compilation | None = None  # None unless a TPU was named
    files: list[FileReport] = field(default_factory=list)
    inputs: list[Agreement] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # failures other than a verdict
    notices: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    bundle: str | None = None
    source: str | None = None  # the kind of the bundle's source; "code" needs `model=` to load
    rounding: Rounding | None = None  # None unless files were written for the tpu target in float32
    shortfall: Shortfall | None = None  # None unless little or nothing was optimised
    precision: Precision | None = None  # None unless the module has narrow layers; `inputs` then has the accuracy
    photos: Photos | None = None  # None unless a bundle was written, of a model that takes photos
    coverage: Coverage | None = None  # None unless the module runs programs on the CPU
    scores: list[Score] = field(default_factory=list)  # of the module and each file, if there is a metric
    training: FileReport | None = None  # the training program, which has a check of its own

    @property
    def changed(self) -> bool:
        return any(report.matches for report in self.passes)

    @property
    def passed(self) -> bool:
        return not self.failures()

    def calls(self) -> list[tuple[str, int, int]]:
        """Each kind of normalisation that the model has, with its calls before and after."""
        return [
            (kind, n, self.calls_after[kind]) for kind, n in self.calls_before.items() if n or self.calls_after[kind]
        ]

    def checks(self) -> list[Check]:
        """The module and each file that was run."""
        module = [Check("module", "PyTorch", self.verdict)] if self.verdict is not None else []
        if self.audit and self.audit.verdict is not None:
            module.append(Check("module on XLA", "XLA on the CPU", self.audit.verdict))
        return module + [check for file in self.all_files() for check in file.checks()]

    def all_files(self) -> list[FileReport]:
        return [*self.files, *filter(None, [self.training])]

    def accuracies(self) -> list[Accuracy]:
        return [row for row in self.inputs if isinstance(row, Accuracy)]

    def other_scores(self) -> list[Score]:
        """Those that are not part of an accuracy."""
        judged = {row.candidate for row in self.accuracies() if row.score}
        return [score for score in self.scores if score.candidate not in judged]

    def arithmetic(self) -> str:
        return f"{self.precision.name} with {self.dtype} inputs and outputs" if self.precision else self.dtype

    def outcomes(self) -> list[str]:
        """What a lower precision has kept, in one sentence for each candidate."""
        name = self.precision.name if self.precision else ""
        return [
            f"{name if row.candidate == 'module' else f'{row.candidate} in {name}'} {row.outcome()}."
            for row in self.accuracies()
        ]

    def failures(self) -> list[str]:
        on_xla = self.audit.verdict if self.audit else None
        verdicts = {"The converted module": self.verdict, "On XLA, the module": on_xla}
        verdicts |= {file.path: file.verdict for file in self.all_files()}
        verdicts |= {f"On {f.second_runtime}, {f.path}": f.second_verdict for f in self.all_files() if f.verdict}
        fault = "misses the accuracy budget" if self.precision else "differs from the original"
        found = [_explain(name, verdict) for name, verdict in verdicts.items() if verdict is not None and not verdict]
        found += [f"{row.candidate} {fault}: {row.reason}." for row in self.inputs if not row.passed]
        found += [score.failure() for score in self.other_scores() if not score.passed]
        return self.problems + found

    def to_dict(self) -> dict[str, Any]:
        """Valid JSON: an infinite error becomes null."""
        told = {"passed": self.passed, "failures": self.failures(), "outcomes": self.outcomes()}
        return told | _finite(dataclasses.asdict(self))


def _explain(name: str, verdict: Verdict) -> str:
    text = f"{name} differs from the original: {verdict.reason}."
    if verdict.culprit:
        text += f" The first module that diverges is {verdict.culprit}."
    if verdict.culprit_pass:
        narrower = f" or --exclude '{verdict.culprit}'" if verdict.culprit else ""
        text += f" The pass {verdict.culprit_pass} causes it: avoid that with --skip {verdict.culprit_pass}{narrower}."
    if verdict.passing_rtol is not None and verdict.passing_rtol <= _MOST_ADVISED_RTOL:
        text += f" It would pass with --rtol {verdict.passing_rtol:.1e}."
    return text


def _finite(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _finite(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [_finite(value) for value in tree]
    return None if isinstance(tree, float) and not math.isfinite(tree) else tree
