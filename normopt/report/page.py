"""`report.html`: one page that needs no script and no other file."""

from collections.abc import Iterable, Sequence
from html import escape

from normopt.replay.coverage import Coverage
from normopt.report import handover
from normopt.report.plot import error_by_depth, sensitivity_by_layer
from normopt.report.precision import Precision
from normopt.report.records import CALL_NAMES, FileReport, PassReport, Report
from normopt.report.shortfall import Shortfall
from normopt.report.tpu import Audit, Compilation, Rounding
from normopt.verification.accuracy import Accuracy
from normopt.verification.dataset import Agreement

_STYLE = """
:root { color-scheme: light dark; --good: #1a7f37; --bad: #cf222e; --soft: #7d8590; --rule: #8884; --blue: #3b82d6 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 880px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; margin-bottom: 0; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 2rem 0 .5rem }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid var(--rule); overflow-wrap: anywhere }
th, .note { color: var(--soft); font-weight: normal }
pre { overflow-x: auto; font-size: .85rem; margin: .6rem 0 1.5rem }
summary { cursor: pointer; padding: .2rem 0 }
details table { margin: 0 0 1rem 1rem; width: calc(100% - 1rem); font-size: .9rem }
.verdict { color: white; border-radius: 4px; padding: .1rem .6rem; margin-right: .4rem }
.shortfall { border-left: 4px solid #d4a72c; padding: .4rem .8rem; background: #d4a72c22 }
.failure { border-left: 4px solid var(--bad); padding: .4rem .8rem; background: #cf222e18 }
table + table { margin-top: 1rem }
.passed { background: var(--good) } .failed { background: var(--bad) }
svg { width: 100% } svg text { font-size: 12px; fill: var(--soft) }
.grid { stroke: var(--rule) } .limit { fill: none; stroke: var(--bad); stroke-dasharray: 5 4 }
.same { fill: var(--good); color: var(--good) } .rescaled { fill: var(--blue); color: var(--blue) }
.differs { fill: var(--bad); color: var(--bad) }
"""


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Every cell is escaped here, so that names from users stay text."""
    body = "".join(f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{name}</th>' for name in head)}</tr>{body}</table>" if body else ""


def _section(title: str, content: str) -> str:
    return f"<h2>{title}</h2>{content}" if content else ""


def _pass(report: PassReport) -> str:
    rows = [(site.module, site.detail) for site in report.matches]
    rows += [(", ".join(modules), f"kept: {reason}") for reason, modules in report.refusals_by_reason().items()]
    title = f"<b>{escape(report.name)}</b>: {len(report.matches)} rewritten, {len(report.refusals)} kept"
    return f"<details><summary>{title}</summary>{_table(('module', 'what happened'), rows)}</details>" if rows else ""


def _file(file: FileReport, report: Report) -> str:
    lines = handover.usage(file, file.path, report.photos)
    table = _table((escape(file.path), file.accepts()), handover.facts(file))
    return table + (f"<pre>{escape(lines)}</pre>" if lines else "")


def _shortfall(found: Shortfall) -> str:
    items = "".join(f"<li>{escape(hindrance.text())}</li>" for hindrance in found.hindrances)
    return f'<div class="shortfall"><b>{escape(found.headline)}</b>{items and f"<ul>{items}</ul>"}</div>'


def _coverage(found: Coverage) -> str:
    rows = [(name, "its Python code runs", f"{share:.1%}") for name, share in found.python.items()]
    rows += [(name, "a program calls torch for it", f"{share:.1%}") for name, share in found.callbacks.items()]
    return f"<p>{escape(found.text())}.</p>" + _table(("not compiled", "how it runs", "share of the time"), rows)


def _precision(precision: Precision, accuracies: list[Accuracy]) -> str:
    results = [
        (row.candidate, row.count, "; ".join(row.figures()), "ok" if row.passed else "FAILED") for row in accuracies
    ]
    kept = [(reason, len(modules), ", ".join(modules)) for reason, modules in precision.kept_by_reason().items()]
    return "".join([
        f"<h2>In {escape(precision.name)}</h2>",
        f"<p>The task is {escape(precision.task)}, {escape(precision.task_origin())}.</p>" if precision.task else "",
        f"<p>The budget is {escape(precision.basis())}.</p>",
        _table(("what", "inputs", "against the original, with 95% intervals", "result"), results),
        '<p class="note">SNR is the outputs\' power over that of their error: at 20 dB the error is a tenth, and at '
        "40 dB a hundredth. The centred SNR leaves out the outputs' mean.</p>",
        _table(("what", "rounded"), ((gain.candidate, gain.text()) for gain in precision.gains)),
        _section("Sensitivity by layer", sensitivity_by_layer(precision.layers)),
        _section(f"Layers that are not {escape(precision.name)}", _table(("why", "count", "layers"), kept)),
    ])  # fmt: skip


def _accuracy(row: Agreement) -> str:
    return "-" if row.accuracy is None else f"{row.original_accuracy:.1%} -> {row.accuracy:.1%}"


def _audit(audit: Audit) -> str:
    events = [(when, kind, e.operation, e.place(), e.phase, e.count) for when, kind, e in audit.events()]
    counts = _table((audit.scope(), "before", "after"), audit.counts())
    return counts + _table(("model", "kind", "operation", "module", "pass", "calls"), events)


def _rounding(rounding: Rounding) -> str:
    return f'<p>{escape(rounding.text())}</p><p class="note">{escape(rounding.meaning())}</p>'


def _estimates(compilation: Compilation) -> str:
    return _table((f"TPU {compilation.chip}: {compilation.label}", *compilation.columns()), compilation.rows())


def render(report: Report) -> str:
    word = "passed" if report.passed else "failed"
    shapes = " and ".join("x".join(map(str, shape)) for shape in report.input_shapes)
    facts = f"recipe {report.recipe['name']} · {report.arithmetic()} · input {shapes} · weights: {report.weights}"
    checks = [
        (
            row.name,
            row.runtime,
            f"{row.verdict.error:.1e}",
            f"{row.verdict.tolerance:.1e}",
            "ok" if row.verdict else "FAILED",
        )
        for row in report.checks()
    ]
    checks += [(file.path, "", "", "", "not written") for file in report.files if file.verdict is None]
    agreement = [
        (row.candidate, row.count, row.top1_text(), _accuracy(row), f"{row.worst_error:.1e}")
        for row in report.inputs
        if not isinstance(row, Accuracy)
    ]
    scores = [(score.candidate, score.text(), "ok" if score.passed else "FAILED") for score in report.other_scores()]
    no_gain = report.precision.no_gain() if report.precision else []
    calls = [(CALL_NAMES[kind], before, after) for kind, before, after in report.calls()]
    sites = report.verdict.sites if report.verdict is not None else []
    body = [
        f'<h1><span class="verdict {word}">{word}</span> {escape(report.model)} for {escape(report.target)}</h1>',
        f'<p class="note">{escape(facts)}</p>',
        *(f'<div class="shortfall"><b>{escape(text)}</b></div>' for text in no_gain),
        *(f"<p><b>{escape(text)}</b></p>" for text in report.outcomes()),
        _shortfall(report.shortfall) if report.shortfall else "",
        *(f'<p class="failure">{escape(text)}</p>' for text in report.failures()),
        *(f"<p><b>Note:</b> {escape(text)}</p>" for text in report.notices if text not in no_gain),
        _precision(report.precision, report.accuracies()) if report.precision else "",
        _section("What is compiled", _coverage(report.coverage) if report.coverage else ""),
        _section("Speed", f"<p>{escape(report.speed.text())}</p>" if report.speed else ""),
        _section(
            "Before rounding" if report.precision else "Against the original",
            _table(("what", "run on", "error", "tolerance", "result"), checks),
        ),
        '<p class="note">Errors are fractions of each output\'s largest magnitude, against a float64 run.</p>',
        _section("On your inputs", _table(("what", "inputs", "top-1 agreement", "accuracy", "worst error"), agreement)),
        _section("By your metric", _table(("what", "score", "result"), scores)),
        _section("The files", "".join(_file(file, report) for file in report.files if file.verdict)),
        _section("With bfloat16 products", _rounding(report.rounding) if report.rounding else ""),
        _section("XLA audit", "".join(map(_audit, report.audit.parts())) if report.audit else ""),
        _section("Compiled for a TPU, not run on one", _estimates(report.compilation) if report.compilation else ""),
        _section("Calls in one forward pass", _table(("kind", "before", "after"), calls)),
        _section("Changes", "".join(map(_pass, report.passes))),
        _section(
            "Error by depth" + ", before rounding" * bool(report.precision), error_by_depth(sites) if sites else ""
        ),
        _section("Time to convert", _table(("step", "seconds"), ((k, f"{v:.1f}") for k, v in report.seconds.items()))),
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>normopt: {escape(report.model)}</title><style>{_STYLE}</style></head>\n"
        f"<body>{chr(10).join(body)}</body></html>\n"
    )
