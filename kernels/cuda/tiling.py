"""How a tensor is cut into tiles and shared among programs. `tiles.py` is the other half, on the device."""

from functools import lru_cache
from typing import NamedTuple

WARP = 32
# Tiles that one program sums in float32. This bounds the rounding.
MOST_STEPS = 32
MULTIPROCESSORS = 128  # of a large GPU, roughly
# Enough programs to occupy one once, and enough that its last, partial wave does not matter.
ONE_WAVE, MANY_WAVES = 512, 4096
# A tensor of up to this many elements is read from cache, and costs launches and latency, not bandwidth.
SMALL = 1 << 20


class View(NamedTuple):
    """A dense tensor as four axes. Each (batch, channel) has a slice of `outer` by `inner` values.

    BatchNorm sees NCHW as (1, N, C, HW) and NHWC as (1, NHW, C, 1); GroupNorm sees (N, 1, C, HW) and (N, HW, C, 1).
    """

    batch: int
    outer: int
    channels: int
    inner: int

    def grouped(self, group: int) -> "View":
        """With each `group` neighbouring channels as one."""
        return View(self.batch, self.outer, self.channels // group, group * self.inner)


class Tiling(NamedTuple):
    programs: int
    warps: int
    splits: int  # programs for each slice
    arguments: tuple[int, ...]  # the last nine of every kernel that calls `tiles.place`


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def block_for(size: int, limit: int) -> int:
    """The largest block up to `limit` that leaves at most a third of the lanes idle, but not a needlessly short one."""
    block = min(power_of_two(size), limit)
    while block > 32 and 3 * size < 2 * block * ceil_div(size, block):
        block //= 2
    return block


def alignment(size: int, itemsize: int) -> int:
    """How many neighbours of a run of this size one load may take, up to 16 bytes."""
    return min(size & -size, 16 // itemsize)


def per_thread(align: int) -> int:
    """The elements of a tile that one thread holds. Each load needs an address, so narrow loads fill the registers."""
    return min(4 * align, 16)


def warps_for(elements: int, align: int) -> int:
    return max(elements // (WARP * per_thread(align)), 1)


@lru_cache(maxsize=4096)
def tiling_for(view: View, itemsize: int, reducing: bool) -> Tiling:
    batch, outer, channels, inner = view
    small = batch * outer * channels * inner <= SMALL
    align = alignment(inner if inner > 1 else channels, itemsize)
    # Several programs of four warps share a multiprocessor, so that one loads while another computes.
    most = (8 if small else 4) * WARP * per_thread(align)
    run = (32 if small else 256) // itemsize  # elements that a tile should read from one stretch of memory
    block_inner = block_for(inner, most)
    block_channels = block_for(channels, max(run // block_inner, 1))
    block_outer = block_for(outer, most // (block_channels * block_inner))
    while block_channels < channels and (size := block_outer * block_channels * block_inner) < most:
        if size >= 1024 and batch * channels < 2 * block_channels * ONE_WAVE:
            break  # a larger tile would leave too few programs
        block_channels *= 2

    blocks = batch * ceil_div(channels, block_channels)
    tiles = ceil_div(outer, block_outer) * ceil_div(inner, block_inner)
    if not reducing:
        steps = min(max(blocks * tiles // MANY_WAVES, 1), 4)  # a few, to share the loading of parameters
    elif tiles <= (MOST_STEPS if blocks >= ONE_WAVE else MOST_STEPS // 2 if small else 4):
        steps = tiles  # one launch does it all
    else:
        steps = min(max(blocks * tiles // (2 * ONE_WAVE), 4), MOST_STEPS)
    splits = ceil_div(tiles, steps)
    arguments = outer, channels, inner, ceil_div(tiles, splits), splits, block_outer, block_channels, block_inner, align
    return Tiling(blocks * splits, warps_for(block_outer * block_channels * block_inner, align), splits, arguments)


@lru_cache(maxsize=4096)
def tiling_whole(view: View, itemsize: int, group: int) -> Tiling | None:
    """For NHWC: narrow strips of whole groups of channels, so that one launch does it all; unless they are too long."""
    batch, outer, channels, inner = view
    if inner > 1 or group > 256 or group != power_of_two(group):
        return None
    run, shortest = 128, 16 if batch * outer * channels <= SMALL else 32  # bytes
    while run > shortest and batch * channels * itemsize < run * MULTIPROCESSORS * (2 if run > 64 else 1):
        run //= 2
    align, block_channels = alignment(channels, itemsize), min(max(run // itemsize, group), power_of_two(channels))
    programs = batch * ceil_div(channels, block_channels)
    most = (8 if programs < ONE_WAVE else 4) * WARP * per_thread(align)
    block_outer = block_for(outer, max(most // block_channels, 1))
    tiles = ceil_div(outer, block_outer)
    if tiles > (MOST_STEPS if programs >= MULTIPROCESSORS else MOST_STEPS // 2):
        return None
    arguments = outer, channels, inner, tiles, 1, block_outer, block_channels, 1, align
    return Tiling(programs, warps_for(block_outer * block_channels, align), 1, arguments)


def merging(slices: int, parts: int) -> tuple[int, int, int, int]:
    """Programs, warps, and the block of slices and of parts, for a kernel that merges the parts of each slice."""
    block_parts = next(block for block in (4, 16, 128, 1024) if parts <= 2 * block or block == 1024)
    block_slices = max(256 // block_parts, 1)
    return ceil_div(slices, block_slices), 4 if block_parts < 1024 else 16, block_slices, block_parts
