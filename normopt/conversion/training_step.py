"""A training step as a module, so that whatever times a model's calls can time its training."""

from collections.abc import Mapping

import torch
from torch import nn

from normopt import trees
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import lazy_duplicate
from normopt.graph.shapes import batch_size, with_batch
from normopt.host.autograd import own_backward
from normopt.host.timing import Timing
from normopt.targets.base import Timer
from normopt.verification.running import all_seeded


class TrainingStep(nn.Module):
    """Forward in training mode, and backward, on a copy of the model. It takes the model's inputs as one argument."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = lazy_duplicate(model).train()
        # A model that is frozen whole is there for its input's gradient, as in a perceptual loss.
        self.is_frozen = not any(weight.requires_grad for weight in model.parameters())

    def forward(self, inputs: Inputs) -> None:
        # Seeded, so that each step skips the same random layers.
        with torch.inference_mode(False), torch.enable_grad(), all_seeded(0), own_backward():
            output = invoke(self.model, *trees.map_tensors(self._writable, inputs))
            outputs = [y for y in trees.tensors(output) if y.requires_grad]
            torch.autograd.backward(outputs, [y.detach() for y in outputs])
        self.model.zero_grad()

    def _writable(self, x: torch.Tensor) -> torch.Tensor:
        x = x.detach().clone()
        return x.requires_grad_().clone() if self.is_frozen and x.is_floating_point() else x


def step_inputs(model: nn.Module, example: Inputs) -> Inputs:
    """The example; or two of it, if it is a single item on which the model cannot train, as a BatchNorm may not."""
    if batch_size(example) == 1:
        try:
            TrainingStep(model)(example)
        except Exception:
            return with_batch(example, 2)
    return example


def time_steps(timer: Timer, models: Mapping[str, nn.Module], inputs: Inputs) -> dict[str, Timing]:
    return timer({name: TrainingStep(model) for name, model in models.items()}, (inputs,))
