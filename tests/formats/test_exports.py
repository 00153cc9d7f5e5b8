import subprocess
import sys

import onnx
import onnxruntime
import pytest
import timm.layers as tl
import torch
from hard_models import CASES
from torch import nn
from toys import BN, assert_same, chain, conv, images, net, sample

import normopt
from normopt.formats import FORMATS, stablehlo

needs_xla = pytest.mark.skipif(bool(stablehlo.missing()), reason=str(stablehlo.missing()))


def saved(model, folder, formats, target="onnx", x=None):
    result = normopt.convert(model, (images(size=32) if x is None else x,), target)
    result.save(folder, formats)
    return result


def on_onnx_runtime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda x: [torch.from_numpy(y) for y in session.run(None, {"input": x.numpy()})]


@pytest.mark.parametrize("name", ["nfnet", "bit"])
def test_onnx_is_one_file_with_any_batch_and_no_leftovers(tmp_path, name):
    model = sample(name)
    saved(model, tmp_path, None, x=images(1, 32))
    assert [path.name for path in tmp_path.glob("model.*")] == ["model.onnx"]
    graph = onnx.load(tmp_path / "model.onnx").graph
    stored = {tensor.name for tensor in graph.initializer}
    assert all(node.input[1] in stored for node in graph.node if node.op_type == "Conv")
    assert not {"Shape", "BatchNormalization"} & {node.op_type for node in graph.node}
    for batch in (1, 5):
        assert_same(model, on_onnx_runtime(tmp_path / "model.onnx"), images(batch, 32))
    with pytest.raises(Exception, match="dimensions"):
        on_onnx_runtime(tmp_path / "model.onnx")(images(1, 40))


def test_a_model_too_large_for_one_onnx_file_gets_one_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr("normopt.formats.onnx.LARGEST_SINGLE_FILE", 1000)
    saved(sample("resnet"), tmp_path, None)
    assert sorted(path.name for path in tmp_path.glob("model.*")) == ["model.onnx", "model.onnx.data"]
    assert normopt.verify_bundle(tmp_path).passed


def test_uneven_pooling_and_same_padding_export_exactly(tmp_path):
    model = chain(tl.Conv2dSame(3, 8, 3, stride=2), nn.AdaptiveMaxPool2d(7), nn.AdaptiveAvgPool2d(5))
    saved(model, tmp_path, None)
    assert "Pad" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert_same(model, on_onnx_runtime(tmp_path / "model.onnx"), images(3, 32))


def test_adaptive_max_pooling_needs_no_trace_that_would_fix_the_batch(tmp_path):
    def forward(self, x):
        y = self.conv(x)
        if y.shape[-1] > 8:  # a trace cannot show that this holds for every batch
            y = y * nn.AdaptiveMaxPool2d(1)(y)
        return nn.AdaptiveMaxPool2d((4, 1))(y), nn.AdaptiveMaxPool1d(2)(y.flatten(2))

    model = net(forward, conv=conv())
    assert saved(model, tmp_path, None).report.files[0].accepts().startswith("any batch")
    assert_same(model, on_onnx_runtime(tmp_path / "model.onnx"), images(3, 32))


def test_the_cpu_targets_files_run_without_normopt(tmp_path):
    model, x = sample("densenet"), images(5, 32)
    saved(model, tmp_path / "b", ["pt2", "torchscript"], "cpu")
    torch.save(x, tmp_path / "x.pt")
    code = """if True:
        import sys, torch
        sys.modules["normopt"] = sys.modules["timm"] = None
        x = torch.load("x.pt")
        torch.save([torch.export.load("b/model.pt2").module()(x), torch.jit.load("b/model.torchscript.pt")(x)], "y.pt")
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for y in torch.load(tmp_path / "y.pt"):
        assert_same(model, lambda _, y=y: y, x)


def test_a_trace_takes_other_resolutions_or_refuses_them(tmp_path):
    flexible = chain(tl.StdConv2dSame(3, 8, 3, stride=2), BN(8))
    assert saved(flexible, tmp_path / "a", ["torchscript"], "cpu").report.files[0].any_resolution
    assert_same(flexible, torch.jit.load(tmp_path / "a/model.torchscript.pt"), images(3, 45))

    frozen = net(lambda s, x: s.conv(x).relu() / int(x.shape[2]), conv=conv())
    assert not saved(frozen, tmp_path / "b", ["torchscript"]).report.files[0].any_resolution
    traced = torch.jit.load(tmp_path / "b/model.torchscript.pt")
    assert_same(frozen, traced, images(3, 32))
    with pytest.raises(Exception, match="takes the shape"):
        traced(images(3, 45))


def test_a_model_that_freezes_its_batch_is_exported_for_that_batch(tmp_path):
    model = net(lambda s, x: torch.stack([s.conv(item) for item in x]), conv=conv())
    assert not any(file.dynamic_batch for file in saved(model, tmp_path, ["pt2", "torchscript"]).report.files)


def test_a_branch_is_kept_where_the_format_can_hold_it_and_named_where_not(tmp_path):
    model = CASES["data_branch"][0]()
    with pytest.raises(normopt.ExportError, match=r"model.pt2 was not written: Branch branches .*hard_models.py:\d+"):
        saved(model, tmp_path, ["pt2", "torchscript", "onnx"], "cpu")
    for runner in (torch.jit.load(tmp_path / "model.torchscript.pt"), on_onnx_runtime(tmp_path / "model.onnx")):
        for shift in (-1, 1):
            assert_same(model, runner, images(3, 32) + shift)


def test_an_exporters_failure_names_the_line_in_the_model(tmp_path):
    def forward(self, x):
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise RuntimeError("not today")
        return self.conv(x)

    line = forward.__code__.co_firstlineno + 2
    with pytest.raises(
        normopt.ExportError, match=rf"test_exports.py:{line} \(RuntimeError: not today.*Nothing was published"
    ):
        saved(net(forward, conv=conv()), tmp_path / "a", None)
    result = saved(net(forward, conv=conv()), tmp_path / "b", None, "cpu")  # there, the module is the point
    assert [path.name for path in tmp_path.iterdir()] == ["b"] and not result.report.files


@needs_xla
def test_stablehlo_has_no_standardisation_and_runs_on_xla(tmp_path):
    model = sample("nfnet")
    saved(model, tmp_path, ["stablehlo"], "tpu")
    text = (tmp_path / "stablehlo/functions/forward.mlir").read_text()
    assert "stablehlo.convolution" in text and "batch_norm" not in text and "sqrt" not in text
    assert_same(model, FORMATS["stablehlo"].load(tmp_path / "stablehlo"), images(2, 32))
    assert "torch_xla" not in sys.modules


@needs_xla
def test_uneven_pooling_lowers_on_xla_only_after_the_rewrite(tmp_path):
    model = chain(conv(), nn.AdaptiveMaxPool2d(7), nn.AdaptiveAvgPool2d(5))
    assert saved(model, tmp_path / "a", ["stablehlo"], "tpu").report.files[0].verdict.passed
    with pytest.raises(normopt.ExportError):
        normopt.convert(model, (images(size=32),), "tpu", skip=["adaptive-pool"]).save(tmp_path / "b", ["stablehlo"])


def test_without_torch_xla_stablehlo_is_an_error_on_request(cli, monkeypatch):
    monkeypatch.setattr("normopt.formats.stablehlo.torch.__version__", "1.0.0")
    cli("convert sample:tiny_resnet --format stablehlo", status=3)


def test_outputs_that_are_repeated_or_not_tensors(tmp_path):
    model = net(lambda s, x: {"map": (y := s.conv(x)), "more": (y, x, 0.5), "count": x.shape[1]}, conv=conv())
    result = saved(model, tmp_path, ["onnx", "pt2", "torchscript"])
    assert [len(file.verdict.outputs) for file in result.report.files] == [3, 3, 3]


def test_onnx_keeps_a_tiny_epsilon(tmp_path):
    class Unit(nn.Module):
        def forward(self, x):
            return x / (x.abs().sum(1, keepdim=True) + 1e-9) * 1.0 + 0.0

    saved(Unit(), tmp_path, ["onnx"])
    kinds = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert kinds.count("Add") == 1 and "Mul" not in kinds
    assert not on_onnx_runtime(tmp_path / "model.onnx")(torch.zeros(1, 3, 32, 32))[0].any()


def test_onnx_keeps_the_in_place_writes_that_are_seen(tmp_path):
    class Writes(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3))

        def forward(self, x):
            a, b, c = (conv(x) for conv in self.convs)
            view = a[:, :1]
            a.relu_()
            b.flatten(2).relu_()
            return view + b + c.relu_().add_(x)

    model = Writes().eval()
    saved(model, tmp_path, ["onnx"])
    assert_same(model, on_onnx_runtime(tmp_path / "model.onnx"), images(3, 32))


def test_onnx_takes_attention_of_any_rank(tmp_path):
    class Windows(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask = nn.Parameter(torch.randn(4, 8, 8))

        def forward(self, x):
            attend = nn.functional.scaled_dot_product_attention
            x = x.unflatten(2, (4, 8))
            x = attend(x, x.flip(-1), x[..., :5], attn_mask=self.mask, scale=0.3).flatten(1, 3)
            return attend(x, x, x)

    model = Windows().eval()
    assert saved(model, tmp_path, ["onnx", "pt2"]).report.files[0].dynamic_batch
    assert_same(model, on_onnx_runtime(tmp_path / "model.onnx"), images(3, 32))
