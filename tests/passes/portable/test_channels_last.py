import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from timm.layers import GroupNormAct, StdConv2d
from torch import nn
from toys import BN, assert_same, chain, conv, converted, images, matched, net, randomise, reasons
from training import assert_trains_alike

import normopt
from normopt.guards.entries import bare


def layouts_seen(model, layer, x):
    seen = []
    layer.register_forward_hook(lambda m, i, y: seen.append(y.is_contiguous(memory_format=torch.channels_last)))
    return seen, model(x)


def test_the_inside_is_channels_last_and_the_outside_is_not():
    for first in (conv(), conv(kernel=1), StdConv2d(3, 8, 3)):
        model = converted(chain(first, nn.ReLU(), conv(8, 8)), recipe="channels-last").model
        seen, output = layouts_seen(model, model[1], images())
        assert seen == [True] and output.view(2, -1).shape == (2, 8 * 144)


def test_it_is_confined_to_what_comes_before_a_view():
    def forward(self, x):
        y = self.body(x)
        y = y + self.side(x)
        return self.fc(y.view(len(y), -1))

    result = converted(
        net(forward, body=chain(conv(), nn.ReLU(), conv(8, 8)), side=conv(), fc=nn.Linear(1152, 2)),
        recipe="channels-last",
    )
    assert layouts_seen(result.model, result.model.body[1], images())[0] == [True]


def test_it_is_declined_where_a_copy_would_lose_a_write():
    def forward(self, x):
        y = self.conv(x)
        y.flatten(1).relu_()
        return y

    result = converted(net(forward, conv=conv()), "cuda")
    assert "writes through a reshape" in reasons(result, "channels-last") and not matched(result, "channels-last")


@pytest.mark.parametrize("loses_a_write", [False, True])
def test_a_model_that_rounds_badly_is_judged_by_its_own_rounding(loses_a_write):
    def forward(self, x):
        y = self.conv(x) + 1e5  # float32 has steps of 0.008 there, and the layout sets the order of the mean's sum
        y = y - y.mean((2, 3), keepdim=True)
        if loses_a_write:
            y.flatten(1).relu_()
        return y

    result = normopt.convert(net(forward, conv=conv()), images(), recipe="channels-last")
    assert ("conv" in matched(result, "channels-last")) != loses_a_write


def far_from_zero(mean):
    layer = conv()
    nn.init.constant_(layer.bias, mean)
    return layer


@pytest.mark.parametrize(
    ("norm", "options"),
    [
        (nn.GroupNorm(2, 8), {"recipe": "channels-last"}),
        (GroupNormAct(8, 2), {"target": "cuda", "skip": ["native-norms"]}),
        (net(lambda self, x: F.group_norm(x + 1, 2)), {"recipe": "channels-last", "train": True}),
    ],
)
def test_group_norm_keeps_its_digits_where_the_mean_is_large(norm, options):
    model, x = nn.Sequential(far_from_zero(20), randomise(norm), conv(8, 8)).eval(), images(size=40)
    result = normopt.convert(model, (x,), **options)
    assert {"0", "2"} <= set(matched(result, "channels-last"))
    assert_same(model, result.model, x)


def test_batch_norm_keeps_its_digits_in_training_and_its_layout_in_eval_mode():
    model = nn.Sequential(far_from_zero(3), randomise(BN(8)), conv(8, 8))
    result = normopt.convert(model, (images(),), recipe="channels-last", train=True).model
    assert_same(model.train(), result.train(), images(16, 96), rtol=3e-6)
    assert layouts_seen(result.eval(), result[1], images())[0] == [True]


def by_batch_norm(self, x):
    return F.batch_norm(x.contiguous().view(1, -1, *x.shape[2:]), None, None, training=True).view_as(x)


@pytest.mark.parametrize(
    "norm",
    [
        nn.InstanceNorm2d(8, affine=True),
        net(by_batch_norm),
        net(lambda self, x: torch.instance_norm(x, None, None, None, None, True, 0.1, 1e-5, False)),
    ],
)
def test_an_instance_norm_trains_at_a_batch_of_one(norm):
    model = chain(conv(bias=False), norm, conv(8, 8))
    result = converted(model, "cpu", train=True)
    assert "2" in matched(result, "channels-last")
    assert_trains_alike(model, result.model, images(1), torch.float32, 1e-4)


def test_a_block_with_an_instance_norm_still_restores_the_layout():
    block = net(lambda self, x: self.last(F.instance_norm(self.conv(x))) * 2, conv=conv(bias=False), last=conv(8, 8))
    model = net(lambda self, x: self.block(x).view(len(x), -1), block=block)
    assert_trains_alike(model, bare(converted(model, "cpu", train=True).model), images(1), torch.float32, 1e-4)


def test_a_model_with_such_norms_can_still_be_scripted():
    model = chain(
        conv(), BN(8), conv(8, 8), nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 2)
    )
    result = normopt.convert(model, (images(),), recipe="channels-last").model
    assert_same(model, torch.jit.script(result), images())


def test_other_ranks_are_untouched():
    model = chain(conv(), nn.Unflatten(1, (2, 4)), nn.Conv3d(2, 2, 3), nn.Flatten(2), nn.Conv1d(2, 2, 3))
    result = converted(model, "cuda")
    assert result.model[2].weight.is_contiguous() and "0" in matched(result, "channels-last")


NARROW_INPUTS = """
import torch, normopt
from torch import nn
torch.set_num_threads(1)
for first, fragile in (
    (nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, (3, 1), stride=3, padding=1)),
    (nn.Conv2d(3, 1, 1), nn.Conv2d(1, 16, 3, stride=(1, 2), padding=1)),
    (nn.Conv2d(3, 15, 1), nn.Conv2d(15, 16, 1, stride=2)),
):
    model = nn.Sequential(first, fragile, nn.Conv2d(16, 4, 1)).eval()
    result = normopt.convert(model, (torch.randn(2, 3, 16, 16),), recipe="channels-last", tune=False)
    assert [site.module for site in result.report.passes[0].matches][:1] == ["2"]
    for x in (torch.randn(2, 3, height, width) for height in (1, 16) for width in (1, 2, 3)):
        torch.testing.assert_close(result.model(x), model(x))
"""


@pytest.mark.parametrize("folds", [False, True])
def test_a_narrow_strided_layer_keeps_its_layout_unless_the_result_is_frozen(folds):
    model = chain(conv(3, 16, 1, stride=2), BN(16) if folds else nn.Identity(), conv(16, 4))
    result = converted(model, "cuda", skip=["conv-epilogue", "fuse-blocks", "cuda-graphs"])
    assert ("0" in matched(result, "channels-last")) == folds
    assert any(weight.requires_grad for weight in result.model.parameters()) != folds


def test_geometries_that_torch_fails_on_keep_their_layout():
    done = subprocess.run([sys.executable, "-c", NARROW_INPUTS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
