"""The command line: the only code that prints or exits. Commands import torch only once they run."""

from typing import Annotated

import typer

import normopt
from normopt.cli.bench import bench
from normopt.cli.convert import convert
from normopt.cli.doctor import doctor
from normopt.cli.gate import gate, gate_merge
from normopt.cli.inspect import inspect
from normopt.cli.recipes import recipes
from normopt.cli.verify import verify

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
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
    app(prog_name="normopt")
