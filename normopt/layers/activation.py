import torch
from torch import Tensor, nn

from normopt.ops.activations import activate
from normopt.ops.backend import run
from normopt.ops.native import activation as native


class NativeActivation(nn.Module):
    """Runs on a bundled kernel."""

    def __init__(self, act: str) -> None:
        super().__init__()
        self.act = act

    def extra_repr(self) -> str:
        return self.act

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return activate(x, self.act)
        else:
            return run(native.activate, activate, x, self.act)
