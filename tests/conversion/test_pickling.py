"""A pickle holds the original and a recipe."""

import io
import pickle
import pickletools

import pytest
import torch
from replay.planning import plans_of
from torch import nn
from toys import BN, assert_same, chain, conv, images, needs_kernels, randomise, sample

import normopt
from normopt.conversion import pickling
from normopt.guards.entries import guards_in


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.gain = conv(), BN(8), 2.0

    def forward(self, x, raw=0, name=""):
        return self.conv(x) if raw else self.bn(self.conv(x)).relu() * self.gain


def again(x):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("name", ["nfnet", "densenet"])
@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"precision": "bf16"}], ids=str)
def test_it_names_no_layer_and_no_guard_and_gives_the_same_numbers(name, options):
    module = normopt.convert(sample(name), (images(size=32),), tune=False, **options).model
    named = {text for _, text, _ in pickletools.genops(pickle.dumps(module)) if str(text).startswith("normopt")}
    assert named == {"normopt.conversion.pickling"}
    twin, x = again(module), images(size=32).to(next(module.parameters()).dtype)
    torch.testing.assert_close(twin.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert torch.equal(twin(x), module(x))


@needs_kernels
def test_it_comes_back_with_guards_and_gets_plans():
    model, x = randomise(Net()), images()
    twin = again(normopt.convert(model, (x,), tune=False).model)
    for _ in range(3):
        twin(x)
    assert plans_of(guards_in(twin)[0].replayer) and type(twin.bn) is not BN
    torch.testing.assert_close(twin(x, raw=1), model(x, raw=1))


def test_it_holds_nothing_of_the_example():
    x = images()
    stored = pickle.dumps(normopt.convert(randomise(Net()), (x, 0, "private scan.dcm"), tune=False).model)
    assert b"private" not in stored and x[0, 0, 0].numpy().tobytes() not in stored


def test_changes_and_another_conversions_weights_are_kept():
    model, other = randomise(Net()), randomise(Net())
    module = normopt.convert(model, (images(),), tune=False).model
    for each in (model, module):
        each.bn.running_mean.add_(1)
    assert_same(model, again(module), images())
    module = normopt.convert(model, (images(),), tune=False).model
    module.load_state_dict(normopt.convert(other, (images(),), tune=False).model.state_dict())
    assert_same(other, again(again(module)), images())


def test_an_optimiser_in_the_same_pickle_still_trains_it():
    module = normopt.convert(chain(conv(), BN(8), nn.ReLU(), conv(8, 8)).train(), (images(),), train=True).model
    twin, optimiser = again((module, torch.optim.SGD(module.parameters(), 0.1)))
    assert twin.training and guards_in(twin)
    twin(images()).sum().backward()
    optimiser.step()
    assert not any(map(torch.equal, twin[3].parameters(), module[3].parameters()))


def test_it_stays_the_original_if_it_cannot_be_converted_again(monkeypatch, caplog):
    model = randomise(Net())
    stored = pickle.dumps(normopt.convert(model, (images(),), tune=False).model)
    monkeypatch.setattr(pickling, "Checks", None)
    twin = pickle.loads(stored)
    assert type(twin.bn) is BN and "converting it again fails" in caplog.text
    assert_same(model, twin, images())


@pytest.mark.parametrize("precision", [None, "int8"])
def test_layers_that_were_put_in_since_stay_as_they_are(precision):
    options = {"precision": precision, "calibration": [images(48)]} if precision else {}
    module = normopt.convert(chain(conv(), BN(8), nn.ReLU(), conv(8, 8)), (images(),), tune=False, **options).model
    module[3] = chain(conv(8, 8), BN(8)) if precision is None else conv(8, 8)
    twin, x = again(module), images()
    torch.testing.assert_close(twin(x), module(x), rtol=0, atol=0.05)
    assert repr(twin[3]) == repr(module[3]) and all(weight.requires_grad for weight in twin[3].parameters())


def test_a_method_and_a_part_that_refers_to_its_model():
    model, x = nn.Sequential(randomise(Net())).eval(), images()
    module = normopt.convert(model, (x,), tune=False).model
    assert_same(model, again(module.forward), x)
    vars(module[0])["owner"] = module
    assert_same(model[0], again(module[0]), x)
