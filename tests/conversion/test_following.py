"""`save` publishes what `result.model` computes at that moment."""

import threading

import pytest
import torch
from torch import nn
from toys import BN, assert_same, chain, conv, images, net

import normopt
from normopt.conversion import pipeline


def build():
    return chain(conv(), BN(8), nn.ReLU(), conv(8, 4))


@pytest.mark.parametrize(
    "edit",
    [lambda m: m[3].bias.data[1].add_(1), lambda m: m[0].weight.mul_(2), lambda m: m[1].running_var.fill_(3)],
    ids=["a layer's own", "folded", "a statistic"],
)
def test_an_edited_weight(edit, tmp_path):
    result = normopt.convert(model := build(), (images(),), tune=False)
    with torch.no_grad():
        edit(model), edit(result.model)
    folder = result.save(tmp_path / "out", ["torchscript"])
    assert_same(model, normopt.load(folder, build), images())
    assert_same(model, torch.jit.load(folder / "model.torchscript.pt"), images())


def test_a_model_that_has_been_trained(tmp_path):
    result = normopt.convert(build().train(), (images(),), train=True)
    result.model(images()).square().mean().backward()
    torch.optim.SGD(result.model.parameters(), 0.1).step()
    loaded = normopt.load(result.save(tmp_path / "out", []), build)
    assert result.model.training
    assert_same(result.model.eval(), loaded, images())


def test_a_setting_that_was_folded(tmp_path):
    gain = [2.0]
    model = net(lambda s, x: s.conv(x) * gain[0], conv=conv())
    result = normopt.convert(model, (images(),), tune=False)
    gain[0] = 3.0
    assert_same(
        model, torch.jit.load(result.save(tmp_path / "out", ["torchscript"]) / "model.torchscript.pt"), images()
    )


def test_another_conversions_weights_are_refused(tmp_path):
    result, other = (normopt.convert(build(), (images(),), tune=False) for _ in range(2))
    result.model.load_state_dict(other.model.state_dict())
    with pytest.raises(normopt.CheckFailed, match="Load the weights into the original"):
        result.save(tmp_path / "out", [])
    assert not list(tmp_path.iterdir())


def test_calls_and_saves_cause_no_new_conversion(tmp_path, monkeypatch):
    result = normopt.convert(build(), (images(),), tune=False)
    monkeypatch.setattr(pipeline, "convert_loaded", None)
    for name in ("first", "second"):
        for _ in range(4):
            result.model(images())
        assert result.save(tmp_path / name, ["torchscript"]).is_dir()


def test_other_threads_get_right_results_meanwhile(tmp_path):
    model = net(lambda s, x, raw=0: s.conv(x) if raw else s.bn(s.conv(x)), conv=conv(), bn=BN(8))
    result, x = normopt.convert(model, (images(),), tune=False), images()
    saving = threading.Thread(target=result.save, args=(tmp_path / "out", []))
    saving.start()
    while saving.is_alive():
        torch.testing.assert_close(result.model(x, raw=1), model(x, raw=1))
    assert (tmp_path / "out/manifest.json").exists()


def test_a_lower_precision_is_judged_again_against_the_changed_model(tmp_path):
    result = normopt.convert(
        model := build(), (images(),), tune=False, precision="int8", calibration=iter([images(48)])
    )
    model[3] = result.model[3] = conv(8, 4)
    loaded, x = normopt.load(result.save(tmp_path / "out", []), build), images()
    torch.testing.assert_close(loaded(x), model(x), rtol=0, atol=0.1)
