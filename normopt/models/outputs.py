"""Make a model return only some of its outputs. It gets a subclass of its class, and keeps its layers and names."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import InputError, NormoptError, summary, unknown
from normopt.graph import code, generated
from normopt.graph.bytecode import instructions, start
from normopt.graph.calls import Inputs, invoke, split
from normopt.graph.modules import float_dtype, seeded
from normopt.graph.state import unchanged

_ROOT = "output"


def answer(model: nn.Module, example: Inputs) -> Any:
    """What the model returns, without a trace of the call."""
    try:
        with torch.no_grad(), seeded(), unchanged(model):
            return invoke(model, *trees.fresh(example, float_dtype(model)))
    except NormoptError:
        raise
    except Exception as error:
        raise fails_on(example, error) from error


def fails_on(example: Inputs, error: Exception) -> InputError:
    shapes = " and ".join(",".join(map(str, x.shape)) for x in trees.tensors(example))
    return InputError(
        f"The model fails on an input of shape {shapes} ({summary(error)}). "
        "Give the shape that it takes with --input-shape, once for each input."
    )


def kept_by(model: nn.Module) -> tuple[str, ...]:
    """The names that `keep` was given for this model."""
    return generated.lineage(type(model))[1].get(_members, ("", ()))[1]


def keep(model: nn.Module, example: Inputs, names: Sequence[str]) -> None:
    """In place. A name is an output's as the reports give it, with or without `output.`, or that of a group."""
    if not (names := tuple(names)) or names == kept_by(model):
        return
    if kept_by(model):
        raise InputError(f"The model already returns only {', '.join(kept_by(model))}. Convert its original.")
    method, whole = split(example)[2], answer(model, example)
    holder = model._modules.get(method, model)
    if isinstance(holder, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise InputError(
            "--keep-output cannot change a scripted or traced model. Return it from a file.py:factory, within a "
            "module that returns the outputs that you need."
        )
    for name in names:
        if not trees.tensors(_pruned(whole, (name,), "", "")):
            known = [path for path, leaf in trees.leaves(whole) if isinstance(leaf, Tensor)]
            raise unknown("output", name, known, "--keep-output")
    wanted = trees.outline(select(whole, names))
    restrict(model, method, names)
    calls_itself = method in _callers(generated.lineage(type(model))[0], method, itself=True)
    if calls_itself or trees.outline(answer(model, example)) != wanted:
        raise InputError(
            f"--keep-output cannot change what {type(model).__name__}.{method} returns, as it calls itself, has been "
            "patched or has a hook. Wrap the model in a module that returns the outputs that you need."
        )


def restrict(model: nn.Module, method: str, names: Sequence[str]) -> None:
    """As `keep`, for names that are known to fit. The model is not run."""
    if names and tuple(names) != kept_by(model):
        holder = model._modules.get(method, model)
        model.__class__ = generated.derive(type(model), _members, method, tuple(names), holder is model)
        if holder is not None and holder is not model:
            holder.__class__ = generated.derive(type(holder), _members, "forward", tuple(names), True)


def select(output: Any, names: tuple[str, ...]) -> Any:
    """A mapping keeps its keys, and a named tuple or a dataclass its type. One item of a tuple comes alone."""
    kept = _pruned(output, names, "", "")
    if kept is None:
        raise InputError(f"This call does not return {', '.join(names)}, which is all that --keep-output has kept.")
    return kept


def _pruned(tree: Any, names: tuple[str, ...], path: str, general: str) -> Any:
    """None if nothing is left. `general` is the path without the indices of lists, as of a detector's images."""
    for own in (path, general):
        if own[1:] in names or _ROOT + own in names:
            return tree
    children = trees.branches(tree)
    if children is None:
        return None
    fields = getattr(tree, "_fields", ())
    is_sequence = isinstance(tree, tuple | list) and not fields
    pruned = {}
    for key, child in children.items():
        word = fields[key] if fields else key
        pruned[key] = _pruned(child, names, f"{path}.{key}", general if is_sequence else f"{general}.{word}")
    kept = {key: child for key, child in pruned.items() if child is not None}
    if not kept:
        return None
    if is_sequence:
        items = list(kept.values())
        is_picked = len(items) == 1 and len(children) > 1
        return items[0] if is_picked else items if isinstance(tree, list) else tuple(items)
    if not isinstance(tree, Mapping):
        return trees.with_children(tree, pruned)
    if dataclasses.is_dataclass(tree):  # as transformers' outputs are, which then still have their attributes
        with contextlib.suppress(TypeError, ValueError):
            return type(tree)(**kept)
    return kept


def _members(base: type, method: str, names: tuple[str, ...], selects: bool) -> dict[str, Any]:
    members = {name: _refusing(name, method) for name in _callers(base, method)}
    # A `forward` that a pass has generated was traced with the selection in it.
    if selects and not (method == "forward" and generated.has_forward(base)):
        inner = getattr(base, method)

        @functools.wraps(inner)
        def selecting(self: nn.Module, *args: Any, **keywords: Any) -> Any:
            return select(inner(self, *args, **keywords), names)

        members[method] = selecting
    return members


def _refusing(name: str, method: str) -> Callable[..., Any]:
    def refusing(self: nn.Module, *args: Any, **keywords: Any) -> Any:
        raise InputError(
            f"{type(self).__name__}.{name} calls {method}, which returns only what --keep-output has kept. "
            "Call it on the original, or convert without that option."
        )

    return refusing


def _callers(kind: type, method: str, itself: bool = False) -> Iterator[str]:
    """The methods that call this one, and would take one of its outputs for another."""
    for name, function in code.methods(object.__new__(kind)).items():
        if name != "__call__" and (itself or name != method) and _calls(inspect.unwrap(function), method):
            yield name


def _calls(function: Any, method: str) -> bool:
    """Whether it has `self.method`, or for `forward` also `self(...)`."""
    if not hasattr(function, "__code__") or not function.__code__.co_argcount:
        return False
    this, pending = function.__code__.co_varnames[0], [function.__code__]
    for body in pending:
        pending += filter(inspect.iscode, body.co_consts)
        steps = instructions(body)
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname not in ("LOAD_FAST", "LOAD_DEREF") or step.argval != this:
                continue
            if after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if after.argval == method or (method, after.argval) == ("forward", "__call__"):
                    return True
            elif method == "forward" and ("PUSH_NULL", start(step)) in ((x.opname, start(x)) for x in (before, after)):
                return True
    return False
