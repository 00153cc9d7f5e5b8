"""The verdict on a candidate: its outputs, its inner tensors, and the branches that a zero gain hides."""

import contextlib
import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.errors import InputError, summary
from normopt.graph.modules import duplicate, float_dtype, seeded
from normopt.verification.captures import watchable
from normopt.verification.compare import Expected, Tolerance, compare
from normopt.verification.distribution import compare_runs
from normopt.verification.doubts import weakness, widening
from normopt.verification.probes import make_probe
from normopt.verification.reference import Reference
from normopt.verification.running import Run, observe, run_once
from normopt.verification.sequels import SECOND_CALL, sequel
from normopt.verification.sites import inspect_sites
from normopt.verification.stand_ins import is_flat
from normopt.verification.verdict import Difference, Verdict, round_up


def verify(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    sites: bool = True,
) -> Verdict:
    """Check that `candidate` computes what `reference` does, on `inputs` and on noise like them. Neither is changed.

    With `sites=False` only the outputs count, for a candidate whose inner tensors differ by design.
    """
    inputs = as_inputs(inputs)
    tolerance = Tolerance(rtol, atol)
    if isinstance(reference, nn.Module):
        reference = duplicate(reference)
        if getattr(reference, "training", False) and not getattr(candidate, "training", False):
            reference.eval()
    if isinstance(candidate, nn.Module) and any(getattr(module, "training", False) for module in candidate.modules()):
        candidate = duplicate(candidate)  # a forward pass in training mode updates running statistics
    floats = [x.dtype for x in trees.tensors(inputs) if x.is_floating_point()]
    dtype = float_dtype(candidate) or float_dtype(reference) or (floats[0] if floats else torch.float32)
    original = Reference(reference, dtype)
    probes = _probes(original, inputs)
    later = differences(candidate, sequel(original, probes[0]), tolerance, SECOND_CALL)
    verdict = judge(original, candidate, probes, tolerance, later, sites=sites)
    if sites and verdict.outputs and not verdict.sites:
        verdict = _look_inside_wrappers(verdict, reference, candidate, inputs, tolerance, dtype)
    if not verdict.passed and verdict.outputs and all(output.passed for output in verdict.outputs):
        hint = "Pass sites=False if the two models differ inside by design."
        verdict = dataclasses.replace(verdict, notices=[*verdict.notices, hint])
    return verdict


def _probes(reference: Reference, inputs: tuple[Any, ...]) -> list[Expected]:
    """The caller's inputs, and others of their shape. Inner tensors are compared on the first, which is not blank."""
    given, made = [reference.expect(inputs)], []
    for number in range(2):
        with contextlib.suppress(InputError):
            made.append(make_probe(reference, inputs, number))
    return made + given if is_flat(max(trees.tensors(inputs), key=torch.Tensor.numel)) else given + made


def _cores(model: Any) -> Iterator[Any]:
    """The model, and what it wraps if it is DataParallel, torch.compile's wrapper or the like."""
    yield model
    if isinstance(model, nn.Module) and len(children := list(model.children())) == 1:
        yield from _cores(children[0])


def _look_inside_wrappers(
    verdict: Verdict, reference: Any, candidate: Any, inputs: tuple[Any, ...], tolerance: Tolerance, dtype: torch.dtype
) -> Verdict:
    """No module names were shared. Judge what the two wrap, and warn if a hidden branch stays unchecked."""
    for original, inner in itertools.product(_cores(reference), _cores(candidate)):
        if watchable(original).keys() & watchable(inner).keys():
            with contextlib.suppress(InputError):
                core = Reference(original, dtype)
                probes = _probes(core, inputs)
                # If the outputs pass only with the wrapper, it does some of the work, and the cores do not compare.
                if bool(Verdict.of(differences(inner, probes, tolerance))) == verdict.passed:
                    return judge(core, inner, probes, tolerance)
    if verdict.passed and _zero_gains(reference) - _zero_gains(candidate):
        notice = (
            "The original multiplies some branches by zero, and the candidate has no modules of the same names, "
            "so those branches were not checked. Verify with trained or random non-zero gains."
        )
        warnings.warn(notice, stacklevel=3)
        return dataclasses.replace(verdict, notices=[*verdict.notices, notice])
    return verdict


def as_inputs(inputs: Any) -> tuple[Any, ...]:
    """The positional arguments of a model. A lone tensor stands for itself."""
    inputs = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    if not isinstance(inputs, tuple | list) or not trees.tensors(inputs):
        raise InputError("The inputs must be a tuple of the model's arguments with at least one tensor, as in (x,).")
    return tuple(inputs)


def differences(
    candidate: Callable[..., Any], probes: Iterable[Expected], tolerance: Tolerance, label: str = ""
) -> list[Difference]:
    """The outputs against the original's, each with `label` before its name. A candidate that raises has failed."""
    found = []
    for probe in probes:
        try:
            ran = observe(candidate, probe.inputs, call=probe.call)
        except Exception as error:
            shape = list(trees.tensors(probe.inputs)[0].shape)
            found.append(Difference("output", math.inf, 0.0, f"is not computed for shape {shape}: {summary(error)}"))
        else:
            found += against(probe, candidate, ran, tolerance)
    return [dataclasses.replace(one, name=f"{label} {one.name}") for one in found] if label else found


def against(probe: Expected, candidate: Callable[..., Any], ran: Run, tolerance: Tolerance) -> list[Difference]:
    """Under the original's noise; or over many runs, if the candidate takes its noise from where no seed reaches."""
    found = compare(probe, ran.output, tolerance)
    if probe.runs is None or ran.drew or all(difference.passed for difference in found):
        return found
    return compare_runs(probe, lambda seed: run_once(candidate, probe.inputs, None, probe.call, seed).output, tolerance)


def judge(
    reference: Reference,
    candidate: Callable[..., Any],
    probes: Sequence[Expected],
    tolerance: Tolerance,
    more: Sequence[Difference] = (),
    sites: bool = True,
) -> Verdict:
    """`more` holds comparisons that the caller has made, which count like the outputs."""
    verdict = Verdict.of([*differences(candidate, probes, tolerance), *more])
    if sites and verdict.outputs:
        failing = (p for p in probes if not Verdict.of(differences(candidate, [p], tolerance)))
        probe = probes[0] if verdict.passed else next(failing, probes[0])
        verdict = _with_sites(verdict, reference, candidate, probe, tolerance)
        if verdict.passed and (awake := _wake_gains(reference.original, candidate)):
            awake_reference = Reference(awake[0], reference.dtype)
            second = judge(awake_reference, awake[1], [awake_reference.expect(probe.inputs, inner=True)], tolerance)
            if not second.passed:
                verdict = dataclasses.replace(
                    second, reason=f"once its zero gains are not zero, {second.reason}", notices=[]
                )
    doubts = [*widening(probes, tolerance), *weakness(probes, bool(verdict.sites))] if verdict.passed else []
    return dataclasses.replace(verdict, notices=[*reference.notices, *verdict.notices, *doubts])


def _with_sites(
    verdict: Verdict, reference: Reference, candidate: Any, probe: Expected, tolerance: Tolerance
) -> Verdict:
    loosened = 0.0 if tolerance.is_default else max(output.tolerance for output in verdict.outputs)
    try:
        inspection = inspect_sites(reference, candidate, probe.inputs, loosened)
    except Exception:
        if verdict.passed:
            raise
        return verdict  # the candidate does not run, which the verdict says
    verdict = dataclasses.replace(verdict, sites=inspection.sites)
    if fault := inspection.first_fault:
        worst = max(site.error for site in inspection.sites if site.status == "differs")
        fixable = verdict.passing_rtol is not None and math.isfinite(worst)
        rtol = max(verdict.passing_rtol or 0.0, round_up(worst)) if fixable else None
        hidden = f"the outputs agree, but {Difference(fault.module, fault.error, fault.tolerance).describe()}"
        verdict = dataclasses.replace(verdict, passed=False, passing_rtol=rtol, reason=verdict.reason or hidden)
    if not verdict.passed:
        return dataclasses.replace(verdict, culprit=inspection.culprit())
    if not inspection.informative and not any(x.any() for x in probe.outputs.values()):
        return Verdict.failure("nothing was compared: the original returns only zeros")
    return verdict


def _zero_gains(model: Any) -> set[tuple[str, torch.Size]]:
    return {
        (name, gain.shape)
        for name, gain in (model.named_parameters() if isinstance(model, nn.Module) else ())
        if (name.endswith(("gain", "gamma")) or (name.endswith("weight") and gain.dim() == 1))
        and gain.numel()
        and not gain.any()
    }


def _wake_gains(original: Any, candidate: Any) -> tuple[nn.Module, nn.Module] | None:
    """Copies in which the gains that are zero in both models, as in a fresh ResNet or NFNet, are the same noise."""
    names = sorted(name for name, _ in _zero_gains(original) & _zero_gains(candidate))
    if not names:
        return None
    pair = duplicate(original), duplicate(candidate)
    for model in pair:
        parameters = dict(model.named_parameters())
        with torch.no_grad(), seeded():
            for name in names:
                parameters[name].copy_(torch.randint(8, 16, parameters[name].shape) / 32)  # exact in every dtype
    return pair
