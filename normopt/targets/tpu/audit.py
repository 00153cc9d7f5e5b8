"""Run the original and the converted model on torch-xla, and report what leaves the device.

With or without torch-xla, the audit also lists the operators that the lowering to jax lacks.
"""

import contextlib
import importlib.util
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from normopt.errors import BackendMissing, ExportError, summary
from normopt.formats import stablehlo
from normopt.formats.jax import format as jax
from normopt.formats.subject import Subject
from normopt.host.child import Child, Crashed
from normopt.host.progress import quiet, step
from normopt.report.records import Report
from normopt.report.tpu import Audit, HostEvent, XlaRun
from normopt.targets.tpu.parcel import pack
from normopt.verification.compare import Expected, InOrder, Tolerance, compare
from normopt.verification.verdict import Verdict

# torch-xla lowers these to a custom call that only a TPU has, and falls back on every other device.
_LOWERED_ON_A_TPU = ("aten::upsample_bilinear2d_backward", "aten::upsample_nearest2d_backward")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE, _TPUS = "0x1ae0", ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # v2 and v3 to TPU7x


def missing() -> str | None:
    if importlib.util.find_spec("cloudpickle") is None:
        return stablehlo.missing() or "cloudpickle is not installed; run: pip install cloudpickle"
    return stablehlo.missing()


def device_name() -> str:
    """A TPU only if it is asked for and is seen on this machine's own bus, so that nothing asks the network."""
    if os.environ.get("PJRT_DEVICE") == "TPU":
        for device in _PCI_DEVICES.glob("*"):
            with contextlib.suppress(OSError):
                vendor, product = ((device / name).read_text().strip() for name in ("vendor", "device"))
                if vendor == _GOOGLE and product in _TPUS:
                    return "TPU"
    return "CPU"


def warm_up() -> None:
    jax.worker.start()
    if not missing():
        stablehlo.worker.start()


@contextlib.contextmanager
def _worker(device: str) -> Iterator[Child]:
    if device == "CPU":
        yield stablehlo.worker
    else:  # a process holds a TPU until it ends
        with contextlib.ExitStack() as stack:
            stack.callback((child := Child("XLA", "torch_xla", {})).stop)
            yield child


def audit(
    original: nn.Module,
    converted: nn.Module,
    inputs: tuple[Any, ...],
    report: Report,
    strict: bool,
    writes_jax: bool,
    probe: Expected | None = None,
    tolerance: Tolerance | None = None,
) -> None:
    """Add the audit to the report. `probe` holds the original's outputs for `inputs`, which XLA must then match."""
    if (cause := missing()) and report.train:
        if strict:
            raise BackendMissing(f"--strict with --train needs the audit on torch-xla: {cause}.")
        report.notices.append(f"Host fallbacks in a training step were not looked for: {cause}.")
        return
    lowering = None
    if cause or (writes_jax and not report.train):
        with step("Looking for operators that jax lacks", report.seconds):
            after = _lacking(converted, inputs)
            before = _lacking(original, inputs) if report.changed else after
        report.audit = lowering = Audit("CPU", "inference", before, after, library="jax")
        _judge(report, lowering, after.findings("jax has no lowering"), strict, crashed=False)
    if cause:
        return
    device = device_name()
    with _worker(device) as worker:
        with step("Running the converted model on XLA", report.seconds):
            after, outputs, crashed = _run(worker, converted, inputs, report.train, device)
        with step("Running the original on XLA", report.seconds):
            before = _run(worker, original, inputs, report.train, device)[0] if report.changed else after
    verdict = None
    if probe is not None and not after.problem and device == "CPU":  # a TPU multiplies in bfloat16
        verdict = Verdict.of(compare(probe, InOrder(outputs), tolerance or Tolerance()))
        if probe.runs and not verdict:
            verdict = None
            report.notices.append("The module's numbers on XLA were not checked: the model draws random noise there.")
    report.audit = Audit(device, "training" if report.train else "inference", before, after, verdict, jax=lowering)
    if operations := sorted({event.operation for event in after.cpu_only}):
        report.notices.append(f"Not counted: {', '.join(operations)} falls back on XLA's CPU device, not on a TPU.")
    _judge(report, report.audit, after.findings(), strict, crashed)


def _judge(report: Report, found: Audit, phrases: list[str], strict: bool, crashed: bool) -> None:
    if found.before.problem and found.before.problem != found.after.problem:
        report.notices.append(f"The original could not be audited: {found.before.problem}.")
    findings = "; ".join(phrases)
    if crashed:
        report.problems.append(f"The converted model could not be audited: {findings}. --no-audit skips this run.")
    elif findings and strict:
        report.problems.append(f"The converted model fails --strict on XLA: {findings}.")
    elif findings:
        report.notices.append(f"The converted model would fail --strict on XLA: {findings}.")


def _lacking(model: nn.Module, inputs: tuple[Any, ...]) -> XlaRun:
    subject = Subject(model, inputs, None, None, None)
    try:
        with quiet():
            nodes = jax.missing_operators(subject)
    except Exception as error:
        return XlaRun(problem=str(error if isinstance(error, ExportError) else subject.unexportable(error)))
    return XlaRun(_events(Counter((node.operator, node.module, "forward", node.line) for node in nodes)))


def _run(
    worker: Child, model: nn.Module, inputs: tuple[Any, ...], train: bool, device: str
) -> tuple[XlaRun, list[Tensor], bool]:
    """What was found, the outputs, and whether the child crashed."""
    try:
        parcel = pack((model, inputs))
    except Exception as error:
        return XlaRun(problem=f"it cannot be sent to XLA's process ({summary(error)})"), [], False
    try:
        fallbacks, syncs, recompilations, outputs = worker.call(
            "normopt.targets.tpu.audit_in_child:watch", parcel, sys.path, train
        )
    except ExportError as error:
        return XlaRun(problem=str(error)), [], isinstance(error, Crashed)
    cpu_only = Counter({key: n for key, n in fallbacks.items() if device == "CPU" and key[0] in _LOWERED_ON_A_TPU})
    return XlaRun(_events(fallbacks - cpu_only), _events(syncs), recompilations, _events(cpu_only)), outputs, False


def _events(counts: Counter) -> list[HostEvent]:
    return [
        HostEvent(operation, module or "(model)", phase, line, count)
        for (operation, module, phase, line), count in counts.items()
    ]
