"""What a CUDA graph holds: its steps, and each one's contenders against float64."""

import gc
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from compiler.test_steps import FORMULAS
from gpu.devices import DEVICE, ON_GPU, large, needs_gpu
from gpu.stand_ins import Gpu, graphs_on_the_cpu
from normopt.kernels import require_cuda
from replay.planning import plans_of
from torch import nn
from torch.utils._pytree import tree_leaves

from normopt import ops
from normopt.compiler.steps import pointwise
from normopt.host import launches
from normopt.replay.cuda import CudaPlanner, lowering
from normopt.replay.replayer import Replayer
from normopt.verification.tf32 import without_tf32

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
HALF, BRAIN = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """A Triton kernel wins wherever there is one; each trial checks the others too."""
    gpu = Gpu(monkeypatch, graphs=True)
    gpu.seconds["graph"] = 1.0
    prefer(monkeypatch, "Triton")
    if not ON_GPU:
        graphs_on_the_cpu(monkeypatch)
    torch.zeros(1, device=DEVICE)  # so that there is a GPU to switch TF32 off on
    with without_tf32(), torch.no_grad():
        yield gpu


def prefer(monkeypatch, maker):
    def costs(calls, _):
        return {name: launches.Cost(0, 1 if name.startswith(maker) else 2) for name in calls}

    monkeypatch.setattr(launches, "time_launches", costs)


def random(*shape, dtype=torch.float32, last=False):
    x = torch.randn(shape, device=DEVICE).to(dtype)
    return x.contiguous(memory_format=torch.channels_last) if last else x


def plan_of(function, *inputs, weights=(), warning="^$"):
    """A contender that fails its trial gives a warning."""
    replayer = Replayer(CudaPlanner, wait=1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        replayer.serve(nn.Module(), "forward", lambda *given: function(*given, *weights), inputs, {})
    failures = " ".join(str(one.message) for one in caught if one.category is UserWarning)
    assert re.search(warning, failures), failures
    assert replayer.refusal() is None, replayer.refusal()
    return plans_of(replayer)[0]


def steps_of(function, *inputs, weights=(), **options):
    """Each step's kind and maker, once the graph has been right on other inputs, and other weights, than at first."""
    plan = plan_of(function, *inputs, weights=weights, **options)
    others = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=DEVICE).normal_() for x in inputs]
    for weight in weights:
        weight.data.mul_(0.5)
    gc.collect()
    # In any memory that was let go, and that the graph must therefore not read.
    junk = [torch.full((size,), torch.nan, device=DEVICE) for size in (128, 4096) * 50]  # noqa: F841
    expected = tree_leaves(function(*(x.double() for x in (*others, *weights))))
    for ours, theirs in zip(tree_leaves(plan(others)), expected, strict=True):
        atol = TOLERANCES[ours.dtype] * float(theirs.abs().max())
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=atol)
    return ["torch" if kind == "Operator" else f"{kind} by {winner.split()[0]}" for kind, winner in plan.steps]


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(HALF, marks=large)], ids=str)
def test_formulas(name, dtype):
    assert set(steps_of(FORMULAS[name], random(3, 5, 2, 24, dtype=dtype).permute(2, 0, 3, 1))) == {
        "Pointwise by Triton"
    }


@pytest.mark.parametrize("name", ["activations", "bounds", "curves", "powers"])
def test_formulas_on_nan_and_huge_values(name):
    x = torch.tensor([torch.nan, 1e10, -1e10, 200, -200, 0, -0.0, 1e-30], device=DEVICE).repeat(5)
    torch.testing.assert_close(plan_of(FORMULAS[name], random(40))([x]), FORMULAS[name](x), equal_nan=True)


def test_tanh_keeps_its_digits_near_zero():
    x = torch.logspace(-20, 1, 400, device=DEVICE)
    torch.testing.assert_close(plan_of(torch.tanh, x)([-x]).double(), -x.double().tanh(), rtol=2e-6, atol=0)


def test_moves():
    def moves(x):
        rolled = x.roll((2, 1), (1, 2))
        return torch.cat([x, rolled * 2], 1), torch.stack([x, -x], 2), F.pad(rolled, (2, 1, 0, 1), value=3)

    assert set(steps_of(moves, random(2, 5, 4, 3, last=True))) == {"Pointwise by Triton"}


def test_a_cast_rounds():
    x = random(64)
    assert torch.equal(plan_of(lambda x: x.to(BRAIN).float() - x, x)([x]), x.to(BRAIN).float() - x)


@pytest.mark.parametrize(
    ("dtype", "shape", "filters", "options"),
    [
        (HALF, (2, 16, 5, 7), (24, 16, 1, 1), {}),
        (BRAIN, (1, 72, 6, 5), (40, 72, 3, 2), {"padding": (1, 0), "stride": (1, 2)}),
        (HALF, (2, 20, 7, 6), (14, 10, 3, 3), {"padding": 2, "dilation": 2, "groups": 2}),
        (HALF, (2, 3, 9, 8), (16, 3, 5, 5), {"padding": 2, "stride": 2}),
        (torch.float32, (1, 12, 5, 5), (12, 4, 3, 3), {"padding": 1, "groups": 3}),
        (torch.float32, (3, 9, 1, 4), (5, 9, 1, 1), {"padding": 1, "stride": 2}),
        (HALF, (2, 24, 7, 6), (24, 1, 5, 3), {"padding": 2, "stride": 2, "dilation": (1, 2), "groups": 24}),
        (BRAIN, (1, 6, 4, 4), (12, 1, 3, 3), {"groups": 6}),
        pytest.param(HALF, (9, 136, 45, 47), (264, 136, 3, 3), {"padding": 1}, marks=needs_gpu),
    ],
)
def test_a_convolution_takes_what_follows_it(dtype, shape, filters, options):
    x, weight = random(*shape, dtype=dtype, last=shape[1] > 3), random(*filters, dtype=dtype, last=True) * 0.1
    y = F.conv2d(x, weight, **options)
    residual, gate = torch.randn_like(y), random(len(y), y.shape[1], 1, 1, dtype=dtype)

    def block(x, residual, gate, weight, bias):
        return F.gelu(F.conv2d(x, weight, bias, **options) * gate + residual) * 1.5

    weights = weight, random(len(weight), dtype=dtype)
    assert steps_of(block, x, residual, gate, weights=weights) == ["Convolution by Triton"]


def test_patches_as_one_product(monkeypatch):
    prefer(monkeypatch, "cuBLAS")
    x, weight = random(2, 3, 9, 13, dtype=HALF), random(16, 3, 4, 2, dtype=HALF, last=True)
    assert steps_of(lambda x, w: F.conv2d(x, w, stride=(4, 2)).relu(), x, weights=[weight]) == ["Convolution by cuBLAS"]


@pytest.mark.parametrize("strip", [(2, 8), (7, 4), (8, 2)], ids=str)
def test_the_strips_of_large_images(monkeypatch, strip):
    def both(x, weight):
        return F.conv2d(x, weight, padding=3, groups=10), F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 1, 1)

    kernels = require_cuda()
    monkeypatch.setattr(kernels, "strips_for", lambda *_: [kernels.Strip(*strip)])
    steps = steps_of(
        both, random(2, 10, 3, 11, dtype=HALF, last=True), weights=[random(10, 1, 7, 7, dtype=HALF, last=True)]
    )
    assert steps == ["Convolution by Triton", "Pool by Triton", "Pool by Triton"]


@pytest.mark.parametrize("maker", ["torch", "cuBLAS", "Triton"])
def test_linear_layers_by_each_maker(monkeypatch, maker):
    def mlp(x, first, second, bias):
        return F.linear(F.silu(F.linear(x, first)), second, bias)

    prefer(monkeypatch, maker)
    weights = random(40, 24, dtype=HALF) * 0.2, random(24, 40, dtype=HALF) * 0.2, random(24, dtype=HALF)
    steps = steps_of(mlp, random(2, 7, 24, dtype=HALF), weights=weights)
    assert len(steps) == 2 and steps[1] == f"Convolution by {maker}"


@pytest.mark.parametrize("last", [True, False], ids=["channels_last", "left to torch"])
def test_a_convolution_writes_into_a_concatenation(last):
    def inception(x, first, second):
        return torch.cat([F.conv2d(x, first).relu(), F.conv2d(x, second, padding=1), F.max_pool2d(x, 3, 1, 1)], 1)

    weights = random(8, 8, 1, 1, last=last), random(4, 8, 3, 3, last=last)
    steps = steps_of(inception, random(2, 8, 3, 4, last=last), weights=weights)
    fused = ["Convolution by Triton"] * 2 + ["Pool by Triton"]
    assert sorted(steps) == (fused if last else ["Pointwise by Triton"] * 3 + ["torch"] * 3)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x - 9, 3, 2, 1),
        lambda x: F.max_pool2d(x, (2, 3), (3, 2), dilation=2, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False),
        lambda x: F.avg_pool2d(x, (3, 4), 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False).relu(),
    ],
)
def test_pooling(pool):
    assert steps_of(pool, random(2, 24, 7, 9, dtype=HALF, last=True))[-1] == "Pool by Triton"


def test_max_pooling_keeps_a_nan():
    x = random(1, 8, 6, 6, last=True)
    plan = plan_of(lambda x: F.max_pool2d(x, 3, 2, 1), x)
    x[0, 1, 1, 1], x[0, 2] = torch.nan, -torch.inf
    torch.testing.assert_close(plan([x]), F.max_pool2d(x, 3, 2, 1), equal_nan=True)


def test_squeeze_and_excite():
    def block(x, weight):
        x = F.conv2d(x, weight)
        return x * F.conv2d(x.mean((2, 3), keepdim=True), weight).sigmoid(), F.adaptive_avg_pool2d(
            x.contiguous(), 1
        ).flatten(1)

    steps = steps_of(block, random(2, 16, 5, 5, last=True), weights=[random(16, 16, 1, 1, last=True)])
    kinds = "Convolution", "GlobalPool", "Convolution", "Pointwise", "GlobalPool"
    assert steps == [f"{kind} by Triton" for kind in kinds]


def test_masks_are_counted_exactly():
    def count(x):
        return x.mean((2, 3)), x.sum((2, 3)), F.avg_pool2d(x, 7), (x + 48) / (x + 48), F.hardsigmoid(x * 6 - 3)

    x = random(2, 16, 14, 14, last=True)
    masks = torch.empty_like(x).copy_(x > -2)
    masks[:, ::2, :7], masks[:, ::2, 7:] = 1, 0
    for ours, theirs, wide in zip(plan_of(count, x)([masks]), count(masks), count(masks.double()), strict=True):
        exact = theirs.double() == wide
        assert exact.any() and torch.equal(ours[exact], theirs[exact])


@pytest.mark.parametrize(("dtype", "columns"), [(torch.float32, 37), (HALF, 96), (BRAIN, 1100)], ids=str)
def test_layer_and_rms_norm(dtype, columns):
    def norms(x, weight, bias):
        x = x[..., :columns]
        return F.layer_norm(x, [columns], weight, bias, 0.1).relu(), F.rms_norm(x, [columns], weight, eps=1e-3)

    weights = random(columns, dtype=dtype), random(columns, dtype=dtype)
    assert steps_of(norms, random(2, 5, columns + 8, dtype=dtype), weights=weights) == ["LayerNorm by Triton"] * 2


@pytest.mark.parametrize(("mean", "spread"), [(3e3, 1), (0, 3e18)])
def test_layer_norm_at_large_offsets_and_scales(mean, spread):
    x, plan = random(5, 384) * spread + mean, plan_of(lambda x: F.layer_norm(x, [384]), random(5, 384))
    torch.testing.assert_close(plan([x]).double(), F.layer_norm(x.double(), [384]), rtol=0, atol=1e-5)


def test_batch_and_group_norm():
    def norms(x, mean, root, weight):
        y = F.batch_norm(x, mean, root * root, weight, None, eps=0.1).relu()
        return F.max_pool2d(ops.group_norm_act(y, 2, weight, act="silu").contiguous(memory_format=last), 2)

    last = torch.channels_last
    steps = steps_of(norms, random(2, 8, 4, 6, last=True), weights=[random(8) for _ in range(3)])
    assert steps[-2:] == ["GroupNorm by Triton", "Pool by Triton"] and "torch" not in steps


def test_what_is_written_in_place_and_what_has_no_kernel():
    def mixed(x, table):
        y = torch.zeros(3, 6, dtype=x.dtype, device=x.device)
        y[:, :4] = x.cumsum(1)
        y[:, 2:].mul_(2).add_(table[torch.tensor([2, 0, 1], device=x.device)].sin())
        return y, y[1], torch.ones(2, dtype=x.dtype, device=x.device)

    assert set(steps_of(mixed, random(3, 4), weights=[random(3, 4)])) == {"torch", "Pointwise by Triton"}


def test_a_vector_for_each_sample_is_no_bias(monkeypatch):
    def conditioned(x, labels, weight, table):
        return F.linear(x, weight) + F.embedding(labels, table)[:, None]

    prefer(monkeypatch, "cuBLAS")
    x, weights, labels = random(2, 3, 8), (random(8, 8), random(5, 8)), torch.tensor([1, 3], device=DEVICE)
    plan = plan_of(conditioned, x, labels * 0, weights=weights)
    torch.testing.assert_close(plan([x, labels]), conditioned(x, labels, *weights))


@pytest.mark.parametrize("shift", [4, 7])
def test_a_step_in_which_torch_loses_digits_keeps_its_kernel(shift):
    def faint(x):
        return x + F.gelu(x * 0.1 - shift).flip(0), x + torch.rms_norm(input=x, normalized_shape=[64], eps=0.1)

    assert {"Pointwise by Triton", "LayerNorm by Triton"} < set(steps_of(faint, random(4, 64)))
    assert plan_of(lambda x: x + 1e-3 * F.layer_norm(x + 1000, [64]), random(4, 64)).steps[-1][1] == "Triton"


def test_a_plan_keeps_its_own_constants_alive_and_no_weight():
    def padded(x, weight):
        y = torch.zeros(5, device=x.device)
        y[:3] = x * weight + torch.arange(3, device=x.device)
        return y

    assert sorted(storage.nbytes() for storage in plan_of(padded, random(3), weights=[random(3)])._constants) == [
        20,
        24,
    ]


def test_a_kernel_that_is_wrong_is_not_used(monkeypatch):
    def wrong(x, weight, *rest):
        right(x, weight * 1.001, *rest)

    right = require_cuda().convolution
    monkeypatch.setattr(require_cuda(), "convolution", wrong)
    warning = "The Triton .* its result is off by 1.0e-03"
    assert steps_of(F.linear, random(4, 8), weights=[random(8, 8)], warning=warning) == ["Convolution by torch"]


@pytest.mark.parametrize("fault", ["compiler", "rewrite"])
def test_without_its_kernels_a_graph_holds_the_recorded_operators(monkeypatch, fault):
    def fail(_):
        raise RuntimeError("Failed to find C compiler")

    if fault == "compiler":
        monkeypatch.setattr("normopt.kernels.cuda.pointwise", fail)
    else:
        wrong = pointwise.lowerings({"neg": lambda x: ("mul", x, -1.001)})
        monkeypatch.setitem(lowering._LOWERINGS, "neg", wrong["neg"])
    assert steps_of(lambda x: -x.relu(), random(4, 8), warning="holds torch's operators alone") == ["torch"] * 2
