"""The original model as a judge: in float64 for the truth, and in the working dtype for its own rounding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.errors import InputError, summary
from normopt.graph.calls import invoke
from normopt.graph.modules import cast, duplicate, float_dtype, seeded
from normopt.verification.compare import NOT_A_TENSOR, Expected, dtype_name, named_numbers, relative_error
from normopt.verification.detections import align
from normopt.verification.float64 import in_float64


def run(function: Callable[..., Any], inputs: tuple[Any, ...], dtype: torch.dtype | None = None) -> Any:
    """Call a model on its own copy of the inputs, without gradients and without touching the random state."""
    with torch.no_grad(), seeded():
        return invoke(function, *trees.fresh(inputs, dtype))


class Reference:
    """`original` is run as it is, so pass a copy if running it changes it."""

    def __init__(self, original: Callable[..., Any], dtype: torch.dtype) -> None:
        self.original: Any = original
        self.dtype = dtype
        self.notices: list[str] = []
        self.exact, self._exact_dtype = original, float_dtype(original) or dtype
        self.rounded: Any = original
        if isinstance(original, nn.Module):
            if float_dtype(original) not in (None, dtype):
                self.rounded = cast(duplicate(original), dtype)
            if float_dtype(original) != torch.float64:
                self.exact = in_float64(original)
            self._exact_dtype = torch.float64

    def run_exact(self, inputs: tuple[Any, ...], call: Callable[..., Any]) -> Any:
        """`call(model, *inputs)` on the most precise form of the original that runs."""
        while True:
            try:
                return run(lambda *args: call(self.exact, *args), inputs, self._exact_dtype)
            except Exception as error:
                if self.exact is self.original:
                    raise
                self.exact, self._exact_dtype = self.original, float_dtype(self.original) or self.dtype
                self.notices.append(
                    f"The original does not run in float64 ({summary(error)}), "
                    f"so its {dtype_name(self._exact_dtype)} result is the reference."
                )

    def run_rounded(self, inputs: tuple[Any, ...], call: Callable[..., Any]) -> Any:
        try:
            return run(lambda *args: call(self.rounded, *args), inputs, self.dtype)
        except Exception as error:
            shapes = ", ".join(str(list(x.shape)) for x in trees.tensors(inputs))
            raise InputError(
                f"The original model fails on {dtype_name(self.dtype)} inputs of shape {shapes}: {summary(error)}"
            ) from error

    def expect(self, inputs: tuple[Any, ...], call: Callable[..., Any] = invoke) -> Expected:
        inputs = trees.fresh(inputs, self.dtype)  # rounded first, so that both runs see the same numbers
        output = self.run_rounded(inputs, call)
        rounded = named_numbers(output)
        exact = rounded if self.exact is self.rounded else named_numbers(self.run_exact(inputs, call))
        truth, own = align(exact, rounded)
        if not all(name in truth and x.shape == truth[name].shape for name, x in own.items()):
            exact = truth = own = rounded  # the precision changed a choice, such as which boxes are kept
        rounding = {name: relative_error(x, truth[name]) for name, x in own.items()}
        tensors = {name for name, leaf in trees.leaves(output) if isinstance(leaf, torch.Tensor)}
        return Expected(
            inputs,
            {name: exact[name].cpu() for name in rounded},
            {name: min(error, 1.0) for name, error in rounding.items()},
            {name: dtype_name(x.dtype) if name in tensors else NOT_A_TENSOR for name, x in rounded.items()},
            trees.outline(output),
            self.dtype,
        )
