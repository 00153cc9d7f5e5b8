import timm
import torch
from timm.layers import LayerScale
from torch import nn
from toys import assert_same, called, chain, conv, converted, images, matched, net, randomise, reasons, sample


def test_nfnet_keeps_only_its_gates_and_the_gain_that_forward_features_returns():
    model, x = sample("nfnet"), images(size=32)
    result = converted(model, x=x)
    assert called(result.model, x).count("mul") == 2 + 1
    assert "returned by forward_features()" in reasons(result, "fold-scales")
    assert not any("skipinit" in name for name in result.model.state_dict())


def test_a_zero_gain_is_not_pushed_behind_a_gate_that_would_have_to_divide_by_it():
    model = sample("nfnet")
    model.stages[0][0].skipinit_gain.data.zero_()
    assert "another reader" in reasons(converted(model, x=images(size=32)), "fold-scales")


def test_layer_scale_goes_into_the_linear_before_it():
    result = converted(chain(nn.Linear(12, 6), nn.Dropout(), LayerScale(6, inplace=True), nn.GELU()))
    assert isinstance(result.model[2], nn.Identity)


def test_convnext_gamma_crosses_the_permute():
    model, x = randomise(timm.create_model("test_convnext")), images(size=32)
    assert "mul" not in called(converted(model, x=x).model, x)


def test_a_scale_goes_forward_into_a_padded_conv_but_a_shift_does_not():
    assert matched(converted(net(lambda s, x: s.conv(x.relu() * 3), conv=conv())), "fold-scales")
    assert "pads with zeros" in reasons(converted(net(lambda s, x: s.conv(x * 3 + 1), conv=conv())), "fold-scales")


def test_a_scale_made_from_the_input_size_stays():
    model = net(lambda s, x: s.conv(x) / (x.shape[2] // 64 + 2), conv=conv())
    result = converted(model)
    assert not matched(result, "fold-scales")
    assert_same(model, result.model, images(1, 70))


def test_a_block_with_a_side_effect_is_not_rewritten():
    def forward(self, x):
        self.count += 1
        return self.conv(x) * 2

    result = converted(net(forward, conv=conv(), count=0))
    before = result.model.count
    result.model(torch.randn(1, 3, 4, 4))
    assert result.model.count == before + 1 and "attributes" in reasons(result, "fold-scales")
