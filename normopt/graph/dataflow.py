"""What one recorded forward pass consists of: values, the ops between them, and the module calls around those."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normopt.graph.reach import Mentions


@dataclass(frozen=True)
class Cause:
    """Something that stands in the way of rewrites, and that the user can remove."""

    text: str
    way_out: str


@dataclass(frozen=True)
class Exposure:
    """How a tensor comes into the hands of code that is not recorded."""

    phrase: str  # follows "the tensor"
    method: str | None = None  # the public method that returns it
    cause: Cause | None = None


HOOK = Cause("the layer has a hook", "Remove it before converting, and add it to the converted model if you need it.")
RETURNED, HOOKED = Exposure("is returned"), Exposure("is seen by a hook", cause=HOOK)


Home = tuple[nn.Module, str]  # the module that holds a tensor, and its name there


class Refused(Exception):
    """A site cannot be rewritten. The message is the reason that the user reads."""

    def __init__(self, reason: str | Cause, cause: Cause | None = None) -> None:
        super().__init__(reason.text if isinstance(reason, Cause) else reason)
        self.cause = reason if isinstance(reason, Cause) else cause


class Memory:
    """A storage, shared by a tensor and its views."""

    def __init__(self) -> None:
        self.writes: list[int] = []  # the times of in-place writes
        self.escape: str | None = None


class Value:
    """A tensor between two writes. An in-place op reads one value and makes another."""

    def __init__(self, tensor: Tensor, memory: Memory, constant: bool, producer: Op | None = None) -> None:
        self.shape = tuple(tensor.shape)
        self.dtype = tensor.dtype
        self.device = tensor.device
        self.contiguous = tensor.layout == torch.strided and tensor.is_contiguous()
        self.channels_last = (
            tensor.layout == torch.strided
            and tensor.dim() == 4
            and tensor.is_contiguous(memory_format=torch.channels_last)
        )
        self.memory = memory
        self.constant = constant  # depends on parameters and buffers alone
        self.producer = producer
        self.earlier: Value | None = None  # the same tensor before it was written
        self.shows_layout = False  # code asks for its strides, or could do something else that depends on them
        self.readers: list[Op] = []
        self.inspectors: list[Frame] = []  # the calls that ask a constant for its shape, dtype or device
        self.data: Tensor | None = None  # kept for a constant that meets an activation
        self.home: Home | None = None  # for a parameter, a buffer or a tensor attribute
        self.statistic = False  # a constant made from running statistics
        self.ragged = False  # its shape depends on tensor values
        self.stored = False  # outlives the forward pass without being returned
        self.seen_by: Exposure | None = None

    @property
    def escape(self) -> str | None:
        """Why this value must stay as it is, whatever its recorded readers do; a phrase that follows 'the tensor'."""
        return self.seen_by.phrase if self.seen_by else self.memory.escape

    def expose(self, reason: Exposure) -> None:
        self.seen_by = self.seen_by or reason

    def homes(self) -> set[Home]:
        """The stored tensors that this constant is made from."""
        sources = self.producer.inputs if self.producer else []
        return {self.home} if self.home else {home for source in sources for home in source.homes()}

    @property
    def computed(self) -> bool:
        """Whether the forward pass makes or changes this constant, instead of just reading it."""
        return self.producer is not None or bool(self.memory.writes)


@dataclass(eq=False, repr=False)
class Op:
    """One call of a torch function, with a Value in place of each tensor argument."""

    name: str  # without the underscores of `mul_` or `__mul__`
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    frame: Frame
    time: int
    outputs: list[Value] = field(default_factory=list)
    position: int = -1  # among the frame's steps; -1 for an op on constants alone
    result: Any = None  # with Values for tensors; `outputs` also has what it only writes, as `y[0] = 1` does

    def arg(self, index: int, name: str, default: Any = None) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    @property
    def activations(self) -> list[Value]:
        return [value for value in self.inputs if not value.constant]

    @property
    def writes(self) -> bool:
        return any(value.earlier and value.producer is self for value in self.outputs)

    @property
    def slot(self) -> Slot:
        return self.frame.module, self.position, self.name


# The place in a module's code that an op comes from: the same in every call of that module.
Slot = tuple[nn.Module, int, str]


@dataclass(eq=False, repr=False)
class Frame:
    """One call of a module."""

    module: nn.Module
    parent: Frame | None
    args: tuple[Any, ...] = ()  # positional arguments, with Values for tensors
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None  # with Values for tensors
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    steps: list[Op | Frame] = field(default_factory=list)  # the ops and calls that touch an activation
    method: str = "forward"
    reads_sizes: bool = False
    reads_device: bool = False
    branch: str | None = None  # where Python code chose a path by tensor values
    is_forked: bool = False  # whether a choice by tensor values, its own or a caller's, may have set its variables
    at_stake: Mentions = field(default_factory=Mentions)  # what the code on the paths that it chose among names
    held: list[Value] = field(default_factory=list)  # the values that this code could still read
    settings: list[Value] = field(
        default_factory=list
    )  # the constants that it read into Python, as `if self.flag` does

    @property
    def tensors_only(self) -> bool:
        """Whether it is called with positional tensors and nothing else."""
        return not self.kwargs and all(isinstance(arg, Value) for arg in self.args)

    @property
    def returns_tensor(self) -> bool:
        return isinstance(self.result, Value)

    def ancestors(self) -> Iterator[Frame]:
        """This call and the calls around it, innermost first."""
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    def within(self, module: nn.Module) -> bool:
        return any(frame.module is module for frame in self.ancestors())

    def route(self) -> list[Any]:
        """The steps as a list that is equal for two calls that took the same path."""
        return [step.name + "_" * step.writes if isinstance(step, Op) else step.module for step in self.steps]

    def values(self) -> Iterator[Value]:
        """Every value that this call's own code holds."""
        yield from self.inputs
        for step in self.steps:
            yield from step.inputs
            yield from step.outputs


@dataclass(eq=False, repr=False)
class Trace:
    """One forward pass."""

    ops: list[Op] = field(default_factory=list)  # those that touch an activation, in order
    frames: list[Frame] = field(default_factory=list)
    draws: bool = False  # whether it may have drawn random numbers
    caller: Frame | None = None  # holds the steps of a method other than `forward`
    state: dict[int, list[Value]] = field(default_factory=dict)  # by id() of each parameter or buffer that was used
    attributes: dict[nn.Module, list[Value]] = field(default_factory=dict)  # plain tensor attributes
    written: set[nn.Module] = field(default_factory=set)  # the modules of which a plain attribute was changed
    inputs: list[Value] = field(default_factory=list)  # as the call leaves them
    outputs: list[Value] = field(default_factory=list)


def values_in(tree: Any) -> list[Value]:
    """The Values in recorded arguments."""
    if isinstance(tree, Value):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    if not isinstance(tree, (tuple, list)):
        return []
    return [value for child in tree if type(child) is not int for value in values_in(child)]


def same_constant(a: Any, b: Any) -> bool:
    """Whether two recorded arguments are equal, up to the last bit that a recomputation may change."""
    a, b = (side.data if isinstance(side, Value) else side for side in (a, b))
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return not isinstance(a, Tensor) and not isinstance(b, Tensor) and bool(a == b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a is b or torch.equal(a, b) or (a.is_floating_point() and torch.allclose(a, b, rtol=1e-6, atol=0))
