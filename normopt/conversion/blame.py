"""Find the pass that makes a rewrite fail."""

import dataclasses

from torch import nn

from normopt.conversion.checks import Checks
from normopt.conversion.recipe import Recipe
from normopt.conversion.rewrite import rewrite
from normopt.graph.modules import cast, duplicate
from normopt.models.loading import LoadedModel
from normopt.passes import Pass
from normopt.verification.verdict import Verdict


class _Found(Exception):
    pass


def blame(verdict: Verdict, loaded: LoadedModel, recipe: Recipe, checks: Checks) -> Verdict:
    """Rewrite again, judging after each pass. If the untouched model fails too, no pass is to blame."""
    dtype = checks.candidate.reference.dtype

    def after_pass(done: Pass, model: nn.Module) -> None:
        if not (partial := checks.judge(cast(duplicate(model), dtype))).passed:
            raise _Found(dataclasses.replace(verdict, culprit=partial.culprit, culprit_pass=done.name))

    if not checks.judge(duplicate(checks.candidate.reference.rounded)).passed:
        return verdict
    try:
        rewrite(loaded.module, loaded.example, recipe, dtype, after_pass)
    except _Found as found:
        return found.args[0]
    return verdict
