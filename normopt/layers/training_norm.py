"""A norm and its activation on one bundled kernel, in training mode too, under the same checkpoint keys."""

from typing import Any

import timm.layers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt import ops
from normopt.ops.activations import activate, recognize

_HOMES = (nn.ReLU.__module__, timm.layers.activations.__name__)


def kernel_activation(module: nn.Module) -> str | None:
    """The kernel's name for what this module computes, if it is torch's or timm's class of that name."""
    kind = type(module)
    name = recognize(kind.__name__.lower(), lambda _, key, default: getattr(module, key, default))
    return name if kind.__module__ in _HOMES else None


def _normalize(norm: Any, x: Tensor, act: str | None) -> Tensor:
    """A GroupNorm; or the bookkeeping of `nn.BatchNorm2d`, around the kernel."""
    if isinstance(norm, nn.GroupNorm):
        return ops.group_norm_act(x, norm.num_groups, norm.weight, norm.bias, norm.eps, act=act)
    norm._check_input_dim(x)
    momentum = norm.momentum or 0.0
    if norm.training and norm.track_running_stats and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if norm.momentum is None:
            momentum = 1 / float(norm.num_batches_tracked)
    mean, var = (norm.running_mean, norm.running_var) if norm.track_running_stats or not norm.training else (None, None)
    from_batch = norm.training or mean is None
    return ops.batch_norm_act(x, mean, var, norm.weight, norm.bias, from_batch, momentum, norm.eps, act=act)


def _normalize_with_children(norm: Any, x: Tensor) -> Tensor:
    """timm's norms keep `drop` and `act`, which its own tools look for. They run unless the kernel can stand in."""
    hooked = any(child._forward_hooks or child._forward_pre_hooks for child in (norm.drop, norm.act))
    if type(norm.drop) is nn.Identity and not hooked and (act := kernel_activation(norm.act)):
        return _normalize(norm, x, act)
    return norm.act(norm.drop(_normalize(norm, x, None)))


class KernelBatchNorm2d(nn.BatchNorm2d):
    """Also does the work of the activation module after it, which has become a FusedActivation."""

    fused: str | None

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            assert not self.training, "script a model that was converted for training in eval mode"
            y = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
            return activate(y, self.fused)
        else:
            return _normalize(self, x, self.fused)


class KernelGroupNorm(nn.GroupNorm):
    fused: str | None

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return activate(F.group_norm(x.contiguous(), self.num_groups, self.weight, self.bias, self.eps), self.fused)
        else:
            return _normalize(self, x, self.fused)


class FusedActivation(nn.Module):
    """Does nothing while its norm is in place.

    `SyncBatchNorm.convert_sync_batchnorm` and the like swap that for a plain one. The activation then runs here again.
    """

    def __init__(self, act: str, parent: nn.Module, name: str) -> None:
        super().__init__()
        self.act = act
        self._norm = [parent, name, parent._modules[name]]  # in a list, so that they do not become children

    def extra_repr(self) -> str:
        return f"{self.act}, in {self._norm[1]}"

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return x
        else:
            parent, name, norm = self._norm
            return x if parent._modules.get(name) is norm else activate(x, self.act)  # type: ignore[attr-defined]


class KernelBatchNormAct2d(timm.layers.BatchNormAct2d):
    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            assert not self.training, "script a model that was converted for training in eval mode"
            y = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
            return self.act(self.drop(y))
        else:
            return _normalize_with_children(self, x)


class KernelGroupNormAct(timm.layers.GroupNormAct):
    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self.act(self.drop(F.group_norm(x.contiguous(), self.num_groups, self.weight, self.bias, self.eps)))
        else:
            return _normalize_with_children(self, x)
