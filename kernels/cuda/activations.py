# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""The activations and their gradients. They compare and select, since a GPU's minimum and maximum drop a NaN."""

import triton
import triton.language as tl


@triton.jit
def _clamp_to_six(z):
    return tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z))


@triton.jit
def _normal_cdf(z):
    """From a minimax fit to the tail's logarithm, in fewer instructions than erf. Times `z`, it is within 5e-8."""
    a = tl.abs(z)
    p = ((-2.3349437e-06 * a + 3.3737750e-05) * a - 1.6129352e-04) * a - 1.9170434e-04
    p = (((p * a + 7.1268664e-03) * a - 5.2533615e-02) * a - 4.5919830e-01) * a - 1.1511060
    tail = tl.exp2(p * a - 1)
    return tl.where(z < 0, tail, 1 - tail)


@triton.jit
def _odds_against(z):
    """The tanh GELU is z / (1 + this)."""
    return tl.exp(-z * (1.5957691216057308 + 0.07135481627260025 * z * z))


@triton.jit
def activate(z, ACT: tl.constexpr):
    if ACT == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif ACT == "relu6":
        z = _clamp_to_six(z)
    elif ACT == "silu":
        z = z / (1 + tl.exp(-z))
    elif ACT == "gelu":
        z = z * _normal_cdf(z)
    elif ACT == "hardswish":
        z = z * (_clamp_to_six(z + 3) * (1 / 6))
    elif ACT == "gelu_tanh":
        z = z / (1 + _odds_against(z))
    else:
        tl.static_assert(ACT is None)
    return z


@triton.jit
def through_activation(grad, z, ACT: tl.constexpr):
    """The gradient of `z`, from that of `activate(z)`."""
    if ACT == "relu":
        grad = tl.where(z <= 0, 0.0, grad)
    elif ACT == "relu6":
        grad = tl.where((z <= 0) | (z >= 6), 0.0, grad)
    elif ACT == "silu":
        sigmoid = 1 / (1 + tl.exp(-z))
        grad *= sigmoid * (1 + z * (1 - sigmoid))
    elif ACT == "gelu":
        grad *= _normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    elif ACT == "hardswish":
        grad = tl.where(z <= -3, 0.0, tl.where(z < 3, grad * (z * (1 / 3) + 0.5), grad))
    elif ACT == "gelu_tanh":
        z = tl.where(z < -9, -9.0, tl.where(z > 9, 9.0, z))  # flat beyond, where the cube would overflow
        odds = _odds_against(z)
        sigmoid = 1 / (1 + odds)
        grad *= sigmoid * (1 + z * (odds * sigmoid) * (1.5957691216057308 + 0.21406444881780076 * z * z))
    else:
        tl.static_assert(ACT is None)
    return grad
