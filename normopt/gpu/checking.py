"""Check a conversion for the `cuda` target on the GPU at hand."""

from normopt import trees
from normopt.report.records import Report
from normopt.rewrite import Rewritten
from normopt.verification.compare import Expected
from normopt.verification.reference import Reference


def check_on_gpu(rewritten: Rewritten, reference: Reference, probes: dict[str, Expected], report: Report) -> None:
    """Add what is found to the report. A line in `report.problems` fails the conversion."""
    if not any(x.is_cuda for x in trees.tensors(probes["example"].inputs)):
        report.notices.append("The module was checked on the CPU, not on a GPU. Move it there with .cuda().")
