import copy
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import BN, chain, conv, images

from normopt.host import autograd


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, mask, x):
        ctx.factor = factor
        return x * factor, x + mask, x.argmax()

    @staticmethod
    def backward(ctx, first, second, index):
        return None, None, first * ctx.factor + second


def tangle(model, x):
    y = model(x)
    y[:, :2].mul_(y[:, 2:4].detach().clone())
    a, _, c = y.chunk(3, 1)
    y = Pair.apply(3.0, torch.ones(()), a)[0].double() * c.mean((0, 1, 2)) + model[0].bias[0]
    return y.square().sum() + y.max()


def hooked(model, x):
    (y := model(x)).register_hook(torch.neg)
    return y.square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        tangle,
        hooked,
        lambda model, x: checkpoint(model, x, use_reentrant=True).square().sum(),
        lambda model, x: checkpoint(model, x, use_reentrant=False).square().sum(),
        lambda model, x: torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum(),
    ],
)
def test_the_gradients_and_buffers_are_the_engines(loss, monkeypatch):
    def gradients():
        model = copy.deepcopy(original)
        loss(model, given := x.clone().requires_grad_()).backward()
        return [given.grad, *(parameter.grad for parameter in model.parameters()), *model.buffers()]

    original, x = chain(conv(), BN(8), nn.GELU(), conv(8, 9)).double().train(), images().double()
    expected = gradients()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    if loss is not hooked:
        monkeypatch.setattr(
            torch.autograd.Variable, "_execution_engine", SimpleNamespace(is_checkpoint_valid=lambda: True)
        )
    with autograd.own_backward():
        torch.testing.assert_close(gradients(), expected)


def test_a_hook_that_a_parameter_already_has_is_called(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    (x := torch.ones(2, requires_grad=True)).register_hook(torch.neg)
    with autograd.own_backward():
        x.square().sum().backward()
    assert x.grad.tolist() == [-2, -2]


def test_the_engine_is_put_back_after_an_error_and_after_threads_that_overlap(monkeypatch):
    def later():
        with autograd.own_backward():
            turn.wait()
            turn.wait()  # by now, the first thread has left
            (x * 3).backward()

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name)
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", engine := SimpleNamespace(run_backward=Mock()))
    task_id, turn, x = torch._C._current_graph_task_id, threading.Barrier(2), torch.ones((), requires_grad=True)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), autograd.own_backward():
            other = pool.submit(later)
            turn.wait()
            raise KeyError
        (x * 5).backward()  # this thread has the engine again
        turn.wait()
    other.result()
    assert x.grad == 3 and engine.run_backward.call_count == 1
    assert torch.autograd.Variable._execution_engine is engine and torch._C._current_graph_task_id is task_id


def test_an_unused_tensor_is_an_error_unless_it_is_allowed():
    x, other = torch.randn(2, 3, requires_grad=True).unbind()
    with autograd.own_backward():
        assert torch.autograd.grad(x.sum(), [other], allow_unused=True) == (None,)
        with pytest.raises(RuntimeError, match="used in the graph"):
            torch.autograd.grad(x.sum(), [other])
