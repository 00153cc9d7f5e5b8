"""`load` makes one check, which can fail, and does no work that only `verify` needs."""

import gc
import pickle
import subprocess
import sys

import pytest
import timm
import torch
from torch import nn
from toys import BN, assert_same, chain, conv, images, net, randomise, sample

import normopt
from normopt.conversion import checks, pickling
from normopt.guards.entries import guards_in
from normopt.models import sources
from normopt.verification import reference


@pytest.fixture
def bundle(tmp_path):
    return normopt.convert(sample("resnet"), (images(size=32),), tune=False).save(tmp_path / "bundle")


@pytest.fixture
def spoil_when_guarded(monkeypatch):
    """From the call on, a module is right until it has its guards."""
    add_guards = pickling.add_guards

    def spoiling(rewritten, *rest):
        add_guards(rewritten, *rest)
        guard = guards_in(rewritten.model)[0]
        serve = guard.serve
        guard.serve = lambda *call: serve(*call) * 1.01

    return lambda: monkeypatch.setattr(pickling, "add_guards", spoiling)


def test_it_needs_no_float64_and_no_inner_tensors(bundle, monkeypatch):
    model, thresholds = sample("resnet"), gc.get_threshold()
    stored = pickle.dumps(normopt.convert(model, (images(size=32),), tune=False).model)
    monkeypatch.setattr(reference, "in_float64", None)
    monkeypatch.setattr(checks, "judge", None)
    twin = pickle.loads(stored)
    assert guards_in(normopt.load(bundle)) and guards_in(twin)
    assert_same(model, twin, images(3, 40))
    assert gc.get_threshold() == thresholds


def test_a_wrong_fold_is_refused(bundle, request):
    request.getfixturevalue("wrong_fold")
    with pytest.raises(normopt.CheckFailed, match="differs from the original"):
        normopt.load(bundle)


def test_the_probe_runs_through_the_guards(bundle, spoil_when_guarded):
    spoil_when_guarded()
    with pytest.raises(normopt.CheckFailed, match="differs from the original"):
        normopt.load(bundle)
    assert not normopt.verify_bundle(bundle).passed


def test_a_pickle_that_fails_its_probe_stays_the_original(spoil_when_guarded, caplog):
    model = randomise(chain(conv(), BN(8)))
    stored = pickle.dumps(normopt.convert(model, (images(),), tune=False).model)
    spoil_when_guarded()
    twin = pickle.loads(stored)
    assert not guards_in(twin) and "differs from the original" in caplog.text
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same(model, twin, images())


@pytest.mark.parametrize("name", ["source.safetensors", "probes.safetensors"])
@pytest.mark.parametrize("damage", [lambda data: data[:-4] + b"oops", lambda data: b""], ids=["changed", "empty"])
def test_a_damaged_file_is_refused_by_name(bundle, name, damage):
    (bundle / name).write_bytes(damage((bundle / name).read_bytes()))
    with pytest.raises(normopt.CheckFailed, match=f"{name} has changed"):
        normopt.load(bundle)


def test_an_architecture_that_differs_only_at_another_size_is_refused(tmp_path):
    def build(gain):
        return net(lambda s, x: s.bn(s.conv(x)) * (1 if x.shape[-1] == 16 else gain), conv=conv(), bn=BN(8))

    normopt.convert(build(1), (images(size=16),), tune=False).save(tmp_path)
    assert normopt.load(tmp_path, build(1))
    with pytest.raises(normopt.CheckFailed, match="stored outputs"):
        normopt.load(tmp_path, build(2))


def test_a_small_change_is_refused_under_a_lower_precision(tmp_path):
    def build(eps):
        return chain(conv(), BN(8, eps=eps), nn.ReLU(), conv(8, 8))

    model = randomise(build(1e-5))
    normopt.convert(model, (images(),), tune=False, precision="int8", calibration=[images(48)]).save(tmp_path)
    assert normopt.load(tmp_path, build(1e-5))
    with pytest.raises(normopt.CheckFailed, match="stored outputs"):
        normopt.load(tmp_path, build(3e-3))


def test_inner_tensors_are_checked_where_the_outputs_show_nothing(tmp_path, request):
    body = chain(conv(), BN(8), nn.ReLU(), conv(8, 8), BN(8), nn.Tanh())
    model = net(lambda s, x: s.body(x).clamp(max=-2), body=body)
    normopt.convert(model, (images(),), tune=False).save(tmp_path)
    request.getfixturevalue("wrong_fold")
    with pytest.raises(normopt.CheckFailed, match="differs from the original"):
        normopt.load(tmp_path, model)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "torchvision:shufflenet_v2_x0_5"])
def test_a_blank_architecture_draws_no_weight_matrix(name):
    source = sources.parse(name)
    with torch.profiler.profile(record_shapes=True) as profile:
        blank = sources.build_blank(source)
    drawn = [event.input_shapes[0] for event in profile.events() if event.name in ("aten::normal_", "aten::uniform_")]
    assert all(len(shape) < 2 for shape in drawn)
    blank.load_state_dict((whole := sources.build(source)).state_dict())
    x = images(1, 160)
    assert torch.equal(blank(x), whole(x))


def test_it_leaves_dynamo_for_later(tmp_path):
    normopt.convert(randomise(timm.create_model("test_resnet")), (images(size=32),), tune=False).save(tmp_path)
    code = """if True:
        import sys, torch
        disable = torch.compiler.disable
        import normopt
        finders = list(sys.meta_path)
        normopt.load
        assert not [name for name in sys.modules if name.startswith("torch._dynamo")] and "_dynamo" not in vars(torch)
        assert "sympy" not in sys.modules or "torch.nn.attention.flex_attention" in sys.modules  # timm 1.1 imports it
        assert torch.compiler.disable is disable and set(finders) <= set(sys.meta_path)
        module, x = normopt.load(sys.argv[1]), torch.randn(2, 3, 32, 32)
        import timm
        assert sys.modules["torchvision.ops.roi_align"].is_compile_supported("cpu") in (True, False)
        torch.testing.assert_close(torch.compile(module, backend="eager", fullgraph=True)(x), module(x))
        flexible = timm.create_model("naflexvit_base_patch16_gap", depth=1).eval()
        torch.testing.assert_close(torch.compile(flexible, backend="eager")(x), flexible(x))
        if "torch.nn.attention.varlen" in sys.modules:
            operator = torch.ops.aten._flash_attention_forward_no_dropout_inplace
            assert torch._dynamo.trace_rules.is_callable_disallowed(operator)
    """
    subprocess.run([sys.executable, "-P", "-c", code, tmp_path], check=True)


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ("", set()),
        ("-t onnx", {"model.onnx"}),
        ("-t tpu --no-audit --precision bf16 --min-snr 0", {"jax"}),
        ("--dynamic batch", {"model.pt2"}),
    ],
)
def test_a_bundle_has_only_the_files_that_were_asked_for(cli, tmp_path, options, files):
    output = cli(f"convert sample:tiny_resnet -o out {options}").output
    usual = {"manifest.json", "report.html", "report.json", "source.safetensors", "probes.safetensors"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == usual | files
    assert ("add --format" in output) == (not files)
