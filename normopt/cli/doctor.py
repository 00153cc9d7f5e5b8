import importlib.util

from rich.table import Table
from rich.text import Text

from normopt.cli import flags
from normopt.cli.tables import print_table
from normopt.cli.terminal import terminal
from normopt.host.extras import install_command
from normopt.targets.tpu import TPUS


def doctor(as_json: flags.Json = False) -> None:
    """Show the backends and kernels that this install has, and how to get the rest."""
    with terminal(as_json) as screen:
        with screen.working():
            from normopt.bundle.manifest import library_versions
            from normopt.formats import FORMATS
            from normopt.models import hugging_face
            from normopt.ops import native_status, triton_status
            from normopt.targets.tpu import audit, estimates

            native, versions = native_status(), library_versions()
            triton = triton_status()
        parts = {name: (not format.missing(), format.missing() or format.runtime) for name, format in FORMATS.items()}
        parts["xla-audit"] = not audit.missing(), audit.missing() or f"torch-xla's {audit.device_name()} device"
        parts["tpu-compiler"] = not estimates.missing(), estimates.missing() or f"compiles for {', '.join(TPUS)}"
        rebuild = "pip needs --force-reinstall --no-deps --no-cache-dir for that"
        parts["cpu-kernels"] = (
            native.available,
            str(native.instruction_set) if native.available else f"{native.reason}; {rebuild}",
        )
        parts["triton"] = triton.available, triton.reason or f"the CUDA kernels, on Triton {triton.version}"
        dask = importlib.util.find_spec("distributed") is not None
        parts["dask"] = dask, "gate --scheduler" if dask else f"run: {install_command('dask')}"
        absent = hugging_face.missing()
        parts["transformers"] = not absent, absent or "transformers:NAME as a MODEL"
        screen.document(
            {
                "libraries": versions,
                "parts": {name: {"available": ok, "detail": text} for name, (ok, text) in parts.items()},
            }
        )
        screen.out.print(", ".join(f"{name} {version}" for name, version in versions.items()), soft_wrap=True)
        table = Table.grid(padding=(0, 2), pad_edge=True)
        for name, (ok, text) in parts.items():
            table.add_row(name, Text("ok", "green") if ok else Text("missing", "yellow"), text)
        print_table(screen.out, table)
