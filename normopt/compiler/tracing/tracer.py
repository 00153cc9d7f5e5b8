"""Run a model's code on tensors whose sizes are open, and see each operator that it comes down to."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.compiler.modes import OperatorMode, is_composite, without_modes
from normopt.compiler.recording import Op, Recording, arguments_of, assembler, map_arguments
from normopt.compiler.sizes import Axes, Size
from normopt.compiler.tracing.caches import missing_caches
from normopt.compiler.tracing.copies import gaps_for_format
from normopt.compiler.tracing.decompositions import DECOMPOSITIONS
from normopt.compiler.tracing.disguise import as_plain_numbers
from normopt.compiler.tracing.numbers import SYMBOLIC, unwrapped
from normopt.compiler.tracing.operators import Operators
from normopt.compiler.tracing.retracing import with_open_conversions
from normopt.compiler.tracing.shortcuts import SHORTCUTS
from normopt.compiler.tracing.tensors import Memory, Traced
from normopt.compiler.views import CHANNELS_LAST, View
from normopt.graph.kinds import function_name
from normopt.graph.places import is_model_code, place
from normopt.ops import backend
from normopt.ops.native.narrow import NarrowConvolver

aten = torch.ops.aten
_C: Any = torch._C  # its stubs lack the guards
_WHOLE = aten.scaled_dot_product_attention.default, aten.rms_norm.default, aten.lstm.input, aten.gru.input
# These return a view or a copy, as the strides allow.
_BY_STRIDES: dict[Any, Callable[..., Any]] = {
    aten.reshape.default: Operators.reshape,
    aten.flatten.using_ints: Operators.flatten,
    aten.contiguous.default: Operators.contiguous,
}
_READS_STRIDES = {"stride", "storage_offset"}  # which torch's own code may do
_READS_MEMORY = {"data_ptr", "untyped_storage", "storage", "numpy", "tolist", "array"}


def trace(call: Callable[[list[Tensor]], Any], inputs: list[Tensor], names: Sequence[Mapping[int, str]]) -> Recording:
    """`names` has the open axes of each input, by position. The trace may tie some of them to their sizes."""
    sizes = {name: x.shape[n] for x, own in zip(inputs, names, strict=True) for n, name in own.items()}
    return with_open_conversions(lambda note: _trace(Axes(sizes, lambda: note() or _place()), call, inputs, names))


def _trace(
    axes: Axes, call: Callable[[list[Tensor]], Any], inputs: list[Tensor], names: Sequence[Mapping[int, str]]
) -> Recording:
    operators, given = Operators(axes), []
    for x, own in zip(inputs, names, strict=True):
        shape = [axes.sizes[own[n]] if n in own else size for n, size in enumerate(x.shape)]
        is_last = x.dim() == 4 and x.stride(1) == 1 < x.stride(3)
        given.append(operators.tensors.new(Memory(x.detach(), True), shape, [CHANNELS_LAST] * is_last))
    operators.given, operators.inputs = given, [x.view_ for x in given]
    has_gaps = any(x.memory_.values.stride() != own.stride() for x, own in zip(given, inputs, strict=True))
    kernels = backend.recorded_by(functools.partial(_kernel, operators))
    # Below autograd, a composite operator is shown before torch takes it apart.
    below = _C._AutoDispatchBelowADInplaceOrView()
    functions, dispatch = _Functions(operators, has_gaps), _Dispatch(operators)
    with missing_caches(), torch.no_grad(), below, functions, dispatch, kernels, as_plain_numbers():
        output = call(list(given))
    if operators.obstacle:
        raise operators.obstacle
    with _C._DisableTorchDispatch():
        operators.note_reads([*trees.tensors(output), *given])  # the caller has both
        return _recording(operators, trees.map_leaves(functools.partial(_plain_number, axes), output))


def _place() -> str | None:
    frames = traceback.walk_stack(sys._getframe())
    return place(itertools.takewhile(lambda pair: pair[0].f_code is not _trace.__code__, frames))


def _plain_number(axes: Axes, x: Any) -> Any:
    if isinstance(x, torch.Size):
        return torch.Size(map(int, x))
    return axes.fix(unwrapped(x)) if isinstance(x, SYMBOLIC) else x


def _recording(operators: Operators, output: Any) -> Recording:
    """With all that has been learnt of the sizes."""
    axes, tensors = operators.axes, operators.tensors
    outputs = [tensors.argument(x) for x in trees.tensors(output)]
    kept = tensors.settle(operators.ops)

    def final(x: Any) -> Any:
        return tensors.settled(x) if isinstance(x, View) else axes.now(x)

    ops = [Op(op.function, *map_arguments(final, (View, Size), op[1:])) for op in kept]
    inputs, outputs = map_arguments(final, View, (operators.inputs, outputs))
    strides = [x.tensor_strides() if isinstance(x, View) else x.stride() for x in outputs]
    return Recording(inputs, ops, outputs, strides, assembler(output), (), axes)


def _kernel(operators: Operators, kernel: Any, reference: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if not isinstance(kernel, NarrowConvolver):
        return reference(*args)
    with without_modes(), backend.recorded_by(None):
        return operators.apply_narrow(kernel, reference, args)


def _is_channels_last(x: Tensor) -> bool:
    """To find that out, torch would ask whether the batch is 1. The two functions below stand in where it does."""
    return isinstance(x, Traced) and x.view_.order() == CHANNELS_LAST


def _to(x: Tensor, *args: Any, memory_format: torch.memory_format | None, **keywords: Any) -> Tensor:
    y = x.to(*args, **keywords)
    return y.contiguous() if memory_format is torch.contiguous_format else y


def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Tensor:
    batch, channels, height, width = x.shape
    x = x.contiguous(memory_format=torch.channels_last)
    weight, bias = (None if vector is None else vector.contiguous() for vector in (weight, bias))
    return aten.native_group_norm(x, weight, bias, batch, channels, height * width, groups, eps)[0]


class _Functions(TorchFunctionMode):
    """Sees what the model's code learns of a tensor past the operators."""

    def __init__(self, operators: Operators, has_gaps: bool) -> None:
        super().__init__()
        self._operators, self._has_gaps = operators, has_gaps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse = self._operators.refuse
        if args and isinstance(args[0], Tensor) and (name := function_name(func)) in _READS_MEMORY:
            with without_modes():
                if not isinstance(args[0], Traced) and not self._operators.tensors.is_adopted(args[0]):
                    return func(*args, **(kwargs or {}))
                if name == "tolist" and (values := self._operators.values(args[0])) is not None:
                    return values.tolist()
            raise refuse(f"it reads a computed tensor's memory in Python, with {name}")
        if args and isinstance(args[0], Traced):
            name, caller = function_name(func), sys._getframe(1)
            if name in _READS_STRIDES and is_model_code(caller):
                raise refuse(f"it reads a computed tensor's memory in Python, with {name}")
            if name == "is_contiguous":
                return self._is_contiguous(is_model_code(caller), *args, **(kwargs or {}))
            if name == "contiguous":  # which never reaches the dispatcher if it has nothing to do
                y = func(*args, **(kwargs or {}))
                return self._operators.uncopied(y) if y is args[0] else y
            if name == "to" and kwargs and "memory_format" in kwargs and _is_channels_last(args[0]):
                func = _to
        try:
            if func in SHORTCUTS and (result := SHORTCUTS[func](*args, **(kwargs or {}))) is not NotImplemented:
                return result
            return func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError, ValueError):
            if arguments_of((Traced, *SYMBOLIC), (args, kwargs)):  # it might not at another size
                refuse("it catches an error that an operator raises")
            raise

    def _is_contiguous(
        self, for_model: bool, x: Traced, memory_format: torch.memory_format = torch.contiguous_format
    ) -> bool:
        """torch's own code is right after a "no", whatever the strides are."""
        if self._has_gaps and for_model:  # which its stand-in has not
            raise self._operators.refuse("it asks about the strides of an input that has gaps")
        gaps = list(gaps_for_format(self._operators.tensors.current(x), memory_format))
        if gaps and for_model:
            self._operators.copies.keep_a_gap(gaps)
        if for_model:
            self._operators.copies.settle_layout(x.view_)
        return not gaps


class _Dispatch(OperatorMode):
    """Takes operators apart, down to those that are recorded."""

    def __init__(self, operators: Operators) -> None:
        super().__init__()
        self._operators = operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C.DisableTorchFunction(), _C._AutoDispatchBelowADInplaceOrView():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, operator: Any, args: Any, keywords: dict[str, Any]) -> Any:
        if operator in _BY_STRIDES and isinstance(args[0], Traced):
            return _BY_STRIDES[operator](self._operators, *args, **keywords)
        if operator is aten.group_norm.default and _is_channels_last(args[0]):
            with self:
                return _group_norm(*args, **keywords)
        if operator is aten.size.default:  # which C++ code asks if it takes no open sizes
            return [self._operators.axes.fix(size) for size in args[0].view_.shape]
        if operator in DECOMPOSITIONS and arguments_of((Traced, *SYMBOLIC), (args, keywords)):
            with self:
                if (result := DECOMPOSITIONS[operator](*args, **keywords)) is not NotImplemented:
                    return result
        if operator in _WHOLE or not is_composite(operator):
            return self._operators.apply(operator, args, keywords)
        return self._composite(operator, args, keywords)

    def _composite(self, operator: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """Some of torch's take no open sizes, and get a second try with fixed ones."""
        operators, count = self._operators, len(self._operators.ops)
        composite = functools.partial(operator._op_dk, _C.DispatchKey.CompositeImplicitAutograd)
        try:
            with self:
                return composite(*args, **keywords)
        except RuntimeError as error:
            is_for_sizes = any(
                words in str(error) for words in ("symbolic sizes", "only concrete integers", "aten::size")
            )
            if not is_for_sizes or any(op.written for op in operators.ops[count:]):
                raise
        args, keywords = map_arguments(functools.partial(_plain_number, operators.axes), SYMBOLIC, (args, keywords))
        operators.fix([x.view_ for x in arguments_of(Traced, (args, keywords))])
        args, keywords = map_arguments(lambda x: operators.tensors.traced(x.view_, x.alias_), Traced, (args, keywords))
        with self:
            return composite(*args, **keywords)
