import pytest
import timm
import torch
from torch import nn
from toys import images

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
    monkeypatch.setattr("normopt.models.examples.memory", lambda: 2**28)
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
