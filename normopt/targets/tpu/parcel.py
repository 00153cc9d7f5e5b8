"""Pack a model for a child process, with whatever code the child could not import."""

import copyreg
import io
import marshal
import site
import sys
import sysconfig
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize


def _is_users(module: ModuleType | None) -> bool:
    """Whether it is not installed, so that a child might not find it, or might find a file that has since changed."""
    libraries = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    file = getattr(module, "__file__", None)
    own = module is None or module.__name__.partition(".")[0] == "normopt"
    return not own and isinstance(file, str) and file.endswith(".py") and not file.startswith(libraries)


def _load_scripted(data: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(data))


def pack(content: Any) -> bytes:
    """For `pickle.loads`."""
    import cloudpickle

    registered = cloudpickle.list_registry_pickle_by_value()
    added: set[ModuleType] = set()

    class Packer(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, type | FunctionType):
                module = sys.modules.get(obj.__module__)
                if module is not None and _is_users(module) and module.__name__ not in registered:
                    cloudpickle.register_pickle_by_value(module)
                    added.add(module)
            elif isinstance(obj, CodeType):  # cloudpickle would drop the file's name, which the audit reports
                return marshal.loads, (marshal.dumps(obj),)
            elif isinstance(obj, torch.jit.ScriptModule):
                torch.jit.save(obj, buffer := io.BytesIO())
                return _load_scripted, (buffer.getvalue(),)
            elif isinstance(obj, nn.Module) and parametrize.is_parametrized(obj):  # its own `__getstate__` refuses
                guard = getattr(vars(obj).get("__reduce_ex__"), "guard", None)
                plain = guard.original.plain(obj) if guard else obj
                return copyreg._reconstructor, (type(plain), object, None), vars(plain)  # type: ignore[attr-defined]
            return super().reducer_override(obj)

    try:
        Packer(file := io.BytesIO()).dump(content)
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
