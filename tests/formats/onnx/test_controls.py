import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn
from toys import BN, assert_same, chain, conv, images, net, randomise

import normopt
from normopt.formats import FORMATS
from normopt.gate.zoo import read_zoo


def test_opset_17_rewrites_what_changed_in_18_and_names_are_the_users(tmp_path):
    def forward(self, x):
        a, b, c = F.mish(self.conv(F.pad(x, (1, 0, 2, 1), "reflect"))).chunk(3, 1)
        left, right = x.chunk(2, 3)
        return F.interpolate(a * b, scale_factor=2, mode="bilinear").mean((2, 3)), c.amax(1), left.sum() - right.mean()

    model = net(forward, conv=conv())
    names = {"input_names": ["conv.weight"], "output_names": ["conv2d", "peak"]}  # two are taken by inner tensors
    normopt.convert(model, (images(),), "onnx").save(tmp_path, opset=17, dynamic=["width"], **names)
    file = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(file, full_check=True)
    assert (file.opset_import[0].version, file.ir_version) == (17, 8)
    assert [port.name for port in (*file.graph.input, *file.graph.output)] == [
        "conv.weight", "conv2d", "peak", "output.2",
    ]  # fmt: skip
    assert_same(model, FORMATS["onnx"].load(tmp_path / "model.onnx"), torch.randn(3, 3, 12, 17))


def test_an_operator_that_opset_17_lacks_is_named(tmp_path):
    model = net(lambda s, x: F.fold(F.unfold(x, 2), (12, 12), 2))
    with pytest.raises(normopt.ExportError, match="Col2Im needs opset 18"):
        normopt.convert(model, (images(),), "onnx").save(tmp_path / "out", opset=17)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opset": 16}, "from 17 up"),
        ({"opset": 99}, "the highest"),
        ({"dynamic": "batch,hieght"}, "Did you mean 'height'"),
        ({"input_names": ["a", "b"]}, "given 2 times"),
        ({"input_names": "a", "output_names": "a"}, "its own name"),
        ({"output_names": [""]}, "not empty"),
        ({"opset": 17, "formats": ["pt2"]}, "Add --format onnx"),
        ({"embed_preprocessing": True}, "this model has none"),
    ],
)
def test_options_that_cannot_be_met_are_refused(tmp_path, options, message):
    with pytest.raises(normopt.InputError, match=message):
        normopt.convert(chain(conv()), (images(),), "onnx").save(tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_embedded_preprocessing_takes_pixels_and_is_in_the_metadata(cli):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 40, 33, 3), np.uint8)
    Path("photos").mkdir()
    Image.fromarray(pixels[0]).save("photos/one.png")
    Path("own.py").write_text(
        "from torch import nn\n"
        "def make():\n"
        "    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU())\n"
        "    model.pretrained_cfg = {'input_size': (3, 16, 16), 'mean': (0.1, 0.5, 0.7), 'std': (0.2, 0.3, 0.4)}\n"
        "    return model\n"
    )
    cli("convert own.py:make -t onnx -o out --embed-preprocessing --dynamic height,width --inputs photos")
    session = onnxruntime.InferenceSession("out/model.onnx")
    x = torchvision.transforms.Normalize((0.1, 0.5, 0.7), (0.2, 0.3, 0.4))(torch.tensor(pixels).movedim(3, 1) / 255)
    assert_same(normopt.load("out", "own.py:make"), lambda _: torch.tensor(session.run(None, {"input": pixels})[0]), x)
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["preprocessing"]["embedded"] and metadata["preprocessing"]["std"] == [0.2, 0.3, 0.4]
    assert metadata["source"]["model"] == "own.py:make"
    cli("verify out --model own.py:make --inputs photos")


def test_a_zoo_takes_the_same_options(tmp_path):
    keys = 'dynamic = ["width", "batch"]\nopset = 17\ninput_names = "x"\noutput_name = "y"\nembed_preprocessing = true'
    (tmp_path / "zoo.toml").write_text(f'[[model]]\nname = "sample:tiny_resnet"\ntargets = ["onnx"]\n{keys}\n')
    command = read_zoo(tmp_path / "zoo.toml").entries[0].command()
    assert "--dynamic batch,width --opset 17 --input-name x --output-name y --embed-preprocessing" in command


def test_a_branch_on_values_that_is_off_during_export_stops_no_format(tmp_path):
    def forward(self, x, valid, **unused):
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and valid.all():
            return self.conv(x)
        return self.conv(x) * valid[:, None]

    result = normopt.convert(net(forward, conv=conv()), (images(),), "onnx", kwargs={"valid": images()[:, 0] > 0})
    result.save(tmp_path, ["onnx", "torchscript"])
    assert [port.text() for port in result.report.files[0].inputs][1] == "valid: bool [batch, 12, 12]"
    assert all(file.verdict and file.dynamic_batch for file in result.report.files)


def test_a_detector_goes_through_the_older_exporter(tmp_path):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 8, 1), BN(8), nn.ReLU())
    backbone.out_channels = 8
    detection = torchvision.models.detection
    model = detection.FasterRCNN(
        randomise(backbone), num_classes=3, min_size=64, max_size=64, box_detections_per_img=5,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2),
    ).eval()  # fmt: skip
    normopt.convert(model, ([torch.rand(3, 64, 64)],), "onnx").save(tmp_path, opset=17)
    image = torch.rand(3, 64, 64)
    boxes, _, scores = FORMATS["onnx"].load(tmp_path / "model.onnx")(image)
    with torch.no_grad():
        [expected] = model([image])
    torch.testing.assert_close((boxes, scores), (expected["boxes"], expected["scores"]), rtol=1e-4, atol=1e-3)
