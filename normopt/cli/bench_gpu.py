"""`make bench-gpu`."""

import dataclasses
import time
from typing import Annotated

import typer
from rich.table import Table
from typer import Option

from normopt.cli import flags
from normopt.cli.tables import print_table
from normopt.cli.terminal import terminal
from normopt.errors import CheckFailed


def bench_gpu(
    only: Annotated[str | None, Option(metavar="TEXT", help="The cases whose name contains this.")] = None,
    seconds: Annotated[float, Option(min=0, metavar="S", help="Start no torch.compile after this long.")] = 480,
    rehearse: Annotated[bool, Option("--rehearse", help="Tiny sizes in Triton's interpreter, with no GPU.")] = False,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Time the Triton kernels and six models on this GPU, beside PyTorch, torch.compile and a device copy."""
    deadline = time.monotonic() + seconds
    with terminal(as_json, verbose) as screen:
        import torch

        from normopt.bench import gpu

        bench = gpu.find_bench(rehearse)
        bandwidth, rows = gpu.copy_bandwidth(bench), {}
        for row in gpu.benchmark_gpu(bench, bandwidth, only, deadline):
            rows[row.name] = row
            # As it comes, so that a run that is cut short still has its results.
            times = " / ".join(map(_microseconds, (row.ours, row.pytorch, row.compiled)))
            typer.echo(f"{row.name}: {row.error or times}", err=True)

        device = "A rehearsal: the times mean nothing" if rehearse else torch.cuda.get_device_name(bench.device)
        missed = {row.name: row.missed() for row in rows.values() if row.missed()}
        unanswered = [row.name for row in rows.values() if not row.is_answered()]
        goals = {"missed": missed, "unanswered": unanswered}
        screen.document(
            {"device": device, "copy": bandwidth, "rows": list(map(dataclasses.asdict, rows.values()))} | goals
        )
        screen.out.print(f"{device}; torch {torch.__version__}; copy {bandwidth / 1e9:,.0f} GB/s", soft_wrap=True)
        table = Table("microseconds", box=None)
        for title in ("normopt", "PyTorch", "compiled", "speed-up", "of copy", "missed"):
            table.add_column(title, justify="right")
        for row in rows.values():
            speedup = f"{row.pytorch / row.ours:.2f}x" if row.ours and row.pytorch else "failed"
            share = "" if row.of_copy is None else f"{row.of_copy:.0%}"
            cells = *map(_microseconds, (row.ours, row.pytorch, row.compiled)), speedup, share, ", ".join(row.missed())
            table.add_row(row.name, *cells)
        print_table(screen.out, table)
        for row in rows.values():
            if row.notices:
                screen.out.print(f"Note: {row.name}: {' '.join(row.notices)}", soft_wrap=True)
        screen.out.print(f"{len(missed)} of {len(rows)} cases miss a goal.", soft_wrap=True)
        if unanswered:
            screen.out.print(f"Not fully timed: {', '.join(unanswered)}. Try --only and --seconds.", soft_wrap=True)
        if failures := [f"{row.name}: {row.error}." for row in rows.values() if row.error]:
            raise CheckFailed(" ".join(failures))


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


if __name__ == "__main__":
    typer.run(bench_gpu)
