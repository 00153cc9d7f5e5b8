"""Full-size models as a serving team gets them: with open axes, and for an old runtime.

OLD_ONNXRUNTIME_PYTHON names a Python that has `onnxruntime==1.17.*` and `numpy<2`.
"""

import os
import subprocess

import numpy as np
import onnxruntime
import pytest
import torch

import normopt
from normopt.models.loading import load_model
from normopt.models.seeding import seed_weights

os.environ["YOLO_OFFLINE"] = "1"
X = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def build(name):
    if name == "FPN":
        model = pytest.importorskip("segmentation_models_pytorch").FPN("resnet34", encoder_weights=None)
    elif name == "YOLO11n":
        model = pytest.importorskip("ultralytics.nn.tasks").DetectionModel("yolo11n.yaml", verbose=False)
    else:
        arguments = {"img_size": 64} if name.startswith("vit") else {}
        return load_model(name, random_weights=True, arguments=arguments, input_shapes=[(2, 3, 64, 64)]).module
    seed_weights(model.eval(), (torch.randn(2, 3, 64, 64),))
    return model


def assert_right(model, x, actual):
    with torch.no_grad():
        expected = model(x)
    expected = expected[0] if isinstance(expected, tuple) else expected
    torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("name", ["resnet50", "tf_efficientnet_b0", "dm_nfnet_f0", "convnext_tiny", "FPN", "YOLO11n"])
def test_open_axes(name, tmp_path):
    model = build(name)
    normopt.convert(model, (X,), "onnx").save(tmp_path, dynamic=["batch", "height", "width"])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    multiples = name in ("FPN", "YOLO11n")  # these two take no other sizes
    for batch, height, width in (
        (1, 64, 64),
        *(((3, 96, 160), (2, 224, 32)) if multiples else ((3, 75, 98), (2, 161, 47))),
    ):
        x = torch.randn(batch, 3, height, width)
        assert_right(model, x, session.run(None, {"input": x.numpy()})[0])


@pytest.mark.skipif("OLD_ONNXRUNTIME_PYTHON" not in os.environ, reason="OLD_ONNXRUNTIME_PYTHON is not set")
@pytest.mark.parametrize("name", ["resnet50", "vit_tiny_patch16_224"])
def test_opset_17_on_onnx_runtime_1_17(name, tmp_path):
    model, x = build(name), torch.randn(3, 3, 64, 64)
    normopt.convert(model, (X,), "onnx").save(tmp_path / "out", opset=17)
    np.save(tmp_path / "x.npy", x.numpy())
    code = """if True:
        import numpy as np, onnxruntime
        assert onnxruntime.__version__.startswith("1.17.")
        np.save("y.npy", onnxruntime.InferenceSession("out/model.onnx").run(None, {"input": np.load("x.npy")})[0])
    """
    subprocess.run([os.environ["OLD_ONNXRUNTIME_PYTHON"], "-I", "-c", code], cwd=tmp_path, check=True)
    assert_right(model, x, np.load(tmp_path / "y.npy"))
