"""Every operation as a function of one 2x6x5x5 tensor, for the tests that apply to all of them."""

import pytest
import torch

from normopt import ops


def _vectors(x):
    """Made on each call, because strict export cannot capture a global tensor."""
    dtype = torch.float64 if getattr(x, "dtype", None) is torch.float64 else torch.float32
    return torch.linspace(0.5, 2, 6, dtype=dtype), torch.linspace(-1, 1, 6, dtype=dtype)


def _var_mean(x):
    var, mean = ops.var_mean(x, 1, keepdim=True)
    return var + mean


OPERATIONS = {
    "std": lambda x: ops.std(x, (0, 2)),
    "var_mean": _var_mean,
    "standardize_weight": lambda x: ops.standardize_weight(x, _vectors(x)[0][:2]),
    "inference": lambda x: ops.batch_norm_act(x, *_vectors(x)[::-1], *_vectors(x), residual=x, act="gelu"),
    "training": lambda x: ops.batch_norm_act(x, None, None, *_vectors(x), True, residual=x * x, act="silu"),
    "no activation": lambda x: ops.batch_norm_act(x, None, None, training=True, residual=x),
    "group_norm_act": lambda x: ops.group_norm_act(x, 3, *_vectors(x), act="silu"),
    "adaptive_avg_pool2d": lambda x: ops.adaptive_avg_pool2d(x, (3, 2)),
    "renorm": lambda x: ops.renorm(x, 2, 1, 1.0),
}

every_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def sample():
    return torch.randn(2, 6, 5, 5)


def on(backend, function, *args):
    with ops.use_backend(backend):
        return function(*args)
