"""Take out of the probes those arguments, other than tensors, that the model's answer does not depend on."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.errors import InputError
from normopt.graph.calls import Inputs, Named, invoke
from normopt.verification.compare import Expected
from normopt.verification.reference import Reference

Place = tuple[Any, ...]  # the keys that lead to a part of the inputs
Edits = dict[Place, Any]
_ABSENT = object()
_WORD = re.compile(r"[^\W_]+")


def without_unused(reference: Reference, probes: dict[str, Expected], same_numbers: bool) -> dict[str, Expected]:
    """`same_numbers`: something has been made for the example's text, so a stand-in must give the same answer.

    Otherwise text need only keep the model running, and its outputs in their shapes.
    """
    example, edits = probes["example"].inputs, Edits()
    if not (places := list(_without_tensors(example, ()))):
        return probes

    def answers(inputs: Inputs) -> dict[str, Tensor]:
        return {name: y for name, y in trees.leaves(reference.run_rounded(inputs, invoke)) if isinstance(y, Tensor)}

    wanted = {kind: answers(probe.inputs) for kind, probe in probes.items()}

    def adopt(more: Edits, exactly: bool = True) -> bool:
        with contextlib.suppress(InputError):
            found = {kind: answers(_edited(probe.inputs, edits | more)) for kind, probe in probes.items()}
            if all(_alike(found[kind], wanted[kind], exactly) for kind in probes):
                edits.update(more)
                wanted.update(found)
                return True
        return False

    texts = [(place, text) for place, text in _blank(places, adopt) if isinstance(text, str)]
    for place, text in texts:  # the model may go by one word, as it may by a file's extension
        for word in _WORD.finditer(text):
            trial = text[: word.start()] + "x" * len(word[0]) + text[word.end() :]
            text = trial if adopt({place: trial}, exactly=same_numbers or not _is_phrase(text)) else text
    if not edits:
        return probes
    return {kind: replace(reference.expect(_edited(x.inputs, edits)), copied=x.copied) for kind, x in probes.items()}


def _is_phrase(text: str) -> bool:
    """As a prompt or a file's name is. One word names a choice, which the bundle should be checked with."""
    return len(_WORD.findall(text)) > 1


def _blank(parts: list[tuple[Place, Any]], adopt: Callable[[Edits], bool]) -> Iterator[tuple[Place, Any]]:
    """Blank as many at once as the model allows. Yields the leaves that it needs."""
    if not parts or adopt({place: _ABSENT for place, _ in parts}):
        return
    if len(parts) > 1:
        yield from _blank(parts[: len(parts) // 2], adopt)
        yield from _blank(parts[len(parts) // 2 :], adopt)
        return
    [(place, part)] = parts
    plain = [type(part)(1)] if type(part) in (int, float) else ["x"] if isinstance(part, str) else []
    if any(adopt({place: stand_in}) for stand_in in (None, *plain)):
        return
    if (children := trees.branches(part)) is None:
        yield place, part
    else:
        yield from _blank([((*place, key), child) for key, child in children.items()], adopt)


def _without_tensors(tree: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """The largest parts that hold no tensor."""
    if isinstance(tree, Named):
        yield from _children_without_tensors(tree.keywords, (*place, "keywords"))
    elif trees.tensors(tree):
        yield from _children_without_tensors(tree, place)
    else:
        yield place, tree


def _children_without_tensors(tree: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    for key, child in (trees.branches(tree) or {}).items():
        yield from _without_tensors(child, (*place, key))


def _edited(inputs: Inputs, edits: Edits) -> Inputs:
    """What is absent is left out of a dict, key and all, and is None anywhere else."""
    above = {place[:length] for place in edits for length in range(len(place))}

    def rebuilt(tree: Any, place: Place) -> Any:
        if place not in above:
            return edits.get(place, tree)
        children = {key: rebuilt(child, (*place, key)) for key, child in (trees.branches(tree) or {}).items()}
        if type(tree) is dict:
            return {key: child for key, child in children.items() if child is not _ABSENT}
        return trees.with_children(tree, {key: None if child is _ABSENT else child for key, child in children.items()})

    return rebuilt(inputs, ())


def _alike(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], exactly: bool) -> bool:
    return list(found) == list(wanted) and all(
        (x.shape, x.dtype) == (y.shape, y.dtype) and (torch.equal(x, y) if exactly else not x.isnan().any())
        for x, y in zip(found.values(), wanted.values(), strict=True)
    )
