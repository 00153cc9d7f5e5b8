"""BatchNorm and its activation on one bundled kernel, in training mode too, under the same checkpoint keys."""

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
    """The bookkeeping of `nn.BatchNorm2d`, around the kernel."""
    norm._check_input_dim(x)
    momentum = norm.momentum or 0.0
    if norm.training and norm.track_running_stats and norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
        if norm.momentum is None:
            momentum = 1 / float(norm.num_batches_tracked)
    mean, var = (norm.running_mean, norm.running_var) if norm.track_running_stats or not norm.training else (None, None)
    from_batch = norm.training or mean is None
    return ops.batch_norm_act(x, mean, var, norm.weight, norm.bias, from_batch, momentum, norm.eps, act=act)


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


class FusedActivation(nn.Module):
    """Does nothing while its BatchNorm is in place.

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
    """Keeps `drop` and `act`, which timm's own tools look for, and calls them unless the kernel can stand in."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            assert not self.training, "script a model that was converted for training in eval mode"
            y = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
            return self.act(self.drop(y))
        else:
            hooked = any(child._forward_hooks or child._forward_pre_hooks for child in (self.drop, self.act))
            if type(self.drop) is nn.Identity and not hooked and (act := kernel_activation(self.act)):
                return _normalize(self, x, act)
            return self.act(self.drop(_normalize(self, x, None)))
