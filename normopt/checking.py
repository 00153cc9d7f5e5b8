"""Judge a rewritten module, and find the pass at fault if it fails."""

import dataclasses
import functools

import torch
from torch import nn

from normopt.graph.modules import cast, duplicate
from normopt.models.loading import LoadedModel
from normopt.passes import Pass
from normopt.recipe import Recipe
from normopt.rewrite import Rewritten, rewrite
from normopt.verification.compare import Expected, Tolerance
from normopt.verification.judge import differences, judge
from normopt.verification.probes import make_probe
from normopt.verification.reference import Reference
from normopt.verification.training import training_batch, training_differences
from normopt.verification.verdict import Verdict


class Check:
    """Judges a module on new inputs of each shape that the model takes, and through each of its entry points."""

    def __init__(
        self, loaded: LoadedModel, rewritten: Rewritten, dtype: torch.dtype, tolerance: Tolerance, train: bool
    ):
        workload = rewritten.workload
        self.reference = Reference(loaded.module, dtype)
        self._tolerance = tolerance
        self._train = train
        shapes = {"example": workload.example, "batch": workload.other_batch, "resolution": workload.other_resolution}
        self.probes: dict[str, Expected] = {
            kind: make_probe(self.reference, like, number) for number, (kind, like) in enumerate(shapes.items()) if like
        }
        batch = self.probes["batch"].inputs if "batch" in self.probes else None
        self.training_inputs = training_batch(self.probes["example"].inputs, batch)
        last = list(self.probes.values())[-1].inputs
        self._entries = {
            name: (call, self.reference.expect(last, call)) for name, call in workload.entry_points.items()
        }
        # The caller's own example may be real data, and is then the best probe of all. It is not stored.
        self._given = [self.reference.expect(loaded.example)] if loaded.source is None else []

    def __call__(self, module: nn.Module) -> Verdict:
        more = [
            dataclasses.replace(difference, name=f"{name} {difference.name}")
            for name, (call, expected) in self._entries.items()
            for difference in differences(functools.partial(call, module), [expected], self._tolerance)
        ]
        if self._train:
            more += training_differences(self.reference.rounded, module, self.training_inputs, self._tolerance)
        return judge(self.reference, module, [*self.probes.values(), *self._given], self._tolerance, more)


class _Found(Exception):
    pass


def blame(verdict: Verdict, loaded: LoadedModel, recipe: Recipe, check: Check) -> Verdict:
    """Rewrite again, judging after each pass. If the untouched model fails too, no pass is to blame."""
    dtype = check.reference.dtype

    def after_pass(done: Pass, model: nn.Module) -> None:
        if not (partial := check(cast(duplicate(model), dtype))).passed:
            raise _Found(dataclasses.replace(verdict, culprit=partial.culprit, culprit_pass=done.name))

    if not check(duplicate(check.reference.rounded)).passed:
        return verdict
    try:
        rewrite(loaded.module, loaded.example, recipe, dtype, after_pass)
    except _Found as found:
        return found.args[0]
    return verdict
