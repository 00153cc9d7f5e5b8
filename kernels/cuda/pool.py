# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""Adaptive average pooling of NHWC images; NCHW is NHWC with one channel. The backward pass gathers: no atomics.

The four sides are compile-time constants. That costs a compilation for each geometry, and turns the divisions that
find a window, which would otherwise take longer than the memory traffic, into multiplications.
"""

from functools import lru_cache
from math import gcd

import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .moments import variance
from .tiles import load, store
from .tiling import ONE_WAVE, WARP, View, alignment, block_for, ceil_div, per_thread, power_of_two, warps_for

Size = tuple[int, int]


@triton.jit
def _window(position, FROM: tl.constexpr, TO: tl.constexpr):
    """The start and length of what one of FROM positions covers among TO. It serves in both directions."""
    start = position * TO // FROM
    return start, ((position + 1) * TO + FROM - 1) // FROM - start


@triton.jit
def _place(
    images, channels, ROWS: tl.constexpr, COLUMNS: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr, ALIGN: tl.constexpr
):
    """The pixels and channels that this program writes: image, row, column, channel, offsets and mask."""
    blocks = ((channels.to(tl.int64) + BC - 1) // BC).to(tl.int32)
    first = (tl.program_id(0) // blocks).to(tl.int64) * BP
    lanes = tl.arange(0, BP)[:, None, None]
    pixel = (first % (ROWS * COLUMNS)).to(tl.int32) + lanes  # 32 bits, counted from the first pixel's image
    image = first // (ROWS * COLUMNS) + pixel // (ROWS * COLUMNS)
    channel = (tl.program_id(0) % blocks).to(tl.int64) * BC + tl.arange(0, BC)[None, None, :]
    stride = channels // ALIGN * ALIGN
    offsets, mask = (first + lanes) * stride + channel, (image < images) & (channel < stride)
    return image, pixel // COLUMNS % ROWS, pixel % COLUMNS, channel, stride, offsets, mask


@triton.jit(do_not_specialize=["images", "channels"])
def pool_windows(
    x, y, images, channels, H: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TALLEST: tl.constexpr, WIDEST: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr, ALIGN: tl.constexpr,
    BW: tl.constexpr,
):  # fmt: skip
    image, row, column, channel, stride, offsets, mask = _place(images, channels, ROWS, COLUMNS, BP, BC, ALIGN)
    top, height = _window(row, ROWS, H)
    left, width = _window(column, COLUMNS, W)
    corner = x + (image * (H * W) + top * W + left) * stride + channel
    sums = tl.zeros((BP, BW, BC), tl.float32)
    for start in range(0, TALLEST * WIDEST, BW):
        position = start + tl.arange(0, BW)[None, :, None]
        down, across = position // WIDEST, position % WIDEST
        sums += load(corner + (down * W + across).to(tl.int64) * stride, mask & (down < height) & (across < width))
    total, area = tl.broadcast(tl.sum(sums, 1, keep_dims=True), (height * width).to(tl.float32))
    store(y + offsets, tl.div_rn(total, area), mask)


@triton.jit(do_not_specialize=["images", "channels"])
def pool_gather(
    grad, grad_x, images, channels, H: tl.constexpr, W: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    TALLEST: tl.constexpr, WIDEST: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """Each input pixel adds up its share of the windows that hold it."""
    image, row, column, channel, stride, offsets, mask = _place(images, channels, H, W, BP, BC, ALIGN)
    top, rows = _window(row, H, ROWS)
    left, columns = _window(column, W, COLUMNS)
    corner = grad + (image * (ROWS * COLUMNS) + top * COLUMNS + left) * stride + channel
    sums = tl.zeros((BP, 1, BC), tl.float32)
    for down in range(TALLEST):
        line = tl.zeros((BP, 1, BC), tl.float32)
        for across in range(WIDEST):
            source = corner + tl.cast(down * COLUMNS + across, tl.int64) * stride
            line += load(source, mask & (down < rows) & (across < columns)) * (
                1.0 / _window(left + across, COLUMNS, W)[1]
            )
        sums += line * (1.0 / _window(top + down, ROWS, H)[1])
    store(grad_x + offsets, sums, mask)


def _longest(positions: int, over: int) -> int:
    """The length of the longest `_window`."""
    return ceil_div(over + positions - gcd(positions, over), positions)


@lru_cache(maxsize=1024)
def _plan(
    images: int, channels: int, written: Size, read: Size, itemsize: int, share_windows: bool
) -> tuple[int, int, tuple[int, ...]]:
    """Programs, warps, and the kernel's arguments from TALLEST on."""
    tallest, widest = map(_longest, written, read)
    pixels = images * written[0] * written[1]
    align = alignment(channels, itemsize)
    block_channels = block_for(channels, 256 // itemsize)
    lanes, block_window = 8 * WARP * per_thread(align) // block_channels, 1
    blocks = ceil_div(channels, block_channels)
    if share_windows:
        # Lanes share a window while it is long, has few channels to make a run of memory, or the GPU would be idle.
        while 2 * block_window <= min(lanes, tallest * widest) and (
            tallest * widest > 32 * block_window
            or (block_window * block_channels < 32 and 2 * block_window <= widest)
            or blocks * pixels * block_window < ONE_WAVE * lanes
        ):
            block_window *= 2
    block_pixels = min(lanes // block_window, power_of_two(pixels))
    arguments = tallest, widest, block_pixels, block_channels, align, *([block_window] if share_windows else [])
    return (
        blocks * ceil_div(pixels, block_pixels),
        warps_for(block_pixels * block_window * block_channels, align),
        arguments,
    )


def pool(x: Tensor, y: Tensor, images: int, channels: int, size: Size, output: Size) -> None:
    if output == (1, 1):  # a plain mean, whose kernel can share one window among many programs
        pixels = size[0] * size[1]
        view = View(images, pixels, channels, 1) if channels > 1 else View(1, 1, images, pixels)
        variance(x, view, y, None, 1.0, False)
    else:
        programs, warps, arguments = _plan(images, channels, output, size, x.element_size(), True)
        launch(pool_windows, programs, warps, x, y, images, channels, *size, *output, *arguments)


def pool_backward(grad: Tensor, grad_x: Tensor, images: int, channels: int, size: Size, output: Size) -> None:
    programs, warps, arguments = _plan(images, channels, size, output, grad.element_size(), False)
    launch(pool_gather, programs, warps, grad, grad_x, images, channels, *size, *output, *arguments)
