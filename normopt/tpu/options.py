"""What --no-audit, --strict and --tpu do."""

import torch

from normopt import trees
from normopt.errors import InputError, choose
from normopt.graph.modules import cast, duplicate
from normopt.models.loading import LoadedModel
from normopt.report.records import Report
from normopt.rewrite import Rewritten
from normopt.targets import TARGETS
from normopt.tpu import audit as tpu_audit
from normopt.tpu import compiler
from normopt.verification.training import training_batch


def prepare_tpu(target: str, audit: bool, strict: bool, chip: str | None = None) -> None:
    """Refuse options that cannot be met, and let torch-xla load while the model does."""
    if choose("target", target, TARGETS) != "tpu":
        if strict or chip:
            raise InputError(f"{'--strict' if strict else '--tpu'} is for the tpu target. Add --target tpu.")
        return
    if strict and not audit:
        raise InputError("--strict judges the audit, which --no-audit leaves out. Pass one of them.")
    if strict:
        tpu_audit.require_installed()
    if chip:
        compiler.require_installed(chip)
    if audit:
        tpu_audit.warm_up()


def inspect_for_tpu(
    loaded: LoadedModel, rewritten: Rewritten, report: Report, audit: bool, strict: bool, chip: str | None
) -> None:
    """Add the audit and the TPU compiler's estimates to an inspection."""
    dtype = getattr(torch, report.dtype)
    original, example = cast(duplicate(loaded.module), dtype), trees.fresh(loaded.example, dtype)
    if audit:
        inputs = training_batch(example, rewritten.workload.other_batch) if report.train else example
        tpu_audit.audit(original, rewritten.model, trees.fresh(inputs, dtype), report, strict)
    if chip:
        compiler.estimate(original, rewritten.model, example, chip, report)
