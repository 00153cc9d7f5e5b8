"""Remove the cost of normalisation from PyTorch vision models, check the numbers, and export."""

import contextlib
import importlib.util
import sys
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NoReturn

from normopt.errors import BackendMissing, CheckFailed, ExportError, InputError, NormoptError
from normopt.host.garbage import without_full_collections
from normopt.host.imports import deferring_dynamo
from normopt.moved import Redirect

if TYPE_CHECKING:
    from normopt import ops
    from normopt.conversion.foreign import verify
    from normopt.conversion.pipeline import Result, convert
    from normopt.conversion.reopening import load, verify_bundle
    from normopt.replay.cuda.capture import warming_up
    from normopt.report.records import Report
    from normopt.verification.verdict import Verdict

__version__ = "0.1.0"
__all__ = [
    "BackendMissing",
    "CheckFailed",
    "ExportError",
    "InputError",
    "NormoptError",
    "Report",
    "Result",
    "Verdict",
    "convert",
    "load",
    "ops",
    "verify",
    "verify_bundle",
    "warming_up",
]

# Imported on first use, so that `normopt --help` does not wait for torch.
_HOMES = {
    "convert": "conversion.pipeline",
    "Result": "conversion.pipeline",
    "load": "conversion.reopening",
    "verify_bundle": "conversion.reopening",
    "Report": "report.records",
    "verify": "conversion.foreign",
    "Verdict": "verification.verdict",
    "warming_up": "replay.cuda.capture",
}


def _stop(message: str) -> NoReturn:
    # The command imports this file before any code of its own runs, and must end without a traceback.
    is_command = PurePath(sys.argv[0]).stem == "normopt" or (sys.argv[0] == "-m" and "normopt" in sys.orig_argv)
    raise (SystemExit if is_command else ImportError)(message)


if sys.platform == "win32":
    _stop("normopt needs Linux. On Windows, install it in WSL 2.")
if not getattr(importlib.util.find_spec("normopt_runtime"), "origin", None):
    _stop("normopt's files in normopt_runtime are gone, as after `pip uninstall normopt_runtime`. Reinstall normopt.")

sys.meta_path.append(Redirect())


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("normopt.ops")
    if name in _HOMES:
        with without_full_collections(), deferring_dynamo() if name == "load" else contextlib.nullcontext():
            return getattr(importlib.import_module(f"normopt.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'normopt' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
