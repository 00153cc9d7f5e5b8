"""The module with its guards, under torch-xla. The audit sees it without them."""

import pytest
import torch
from toys import BN, chain, conv, images, sample

import normopt
from normopt.formats import stablehlo
from normopt.targets.tpu import audit
from normopt.targets.tpu.parcel import pack

pytestmark = pytest.mark.skipif(bool(audit.missing()), reason=str(audit.missing()))


def on_xla(function):
    return stablehlo.worker.call("builtins:eval", "__import__('pickle').loads(parcel)()", {"parcel": pack(function)})


def second_call(model, x):
    """Its output, the operators that XLA was given, and whether anything went to the host."""
    import torch_xla
    from torch_xla.debug import metrics

    with torch.no_grad():
        model(x := x.to("xla"))
        torch_xla.sync(wait=True)
        metrics.clear_all()
        y = model(x)
    left = bool(metrics.executed_fallback_ops() or metrics.metric_data("TransferFromDeviceTime"))
    operators = torch_xla._XLAC._get_xla_tensors_text([y])
    return y.cpu(), operators, left


@pytest.mark.parametrize(("name", "train"), [("nfnet", False), ("fallbacks", False), ("fallbacks", True)])
def test_the_rewritten_layers_run_and_nothing_goes_to_the_host(name, train):
    model, x = sample(name), images(size=32)
    converted = normopt.convert(model, (x,), "tpu", train=train, audit=False).model
    y, operators, left = on_xla(lambda: second_call(converted.to("xla").train(train), x))
    assert not left and "convolution" in operators and "batch_norm" not in operators
    torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)


def test_the_check_of_a_new_call_leaves_the_running_statistics_alone():
    model, x = chain(conv(), BN(8), torch.nn.AdaptiveAvgPool2d(5)), images()
    converted = normopt.convert(model, (x,), "tpu", train=True, audit=False).model

    def buffers_after_a_call(module):
        module.to("xla").train()(x.to("xla"))
        return [buffer.cpu() for buffer in module.buffers()]

    torch.testing.assert_close(*on_xla(lambda: [buffers_after_a_call(module) for module in (converted, model)]))


@pytest.mark.parametrize(
    "triple", [lambda x: x.mul_(3), lambda x: x.data.mul_(3), lambda x: setattr(x, "data", x.data * 3)]
)
def test_a_folded_gain_that_is_changed_shows_at_the_next_call(triple):
    model, x = sample("nfnet"), images(size=32)
    converted = normopt.convert(model, (x,), "tpu", audit=False).model

    @torch.no_grad()
    def before_and_after(module, x):
        before = module(x).cpu()
        triple(module.stages[0][0].skipinit_gain)
        return before, module(x).cpu()

    found = on_xla(lambda: before_and_after(converted.to("xla"), x.to("xla")))
    torch.testing.assert_close(found, before_and_after(model, x), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(*found, atol=1e-2)
