import warnings
from typing import Self

from torch import nn


class ForInference(nn.Module):
    """A layer of a model that no longer trains as its original does, and says so if no guard stands before it."""

    def train(self, mode: bool = True) -> Self:
        if mode and "forward" not in vars(self):
            warnings.warn(
                "This model was converted for inference: its norms are folded or fixed, and its weights frozen, so it "
                "will not train as the original does. To train, convert with train=True (--train).",
                stacklevel=1,  # one place, so that it shows once and not for each layer
            )
        return super().train(mode)
