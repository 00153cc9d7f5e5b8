"""A report as a person reads it in a terminal."""

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from normopt.targets import TARGETS

if TYPE_CHECKING:
    from normopt.report.records import Report
    from normopt.report.tpu import Audit, Compilation

_MOST_REASONS = _MOST_CHANGED = 3


def _some(names: list[str], most: int = 2) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def _size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e5 else f"{size / 1e3:.0f} kB"


def _changes(report: "Report", in_full: bool) -> Iterator[tuple[str, Text]]:
    from normopt.report.records import CALL_NAMES

    if in_full:
        for step in report.passes:
            counts = f"{len(step.matches)} matched, {len(step.refusals)} refused"
            names = _some([site.module for site in step.matches], 3)
            yield step.name, Text.assemble(counts, (f"  {names}", "dim"))
            for reason, modules in step.refusals_by_reason().items():
                yield "", Text.assemble((f"  {len(modules)} kept: {reason}", "yellow"), (f"  {_some(modules)}", "dim"))
    else:
        if report.changed:
            yield "changed", Text(", ".join(f"{p.name} {len(p.matches)}" for p in report.passes if p.matches))
        kept = [(p.name, reason, names) for p in report.passes for reason, names in p.refusals_by_reason().items()]
        for name, reason, modules in kept[:_MOST_REASONS]:
            yield "kept", Text.assemble(f"{name} {len(modules)}: {reason}", (f"  {_some(modules, 1)}", "dim"))
        if len(kept) > _MOST_REASONS:
            yield "kept", Text(f"{len(kept) - _MOST_REASONS} more reasons are in report.html", "dim")
    if calls := report.calls():
        yield "calls", Text(", ".join(f"{CALL_NAMES[kind]} {before} -> {after}" for kind, before, after in calls))
    if report.coverage:
        yield "compiled", Text(report.coverage.text())
    if report.speed and not report.precision:
        yield "speed", Text(report.speed.text())
    for audit in report.audit.parts() if report.audit else ():
        yield from _audit(audit, in_full)
    if report.compilation:
        yield from _estimates(report.compilation)


def _precision(report: "Report") -> Iterator[tuple[str, Text]]:
    precision = report.precision
    assert precision
    for gain in precision.gains:
        yield precision.name, Text(f"{gain.candidate}: {gain.text()}")
    if report.speed and precision.gains:
        yield "speed", Text(report.speed.text())
    if precision.task:
        yield "task", Text.assemble(precision.task, (f"  {precision.task_origin()}", "dim"))
    yield "budget", Text(precision.basis())
    for row in report.accuracies():
        yield "accuracy", Text.assemble(_mark(row.passed), f"{row.candidate}: {'; '.join(row.figures())}")
        yield from (("", Text(f"  {one.text()}", "dim")) for one in row.changed[:_MOST_CHANGED])
    for reason, modules in list(precision.kept_by_reason().items())[:_MOST_REASONS]:
        yield f"not {precision.name}", Text.assemble(f"{len(modules)} kept: {reason}", (f"  {_some(modules)}", "dim"))


def _audit(audit: "Audit", in_full: bool) -> Iterator[tuple[str, Text]]:
    counts = ", ".join(f"{kind} {before} -> {after}" for kind, before, after in audit.counts())
    yield "XLA audit", Text.assemble(counts, (f"  {audit.scope()}", "dim"))
    groups = defaultdict(list)
    for when, kind, event in audit.events():
        groups[when, kind, event.operation].append(event.place())
    for (when, kind, operation), places in groups.items():
        names = ", ".join(places) if in_full else _some(places, 3)
        yield "", Text(f"  {when}: {kind} {operation} in {names}", "yellow" if when == "after" else "dim")


def _estimates(compilation: "Compilation") -> Iterator[tuple[str, Text]]:
    rows = [("", *compilation.columns()), *compilation.rows()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"TPU {compilation.chip}", Text(f"{compilation.label}; nothing ran on a TPU")
    for name, *figures in rows:
        yield "", Text("  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]))


def _mark(passed: bool) -> tuple[str, str]:
    return ("ok      ", "green") if passed else ("FAILED  ", "bold red")


def _checks(report: "Report") -> Iterator[tuple[str, Text]]:
    for name, runtime, verdict, file in report.checks():
        figures = f"error {verdict.error:.1e}, tolerance {verdict.tolerance:.1e}" if verdict.error < 1e30 else ""
        figures += " before rounding" if figures and report.precision and report.precision.layers else ""
        about = f"  {runtime}; {_size(file.size)}; {file.accepts()}" if file else ""
        if report.train and verdict is report.verdict:
            about = "  with the gradients and buffers of a training step"
        yield name, Text.assemble(_mark(verdict.passed), figures, (about, "dim"))
    for row in () if report.precision else report.inputs:
        top1 = f"top-1 agrees on {row.top1_text()}" if row.top1_agreement is not None else f"{row.count} inputs"
        top1 += f"; accuracy {row.original_accuracy:.1%} -> {row.accuracy:.1%}" if row.accuracy is not None else ""
        text = f"{row.candidate}: {top1}; worst is {row.worst_input}, error {row.worst_error:.1e}"
        yield "your inputs", Text.assemble(_mark(row.passed), text)
    for score in report.other_scores():
        yield "your metric", Text.assemble(_mark(score.passed), f"{score.candidate}: {score.text()}")
    if report.rounding:
        yield "bf16 products", Text.assemble(report.rounding.text(), (f"  {report.rounding.meaning()}", "dim"))


def _hand_over(console: Console, report: "Report") -> None:
    """The module, unless a file is what people run; and then each file."""
    from normopt.report import handover

    files = [file for file in report.files if file.verdict]
    served = any(file.format == TARGETS[report.target].served for file in files)
    ending = "" if served else " Load it with:"
    console.print(Text.assemble(("Published ", "bold green"), f"{report.bundle}.{ending}"), soft_wrap=True)
    if not served:
        model = ", model=YourModel()" if report.source == "code" else ""
        console.print(Text(f'  model = normopt.load("{report.bundle}"{model})'), soft_wrap=True)
    if not report.files and not report.precision:
        hint = "For a file that runs without torch, add --format native. The others are onnx, pt2 and torchscript."
        console.print(Text(hint), soft_wrap=True)
    for file in files:
        console.print(Text(file.path, "bold"), soft_wrap=True)
        for name, fact in handover.facts(file):
            console.print(Text.assemble((f"  {name:9}", "cyan"), fact), soft_wrap=True)
        for line in (handover.usage(file, f"{report.bundle}/{file.path}", report.photos) or "").splitlines():
            console.print(Text(f"    {line}"), soft_wrap=True)
    if training := report.training:
        console.print(Text(training.path, "bold"), soft_wrap=True)
        for name, fact in handover.facts(training):
            console.print(Text.assemble((f"  {name:9}", "cyan"), fact), soft_wrap=True)
        for line in handover.training_usage(training, f"{report.bundle}/{training.path}"):
            console.print(Text(f"    {line}"), soft_wrap=True)


def print_table(console: Console, table: Table) -> None:
    """Without the padding at the ends of lines, which wraps in a narrow log viewer."""
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def show(console: Console, report: "Report", *, changes: bool = True, in_full: bool = False) -> None:
    """`changes=False` leaves just the checks. `in_full` lists every pass and every reason."""
    shapes = " and ".join("x".join(map(str, shape)) for shape in report.input_shapes)
    facts = f"  {report.arithmetic()}, input {shapes}, weights: {report.weights}"
    title = f"{report.model} for {report.target}" if changes else str(report.bundle)
    console.print(Text.assemble((title, "bold"), (facts, "dim")), soft_wrap=True)
    for line in (no_gain := report.precision.no_gain() if report.precision else []):
        console.print(Text(line, "bold yellow"), soft_wrap=True)
    for line in report.outcomes():
        console.print(Text(line, "bold"), soft_wrap=True)
    if changes and report.shortfall:
        console.print(Text(report.shortfall.headline, "bold yellow"), soft_wrap=True)
        for hindrance in report.shortfall.hindrances:
            console.print(Text(f"  {hindrance.text()}"), soft_wrap=True)
    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(style="cyan", no_wrap=True)
    table.add_column(overflow="fold")
    for row in (
        *(_precision(report) if report.precision else ()),
        *(_changes(report, in_full) if changes else ()),
        *_checks(report),
    ):
        table.add_row(*row)
    print_table(console, table)
    for notice in (notice for notice in report.notices if notice not in no_gain):
        console.print(Text.assemble(("Note: ", "yellow"), notice), soft_wrap=True)
    if changes and report.bundle:
        _hand_over(console, report)
