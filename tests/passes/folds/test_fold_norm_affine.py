import timm
import torch
from torch import nn
from toys import chain, conv, converted, images, matched, net, randomise, reasons


def test_a_vit_keeps_only_the_affine_that_forward_features_returns():
    model, x = randomise(timm.create_model("test_vit", img_size=32, depth=2)), images(size=32)
    result = converted(model, x=x)
    affine = [name for name, m in result.model.named_modules() if isinstance(m, nn.LayerNorm) and m.weight is not None]
    assert affine == ["norm"]
    torch.testing.assert_close(result.model.forward_features(x), model.forward_features(x), rtol=1e-4, atol=1e-4)


def test_group_norm_folds_into_an_unpadded_conv_only():
    assert converted(chain(conv(), nn.GroupNorm(2, 8), conv(8, 4, padding=0))).model[1].weight is None
    assert "pads with zeros" in reasons(converted(chain(conv(), nn.GroupNorm(2, 8), conv(8, 4))), "fold-norm-affine")


def test_a_norm_that_also_feeds_a_skip_stays():
    model = net(lambda s, x: s.fc(y := s.norm(x)) + y, norm=nn.LayerNorm(12), fc=nn.Linear(12, 12))
    assert not matched(converted(model), "fold-norm-affine")


def test_torchs_encoder_layer_is_left_to_its_fused_path():
    layer = nn.TransformerEncoderLayer(12, 2, 16, batch_first=True, norm_first=True)
    assert "fused path" in reasons(converted(chain(nn.Flatten(1, 2), layer)), "fold-norm-affine")
