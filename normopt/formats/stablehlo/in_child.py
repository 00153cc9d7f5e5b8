"""Runs in the XLA child: write torch-xla's StableHLO folders."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch_xla
from torch import Tensor
from torch_xla import stablehlo

from normopt.formats import resizing


def _to_numpy(tensor: Tensor) -> Any:
    """NumPy has no bfloat16, so such a weight is saved as its bits."""
    return torch._C.TensorBase.numpy(tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor)


class _Interpreter(stablehlo.XLAExportInterpreter):
    """torch-xla lowers resizing by the device at hand. For the CPU's, it counts pixels in the tensor's own dtype."""

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target not in resizing.RESIZERS:
            return super().call_function(target, args, kwargs)
        return resizing.resized(target, *args)


def export(file: str, folder: str, weights: bool) -> None:
    options = stablehlo.StableHLOExportOptions(export_weights=weights)
    try:
        with (
            mock.patch.object(Tensor, "numpy", _to_numpy),
            mock.patch.object(stablehlo, "XLAExportInterpreter", _Interpreter),
        ):
            stablehlo.save_as_stablehlo(torch.export.load(file), Path(folder), options)
    finally:  # after an error, torch-xla would leave both to the next request
        torch_xla._XLAC._set_xla_all_numbers_special_scalars(False)
        torch_xla._XLAC._clear_pending_irs(str(torch_xla.device()))
