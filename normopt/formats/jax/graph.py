"""A captured model as plain data, which passes from the process that has torch to the one that has jax."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Value:
    """Among a node's arguments: an input, or the result of an earlier node."""

    name: str


@dataclass(frozen=True)
class Kind:
    """A tensor's type. An open size is an expression, such as "batch"."""

    dtype: str
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Node:
    name: str
    operator: str  # a key of the table: "add.Tensor", or "relu" for a default overload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # a Kind, a list of them, or None for a size
    module: str = ""
    line: str | None = None

    def place(self) -> str:
        return f"{self.operator} in {self.module or '(model)'}" + (f" ({self.line})" if self.line else "")


@dataclass(frozen=True)
class Graph:
    """Also an argument of `cond` and `while_loop`."""

    inputs: list[str]
    nodes: list[Node]
    outputs: list[Any]


@dataclass(frozen=True)
class Program:
    graph: Graph  # its inputs are the weights, and then the model's
    weights: dict[str, Kind]  # by the name in the file
    inputs: list[Kind]
    outputs: Any  # the model's containers, around positions in the graph's outputs
    precision: str | None = None  # of the products' operands; None for their own
    constraints: tuple[str, ...] = ()  # on the open sizes, which jax checks on each call


@dataclass(frozen=True)
class TrainingProgram:
    program: Program  # its graph also takes a key, last, and also returns the new buffers, last
    parameters: dict[str, Kind]  # by their names in the state_dict
    buffers: dict[str, Kind]
    names: dict[str, list[str]]  # for each weight of the program: all its names among those
    frozen: frozenset[str]  # the parameters that get no gradient
    constants: dict[str, Any] = field(default_factory=dict)  # the values of the program's other weights
