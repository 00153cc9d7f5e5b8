"""Find where the original loses its precision in the working dtype."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.verification.captures import Capture, watchable
from normopt.verification.compare import relative_error
from normopt.verification.running import Call

_GRADUAL = "loses its precision little by little, over many layers"


class _Overflow(TorchFunctionMode):
    """Notes the first call that makes an infinity out of finite numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[str] = []  # the paths of the modules
        self.place: str | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        finite = self.place is None and not any(_unbounded(leaf) for _, leaf in trees.leaves((args, kwargs)))
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "a function").strip("_")
        if finite and "empty" not in name and any(_unbounded(x) and x.isinf().any() for x in trees.tensors(result)):
            self.place = f"{name} in {self.running[-1] if self.running else 'its own forward'}"
        return result


def _unbounded(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_floating_point() and not x.is_nested and not x.is_sparse and not x.isfinite().all()
    return isinstance(x, float) and not math.isfinite(x)


def finding_overflow(call: Call) -> Call:
    """The same call, which returns the place of the first overflow instead, or None."""

    def watched(model: Any, *inputs: Any) -> str | None:
        mode, handles = _Overflow(), []
        for path, module in watchable(model).items():
            handles.append(module.register_forward_pre_hook(lambda *_, path=path: mode.running.append(path)))  # type: ignore[misc]
            handles.append(module.register_forward_hook(lambda *_: mode.running.__delitem__(-1)))
        try:
            with mode:
                call(model, *inputs)
        finally:
            for handle in handles:
                handle.remove()
        return mode.place

    return watched


def describe_loss(rounded: Iterable[Capture], exact: Iterable[Capture], final: float) -> str:
    """Where the error that is `final` in the output comes from."""
    truth = {(capture.path, capture.call): capture.sample for capture in exact}
    before, last = 0.0, None
    for capture in rounded:
        wanted = truth.get((capture.path, capture.call))
        if wanted is not None and wanted.shape == capture.sample.shape:
            if (error := relative_error(capture.sample, wanted)) > final / 4:
                return f"loses its precision at {capture.path}" if error > 8 * before else _GRADUAL
            before, last = max(before, error), capture.path
    return f"loses its precision after {last}" if last else "loses its precision in its own forward"
