"""Check that a rewritten model trains as the original does."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.errors import InputError, summary
from normopt.graph.modules import cast, duplicate, seeded
from normopt.graph.shapes import Inputs, batch_size, with_batch
from normopt.verification.compare import DEFAULT_RTOL, gaps, named_numbers, scale_of
from normopt.verification.verdict import Difference


class _NoDropout(TorchFunctionMode):
    """Keeps every unit and branch. One seed is not enough: a mask is drawn in memory order, which a layout changes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "bernoulli_":
            return args[0].fill_(1)
        return args[0] if "dropout" in name and args else func(*args, **(kwargs or {}))


def _one_step(model: nn.Module, inputs: tuple[Any, ...]) -> dict[str, Tensor]:
    """Outputs, gradients and buffers after one step. In float64, where no ReLU lands on the other side of zero."""
    model = cast(duplicate(model), torch.float64).train()
    with torch.inference_mode(False), torch.enable_grad(), seeded(), _NoDropout():
        output = model(*trees.fresh(inputs, torch.float64))
        losses = [(y * torch.randn(y.shape).to(y)).sum() for y in trees.tensors(output) if y.requires_grad]
        if losses:
            torch.stack(losses).sum().backward()
    gradients = {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    return {f"training {name}": y for name, y in named_numbers(output).items()} | gradients | buffers


def training_batch(example: Inputs, other_batch: Inputs | None) -> Inputs:
    """The inputs for a training step: few items, but more than one for BatchNorm, if the model lets the batch vary."""
    if other_batch is None:
        return example
    return other_batch if batch_size(example) == 1 else with_batch(example, 2)


def training_differences(original: nn.Module, candidate: nn.Module, inputs: tuple[Any, ...]) -> list[Difference]:
    try:
        expected = _one_step(original, inputs)
    except Exception as error:
        raise InputError(
            f"The original model cannot take a float64 training step on these inputs ({summary(error)}), "
            "so a conversion for training cannot be checked. BatchNorm needs a batch of at least 2."
        ) from error
    try:
        actual = _one_step(candidate, inputs)
    except Exception as error:
        return [Difference("training", math.inf, 0.0, f"fails: {summary(error)}")]
    if list(original.state_dict()) != list(candidate.state_dict()) or expected.keys() != actual.keys():
        return [Difference("training", math.inf, 0.0, "uses other parameters or checkpoint keys")]
    # Some gradients are zero but for rounding, like that of a bias before a BatchNorm.
    floor = 1e-6 * max((scale_of(x) for name, x in expected.items() if name.startswith("gradient")), default=1.0)
    return [
        Difference(
            name, float(gaps(actual[name], x).max()) / (max(scale_of(x), floor) or 1.0), DEFAULT_RTOL[torch.float64]
        )
        for name, x in expected.items()
        if x.numel()
    ]
