import pytest
import torch
from ops.operations import every_operation, on, sample
from ops.oracle import assert_same, channels_last
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from normopt import ops


@every_operation
@pytest.mark.filterwarnings("ignore:Input #0 requires gradient and is not a double")
def test_kernels_agree_with_finite_differences(operation):
    with ops.use_backend("native"):
        x = torch.randn(2, 6, 2, 2, requires_grad=True)
        assert torch.autograd.gradcheck(operation, x, eps=2e-3, atol=1e-3, rtol=1e-2)


@every_operation
def test_reference_agrees_with_finite_differences(operation):
    x = sample().double().requires_grad_()
    assert torch.autograd.gradcheck(operation, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(operation, x, fast_mode=True)


@every_operation
def test_second_derivatives(operation):
    x = sample().requires_grad_()

    def derivatives(x):
        (first,) = grad(operation(x).sin().sum(), x, create_graph=True)
        return first, grad(first.square().sum(), x)[0]

    torch.testing.assert_close(on("native", derivatives, x), on("reference", derivatives, x), rtol=1e-3, atol=1e-4)


@every_operation
def test_batched_gradients(operation):
    x = sample().requires_grad_()
    grads = torch.randn(3, *operation(x).shape)
    found = [grad(on(backend, operation, x), x, grads, is_grads_batched=True) for backend in ("native", "reference")]
    assert_same(*found)


@every_operation
def test_hooks_may_change_the_layout_of_saved_tensors(operation):
    x = sample().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: channels_last(t) if t.dim() == 4 else t, lambda t: t):
        y = on("native", operation, x)
    upstream = torch.randn_like(y)
    assert_same(grad(y, x, upstream), grad(on("reference", operation, x), x, upstream))


@every_operation
def test_activation_checkpointing(operation):
    x = sample().requires_grad_()
    y = checkpoint(operation, x, use_reentrant=False)
    upstream = torch.randn_like(y)
    assert_same(grad(y, x, upstream), grad(on("reference", operation, x), x, upstream))


def test_changing_the_input_before_the_backward_pass_is_an_error():
    x = sample().requires_grad_().clone()
    y = on("native", ops.group_norm_act, x, 3)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
