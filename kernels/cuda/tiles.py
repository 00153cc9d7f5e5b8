# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""Walk over the tiles that `tiling.py` chose. Offsets have 64 bits, and values are float32 between load and store."""

import triton
import triton.language as tl

from .launching import INTERPRETED

_INTERPRETED = tl.constexpr(INTERPRETED)
# Of a loop that sums tiles. Unless its loads are copied ahead, the assembler makes each wait for the one before.
STAGES = tl.constexpr(3)

# Triton would compile again for each of these that is 1 or a multiple of 16. ALIGN says all that matters.
SIZES = ["outer", "channels", "inner", "steps", "splits"]


@triton.jit
def bound(number):
    """For `range`: under a current NumPy, the interpreter of Triton 3.5 and 3.6 cannot give it a run-time number."""
    if _INTERPRETED:
        return number.handle.data.item() if isinstance(number, tl.tensor) else number
    else:
        return number


@triton.jit
def place(
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr
):
    """This program's batch item, split and channels; its first tile and the one after its last; and their `walk`."""
    outer, channels, inner = outer.to(tl.int64), channels.to(tl.int64), inner.to(tl.int64)
    # Rounding changes nothing, but shows the compiler that it may load ALIGN neighbours at once.
    if BI == 1:
        channels = channels // ALIGN * ALIGN
        inner = tl.full((), 1, tl.int64)
    else:
        inner = inner // ALIGN * ALIGN
    blocks = ((channels + BC - 1) // BC).to(tl.int32)
    columns = ((inner + BI - 1) // BI).to(tl.int32)
    tiles = ((outer + BO - 1) // BO).to(tl.int32) * columns
    program = tl.program_id(0)
    split = program // blocks % splits
    item = (program // blocks // splits).to(tl.int64)
    channel = (program % blocks).to(tl.int64) * BC + tl.arange(0, BC)[None, :, None]
    live = channel < channels
    down, across = tl.arange(0, BO)[:, None, None], tl.arange(0, BI)[None, None, :]
    origin = (item * outer * channels + channel) * inner
    walk = origin, down, across, live, outer, inner, channels * inner, columns
    return item, split, channel, live, split * steps, tl.minimum(split * steps + steps, tiles), walk


@triton.jit
def tile(walk, index):
    """A tile's offsets and mask, and how many values it has of each channel."""
    origin, down, across, live, outer, inner, stride, columns = walk
    top = (index // columns).to(tl.int64) * down.shape[0]
    left = (index % columns).to(tl.int64) * across.shape[2]
    height = tl.minimum(outer - top, down.shape[0]).to(tl.int32)
    width = tl.minimum(inner - left, across.shape[2]).to(tl.int32)
    offsets = origin + down * stride + across + top * stride
    mask = live & (down < height)
    if across.shape[2] > 1:
        offsets += left
        mask &= across < width
    return offsets, mask, height * width


@triton.jit
def total(values):
    """The sum of a tile for each channel."""
    return tl.sum(tl.sum(values, 2, keep_dims=True), 0, keep_dims=True)


@triton.jit
def load(pointers, mask):
    if _INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # the interpreter's cast garbles subnormals
        bits = tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask, 0)
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(pointers, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def operand(pointers, mask):
    """For `tl.dot`, which takes 16 bits as they are; but not in the interpreter."""
    if _INTERPRETED:
        return load(pointers, mask)
    else:
        return tl.load(pointers, mask, 0.0)


@triton.jit
def store(pointers, values, mask):
    if _INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # the interpreter truncates where a GPU rounds
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        tl.store(pointers.to(tl.pointer_type(tl.uint16)), bits.to(tl.uint16), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
