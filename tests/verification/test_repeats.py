"""Work that the checks share gives what separate runs would."""

import pytest
import torch
from torch import nn
from toys import BN, chain, conv, images

from normopt.verification import float64
from normopt.verification.compare import gaps, relative_error, scale_of
from normopt.verification.reference import Reference
from normopt.verification.repeats import sparing_repeats


@torch.no_grad()
def test_a_layer_computes_again_only_if_something_differs(monkeypatch):
    layer, x, calls, real = conv(), images(), [], nn.functional.conv2d
    monkeypatch.setattr(nn.functional, "conv2d", lambda *args: calls.append(1) or real(*args))
    changes = [x.neg_, layer.weight.data.neg_, layer.bias.data.neg_, lambda: setattr(layer, "stride", (2, 2))]
    with sparing_repeats(layer):
        for change in changes:
            change()
            for _ in range(3):
                assert torch.equal(layer(x).relu_(), real(x, layer.weight, layer.bias, layer.stride, 1).relu())
                assert layer(x).min() < 0
    assert len(calls) == len(changes) and "forward" not in vars(layer)


def test_a_probes_own_runs_give_its_inner_tensors():
    model, calls = chain(conv(), BN(8), nn.ReLU(inplace=True)), []
    model.register_forward_hook(lambda *_: calls.append(1))
    reference = Reference(model, torch.float32)
    inputs = reference.expect((images(),), inner=True).inputs
    shared = reference.inner_tensors(inputs)
    assert len(calls) == 2 and not reference.writes_state
    for ours, theirs in zip(shared, reference.inner_tensors(inputs), strict=True):
        assert [x.path for x in ours] == ["0", "1", "2"]
        assert all(torch.equal(a.sample, b.sample) for a, b in zip(ours, theirs, strict=True))
    assert len(calls) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("odd", [1.0, torch.inf, torch.nan, 3e38])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_error_is_what_float64_gives(dtype, odd, sign):
    expected = torch.randn(50).index_fill(0, torch.tensor(7), odd)
    actual = (expected * 1.001).index_fill(0, torch.tensor(7), odd * sign).to(dtype)
    for truth in (expected, expected.to(dtype), expected.double()):
        slow = float(gaps(actual, truth).max()) / scale_of(truth)
        assert relative_error(actual, truth) == pytest.approx(slow, rel=1e-6)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@torch.no_grad()
def test_a_convolution_in_tiles_is_torchs(monkeypatch, rank, mode):
    monkeypatch.setattr(float64, "_UNFOLDED", 1000)
    for _ in range(10):
        kernel, stride, padding, dilation = (
            torch.randint(*ends, (rank,)).tolist() for ends in [(2, 4), (1, 4), (0, 3), (1, 3)]
        )
        layer = getattr(nn, f"Conv{rank}d")(4, 6, kernel, stride, padding, dilation, 2, padding_mode=mode)
        x = torch.randn(2, 4, *(torch.randint(7, 13, (rank,)) * (5 if rank == 1 else 1)), dtype=torch.float64)
        torch.testing.assert_close(float64.in_float64(layer)(x), layer.double()(x), rtol=0, atol=1e-13)
