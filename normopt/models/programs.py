"""Files that hold a compiled model: TorchScript, torch.export's .pt2, and ONNX."""

import contextlib
import warnings
import zipfile
from pathlib import Path

import torch
from torch import nn

from normopt.errors import InputError, summary
from normopt.models import screening

TORCHSCRIPT, PT2 = "TorchScript", "torch.export"


def kind_of(path: Path) -> str | None:
    """By its content. None for any other file; an ONNX file is refused, as no PyTorch model can be had from it."""
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {name.partition("/")[2] for name in archive.namelist()}
        return TORCHSCRIPT if "constants.pkl" in names else PT2 if "archive_format" in names else None
    if _is_onnx(path):
        raise InputError(
            f"{path} is an ONNX file, and normopt converts PyTorch models. Name the model and the checkpoint that it "
            f"was exported from. To check the file against that model: normopt verify {path} --model MODEL"
        )
    return None


def _is_onnx(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(1) != b"\x08":  # the field that comes first, ir_version
            return False
    import onnx

    try:
        return onnx.load(path, format="protobuf", load_external_data=False).HasField("graph")
    except Exception:
        return False


def load(path: Path, kind: str) -> nn.Module:
    """The program, on the CPU, if it holds only standard operators."""
    try:
        for suspect in (screening.suspects_in_pt2 if kind == PT2 else screening.suspects_in_torchscript)(path):
            raise InputError(
                f"{path} was not opened: it holds {suspect[:120]}, which could run code. "
                "If you trust it, load it in a function, and name that as file.py:factory."
            )
        with warnings.catch_warnings(action="ignore"):
            return torch.export.load(path).module() if kind == PT2 else torch.jit.load(path, map_location="cpu")
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is a {kind} file that torch {torch.__version__} cannot open ({summary(error)}). "
            "Use the version of torch that wrote it, or name the model that it was made from."
        ) from error
