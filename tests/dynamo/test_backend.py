"""`torch.compile(model, backend="normopt")` gives torch's answer, and runs a program where it can."""

import copy
import gc
import io
import logging
import os
import subprocess
import sys
import tomllib
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from toys import BN, chain, conv, images, needs_kernels, net, randomise, sample

import normopt
from normopt.dynamo.backend import compile_graph
from normopt.replay import cpu
from normopt.replay.replayer import PLANNED_CALL

pytestmark = needs_kernels
SETTLED = PLANNED_CALL + 1


class Seen:
    def __init__(self):
        self.made, self.runs = [], 0


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """The steps of each program that is made, and how often one has run."""
    found, make, run = Seen(), cpu.CpuProgram.__init__, cpu.CpuPlan.__call__

    def making(self, *args):
        make(self, *args)
        found.made.append(self.kinds)

    def running(self, *args):
        found.runs += 1
        return run(self, *args)

    monkeypatch.setattr(cpu.CpuProgram, "__init__", making)
    monkeypatch.setattr(cpu.CpuPlan, "__call__", running)
    torch.compiler.reset()
    with torch.no_grad():
        yield found


def compiled(model, **options):
    return torch.compile(model, backend=compile_graph, **options)


def block():
    return chain(conv(), BN(8), nn.ReLU(), conv(8, 16), BN(16))


def assert_close(actual, expected):
    for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        most = float(b.detach().nan_to_num(0, 0, 0).abs().max()) if isinstance(b, torch.Tensor) else 0
        torch.testing.assert_close(a, b, rtol=0, atol=3e-5 * most, equal_nan=True)


def programs_run(seen, fast, model, *args, calls=SETTLED):
    """In the last of some calls, each of which must be right."""
    for _ in range(calls):
        before = seen.runs
        assert_close(fast(*args), model(*args))
    return seen.runs - before


def test_torch_finds_it_by_name(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (info := tmp_path / "entry-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: entry\nVersion: 1\n")
    target = project["entry-points"]["torch_dynamo_backends"]["normopt"]
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nnormopt = {target}\n")
    code = """if True:
        import torch
        model, x = torch.nn.Conv2d(3, 8, 3), torch.randn(1, 3, 8, 8)
        fast = torch.compile(model, backend="normopt")
        with torch.no_grad():
            torch.testing.assert_close(fast(x), model(x), rtol=0, atol=1e-4)
            with torch.profiler.profile() as profile:
                fast(x)
        assert not any("conv" in event.name for event in profile.events())
    """
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    subprocess.run([sys.executable, "-P", "-c", code], env=os.environ | {"PYTHONPATH": path}, check=True)


@pytest.mark.parametrize("name", ["resnet", "densenet"])
def test_it_runs_the_steps_of_a_conversion(seen, name):
    model, x = sample(name), images(size=32)
    normopt.convert(model, (x,), tune=False)
    steps, fast = seen.made[-1], compiled(model)
    assert programs_run(seen, fast, model, x, calls=2) == 1
    assert seen.made[-1] == steps


def _load(model):
    model.load_state_dict(block().state_dict())


def _step(model):
    with torch.enable_grad():
        model(images()).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1, fused=True).step()


EDITS = {
    "load_state_dict": _load,
    "assign": lambda model: model.load_state_dict(block().state_dict(), assign=True),
    "optimiser": _step,
    "data": lambda model: model[3].weight.data[0, 0].mul_(9),
    "new data": lambda model: setattr(model[3].weight, "data", torch.randn(16, 8, 3, 3)),
    "numpy": lambda model: model[3].weight.detach().numpy()[1].fill(0.3),
    "statistic": lambda model: model[1].running_var.data.mul_(3),
    "swap": lambda model: setattr(model[3], "weight", nn.Parameter(torch.randn(16, 8, 3, 3))),
    "eps": lambda model: setattr(model[1], "eps", 0.5),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_a_weight_is_never_stale(seen, edit, dynamic):
    model, x = block(), images()
    fast = compiled(model, dynamic=dynamic)
    assert programs_run(seen, fast, model, x) == 1
    before = model(x)
    EDITS[edit](model)
    assert not torch.allclose(before, model(x), atol=1e-2)
    assert programs_run(seen, fast, model, x, calls=SETTLED + 1) == 1


def test_instances_that_share_a_graph_each_keep_a_program(seen):
    models, x = [block(), block(), block()], images()
    models[2][0] = models[0][0]
    graphs = []
    call = torch.compile(lambda model, x: model(x), backend=lambda *args: graphs.append(1) or compile_graph(*args))
    for model in models * 6:
        assert_close(call(model, x), model(x))
    assert len(graphs) == 1 and len(seen.made) == 3


def test_weights_or_numbers_that_are_new_on_every_call_are_not_compiled_again(seen):
    model, x = net(lambda self, x, gain: self.conv(x) * gain, conv=conv()), images()
    fast = compiled(model, dynamic=True)
    for n in range(20):
        model.conv.bias = nn.Parameter(torch.randn(8)) if n < 10 else model.conv.bias
        gain = 0.5 + max(n - 9, 0)
        assert_close(fast(x, gain), model(x, gain))
    assert len(seen.made) == 1


def test_a_model_is_freed_and_copied_without_its_programs(seen):
    model, x = block(), images()
    assert programs_run(seen, compiled(model), model, x) == 1
    torch.save(dict(model.named_parameters()), stored := io.BytesIO())
    assert torch.load(io.BytesIO(stored.getvalue()), weights_only=True).keys() == dict(model.named_parameters()).keys()
    twin, weights = copy.deepcopy(model), list(map(weakref.ref, model.parameters()))
    del model
    gc.collect()
    assert not any(weight() is not None for weight in weights)
    assert programs_run(seen, compiled(twin), twin, x) == 1


@pytest.mark.parametrize(("dynamic", "programs"), [(True, 1), (None, 2)])
def test_one_program_serves_every_size(seen, dynamic, programs):
    def forward(self, x):
        y = self.body(x)
        return y.view(x.shape[0], 16, x.shape[2] * x.shape[3]).mean(2)

    model = net(forward, body=block())
    fast = compiled(model, dynamic=dynamic)
    for shape in [(2, 3, 12, 10), (4, 3, 9, 14), (5, 3, 20, 7), (6, 3, 11, 13)]:
        assert programs_run(seen, fast, model, torch.randn(shape), calls=2) == 1
    assert len(seen.made) == programs


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_side_of_a_graph_break_gets_a_program(seen, dynamic):
    def forward(self, x):
        y = self.first(x)
        area = y.shape[2] * y.shape[3]
        return (self.second(y) if x.sum() > 0 else self.second(-y)) / area

    model = net(forward, first=conv(), second=chain(conv(8, 8), BN(8)))
    fast = compiled(model, dynamic=dynamic)
    for x in (images() + 1, images() - 1, images(4, 9) + 1):
        assert programs_run(seen, fast, model, x) == 2


def test_a_graph_may_return_a_size_or_an_input(seen):
    model = net(
        lambda self, x: (self.conv(x), x.shape[2] * x.shape[3] // 3, x.float(), self.conv.bias.cpu()), conv=conv()
    )
    fast = compiled(model, dynamic=True)
    for x in (torch.randn(2, 3, 12, 10), torch.randn(4, 3, 9, 14), torch.randn(5, 3, 7, 8)):
        assert programs_run(seen, fast, model, x, calls=2) == 1
        assert fast(x)[2] is x and fast(x)[3] is model.conv.bias
    assert len(seen.made) == 1


def _count(self, x):
    self.total += 1
    return self.conv(x) + self.total


def _without_grad(self, x):
    torch.set_grad_enabled(False)
    return self.conv(x)


def _in_autocast(self, x):
    with torch.autocast("cpu"):
        return self.conv(x)


EFFECTS = {
    "input": lambda self, x: self.conv(x.mul_(1.5)),
    "buffer": _count,
    "random": lambda self, x: self.conv(x) + torch.rand(8, 1, 1),
    "dropout": lambda self, x: F.dropout(self.conv(x), 0.5, True),
    "training": lambda self, x: self.norm(self.conv(x)),
    "view": lambda self, x: (self.conv(x), x[0]),
    "grad mode": _without_grad,
    "autocast": _in_autocast,
    "cond": lambda self, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.conv(x),)),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_happens_once_on_each_call(name, grad):
    model = net(EFFECTS[name], conv=conv(), norm=BN(8), total=nn.Buffer(torch.zeros(1))).train()
    twin, x = copy.deepcopy(model), images()

    def history(call, model, x):
        torch.manual_seed(1)
        for _ in range(SETTLED + 1):
            with torch.set_grad_enabled(grad):
                outputs, mode = tree_leaves(call(x)), torch.is_grad_enabled()
            shared = [y.data_ptr() == x.data_ptr() for y in outputs]
            yield copy.deepcopy([[y.detach() for y in outputs], x, model.state_dict(), mode, shared, torch.rand(1)])

    assert_close(list(history(compiled(model), model, x.clone())), list(history(twin, twin, x.clone())))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, None])
def test_other_dtypes_and_autocast_run_on_torch(seen, dtype):
    model, x = block().to(dtype), images().to(dtype)
    with torch.autocast("cpu", enabled=dtype is None):
        assert programs_run(seen, compiled(model), model, x) == 0


def test_another_device_runs_on_torch():
    assert compiled(block().to("meta"))(images().to("meta")).shape == (2, 16, 12, 12)


def test_inference_mode_and_other_layouts(seen):
    model = block()
    with torch.inference_mode():
        for x in (images().contiguous(memory_format=torch.channels_last), images(size=24)[..., ::2, ::2]):
            assert programs_run(seen, compiled(model), model, x) == 1


@torch.enable_grad()
def gradients(call, model, x, twice=False):
    model.zero_grad()
    given = (x := x.clone().requires_grad_()) * 1
    loss = call(given).relu_().square().mean()
    if twice:
        loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
    loss.backward()
    return [x.grad, *(weight.grad for weight in model.parameters())]


@pytest.mark.parametrize("twice", [False, True])
def test_without_no_grad_the_program_runs_until_gradients_are_wanted(seen, twice):
    model, x, hooked = block(), images(), []
    fast, expected = compiled(model), gradients(model, model, x, twice)
    with torch.enable_grad():
        assert programs_run(seen, fast, model, x.clone().requires_grad_()) == 1
    model[0].weight.register_hook(lambda gradient: hooked.append(1))
    for runs in (1, 0):
        before = seen.runs
        assert_close(gradients(fast, model, x, twice), expected)
        assert seen.runs - before == runs
    assert len(hooked) == 2


def test_a_weight_on_both_sides_of_a_break_gets_each_gradient_once():
    def forward(self, x):
        y = self.conv(x)
        torch._dynamo.graph_break()
        return self.conv(y.tanh())

    model, x = net(forward, conv=conv(3, 3)), images()
    assert_close(gradients(compiled(model), model, x), gradients(model, model, x))


def test_training_and_checkpointing_give_torchs_gradients():
    model, x = block(), images()
    fast = compiled(model)
    assert_close(gradients(lambda x: checkpoint(fast, x, use_reentrant=False), model, x), gradients(model, model, x))
    twin = copy.deepcopy(model.train())
    assert_close(gradients(fast, model, x)[:2], gradients(twin, twin, x)[:2])
    assert_close(model.state_dict(), twin.state_dict())


@torch.enable_grad()
def test_one_output_has_its_gradient_by_another(caplog):
    model, x = net(lambda self, x: (y := self.first(x), self.second(y)), first=conv(), second=conv(8, 8)), images()
    with caplog.at_level(logging.WARNING, "normopt"):
        found = [torch.autograd.grad(second.sum(), first) for first, second in (compiled(model)(x), model(x))]
    assert_close(*found)
    assert "use torch.no_grad()" in caplog.text


@torch.enable_grad()
def test_a_forward_under_its_own_no_grad_runs_the_program(seen):
    model = net(torch.no_grad()(lambda self, x: self.body(x)), body=block())
    fast, x = compiled(model), images()
    assert programs_run(seen, fast, model, x) == 1
    assert not fast(x).requires_grad and torch.is_grad_enabled()


def _tokens(self, x):
    return self.linear(x.flatten(2)) * self.gain.flatten() - 2


def _read_before(self, x):
    y = self.conv(x)
    return y.sigmoid(), y.mul_(self.gain)


FOLDS = {  # with the number of steps, where it is folded; one lays the result out as torch does
    "frozen norm": (lambda self, x: self.conv(x) * self.gain + self.gain.square(), 2),
    "in place": (lambda self, x: self.conv(x).mul_(self.gain).sub_(self.gain).relu_(), 2),
    "no bias": (lambda self, x: 3 * F.linear(x[:, 0].flatten(1).relu(), self.linear.weight), 2),
    "tokens": (_tokens, 1),
    "along the width": (lambda self, x: self.conv(x) * self.gain.flatten(), None),
    "transposed": (lambda self, x: self.conv(x).transpose(1, 2) * self.gain, None),
    "two readers": (lambda self, x: (y := self.conv(x), y * self.gain), None),
    "read before": (_read_before, None),
    "a part": (lambda self, x: (y := self.conv(x), y[:, :4].mul_(2))[0], None),
    "subtracted": (lambda self, x: self.gain - self.conv(x), None),
    "alpha": (lambda self, x: self.conv(x).add(self.gain, alpha=2), None),
    "infinite": (lambda self, x: self.conv(x) * (self.gain / 0), None),
    "upwards": (lambda self, x: self.norm(self.up(self.conv(x))), None),
}


@pytest.mark.parametrize("name", FOLDS)
def test_only_a_map_of_the_channels_is_folded(seen, name):
    forward, steps = FOLDS[name]
    layers = {"conv": conv(), "linear": nn.Linear(64, 8), "up": nn.ConvTranspose2d(8, 8, 2, 2, groups=2), "norm": BN(8)}
    model = randomise(net(forward, gain=nn.Parameter(torch.randn(8, 1, 1)), **layers))
    assert programs_run(seen, compiled(model), model, images(size=8)) == 1
    assert steps in (None, len(seen.made[-1]))


def test_options(seen):
    model, x = block(), images()
    assert programs_run(seen, compiled(model, options={"winograd": False}), model, x) == 1
    assert programs_run(seen, compiled(model, mode="max-autotune"), model, x) == 1
    with pytest.raises(Exception, match="takes only options"):
        compiled(block(), options={"freezing": True})(x)
