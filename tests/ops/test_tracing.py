"""Whatever records or transforms torch's operators must see the whole computation."""

import copy

import pytest
import torch
import toys
from ops.operations import OPERATIONS, every_operation, on, sample
from ops.oracle import assert_near, assert_same
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import normopt
from normopt import ops

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*", "ignore:There is a performance drop"
)


class Everything(torch.nn.Module):
    def forward(self, x):
        return [operation(x) for operation in OPERATIONS.values()]


def compiled(module, x):
    torch.compiler.reset()
    return torch.compile(module, backend="aot_eager", fullgraph=True)


CAPTURES = {
    "jit.trace": lambda module, x: torch.jit.trace(module, x, strict=False, check_trace=False),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "strict export": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
    "compile": compiled,
    "make_fx": lambda module, x: make_fx(module)(x),
    "fx": lambda module, x: torch.fx.symbolic_trace(module),
}


@pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)
def test_a_captured_program_is_right_on_new_input(capture):
    program, x = capture(Everything(), sample()), sample()
    assert_same(program(x), on("native", Everything(), x))
    assert "normopt" not in getattr(program, "code", "")


def test_a_forced_backend_does_not_quietly_compile_the_reference():
    program = compiled(lambda x: ops.std(x), None)
    program(sample())
    with ops.use_backend("native"), pytest.raises(RuntimeError, match="BackendError"):
        program(sample())


def test_a_function_mode_sees_standard_operators():
    seen = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    x = sample()
    with Watch():
        ops.group_norm_act(x, 3, act="relu")
    with torch.device("cpu"), Watch():
        ops.group_norm_act(x, 3, act="relu")
    assert seen == ["group_norm", "relu"] * 2


@every_operation
def test_a_default_device_leaves_the_kernels_on(operation):
    x = sample().requires_grad_()
    expected = on("native", operation, x)
    with torch.device("cpu"):
        actual = on("native", operation, x)
        assert torch.equal(actual, expected)
        assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (actual, expected)))


@pytest.mark.parametrize("name", ["resnet", "nfnet", "bit", "densenet"])
def test_a_converted_model_runs_on_its_inputs_device_whatever_the_default(name):
    x = toys.images(2, 16)
    with torch.device("cpu"):
        converted = normopt.convert(toys.sample(name), (x,), tune=False).model
    with torch.no_grad(), ops.use_backend("native"):
        with torch.device("meta"):  # before the weights are packed
            actual = copy.deepcopy(converted)(x)
        assert torch.equal(actual, converted(x))


@every_operation
def test_vmap(operation):
    batch = torch.stack([sample(), sample()])
    assert_same(torch.vmap(operation)(batch), torch.stack([operation(x) for x in batch]))


@every_operation
def test_forward_mode(operation):
    x, tangent = sample(), sample()
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(operation(forward_ad.make_dual(x, tangent))).tangent
    step = 1e-6 * tangent.double()
    expected = (operation(x.double() + step) - operation(x.double() - step)) / 2e-6
    assert_near(found, expected)


@every_operation
def test_inference_mode(operation):
    x = sample().requires_grad_()
    with torch.inference_mode():
        y = on("native", operation, x.clone())
    assert y.is_inference()
    assert_same(y, on("reference", operation, x))


@every_operation
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(operation, dtype):
    x = sample().to(dtype)
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = on("native", operation, x), on("reference", operation, x)
    assert y.dtype == expected.dtype
    # The reference rounds after each of up to three steps.
    torch.testing.assert_close(y, expected, rtol=0, atol=8 * torch.finfo(dtype).eps * expected.abs().max().item())
