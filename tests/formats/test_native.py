"""The native file, from `save` to a process without torch."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from toys import BN, chain, conv, images, needs_kernels, net, sample
from typer.testing import CliRunner

import normopt
import normopt_runtime
from normopt.cli import app
from normopt.models import transforms
from normopt.report.handover import usage

pytestmark = needs_kernels
SIDES = ["height", "width"]


def saved(model, folder, x=None, dynamic=None, save=None, **options):
    result = normopt.convert(model, images() if x is None else x, tune=False, **options)
    result.save(folder / "out", ["native"], dynamic=dynamic, **(save or {}))
    return result, normopt_runtime.load(folder / "out" / "model.normopt")


def assert_right(model, native, *shape):
    x = torch.randn(shape)
    with torch.no_grad():
        expected = model(x)
    torch.testing.assert_close(torch.from_numpy(native(x.numpy())), expected, rtol=0, atol=2e-5 * expected.abs().max())


def with_head(head, **members):
    return net(lambda self, x: head(self, self.body(x)), body=chain(conv(), BN(8), nn.ReLU()), **members)


@pytest.mark.parametrize("name", ["resnet", "nfnet", "bit", "densenet"])
def test_a_file_takes_any_size(name, tmp_path):
    model = sample(name)
    result, native = saved(model, tmp_path, images(1, 64), SIDES)
    assert result.report.files[0].open_axes == ["batch", *SIDES]
    assert native.inputs[0].shape == ("batch", 3, *SIDES) and native.outputs[0].shape[0] == "batch"
    for shape in (1, 3, 64, 64), (3, 3, 47, 90), (2, 3, 33, 35):
        assert_right(model, native, *shape)
    assert normopt.verify_bundle(tmp_path / "out", model).passed


def test_sides_stay_open_although_a_norm_of_two_pixels_magnifies_rounding(tmp_path):
    model = chain(*(chain(conv(inputs, 256), nn.InstanceNorm2d(256, eps=1e-4)) for inputs in (3, 256, 256, 256)))
    _, native = saved(model, tmp_path, images(1), SIDES)
    assert_right(model, native, 2, 3, 9, 14)


def test_only_the_batch_is_open_unless_more_is_asked_for(tmp_path):
    _, native = saved(model := chain(conv(), BN(8)), tmp_path)
    assert_right(model, native, 1, 3, 12, 12)
    with pytest.raises(normopt_runtime.Refused, match=r"takes \(input: float32\[batch, 3, 12, 12\]\).*--dynamic"):
        native(images(size=13).numpy())


def test_the_lines_that_are_handed_over_run_without_torch(tmp_path):
    result, _ = saved(chain(conv(5), BN(8)), tmp_path, images(channels=5))
    code = f"import sys\nsys.modules['torch'] = sys.modules['normopt'] = None\n{usage(result.report.files[0], 'out')}"
    done = subprocess.run([sys.executable, "-c", f"{code}\nprint(outputs.shape)"], cwd=tmp_path, capture_output=True)
    assert done.stdout.strip() == b"(2, 8, 12, 12)", done.stderr


@pytest.mark.parametrize("size", [(61, 40), (33, 90), (13, 13)])
def test_so_do_those_that_prepare_a_photo(size, tmp_path):
    result, native = saved(chain(conv(), BN(8)), tmp_path)
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype="uint8"))
    photo.save(tmp_path / "photo.jpg", "PNG")
    lines = usage(result.report.files[0], "out", result.report.photos)
    code = f"import sys\nsys.modules['torch'] = None\n{lines}\nnp.save('outputs', outputs)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    prepared = transforms.from_table(result.report.photos.preprocessing).prepare(photo)[0]
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), native(prepared[None].numpy()), atol=1e-5)


def test_a_size_on_another_path_is_refused_by_name(tmp_path):
    model = with_head(lambda self, y: F.pad(y, (0, 1)) if y.shape[-1] % 2 else y * 2)
    result, native = saved(model, tmp_path, dynamic=SIDES)
    assert_right(model, native, 1, 3, 7, 20)
    with pytest.raises(normopt_runtime.Refused, match=r"width=13.*width % 2 == 0 \(test_native.py:\d+\)"):
        native(images(size=13).numpy())
    assert any("raises unless width % 2 == 0" in notice for notice in result.report.notices)
    assert normopt.verify_bundle(tmp_path / "out", model).passed


def test_a_size_at_which_the_model_raises_is_refused(tmp_path):
    result, native = saved(chain(conv(padding=0), nn.MaxPool2d(2), conv(8, 2, padding=0)), tmp_path, dynamic=SIDES)
    assert native(images(size=8).numpy()).shape == (2, 2, 1, 1)
    with pytest.raises(normopt_runtime.Refused, match="height >= 8"):
        native(np.ones((1, 3, 7, 8), "float32"))
    assert not any("raises unless" in notice for notice in result.report.notices)


def test_an_axis_that_the_model_fixes_cannot_be_asked_for(tmp_path):
    model = with_head(lambda self, y: y + self.position, position=torch.randn(12, 12))
    with pytest.raises(normopt.ExportError, match=r"cannot stay open.*== 12 \(test_native.py:\d+\)"):
        saved(model, tmp_path, dynamic=SIDES)
    assert not (tmp_path / "out").exists()


def test_a_batch_that_the_code_fixes_is_said_to_be_fixed(tmp_path):
    result, native = saved(with_head(lambda self, y: torch.stack([item * 2 for item in y])), tmp_path)
    assert native.inputs[0].shape[0] == 2 and any("only a batch of 2" in notice for notice in result.report.notices)


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (lambda self, y: torch.lgamma(y + 1), r"aten.lgamma.*\(test_native.py:\d+\)"),
        (lambda self, y: y if y.mean() > 0 else -y, r"reads computed values.*\(test_native.py:\d+\)"),
    ],
    ids=["operator", "branch"],
)
def test_what_a_file_cannot_hold_is_named_with_its_line(head, cause, tmp_path):
    with pytest.raises(normopt.ExportError, match=cause):
        saved(with_head(head), tmp_path)


def test_the_structure_and_the_names_are_the_models(tmp_path):
    def forward(self, x, mask):
        y = self.body(x) * mask
        return {"map": y.permute(0, 2, 3, 1), "parts": [y[:, 0], (x, self.table)]}

    model, mask = net(forward, body=conv(), table=torch.randn(3)), torch.rand(2, 1, 12, 12)
    _, native = saved(model, tmp_path, kwargs={"mask": mask}, save={"input_names": ["image"]})
    assert [x.name for x in native.inputs] == ["image", "mask"] and native.outputs[0].name == "output.map"
    ours, theirs = native(mask=mask.numpy(), image=(x := images()).numpy()), model(x, mask)
    assert ours["map"].flags.c_contiguous and type(ours["parts"]) is list and type(ours["parts"][1]) is tuple
    torch.testing.assert_close(normopt.trees.map_leaves(torch.from_numpy, ours), theirs)


def test_a_model_may_write_to_its_input(tmp_path):
    _, native = saved(model := net(lambda self, x: self.conv(x.div_(2)), conv=conv()), tmp_path)
    given = (x := images()).numpy().copy()
    ours = native(given)
    assert np.array_equal(given, x.numpy())
    torch.testing.assert_close(torch.from_numpy(ours), model(x))


def test_a_key_that_is_no_number_becomes_text(tmp_path):
    _, native = saved(with_head(lambda self, y: {8: y, (8, 16): -y}), tmp_path)
    assert list(native(images().numpy())) == [8, "(8, 16)"]


def test_a_model_in_16_bits_is_told_what_to_do(tmp_path):
    with pytest.raises(normopt.ExportError, match=r"this one is in bfloat16.*--precision"):
        saved(chain(conv(), BN(8)), tmp_path, dtype="bfloat16")


def test_it_carries_its_labels_and_does_its_preprocessing(tmp_path):
    model = chain(conv(3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    options = {"labels": ["cat", "dog"], "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    _, native = saved(model, tmp_path, save={"embed_preprocessing": True}, **options)
    assert native.labels == ["cat", "dog"] and native.preprocessing["mean"] == [0.4, 0.5, 0.6]
    pixels = torch.randint(256, (3, 12, 12, 3), dtype=torch.uint8)
    x = (pixels / 255 - torch.tensor(options["mean"])) / torch.tensor(options["std"])
    torch.testing.assert_close(torch.from_numpy(native(pixels.numpy())), model(x.permute(0, 3, 1, 2)))


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.4), ("bf16", 0.6)])
def test_a_rounded_file_is_small_and_answers_as_the_module_does(precision, share, tmp_path):
    model = chain(conv(3, 32), BN(32), nn.ReLU(), conv(32, 64), BN(64), nn.ReLU(), conv(64, 16))
    result, native = saved(model, tmp_path, dynamic=SIDES, precision=precision, calibration=[images(8)] * 4)
    assert result.report.files[0].size < share * sum(x.nbytes for x in model.parameters())
    x = torch.randn(3, 3, 9, 17)
    assert torch.equal(torch.from_numpy(native(x.numpy())), result.model(x))
    assert normopt.verify_bundle(tmp_path / "out", model).passed


def test_the_commands_take_it(tmp_path):
    def run(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)))

    file = (out := tmp_path / "out") / "model.normopt"
    assert run("convert", "sample:tiny_resnet", "--format", "native", "--no-tune", "-o", out).exit_code == 0
    assert run("verify", out).exit_code == run("verify", file, "--model", "sample:tiny_resnet").exit_code == 0
    assert run("verify", file, "--model", "sample:tiny_bit").exit_code == 1
    assert "model.normopt" in [row["name"] for row in json.loads(run("bench", out, "--json").stdout)["rows"]]
    (zoo := tmp_path / "zoo.toml").write_text(
        '[[model]]\nname = "sample:tiny_resnet"\ntargets = ["cpu"]\nformats = ["native"]\n'
    )
    assert run("gate", zoo, "--output", tmp_path / "gate").exit_code == 0
    file.write_bytes(file.read_bytes()[:-9])
    assert "truncated" in run("verify", file, "--model", "sample:tiny_resnet").output


def test_a_file_warps_unpools_and_recurs(tmp_path):
    def head(self, y):
        pooled, indices = F.max_pool2d(y, 2, return_indices=True)
        y = F.max_unpool2d(pooled, indices, 2, output_size=y.shape[2:]) + y
        y = F.grid_sample(y, F.affine_grid(y.mean(3)[:, :2, :3].tanh(), y.shape, True), align_corners=True)
        return self.gru(y.mean(2).mT)[0]

    model = with_head(head, gru=nn.GRU(8, 5, batch_first=True))
    result, native = saved(model, tmp_path, dynamic=SIDES)
    for shape in (3, 3, 20, 31), (3, 3, 20, 31), (1, 3, 42, 18):
        assert_right(model, native, *shape)
        with torch.no_grad():
            torch.testing.assert_close(result.model(x := torch.randn(shape)), model(x), rtol=0, atol=2e-5)


def test_a_file_refuses_a_size_at_which_a_mask_takes_another_path(tmp_path):
    model = with_head(lambda _, y: y if (torch.arange(y.shape[2]) < 300).all() else -y)
    _, native = saved(model, tmp_path, dynamic=SIDES)
    assert_right(model, native, 1, 3, 200, 9)
    with pytest.raises(normopt_runtime.Refused, match=r"height=700.* the example's path \(test_native.py"):
        native(np.zeros((1, 3, 700, 9), np.float32))
