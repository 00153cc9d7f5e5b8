"""A pickled model holds more than its state_dict: its layers' classes and settings. The model that takes its weights
must agree with those, or it would be another function."""

import inspect
from typing import Any

from torch import Tensor, nn

from normopt import trees
from normopt.errors import InputError
from normopt.graph.calls import Inputs
from normopt.graph.modules import duplicate, user_hooks
from normopt.models import checkpoints, pickles, reparametrized
from normopt.models.checkpoint_files import Checkpoint
from normopt.models.unused import outputs_of

Settings = dict[tuple[str, str], Any]  # by a layer's path, and the attribute's name
_FIELDS = vars(nn.Module()).keys()
_WAY = "Name the architecture as it was built, with --model-arg or in a file.py:factory, or convert the file as MODEL."


def _role(name: str) -> str:
    """Equal for the classes that do the same in eval mode."""
    return "Identity" if "Drop" in name else "BatchNorm" if name.startswith(("BatchNorm", "SyncBatchNorm")) else name


def _dotted(path: str) -> str:
    return checkpoints.plain(f"{path}.").lstrip(".")


def compare(model: nn.Module, checkpoint: Checkpoint, prefix: str) -> Settings:
    """Give the model the pickled one's other tensors, and return the settings in which the two differ."""
    # A wrapper's plain path is that of what it wraps, which comes later and takes its place.
    keyed = ((_dotted(key), module) for key, module in checkpoint.modules().items())
    stored = {key.removeprefix(prefix)[:-1]: module for key, module in keyed if key.startswith(prefix)}
    own = {_dotted(path)[:-1]: (path, layer) for path, layer in model.named_modules(remove_duplicate=False)}
    for path in sorted(stored.keys() ^ own.keys()) if stored else ():
        parent = path.rpartition(".")[0]
        kind = stored[path].origin.rpartition(".")[2] if path in stored else type(own[path][1]).__name__
        if parent in stored and parent in own and type(own[parent][1]) is nn.Sequential and _role(kind) != "Identity":
            holder = "The pickled model" if path in stored else "The model"
            raise InputError(f"{holder} has a {kind} at {path}, and the other has none ({checkpoint.path}). {_WAY}")
    settings: Settings = {}
    for key in stored.keys() & own.keys():
        (path, layer), state, origin = own[key], stored[key].state, stored[key].origin
        kind, mine = origin.rpartition(".")[2], type(layer).__name__.removeprefix("Parametrized")
        standard = origin.startswith("torch.nn.") or type(layer).__module__.startswith("torch.nn.")
        if _role(kind) != _role(mine) and standard and not (layer._modules and state["_modules"]):
            raise InputError(f"In {checkpoint.path}, {path or 'the model'} is a {kind}, and not a {mine}. {_WAY}")
        hooks = [hook for table in ("_forward_hooks", "_forward_pre_hooks") for hook in state.get(table, {}).values()]
        if sum(not getattr(hook, "origin", "").startswith("torch.nn.utils.") for hook in hooks) > len(
            user_hooks(layer)
        ):
            raise InputError(f"In {checkpoint.path}, {path or 'the model'} has a hook that the model lacks. {_WAY}")
        computed = reparametrized.find([*state["_parameters"], *state["_buffers"]])
        transient = {k: x for k, x in state["_buffers"].items() if k in state.get("_non_persistent_buffers_set", ())}
        for name, value in (state | transient).items():
            held = getattr(layer, name, None) if name in vars(layer) or name in layer._buffers else ...
            function = getattr(value, "origin", "").rpartition(".")[2] if isinstance(value, type) else ""
            if function and inspect.isroutine(held) and function != held.__name__:
                raise InputError(f"In {checkpoint.path}, {path}.{name} is {function}, and not {held.__name__}. {_WAY}")
            if name in _FIELDS or name in computed or not pickles.is_plain(value, Tensor):
                continue
            if isinstance(value, Tensor) and isinstance(held, Tensor) and checkpoints.take(held, value):
                continue
            if name not in layer._modules and not (pickles.is_plain((value, held)) and value == held):
                settings[path, name] = value
    return settings


def require_harmless(model: nn.Module, settings: Settings, example: Inputs, origin: str) -> None:
    """Many are, such as a count of steps or a rate of dropout. A call with them shows which are not."""
    if not settings or (expected := outputs_of(model, example)) is None:
        return

    def matter(keys: list[tuple[str, str]]) -> bool:
        twin = duplicate(model, share_tensors=True)
        for path, name in keys:
            layer = twin.get_submodule(path)
            (layer._buffers if name in layer._buffers else vars(layer))[name] = trees.fresh(settings[path, name])
        found = outputs_of(twin, example) or {}
        return found.keys() != expected.keys() or not all(_same(y, found[name]) for name, y in expected.items())

    if not matter(keys := sorted(settings)):
        return
    while len(keys) > 1 and (half := next(filter(matter, (keys[: len(keys) // 2], keys[len(keys) // 2 :])), None)):
        keys = half
    path, name = keys[0]
    held = getattr(model.get_submodule(path), name, None)
    values = "" if trees.tensors((held, settings[path, name])) else f": {settings[path, name]!r:.60}, not {held!r:.60}"
    raise InputError(
        f"The model pickled in {origin} gives other results, as it has another {f'{path}.{name}'.lstrip('.')}{values}. "
        + _WAY
    )


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
