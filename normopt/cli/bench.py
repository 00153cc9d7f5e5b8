import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Argument, Option

from normopt.cli import flags
from normopt.cli.tables import print_table
from normopt.cli.terminal import Terminal, terminal
from normopt.errors import BackendMissing, InputError
from normopt.host.progress import log

if TYPE_CHECKING:
    from normopt.bench.bundles import Row


def bench(
    bundle: Annotated[Path | None, Argument(metavar="[BUNDLE]", help="The bundle to time.")] = None,
    model: flags.Architecture = None,
    kernels: Annotated[bool, Option("--kernels", help="Time the bundled kernels beside PyTorch instead.")] = False,
    only: Annotated[str | None, Option(metavar="NAME", help="With --kernels: one operation.")] = None,
    no_compile: Annotated[bool, Option("--no-compile", help="With --kernels: leave out torch.compile.")] = False,
    peers: Annotated[
        bool,
        Option(
            "--peers",
            help="Also time jit optimize, torch.compile with freezing, and a plain ONNX export on ONNX Runtime and, "
            "if it is installed, OpenVINO.",
        ),
    ] = False,
    batch_size: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Default: 1, or the one the model needs; for a training step, the example's."),
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Default: torch's; for kernels, 1 and 2.")
    ] = None,
    seconds: Annotated[float | None, Option(min=0, metavar="S", help="Default: 10 a bundle, 1 a kernel case.")] = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Time a bundle's module and files beside the original, or the kernels beside PyTorch."""
    with terminal(as_json, verbose) as screen:
        if kernels == (bundle is not None):
            raise InputError("Name the bundle to time, or pass --kernels; one of the two.")
        if (model or batch_size or peers) if kernels else (only or no_compile):
            raise InputError("--only and --no-compile go with --kernels; --model, --peers and --batch-size do not.")
        if bundle is None:
            _bench_kernels(screen, only, not no_compile, threads, 1.0 if seconds is None else seconds)
        else:
            _bench_bundle(screen, bundle, model, batch_size, threads, 10.0 if seconds is None else seconds, peers)


def _bench_kernels(screen: Terminal, only: str | None, with_compile: bool, threads: int | None, seconds: float) -> None:
    with screen.working():
        from normopt.bench.kernels import benchmark_kernels
        from normopt.ops import BackendError

        counts = (threads,) if threads else (1, 2)
        try:
            rows = benchmark_kernels(
                threads=counts, only=only, with_compile=with_compile, progress=log.info, seconds=seconds
            )
        except ValueError as error:
            raise InputError(str(error)) from error
        except BackendError as error:
            raise BackendMissing(f"{error}. `normopt doctor` says how to get the kernels.") from error
    screen.document({"rows": [dataclasses.asdict(row) | {"goal": None} for row in rows]})  # scripts read that key
    table = Table("microseconds", box=None)
    for title in ("threads", "normopt", "PyTorch", "compiled", "floor", "speed-up"):
        table.add_column(title, justify="right")
    for row in rows:
        times = (
            f"{t * 1e6:,.{int(t < 1e-4)}f}" if t else "-" for t in (row.ours, row.pytorch, row.compiled, row.floor)
        )
        table.add_row(f"{row.operation} {row.case}", str(row.threads), *times, f"{row.speedup:.2f}x")
    print_table(screen.out, table)
    for cause in {row.compile_error for row in rows} - {None}:
        screen.out.print(f"Note: torch.compile failed: {cause}", soft_wrap=True)


def _bench_bundle(
    screen: Terminal,
    bundle: Path,
    model: str | None,
    batch_size: int | None,
    threads: int | None,
    seconds: float,
    peers: bool,
) -> None:
    with screen.working():
        from normopt.bench.bundles import time_bundle
        from normopt.bench.peers import installed_peers

        result = time_bundle(bundle, model, batch_size, threads, seconds, installed_peers() if peers else (), True)
    screen.document(dataclasses.asdict(result))
    screen.out.print(f"{bundle}, batch {result.batch_size}, {result.threads} threads", style="bold", soft_wrap=True)
    print_table(screen.out, _timings(result.rows))
    for notice in result.notices:
        screen.out.print(f"Note: {notice}", soft_wrap=True)
    best = min(result.rows, key=lambda row: row.median).name
    screen.out.print(f"Fastest here: {result.fastest}" + ("." if best == result.fastest else f", behind {best}."))
    if result.training:
        screen.out.print(f"A training step, batch {result.training.batch_size}", style="bold")
        print_table(screen.out, _timings(result.training.rows))


def _timings(rows: list["Row"]) -> Table:
    table = Table("", box=None)
    for title in ("median", "spread", "items/s", "speed-up", "peak memory"):
        table.add_column(title, justify="right")
    for row in rows:
        figures = f"{row.median * 1e3:.2f} ms", f"{row.spread:.0%}", f"{row.throughput:.1f}", f"{row.speedup:.2f}x"
        name = row.name
        if row.setup_seconds is not None:
            name = name.removesuffix(f" in {row.precision}")
            name += f" (peer, {row.precision}, {row.setup_seconds:.0f} s to prepare)"
        table.add_row(name, *figures, "-" if row.peak_bytes is None else f"{row.peak_bytes / 1e6:.0f} MB")
    return table
