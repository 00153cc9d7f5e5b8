import dataclasses
from pathlib import Path
from typing import Annotated

from rich.table import Table
from typer import Argument, Option

from normopt.cli import options as o
from normopt.cli.tables import print_table
from normopt.cli.terminal import Terminal, terminal
from normopt.errors import InputError


def bench(
    bundle: Annotated[Path | None, Argument(metavar="[BUNDLE]", help="The bundle to time.")] = None,
    model: o.Architecture = None,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: 1, or the one the model needs.")
    ] = None,
    threads: Annotated[int | None, Option(min=1, max=1024, metavar="N", help="Default: torch's.")] = None,
    seconds: Annotated[float, Option(min=0, metavar="S", help="How long to time a bundle for.")] = 10.0,
    as_json: o.Json = False,
    verbose: o.Verbose = False,
) -> None:
    """Time a bundle's module and files beside the original."""
    with terminal(as_json, verbose) as screen:
        if bundle is None:
            raise InputError("Name the bundle to time: normopt bench BUNDLE.")
        _bench_bundle(screen, bundle, model, batch_size, threads, seconds)


def _bench_bundle(
    screen: Terminal, bundle: Path, model: str | None, batch_size: int | None, threads: int | None, seconds: float
) -> None:
    with screen.working():
        from normopt.bench.bundles import time_bundle

        result = time_bundle(bundle, model, batch_size, threads, seconds)
    screen.document(dataclasses.asdict(result))
    screen.out.print(f"{bundle}, batch {result.batch_size}, {result.threads} threads", style="bold", soft_wrap=True)
    table = Table("", box=None)
    for title in ("median", "spread", "items/s", "speed-up"):
        table.add_column(title, justify="right")
    for row in result.rows:
        figures = f"{row.median * 1e3:.2f} ms", f"{row.spread:.0%}", f"{row.throughput:.1f}", f"{row.speedup:.2f}x"
        table.add_row(row.name, *figures)
    print_table(screen.out, table)
    for notice in result.notices:
        screen.out.print(f"Note: {notice}", soft_wrap=True)
    screen.out.print(f"Fastest here: {result.fastest}.")
