"""Max pooling for inference, on channels_last float32 images."""

from types import ModuleType

from torch import Tensor, get_num_threads

from normopt.kernels import Unsupported
from normopt.ops.native import memory
from normopt.ops.native.guards import check_inference, image

Sizes = int | tuple[int, int]


def _square(sizes: Sizes) -> int:
    if isinstance(sizes, int):
        return sizes
    if len(set(sizes)) != 1:
        raise Unsupported("the window is not square")
    return sizes[0]


def max_pool2d(kernels: ModuleType, x: Tensor, window: Sizes, step: Sizes, margin: Sizes, ceil_mode: bool) -> Tensor:
    check_inference(x)
    kernel, stride, padding = map(_square, (window, step, margin))
    x_at, (batch, channels, *size) = image(kernels, x)
    if stride < 1 or kernel < 1 or not 0 <= 2 * padding <= kernel or min(size) + 2 * padding < kernel:
        raise Unsupported("the window does not fit the input")
    out_size = [(n + 2 * padding - kernel + (stride - 1) * ceil_mode) // stride + 1 for n in size]
    # As in torch, the last window starts inside the image.
    out_size = [out - ((out - 1) * stride >= n + padding) for out, n in zip(out_size, size, strict=True)]
    y = memory.allocate(kernels, memory.channels_last(batch, channels, *out_size))
    taps = kernel, kernel, stride, stride, 1, 1, padding, padding
    sizes = batch, *size, channels, *out_size, channels, channels, *taps
    kernels.max_pool(sizes, x_at, y.data_ptr(), get_num_threads())
    return y
