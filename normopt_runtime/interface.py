"""What a model takes and returns: names, dtypes and shapes, and the structure of its result."""

import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from normopt_runtime.container import field
from normopt_runtime.errors import Refused

Shapes = tuple[tuple[int, ...], ...]


class TensorSpec(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]  # a size, the name of an open axis, or "?" for one that is computed from those

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Interface:
    """Of a table that the runtime has accepted. Raises ValueError if the two do not go together."""

    def __init__(self, file: str, table: dict[str, Any], interface: dict[str, Any]) -> None:
        self.axes: list[str] = table["axes"]
        self.inputs, self.outputs = (_specs(table, interface, side) for side in ("inputs", "outputs"))
        self.assemble = _assembler(field(interface, "structure", dict), len(self.outputs))
        self._names = [spec.name for spec in self.inputs]
        self._takes = f"{file} takes ({', '.join(map(str, self.inputs))})"
        if {size for view in table["inputs"] for size in view[3] if isinstance(size, str)} != set(self.axes):
            raise ValueError("the inputs' open sizes are not the program's axes")
        if len({view[0] for view in table["inputs"]}) < len(self.inputs) or len({*self._names}) < len(self.inputs):
            raise ValueError("two inputs have the same name or buffer")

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

    def axis_sizes(self, shapes: Shapes) -> dict[str, int]:
        """In the program's order. Raises `Refused`."""
        found: dict[str, int] = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            fault = f"{self._takes}, but {spec.name} has the shape {list(shape)}"
            if len(shape) != len(spec.shape):
                raise Refused(fault)
            for wanted, size in zip(spec.shape, shape, strict=True):
                if isinstance(wanted, int) and size != wanted:
                    raise Refused(f"{fault}. For another size, convert the model with that axis in --dynamic.")
                if isinstance(wanted, str) and found.setdefault(wanted, size) != size:
                    raise Refused(f"{fault}, and {wanted} is {found[wanted]} elsewhere")
        return {axis: found[axis] for axis in self.axes}


def _specs(table: dict[str, Any], interface: dict[str, Any], side: str) -> tuple[TensorSpec, ...]:
    names, views, axes = field(interface, side, list), table[side], set(table["axes"])
    if len(names) != len(views) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"the {side} do not have one name each")
    if any(view[1] == "bfloat16" for view in views):
        raise ValueError(f"the {side} cannot be bfloat16, which numpy lacks")
    return tuple(
        TensorSpec(name, np.dtype(dtype), tuple(n if isinstance(n, int) or n in axes else "?" for n in shape))
        for name, (_, dtype, _, shape, _) in zip(names, views, strict=True)
    )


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
