"""Export, check and publish a conversion."""

import copy
import dataclasses
import errno
import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from normopt import trees
from normopt.bundle import manifest, tensors
from normopt.bundle.publish import staged
from normopt.conversion import moving
from normopt.conversion.destination import fingerprint
from normopt.conversion.exports import (
    check_export,
    check_user_inputs,
    noting_refusals,
    require_state,
    resolve_formats,
    user_inputs,
)
from normopt.conversion.narrow_files import narrow_files
from normopt.conversion.narrowing import Narrowing
from normopt.conversion.options import Options
from normopt.conversion.requests import file_probes, frozen_arguments, given_probe, request_of
from normopt.conversion.rewrite import Rewritten
from normopt.conversion.scoring import score_files
from normopt.conversion.sharing import public_report, public_source, require_shareable
from normopt.errors import CheckFailed, ExportError, InputError, NormoptError
from normopt.formats import FORMATS
from normopt.formats.base import Written
from normopt.formats.subject import Request, Subject
from normopt.graph.calls import split
from normopt.graph.modules import cast, seeded
from normopt.host.progress import log, quiet, step
from normopt.models import outputs, sources
from normopt.models.loading import LoadedModel
from normopt.models.sources import Source
from normopt.precision.data import Data
from normopt.report.handover import photos_of
from normopt.report.page import render
from normopt.report.records import FileReport, Report
from normopt.targets.base import Candidate
from normopt.verification.arguments import without_unused
from normopt.verification.compare import Expected, Tolerance
from normopt.verification.judge import differences
from normopt.verification.metric import Metric
from normopt.verification.sequels import sequel
from normopt.verification.tf32 import without_tf32
from normopt.verification.verdict import Verdict


@dataclass(frozen=True)
class Conversion:
    """All that a bundle is made from."""

    loaded: LoadedModel  # its module is a private copy of the original
    options: Options
    rewritten: Rewritten
    candidate: Candidate
    report: Report
    narrowing: Narrowing | None = None
    data: Data | None = None  # that the precision was calibrated and judged on
    metric: Metric | None = None  # of a conversion with no precision, whose judge would hold it

    def with_model(self, model: nn.Module) -> "Conversion":
        parts: dict[str, Any] = {
            name: dataclasses.replace(getattr(self, name), model=model) for name in ("rewritten", "candidate")
        }
        return dataclasses.replace(self, **parts)


@without_tf32()  # for a model that does not run on the CPU
def write_bundle(conversion: Conversion, destination: Path, force: bool) -> Report:
    """A file that is wrong stops everything. A format that cannot hold the model does not stop the others."""
    if narrowing := conversion.narrowing:  # the files are written and checked in float32, and narrowed after that
        conversion = conversion.with_model(narrowing.exact)
    elsewhere = not all(x.is_cpu for x in trees.tensors(conversion.loaded.example))
    conversion = moving.on_cpu(conversion) if elsewhere else conversion
    options, candidate, report = conversion.options, conversion.candidate, copy.deepcopy(conversion.report)
    (target := options.make_target()).prepare()
    inputs = user_inputs(conversion.loaded, options)
    required = options.formats is not None or target.needs_export
    names, notices = resolve_formats(options)
    names = list(dict.fromkeys(names + target.added_formats(names)))
    report.notices += notices
    report.photos = photos_of(conversion.loaded, options.embed_preprocessing)
    request = dataclasses.replace(request_of(conversion.loaded, options), any_device=elsewhere or target.any_device)
    winograd = all(getattr(step, "winograd", True) for step in conversion.rewritten.recipe.passes)
    request = dataclasses.replace(request, winograd=winograd)
    required = required or bool(request.dynamic or request.pixels)
    # The files are made and checked with the arguments as they were given: another size may read one that these do not.
    model, probes = candidate.model, file_probes(candidate, request)
    public = without_unused(candidate.reference, probes, same_numbers=bool(names or narrowing))
    if conversion.loaded.source is None and not options.share_example:
        require_shareable(conversion.loaded, public)
    given = given_probe(candidate, request, conversion.loaded.example) if names else {}
    frozen = frozen_arguments(conversion.loaded.module, public["example"].inputs)
    with staged(destination, force, report.notices) as folder, seeded():
        model.eval()
        tensors.save_weights(conversion.loaded.module, folder)
        stored = tensors.save_probes(public, conversion.loaded.module, folder)
        source = _rebuildable_source(conversion, report)
        subject_for = functools.partial(_subject, conversion, request, probes)
        exports = (
            _export(conversion, subject_for(model), probes | given, frozen, names, folder, report) if names else {}
        )
        untrainable = None
        if options.train and "jax" in exports and report.passed:
            from normopt.conversion import training_program  # which registers operators with torch

            original, example = candidate.reference.rounded, candidate.probes["example"].inputs
            untrainable = training_program.add(original, example, request, candidate.tolerance, folder, report)
        precision = None
        if narrowing and report.passed:
            rounding = narrow_files(narrowing, folder, exports, subject_for, probes, options.inputs, report)
            precision = rounding.save(folder)
        elif inputs is not None and report.passed:
            check_user_inputs(candidate, folder, inputs, report, exports, conversion.loaded.labels)
        if narrowing:
            report.scores = [row.score for row in report.accuracies() if row.score]
        elif conversion.metric and report.passed:
            score_files(conversion.metric, candidate, folder, exports, report)
        target.check_files(candidate, folder, report, exports, inputs)
        if not report.passed:
            raise CheckFailed(" ".join([*report.failures(), "Nothing was published."]), report)
        unwritten = [f"{file.path} was not written: {file.problem}." for file in report.files if file.problem]
        (report.problems if required else report.notices).extend(unwritten)
        if required and unwritten and len(unwritten) == len(names):
            raise ExportError(" ".join([*unwritten, "Nothing was published."]), report)
        report.problems += filter(None, [untrainable])
        with step("Publishing"):
            _write_records(conversion, report, source, stored, exports, precision, folder)
    report.bundle = str(destination)
    if report.problems:
        raise ExportError(" ".join([*report.problems, f"The other formats are in {destination}."]), report)
    return report


def _subject(conversion: Conversion, request: Request, probes: dict[str, Expected], model: nn.Module) -> Subject:
    batch, resolution = (probes[kind].inputs if kind in probes else None for kind in ("batch", "resolution"))
    branch, original = conversion.rewritten.value_branch, conversion.candidate.reference.rounded
    return Subject(model, probes["example"].inputs, batch, resolution, branch, request, original)


def _export(
    conversion: Conversion,
    subject: Subject,
    probes: dict[str, Expected],
    frozen: dict[str, str],
    names: list[str],
    folder: Path,
    report: Report,
) -> dict[str, Written]:
    """Adds each file to the report, and returns what those that were written take."""
    candidate, request = conversion.candidate, subject.request
    exports, later = {}, sequel(candidate.reference, probes["example"])
    for name in names:
        format = FORMATS[name]
        path = folder / format.path
        try:
            with step(f"Exporting {format.path}", report.seconds), quiet():
                written = dataclasses.replace(format.export(subject, path), pixels=request.pixels)
            written = noting_refusals(written, subject.axes, probes)
            if closed := [axis for axis in request.dynamic if axis not in written.open_axes()]:
                raise ExportError(f"the {closed[0]} cannot stay open in this format, for this model")
            if later:
                require_state(format, path, written, later[0], candidate.tolerance)
        except InputError:
            raise
        except Exception as error:
            log.debug("%s failed", format.path, exc_info=True)
            _raise_if_disk_error(error)
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            problem = error if isinstance(error, ExportError) else subject.unexportable(error)
            report.files.append(FileReport(name, format.path, format.runtime, problem=str(problem)))
            continue
        with step(f"Checking {format.path} on {format.runtime}", report.seconds):
            also = conversion.options.make_target().runtime(format)
            file = check_export(folder, name, written, probes, candidate.tolerance, also=also)
        exports[name] = written
        report.files.append(dataclasses.replace(file, frozen=frozen))
        report.notices += file.notices
        if written.fixed_batch:
            size = subject.axes.sizes["batch"]
            report.notices.append(f"{format.path} takes only a batch of {size}: {written.fixed_batch}.")
        if written.limits:
            report.notices.append(f"{format.path} raises unless {'; '.join(c.text() for c in written.limits)}.")
    if frozen and exports:
        values = ", ".join(f"{name} = {value}" for name, value in frozen.items())
        report.notices.append(f"The files hold as constants: {values}. To keep one an input, pass it as a tensor.")
    return exports


def _raise_if_disk_error(error: BaseException | None) -> None:
    """A full disk is not the model's fault, however an exporter has wrapped it."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise error
        error = error.__cause__ or error.__context__


def _rebuildable_source(conversion: Conversion, report: Report) -> Source:
    """A library architecture that is seen to reproduce the original with its weights; or else the user's own code."""
    loaded = conversion.loaded
    if loaded.source is not None and loaded.source.kind in ("code", "layers"):  # the model was built from its layers
        return public_source(loaded.source)
    probe = conversion.candidate.probes.get("batch", conversion.candidate.probes["example"])
    with step("Checking that the source rebuilds", report.seconds):
        for source in map(public_source, [loaded.source] if loaded.source else sources.guesses(loaded.module)):
            try:
                json.dumps(source.arguments)
                twin = tensors.load_weights(sources.build_blank(source), loaded.module.state_dict())
            except (NormoptError, TypeError):
                continue
            outputs.restrict(twin, split(probe.inputs)[2], outputs.kept_by(loaded.module))
            allowed = sources.may_call(twin, probe.inputs, chosen=False)
            if allowed and Verdict.of(differences(cast(twin, probe.dtype), [probe], Tolerance())):
                return source
    if loaded.source is not None:
        report.notices.append(f"{loaded.name} does not rebuild from its name alone: load this bundle with model=.")
    kind = type(loaded.module)
    return Source("code", f"{kind.__module__}:{kind.__qualname__}")


def _write_records(
    conversion: Conversion,
    report: Report,
    source: Source,
    stored: tensors.Stored,
    exports: dict[str, Written],
    precision: dict | None,
    folder: Path,
) -> None:
    report.source = source.kind
    report = public_report(report, conversion.loaded)
    (folder / "report.json").write_text(json.dumps(report.to_dict(), indent=2) + "\n", "utf-8")
    (folder / "report.html").write_text(render(report), "utf-8")
    preprocessing = conversion.loaded.preprocessing
    with ThreadPoolExecutor(1) as pool:  # each reads all the weights
        checksums = pool.submit(manifest.checksums, folder)
        identity = fingerprint(conversion.loaded, conversion.options) if conversion.loaded.source else None
    manifest.Manifest(
        format_version=manifest.FORMAT_VERSION if precision else 1,
        model=report.model,
        source=json.loads(json.dumps(dataclasses.asdict(source), default=repr)),
        weights=report.weights,
        target=report.target,
        dtype=report.dtype,
        train=report.train,
        recipe=report.recipe,
        preprocessing=dataclasses.asdict(preprocessing) if preprocessing else None,
        probes=stored.probes,
        state=stored.state,
        exports={name: written.to_table() for name, written in exports.items()},
        libraries=manifest.library_versions(),
        checksums=checksums.result(),
        precision=precision,
        keep_outputs=list(outputs.kept_by(conversion.loaded.module)),
        labels=conversion.loaded.labels,
        fingerprint=identity,
    ).write(folder)
