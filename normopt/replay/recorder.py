"""Record a call at the level of ATen's operators, and notice whatever else it does, which a plan would leave out."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from normopt import trees
from normopt.compiler.effects import READS_VALUES, obstacle_in, takes_fast_path, written_places
from normopt.compiler.modes import OperatorMode, is_composite, without_modes
from normopt.compiler.recording import Kernel, Op, Recording, Unplannable, arguments_of, assembler, map_arguments
from normopt.compiler.sizes import closed
from normopt.compiler.views import Buffer, View
from normopt.graph.bytecode import instructions
from normopt.graph.kinds import METADATA, function_name
from normopt.graph.profiling import profiled, variable_read
from normopt.graph.purity import is_pure
from normopt.graph.reads import Reader, TooMuch, is_trusted, names_in
from normopt.graph.watch import PLAIN, Watch
from normopt.ops import backend, seals
from normopt.ops.seals import span
from normopt.replay.subclasses import has_attributes

aten = torch.ops.aten

# torch would spell these out before the dispatcher shows them.
_WHOLE = {
    torch.nn.functional.scaled_dot_product_attention: aten.scaled_dot_product_attention.default,
    torch.nn.functional.rms_norm: aten.rms_norm.default,
    torch.rms_norm: aten.rms_norm.default,
}
_TOO_MUCH = "its code can reach too much Python data to watch"
_SHAPE_ALONE = {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"}
_HARMLESS = METADATA | {"setitem", "is_inference", "storage_offset", "result_type", "itemsize", "is_same_size"}


class Recorder:
    """After an obstacle it lets the call finish untouched.

    `watch` gets all that the call reads, each thing before the call could have changed it.
    """

    def __init__(self, module: nn.Module, spelt_out: Container[Any], bakes_weights: bool) -> None:
        self.watch, self._spelt_out, self._bakes_weights = Watch(), spelt_out, bakes_weights
        self._reader = Reader(self.watch)
        try:
            self._reader.read(module)
        except (TooMuch, RecursionError):
            raise Unplannable(_TOO_MUCH) from None
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in self._reader.modules):
            raise Unplannable("a part of it is scripted")
        self._read_hooks(self._reader.modules[1:])
        self.names: set[str] = set()  # in the code that runs, other than torch's and normopt's
        self.tests_types = False  # whether that code could tell a traced tensor or size by `type`
        self._in_list = False  # whether the running function was given computed values in a list
        self._variables: weakref.WeakKeyDictionary[Any, tuple[Buffer, int]] = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()  # the constants that this call has computed
        self._read: weakref.WeakSet[Any] = weakref.WeakSet()  # the constants that an Op holds
        self._views: Any = WeakIdKeyDictionary()  # the views that this call has made, as keys
        self._codes: dict[Any, bool] = {}  # whether each is torch's or normopt's own
        self._inputs: list[View] = []
        self._ops: list[Op] = []
        self._obstacle: str | None = None
        self._unwatched = contextlib.ExitStack()

    def _read_hooks(self, layers: list[nn.Module]) -> None:
        """A hook is code like any other: a plan can stand for it only if it has no effect."""
        tables = [table for layer in layers for table in (layer._forward_pre_hooks, layer._forward_hooks)]
        tables += nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
        try:
            for table in tables:
                self.watch.add(table)
                for hook in table.values():
                    self._reader.read(hook)
        except (TooMuch, RecursionError):
            raise Unplannable(_TOO_MUCH) from None

    def run(self, call: Callable[[], Any], inputs: list[Tensor]) -> Any:
        for x in inputs:
            if x.untyped_storage() in self._variables or (0 in x.stride() and not x.is_cpu):
                self._refuse("its inputs overlap in memory")
            self._variables[x.untyped_storage()] = (
                Buffer(span(x), device=x.device),
                int(x.storage_offset()) * x.itemsize,
            )
            self._inputs.append(self._view(x))
        with (
            _Functions(self),
            _Operators(self),
            backend.recorded_by(self._kernel),
            self._unwatched,
            profiled(self._event),
        ):
            return call()

    def finish(self, output: Any) -> Recording:
        results = trees.tensors(output)
        outputs = [self._argument(x) for x in results]
        given = {view.buffer for view in self._inputs}
        returned = {x.buffer for x in outputs if isinstance(x, View)}
        if any(not isinstance(leaf, (*PLAIN, Tensor)) for _, leaf in trees.leaves(output)):
            self._refuse("it returns something besides tensors, numbers and text")
        if given & returned or any(x.requires_grad or self._is_outside(x) for x in results):
            self._refuse("it returns an input or a weight, or records gradients")
        if any(type(x) is not Tensor or has_attributes(x) for x in results):
            self._refuse("it returns a tensor with a class or attributes of its own")
        constants = {id(x): x.untyped_storage() for x in results if not self._varies(x)}
        if len(set(constants.values())) < len(constants):  # each would be copied on its own
            self._refuse("it returns constants that share their memory")
        if any(buffer not in given and buffer not in returned for buffer, _ in self._variables.values()):
            self._refuse("it stores a tensor that it computes")
        if self._obstacle:
            raise Unplannable(self._obstacle)
        if opaque := self._reader.opaque():
            raise Unplannable(f"its code uses {opaque}")
        if not (self.watch.restore() and self.watch.holds()):
            raise Unplannable("it changes an attribute, a global or a container")
        weights = self.watch.tensors()
        held = arguments_of(Tensor, [outputs, *((op.args, op.keywords) for op in self._ops)])
        made = {x.untyped_storage() for x in held} - {x.untyped_storage() for x in weights}
        return Recording(self._inputs, self._ops, outputs, [x.stride() for x in results], assembler(output), made)

    def _refuse(self, reason: str) -> None:
        self._obstacle = self._obstacle or reason

    def _event(self, frame: FrameType, event: str, function: Any) -> None:
        """Python calls this as each function starts and ends."""
        if event == "call" and takes_fast_path(frame):
            self._unwatched.enter_context(torch._C.DisableTorchFunction())  # so that this call takes it too
            self._refuse("torch's own fast path for attention treats its mask in another way")
        if event[0] != "c" or self._obstacle:
            return
        try:
            if (trusted := self._codes.get(frame.f_code)) is None:
                home = f"{frame.f_globals.get('__name__')}."
                trusted = self._codes[frame.f_code] = home.startswith(("torch.", "normopt."))
                self._reader.add_frame(frame)
                if not trusted and not is_trusted(frame.f_globals):
                    self.names |= names_in(frame.f_code)
                    self.tests_types |= _tests_types(frame.f_code)
            if event == "call" and (names := variable_read(frame)):
                self._reader.add_codes({}, names)
        except (TooMuch, RecursionError):
            return self._refuse(_TOO_MUCH)
        except Exception as error:
            return self._refuse(f"what its code reads cannot be watched ({error})")
        if event == "c_call" and not trusted and not is_pure(function):
            self._refuse(f"it calls {function.__name__}(), which may have an effect or give something new")

    def _varies(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._variables

    def _is_live(self, x: Tensor) -> bool:
        """Whether what is computed from it has to be computed on every call."""
        in_place = not self._bakes_weights and x.device == self._inputs[0].buffer.device
        return self._varies(x) or (in_place and self._is_outside(x))

    def _is_outside(self, x: Tensor) -> bool:
        storage = x.untyped_storage()
        return storage not in self._variables and storage not in self._made

    def _view(self, x: Tensor) -> View:
        buffer, start = self._variables[x.untyped_storage()]
        offset = int(x.storage_offset()) - start // x.itemsize
        if x.numel() and not 0 <= offset * x.itemsize <= closed(buffer.size) - span(x):
            self._refuse("it reads past the end of a tensor")
        return View.strided(buffer, offset, x.shape, x.stride(), x.dtype)

    def _argument(self, x: Tensor) -> View | Tensor:
        if self._varies(x):
            return self._view(x)
        self._read.add(x.untyped_storage())
        if not self._is_outside(x):
            return x.detach()
        return seals.copy(x) if self._bakes_weights else x  # whose memory stays, whatever is done to the model's

    def _watch(self, tensors: list[Tensor]) -> None:
        """Not the views that the call makes of them. A CUDA graph reads its weights in place, whatever their values."""
        for x in tensors:
            if seals.is_plain(x) and self._is_outside(x) and x not in self._views:
                self.watch.add_tensor(x, values=not seals.is_remote(x))

    def _admit(self, tensors: list[Tensor]) -> bool:
        for x in tensors:
            if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested or x.is_quantized:
                self._refuse("it uses a tensor that is not an ordinary dense one")
            elif x.is_conj() or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
                self._refuse("it uses a lazy view, or records gradients")
            elif seals.is_remote(x) and self._is_outside(x) and not self._is_live(x):
                self._refuse("it uses a GPU that its input is not on")
        return not self._obstacle

    def function(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Sees the ways in which values reach Python."""
        name = function_name(function)
        if self._obstacle:
            return function(*args, **keywords)
        with profiled(None), torch._C._DisableTorchDispatch():
            if function in _WHOLE:
                return self.operator(_WHOLE[function], args, keywords, function)
            tensors = arguments_of(Tensor, (args, keywords))
            if self._inputs and (name in METADATA or self._admit(tensors)):
                self._watch(tensors)
            plain = name not in METADATA and not self._obstacle
            varies = plain and any(map(self._is_live, tensors))
            lists = [x for x in (*args, *keywords.values()) if isinstance(x, tuple | list)] if varies else []
            self._in_list = any(map(self._is_live, arguments_of(Tensor, _as_data(name, lists))))
            if name in ("apply", "map", "map2") or function.__name__ == "__set__":
                self._refuse("it changes a tensor past torch's operators")
        result = function(*args, **keywords)
        with profiled(None):
            self._in_list, results = False, arguments_of(Tensor, result)
            if varies and not results and name not in _HARMLESS:
                self._refuse(f"{READS_VALUES}, with {name}")
            self._note_views(results, tensors)
        return result

    def _note_views(self, results: list[Tensor], tensors: list[Tensor]) -> None:
        for x in results:
            if seals.is_plain(x) and self._is_outside(x) and all(x is not given for given in tensors):
                sources = (given.untyped_storage() for given in tensors if seals.is_plain(given))
                self._views.update([(x, None)] if any(x.untyped_storage() is found for found in sources) else [])

    def _kernel(self, kernel: Any, reference: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if kernel in self._spelt_out:
            return reference(*args)
        with profiled(None), without_modes(), backend.recorded_by(None):
            return self.operator(Kernel(kernel, reference), args, {}, functools.partial(backend.run, kernel, reference))

    def operator(self, operator: Any, args: tuple[Any, ...], keywords: dict[str, Any], run: Callable[..., Any]) -> Any:
        tensors = arguments_of(Tensor, (args, keywords))
        if not self._admit(tensors):
            return run(*args, **keywords)
        name, written = getattr(operator, "_opname", ""), []
        if name == "lift_fresh" and self._in_list:  # torch has read them past the dispatcher
            self._refuse("it makes a tensor from a list of computed values")
        if name == "lift_fresh" and args[0].untyped_storage().resizable():  # not a NumPy array's memory
            self._made.add(args[0].untyped_storage())
        self._watch(tensors)
        varies = any(map(self._is_live, tensors)) and name not in _SHAPE_ALONE
        if name:
            self._obstacle = self._obstacle or obstacle_in(operator, args, keywords, varies)
            if torch.Tag.inplace_view in operator.tags:
                if self._is_outside(args[0]):
                    self._refuse("it reshapes a weight in place")
                return run(*args, **keywords)
            places = written_places(operator)
            written = arguments_of(Tensor, [args[n] if n < len(args) else keywords.get(key) for n, key in places])
            for x in written:
                self._before_write(x, varies)
        try:
            result = run(*args, **keywords)
        except Exception:
            if varies:
                self._refuse("it catches an error that an operator raises")
            raise
        results = arguments_of(Tensor, result)
        if not self._admit(results):
            return result
        known = [x.untyped_storage() for x in tensors]
        new = [x for x in results if not any(x.untyped_storage() is storage for storage in known)]
        self._note_views(results, tensors)
        if not varies:
            self._made.update(x.untyped_storage() for x in new)
        elif not results:
            self._refuse(f"{READS_VALUES}, with {name}")
        elif new or written or not name:
            self._append(operator, (args, keywords), results, new, written if name or new else results)
        return result

    def _append(
        self, operator: Any, given: Any, results: list[Tensor], new: list[Tensor], written: list[Tensor]
    ) -> None:
        for x in new:
            self._variables.setdefault(x.untyped_storage(), (Buffer(x.untyped_storage().nbytes(), device=x.device), 0))
        if not all(map(self._varies, [*results, *written])):
            return self._refuse(f"{operator} returns one of its constants")
        args, keywords = map_arguments(self._argument, Tensor, given)
        self._ops.append(Op(operator, args, keywords, [*map(self._view, results)], [*map(self._view, written)]))

    def _before_write(self, x: Tensor, varies: bool) -> None:
        storage = x.untyped_storage()
        if self._is_outside(x) or storage in self._read:
            self._refuse("it writes to a weight, a buffer or a constant that it has used")
        elif self._varies(x):
            if any(self._variables[storage][0] is view.buffer for view in self._inputs):
                self._refuse("it writes to its input")
        elif varies:  # as in `y = torch.zeros(...)` and then `y[0] = x`
            whole = x.as_strided([storage.nbytes() // x.itemsize], [1], 0).clone()
            self._variables[storage] = (buffer := Buffer(storage.nbytes(), device=x.device)), 0
            self._ops.append(Op(aten.clone.default, (whole,), {}, [View.constant(whole)._replace(buffer=buffer)], []))


@functools.lru_cache(4096)
def _tests_types(code: CodeType) -> bool:
    if "type" not in code.co_names or {"int", "Tensor"}.isdisjoint(code.co_names):
        return False
    return any(x.opname == "LOAD_GLOBAL" and x.argval == "type" for x in instructions(code))


def _as_data(name: str, lists: list[Any]) -> list[Any]:
    """The parts of an index are no data, but a list among them is."""
    if name not in ("getitem", "setitem"):
        return lists
    return [x for found in lists for x in (found if type(found) is tuple else [found]) if isinstance(x, tuple | list)]


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.function(func, args, kwargs or {})


class _Operators(OperatorMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with profiled(None), torch._C.DisableTorchFunction():
            if is_composite(func):  # which only inference mode leaves whole
                with self:
                    return func._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **(kwargs or {}))
            return self._recorder.operator(func, args, kwargs or {}, func)
