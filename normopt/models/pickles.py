"""Unpickle a checkpoint without importing anything that it names.

Only tensors and plain containers are rebuilt. Every other class or function becomes an `Opaque` that does nothing.
"""

import collections
import pickle
import re
import types
from collections.abc import Callable
from typing import IO, Any

import torch

from normopt.errors import InputError

_REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": torch._utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, state: rebuild(*arguments),
    "torch.Size": tuple,
}
# These would not run either. But no training script saves them, and the user should know what the file is.
_HOSTILE = re.compile(r"(posix|nt|os|_?io|builtins|__builtin__)\.(system|popen|open|eval|exec\w*)|subprocess\.\w+")


class Opaque(dict):
    """Stands for a class, and for its objects. It keeps a mapping's items, since those may be the weights."""

    origin = ""  # the name in the file
    dtype = torch.uint8  # torch asks this of an UntypedStorage
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Opaque":
        return type(self)()

    append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        origin = f"{module}.{name}"
        if _HOSTILE.fullmatch(origin):
            raise InputError(f"it calls {origin}, which no checkpoint needs and which could run code. Nothing was run")
        if origin == "collections.OrderedDict":
            return collections.OrderedDict
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        # A pickle can set attributes on what it is given, so it never gets one of torch's own functions.
        rebuild = {"__new__": lambda _, *args: _REBUILDERS[origin](*args)} if origin in _REBUILDERS else {}
        return type("StandIn", (Opaque,), {"origin": origin, **rebuild})


def load(file: IO[bytes]) -> Any:
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        # By now torch has refused TorchScript and tar archives, which it would open in other ways than by unpickling.
        file.seek(0)
    inert = types.SimpleNamespace(
        __name__=__name__, Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    return torch.load(file, map_location="cpu", weights_only=False, pickle_module=inert, encoding="latin1")
