"""The trace itself. Each operator also runs on the example, which gives its result's dtype and layout, and checks the
rule for its shape."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.compiler.effects import obstacle_in, written_places
from normopt.compiler.modes import OperatorMode, is_composite, without_modes
from normopt.compiler.recording import Kernel, Op, Recording, Unplannable, arguments_of, assembler, map_arguments
from normopt.compiler.sizes import Axes, Int, Size, value
from normopt.compiler.steps.base import LOWERINGS
from normopt.compiler.steps.pointwise import INTEGERS
from normopt.compiler.tracing import shapes
from normopt.compiler.tracing.aliases import ALIASES, inferred, reshaped
from normopt.compiler.tracing.decompositions import DECOMPOSITIONS
from normopt.compiler.tracing.numbers import unwrapped, wrapped
from normopt.compiler.tracing.retracing import with_open_conversions
from normopt.compiler.views import Buffer, View, order_of
from normopt.graph.kinds import function_name
from normopt.graph.places import is_model_code, place
from normopt.ops import backend, seals
from normopt.ops.native.narrow import NarrowConvolver

aten = torch.ops.aten
_torch: Any = torch
_SYMBOLIC: Any = torch.SymInt | torch.SymFloat | torch.SymBool
_WHOLE = aten.scaled_dot_product_attention.default, aten.rms_norm.default, aten.lstm.input
_COMPUTED = torch.float32, *INTEGERS
_READS_MEMORY = {"stride", "storage_offset", "data_ptr", "untyped_storage", "storage", "numpy", "tolist", "array"}


@dataclass(eq=False)
class _Memory:
    """What lies behind a buffer, for as long as the model holds a tensor in it."""

    values: Tensor  # for the example
    varies: bool  # whether it depends on the input's values, or only on `sizes` and constants
    sizes: set[Int] = field(default_factory=set)


class Traced(Tensor):
    """It has the sizes of `view_`, and no memory that torch could see."""

    view_: View
    memory_: _Memory
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, view: View, memory: _Memory) -> "Traced":
        sizes = [list(map(wrapped, numbers)) for numbers in (view.shape, view.tensor_strides())]
        x = _torch.Tensor._make_wrapper_subclass(cls, *sizes, wrapped(view.offset), dtype=view.dtype, device="cpu")
        x.view_, x.memory_ = view, memory
        return x  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError("this tensor was kept from a call that was traced, and holds no values")


@dataclass(eq=False)
class _MaybeView:
    """`reshape` or `contiguous` made a copy of `x`. Where some size is 1, torch might not, and a write would show."""

    x: View
    copies: Callable[[View], bool]
    other: Buffer  # which one of the two must not be read after a write to the one that this is listed under


def trace(call: Callable[[list[Tensor]], Any], inputs: list[Tensor], names: Sequence[Mapping[int, str]]) -> Recording:
    """`names` has the open axes of each input, by position. The trace may tie some of them to their sizes."""
    sizes = {name: x.shape[axis] for x, own in zip(inputs, names, strict=True) for axis, name in own.items()}
    return with_open_conversions(lambda note: _Tracer(Axes(sizes, lambda: note() or _place())).run(call, inputs, names))


def _place() -> str | None:
    frames = list(traceback.walk_stack(sys._getframe()))
    outermost = next((n for n, (frame, _) in enumerate(frames) if frame.f_code is _Tracer.run.__code__), 0)
    return place(frames[:outermost])


class _Tracer:
    def __init__(self, axes: Axes) -> None:
        self._axes = axes
        self._memory: weakref.WeakValueDictionary[Buffer, _Memory] = weakref.WeakValueDictionary()
        self._buffers: dict[Buffer, _Memory | None] = {}  # with the memory of each that may end as a constant
        self._read: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages of the constants that an Op holds
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages of the constants that the call has computed
        self._taken: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()  # those that have a buffer
        self._ops: list[Op] = []
        self._inputs: list[View] = []
        self._maybe_views: dict[Buffer, list[_MaybeView]] = {}
        self._suspects: dict[Buffer, list[_MaybeView]] = {}  # by the buffer that a write may have reached too
        self._has_gaps = False
        self._obstacle: Unplannable | None = None

    def run(
        self, call: Callable[[list[Tensor]], Any], inputs: list[Tensor], names: Sequence[Mapping[int, str]]
    ) -> Recording:
        given = []
        for x, own in zip(inputs, names, strict=True):
            shape = [self._axes.sizes[own[n]] if n in own else size for n, size in enumerate(x.shape)]
            given.append(self._new(x.detach(), shape, _Memory(x, True)))
        self._inputs = [x.view_ for x in given]
        self._has_gaps = any(x.memory_.values.stride() != own.stride() for x, own in zip(given, inputs, strict=True))
        # Below autograd, a composite operator is shown before torch takes it apart.
        below = _torch._C._AutoDispatchBelowADInplaceOrView()
        with torch.no_grad(), below, _Functions(self), _Operators(self), backend.recorded_by(self._kernel):
            output = call(list(given))
        if self._obstacle:  # which the model has caught
            raise self._obstacle
        output = trees.map_leaves(self._plain_number, output)
        with _torch._C._DisableTorchDispatch():
            return self._finish([self._argument(x) for x in trees.tensors(output)], output)

    def _plain_number(self, x: Any) -> Any:
        if isinstance(x, torch.Size):
            return torch.Size(map(int, x))
        return self._axes.fix(unwrapped(x)) if isinstance(x, _SYMBOLIC) else x

    def _finish(self, outputs: list[View | Tensor], output: Any) -> Recording:
        """With all that has been learnt of the sizes. What depended on those alone may be a constant now."""
        axes = self._axes
        self._note_reads(arguments_of(View, outputs))
        for buffer, memory in self._buffers.items():
            buffer.size = axes.now(buffer.size)
            if memory and not memory.varies and all(isinstance(axes.now(x), int) for x in memory.sizes):
                buffer.data = memory.values

        def final(x: View) -> View | Tensor:
            x = x.mapped(axes.now)
            return x if x.buffer.data is None or x.is_open() else x.over(x.buffer.data)

        ops = [op for op in self._ops if op.outputs[0].buffer.data is None]
        ops = [Op(op.function, *map_arguments(axes.now, Size, map_arguments(final, View, op[1:]))) for op in ops]
        results = map_arguments(final, View, outputs)
        strides = [x.tensor_strides() if isinstance(x, View) else x.stride() for x in results]
        return Recording([x.mapped(axes.now) for x in self._inputs], ops, results, strides, assembler(output), (), axes)

    def refuse(self, reason: str) -> Unplannable:
        self._obstacle = self._obstacle or Unplannable(reason + (f" ({where})" if (where := _place()) else ""))
        return self._obstacle

    def _new(self, values: Tensor, shape: Sequence[Int], memory: _Memory, like: Sequence[View] = ()) -> Traced:
        """Dense, and laid out as these values are. Where a size of 1 leaves that open, as one of `like` is."""
        shape = [self._axes.now(size) for size in shape]
        if list(map(value, shape)) != list(values.shape):
            raise self.refuse(f"an operator gives the shape {list(values.shape)}, where {shape} was expected")

        def fits(order: Sequence[int]) -> bool:
            return len(order) == len(shape) and values.permute([*order]).is_contiguous()

        own = order_of(values.shape, values.stride())
        order = next(filter(fits, [*(x.order() for x in like), range(len(shape))]), own)
        view = View.new(shape, values.dtype, order)
        if not fits(order):
            values = values.new_empty_strided(values.shape, list(map(value, view.tensor_strides()))).copy_(values)
        self._hold(view.buffer, memory := _Memory(values, memory.varies, {*memory.sizes, *shape}))
        return Traced.of(view, memory)

    def _hold(self, buffer: Buffer, memory: _Memory, keep: bool = False) -> None:
        self._memory[buffer], self._buffers[buffer] = memory, memory if keep or not memory.varies else None

    def _view(self, x: Tensor) -> View | None:
        """None for a constant."""
        if isinstance(x, Traced):
            return x.view_.mapped(self._axes.now)
        if not seals.is_plain(x) or not x.is_cpu:
            raise self.refuse("it uses a tensor that is not an ordinary dense one on the CPU")
        buffer = self._taken.get(x.untyped_storage())
        return buffer and View.strided(buffer, int(x.storage_offset()), x.shape, x.stride(), x.dtype)

    def _constant(self, x: Tensor) -> Tensor:
        """Whose memory stays, whatever is done to the model's."""
        return x.detach() if x.untyped_storage() in self._made else seals.copy(x)

    def _argument(self, x: Tensor) -> View | Tensor:
        view = self._view(x)
        if view is None:
            self._read.add(x.untyped_storage())
            return self._constant(x)
        return view

    def _values(self, x: View) -> Tensor:
        values = self._memory[x.buffer].values
        strides = list(map(value, x.tensor_strides()))
        return values.as_strided(list(map(value, x.shape)), strides, values.storage_offset() + value(x.offset))

    def _take(self, x: Tensor) -> View:
        """A constant as a view, so that it can have open sizes."""
        view = View.constant(values := self._constant(x))
        self._read.add(x.untyped_storage())
        self._hold(view.buffer, _Memory(values, False))
        return view

    def _fix(self, given: Any) -> None:
        for size in arguments_of(Size, given):
            self._axes.fix(size)

    def operator(self, operator: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """With the mode switched off."""
        tensors, numbers = arguments_of(Tensor, (args, keywords)), arguments_of(_SYMBOLIC, (args, keywords))
        args, keywords = map_arguments(unwrapped, _SYMBOLIC, (args, keywords)) if numbers else (args, keywords)
        name, views = operator._opname, [view for x in tensors if (view := self._view(x))]
        if not views and not arguments_of(Size, (args, keywords)):
            return self._compute_constant(operator, args, keywords, tensors)
        if torch.Tag.inplace_view in operator.tags:
            raise self.refuse(f"it reshapes a tensor in place, with {name}")
        if name in ALIASES and not isinstance(args[-1], torch.dtype):
            found = ALIASES[name](self._axes, views[0] if views else self._take(args[0]), *args[1:], **keywords)
            return map_arguments(self._traced, View, found)
        if operator.is_view:
            return self._other_view(operator, args, keywords)
        return self._compute(operator, operator, shapes.rule_for(operator), args, keywords)

    def _traced(self, x: View) -> Traced:
        x = x.mapped(self._axes.now)
        return Traced.of(x, self._memory[x.buffer])

    def _other_view(self, operator: Any, args: Any, keywords: dict[str, Any]) -> Any:
        x = self._view(args[0]) or self._take(args[0])
        self._fix((x, x.buffer.size, args[1:], keywords))
        start = self._memory[x.buffer].values.storage_offset()
        y = operator(self._values(x), *map_arguments(value, Size, args[1:]), **map_arguments(value, Size, keywords))
        if not isinstance(y, Tensor) or y.dtype != x.dtype or start or y.is_conj() or y.is_neg():
            raise self.refuse(f"it takes a view with {operator._opname}")
        return self._traced(View.strided(x.buffer, int(y.storage_offset()), y.shape, y.stride(), y.dtype))

    def _written(self, operator: Any, args: Any, keywords: dict[str, Any]) -> list[Tensor]:
        places = [] if isinstance(operator, Kernel) else written_places(operator)
        written = arguments_of(Tensor, [args[n] if n < len(args) else keywords.get(key) for n, key in places])
        for x in written:
            view = self._view(x)
            if view and any(view.buffer is given.buffer for given in self._inputs):
                raise self.refuse("it writes to its input")
            storage = None if view else x.untyped_storage()
            if view.buffer.data is not None if view else storage not in self._made or storage in self._read:
                raise self.refuse("it writes to a weight, a buffer or a constant that it has used")
        return written

    def _compute_constant(self, operator: Any, args: Any, keywords: dict[str, Any], tensors: list[Tensor]) -> Any:
        if obstacle := obstacle_in(operator, args, keywords, False):
            raise self.refuse(obstacle)
        self._written(operator, args, keywords)
        result = operator(*args, **keywords)
        known = [] if operator._opname == "lift_fresh" else [x.untyped_storage() for x in tensors]
        storages = (x.untyped_storage() for x in arguments_of(Tensor, result) if seals.is_plain(x))
        self._made.update(new for new in storages if not any(new is old for old in known))
        return result

    def _compute(self, operator: Any, run: Any, rule: shapes.Rule | None, args: Any, keywords: dict[str, Any]) -> Any:
        name = "" if isinstance(operator, Kernel) else operator._opname
        written = self._written(operator, args, keywords)
        tensors = arguments_of(Tensor, (args, keywords))
        views = [view for x in tensors if (view := self._view(x)) and not name.startswith("new_")]
        read = [] if name.endswith("_like") else [self._memory[view.buffer] for view in views]
        varies = any(memory.varies for memory in read)
        sizes = set(arguments_of(Size, (views, args, keywords))).union(*(m.sizes for m in read if not varies))

        def example(x: Tensor) -> Tensor:
            return self._values(view) if (view := self._view(x)) else x

        real_args, real_keywords = map_arguments(example, Tensor, map_arguments(value, Size, (args, keywords)))
        if name and (obstacle := obstacle_in(operator, real_args, real_keywords, varies)):
            raise self.refuse(obstacle)
        is_target = [self._view(x) for x in written]
        for x in (x for x, view in zip(written, is_target, strict=True) if view is None and varies):
            self._adopt(x)
        result = run(*real_args, **real_keywords)
        results = arguments_of(Tensor, result)
        if varies and not results:
            raise self.refuse(f"it reads computed values in Python, with {name}")
        is_kept = rule and name.removesuffix("_") in LOWERINGS and all(x.dtype in _COMPUTED for x in results)
        is_open = any(isinstance(self._axes.now(size), Size) for size in sizes)
        if not varies and not any(is_target) and not (is_kept and is_open and not written):
            self._fix(list(sizes))
            self._made.update(x.untyped_storage() for x in results if not written)
            return result

        given = map_arguments(self._argument, Tensor, (args, keywords))
        self._note_reads(arguments_of(View, given))
        if rule is None or "out" in keywords:
            self._fix(given)
            found: Sequence[shapes.Shape] = [x.shape for x in results]
        else:
            found = rule(self._axes, *given[0], **given[1])
        targets = [view for x in written if (view := self._view(x))]
        for view in targets:
            self._note_write(view, found[0])
        originals = {
            id(values): x for x, values in zip(tensors, arguments_of(Tensor, (real_args, real_keywords)), strict=True)
        }
        is_free = rule is shapes.pointwise and keywords.get("memory_format") in (None, torch.preserve_format)
        like = [view for view in views if is_free and view.shape == tuple(found[0])]
        made = [
            originals[id(x)] if written and id(x) in originals else self._new(x, shape, _Memory(x, varies, sizes), like)
            for x, shape in zip(results, found, strict=False)
        ]
        self._ops.append(Op(operator, *given, [self._argument(x) for x in made], targets, _place()))
        remaining = iter(made)
        return map_arguments(lambda _: next(remaining), Tensor, result)

    def _adopt(self, x: Tensor) -> None:
        """As in `y = torch.zeros(...)` and then `y[0] = x`."""
        whole = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
        view = View.new(whole.shape, x.dtype)
        self._ops.append(Op(aten.clone.default, (whole.clone(),), {}, [view], []))
        self._taken[x.untyped_storage()] = view.buffer
        self._hold(view.buffer, _Memory(whole, True), keep=True)

    def _note_write(self, x: View, shape: shapes.Shape) -> None:
        shapes.require_alike(self._axes, x.shape, shape)
        self._memory[x.buffer].varies = True  # so that its steps stay, in their order
        pending, seen = [x.buffer], {x.buffer}
        while pending:
            for link in self._maybe_views.get(pending.pop(), ()):
                if link.other not in seen:
                    self._suspects.setdefault(link.other, []).append(link)
                    seen.add(link.other)
                    pending.append(link.other)

    def _note_reads(self, views: list[View]) -> None:
        for link in (link for view in views for link in self._suspects.pop(view.buffer, ())):
            self.keep_answer(link.x, link.copies)

    def keep_answer(self, x: View, is_gapped: Callable[[View], bool]) -> None:
        """Rule out the shapes at which a test of the strides could fail because some sizes are 1."""
        x = x.mapped(self._axes.now)
        for axis, size in enumerate(x.shape):
            if isinstance(size, Size):
                if is_gapped(without := x.narrowed(axis, 0, 1)):
                    x = without
                elif self._axes.holds("eq", size, 1):
                    raise self.refuse("what it computes depends on its tensors' strides")

    def laid_out(self, x: Traced, copies: Callable[[View], bool], memory_format: torch.memory_format) -> Tensor:
        """`x`, or a copy if its strides call for one."""
        view = x.view_.mapped(self._axes.now)
        if not copies(view):
            return x
        y: Traced = self.operator(aten.clone.default, (x,), {"memory_format": memory_format})
        if view.is_open() and isinstance(y, Traced):
            for one, other in (view.buffer, y.view_.buffer), (y.view_.buffer, view.buffer):
                self._maybe_views.setdefault(one, []).append(_MaybeView(view, copies, other))
        return y

    def reshape(self, x: Traced, size: Sequence[Any]) -> Any:
        old = x.view_.mapped(self._axes.now).shape
        shape = inferred(self._axes, old, map_arguments(unwrapped, _SYMBOLIC, list(size)))

        def copies(view: View) -> bool:
            if view.shape == tuple(map(self._axes.now, old)):
                return reshaped(view, [self._axes.now(size) for size in shape]) is None
            lost = {size: 1 for size, now in zip(old, view.shape, strict=True) if now == 1}
            return reshaped(view, [lost.get(size, size) for size in shape]) is None and all(x in shape for x in lost)

        return self.operator(aten.view.default, (self.laid_out(x, copies, torch.contiguous_format), shape), {})

    def contiguous(self, x: Traced, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        return self.laid_out(x, functools.partial(_is_gapped, memory_format), memory_format)

    def _kernel(self, kernel: Any, reference: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not isinstance(kernel, NarrowConvolver):
            return reference(*args)
        with without_modes(), backend.recorded_by(None):
            run = functools.partial(backend.run, kernel, reference)
            return self._compute(Kernel(kernel, reference), run, shapes.narrow_layer, args, {})

    def function(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        name = function_name(function)
        if args and isinstance(args[0], Traced):
            caller = sys._getframe(2)
            if name in _READS_MEMORY and (is_model_code(caller) or name not in ("stride", "storage_offset")):
                raise self.refuse(f"it reads a computed tensor's memory in Python, with {name}")
            if name == "is_contiguous":
                if self._has_gaps and is_model_code(caller):  # which its stand-in has not
                    raise self.refuse("it asks about the strides of an input that has gaps")
                is_gapped = functools.partial(_is_gapped, keywords.get("memory_format", torch.contiguous_format))
                if (gapped := is_gapped(view := args[0].view_.mapped(self._axes.now))) and is_model_code(caller):
                    self.keep_answer(view, is_gapped)
                return not gapped
        return function(*args, **keywords)

    def dispatch(self, mode: "_Operators", operator: Any, args: Any, keywords: dict[str, Any]) -> Any:
        is_traced = any(isinstance(x, Traced | _SYMBOLIC) for x in arguments_of(Tensor | _SYMBOLIC, (args, keywords)))
        if operator in (aten.reshape.default, aten.contiguous.default) and isinstance(args[0], Traced):
            return getattr(self, operator._opname)(*args, **keywords)
        if is_traced and operator in DECOMPOSITIONS:
            with mode:
                if (result := DECOMPOSITIONS[operator](*args, **keywords)) is not NotImplemented:
                    return result
        if operator in _WHOLE or not is_composite(operator):
            return self.operator(operator, args, keywords)
        composite, count = (
            functools.partial(operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd),
            len(self._ops),
        )
        try:
            with mode:
                return composite(*args, **keywords)
        except RuntimeError as error:
            if "symbolic sizes" not in str(error) or any(op.written for op in self._ops[count:]):
                raise
        self._fix([x.view_ for x in arguments_of(Traced, (args, keywords))])
        args, keywords = map_arguments(lambda x: self._traced(x.view_), Traced, (args, keywords))
        with mode:
            return composite(*args, **keywords)


def _is_gapped(memory_format: torch.memory_format, x: View) -> bool:
    is_last = memory_format in (torch.channels_last, torch.channels_last_3d)
    return not (x.moved_last(1) if is_last and len(x.shape) > 3 else x).is_contiguous()


class _Functions(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._tracer.function(func, args, kwargs or {})


class _Operators(OperatorMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction(), _torch._C._AutoDispatchBelowADInplaceOrView():
            return self._tracer.dispatch(self, func, args, kwargs or {})
