# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""Convolution as an implicit matrix product on the tensor cores, with an epilogue. A linear layer is its 1x1 case.

It wins where a library needs a second pass over the result, or a launch for each group. The sizes are run-time
numbers, so that a model's layers share a few compilations.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .formulas import Epilogue, finish
from .launching import launch
from .tiles import bound, operand
from .tiling import alignment, ceil_div
from .windows import Sweep, is_inside

FEW_CHANNELS = 8  # below this, a step of the product takes several of the window's pixels


class Tile(NamedTuple):
    pixels: int
    outputs: int
    depth: int
    warps: int
    stages: int


@triton.jit(do_not_specialize=["channel_pitch", "inputs", "outputs", *Sweep._fields, "rows", "columns"])
def convolution_tiles(
    x, weight, channel_pitch, inputs, outputs, KIND: tl.constexpr,
    height, width, image_pitch, row_pitch, pixel_pitch, out_height, out_width, stride_y, stride_x, pad_y, pad_x,
    gap_y, gap_x, window_height, window_width,
    rows, columns, tensors, sizes, down, across, numbers, FORMULA: tl.constexpr, ALIGNS: tl.constexpr,
    BR: tl.constexpr, BC: tl.constexpr, BK: tl.constexpr, ALIGN: tl.constexpr, OUT_ALIGN: tl.constexpr,
):  # fmt: skip
    """`inputs` and `outputs` are one group's channels."""
    image_pitch, row_pitch = image_pitch // ALIGN * ALIGN, row_pitch // ALIGN * ALIGN
    pixel_pitch, inputs = pixel_pitch // ALIGN * ALIGN, inputs // ALIGN * ALIGN
    outputs = outputs // OUT_ALIGN * OUT_ALIGN
    blocks, groups, depth = (outputs + BC - 1) // BC, columns // outputs, window_height * window_width * inputs
    group = tl.program_id(0) // blocks % groups
    row = tl.program_id(0) // blocks // groups * BR + tl.arange(0, BR)[:, None]
    output = tl.program_id(0) % blocks * BC + tl.arange(0, BC)[None, :]
    column, live_rows, live = group * outputs + output, row < rows, output < outputs
    top, left = row // out_width % out_height * stride_y - pad_y, row % out_width * stride_x - pad_x
    corner = row // out_width // out_height * image_pitch + top * row_pitch + left * pixel_pitch
    along, downward = tl.arange(0, BK)[None, :], tl.arange(0, BK)[:, None]
    filters = weight + (column * depth + downward)
    result = tl.zeros((BR, BC), tl.float32)
    if KIND == "few channels":
        for done in range(0, bound(depth), BK):
            tap, channel = (done + along) // inputs, group * inputs + (done + along) % inputs
            dy, dx = tap // window_width * gap_y, tap % window_width * gap_x
            mask = live_rows & (done + along < depth) & is_inside(top + dy, left + dx, height, width)
            a = operand(x + (corner + (dy * row_pitch + dx * pixel_pitch + channel * channel_pitch)), mask)
            b = operand(filters + done, live & (done + downward < depth))
            result = tl.dot(a, b, result, input_precision="ieee")
    elif KIND == "1x1":
        pixels = x + (corner + group * inputs + along)
        for done in range(0, bound(inputs), BK):
            a = operand(pixels + done, live_rows & (along < inputs - done))
            b = operand(filters + done, live & (downward < inputs - done))
            result = tl.dot(a, b, result, input_precision="ieee")
    else:
        pixels, steps = x + (corner + group * inputs + along), (inputs + BK - 1) // BK
        i, j, step = 0, 0, 0
        for _ in range(bound(window_height * window_width * steps)):
            done, dy, dx = step * BK, i * gap_y, j * gap_x
            mask = live_rows & is_inside(top + dy, left + dx, height, width) & (along < inputs - done)
            a = operand(pixels + (dy * row_pitch + dx * pixel_pitch + done), mask)
            b = operand(filters + ((i * window_width + j) * inputs + done), live & (downward < inputs - done))
            result = tl.dot(a, b, result, input_precision="ieee")
            step, j = tl.where(step + 1 < steps, step + 1, 0), tl.where(step + 1 < steps, j, j + 1)
            j, i = tl.where(j < window_width, j, 0), tl.where(j < window_width, i, i + 1)
    finish(result, row, column, live_rows, live, tensors, sizes, down, across, numbers, FORMULA, ALIGNS)


def tiles_for(pixels: int, inputs: int, outputs: int, groups: int, taps: int, itemsize: int) -> list[Tile]:
    """The one or two that are worth a trial. They were chosen from a sweep of six models' layers on an H100."""
    if itemsize == 4:  # without the tensor cores
        return [Tile(32, 32, 32, 4, 2)]
    large = ceil_div(pixels, 128) * ceil_div(outputs, 128) * groups  # the programs that the largest tile would make
    if large < 64:
        if inputs * taps <= 128 or inputs <= 32:
            return [Tile(64, 64, 32, 4, 3)]
        return [Tile(64, 32, 128, 4, 4), Tile(64, 64, 64, 4, 4) if large >= 16 else Tile(16, 32, 128, 4, 4)]
    if outputs <= 32:
        return [Tile(128, 32, 32, 4, 3)]
    if inputs < FEW_CHANNELS:  # each value has an address of its own, and those fill the registers
        return [Tile(64, 64, 32, 4, 3)]
    if inputs * taps <= 256 or inputs <= 32:
        return [Tile(128, 64, 32, 4, 3)] + [Tile(64, 128, 64, 4, 3)] * (outputs > 64 and inputs > 32)
    return [Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3)] if outputs > 64 else [Tile(128, 64, 64, 4, 3)]


def convolution(x: Tensor, weight: Tensor, sweep: Sweep, tile: Tile, epilogue: Epilogue) -> None:
    """`x` is (N, H, W, C), and its channels are neighbours unless they are few. `weight` is dense, as (O, H, W, C)."""
    inputs, groups = weight.shape[3], x.shape[3] // weight.shape[3]
    outputs, itemsize = epilogue.columns // groups, x.element_size()
    if inputs < FEW_CHANNELS:
        kind, align = "few channels", 1
    else:
        plain = weight.shape[1:3] == (1, 1) and not sweep.pad_y and not sweep.pad_x
        kind, align = "1x1" if plain else "window", sweep.align(inputs, itemsize)
    programs = ceil_div(epilogue.rows, tile.pixels) * groups * ceil_div(outputs, tile.outputs)
    arguments = x, weight, x.stride(3), inputs, outputs, kind, *sweep, *epilogue, *tile[:3], align
    launch(convolution_tiles, programs, tile.warps, *arguments, alignment(outputs, itemsize), num_stages=tile.stages)
