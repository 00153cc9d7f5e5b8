"""Decide which calls get a plan, and whether a plan still stands for the model's code."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.compiler.recording import Recording, Unplannable
from normopt.errors import summary
from normopt.graph.interceptor import without_collection
from normopt.graph.watch import PLAIN, Watch
from normopt.host.progress import log
from normopt.kernels import Unsupported
from normopt.ops import backend
from normopt.replay.recorder import Recorder

# Planning costs as much as several calls, so a signature must come this often first.
PLANNED_CALL = 3
# Each plan that is refused, or lost before it has served this many calls, makes the wait for the next one longer.
_PAID_OFF, _BACKOFF = 20, 8
_MOST_PLANS, _MOST_SIGNATURES = 16, 1024


class Plan(Protocol):
    tolerance: float  # how far it may be from the Python path, as a share of an output's largest value

    def __call__(self, inputs: list[Tensor]) -> Any:
        """The call's result, in memory of its own. Several threads may be here at once.

        Raises Unsupported for values that only the Python path can serve.
        """


class Planner(Protocol):
    """Made with no arguments, once for each model."""

    @property
    def spelt_out(self) -> Collection[Any]:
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
        """`call` runs the Python path on other inputs. Raises Unplannable."""


@dataclass
class Signature:
    """What has become of the calls that look alike."""

    wait: int
    calls: int = 0  # since the last plan was made, lost or refused
    used: int = 0  # when last
    ready: tuple[Watch, Plan] | None = None
    refusal: str | None = None

    def give_up(self, reason: str) -> None:
        self.wait = PLANNED_CALL if self.ready and self.calls >= _PAID_OFF else self.wait * _BACKOFF
        self.calls, self.ready, self.refusal = 0, None, reason


class Call(NamedTuple):
    module: nn.Module
    given: tuple[tuple[Any, ...], dict[str, Any]]
    tensors: list[Tensor]
    signature: Signature
    plan: Plan | None  # which stands for it now


class Replayer:
    def __init__(self, planner: Callable[[], Planner], wait: int = PLANNED_CALL) -> None:
        self._factory, self._planner, self._wait = planner, planner(), wait
        self.signatures: dict[Hashable, Signature] = {}
        self._planning = threading.Lock()
        self._clock, self._told = 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Replayer, (self._factory, self._wait)  # a plan holds addresses

    def refusal(self) -> str | None:
        """Why it holds no plan, if it does not."""
        signatures = list(self.signatures.values())
        if any(signature.ready for signature in signatures):
            return None
        return next(
            (s.refusal for s in signatures if s.refusal), "its arguments are more than tensors, numbers and text"
        )

    def _describe(self, x: Any, tensors: list[Tensor]) -> Any:
        kind = type(x)
        if kind is Tensor and self._planner.takes(x) and x.layout is torch.strided and not x.is_nested:
            if (x.requires_grad and torch.is_grad_enabled()) or not x.numel():
                raise Unplannable
            tensors.append(x)
            return x.shape, x.stride(), x.dtype, x.device
        if kind in PLAIN:
            return kind, repr(x) if kind is float else x  # which tells -0.0 from 0.0
        if kind is tuple or kind is list:
            return kind, *[self._describe(item, tensors) for item in x]
        if kind is dict:
            return kind, *[self._describe(pair, tensors) for pair in x.items()]
        raise Unplannable

    def look_up(self, module: nn.Module, method: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Call | None:
        """None for a call that can have no plan."""
        tensors: list[Tensor] = []
        try:
            arguments = self._describe(args, tensors), self._describe(keywords, tensors) if keywords else None
        except Unplannable:
            return None
        if not tensors or not (setting := _setting()):
            return None
        key = module, method, arguments, len(set(map(id, tensors))), setting, self._planner.setting(tensors[0])
        if (signature := self.signatures.get(key)) is None:
            if len(self.signatures) >= _MOST_SIGNATURES:
                self.signatures = {key: kept for key, kept in list(self.signatures.items()) if kept.ready}
            signature = self.signatures[key] = Signature(self._wait)
        signature.used = self._clock = self._clock + 1
        if (ready := signature.ready) and not ready[0].holds():
            signature.give_up("the model has been changed")
            ready = None
        signature.calls += bool(ready)
        return Call(module, (args, keywords), tensors, signature, ready[1] if ready else None)

    def serve(
        self, module: nn.Module, method: str, call: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """`call(*args, **keywords)`, which is that method of the module."""
        found = self.look_up(module, method, args, keywords)
        if found and found.plan:
            with contextlib.suppress(Unsupported):  # as when an int8 layer meets a NaN
                return found.plan(found.tensors)
        return self.run(found, call, Watch) if found else call(*args, **keywords)

    def run(self, found: Call, call: Callable[..., Any], premises: Callable[[], Watch]) -> Any:
        """From Python, and record it if that is due. A plan then serves only while `premises` hold too."""
        signature, (args, keywords) = found.signature, found.given
        if found.plan:
            return call(*args, **keywords)
        signature.calls += 1
        is_due = signature.calls >= signature.wait and not sys.getprofile() and not self._is_put_off(signature)
        if not is_due or not self._planning.acquire(blocking=False):
            return call(*args, **keywords)
        try:
            with without_collection():  # a finalizer's effects would also count as the call's
                return self._plan(found, call, premises())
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

        def call_on(inputs: list[Tensor]) -> Any:
            remaining = iter(inputs)
            args, keywords = trees.map_tensors(lambda _: next(remaining), outline)
            return call(*args, **keywords)

        def refuse(error: Exception) -> None:
            signature.give_up(str(error) if isinstance(error, Unplannable) else f"planning fails ({summary(error)})")
            log.info(f"normopt: this call is not replayed: {signature.refusal}.")

        outline, before = trees.map_tensors(lambda x: x, given), self._describe(given, [])
        real_call = functools.partial(call, *given[0], **given[1])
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
            planned_output = plan(tensors)
        except Exception as error:  # the call itself has succeeded
            refuse(error)
            return output
        (watch := Watch([premises, recorder.watch])).holds()  # the first look takes longest
        signature.calls, signature.ready, signature.refusal = 0, (watch, plan), None
        planned = sorted((kept for kept in list(self.signatures.values()) if kept.ready), key=lambda kept: kept.used)
        for oldest in planned[:-_MOST_PLANS]:
            oldest.give_up("other plans have taken its place")
        return planned_output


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
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._len_torch_function_stack()
    return kernels, torch.get_num_threads(), torch.get_default_dtype(), modes


def altered(x: Tensor, share: float = 0.25) -> Tensor:
    """With this share of it replaced by noise."""
    if not x.is_floating_point():
        return x
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(x)
    size = x.nan_to_num(0, 0, 0).abs().mean()
    changed = x * (1 - share) + noise * (share * size if size else 1.0)
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(changed)


def require_alike(planned: Any, expected: Any, tolerance: float) -> None:
    for (name, ours), (_, theirs) in zip(trees.leaves(planned), trees.leaves(expected), strict=True):
        if not isinstance(theirs, Tensor) or not theirs.numel():
            alike = isinstance(ours, Tensor) or ours == theirs
        else:
            most = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.is_floating_point() else 0.0
            alike = ours.shape == theirs.shape and torch.allclose(ours, theirs, 0, tolerance * most, equal_nan=True)
        if not alike:
            raise Unplannable(f"its plan gives another {name} than its code")
