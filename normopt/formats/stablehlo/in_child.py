"""Runs in the XLA child: write and run torch-xla's StableHLO folders."""

import functools
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch_xla
from torch import Tensor
from torch_xla.stablehlo import StableHLOExportOptions, StableHLOGraphModule, save_as_stablehlo


def _to_numpy(tensor: Tensor) -> Any:
    """NumPy has no bfloat16, so such a weight is saved as its bits."""
    return torch._C.TensorBase.numpy(tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor)


def export(file: str, folder: str, weights: bool) -> None:
    try:
        with mock.patch.object(Tensor, "numpy", _to_numpy):
            save_as_stablehlo(torch.export.load(file), Path(folder), StableHLOExportOptions(export_weights=weights))
    finally:  # after an error, torch-xla would leave both to the next request
        torch_xla._XLAC._set_xla_all_numbers_special_scalars(False)
        torch_xla._XLAC._clear_pending_irs(str(torch_xla.device()))


@functools.lru_cache(maxsize=1)
def _load(folder: str, token: bytes) -> Any:
    """`token` tells one loading from another: the same folder may hold another program later."""
    module = StableHLOGraphModule.load(folder)
    for function in module._bundle.stablehlo_funcs:
        function.meta.output_pytree_spec = None  # decoding it can import any module that the file names
    return module


def run(folder: str, token: bytes, inputs: list[Tensor]) -> list[Tensor]:
    return [output.cpu() for output in _load(folder, token)(*inputs)]
