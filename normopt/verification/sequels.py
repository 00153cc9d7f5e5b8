"""Check a model that remembers its calls on a second one too."""

from typing import Any

from torch import Tensor

from normopt import trees
from normopt.errors import InputError
from normopt.graph.calls import invoke
from normopt.verification.compare import Expected, Tolerance, compare
from normopt.verification.reference import Reference
from normopt.verification.running import all_seeded

SECOND_CALL = "on a second call,"


def _moved(x: Tensor) -> Tensor:
    return x.flip(-1) if x.dim() > 2 else x.clone()


def _after_another(model: Any, *inputs: Any) -> Any:
    with all_seeded(1):  # so that the second call draws what a first one would
        invoke(model, *trees.map_tensors(_moved, inputs))
    return invoke(model, *inputs)


def sequel(reference: Reference, first: Expected) -> list[Expected]:
    """The answer to the same inputs after another call, if that call makes a difference."""
    try:
        if not (reference.writes_state or reference.remembers):
            return []
        again = reference.run_rounded(first.inputs, _after_another)
        if all(difference.passed for difference in compare(first, again, Tolerance())):
            return []
        reference.remembers = True
        return [reference.expect(first.inputs, _after_another)]
    except InputError:
        return []
