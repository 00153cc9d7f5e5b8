"""Wherever a model's code keeps a setting, a change shows at the next call: if folded, choosing a path, or planned."""

import array
import collections
import contextvars
import copy
import enum
import functools
import os
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from toys import BN, assert_same, conv, images, matched, needs_kernels, net, reasons

import normopt
from normopt.guards.entries import guards_in

NUMBER = 2.0


def _namespace(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __file__=__file__)
    return module


class Slotted:
    __slots__ = ("value",)


class Mode(enum.Enum):
    LOW, HIGH = 2.0, 3.0


def _in(holder, key):
    return lambda: holder[key], lambda x: holder.__setitem__(key, x)


def _on(holder, read=lambda holder: holder.value):
    holder.value = 2.0
    return lambda: read(holder), lambda x: setattr(holder, "value", x)


def _cell():
    value = 2.0

    def write(x):
        nonlocal value
        value = x

    return lambda: value, write


def _deep():
    tail = head = types.SimpleNamespace()
    for _ in range(12):
        head = types.SimpleNamespace(inner=[{"next": head}])

    def read():
        found = head
        while hasattr(found, "inner"):
            found = found.inner[0]["next"]
        return found.value

    return read, _on(tail)[1]


def _default():
    def read(value=2.0):
        return value

    return read, lambda x: setattr(read, "__defaults__", (x,))


def _singleton():
    settings = functools.cache(lambda: types.SimpleNamespace(value=2.0))
    return lambda: settings().value, lambda x: setattr(settings(), "value", x)


def _variable():
    variable = contextvars.ContextVar("gain", default=2.0)
    return lambda: variable.get(), variable.set


def _imported(patch):
    patch.setitem(sys.modules, "some_settings", settings := _namespace("some_settings"))

    def read():
        import some_settings

        return some_settings.value

    return read, _on(settings)[1]


def _environment(patch):
    patch.setenv("SOME_GAIN", "2")
    prefix = "SOME"
    return lambda: float(os.getenv(f"{prefix}_GAIN")), lambda x: patch.setenv("SOME_GAIN", str(x))


def _weak():
    holder = type("Holder", (), {})()
    reference = weakref.ref(holder)
    return lambda: reference().value, _on(holder)[1]


def _patched_method(patch):
    kind = type("Helper", (), {"gain": lambda self: 2.0})
    helper = kind()
    return lambda: helper.gain(), lambda x: setattr(kind, "gain", lambda self: x + 0)


def _inherited():
    base = type("Base", (), {"value": 2.0})
    holder = (kind := type("Derived", (base,), {}))()
    return lambda: holder.value, lambda x: setattr(kind, "value", x)


def _tensor():
    table = torch.full((40_000,), 2.0)
    return lambda: float(table[7]), lambda x: table.data.__setitem__(7, x)


def _iterator():
    numbers = iter([2.0] * 10_000 + [3.0] * 99)
    return lambda: next(numbers), lambda _: numbers.__setstate__(10_000)


def _local():
    return _on(threading.local())


# Each makes a function that reads 2.0 from somewhere, and one that writes there.
PLACES = {
    "global": lambda patch: (lambda: NUMBER, lambda x: patch.setitem(globals(), "NUMBER", x)),
    "class": lambda _: _on(type("Settings", (), {})),
    "inherited": lambda _: _inherited(),
    "computed name": lambda _: _on(type("Settings", (), {}), lambda holder, part="val": getattr(holder, part + "ue")),
    "python module": lambda _: _on(_namespace("settings")),
    "import": _imported,
    "environment": _environment,
    "slots": lambda _: _on(Slotted()),
    "function attribute": lambda _: _on(lambda: None),
    "other module": lambda _: _on(nn.Identity()),
    "closure": lambda _: _cell(),
    "default": lambda _: _default(),
    "deep": lambda _: _deep(),
    "deque": lambda _: _in(collections.deque([2.0]), 0),
    "user dict": lambda _: _in(collections.UserDict({(1, 2): 2.0}), (1, 2)),
    "array": lambda _: _in(array.array("d", [2.0]), 0),
    "numpy": lambda _: (lambda values: (lambda: float(values[77]), _in(values, 77)[1]))(np.full(5000, 2.0)),
    "tensor": lambda _: _tensor(),
    "singleton": lambda _: _singleton(),
    "context variable": lambda _: _variable(),
    "weak reference": lambda _: _weak(),
    "method": _patched_method,
    "thread local": lambda _: _local(),
    "iterator": lambda _: _iterator(),
}  # fmt: skip

USES = {
    "folded": lambda read: lambda s, x: s.conv(x) * read(),
    "path": lambda read: lambda s, x: s.conv(x) if read() > 2 else s.bn(s.conv(x)),
    "planned": lambda read: lambda s, x: s.bn(s.conv(x)).tanh() ** 2 * read(),
}
UNSEEN = ("thread local", "iterator")


@needs_kernels
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("place", PLACES)
@torch.no_grad()
def test_a_setting_that_changes_after_the_warm_up(place, use, monkeypatch, went_back):
    read, write = PLACES[place](monkeypatch)
    model = net(USES[use](read), conv=conv(), bn=BN(8))
    module = normopt.convert(model, (images(),), tune=False).model
    for _ in range(4):
        assert_same(model, module, images())
    assert not went_back() and bool(guards_in(module)[0].replayer.refusal(module)) == (place in UNSEEN)
    write(3.0)
    assert read() == 3.0
    assert_same(model, module, images())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_path_that_the_gradient_mode_chooses(mode):
    def forward(self, x):
        return self.conv(x) if torch.is_grad_enabled() or torch.is_inference_mode_enabled() else self.bn(self.conv(x))

    model, x = net(forward, conv=conv(), bn=BN(8)), images()
    module = normopt.convert(model, (x,), tune=False).model
    with mode():
        torch.testing.assert_close(module(x), model(x))


def test_a_childs_attribute_that_its_parent_has_folded():
    model = net(lambda s, x: s.conv(x) * s.head.gain, conv=conv(), head=nn.Tanh())
    model.head.gain = 2.0
    result = normopt.convert(model, (images(),), tune=False)
    assert any(step.matches for step in result.report.passes if step.name == "fold-scales")
    model.head.gain = result.model.head.gain = 3.0
    assert_same(model, result.model, images())


@pytest.mark.parametrize(
    ("first", "second"),
    [(False, 0), (1, 1.0), (0.0, -0.0), (Mode.LOW, Mode.HIGH), (np.zeros(99), np.arange(99.0)),
     (torch.relu, torch.tanh), ([[[[[[1]]]]]], [[[[[[2]]]]]]), ({1: 0}, {True: 0})],
)  # fmt: skip
def test_two_arguments_that_only_look_alike(first, second):
    model = net(lambda s, x, option: s.bn(s.conv(x)) if repr(option) == text else s.conv(x), conv=conv(), bn=BN(8))
    text, x = repr(first), images()
    module = normopt.convert(model, (x, first), tune=False).model
    for option in [first] * 4 + [second] * 4:
        with torch.no_grad():
            torch.testing.assert_close(module(x, option), model(x, option), rtol=1e-4, atol=1e-4)


def test_one_tensor_given_twice_is_another_signature():
    model = net(lambda s, x, y: s.conv(x) if x is y else s.bn(s.conv(x)), conv=conv(), bn=BN(8))
    module, x = normopt.convert(model, (images(), images()), tune=False).model, images()
    with torch.no_grad():
        torch.testing.assert_close(module(x, x), model(x, x))


def test_signatures_that_never_come_again_are_forgotten():
    model, x = net(lambda s, x, t=0.0: s.bn(s.conv(x)) + t, conv=conv(), bn=BN(8)), images(1, 4)
    module = normopt.convert(model, (x,), tune=False).model
    for t in range(1200):
        module(x, float(t))
    [guard] = guards_in(module)
    assert len(guard._met) <= 256 and len(guard._routes) < 40


def test_code_that_reads_the_clock_keeps_its_layers_and_its_blocks_are_folded():
    start = time.time()
    block = net(lambda s, x: s.bn(s.conv(x)), conv=conv(8, 8), bn=BN(8))
    model = net(
        lambda s, x: s.block(s.bn(s.conv(x)) if time.time() >= start else s.conv(x)), conv=conv(), bn=BN(8), block=block
    )
    result = normopt.convert(model, (images(),), tune=False)
    assert matched(result, "fold-bn") == ["block.bn"] and "calls time()" in reasons(result, "fold-bn")


def test_a_forward_that_counts_its_calls_in_a_global_goes_on_counting():
    calls = [0]

    def forward(self, x):
        calls[0] += 1
        return self.conv(x) * 2

    module = normopt.convert(net(forward, conv=conv()), (images(),), tune=False).model
    calls[0] = 0
    for _ in range(5):
        module(images())
    assert calls == [5]


def test_a_large_weight_that_forward_writes_to_is_put_back_after_a_check():
    model = net(
        lambda s, x: s.conv(x) + s.table.data.add_(1)[0, 0], conv=conv(), table=nn.Parameter(torch.zeros(200, 200))
    )
    normopt.verify(copy.deepcopy(model), model, (images(),))
    assert not model.table.any()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("place", ["environment", "python module"])
@torch.no_grad()
def test_a_setting_that_was_not_there_at_first(place, use, monkeypatch):
    settings = _namespace("settings")
    reads = {
        "environment": lambda: float(os.getenv("SOME_GAIN", "2")),
        "python module": lambda: getattr(settings, "gain", 2.0),
    }
    model = net(USES[use](reads[place]), conv=conv(), bn=BN(8))
    module = normopt.convert(model, (images(),), tune=False).model
    for _ in range(4):
        module(images())
    monkeypatch.setenv("SOME_GAIN", "3") if place == "environment" else setattr(settings, "gain", 3.0)
    assert_same(model, module, images())
