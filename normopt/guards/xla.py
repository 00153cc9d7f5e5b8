"""Keep the guards' own work off an XLA device, where it would fall back to the host, compile, or use up the seed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from normopt import trees
from normopt.graph import kinds
from normopt.graph.calls import Inputs
from normopt.graph.modules import stored_tensors
from normopt.graph.rerouting import Rerouting
from normopt.layers.adaptive_pool import POOLS
from normopt.layers.bicubic import BICUBIC
from normopt.layers.norm_limits import RENORM, WEIGHT_NORM
from normopt.layers.patches import PATCHES, image_patches


def device_of(module: nn.Module, inputs: Any) -> torch.device | None:
    """The XLA device that a call runs on, if it does."""
    return next((x.device for x in (*trees.tensors(inputs), *module.parameters()) if _is_xla(x)), None)


def _patches(*args: Any, **kwargs: Any) -> Tensor | None:
    """`F.unfold` alone. The method of that name gives a view, which the model may write to."""
    return image_patches(*args, **kwargs) if "dilation" in kwargs else None


def without_fallbacks(module: nn.Module, inputs: Any) -> contextlib.AbstractContextManager[Any]:
    """For a call that the original's layers serve."""
    substitutes = {**POOLS, **RENORM, **WEIGHT_NORM, **BICUBIC, **PATCHES, "unfold": _patches}
    return Rerouting(substitutes) if device_of(module, inputs) else contextlib.nullcontext()


def places(module: nn.Module, inputs: Inputs) -> list[str | None]:
    """Where to try recording a call. Code that reads values needs the CPU, and torch-xla's own functions the device."""
    return ["meta", "cpu", "xla"] if device_of(module, inputs) else [None]


@contextlib.contextmanager
def recorded_on(place: str | None, model: nn.Module, inputs: Inputs) -> Iterator[Inputs]:
    """Swap the model's tensors on XLA for stand-ins in that place, and give those of the inputs."""
    if place is None or (device := device_of(model, inputs)) is None:
        yield inputs
        return
    mode = _StandIns(place, device)
    tables: list[tuple[Any, str, Tensor]] = [
        (next(table for table in (module._parameters, module._buffers, vars(module)) if name in table), name, x)
        for (module, name), x in stored_tensors(model).items()
        if _is_xla(x)
    ]
    try:
        for table, name, x in tables:
            table[name] = mode.stand_in(x)
        given = trees.map_tensors(mode.stand_in, inputs)
        with contextlib.nullcontext() if place == "xla" else mode:
            yield given
    finally:
        for table, name, x in tables:
            table[name] = x
    if mode.failure and place == "meta":  # the model has caught it, and gone where a real call would not
        raise mode.failure


class _StandIns(TorchFunctionMode):
    """Its tensors say that they are on XLA, so the code takes the path that it would there.

    What the code makes from nothing, such as a grid of positions, is really put on XLA, as the code may keep it.
    """

    def __init__(self, place: str, device: torch.device) -> None:
        super().__init__()
        self._place, self._own, self._copies = place, WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._answers = {
            "device": device,
            "is_xla": True,
            "is_cpu": False,
            "is_meta": False,
            "get_device": device.index,
        }
        self.failure: Exception | None = None

    def stand_in(self, x: Tensor) -> Tensor:
        if _is_xla(x) and x not in self._copies:
            with torch.inference_mode(False):
                self._copies[x] = copy = x.detach().clone() if self._place == "xla" else x.detach().to(self._place)
            self._own[copy] = True
        return self._copies.get(x, x)  # type: ignore[no-any-return]

    def _moved(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return self.stand_in(x)
        return self._place if _is_xla(x) else x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = kinds.function_name(func), (args, kwargs or {})
        tensors = trees.tensors(given)
        draws = kinds.may_draw(name.partition(".")[0]) and any(_is_xla(x) for _, x in trees.leaves(given))
        if not (draws or any(x.is_meta or x in self._own for x in tensors)):
            return func(*args, **given[1])
        if name in self._answers:
            return self._answers[name]
        real = [(x, self.stand_in(x)) for x in tensors if _is_xla(x)]
        versions = [copy._version for _, copy in real]
        try:
            args, kwargs = trees.map_leaves(self._moved, given)
            result = func(*args, **kwargs)
        except Exception as error:
            self.failure = error
            raise
        for x in trees.tensors(result):
            self._own[x] = True
        for (x, copy), version in zip(real, versions, strict=True):
            self._copies.pop(x, None)  # the code may yet write to the real one
            if copy._version != version:  # and the recording must see this write
                torch.autograd.graph.increment_version(x) if copy.is_meta else x.copy_(copy)
            result = x if result is copy else result
        return result


def _is_xla(x: Any) -> bool:
    x = x.device if isinstance(x, Tensor) else x
    return isinstance(x, torch.device | str) and str(x).partition(":")[0] == "xla"
