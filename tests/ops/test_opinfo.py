"""Torch's own sample inputs, and erroneous inputs, for the operations that have a namesake there."""

import pytest
import torch
from ops.oracle import DTYPES, assert_near, each_build

from normopt import ops

NAMESAKES = {name: getattr(ops, name) for name in ("std", "var", "std_mean", "var_mean", "renorm")}
NAMESAKES["nn.functional.adaptive_avg_pool2d"] = ops.adaptive_avg_pool2d

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


@pytest.fixture(scope="module")
def infos():
    # The import freezes torch.backends' flags, and seeds and configures torch, for the whole process.
    with torch.random.fork_rng(), torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {name: [info for info in op_db if info.name == name] for name in NAMESAKES}


def compare(actual, expected, dtype):
    for found, wanted in zip(*(r if isinstance(r, tuple) else (r,) for r in (actual, expected)), strict=True):
        assert found.dtype == dtype
        finite = wanted.isfinite()
        torch.testing.assert_close(found[~finite].double(), wanted[~finite], equal_nan=True)
        if finite.any():
            assert_near(found[finite], wanted[finite], floor=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMESAKES)
def test_samples(infos, name, dtype):
    served = 0
    for info in infos[name]:
        for sample in info.sample_inputs("cpu", dtype):
            x, args, options = sample.input, sample.args, sample.kwargs
            expected = info.op(x.double(), *args, **options)
            if x.numel() == 0:
                compare(NAMESAKES[name](x, *args, **options), expected, dtype)
                continue
            for _ in each_build():
                compare(NAMESAKES[name](x, *args, **options), expected, dtype)
                served += 1
    assert served >= 4


def test_errors(infos):
    cases = [
        (NAMESAKES[name], case)
        for name, variants in infos.items()
        for info in variants
        if info.error_inputs_func
        for case in info.error_inputs("cpu")
    ]
    assert cases
    for function, case in cases:
        with pytest.raises(case.error_type, match=case.error_regex):
            function(case.sample_input.input, *case.sample_input.args, **case.sample_input.kwargs)
