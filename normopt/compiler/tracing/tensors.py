"""The tensors that a traced model holds: stand-ins with open sizes, the example's values behind them, and constants."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.recording import Op, Unplannable
from normopt.compiler.sizes import Axes, Int, Size, value
from normopt.compiler.tracing.numbers import wrapped
from normopt.compiler.views import CHANNELS_LAST, Buffer, View, order_of
from normopt.ops import seals


@dataclass(eq=False)
class Memory:
    """What lies behind a buffer, for as long as the model holds a tensor in it."""

    values: Tensor  # for the example
    varies: bool  # whether it depends on the input's values, or only on `sizes` and constants
    sizes: set[Int] = field(default_factory=set)
    is_written: bool = False  # then it never ends as a constant, so that its steps stay, in their order


class Traced(Tensor):
    """It has the sizes of `view_`, and no memory that torch could see."""

    view_: View
    memory_: Memory
    alias_: Hashable  # see `Copies`
    solved_: int  # how much was known of the sizes when `view_` was last brought up to date
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("this tensor was kept from a call that was traced, and holds no values")


class Tensors:
    """Those of one trace. `refuse` makes the error that ends it."""

    def __init__(self, axes: Axes, refuse: Callable[[str], Unplannable]) -> None:
        self._axes, self._refuse = axes, refuse
        self.memory: weakref.WeakValueDictionary[Buffer, Memory] = weakref.WeakValueDictionary()
        self._buffers: dict[Buffer, Memory | None] = {}  # with the memory of each that may end as a constant
        # The storages of constants: those that the call has computed, that an Op holds, and that have become buffers.
        self.made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._read: weakref.WeakSet[Any] = weakref.WeakSet()
        self._adopted: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()

    def traced(self, view: View, alias: Hashable = None) -> Traced:
        """It is empty at every shape or at none, which spares all that follows from asking."""
        for size in view.shape:
            if isinstance(size, Size) and not self._axes.holds("le", 1, size):
                self._axes.fix(size)
        view, make = view.mapped(self._axes.now), Tensor._make_wrapper_subclass
        shape, strides = ([wrapped(n) for n in numbers] for numbers in (view.shape, view.tensor_strides()))
        x = make(Traced, shape, strides, wrapped(view.offset), dtype=view.dtype, device=torch.device("cpu"))
        x.view_, x.memory_, x.solved_ = view, self.memory[view.buffer], self._axes.solved
        x.alias_ = alias or view.buffer
        return x

    def new(self, memory: Memory, shape: Sequence[Int], orders: Sequence[Sequence[int]] = ()) -> Traced:
        """Dense, and laid out as its values are. Where a size of 1 leaves that open, in one of these orders."""
        shape, values = [self._axes.now(size) for size in shape], memory.values
        if list(map(value, shape)) != list(values.shape):
            raise self._refuse(f"an operator gives the shape {list(values.shape)}, where {shape} was expected")

        def fits(order: Sequence[int]) -> bool:
            return len(order) == len(shape) and values.permute([*order]).is_contiguous()

        order = next(filter(fits, [*orders, range(len(shape)), CHANNELS_LAST]), None)
        view = View.new(shape, values.dtype, order or order_of(values.shape, values.stride()))
        if order is None and not fits(view.order()):
            values = values.new_empty_strided(values.shape, list(map(value, view.tensor_strides()))).copy_(values)
        self._hold(view.buffer, memory := Memory(values, memory.varies, {*memory.sizes, *shape}))
        return self.traced(view)

    def _hold(self, buffer: Buffer, memory: Memory, keep: bool = False) -> None:
        self.memory[buffer], self._buffers[buffer] = memory, memory if keep or not memory.varies else None

    def current(self, x: Traced) -> View:
        if x.solved_ != self._axes.solved:
            x.view_, x.solved_ = x.view_.mapped(self._axes.now), self._axes.solved
        return x.view_

    def view(self, x: Tensor) -> View | None:
        """None for a constant."""
        if isinstance(x, Traced):
            return self.current(x)
        if not seals.is_plain(x) or not x.is_cpu:
            raise self._refuse("it uses a tensor that is not an ordinary dense one on the CPU")
        buffer = self._adopted.get(x.untyped_storage()) if self._adopted else None
        return View.strided(buffer, int(x.storage_offset()), x.shape, x.stride(), x.dtype) if buffer else None

    def is_adopted(self, x: Tensor) -> bool:
        return bool(self._adopted) and seals.is_plain(x) and x.untyped_storage() in self._adopted

    def views(self, tensors: Iterable[Tensor]) -> list[View]:
        """Of those that are not constants."""
        return [view for view in map(self.view, tensors) if view]

    def aliases(self, tensors: Iterable[Tensor]) -> list[tuple[View, Hashable]]:
        """Those views, each with its alias."""
        return [(view, getattr(x, "alias_", view.buffer)) for x in tensors if (view := self.view(x))]

    def _constant(self, x: Tensor) -> Tensor:
        """Whose memory stays, whatever is done to the model's."""
        self._read.add(x.untyped_storage())
        return x.detach() if x.untyped_storage() in self.made else seals.copy(x)

    def argument(self, x: Tensor) -> View | Tensor:
        """As an Op holds it."""
        return self.view(x) or self._constant(x)

    def example(self, x: Tensor) -> Tensor:
        if not (view := self.view(x)):
            return x
        values = self.memory[view.buffer].values
        shape, strides = ([value(n) for n in numbers] for numbers in (view.shape, view.tensor_strides()))
        return values.as_strided(shape, strides, int(values.storage_offset()) + value(view.offset))

    def with_view(self, x: Tensor) -> Tensor:
        """A constant gets a view too, so that it can have open sizes."""
        if self.view(x):
            return x
        view = View.constant(values := self._constant(x))
        self._hold(view.buffer, Memory(values, False))
        return self.traced(view)

    def may_write(self, x: Tensor) -> bool:
        if view := self.view(x):
            return view.buffer.data is None
        return x.untyped_storage() in self.made and x.untyped_storage() not in self._read

    def adopt(self, x: Tensor) -> tuple[Tensor, View]:
        """Make a constant's storage a buffer. Returns what that holds at first, and the view to copy it to."""
        whole = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
        view = View.new(whole.shape, x.dtype)
        self._adopted[x.untyped_storage()] = view.buffer
        self._hold(view.buffer, Memory(whole, False), keep=True)
        return whole.clone(), view

    def settle(self, ops: list[Op]) -> list[Op]:
        """The ops that are needed in the end. What depends on sizes alone is a constant if those have been fixed."""
        constants = {}
        for buffer, memory in self._buffers.items():
            buffer.size = self._axes.now(buffer.size)
            is_steady = memory and not memory.varies and not memory.is_written
            if memory and is_steady and all(isinstance(self._axes.now(x), int) for x in memory.sizes):
                constants[buffer] = memory.values
        kept = [op for op in ops if not all(y.buffer in constants for y in op.outputs)]
        for buffer in constants.keys() - {y.buffer for op in kept for y in op.outputs}:
            buffer.data = constants[buffer]
        return kept

    def settled(self, x: View) -> View | Tensor:
        x = x.mapped(self._axes.now)
        return x if x.buffer.data is None or x.is_open() else x.over(x.buffer.data)
