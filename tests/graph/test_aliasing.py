"""Whether a reshape is a view depends on the layout. No rewrite may change who sees a write."""

import pytest
import torch
from timm.layers import StdConv2d
from torch import nn
from toys import BN, assert_same, bn_left, chain, conv, images, net

import normopt
from normopt.layers.layout import has_channels_last_strides


def spare(x):
    """A write that changes nothing on the inputs that a conversion tries."""
    return x.clamp_(-50, 50)


@torch.jit.script
def scripted_write(y):
    y.flatten(1).clamp_(-50.0, 50.0)
    return y.sum()


def write_to_the_source(y):
    flat = y.flatten(1)
    spare(y)
    return flat.view(y.shape)


def on_a_branch(y):
    if y.abs().max() > 50:
        spare(y).flatten(1).mul_(2)
    return y


def on_a_branch_to_the_source(y):
    flat = y.flatten(1)
    if y.abs().max() > 50:
        y[y > 50] = 0
    return flat.view(y.shape)


def by_mask(y):
    flat = y.view(-1)
    flat[flat > 50] = 0
    return y


def through_data(y):
    spare(y.data.flatten(1))
    return y


USES = {
    "flatten": lambda y: (spare(y.flatten(1)), y)[1],
    "ravel": lambda y: (spare(y.ravel()[::2]), y)[1],
    "contiguous": lambda y: (spare(y.contiguous()), y)[1],
    "to a format": lambda y: (spare(y.to(memory_format=torch.channels_last)), y)[1],
    "a copy that would be a view": lambda y: (spare(y.permute(0, 2, 3, 1).reshape(-1, 8)), y)[1],
    "a copy that would be itself": lambda y: (spare(y.permute(0, 2, 3, 1).contiguous()), y)[1],
    "after more arithmetic": lambda y: (spare((z := y.relu() + 1).reshape(len(y), -1)), z)[1],
    "out=": lambda y: (torch.clamp(y.flatten(1), -50, 50, out=y.flatten(1)), y)[1],
    "scripted": lambda y: (scripted_write(y), y)[1],
    "to the source": write_to_the_source,
    "on a branch": on_a_branch,
    "on a branch, to the source": on_a_branch_to_the_source,
    "by mask": by_mask,
    "through .data": through_data,
    "is_contiguous": lambda y: y.clamp(-50, 50) if y.is_contiguous() else y,
    "stride": lambda y: y.clamp(max=50 * y.stride(3)),
    "as_strided": lambda y: y + (y[:, 1:].as_strided([1], [1], 5) - 50).relu(),
}


def right_on_large_values(model, **options):
    """Where the compiler chooses the layout, and then where channels-last does. Returns the second conversion."""
    for target in "cpu", "cuda":
        result = normopt.convert(model, (images(),), target, tune=False, **options)
        for _ in range(4):
            assert_same(model, result.model, images() * 300)
    return result


def restrided(result):
    return [
        path
        for path, layer in result.model.named_modules()
        if isinstance(layer, nn.Conv2d) and has_channels_last_strides(layer.weight)
    ]


@pytest.mark.parametrize("name", USES)
def test_the_layers_before_it_keep_their_layout(name):
    model = net(lambda s, x: s.after(USES[name](s.before(x))), before=chain(conv(), conv(8, 8)), after=conv(8, 4))
    laid_out = restrided(right_on_large_values(model))
    assert laid_out == ([] if "branch" in name else ["after"])  # all that follows a branch is within its reach


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.flatten(2).relu_().sum(2),
        lambda y: y.contiguous().add_(1),
        lambda y: y.flatten(1).sum() + y.relu_(),
        lambda y: (spare((z := y.flatten(2).softmax(2)).flatten(1)), z)[1],
    ],
)
def test_a_write_that_the_other_side_never_sees_costs_nothing(use):
    assert restrided(right_on_large_values(net(lambda s, x: use(s.conv(x)), conv=conv()))) == ["conv"]


def test_a_block_that_hands_on_its_input():
    def forward(s, x):
        same = s.drop(y := s.conv(x))
        total = same.view(len(x), -1).mean()
        spare(y)
        return same + total

    right_on_large_values(net(forward, conv=conv(), drop=nn.Dropout()))


def test_a_layer_that_writes_to_its_input():
    class Clipping(StdConv2d):
        def forward(self, x):
            return super().forward(spare(x))

    model = net(lambda s, x: s.conv(x).mean() + x, conv=Clipping(3, 8, 3))
    right_on_large_values(model, recipe="channels-last")


@pytest.mark.parametrize("scale", [lambda x: x.mul_(2), lambda x: x.data.mul_(2), lambda x: x.contiguous().mul_(2)])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@torch.no_grad()
def test_a_factor_that_is_written_to_the_input(scale, target):
    model = net(lambda s, x: s.conv(scale(x)), conv=conv())
    module, x = normopt.convert(model, (images(),), target, tune=False).model, images()
    module(given := x.clone())
    assert torch.equal(given, x * 2)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_tensor_that_the_next_call_writes_through(target):
    def forward(s, x):
        spare(s.last.flatten(1))
        s.last = s.conv(x) + s.last.mean()
        return s.last * 1

    model = net(forward, conv=conv(), last=nn.Buffer(torch.zeros(2, 8, 12, 12)))
    module = normopt.convert(model, (images(),), target, tune=False).model
    with torch.no_grad():
        for x in (images() * 300 for _ in range(3)):
            torch.testing.assert_close(module(x), model(x), rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    "results",
    [lambda x, y: (y, y), lambda x, y: (y, y.flatten(1)), lambda x, y: (y, y[..., 1]), lambda x, y: (y, x[..., 1])],
)
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@torch.no_grad()
def test_what_the_caller_holds_shares_memory_as_it_did(results, target):
    model = net(lambda s, x: results(x, s.body(x)), body=chain(conv(), conv(8, 8)))
    result = normopt.convert(model, (images(),), target, tune=False)
    assert len(restrided(result)) == (2 if target == "cuda" else 0)
    for _ in range(4):
        x, seen = images(), []
        for module in model, result.model:
            first, second = module(given := x.clone())
            second.fill_(7)
            seen.append((given, first, first.stride()))
        torch.testing.assert_close(*seen, rtol=0, atol=1e-4)


def test_a_norm_that_lays_its_result_out_anew():
    def forward(s, x):
        y = s.bn(s.conv(x).transpose(2, 3))
        spare(y.flatten(1))
        return y

    assert bn_left(right_on_large_values(net(forward, conv=conv(), bn=BN(8)))) == 1


def test_a_weight_that_has_both_layouts():
    model = net(lambda s, x: USES["flatten"](s.conv(x[:, :1])), conv=conv(1, 8, 1))
    right_on_large_values(model)
