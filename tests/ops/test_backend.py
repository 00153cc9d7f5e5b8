import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from ops.operations import OPERATIONS, every_operation, on, sample
from ops.oracle import assert_same, each_build, random

from normopt import ops


class Subclass(torch.Tensor):
    pass


UNUSUAL = {
    "float64": lambda: sample().double(),
    "gaps": lambda: torch.randn(2, 6, 5, 10)[..., ::2],
    "overlaps": lambda: torch.randn(2, 6, 5, 1).expand(2, 6, 5, 5),
    "negated view": lambda: torch._neg_view(sample()),
    "zeros without memory": lambda: torch._efficientzerotensor((2, 6, 5, 5)),
    "subclass": lambda: sample().as_subclass(Subclass),
    "meta": lambda: sample().to("meta"),
    "sparse": lambda: sample().to_sparse(),
    "mkldnn": lambda: sample().to_mkldnn(),
    "integers": lambda: sample().long(),
    "empty": lambda: torch.randn(0, 6, 5, 5),
    "not a tensor": lambda: [1.0, 2.0],
}


def outcome(function, *args, **options):
    try:
        return function(*args, **options)
    except Exception as error:
        return type(error), str(error)


def assert_same_outcome(actual, expected):
    if isinstance(expected, tuple):
        assert actual == expected
    else:
        assert type(actual) is type(expected)
        assert_same(*(y.to_dense() for y in (actual, expected)))


@every_operation
@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_unusual_tensors_take_the_reference(operation, make):
    x = make()
    assert_same_outcome(outcome(operation, x), outcome(on, "reference", operation, x))
    if isinstance(x, torch.Tensor):
        with pytest.raises(ops.BackendError, match="the native backend cannot serve"):
            on("native", operation, x)


X = torch.linspace(-2, 2, 300).view(2, 6, 5, 5)
WEIGHT, BIAS = torch.linspace(0.5, 2, 6), torch.linspace(-1, 1, 6)
ODD_CALLS = [
    *((ops.var, torch.var, (X, dim)) for dim in (4, -5, (1, 1), (1, -3), 1.0, torch.tensor(1))),
    *((ops.renorm, torch.renorm, (X, *rest)) for rest in [(0, 0, 1), (-1, 0, 1), (2, 4, 1), (2, 0, -1), (2, 0.0, 1)]),
    (ops.renorm, torch.renorm, (X, float("nan"), 0, 1)),
    (ops.renorm, torch.renorm, (X, 2, 0, float("nan"))),
    (ops.renorm, torch.renorm, (WEIGHT, 2, 0, 1)),
    *((ops.adaptive_avg_pool2d, F.adaptive_avg_pool2d, (X, size)) for size in (0, -1, (2,), (1, 2, 3), 2.0, None)),
    (ops.adaptive_avg_pool2d, F.adaptive_avg_pool2d, (X[0, 0], 2)),
    *((ops.group_norm_act, F.group_norm, (X, *rest)) for rest in [(4,), (0,), (-2,), (2.0,), (2, WEIGHT[:5])]),
    (ops.group_norm_act, F.group_norm, (X, 2, WEIGHT.half())),
    (ops.group_norm_act, F.group_norm, (X, 2, WEIGHT[:1].expand(6))),
    (ops.group_norm_act, F.group_norm, (WEIGHT, 2)),
    (ops.group_norm_act, F.group_norm, (WEIGHT[None], 6)),
    *(
        (ops.batch_norm_act, F.batch_norm, args)
        for args in [
            (X, None, None),
            (X, BIAS, None),
            (X, BIAS[:5], WEIGHT[:5]),
            (X, BIAS, WEIGHT.double()),
            (X.half(), BIAS, WEIGHT.half()),
            (X, BIAS, WEIGHT, torch._neg_view(WEIGHT)),
            (X, BIAS, WEIGHT, WEIGHT.to("meta")[:2]),
            (X, BIAS.clone().requires_grad_(), WEIGHT),
            (X, BIAS, WEIGHT, None, None, False, 0.1, 0.0),
            (X, BIAS, WEIGHT, None, None, False, 0.1, -1.0),
            (X, BIAS, WEIGHT, None, None, False, None),
            (WEIGHT[None], None, None, None, None, True),
        ]
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "args"), ODD_CALLS, ids=lambda value: getattr(value, "__name__", ""))
def test_odd_arguments_behave_as_in_torch(ours, theirs, args):
    actual, expected = outcome(ours, *args), outcome(theirs, *args)
    if isinstance(expected, tuple) and expected[0] is TypeError:  # whose text lists the arguments as they were passed
        assert actual[0] is TypeError
    else:
        assert_same_outcome(actual, expected)


@pytest.mark.parametrize("residual", [X[:1], X.double(), X.contiguous(memory_format=torch.channels_last), 1.5])
def test_a_residual_unlike_the_input(residual):
    assert_same(ops.batch_norm_act(X, BIAS, WEIGHT, residual=residual), F.batch_norm(X, BIAS, WEIGHT) + residual)


@every_operation
def test_a_view_that_starts_inside_its_storage(operation):
    x = torch.randn(303)[3:].view(2, 6, 5, 5)
    for _ in each_build():
        assert torch.equal(operation(x), operation(x.clone()))


@every_operation
@pytest.mark.parametrize("last", [False, True])
def test_results_do_not_depend_on_the_run_or_the_number_of_threads(operation, last):
    x = random(2, 6, 131, 127, last=last and operation is not OPERATIONS["renorm"]).requires_grad_()
    upstream = torch.randn_like(operation(x))
    # The other gradients use torch's reductions, which do depend on the number of threads.
    native_backward = operation not in (OPERATIONS["std"], OPERATIONS["var_mean"], OPERATIONS["renorm"])
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 2, 3):
            torch.set_num_threads(threads)
            y = on("native", operation, x)
            results.append((y, torch.autograd.grad(y, x, upstream) if native_backward else ()))
    finally:
        torch.set_num_threads(before)
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_the_default_is_the_kernel_and_the_choice_nests():
    def uses_kernel():
        return "GroupNormAct" in type(ops.group_norm_act(X.clone().requires_grad_(), 2).grad_fn).__name__

    assert uses_kernel()
    with ops.use_backend("reference"):
        assert not uses_kernel()
        with pytest.raises(ZeroDivisionError), ops.use_backend("native"):
            assert uses_kernel()
            raise ZeroDivisionError
        assert not uses_kernel()
        with ThreadPoolExecutor(1) as other_thread:
            assert other_thread.submit(uses_kernel).result()
    assert uses_kernel()


def test_status_follows_the_chosen_build():
    for name in each_build():
        status = ops.native_status()
        assert (status.available, status.instruction_set, status.reason) == (True, name, None)


def test_backends_that_do_not_exist():
    with pytest.raises(ValueError, match="unknown backend 'cuda'"):
        on("cuda", ops.std, X)
    with pytest.raises(ops.BackendError, match="choose from"), ops.use_backend("native", instruction_set="sse9"):
        pass


def test_a_lazy_clone_is_copied_before_it_is_written():
    original = torch.zeros(6)
    running_mean = original._lazy_clone()
    on("native", ops.batch_norm_act, X, running_mean, torch.ones(6), None, None, True)
    assert running_mean.all()
    assert not original.any()


def test_calls_keep_no_reference_to_their_tensors():
    x, weight = sample(), torch.ones(6)
    before = [(sys.getrefcount(t), t._use_count()) for t in (x, weight)]
    for _ in range(3):
        on("native", ops.group_norm_act, x, 2, weight)
        outcome(ops.group_norm_act, x, 2, weight, weight[:2])
    assert [(sys.getrefcount(t), t._use_count()) for t in (x, weight)] == before
