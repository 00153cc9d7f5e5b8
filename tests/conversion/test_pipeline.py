import copy
import pickle
from dataclasses import dataclass

import pytest
import timm
import torch
import torchvision
from normopt.sample_models import SAMPLES as SAMPLES_BY_NAME
from torch import nn
from toys import BN, assert_same, bn_left, chain, conv, converted, images, matched, net, randomise, reasons, sample

import normopt
from normopt.models.loading import load_model
from normopt.passes import PASSES, StdConvSplit

SAMPLES = ["resnet", "nfnet", "bit", "densenet"]


@pytest.mark.parametrize("name", SAMPLES)
def test_the_result_is_an_ordinary_module_and_the_original_is_untouched(name):
    model, x = sample(name).train(), images(size=32)
    state, structure, random_state = copy.deepcopy(model.state_dict()), repr(model), torch.get_rng_state()
    result = normopt.convert(model, (x,))
    assert torch.equal(random_state, torch.get_rng_state())
    assert model.training and repr(model) == structure and all(p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert type(result.model) is type(model) and not result.model.training
    model.eval()
    for twin in (result.model, copy.deepcopy(result.model), pickle.loads(pickle.dumps(result.model))):
        assert_same(model, twin, images(3, 45))
    features = result.model.forward_features(x)
    torch.testing.assert_close(features.view(2, -1), model.forward_features(x).view(2, -1), rtol=1e-4, atol=1e-4)


def test_conversion_works_under_inference_mode():
    model = sample("densenet")
    with torch.inference_mode():
        result = normopt.convert(model, (images(size=32),))
    assert bn_left(result) == 6
    assert_same(model, result.model, images(3, 32))


def test_a_wrong_pass_is_named_with_the_module_and_the_way_out(wrong_fold):
    with pytest.raises(normopt.CheckFailed, match=r"--skip fold-bn or --exclude 'layer1.0.conv1'") as caught:
        normopt.convert(sample("resnet"), (images(size=32),))
    verdict = caught.value.report.verdict
    assert (verdict.culprit, verdict.culprit_pass) == ("layer1.0.conv1", "fold-bn")
    assert normopt.convert(sample("resnet"), (images(size=32),), skip=["fold-bn"]).report.passed


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_a_wrong_pass_is_caught_behind_the_zero_gains_of_a_fresh_model(wrong_fold, target):
    with pytest.raises(normopt.CheckFailed, match=r"the outputs agree, but layer1.0"):
        normopt.convert(SAMPLES_BY_NAME["tiny_resnet"]().eval(), (images(size=32),), target)


def test_exclude_keeps_a_block_as_it_is():
    result = converted(sample("resnet"), "cpu", images(size=32), exclude=["layer1"])
    assert repr(result.model.layer1) == repr(sample("resnet").layer1)
    assert bn_left(result) == 3 and "--exclude" in reasons(result, "fold-bn")
    with pytest.raises(normopt.InputError, match="Did you mean 'layer1'"):
        normopt.convert(sample("resnet"), (images(size=32),), exclude=["layr1"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dtype_folds_in_full_precision_and_then_casts(dtype):
    model = sample("resnet")
    result = normopt.convert(model, (images(size=32),), dtype=dtype)
    assert {p.dtype for p in result.model.parameters()} == {getattr(torch, dtype)}
    folded = normopt.convert(model, (images(size=32),), "onnx").model.to(getattr(torch, dtype))
    torch.testing.assert_close(result.model.state_dict(), folded.state_dict(), rtol=0, atol=0)


@dataclass
class Pair:
    left: torch.Tensor
    right: dict


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = chain(conv(), BN(8)), chain(nn.Linear(5, 8), nn.BatchNorm1d(8))

    def forward(self, image, vector, scale):
        return Pair(self.a(image), {"sum": self.a(image).mean((2, 3)) + self.b(vector) * scale, "none": None})


def test_several_inputs_and_a_dataclass_output_go_through_every_step(tmp_path):
    model = TwoInputs().eval()
    result = normopt.convert(model, (images(), torch.randn(2, 5), 2.0))
    assert bn_left(result) == 0
    result.save(tmp_path / "b", ["onnx", "pt2", "torchscript"])
    assert all(file.dynamic_batch for file in result.report.files)
    inputs = images(3), torch.randn(3, 5), 3.0
    output = normopt.load(tmp_path / "b", model=TwoInputs)(*inputs)
    assert isinstance(output, Pair)
    torch.testing.assert_close(output.right["sum"], model(*inputs).right["sum"])


def test_features_only():
    loaded = load_model("test_resnet", random_weights=True, arguments={"features_only": True})
    assert bn_left(converted(loaded.module, "cpu", images(size=32))) == 0


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lraspp_mobilenet_v3_large", {}),
        ("fasterrcnn_mobilenet_v3_large_320_fpn", {"min_size": 64, "max_size": 64, "num_classes": 4}),
    ],
)
def test_segmentation_and_detection_models_convert_as_modules(name, arguments):
    loaded = load_model(f"torchvision:{name}", random_weights=True, arguments=arguments, input_shapes=[(1, 3, 64, 64)])
    result = normopt.convert(loaded.module, loaded.example, "onnx")
    assert result.report.calls_before["batch_norm"] > 40 and bn_left(result) == 0
    assert isinstance(result.model, torchvision.models.get_model_builder(name).__annotations__["return"])


def test_a_model_that_needs_positive_inputs_is_probed_with_them():
    model = net(lambda self, x: self.bn(self.conv(x.log())), conv=conv(), bn=BN(8))
    assert bn_left(normopt.convert(model, (torch.rand(2, 3, 8, 8) + 0.1,))) == 0


@pytest.mark.parametrize("name", ["nfnet", "resnet"])
def test_train_keeps_the_keys_and_checks_the_gradients(name):
    model = sample(name).train()
    result = normopt.convert(model, (images(size=32),), train=True)
    assert result.model.training and list(result.model.state_dict()) == list(model.state_dict())
    assert matched(result, "channels-last")
    compared = {output.name for output in result.report.verdict.outputs}
    assert {f"gradient of {name}" for name, _ in model.named_parameters()} <= compared


def test_train_catches_a_rewrite_that_only_breaks_gradients(monkeypatch):
    class Detached(StdConvSplit.layer):
        def standardize(self, gain):
            return super().standardize(gain).detach() + self.weight - self.weight.detach()

    monkeypatch.setattr(PASSES["stdconv-split"], "layer", Detached)
    model = randomise(nn.Sequential(timm.layers.StdConv2d(3, 8, 3), nn.Dropout()))
    assert normopt.convert(model, (images(),), recipe="stdconv-split").report.passed
    with pytest.raises(normopt.CheckFailed, match=r"gradient of 0.weight"):
        normopt.convert(model, (images(),), recipe="stdconv-split", train=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "tup"}, "Did you mean 'tpu'"),
        ({"recipe": "fold-bn", "train": True}, "only suits inference"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"inputs": ()}, "at least one tensor"),
        ({"inputs": (torch.zeros(2, 5, 8, 8),)}, "fails on an input of shape 2,5,8,8"),
        ({"model": "resnet18"}, "must be a torch.nn.Module"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(normopt.InputError, match=message):
        normopt.convert(**{"model": chain(conv(), BN(8)), "inputs": (images(),), **options})


def cond(y):
    return torch.cond(y.mean() > 0, lambda t: t.sin(), lambda t: t.cos(), (y,))


def while_loop(y):
    return torch.while_loop(lambda n, t: n < 3, lambda n, t: (n + 1, t.sin()), (torch.tensor(0), y))[1]


class Steered(nn.Module):
    def __init__(self, steer):
        super().__init__()
        self.body, self.steer = chain(conv(), BN(8)), steer

    def forward(self, x):
        return self.steer(self.body(x))


@pytest.mark.parametrize("steer", [cond, while_loop])
def test_a_control_flow_operator_is_named_in_the_refusal(steer):
    with pytest.raises(normopt.InputError, match=f"torch's `{steer.__name__}` operator.*Python `if` or loop"):
        normopt.convert(Steered(steer).eval(), (images(),), tune=True)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = chain(conv(), BN(8))

    def encode(self, image, *, mask, gain=1.0):
        return self.body(image) * mask[:, None] * gain


def test_another_method_with_keyword_inputs_goes_through_every_step(tmp_path):
    model, mask = Encoder().eval(), torch.randint(2, (2, 12, 12))
    result = normopt.convert(model, (images(),), kwargs={"mask": mask, "gain": 2.0}, method="encode")
    result.save(tmp_path, ["onnx", "pt2", "torchscript"])
    assert bn_left(result) == 0 and all(file.dynamic_batch for file in result.report.files)
    assert normopt.verify_bundle(tmp_path, Encoder).passed
    x, mask = images(3, 9), torch.randint(2, (3, 9, 9))
    torch.testing.assert_close(normopt.load(tmp_path, lambda: model).encode(x, mask=mask), model.encode(x, mask=mask))
    with pytest.raises(normopt.InputError, match="Did you mean 'encode'"):
        normopt.convert(model, (images(),), method="encod")


@pytest.mark.parametrize("by_its_own_method", [False, True])
def test_a_layer_that_training_would_thaw_is_named(by_its_own_method):
    class Frozen(torch.nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(mode and not by_its_own_method)

    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), Frozen(4).eval())
    notices = normopt.convert(model, (torch.randn(2, 3, 4, 4),), train=True).report.notices
    assert any(notice.startswith("1 is in eval mode") for notice in notices) != by_its_own_method
