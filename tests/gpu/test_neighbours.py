"""A module on a GPU beside others: threads, other graphs, and the guards, which must not wait for the device."""

# ruff: noqa: F811

import copy
import gc
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from gpu.devices import DEVICE, ON_GPU, needs_gpu
from gpu.serving import gpu, is_replayed, warmed  # noqa: F401
from gpu.stand_ins import Graph, example, model
from torch import nn
from toys import BN, assert_same, chain, conv, net
from tqdm import TMonitor, tqdm

import normopt
from normopt.guards.entries import guards_in
from normopt.ops import seals
from normopt.replay.cuda import capture


def served(module, batch=2):
    for _ in range(3):
        module(example(batch).to(DEVICE))
    return module


class Synchronizing:
    """A thread that waits for the whole device again and again."""

    def __enter__(self):
        self.errors, self._done = [], threading.Event()
        self._thread = threading.Thread(target=self._run, name="logger")
        self._thread.start()
        return self

    def _run(self):
        while not self._done.wait(1e-4):
            try:
                torch.cuda.synchronize() if ON_GPU else self._as_cuda_does()
            except RuntimeError as error:
                self.errors.append(error)

    def _as_cuda_does(self):
        if Graph.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()


def test_no_graph_is_captured_beside_a_thread_that_it_could_break(gpu, caplog):
    module = copy.deepcopy(warmed(original := model()))
    with Synchronizing() as other:
        assert not is_replayed(gpu, original, served(module))
    assert not other.errors
    assert caplog.text.count("the thread logger") == 1 and "normopt.warming_up()" in caplog.text
    assert is_replayed(gpu, original, module)
    with Synchronizing() as other:
        assert is_replayed(gpu, original, module)
    assert not other.errors


def test_warming_up_captures_beside_idle_threads_and_a_progress_bar_is_no_risk(gpu):
    monitor, idle = TMonitor(tqdm, 10), threading.Timer(600, print)
    try:
        assert capture.thread_at_risk() is None
        idle.start()
        with normopt.warming_up():
            module = warmed(original := model())
        assert is_replayed(gpu, original, module) and capture.thread_at_risk() == idle.name
    finally:
        monitor.exit()
        idle.cancel()
        idle.join()


def classifier():
    return chain(conv(), BN(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 64), nn.Softsign(), nn.Linear(64, 9, False))


@pytest.mark.skipif(ON_GPU, reason="looks into the stand-in for a graph")
def test_cublas_first_runs_in_a_pool_that_is_kept_and_is_no_models(gpu, monkeypatch):
    def note(graph, pool, capture_error_mode):
        graphs.append(graph)
        begin(graph, pool, capture_error_mode)

    graphs, begin, module = [], Graph.capture_begin, warmed(classifier())
    monkeypatch.setattr(Graph, "capture_begin", note)
    modules = [served(copy.deepcopy(module)) for _ in range(2)]
    first, one, second, other = graphs
    assert first.pool() is second.pool() and len({graph.pool() for graph in graphs}) == 3
    assert {"mm", "addmm"} <= {call[0]._opname for call in second.calls}
    assert [next(iter(guards_in(m)[0].replayer.signatures.values())).ready[1]._graph for m in modules] == [one, other]


@needs_gpu
def test_a_dropped_model_gives_all_its_memory_back(gpu):
    module, sizes = warmed(original := classifier()), []
    for _ in range(3):
        assert is_replayed(gpu, original, served(copy.deepcopy(module)))
        gc.collect()
        torch.cuda.empty_cache()
        sizes.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert sizes[0] == sizes[2]


@needs_gpu
def test_a_graph_outlives_its_siblings_and_cublas_s_workspaces(gpu):
    def forward(self, x):  # a long sum, which cuBLAS splits over its workspace
        return F.linear(self.stem(x).flatten(1).repeat(1, 512), self.weight[:, :-8])

    original = net(forward, stem=chain(conv(), BN(8)), weight=nn.Parameter(torch.randn(32, 288 * 512 + 8)))
    first = warmed(original)
    second = served(served(copy.deepcopy(first)), 3)
    del first, next(iter(guards_in(second)[0].replayer.signatures.values())).ready
    torch._C._cuda_clearCublasWorkspaces()  # as Inductor does
    gc.collect()
    torch.cuda.empty_cache()
    bystanders = [torch.ones(size << 18, device=DEVICE) for size in (1, 2, 32, 32, 32)]
    assert is_replayed(gpu, original, second, 3)
    assert all(bool((x == 1).all()) for x in bystanders)


class Scaled(nn.Module):
    """As a ConvNeXt's block, whose `gamma` is folded, and then watched."""

    def __init__(self):
        super().__init__()
        self.conv, self.gamma = conv(8, 8), nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x + self.conv(x) * self.gamma.view(1, -1, 1, 1)


EDITS = {
    "in place": lambda x: x.mul_(2),
    "data": lambda x: x.data[3].zero_(),
    "replaced": lambda x: setattr(x, "data", x.data + 1),
    "a view": lambda x: setattr(x, "data", x.data[:1].expand(8)),
    "dlpack": lambda x: torch.from_dlpack(x.detach()).add_(1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_watched_tensor_is_not_read_until_something_has_written_to_it(gpu, monkeypatch, edit):
    module, x = warmed(original := chain(conv(), BN(8), Scaled())), example().to(DEVICE)
    module(x.contiguous(memory_format=torch.channels_last))  # a new signature, whose check must break no seal
    assert guards_in(module)[0].original.exposed[module[2]] == {"gamma"}
    with monkeypatch.context() as patch:
        patch.setattr(torch, "equal", None)
        patch.setattr(seals, "backend", None)  # which has the kernel that reads one
        before = gpu.replays
        module(x)
        assert gpu.replays > before
    for one in original.to(DEVICE), module:
        EDITS[edit](one[2].gamma)
    assert not is_replayed(gpu, original, module)


def test_memory_that_another_library_holds_is_compared_on_each_call(gpu):
    module = warmed(original := chain(conv(), BN(8), Scaled()))
    held = [torch.from_dlpack(one[2].gamma.detach()) for one in (original.to(DEVICE), module)]
    assert is_replayed(gpu, original, module)
    for x in held:
        x.add_(1)
    assert not is_replayed(gpu, original, module)


@needs_gpu
def test_a_replayed_call_never_waits_for_the_gpu(gpu):
    module, x = warmed(chain(conv(), BN(8), Scaled())), example().to(DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        before = gpu.replays
        module(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gpu.replays > before


def test_a_16_bit_model_with_a_folded_scale_can_go_back_to_the_original(gpu):
    original = chain(conv(), BN(8), Scaled(), conv(8, 8))
    module = normopt.convert(original, (example(),), "cuda", tune=False, dtype="float16").model.to(DEVICE)
    for one in original.to(DEVICE), module:
        one[2].gamma.mul_(2)
    assert_same(original, lambda x: module(x.half()), example().to(DEVICE), rtol=5e-3)


CROWDED = """
import warnings, torch, normopt
from torch import nn

warnings.simplefilter("error", UserWarning)
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 4)).eval()
torch.cuda.set_per_process_memory_fraction(1e-6)
result = normopt.convert(model, (torch.randn(2, 3, 8, 8),), "cuda")
result.save({folder!r}, formats=["pt2"])
print(*result.report.notices)
"""


@needs_gpu
def test_a_gpu_without_memory_is_a_note(tmp_path):
    script = CROWDED.format(folder=str(tmp_path / "bundle"))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "could not be made" in done.stdout and "does not run model.pt2" in done.stdout
