"""Keep torch's fused optimisers right on weights whose layout a conversion has changed.

On a CPU they step through a weight, its gradient and its moments in memory order, without comparing the strides. And
`load_state_dict` keeps the layout that the moments were saved in, such as the original model's.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from normopt.errors import CheckFailed


@functools.cache
def align_fused_optimizers() -> None:
    """For the whole process, since a model does not know its optimisers."""
    register_optimizer_step_pre_hook(_align)


def _align(optimizer: Optimizer, *_: Any) -> None:
    for weight in (x for group in optimizer.param_groups if group.get("fused") for x in group["params"]):
        if type(weight) is nn.Parameter and weight.dim() == 4:
            if _is_in_other_order(weight.grad, weight):  # a copy would part it from a buffer that it may be a view of
                raise CheckFailed(
                    "A gradient has another memory layout than its weight, and a fused optimiser would mix up its "
                    "values. Set it with `p.grad = torch.empty_like(p).copy_(gradient)`, or leave out fused=True."
                )
            state = optimizer.state.get(weight, {})
            for name in [name for name, x in state.items() if _is_in_other_order(x, weight)]:
                state[name] = torch.empty_like(weight, dtype=state[name].dtype).copy_(state[name])


def _is_in_other_order(x: Any, weight: Tensor) -> bool:
    if type(x) is not Tensor or x.is_sparse or x.shape != weight.shape:
        return False
    return any(size > 1 and a != b for size, a, b in zip(x.shape, x.stride(), weight.stride(), strict=True))
