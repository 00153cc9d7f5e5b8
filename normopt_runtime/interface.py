"""What a model takes and returns: names, dtypes and shapes, and the structure of its result."""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class TensorSpec(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]  # a size, the name of an open axis, or "?" for one that is computed from those

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Interface:
    """Takes each input's and output's name, dtype and shape. Raises ValueError for a malformed structure."""

    def __init__(self, file: str, inputs: Sequence[Any], outputs: Sequence[Any], structure: Any) -> None:
        self.inputs, self.outputs = (
            tuple(TensorSpec(name, np.dtype(dtype), shape) for name, dtype, shape in side) for side in (inputs, outputs)
        )
        self.assemble = _assembler(structure, len(self.outputs))
        self._names = [spec.name for spec in self.inputs]
        self._takes = f"{file} takes ({', '.join(map(str, self.inputs))})"

    def arrays(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[np.ndarray]:
        """The arguments, in the order of the inputs. Raises TypeError."""
        if kwargs or len(args) != len(self._names):
            rest = self._names[len(args) :]
            if len(args) > len(self._names) or kwargs.keys() != set(rest):
                named = f" and {', '.join(kwargs)} by name" if kwargs else ""
                raise TypeError(f"{self._takes}, but got {len(args)} by position{named}")
            args = *args, *map(kwargs.get, rest)
        arrays = list(map(np.asarray, args))
        for given, x, (name, dtype, _) in zip(args, arrays, self.inputs, strict=True):
            if x.dtype != dtype and (x.dtype.kind, x.itemsize) != (dtype.kind, dtype.itemsize):  # in any byte order
                if x.dtype.kind not in "biufc":
                    raise TypeError(f"{self._takes}, but {name} is a {type(given).__name__} that holds no numbers")
                raise TypeError(f"{self._takes}, but {name} is {x.dtype.name}. Convert it with .astype('{dtype}').")
        return arrays


def _assembler(tree: Any, count: int, depth: int = 0) -> Callable[[Sequence[np.ndarray]], Any]:
    """A function that puts the outputs into the model's structure."""
    if depth > 64 or not isinstance(tree, dict) or len(tree) != 1:
        raise ValueError("the structure is not a tree of at most 64 levels")
    ((kind, content),) = tree.items()
    if kind == "output" and type(content) is int and 0 <= content < count:
        return operator.itemgetter(content)
    if kind == "value":
        text = json.dumps(content)
        return lambda _: json.loads(text)  # a copy, which the caller may change
    if kind in ("tuple", "list") and isinstance(content, list):
        parts, collect = [_assembler(part, count, depth + 1) for part in content], tuple if kind == "tuple" else list
        return lambda outputs: collect([part(outputs) for part in parts])
    if kind == "dict" and isinstance(content, list) and all(map(_is_item, content)):
        items = [(key, _assembler(part, count, depth + 1)) for key, part in content]
        return lambda outputs: {key: part(outputs) for key, part in items}
    raise ValueError(f"the structure has a malformed {kind!r:.80}")


def _is_item(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and not isinstance(item[0], list | dict)
