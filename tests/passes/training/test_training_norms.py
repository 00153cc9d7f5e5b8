import copy

import pytest
import torch
from timm.layers import BatchNormAct2d, DropBlock2d, GroupNormAct
from torch import nn
from toys import BN, assert_same, chain, conv, converted, images, net, sample
from training import assert_trains_alike

import normopt
from normopt import ops
from normopt.conversion.recipe import Recipe
from normopt.passes.training.training_norms import TrainingNorms

RECIPE = Recipe("norms", (TrainingNorms(),))


def fused(model):
    result = converted(model, recipe=RECIPE, train=True)
    assert_trains_alike(model, result.model, images())
    return result.model, [site.detail.partition(", with ")[2] for site in result.report.passes[0].matches]


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_batch_norm_keeps_its_books(options):
    model = chain(conv(), BN(8, **options), nn.ReLU(), conv(8), BatchNormAct2d(8, act_layer="silu", **options))
    assert fused(model)[1] == ["relu", "silu"]


@pytest.mark.parametrize("affine", [True, False])
def test_group_norm_takes_its_activation(affine):
    model = chain(conv(), nn.GroupNorm(2, 8, affine=affine), nn.GELU(), conv(8), GroupNormAct(8, 4, affine=affine))
    result, activations = fused(model)
    assert activations == ["gelu", "relu"]
    assert_same(model, torch.jit.script(result), images())


@pytest.mark.skipif(not ops.native_status().available, reason="the kernels are not built")
def test_the_kernel_serves_training_and_frozen_statistics():
    model = chain(conv(bias=False), BN(8), nn.GELU())
    result, _ = fused(model)
    with ops.use_backend("native"):
        assert_trains_alike(model, result, images(), torch.float32, 1e-4)
        result.train()[1].eval()
        assert_same(model, result, images())


def test_an_activation_stays_if_training_puts_anything_else_on_the_tensor():
    def auxiliary(self, x):
        y = self.bn(self.conv(x))
        return self.act(y) + (y if self.training else 0)

    def shared(self, x):
        return self.act(self.act(self.bn(self.conv(x))) - 1)

    for forward in (auxiliary, shared):
        assert fused(net(forward, conv=conv(), bn=BN(8), act=nn.SiLU()))[1] == [""]
    assert fused(chain(conv(), BN(8), nn.Dropout(0.0), nn.SiLU()))[1] == [""]
    assert fused(chain(conv(), BatchNormAct2d(8, drop_layer=lambda: DropBlock2d(0.3, 3))))[1] == [""]


def test_the_activation_comes_back_when_the_norm_is_replaced():
    model = chain(conv(), BN(8), nn.SiLU())
    result, _ = fused(model)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(result))
    assert type(synced[1]) is nn.SyncBatchNorm
    for module in (synced, result, torch.jit.script(result), converted(result, "cpu").model):
        assert_same(model, module, images())


def test_a_bundle_for_training_loads_and_exports(tmp_path):
    model, x = sample("resnet"), images(4, 32)
    normopt.convert(model, (x,), train=True).save(tmp_path, ["pt2"])
    assert_trains_alike(model, normopt.load(tmp_path, model=model), x)
