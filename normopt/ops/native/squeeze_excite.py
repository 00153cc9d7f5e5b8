"""Squeeze-and-excite for inference, on channels_last float32 images."""

from types import ModuleType

from torch import Tensor, get_num_threads

from normopt.kernels import Unsupported
from normopt.ops import seals
from normopt.ops.native import memory
from normopt.ops.native.guards import FLOAT32, activation_code, check_inference, image, residual_address

Weights = tuple[Tensor, Tensor | None, Tensor, Tensor | None]  # the weight and bias that reduce, then those that expand


def squeeze_excite(
    kernels: ModuleType,
    x: Tensor,
    weights: Weights,
    inner_act: str | None,
    hard_gate: bool,
    scale: float,
    residual: Tensor | None,
    act: str | None,
) -> Tensor:
    check_inference(x, residual, *weights)
    x_at, shape = image(kernels, x)
    batch, channels, height, width = shape
    matrices = weights[0], weights[2]  # not through `dense`, which would break their seals
    if not all(seals.is_plain(w) and w.is_cpu and w.dtype is x.dtype and w.is_contiguous() for w in matrices):
        raise Unsupported("the weights are not contiguous float32 matrices")
    if weights[0].shape[1:] != (channels,) or weights[2].shape != weights[0].shape[::-1] or not weights[0].numel():
        raise Unsupported("the weights do not fit the input")
    hidden, (reduce_at, expand_at) = len(weights[0]), map(seals.address, matrices)
    reduce_bias = kernels.per_channel(FLOAT32, hidden, weights[1])[1]
    expand_bias = kernels.per_channel(FLOAT32, channels, weights[3])[1]
    residual_at = 0 if residual is None else residual_address(kernels, residual, shape, True)
    activations = activation_code(inner_act), activation_code(act)
    y = memory.allocate(kernels, memory.channels_last(*shape))
    kernels.squeeze_excite(
        x_at, residual_at, y.data_ptr(), batch, height * width, channels, hidden,
        reduce_at, reduce_bias, expand_at, expand_bias, hard_gate, scale, *activations, get_num_threads(),
    )  # fmt: skip
    return y
