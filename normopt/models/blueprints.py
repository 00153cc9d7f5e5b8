"""A pickled model as plain data, from which it is built with the installed libraries' own layers.

A blueprint is a list with an entry for each module: its class, and its attributes. It comes from a stranger's file or
manifest, so it can name only the classes and functions that are listed here, and no constructor is called.
"""

import collections
import enum
import importlib
import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from normopt.errors import BackendMissing, InputError
from normopt.host.privacy import is_local_path
from normopt.models import pickles, reparametrized
from normopt.models.pickles import Opaque

_HOMES = re.compile(
    r"(torch\.nn\.modules|torchvision\.(models|ops)|timm\.(models|layers)|ultralytics\.nn\.(modules|tasks))(\.\w+)*"
)
# Of torch's functions, a layer may hold an activation.
_FUNCTIONS = re.compile(
    r"torch\.(nn\.functional|_C\._nn)\.([a-z]*elu6?|silu|mish|leaky_relu|hard[a-z]+|soft[a-z]+|sigmoid|tanh)"
)
_HOOKS = re.compile(r"torch\.nn\.utils\.(prune\.[A-Z]\w+|weight_norm\.WeightNorm|spectral_norm\.SpectralNorm)")
_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
_FIELDS = vars(nn.Module()).keys() - set(_TABLES)
_MOST_VALUES = 16  # a tensor this small is a setting, such as a detector's strides
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "dict": dict}

Blueprint = list[dict[str, Any]]


class Unread:
    """In the place of an attribute that a blueprint does not hold. Code that needs it raises."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __repr__(self) -> str:
        return f"<{self.what}, which was not loaded>"

    def __bool__(self) -> bool:
        raise TypeError(f"the pickled model needs {self}")


def _resolve(origin: str, homes: re.Pattern[str]) -> Any:
    module, _, name = origin.rpartition(".")
    if not homes.fullmatch(origin):
        return None
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if error.name == "ultralytics":
            raise BackendMissing("The model is made of ultralytics' layers. Run: pip install ultralytics") from error
        return None


def _class(origin: str, base: type) -> Any:
    kind = _resolve(origin, _HOMES)
    return kind if isinstance(kind, type) and issubclass(kind, base) and _HOMES.fullmatch(kind.__module__) else None


class Unbuildable(Exception):
    """A pickled model holds something that would have to be run."""


def describe(root: Opaque) -> tuple[Blueprint, list[Tensor]]:
    """The blueprint, and the tensors that it refers to by their position."""
    layers: Blueprint = []
    tensors: list[Tensor] = []
    places: dict[int, int] = {}

    def layer(module: Opaque) -> int:
        if id(module) not in places:
            if module.origin.endswith("DataParallel"):
                return layer(module.state["_modules"]["module"])
            if _class(module.origin, nn.Module) is None:
                raise Unbuildable(f"the class {module.origin}")
            places[id(module)] = len(layers)
            layers.append(entry := {"class": module.origin})
            state = dict(module.state)
            for table in ("_forward_hooks", "_forward_pre_hooks"):
                for hook in (state.get(table) or {}).values():
                    if not _HOOKS.fullmatch(origin := getattr(hook, "origin", "")):
                        raise Unbuildable(f"a hook, {origin}")
                    _bake(state, hook)
            entry |= {name: value(x, name) for name, x in state.items() if name not in _FIELDS and name != "class"}
        return places[id(module)]

    def value(x: Any, name: str, depth: int = 0) -> Any:
        if pickles.is_module(x):
            return {"layer": layer(x)}
        if isinstance(x, Tensor):
            if id(x) not in places:
                places[id(x)] = len(tensors)
                tensors.append(x)
            dtype = torch.float32 if x.is_floating_point() and x.itemsize < 4 else x.dtype
            entry = {"tensor": places[id(x)], "shape": list(x.shape), "dtype": str(dtype).removeprefix("torch.")}
            entry |= {"requires_grad": x.requires_grad} if name == "_parameters" else {}
            small = name not in _TABLES and x.numel() <= _MOST_VALUES and not x.is_complex()
            return entry | ({"values": value(x.flatten().tolist(), name)} if small else {})
        if isinstance(x, float) and not math.isfinite(x):
            return {"float": str(x)}
        if x is None or isinstance(x, int | float) or (isinstance(x, str) and not is_local_path(x)):
            return x
        if isinstance(x, torch.dtype):
            return {"dtype": str(x).removeprefix("torch.")}
        if type(x) in (*_CONTAINERS.values(), collections.OrderedDict) and depth < 8:
            if isinstance(x, dict):
                return {"dict": [[value(part, name, depth + 1) for part in item] for item in x.items()]}
            items = sorted(x, key=repr) if isinstance(x, set) else x
            return {type(x).__name__: [value(item, name, depth + 1) for item in items]}
        return _object(x, layer)

    layer(root)
    return layers, tensors


def _bake(state: dict[str, Any], hook: Opaque) -> None:
    """Put a pruned or normed weight in the place of its parts."""
    name = hook.state.get("name") or hook.state["_tensor_name"]
    tables = {table: dict(state[table]) for table in ("_parameters", "_buffers")}
    parts = {key: x for table in tables.values() for key, x in table.items() if key.startswith(f"{name}_")}
    transposed = {name: nn.ConvTranspose1d(1, 1, 1)} if hook.state.get("dim") == 1 else {}
    if name not in (whole := reparametrized.joined(parts, transposed)):
        raise Unbuildable(f"a hook, {hook.origin}")
    state.pop(name, None)
    state |= {table: {k: x for k, x in own.items() if k in whole or k not in parts} for table, own in tables.items()}
    state["_parameters"][name] = nn.Parameter(whole[name].to(next(iter(parts.values())).dtype))


def _object(x: Any, layer: Any) -> dict[str, Any]:
    origin = getattr(x, "origin", "a path" if isinstance(x, str) else type(x).__name__)
    if isinstance(x, type):
        return {"function": origin} if _FUNCTIONS.fullmatch(origin) else {"unread": origin}
    match getattr(x, "arguments", ()):
        case (owner, str(name)) if origin.endswith(".getattr") and pickles.is_module(owner):
            return {"method": name, "of": layer(owner)} if name.startswith("forward") else {"unread": name}
        case (owner, str(name)) if origin.endswith(".getattr") and _class(getattr(owner, "origin", ""), enum.Enum):
            return {"enum": owner.origin, "value": _class(owner.origin, enum.Enum)[name].value}
        case (int() | str() as member,) if _class(origin, enum.Enum):
            return {"enum": origin, "value": member}
    return {"unread": origin}


def build(layers: Blueprint, tensors: list[Tensor] | None = None) -> nn.Module:
    """Without `tensors`, the weights are zeros, and a large tensor that is no weight is unread until it is assigned."""
    modules = []
    for entry in layers:
        if (kind := _class(entry["class"], nn.Module)) is None:
            raise InputError(
                f"{entry['class']} is not a layer of the installed torch, torchvision, timm or ultralytics."
            )
        modules.append(object.__new__(kind))
        nn.Module.__init__(modules[-1])
    made: dict[tuple[int, bool], Tensor] = {}

    def tensor(x: dict[str, Any], name: str) -> Any:
        if tensors is None and "values" not in x and name not in _TABLES:
            return Unread("a tensor")
        if (key := (x["tensor"], "requires_grad" in x)) not in made:
            data = torch.zeros(x["shape"], dtype=value({"dtype": x["dtype"]}, name))
            if tensors is not None:
                data.copy_(tensors[x["tensor"]].detach())
            elif "values" in x:
                data.copy_(torch.tensor(value(x["values"], name), dtype=data.dtype).view_as(data))
            made[key] = nn.Parameter(data, x["requires_grad"]) if "requires_grad" in x else data
        return made[key]

    def value(x: Any, name: str) -> Any:
        match x:
            case {"layer": int(index)}:
                return modules[index]
            case {"tensor": int()}:
                return tensor(x, name)
            case {"float": str(text)}:
                return float(text)
            case {"dtype": str(dtype)} if isinstance(vars(torch).get(dtype), torch.dtype):
                return vars(torch)[dtype]
            case {"function": str(origin)} if function := _resolve(origin, _FUNCTIONS):
                return function
            case {"method": str(method), "of": int(index)} if method.startswith("forward"):
                return getattr(type(modules[index]), method).__get__(modules[index])
            case {"enum": str(origin), "value": member} if members := _class(origin, enum.Enum):
                return members(member)
            case {"dict": list(items)}:
                return {value(key, name): value(item, name) for key, item in items}
            case {"unread": str(what)}:
                return Unread(what)
            case dict():
                [(container, items)] = x.items()
                return _CONTAINERS[container](value(item, name) for item in items)
        return x

    for module, entry in zip(modules, layers, strict=True):
        vars(module).update({name: value(x, name) for name, x in entry.items() if name not in (*_FIELDS, "class")})
    for module in modules:
        module.__setstate__(dict(vars(module)))  # a library fills in what its earlier versions did not save
    return modules[0]
