"""Decide which calls get a plan, and whether a plan still stands for the model's code."""

import collections
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.compiler.effects import is_from_data
from normopt.compiler.recording import Recording, Unplannable
from normopt.compiler.tracing.tensors import Traced
from normopt.compiler.views import order_of
from normopt.errors import summary
from normopt.graph.interceptor import without_collection
from normopt.graph.kinds import MODES
from normopt.graph.watch import PLAIN, Watch
from normopt.host.progress import log
from normopt.kernels import Unsupported
from normopt.ops import backend
from normopt.replay import boxes, subclasses
from normopt.replay.checking import altered, require_alike, resized
from normopt.replay.recorder import Recorder

# Planning costs as much as several calls, so a plan for one shape is made only when that has come this often.
PLANNED_CALL = 3
# Each plan that is refused, or lost before it has served this many calls, makes the wait for the next one longer.
_PAID_OFF, _BACKOFF = 20, 8
_LONG_WAIT = 1500  # after the data has decided what the code does. Trying again costs a call at the original's speed.
_MOST_ROUNDS = 16  # of calls in which a model and its parts are planned
_MOST_PLANS, _MOST_SIGNATURES = 16, 1024  # plans for each module
_FIRST_CALL_PLANS = 4  # how many a family may get without waiting. One that is refused counts twice.
_MOST_KIN = 2  # beyond which integer arguments are taken for sizes, that may be new on every call
_WANTS_GRADIENT = attrgetter("requires_grad")


class Plan(Protocol):
    tolerance: float  # how far it may be from the Python path; see `require_alike`

    def __call__(self, inputs: list[Tensor]) -> Any:
        """The call's result, in memory of its own. Several threads may be here at once.

        Raises Unsupported for values that only the Python path can serve.
        """


class OpenPlan(Plan, Protocol):
    sizes: tuple[int, ...]  # of its open axes
    is_open: bool
    tied: Mapping[tuple[int, int], int]  # by input and axis, the sizes above 1 that must stay as they are

    def resized(self, inputs: list[Tensor]) -> "OpenPlan | None":
        """The same program for inputs of other sizes or strides, if it holds for those."""

    def other_shapes(self, inputs: list[Tensor]) -> Iterator[list[list[int]]]:
        """Shapes for these inputs that differ along open axes, and for which the program may hold."""


class Planner(Protocol):
    """Made with no arguments, once for each model."""

    @property
    def opens(self) -> bool:
        """Whether it makes an `OpenPlan`. A call that gets none is then run in parts, which do."""

    @property
    def spelt_out(self) -> Container[Any]:
        """The kernels that are to be recorded as the operators of their references."""

    @property
    def bakes_weights(self) -> bool:
        """Whether what is computed from weights alone is computed once, and kept."""

    def takes(self, x: Tensor) -> bool:
        """Whether it can plan a call with this input."""

    def setting(self, x: Tensor) -> Hashable:
        """What else a plan depends on, for a call whose first input this is."""

    def why_not_now(self) -> str | None:
        """Why planning would do harm at this moment, and what the user can do."""

    def plan(self, recording: Recording, call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> Plan:
        """`call` runs the Python path on other inputs. Both raise Unplannable."""


@dataclass(eq=False)
class Planned:
    """A plan, with what it rests on."""

    watch: Watch
    plan: Any
    weights: list[Tensor]
    names: set[str]  # that the model's own code has
    modes: Hashable  # for gradients and inference, if that code asks about them; or else None
    used: int  # when last
    served: int = 0
    checked: set[int] = field(default_factory=set)  # the open axes along which it has been right at a second size
    is_doubted: bool = False  # once it has been wrong at a size, it is checked at each
    lost: str | None = None  # why it serves no more

    def would_drop_gradients(self) -> bool:
        return torch.is_grad_enabled() and any(map(_WANTS_GRADIENT, self.weights))


@dataclass
class Family:
    """The calls that differ in their sizes at most."""

    first_calls: int  # how many more of its signatures are planned when they first come
    plans: list[Planned] = field(default_factory=list)
    wait: int = 0  # that of the last signature to be given up, as another size is likely to fare no better


@dataclass
class Signature:
    """What has become of the calls that look alike."""

    wait: int
    family: Family
    calls: int = 0  # since the last plan was made, lost or refused
    used: int = 0  # when last
    ready: tuple[Planned, Plan] | None = None
    refusal: str | None = None
    borrows: bool = True  # until a plan from another size has been wrong at this one

    def give_up(self, reason: str) -> None:
        self.wait = PLANNED_CALL if self.ready and self.ready[0].served >= _PAID_OFF else self.wait * _BACKOFF
        self.wait = max(self.wait, _LONG_WAIT * is_from_data(reason))
        self.calls, self.ready, self.refusal, self.family.wait = 0, None, reason, self.wait


class Call(NamedTuple):
    module: nn.Module
    given: tuple[tuple[Any, ...], dict[str, Any]]
    tensors: list[Tensor]
    signature: Signature
    plan: Plan | None  # which stands for it now


class _Parts(threading.local):
    replayer: "Replayer | None" = None  # that serves the inner modules of the call which this thread is in


parts = _Parts()


def parts_of(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that can be worth a plan of their own: those that hold a matrix or a filter."""
    return (
        m for m in model.modules() if any(x.dim() > 1 for tensors in (m.parameters(), m.buffers()) for x in tensors)
    )


class Replayer:
    def __init__(self, planner: Callable[[], Planner], wait: int = PLANNED_CALL) -> None:
        self._make_planner, self._planner, self._wait = planner, planner(), wait
        self.opens = self._planner.opens
        self.signatures: dict[Hashable, Signature] = {}
        self._families: dict[Hashable, Family] = {}
        self._kin = collections.Counter[Hashable]()  # the families that have differed in their integers alone
        self._plans: dict[nn.Module, list[tuple[Planned, Family]]] = {}
        self._planning = threading.Lock()
        self._clock, self._told, self._refusals = 0, False, 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (self._make_planner, self._wait)  # a plan holds addresses

    def refusal(self, module: nn.Module | None = None) -> str | None:
        """Why it holds no plan, or none for this module, if it does not."""
        signatures = [s for key, s in list(self.signatures.items()) if module in (None, key[0])]  # type: ignore[index]
        if any(signature.ready for signature in signatures):
            return None
        return next(
            (s.refusal for s in signatures if s.refusal), "its arguments are more than tensors, numbers and text"
        )

    def settle(self, call: Callable[[], Any]) -> None:
        """Repeat a call until all that can have a plan does. A module's parts are tried once it has been refused."""
        for _ in range(_MOST_ROUNDS):
            before = self._refusals
            call()
            if self._refusals == before:
                return

    def forgive(self, module: nn.Module) -> None:
        """Let the module be planned as soon as a call is repeated, unless its data has stood in the way."""
        for key, signature in list(self.signatures.items()):
            if key[0] is module and not is_from_data(signature.refusal):  # type: ignore[index]
                signature.calls, signature.wait, signature.family.wait = 0, self._wait, 0

    def _describe(self, x: Any, tensors: list[Tensor], sized: bool = True) -> Any:
        kind = type(x)
        if kind is Tensor:
            is_plain = not subclasses.has_attributes(x)
        else:
            is_plain = self.opens and isinstance(x, Tensor) and subclasses.carries_metadata(x)
        if is_plain and self._planner.takes(x) and x.layout is torch.strided and not x.is_nested:
            if (x.requires_grad and torch.is_grad_enabled()) or not x.numel() or x.is_neg() or x.is_conj():
                raise Unplannable
            tensors.append(x)
            return (kind, x.shape, x.stride(), x.dtype, x.device) if sized else (x.dim(), _layout(x), x.dtype, x.device)
        if kind in PLAIN:
            return kind, repr(x) if kind is float else x  # which tells -0.0 from 0.0
        if kind is tuple or kind is list:
            return kind, *[self._describe(item, tensors, sized) for item in x]
        if kind is dict:
            return kind, *[self._describe(pair, tensors, sized) for pair in x.items()]
        raise Unplannable

    def look_up(
        self, module: nn.Module, method: str, args: tuple[Any, ...], keywords: dict[str, Any], borrows: bool = True
    ) -> Call | None:
        """None for a call that can have no plan. With `borrows`, one from another size or mode is taken at once."""
        if not (setting := _setting()):  # first, as a tracer warns of each look at a size
            return None
        tensors: list[Tensor] = []
        try:
            arguments = self._describe(args, tensors), self._describe(keywords, tensors) if keywords else None
        except Unplannable:
            return None
        if not tensors:
            return None
        rest = len(set(map(id, tensors))), setting, self._planner.setting(tensors[0])
        if (signature := self.signatures.get(key := (module, method, arguments, rest, _modes()))) is None:
            family = module, method, self._describe((args, keywords), [], sized=False), rest
            signature = self._add_signature(key, family)
        signature.used = self._clock = self._clock + 1
        if borrows and not signature.ready and _are_plain(tensors):
            self._borrow(signature, tensors)
        if ready := signature.ready:
            planned = ready[0]
            if planned.lost or not planned.watch.holds():
                self._drop(module, planned, planned.lost or "the model has been changed")
                ready = None
            elif planned.would_drop_gradients():
                return None
            else:
                planned.served, planned.used = planned.served + 1, self._clock
        return Call(module, (args, keywords), tensors, signature, ready[1] if ready else None)

    def _add_signature(self, key: Hashable, family_key: Hashable) -> Signature:
        if len(self.signatures) >= _MOST_SIGNATURES * max(1, len(self._plans)):
            kept = sorted(self.signatures.items(), key=lambda item: item[1].used)[len(self.signatures) // 2 :]
            self.signatures, alive = dict(kept), {id(signature.family) for _, signature in kept}
            self._kin = collections.Counter({kin: n for kin, n in list(self._kin.items()) if n > 1})
            self._families = {key: x for key, x in list(self._families.items()) if x.plans or id(x) in alive}
        if (family := self._families.get(family_key)) is None:
            self._kin[kin := _without_integers(family_key)] += 1
            first_calls = _FIRST_CALL_PLANS * (self.opens and self._kin[kin] <= _MOST_KIN)
            family = self._families.setdefault(family_key, Family(first_calls))
        return self.signatures.setdefault(key, Signature(self._wait, family))

    def _borrow(self, signature: Signature, tensors: list[Tensor]) -> tuple[Planned, Plan, set[int]] | None:
        """Take a plan that was made for another size or mode. One that has to be checked first is returned instead.

        That is so the first time that an axis has another size.
        """
        unchecked = None
        for planned in list(signature.family.plans) if self.opens and signature.borrows else ():
            is_blind = planned.modes in (None, _modes()) and not subclasses.could_tell(planned.names, tensors)
            may_serve = is_blind and not planned.would_drop_gradients()
            if may_serve and (plan := planned.plan.resized(subclasses.plain(tensors))):
                axes = _moved_axes(plan, planned.plan)
                plan = plan if _are_plain(tensors) else subclasses.Wrapping(plan)
                if not axes or (axes <= planned.checked and not planned.is_doubted):
                    signature.ready = planned, plan
                    return None
                unchecked = unchecked or (planned, plan, axes)
        return unchecked

    def _check(self, found: Call, planned: Planned, plan: Plan, axes: set[int], python_path: Callable[[], Any]) -> Any:
        """The call's result. Its code runs once, as it may have an effect at this size."""
        try:
            planned_output = plan(found.tensors)
        except Unsupported:
            return python_path()
        output = python_path()
        try:
            require_alike(planned_output, output, plan.tolerance)
        except Unplannable:
            planned.is_doubted, found.signature.borrows = True, False
            return output
        planned.checked |= axes
        found.signature.ready = planned, plan
        return planned_output

    def _drop(self, module: nn.Module, planned: Planned, reason: str) -> None:
        planned.lost = reason
        for _, family in (pair for pair in self._plans.get(module, ()) if pair[0] is planned):
            family.plans = [other for other in family.plans if other is not planned]
            family.first_calls += self.opens and planned.served >= _PAID_OFF
        self._plans[module] = [pair for pair in self._plans.get(module, ()) if pair[0] is not planned]
        for signature in list(self.signatures.values()):
            if (ready := signature.ready) and ready[0] is planned:
                signature.give_up(reason)

    def serve(
        self, module: nn.Module, method: str, call: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """`call(*args, **keywords)`, which is that method of the module."""
        found = self.look_up(module, method, args, keywords)
        if found and found.plan:
            with contextlib.suppress(Unsupported):  # as when an int8 layer meets a NaN
                return found.plan(found.tensors)
        return self.run(found, call, Watch) if found else self.in_parts(call, args, keywords)

    def can_split(self) -> bool:
        return self.opens and bool(_setting())

    def defers(self, found: Call | None) -> bool:
        """Whether `run` would only run this call in parts. If so it has been counted, and the caller does that."""
        if found is None:
            return True
        signature = found.signature
        plans = (planned.plan for planned in signature.family.plans)
        if self._is_due(signature, 1) or any(plan.resized(subclasses.plain(found.tensors)) for plan in plans):
            return False
        signature.calls += 1
        return True

    def _patience(self, signature: Signature) -> int:
        return max(signature.wait, signature.family.wait * self.opens)

    def _is_due(self, signature: Signature, more_calls: int = 0) -> bool:
        return signature.calls + more_calls >= self._patience(signature) or signature.family.first_calls > 0

    def in_parts(self, call: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not self.can_split():
            return _calling(None, call, *args, **keywords)
        boxes.reroute(_is_in_parts)
        return _calling(self, call, *args, **keywords)

    def run(self, found: Call, call: Callable[..., Any], premises: Callable[[], Watch]) -> Any:
        """For a call that `look_up` has no plan for. A plan that is made now serves only while `premises` hold too."""
        signature, (args, keywords), whole = found.signature, found.given, functools.partial(_calling, None, call)
        if found.plan:
            return whole(*args, **keywords)
        if torch.is_grad_enabled() and any(map(_WANTS_GRADIENT, found.module.parameters())):
            signature.refusal = "it records gradients"
            return self.in_parts(call, args, keywords)
        for planned in [planned for planned in signature.family.plans if self.opens and not planned.watch.holds()]:
            self._drop(found.module, planned, "the model has been changed")
        if unchecked := self._borrow(signature, found.tensors):
            return self._check(found, *unchecked, functools.partial(whole, *args, **keywords))
        if self.opens and (ready := signature.ready):
            with contextlib.suppress(Unsupported):
                return ready[1](found.tensors)
            return whole(*args, **keywords)
        signature.calls += 1
        is_due = self._is_due(signature) and _are_plain(found.tensors)
        if not is_due or sys.getprofile() or self._is_put_off(signature) or not self._planning.acquire(blocking=False):
            return self.in_parts(call, args, keywords)
        signature.wait = self._patience(signature)
        try:
            with without_collection():  # a finalizer's effects would also count as the call's
                return self._plan(found, whole, premises())
        finally:
            self._planning.release()

    def _is_put_off(self, signature: Signature) -> bool:
        if reason := self._planner.why_not_now():
            if not self._told:
                log.warning(f"normopt: this call is not replayed: {reason}.")
            signature.refusal, self._told = reason, True
        return bool(reason)

    def _plan(self, found: Call, call: Callable[..., Any], premises: Watch) -> Any:
        module, given, tensors, signature, _ = found
        family = signature.family

        def call_on(inputs: list[Tensor]) -> Any:
            """Which leaves no trace in the model."""
            remaining = iter(inputs)
            args, keywords = trees.map_tensors(lambda _: next(remaining), outline)
            try:
                output = call(*args, **keywords)
            finally:
                is_unchanged = recorder.watch.restore(_is_traced)
            if not is_unchanged:
                raise Unplannable("it changes an attribute, a global or a container")
            return output

        def refuse(error: Exception) -> None:
            reason = str(error) if isinstance(error, Unplannable) else f"planning fails ({summary(error)})"
            family.first_calls = 0 if is_from_data(reason) else family.first_calls - 1
            self._refusals += 1
            if family.first_calls > 0:  # this call may only have filled a cache
                signature.refusal = reason
            else:
                signature.give_up(reason)
                log.info(f"normopt: this call of {type(module).__name__} is not replayed: {reason}.")

        outline, before = trees.map_tensors(lambda x: x, given), self._describe(given, [])
        real_call = functools.partial(call, *given[0], **given[1])
        family.first_calls = max(family.first_calls - 1, 0)
        try:
            recorder = Recorder(module, self._planner.spelt_out, self._planner.bakes_weights)
        except Exception as error:
            refuse(error)
            return real_call()
        try:
            output = recorder.run(real_call, tensors)
        except Exception as error:
            refuse(error)
            raise
        try:
            recording, after = recorder.finish(output), []  # type: ignore[var-annotated]
            if self._describe(given, after) != before or list(map(id, after)) != list(map(id, tensors)):
                raise Unplannable("it changes a list or dict that it is given")
            plan = self._planner.plan(recording, call_on, tensors)
            # On other data than the recording's, which shows whatever of that has been taken for a constant.
            others = list(map(altered, tensors))
            require_alike(plan(others), call_on(others), plan.tolerance)
            checked = _check_elsewhere(plan, call_on, others) if self.opens and not recorder.tests_types else set()
            planned_output = plan(tensors)
        except Exception as error:  # the call itself has succeeded
            log.debug("Planning failed", exc_info=True)
            refuse(error)
            return output
        (watch := Watch([premises, recorder.watch])).holds()  # the first look takes longest
        modes = None if MODES.isdisjoint(recorder.names) else _modes()
        planned = Planned(watch, plan, recorder.watch.tensors(), recorder.names, modes, self._clock)
        planned.checked, planned.is_doubted = checked or set(), recorder.tests_types or checked is None
        signature.calls, signature.ready, signature.refusal = 0, (planned, plan), None
        family.first_calls *= self.opens and not _is_for_one_size(plan, [other.plan for other in family.plans])
        family.plans = [*family.plans, planned]
        kept = self._plans[module] = [*self._plans.get(module, ()), (planned, family)]
        for oldest, _ in sorted(kept, key=lambda pair: pair[0].used)[:-_MOST_PLANS]:
            self._drop(module, oldest, "other plans have taken its place")
        return planned_output


def _without_integers(key: Any) -> Hashable:
    if type(key) is not tuple:
        return key
    return int if key and key[0] is int else tuple(map(_without_integers, key))


def _moved_axes(plan: OpenPlan, other: OpenPlan) -> set[int]:
    return {n for n, (a, b) in enumerate(zip(plan.sizes, other.sizes, strict=True)) if a != b}


def _is_for_one_size(plan: Any, others: list[OpenPlan]) -> bool:
    """Whether the next size would need a plan of its own too: no axis is open, or one is tied in each to another."""
    return not plan.is_open or any(other.tied.get(axis, n) != n for other in others for axis, n in plan.tied.items())


def _check_elsewhere(plan: Any, call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> set[int] | None:
    """The axes along which a new plan is right at a smaller size too, which spares a later call its check.

    None if it is wrong there.
    """
    for shapes in plan.other_shapes(inputs):
        if other := plan.resized(others := list(map(resized, inputs, shapes))):
            try:
                results = other(others), call(others)
            except Exception:  # these values need not make sense at this size, as when they are indices
                return set()
            try:
                require_alike(*results, plan.tolerance)
            except Unplannable:
                return None
            return _moved_axes(other, plan)
    return set()


def _is_in_parts() -> bool:
    return parts.replayer is not None


def _calling(replayer: Replayer | None, call: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    outer, parts.replayer = parts.replayer, replayer
    try:
        return call(*args, **keywords)
    finally:
        parts.replayer = outer


def _is_traced(x: Any) -> bool:
    """Whether it holds something that means nothing once the trace is over."""
    items = (item for _, leaf in trees.leaves(x) for item in (leaf if isinstance(leaf, torch.Size) else [leaf]))
    return any(isinstance(item, Traced | torch.SymInt | torch.SymFloat | torch.SymBool) for item in items)


def _are_plain(tensors: list[Tensor]) -> bool:
    return all(type(x) is Tensor for x in tensors)


def _layout(x: Tensor) -> Hashable:
    if x.is_contiguous():
        return None
    order = order_of(x.shape, x.stride())
    return *order, x.permute(order).is_contiguous()


def _setting() -> tuple[Any, ...] | None:
    """What a call depends on besides its arguments and the model; None where it has to be seen, or be cast."""
    kernels = backend.chosen_kernels()
    if (
        kernels is None
        or backend.obstacle()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_any_autocast_enabled()
    ):
        return None
    return kernels, torch.get_default_dtype(), torch._C._len_torch_function_stack()


def _modes() -> Hashable:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled()
