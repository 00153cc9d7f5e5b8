"""What every pass is made of."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from normopt.graph.dataflow import Cause, Refused
from normopt.graph.edits import Edits
from normopt.graph.recording import Recording
from normopt.replay.replayer import Planner


@dataclass(frozen=True)
class Site:
    """A place in the model, with what is done there or why nothing is."""

    module: str
    detail: str
    error: float | None = None  # what remains of a rewrite that is not exact
    cause: Cause | None = None  # of a refusal that the user can lift


class Plan:
    """What a pass would do to a recorded model. `dtype` is the one that the model will be given afterwards."""

    def __init__(
        self, recording: Recording, dtype: torch.dtype, rtol: float = 0.0, trainable: bool = False, frozen: bool = False
    ) -> None:
        self.recording = recording
        self.dtype = dtype
        self.rtol = rtol  # the most that a rewrite which is not exact may change a layer's output
        self.trainable = trainable  # whether the whole recipe leaves the model fit for training
        self.frozen = frozen  # whether an earlier pass has made it unfit; a recipe for inference may find none to apply
        self.edits = Edits(recording)
        self.matches: list[Site] = []
        self.refusals: list[Site] = []

    def match(self, module: nn.Module, detail: str, error: float | None = None) -> None:
        self.matches.append(Site(self.recording.path(module), detail, error))

    @contextlib.contextmanager
    def considering(self, module: nn.Module) -> Iterator[None]:
        """Record a Refused against `module`, and go on to the next site."""
        try:
            yield
        except Refused as refusal:
            self.refusals.append(Site(self.recording.path(module), str(refusal), cause=refusal.cause))


@dataclass(frozen=True)
class Pass(ABC):
    """A rewrite. Its fields are its options, and the first line of its docstring describes it to users.

    A pass is planned and applied again and again, on a new recording each time, until it matches nothing new.
    """

    name: ClassVar[str]
    trainable: ClassVar[bool] = False  # whether the result trains as the original does, under the same keys
    optional: ClassVar[bool] = False  # whether it is there for speed alone, so that tuning may drop it
    # Whether it only swaps layers of its own kind, in one round. Such passes in a row can share one recording.
    local: ClassVar[bool] = False

    @property
    def planner(self) -> Callable[[], Planner] | None:
        """Of a pass that changes no layer: makes the planner with which the guards replay the model's calls."""
        return None

    @abstractmethod
    def plan(self, recording: Recording, plan: Plan) -> None:
        """Fill in the plan. The model must not change."""

    def apply(self, plan: Plan) -> None:
        plan.edits.apply()
