import json
import sys

import pytest
import timm
import torch
from torch import nn
from toys import images

import normopt
from normopt import InputError
from normopt.models.loading import load_model
from normopt.models.seeding import seed_weights


@pytest.mark.parametrize(
    ("spec", "arguments", "shape"),
    [
        ("test_resnet", {}, (2, 3, 160, 160)),
        ("test_vit", {"img_size": 32, "in_chans": 1}, (2, 1, 32, 32)),
        ("TorchVision:SqueezeNet1_1", {}, (2, 3, 224, 224)),
        ("sample:tiny_bit", {}, (2, 3, 32, 32)),
    ],
)
def test_the_input_size_comes_from_the_config(spec, arguments, shape):
    assert load_model(spec, random_weights=True, arguments=arguments).example[0].shape == shape


@pytest.mark.parametrize(
    "spec", ["test_resnet", "test_nfnet", "test_efficientnet", "test_convnext", "sample:tiny_nfnet"]
)
def test_seeded_weights_hide_nothing(spec):
    model, twin = (load_model(spec, random_weights=True, input_shapes=[(2, 3, 64, 64)]).module for _ in range(2))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    x, sizes = images(size=64), []
    for layer in (m for m in twin.modules() if isinstance(m, nn.Conv2d | nn.Linear)):
        layer.register_forward_hook(lambda m, i, y: sizes.append(float(y.square().mean().sqrt())))
    with torch.no_grad():
        before = twin(x)
        assert min(sizes) > 0.05 and max(sizes) < 20
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                assert tensor.numel() == 1 or tensor.std() > 0, name
                saved = tensor.clone()
                tensor.add_(torch.rand_like(tensor))
                assert (model(x) - before).abs().max() > 1e-4, name
                tensor.copy_(saved)


def test_a_failed_download_is_an_error(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", offline)
    with pytest.raises(InputError, match=r"published weights.*no route.*--random-weights"):
        load_model("test_resnet")


def test_a_timm_folder_is_stored_as_its_architecture(tmp_path):
    model = timm.create_model("test_resnet", num_classes=7)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    loaded = load_model(f"local-dir:{tmp_path}")
    assert (loaded.source.name, loaded.source.arguments["num_classes"]) == ("test_resnet", 7)
    assert torch.equal(loaded.module.fc.weight, model.fc.weight)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("nfnet_fo", {}, "Did you mean 'nfnet_f"),
        ("resnet50.a1_in1", {}, "Did you mean 'resnet50.a1_in1k'"),
        ("torchvision:resnet5", {}, "Did you mean 'resnet50'"),
        ("torchvison:resnet50", {}, "Did you mean 'torchvision'"),
        ("sample:tiny_nfet", {}, "Did you mean 'tiny_nfnet'"),
        ("torchvision:resnet50.IMAGENET1K_V3", {}, "Choose from: DEFAULT, IMAGENET1K_V1, IMAGENET1K_V2"),
        ("microsoft/resnet-50", {}, "Did you mean 'transformers:microsoft/resnet-50'"),
        ("timm/resnet18.a1_in1k", {}, "Did you mean 'hf-hub:timm/resnet18.a1_in1k'"),
        ("transformer:microsoft/resnet-50", {}, "Did you mean 'transformers'"),
        ("alexnet", {}, "torchvision:alexnet"),
        ("absent.py:build", {}, "no file"),
        ("torch.nn:Lineer", {}, "Did you mean 'Linear'"),
        ("builtins:dict", {}, "must return a torch.nn.Module"),
        ("sample:tiny_bit", {"arguments": {"depth": 3}}, "depth"),
        ("test_resnet", {"arguments": {"checkpoint_path": "x"}}, "not allowed"),
        ("sample:tiny_bit", {"input_shapes": [(64, 3, 10**5, 10**5)]}, "GiB"),
        ("sample:tiny_bit", {"input_shapes": [(10**12, 3, 10**12, 2)]}, "GiB"),
        ("sample:tiny_bit", {"checkpoint": "x", "random_weights": True}, "exclude each other"),
    ],
)
def test_errors(spec, options, message):
    with pytest.raises(InputError, match=message):
        load_model(spec, **options)


def test_a_shape_is_judged_by_the_activations_that_it_leads_to(monkeypatch):
    monkeypatch.setattr("normopt.models.memory.memory", lambda: 2**28)
    with pytest.raises(InputError, match="GiB"):
        load_model(
            "torch.nn:Conv2d",
            arguments={"in_channels": 3, "out_channels": 64, "kernel_size": 1},
            input_shapes=[(1, 3, 1000, 1000)],
        )


def test_seeded_weights_stay_calm_where_a_norm_follows_an_average():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch = nn.Sequential(
                nn.Conv2d(16, 16, 1),
                nn.AdaptiveAvgPool2d(1),
                nn.BatchNorm2d(16),
                nn.Conv2d(16, 16, 1),
            )

        def forward(self, x):
            return x + self.branch(x)

    model = nn.Sequential(*(Block() for _ in range(80))).eval()
    seed_weights(model, (torch.randn(2, 16, 64, 64),))
    assert model(torch.randn(2, 16, 64, 64)).std() < 10


def test_weights_seeded_on_maps_of_one_pixel_survive_a_larger_image():
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(8, 8, 5, padding=2), nn.BatchNorm2d(8))]
    model = nn.Sequential(*layers).eval()
    seed_weights(model, (torch.randn(2, 8, 1, 1),))
    assert model(torch.randn(2, 8, 6, 6)).std() < 10


def test_seeded_weights_do_not_amplify_rounding():
    model = load_model("efficientvim_m1", random_weights=True, input_shapes=[(2, 3, 64, 64)]).module
    x = images(size=64)
    with torch.no_grad():
        rounded, exact = model(x), model.double()(x.double())
    assert (rounded - exact).abs().max() < 7e-6 * exact.abs().max()


def test_a_missing_transformers_is_named_with_the_way_to_get_it(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'transformers>=" in cli("inspect transformers:microsoft/resnet-50", 3).output


def test_timms_test_size_is_told_and_brings_its_crop():
    usual = load_model("resnet10t.c3_in1k", random_weights=True)
    assert usual.preprocessing.input_size == (3, 176, 176)
    assert "--input-shape 2,3,224,224" in usual.notices[0] and "0.95" in usual.notices[0]
    tested = load_model("resnet10t.c3_in1k", random_weights=True, input_shapes=[(1, 3, 224, 224)])
    assert (tested.preprocessing.input_size, tested.preprocessing.crop_pct) == ((3, 224, 224), 0.95)
    assert usual.preprocessing.crop_pct != 0.95 and not tested.notices
    assert not load_model("test_vit", random_weights=True).notices


def test_the_manifest_has_the_size_that_was_converted(cli, tmp_path):
    cli("convert sample:tiny_resnet --input-shape 1,3,40,48 --recipe fold-bn --format torchscript -o named")
    result = normopt.convert(timm.create_model("test_resnet").eval(), images(size=40), recipe="fold-bn")
    result.save(tmp_path / "passed", [])
    for folder, size in (("named", [3, 40, 48]), ("passed", [3, 40, 40])):
        assert json.loads((tmp_path / folder / "manifest.json").read_text())["preprocessing"]["input_size"] == size


def test_labels_are_given_only_where_they_are_known(tmp_path):
    def labels(spec, **options):
        return load_model(spec, input_shapes=[(1, 3, 32, 32)], **options).labels

    assert labels("test_resnet", random_weights=True)[1].startswith("goldfish")
    assert labels("torchvision:squeezenet1_1", random_weights=True)[1] == "goldfish"
    assert labels("torchvision:squeezenet1_1", random_weights=True, arguments={"num_classes": 3}) is None
    assert labels("test_resnet", random_weights=True, arguments={"features_only": True}) is None
    assert labels("test_resnet", random_weights=True, method="forward_features") is None
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "mine.pt")
    assert labels("test_resnet", checkpoint=tmp_path / "mine.pt") is None
    model = timm.create_model("test_resnet", num_classes=2)
    timm.models.save_for_hf(model, tmp_path, {"label_names": ["cat", "dog"]}, safe_serialization=True)
    assert labels(f"local-dir:{tmp_path}") == ["cat", "dog"]
