"""Models that resize, at other sizes than the example's."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from toys import conv, images, net

import normopt
from normopt.formats.jax import format
from normopt.formats.jax.constraints import constraint
from normopt.formats.jax.ratios import ratio
from normopt.formats.sizes.expressions import Condition, apply, evaluator


def test_skip_connections_pyramids_and_scale_factors(tmp_path):
    def forward(self, x):
        fine = self.conv(x)
        twice = F.interpolate(F.max_pool2d(fine, 3, 2, ceil_mode=True), scale_factor=2, mode="bilinear")
        pooled = F.interpolate(F.adaptive_avg_pool2d(fine, 3), x.shape[2:], mode="bicubic")
        area = F.interpolate(x, scale_factor=0.6, mode="area")
        return torch.cat([fine + twice, pooled, twice], 1), area, F.interpolate(x, (math.ceil(x.shape[2] / 3), 20))

    model = net(forward, conv=conv())
    result = normopt.convert(model, (images(size=32),), "tpu", audit=False)
    program = format.JAX.load(result.save(tmp_path, ["jax"], dynamic="height,width") / "jax")
    x = torch.randn(3, 3, 46, 70)
    torch.testing.assert_close(program(x), list(model(x)), rtol=1e-5, atol=1e-5)
    with pytest.raises(normopt.ExportError, match="refining shapes"):  # as torch does
        program(torch.randn(1, 3, 45, 70))


def test_a_factor_that_floats_round_unevenly_is_refused():
    assert ratio((("mul", 0.3),), "trunc") == (3, 10) and int(90 * 0.7) != 90 * 7 // 10
    with pytest.raises(normopt.ExportError, match=r"as at 90; compute it as `size \* 7 // 10`"):
        ratio((("mul", 0.7),), "trunc")


def test_constraints_hold_where_their_conditions_do():
    below = apply("float", apply("sub", "height", 9))
    sizes = [apply(rounding, apply("mul", below, 0.75)) for rounding in ("floor", "ceil", "trunc")]
    sizes.append(apply("ceil", apply("truediv", "height", 3)))
    tests = [apply(name, size, "width") for name in ("eq", "ne", "lt", "le", "gt", "ge") for size in sizes]
    tests += [apply(name, a, b) for name in ("and", "or") for a, b in zip(tests, tests[7:], strict=False)]
    names = {"floordiv": lambda a, b: a // b, "mod": lambda a, b: a % b}
    for test in tests:
        text = compile(constraint(Condition(test)), "constraint", "eval")
        for height, width in itertools.product(range(1, 18), range(-4, 5)):
            at = {"height": height, "width": width}
            assert eval(text, names | at) == evaluator(at)(test)
