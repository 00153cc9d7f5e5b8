"""What is read from a function must not depend on how this version of Python has compiled it."""

import functools

import pytest
from torch import nn
from toys import conv

from normopt.errors import InputError
from normopt.graph import bytecode, code, reach
from normopt.graph.modules import duplicate
from normopt.models.outputs import _calls


def compiled(source):
    exec(source, scope := {})
    return scope["f"]


def test_two_variables_in_a_row_are_two_instructions():
    steps = bytecode.instructions(compiled("def f(a, b): return g(a, b.c)").__code__)
    assert [(x.argval, bytecode.start(x)) for x in steps if x.opname == "LOAD_FAST"] == [("a", (1, 22)), ("b", (1, 25))]


def test_an_unknown_instruction_is_refused(monkeypatch):
    monkeypatch.setattr(bytecode, "_KNOWN", bytecode._KNOWN - {"DELETE_SUBSCR"})
    with pytest.raises(InputError, match=r"DELETE_SUBSCR.*Use Python 3\.11 to"):
        reach.in_function(compiled("def f(unread): del unread[0]"))


def test_a_view_beside_another_variable_is_near_its_write():
    function = compiled("def f(a, y):\n    z = g(a, y.flatten(1))\n    y[0] = 1")
    assert "flatten" in reach.in_function(function).near_writes


class Base(nn.Module):
    width: int

    def forward_features(self, x):
        return x


class Embedder(Base):
    def embed(self, x):
        return super().forward_features(x)


def test_methods():
    assert list(code.methods(Embedder())) == ["forward_features", "embed"]
    assert code.entry_methods(Embedder()) == ["forward_features", "embed"]


@pytest.mark.parametrize("returned", ["None", "0", "True", "self"])
def test_a_constant_is_no_answer(returned):
    assert not code.answers(compiled(f"def f(self, x): return {returned}"))
    assert code.answers(compiled(f"def f(self, x): return x, {returned}"))


@pytest.mark.parametrize(
    ("body", "calls"),
    [
        ("self(x)", True),
        ("g(x, self(x))", True),
        ("g(x, self.forward(x))", True),
        ("[self(t) for t in x]", True),
        ("[" + ", ".join(f"x.a{n}" for n in range(300)) + ", self.forward(x)]", True),
        ("x(self, x)", False),
    ],
    ids=lambda x: str(x)[:30],
)
def test_a_call_of_forward(body, calls):
    assert _calls(compiled(f"def f(self, x): return {body}"), "forward") == calls


def test_a_copys_functions_close_over_the_copy():
    model = conv()
    model.function = function = lambda: model
    model.more = {"pair": (1, function)}, [function], functools.partial(function)
    twin = duplicate(model)
    assert all(f() is twin for f in (twin.function, twin.more[0]["pair"][1], twin.more[1][0], twin.more[2]))
    assert all(f() is model for f in (model.function, model.more[0]["pair"][1], model.more[1][0], model.more[2]))
