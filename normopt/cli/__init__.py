"""The command line: the only code that prints or exits. Commands import torch only once they run."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import normopt
from normopt.cli.bench import bench
from normopt.cli.convert import convert
from normopt.cli.doctor import doctor
from normopt.cli.gate import gate, gate_merge
from normopt.cli.inspect import inspect
from normopt.cli.recipes import recipes
from normopt.cli.terminal import Terminal, forgiving
from normopt.cli.verify import verify

_UsageError: Any = typer.BadParameter.__base__  # click's, or that of the copy in newer versions of Typer


class _Commands(TyperGroup):
    """Under --json, a command line that does not parse gives a document too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["as_json"] = any(word.partition("=")[0] == "--json" for word in args)
        with _documented(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _documented(ctx):
            return super().invoke(ctx)


@contextlib.contextmanager
def _documented(ctx: Any) -> Iterator[None]:
    try:
        yield
    except _UsageError as error:
        Terminal(ctx.meta.pop("as_json", False), verbose=False).failure(error.format_message(), error.exit_code)
        raise


app = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (convert, verify, inspect, bench, gate, gate_merge, recipes, doctor):
    app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"normopt {normopt.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Remove the cost of normalisation from PyTorch vision models, check the numbers, and export.

    Exit status: 0 passed; 1 a check failed; 2 bad usage or input; 3 a backend is not installed.
    """


def main() -> None:
    sys.stdout, sys.stderr = forgiving(sys.stdout), forgiving(sys.stderr)
    app(prog_name="normopt")
