# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""The gradients of `normalize.py`, without atomics. The activation's input is computed again, not stored.

With g the gradient before the activation and n the normalised input, the bias gets sum(g), the weight sum(g n), and
the input `rstd * (weight g - mean(weight g) - n mean(weight g n))`. With running statistics the two means drop out.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activations import through_activation
from .launching import launch
from .normalize import affine, read_statistics, slice_index
from .tiles import SIZES, STAGES, bound, load, place, store, tile, total
from .tiling import View, tiling_for


@triton.jit
def _read(grad, x, residual, norm, offsets, mask, ACT: tl.constexpr):
    """A tile of g and of n."""
    high, low, rstd, scale, shift = norm
    g = load(grad + offsets, mask)
    centred = load(x + offsets, mask) - high
    z = centred * scale + shift
    if residual is not None:
        z += load(residual + offsets, mask)
    return through_activation(g, z, ACT), (centred - low) * rstd


@triton.jit
def _write(grad, x, residual, grad_x, grad_residual, norm, pull, tilt, walk, first, last, ACT: tl.constexpr):
    for index in range(bound(first), bound(last)):
        offsets, mask, _ = tile(walk, index)
        g, n = _read(grad, x, residual, norm, offsets, mask, ACT)
        if grad_residual is not None:
            store(grad_residual + offsets, g, mask)
        if grad_x is not None:
            g *= norm[3]
            if pull is not None:
                g -= pull + n * tilt
            store(grad_x + offsets, g, mask)


@triton.jit(do_not_specialize=["group", *SIZES])
def backward_sums(
    grad, x, residual, weight, bias, eps, ACT: tl.constexpr, statistics, mean, var, group, GROUPED: tl.constexpr,
    grad_x, grad_residual, sums, share,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """Writes both sums. If it is given `grad_x` or `grad_residual`, they are complete, and it goes on to those."""
    item, split, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    row = slice_index(item, channel, channels, group, GROUPED)
    high, low, rstd = read_statistics(statistics, mean, var, eps, row, channel, live)
    scale, shift = affine(low, rstd, weight, bias, channel, live)
    norm = high, low, rstd, scale, shift
    plain = tl.zeros((BO, BC, BI), tl.float32)
    weighted = tl.zeros((BO, BC, BI), tl.float32)
    for index in tl.range(bound(first), bound(last), num_stages=STAGES):
        offsets, mask, _count = tile(walk, index)
        g, n = _read(grad, x, residual, norm, offsets, mask, ACT)
        plain += tl.where(mask, g, 0.0)
        weighted += tl.where(mask, g * n, 0.0)
    sum_g, sum_gn = total(plain), total(weighted)
    part = sums + 2 * (item * splits + split) * channels + channel
    tl.store(part, sum_g, live)
    tl.store(part + channels, sum_gn, live)
    if grad_x is not None or grad_residual is not None:
        if statistics is not None:
            pull, tilt = scale * share * sum_g, scale * share * sum_gn
            _write(grad, x, residual, grad_x, grad_residual, norm, pull, tilt, walk, first, last, ACT)
        else:
            _write(grad, x, residual, grad_x, grad_residual, norm, None, None, walk, first, last, ACT)


@triton.jit(do_not_specialize=["group", *SIZES])
def backward_tiles(
    grad, x, residual, weight, bias, eps, ACT: tl.constexpr, statistics, mean, var, group, GROUPED: tl.constexpr,
    grad_x, grad_residual, sums, share,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """`sums` has a column for each row of the statistics. Those of a group include the weights."""
    item, _, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    row = slice_index(item, channel, channels, group, GROUPED)
    high, low, rstd = read_statistics(statistics, mean, var, eps, row, channel, live)
    scale, shift = affine(low, rstd, weight, bias, channel, live)
    norm = high, low, rstd, scale, shift
    if statistics is not None:
        groups = channels // group
        factor = share * (rstd if GROUPED else scale)
        pull = factor * tl.load(sums + item * groups + row, live, 0.0)
        tilt = factor * tl.load(sums + item * groups + row + groups, live, 0.0)
        _write(grad, x, residual, grad_x, grad_residual, norm, pull, tilt, walk, first, last, ACT)
    else:
        _write(grad, x, residual, grad_x, grad_residual, norm, None, None, walk, first, last, ACT)


def normalize_backward(
    grad: Tensor, x: Tensor, residual: Tensor | None, view: View, weight: Tensor | None, bias: Tensor | None,
    act: str | None, mean: Tensor | None, var: Tensor | None, eps: float, group: int, statistics: Tensor | None,
    grad_x: Tensor | None, grad_residual: Tensor | None, with_parameters: bool,
) -> Tensor | None:  # fmt: skip
    """Fills `grad_x` and `grad_residual`. `with_parameters` asks for the bias's and weight's gradients, as two rows."""
    arguments = grad, x, residual, weight, bias, eps, act, statistics, mean, var, group, group > 1
    share = 1 / (view.outer * view.inner * group)
    pending = grad_x is not None or grad_residual is not None
    sums = by_slice = None
    if with_parameters or statistics is not None:
        tiling = tiling_for(view, x.element_size(), True)
        whole = tiling.splits == 1 and group == 1
        parts = x.new_empty((view.batch, tiling.splits, 2, view.channels), dtype=torch.float32)
        outputs = (grad_x, grad_residual) if whole else (None, None)
        launch(backward_sums, tiling.programs, tiling.warps, *arguments, *outputs, parts, share, *tiling.arguments)
        sums = by_slice = parts.sum(1) if tiling.splits > 1 else parts[:, 0]
        pending = pending and not whole
        if pending and group > 1:
            by_slice = (sums if weight is None else sums * weight).view(view.batch, 2, -1, group).sum(3)
    if pending:
        tiling = tiling_for(view, x.element_size(), False)
        rest = grad_x, grad_residual, by_slice, share
        launch(backward_tiles, tiling.programs, tiling.warps, *arguments, *rest, *tiling.arguments)
    if sums is None or not with_parameters:
        return None
    return sums.sum(0) if view.batch > 1 else sums[0]
