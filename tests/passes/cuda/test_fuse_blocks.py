import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import DropPath
from torch import nn
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import Bottleneck
from toys import BN, assert_same, chain, conv, converted, images, matched, needs_kernels, net, reasons

import normopt
from normopt.conversion.recipe import Recipe
from normopt.graph.recording import Recording, Workload
from normopt.guards.entries import bare
from normopt.layers.epilogue_conv import EpilogueConv2d
from normopt.layers.norm_act import FusedBatchNormAct
from normopt.passes import FuseBlocks, NativeNorms

pytestmark = needs_kernels

ADDS = {"add", "iadd"}
SEPARATE = ADDS | {"relu", "mul", "silu", "hardtanh"}


def apart(module):
    """The torch functions that the module calls outside the layers that take an epilogue."""
    module, hosts = bare(module), (EpilogueConv2d, FusedBatchNormAct)
    trace = Recording(module, Workload((images(),))).main
    inside = {op for op in trace.ops if op.frame.method == "forward" and isinstance(op.frame.module, hosts)}
    return {op.name for op in trace.ops if op not in inside}


def around(forward, **members):
    return chain(conv(), net(forward, **{"a": conv(8, 8), "b": conv(8, 8), **members}))


def functional(s, x):
    return F.relu(x + s.b(F.silu(s.a(x))))


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(conv(), Bottleneck(8, 4, 2, nn.Sequential(conv(8, 16, 1, stride=2), BN(16))), Bottleneck(16, 4)),
        lambda: chain(conv(), InvertedResidual(8, 8, 1, 2)),
        lambda: chain(conv(), timm.models.resnet.BasicBlock(8, 8)),
        lambda: chain(
            conv(), timm.models._efficientnet_blocks.UniversalInvertedResidual(8, 8, layer_scale_init_value=1)
        ),
        lambda: around(functional),
    ],
)
def test_adds_and_activations_run_in_the_layers(make, tmp_path):
    model = make()
    result = converted(model, "cuda")
    assert not apart(result.model) & SEPARATE
    assert_same(model, result.model, images(1, 17))
    assert not converted(result.model, "cuda").report.changed
    result.save(tmp_path / "out", ["pt2", "torchscript"])


def read_again(s, x):
    y = s.a(x)
    return (y + x) * y


def aliased(s, x):
    y = s.a(x)
    y.add_(x)
    return y


def input_changes(s, x):
    x = x.tanh()
    y = s.a(x)
    x.mul_(2)
    return y + x


def writes_the_shortcut(s, x):
    shortcut = x.tanh()
    view = shortcut[:]
    shortcut += s.a(x)
    return shortcut * view


def size_is_read(s, x):
    y = s.a(x)
    return (y + x) / y.shape[2]


@pytest.mark.parametrize(
    "forward",
    [
        read_again,
        aliased,
        input_changes,
        writes_the_shortcut,
        size_is_read,
        lambda s, x: torch.add(x, s.a(x), alpha=2),
        lambda s, x: s.a(x) + x.mean((2, 3), keepdim=True),
        lambda s, x: (y := s.a(x)) + y,
    ],
)
def test_an_add_that_cannot_move_stays(forward):
    assert apart(converted(around(forward), "cuda").model) & ADDS


def test_a_shortcut_that_changes_after_the_add_is_read_in_time():
    def forward(s, x):
        x = x.tanh()
        y = s.a(x) + x
        x.mul_(3)
        return y.relu() * x

    assert not apart(converted(around(forward), "cuda").model) & ADDS


def test_hooked_and_excluded_modules_are_still_called():
    model, seen = around(lambda s, x: s.act(s.skip(s.a(x)) + x), skip=nn.Identity(), act=nn.ReLU()), []
    assert "relu" in apart(converted(model, "cuda", exclude=["1.act"]).model)
    model[1].skip.register_forward_hook(lambda module, inputs, output: seen.append(output))
    module, x = converted(model, "cuda").model, images()
    seen.clear()
    module(x), model(x)
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("drop", [DropPath(0.5), nn.Dropout(0.5)])
def test_dropout_can_be_switched_on_afterwards(drop):
    module = converted(around(lambda s, x: s.drop(s.skip(s.a(x))) + x, drop=drop, skip=nn.Identity()), "cuda").model
    module[1].drop.train()
    x = images(16)
    assert not torch.equal(module(x), module(x))


def test_a_wrapper_with_a_side_effect_is_still_called():
    def counting(s, x):
        s.count += 1
        return s.conv(x)

    module = converted(around(lambda s, x: s.a(x) + x, a=net(counting, conv=conv(8, 8), count=0)), "cuda").model
    before = module[1].a.count
    module(images())
    assert module[1].a.count == before + 1


def test_a_layer_that_restores_the_layout_is_still_called():
    model = around(lambda s, x: s.skip(s.pool(s.a(x)).view(-1, 8 * 36)), pool=nn.AvgPool2d(2), skip=nn.Identity())
    assert matched(converted(model, "cuda"), "fuse-blocks") == ["1"]


@pytest.mark.parametrize("inner", [lambda s, x: F.relu(s.a(x)) * s.k, lambda s, x: x + s.k * s.a(x)])
def test_an_attribute_that_the_parent_sets_is_not_frozen(inner):
    def outer(s, x, k=1.5):
        s.block.k = k
        return s.block(s.stem(x))

    model, x = net(outer, stem=conv(), block=net(inner, a=conv(8, 8), k=1.5)), images()
    torch.testing.assert_close(converted(model, "cuda").model(x, 0.2), model(x, 0.2))


def test_the_sum_keeps_its_layout():
    model = chain(net(lambda s, x: x + s.a(x), a=conv(3, 3)))
    assert converted(model, "cuda").model(images()).is_contiguous()


def test_a_block_that_switches_gradients_off_stays():
    def forward(s, x):
        with torch.no_grad():
            y = x.sin()
        return s.a(x) + y

    assert "gradients" in reasons(converted(around(forward), "cuda"), "fuse-blocks")


def test_a_block_that_cannot_be_traced_says_so():
    result = converted(around(lambda s, x, extra=None: s.a(x) + x), "cuda")
    assert "optional" in reasons(result, "fuse-blocks")


def test_batch_norm_takes_the_add_and_relu_without_any_folding():
    model = chain(conv(3, 16), Bottleneck(16, 4))
    result = normopt.convert(model, (images(),), recipe=Recipe("fused", (NativeNorms(), FuseBlocks())))
    assert matched(result, "fuse-blocks") == ["1"]
    assert apart(result.model) & SEPARATE == set()
    assert_same(model, result.model, images(3, 9))
