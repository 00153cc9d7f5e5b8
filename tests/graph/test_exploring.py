"""Exploring a model on zeros finds what exploring it on real values does."""

import contextlib

import pytest
import timm
import torch
from torch import nn
from toys import conv, images, net

from normopt.graph import exploring
from normopt.graph.exploring import explore
from normopt.graph.shapes import other_resolution
from normopt.graph.sketch import Sketch


def findings(model, x):
    workload, ran, traces = explore(model, (x,))
    return (
        [[x.shape for x in inputs or ()] for inputs in (workload.other_batch, workload.other_resolution)],
        (list(workload.entry_points), workload.evolving, workload.unguardable),
        {module: (set(own.codes), own.names, own.impure) for module, own in ran.items()},
        [
            [(op.slot, [(v.shape, v.dtype, v.contiguous, v.channels_last) for v in op.outputs]) for op in trace.ops]
            for trace in traces or ()
        ],
    )


def averaging(s, x):
    y = s.conv(x)
    s.mean.data.lerp_(y.mean(), 0.1)
    return y - s.mean


def looping(s, x):
    y = s.conv(x)
    while y.abs().max() < 100:  # for ever, on zeros
        y = y * 2
    return y


def forgiving(s, x):
    y = s.conv(x)
    with contextlib.suppress(BaseException):
        y = y.relu() if y.any() else y
    return y


def gated(s, x):
    """A constant with the layout of an activation, whose value chooses the code."""
    y = s.fc(x.mean((2, 3)))
    return s.act(y) if s.fc(s.key).any() else y


MODELS = {
    **{name: lambda name=name: timm.create_model(name) for name in ("test_resnet", "test_nfnet", "test_vit")},
    "channels_last": lambda: timm.create_model("test_efficientnet").to(memory_format=torch.channels_last),
    "averaging": lambda: net(averaging, conv=conv(), mean=nn.Buffer(torch.zeros(()))),
    "looping": lambda: net(looping, conv=conv()),
    "forgiving": lambda: net(forgiving, conv=conv()),
    "gated": lambda: net(gated, fc=nn.Linear(3, 4), act=nn.ReLU(), key=nn.Buffer(torch.ones(2, 3))),
    "attention": lambda: nn.Sequential(
        nn.AdaptiveAvgPool2d(4), nn.Flatten(2), nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    ),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_the_findings_are_those_of_real_runs(build, monkeypatch):
    model, x = build().eval(), images(size=160)
    sketched = findings(model, x)
    monkeypatch.setattr(exploring, "Sketch", lambda trusted: Sketch())
    assert findings(model, x) == sketched


def test_a_plain_network_convolves_nothing():
    with torch.profiler.profile(record_shapes=True) as profile:
        explore(timm.create_model("test_resnet").eval(), (images(size=32),))
    batches = {event.input_shapes[0][0] for event in profile.events() if event.name == "aten::conv2d"}
    assert batches == {0}


def test_a_hook_never_sees_zeros():
    model, seen = nn.Sequential(conv()), []
    model[0].register_forward_hook(lambda module, x, y: seen.append(bool(y.any())))
    explore(model, (images(),))
    assert seen and all(seen)


def test_the_second_resolution_of_a_large_input_is_a_smaller_one():
    def takes(inputs):
        return inputs[0].shape[-1] % 32 == 0

    found = [other_resolution((torch.zeros(1, 1, *sizes),), takes)[0].shape[2:] for sizes in [(32, 160, 160), (96, 96)]]
    assert found == [(64, 64, 64), (128, 128)]
