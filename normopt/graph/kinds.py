"""What kind of thing one of torch's functions does, going by its name."""

from typing import Any

import torch

from normopt.graph.dataflow import Op

STRIDES = {"stride", "is_contiguous"}
SIZES = STRIDES | {"size", "shape", "numel", "nelement", "len"}
# These see where the elements lie in memory.
STRIDED = STRIDES | {
    "as_strided", "as_strided_scatter", "storage_offset", "dim_order", "storage", "untyped_storage", "data_ptr",
}  # fmt: skip
# These give a view in one layout, and a copy in another. A `view` is handed a copy, where it would fail.
RESHAPES = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "view", "view_as", "view_as_complex"}
DEVICE = {"device", "is_cuda", "is_cpu", "is_meta", "get_device"}
METADATA = SIZES | DEVICE | {
    "dim", "ndim", "ndimension", "dtype", "layout", "requires_grad", "grad_fn", "is_leaf", "is_nested", "is_sparse",
    "is_mkldnn", "is_quantized", "is_floating_point", "is_complex", "element_size", "type", "hash", "version",
}  # fmt: skip
# Code that names one of these may take another path when gradients, inference mode or autocast are on.
MODES = {"is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled", "requires_grad", "grad_fn"}
TEMPLATED = {"view_as", "reshape_as", "expand_as", "type_as"}  # the second tensor lends its shape or dtype alone
RANDOM = {
    "rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "random", "normal", "uniform",
    "bernoulli", "multinomial", "poisson", "exponential",
}  # fmt: skip
_RAGGED = {"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "nms"}


def function_name(function: Any) -> str:
    name = getattr(function, "__name__", "unknown")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "unknown")
    return name.strip("_")


def may_draw(name: str) -> bool:
    """Whether it takes random numbers, if only in training."""
    return name in RANDOM or any(word in name for word in ("dropout", "rrelu", "gumbel"))


def is_ragged(op: Op) -> bool:
    """Whether the size of its result depends on tensor values."""
    return (
        op.name.split(".")[0] in _RAGGED
        or (op.name == "where" and len(op.args) == 1)
        or (op.name == "getitem" and any(value.dtype == torch.bool for value in op.activations))
        or any(value.ragged for value in op.inputs)
    )
