"""An activation by itself, with its backward pass."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, get_num_threads

from normopt.kernels import Unsupported
from normopt.ops import reference
from normopt.ops.native import gradients, memory
from normopt.ops.native.gradients import Gradients, conform
from normopt.ops.native.guards import FLOAT32, activation_code


def activation(kernels: ModuleType, x: Tensor, act: str, inplace: bool) -> Tensor:
    if kernels.dense(x)[1] != FLOAT32:
        raise Unsupported("the input is not float32")
    if inplace and act != "relu":
        raise Unsupported("only ReLU's gradient can be had from its result")
    return _Activation.apply(x, kernels, act, inplace)


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: ModuleType, act: str, inplace: bool) -> Tensor:
        y = x if inplace else memory.like(kernels, x)
        kernels.activate(x.data_ptr(), y.data_ptr(), x.numel(), activation_code(act), get_num_threads())
        if inplace:
            ctx.mark_dirty(x)
        ctx.save_for_backward(y if act == "relu" else x)  # as torch does, so that the same tensors may be overwritten
        ctx.settings = kernels, act, kernels.dense(x)[1:]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (kernels, act, form), (x,) = ctx.settings, ctx.saved_tensors
        try:
            gradients.check_backward()
            grad, x = conform(kernels, grad, form), conform(kernels, x, form)
        except Unsupported:
            found = gradients.through_reference(lambda x: reference.activation(x, act, False), [x], [True], grad)
            return *found, None, None, None
        grad_x = memory.like(kernels, x)
        addresses = grad.data_ptr(), x.data_ptr(), grad_x.data_ptr()
        kernels.activate_backward(*addresses, x.numel(), activation_code(act), get_num_threads())
        return grad_x, None, None, None
