"""Replay as CUDA graphs. Times are made up; without a GPU, so are the graphs."""

# ruff: noqa: F811

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from gpu.devices import DEVICE, ON_GPU, needs_gpu
from gpu.serving import gpu, is_replayed, warmed  # noqa: F401
from gpu.stand_ins import example, model
from torch import nn
from toys import BN, assert_same, chain, conv, net

import normopt
from normopt.compiler.recording import Op, Recording, Unplannable
from normopt.compiler.views import Buffer, View
from normopt.guards.entries import guards_in
from normopt.ops import seals
from normopt.replay.cpu import CpuPlanner
from normopt.replay.cuda import planner
from normopt.replay.replayer import Replayer


def test_a_repeated_shape_is_replayed_and_shapes_share_their_memory(gpu):
    module = warmed(original := model())
    assert [is_replayed(gpu, original, module, 5) for _ in range(4)] == [False, False, True, True]
    assert is_replayed(gpu, original, module)
    (guard,) = guards_in(module)
    first, second = (signature.ready[1]._graph.pool() for signature in guard.replayer.signatures.values())
    assert first == second
    assert not is_replayed(gpu, original, copy.deepcopy(module))


def test_results_are_the_callers_own_and_threads_take_turns(gpu):
    def forward(self, x):
        y = self.stem(x)
        return {"whole": y, "part": y[:, 2:4], "labels": y.argmax(1), "count": 3}

    original = net(forward, stem=chain(conv(), BN(8)))
    module = warmed(original, skip=["channels-last"])  # which would copy each output
    inputs, before = torch.randn(8, *example().shape, device=DEVICE), gpu.replays
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(module), inputs))
    assert gpu.replays - before == len(inputs)
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(result, original.to(DEVICE)(x), rtol=1e-4, atol=1e-4)
        assert not result["whole"].zero_().any() and not result["part"].any()


def test_a_graph_serves_only_while_its_guards_hold(gpu, monkeypatch):
    original = net(lambda self, x: self.stem(x).tanh() + self.shift, stem=chain(conv(), BN(8)))
    original.shift = 1.0
    module = warmed(original)
    assert is_replayed(gpu, original, module)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cudnn, "deterministic", True)
        assert not is_replayed(gpu, original, module)
    with monkeypatch.context() as patch:
        if ON_GPU:
            torch.cuda.synchronize()
        else:
            patch.setattr(torch.cuda, "current_stream", lambda device: "another")
        with torch.cuda.stream(torch.cuda.Stream(DEVICE, 0) if ON_GPU else None):
            assert not is_replayed(gpu, original, module)
    assert is_replayed(gpu, original, module)
    original.shift = module.shift = 2.0
    assert not is_replayed(gpu, original, module)


def test_a_graph_that_is_no_faster_is_dropped(gpu, caplog):
    gpu.seconds["graph"] = 1.95
    assert not is_replayed(gpu, model(), warmed(model()))
    assert "no faster than its launches" in caplog.text


def test_a_graph_that_is_wrong_is_dropped(gpu, monkeypatch, caplog):
    call = planner.CudaPlan.__call__
    monkeypatch.setattr(planner.CudaPlan, "__call__", lambda plan, inputs: 1.001 * call(plan, inputs))
    assert not is_replayed(gpu, model(), warmed(model()))
    assert "its plan gives another output than its code" in caplog.text


def test_a_capture_that_fails_leaves_the_gpu_usable(gpu, monkeypatch, caplog):
    def fail(self, program, recording, inputs, lane, tolerance):
        with lane.capturing():
            (inputs[0] + 1).sum().item()  # which a real capture does not survive
            raise RuntimeError("planted")

    with monkeypatch.context() as patch:
        patch.setattr(planner.CudaPlan, "__init__", fail)
        assert not is_replayed(gpu, model(), warmed(model()))
    assert "planning fails" in caplog.text
    torch.cuda.empty_cache()
    assert is_replayed(gpu, model(), warmed(model()))


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (lambda y, weight: weight.sum().item(), "reads computed values in Python"),
        (lambda y, weight: weight.tolist()[0], "reads computed values in Python"),
        (lambda y, weight: 0 * torch.rand_like(y), "draws random numbers"),
        pytest.param(lambda y, weight: y.cpu().to(y.device), "moves data between devices", marks=needs_gpu),
    ],
)
def test_what_a_graph_cannot_hold_runs_from_python(gpu, caplog, term, reason):
    def forward(self, x):
        return self.stem(x) + term(x.sum(), self.weight)

    original = net(forward, stem=chain(conv(), BN(8)), weight=nn.Parameter(torch.ones(2)))
    assert not is_replayed(gpu, original, warmed(original, skip=["fold-scales"]))
    assert reason in caplog.text


def test_a_constant_from_the_host_is_copied_once(gpu):
    def forward(self, x):
        mean = torch.tensor([0.5, 0.4, 0.3], device=x.device).view(3, 1, 1)
        return self.stem(x[:, [2, 1, 0]] - mean) + torch.arange(6).to(x)

    module = warmed(original := net(forward, stem=chain(conv(), BN(8))))
    junk = [torch.full((size,), 7.0, device=DEVICE) for size in (3, 6) * 20]  # in any memory that was let go
    assert junk and is_replayed(gpu, original, module)


def test_only_what_is_read_has_to_be_on_the_gpu():
    x, seed = (View.new([2])._replace(buffer=Buffer(8, device=torch.device(name))) for name in ("cuda:0", "cpu"))
    attention = Op(torch.ops.aten._scaled_dot_product_efficient_attention.default, (x, x, x), {}, [x, seed], [])

    def check(*ops):
        planner._require_on(x.buffer.device, Recording([x], [attention, *ops], [x], [], list, []))

    check(Op(torch.ops.aten.mul.Tensor, (x, torch.tensor(2.0)), {}, [x], []))
    for other in seed, torch.ones(2):
        with pytest.raises(Unplannable, match="moves data between devices, in add"):
            check(Op(torch.ops.aten.add.Tensor, (x, other), {}, [x], []))


@pytest.mark.parametrize("fast_path", [False, True])
def test_float32_attention_gets_a_graph(gpu, fast_path):
    def forward(self, x):
        tokens = self.stem(x).flatten(2).mT.contiguous()
        y = self.attention(tokens, tokens, tokens, need_weights=False)[0]
        return F.scaled_dot_product_attention(*[y[:, None]] * 3)

    attention = nn.MultiheadAttention(16, 2, batch_first=fast_path)
    original = net(forward, stem=chain(conv(3, 16), BN(16)), attention=attention)
    assert is_replayed(gpu, original, warmed(original))


def test_a_graph_follows_an_edited_weight_and_is_dropped_for_a_moved_one(gpu):
    def forward(self, x):
        return self.head(self.stem(x).mean((2, 3))) * self.head.bias.exp()

    original = net(forward, stem=chain(conv(), BN(8), nn.ReLU()), head=nn.Linear(8, 8))
    module = warmed(original, skip=["fold-scales", "bake-weights"])
    for one in original.to(DEVICE), module:
        one.head.bias.data[3] = 2
    assert is_replayed(gpu, original, module)
    for one in original, module:
        one.head.weight.data = one.head.weight.data.T
    assert not is_replayed(gpu, original, module)


@pytest.mark.parametrize(
    "change", [lambda x: x.data.flip(1), lambda x: x.data.view(torch.bfloat16)], ids=["memory", "dtype"]
)
def test_a_graph_is_dropped_when_a_buffer_that_is_a_view_changes(gpu, change):
    original = net(lambda self, x: self.stem(x).tanh() * self.gains.float(), stem=chain(conv(), BN(8)))
    original.gains = nn.Buffer(torch.randn(1, 8, 1, 1).half())
    module = warmed(original, skip=["fold-scales"])
    module.gains, x = module.gains.flatten().clone().view(1, 8, 1, 1), example().to(DEVICE)
    before = gpu.replays
    for _ in range(25):  # the wait for a plan after one that was lost
        y = module(x) / module.gains
    assert gpu.replays > before
    module.gains.data = change(module.gains)
    torch.testing.assert_close(module(x), y * module.gains)


def test_a_weight_on_a_gpu_is_not_baked_into_a_plan_for_the_cpu(monkeypatch):
    weight, replayer = torch.ones(3, device=DEVICE), Replayer(CpuPlanner, wait=1)
    monkeypatch.setattr(seals, "is_remote", lambda x: x is weight)
    replayer.serve(nn.Module(), "forward", lambda x: x * weight.to(x.device, copy=True), (torch.ones(3),), {})
    assert replayer.refusal() == "it uses a GPU that its input is not on"


@pytest.mark.parametrize(("graph", "ratio", "notice"), [(1.0, 4, "that of a CUDA graph"), (2.0, 1, "is not replayed")])
def test_the_report_gives_the_speed_of_what_will_run(gpu, graph, ratio, notice):
    gpu.seconds |= {"graph": graph, "replayed": 0.5, "with": 2.0}
    report = normopt.convert(model(), (example(),), "cuda").report
    assert report.speed.speedup == ratio and notice in " ".join(report.notices)


@needs_gpu
def test_the_callers_own_capture_takes_the_launches(gpu):
    module, x, graph = warmed(original := model()), example().to(DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = module(x)
    x.normal_()
    graph.replay()
    assert_same(original.to(DEVICE), lambda _: y, x)
