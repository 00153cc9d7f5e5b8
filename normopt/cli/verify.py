from pathlib import Path
from typing import Annotated, Any

import typer

from normopt.cli import flags
from normopt.cli.tables import show
from normopt.cli.terminal import terminal
from normopt.errors import InputError, NormoptError
from normopt.host.progress import step


def _converted() -> list[Path]:
    """A folder that has lost its manifest still counts, so that it fails instead of going unnoticed."""
    markers = ("manifest.json", "source.safetensors", "probes.safetensors")
    folders = sorted(Path("converted").glob("[!.]*"))
    if not (bundles := [folder for folder in folders if any((folder / name).exists() for name in markers)]):
        raise InputError("There is no bundle under converted/. Name one, or make one with `normopt convert`.")
    return bundles


def verify(
    bundles: Annotated[
        list[Path] | None, typer.Argument(metavar="[BUNDLE]...", help="Default: every bundle under converted/.")
    ] = None,
    model: flags.Architecture = None,
    inputs: flags.Inputs = None,
    rtol: flags.Rtol = None,
    atol: flags.Atol = None,
    as_json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Check a bundle's module and each exported file against the original."""
    with terminal(as_json, verbose) as screen:
        documents: list[dict[str, Any]] = []
        statuses = set()
        for bundle in bundles or _converted():
            try:
                with screen.working(), step(f"Opening {bundle}"):
                    from normopt.conversion.reopening import verify_bundle

                    report = verify_bundle(bundle, model, inputs=inputs, rtol=rtol, atol=atol)
                failures, status = [f"{bundle}: {failure}" for failure in report.failures()], int(not report.passed)
            except NormoptError as error:
                report, failures, status = error.report, [str(error)], error.exit_code
            if report is not None:
                show(screen.out, report, changes=False)
            for failure in failures:
                screen.error(failure)
            statuses.add(status)
            documents.append(
                report.to_dict() if report else {"passed": False, "failures": failures, "bundle": str(bundle)}
            )
        passed = sum(document["passed"] for document in documents)
        screen.out.print(f"{passed} of {len(documents)} passed.", style="bold green" if statuses == {0} else "bold red")
        screen.document({"passed": statuses == {0}, "bundles": documents})
        raise typer.Exit(min(statuses - {0}, default=0))
