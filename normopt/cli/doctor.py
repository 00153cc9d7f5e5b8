import importlib.util

from rich.table import Table
from rich.text import Text

from normopt.cli import options as o
from normopt.cli.tables import print_table
from normopt.cli.terminal import terminal
from normopt.targets import TPUS


def doctor(as_json: o.Json = False) -> None:
    """Show the backends and kernels that this install has, and how to get the rest."""
    with terminal(as_json) as screen:
        with screen.working():
            from normopt.backends import BACKENDS
            from normopt.bundle.manifest import library_versions
            from normopt.layers.onednn import onednn_works
            from normopt.ops import native_status, triton_status
            from normopt.tpu import audit, compiler

            native, packed, versions = native_status(), onednn_works(), library_versions()
            triton = triton_status()
        parts = {
            name: (not backend.missing(), backend.missing() or backend.runtime) for name, backend in BACKENDS.items()
        }
        parts["xla-audit"] = not audit.missing(), audit.missing() or f"torch-xla's {audit.device_name()} device"
        parts["tpu-compiler"] = not compiler.missing(), compiler.missing() or f"compiles for {', '.join(TPUS)}"
        rebuild = "install a C++ compiler, then in normopt's source folder: pip install --force-reinstall --no-deps ."
        threads = "torch's threads" if native.threaded else "one thread (the compiler had no OpenMP)"
        parts["cpu-kernels"] = (
            native.available,
            f"{native.instruction_set}, {threads}" if native.available else f"{native.reason}; {rebuild}",
        )
        parts["onednn"] = packed, "the second engine for convolutions" if packed else "not in this build of torch"
        parts["triton"] = triton.available, triton.reason or f"the CUDA kernels, on Triton {triton.version}"
        dask = importlib.util.find_spec("distributed") is not None
        parts["dask"] = dask, "gate --scheduler" if dask else "in normopt's source folder, run: pip install '.[dask]'"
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
