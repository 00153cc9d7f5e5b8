"""Copy modules, and swap one for another."""

import contextlib
import copy
import functools
import operator
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from normopt.errors import InputError, summary
from normopt.layers.layout import LAYOUT_HOOKS, restore_layout
from normopt.ops import seals

M = TypeVar("M", bound=nn.Module)

WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)


def is_ours(x: Any) -> bool:
    """Whether a hook is normopt's own."""
    return str(getattr(x, "__module__", "")).startswith("normopt.")


def user_hooks(module: nn.Module) -> list[Any]:
    """Hooks that may do anything: all but torch's weight hooks and normopt's layout hooks."""
    tables = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks, module._backward_pre_hooks)
    hooks = [hook for table in tables for hook in table.values()]
    return [hook for hook in hooks if not isinstance(hook, WEIGHT_HOOKS) and hook not in LAYOUT_HOOKS]


def _held(module: nn.Module) -> Iterator[Any]:
    """The attributes of the module and of all that it contains, and the items of those that are containers."""
    for child in module.modules():
        for attribute in vars(child).values():
            yield attribute
            if isinstance(attribute, dict | list | tuple):
                yield from attribute.values() if isinstance(attribute, dict) else attribute


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def duplicate(module: M, share_tensors: bool = False, memo: dict[int, Any] | None = None) -> M:
    """A deep copy that owes nothing to the original.

    `copy.deepcopy` alone rejects the computed tensors that `weight_norm` leaves on a module, and shares functions,
    so that a hook or lambda that closes over `self` would go on using the original. `memo` is `deepcopy`'s.
    """
    memo = {} if memo is None else memo
    held = list(_held(module))
    if any(map(nn.parameter.is_lazy, held)):
        raise InputError("The model has lazy layers that have no weights yet. Run it once before converting it.")
    own = {id(x) for x in (module, *held) if isinstance(x, nn.Module | Tensor | dict | list)}
    cells: list[CellType] = []
    functions: dict[FunctionType, FunctionType] = {}
    with torch.inference_mode(False):
        for x in held:
            if isinstance(x, Tensor) and (share_tensors or not x.is_leaf):
                memo.setdefault(id(x), x if share_tensors else x.detach().clone())
            elif isinstance(x, FunctionType) and any(id(cell_contents(cell)) in own for cell in x.__closure__ or ()):
                closure = tuple(CellType(cell_contents(cell)) for cell in x.__closure__ or ())
                functions[x] = FunctionType(x.__code__, x.__globals__, x.__name__, x.__defaults__, closure)
                functions[x].__kwdefaults__ = x.__kwdefaults__
                cells += closure
        given = {*memo, id(memo)}
        try:
            with torch.no_grad():
                twin = copy.deepcopy(module, memo)
        except Exception as error:
            raise InputError(
                f"{type(module).__name__} cannot be copied ({summary(error)}). normopt works on a copy: "
                "remove the attribute that copy.deepcopy rejects, such as a lock or an open file."
            ) from error
    for cell in cells:
        if id(cell.cell_contents) in own:
            cell.cell_contents = memo.get(id(cell.cell_contents), cell.cell_contents)
    if functions:  # from Python 3.14 on, deepcopy does not look for a function in its memo
        _replace(functions, [x for key, x in memo.items() if key not in given])
    modes = {path: getattr(child, "training", None) for path, child in module.named_modules()}
    for path, child in twin.named_modules():
        if (mode := modes.get(path)) is not None:  # an fx GraphModule's copy comes back in training mode
            child.training = mode
    return twin


def _replace(functions: dict[FunctionType, FunctionType], holders: list[Any]) -> None:
    """Among the items and attributes of these objects, and in the tuples that those are."""

    def replaced(x: Any) -> Any:
        if type(x) is tuple and any(map(operator.is_not, x, items := tuple(map(replaced, x)))):
            return items
        return functions.get(x, x) if type(x) is FunctionType else x

    for holder in holders:
        if type(holder) is functools.partial:
            holder.__setstate__(replaced(holder.__reduce__()[2]))  # type: ignore[attr-defined]
        for table in (holder, getattr(holder, "__dict__", None)):
            items = table.items() if isinstance(table, dict) else enumerate(table) if isinstance(table, list) else ()
            for key, x in list(items):
                if (new := replaced(x)) is not x:
                    table[key] = new  # type: ignore[index]


def lazy_duplicate(module: M) -> M:
    """A `duplicate` whose large weights take no memory until they, or the original's, are written to."""
    with torch.inference_mode(False):
        large = (x for x in module.parameters() if type(x) is nn.Parameter and _is_sealed_whole(x))
        return duplicate(module, memo={id(x): nn.Parameter(seals.copy(x), x.requires_grad) for x in large})


def _is_sealed_whole(x: Tensor) -> bool:
    return seals.can_share(x) and x.nbytes == x.untyped_storage().nbytes() and seals.seal_if_large(x)


def snapshot(module: M) -> M:
    """A copy that shares the weights' memory, but whose parameters can be given new data on their own."""
    twin, fresh = duplicate(module, share_tensors=True), {}
    for child in twin.modules():
        for name, parameter in child._parameters.items():
            if parameter is not None:
                if parameter not in fresh:
                    seals.seal_if_large(parameter)  # which cannot be done once it is shared
                    fresh[parameter] = nn.Parameter(parameter.detach(), parameter.requires_grad)
                child._parameters[name] = fresh[parameter]
    return twin


def shell(module: M) -> M:
    """A module with the same tensors and children, on which attributes can be set without touching `module`."""
    twin = object.__new__(type(module))
    for name, attribute in vars(module).items():
        vars(twin)[name] = copy.copy(attribute) if isinstance(attribute, dict | list | set) else attribute
    return twin


def become(old: nn.Module, new: nn.Module) -> None:
    """Turn `old` into `new`.

    The object stays, so the swap also reaches a module that has two parents, sits in a plain list or is the root.
    Plain attributes such as `num_features` stay too, since a parent's `forward` may read them.
    """
    kept = {
        name: attribute
        for name, attribute in vars(old).items()
        if isinstance(attribute, int | float | str | tuple) and not name.startswith("_") and not hasattr(new, name)
    }
    restores_layout = restore_layout in old._forward_hooks.values()
    state = {**kept, **vars(shell(new)), "training": old.training}
    vars(old).clear()
    vars(old).update(state)
    old.__class__ = type(new)
    if restores_layout and restore_layout not in old._forward_hooks.values():
        old.register_forward_hook(restore_layout)


def stored_tensors(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Parameters, buffers and tensor attributes, by the module that holds each and its name there."""
    return {
        (module, name): tensor
        for module in model.modules()
        for name, tensor in (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
        if isinstance(tensor, Tensor)
    }


def float_dtype(module: Any) -> torch.dtype | None:
    """The dtype that most of a module's floating-point weights have."""
    sizes: dict[torch.dtype, int] = {}
    if isinstance(module, nn.Module):
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_floating_point():
                sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
    return max(sizes, key=lambda dtype: sizes[dtype]) if sizes else None


def cast(module: M, dtype: torch.dtype) -> M:
    """`module.to(dtype)`, which also reaches tensors held as plain attributes."""
    for child in module.modules():
        for name, attribute in vars(child).items():
            if isinstance(attribute, Tensor) and attribute.is_floating_point():
                vars(child)[name] = attribute.to(dtype)
    return module.to(dtype)


@contextlib.contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Draw from a fixed seed, and put the caller's random state back afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        yield
