import pytest
import timm.layers as tl
import torch
from toys import called, chain, converted, images

CLASSES = [tl.StdConv2d, tl.StdConv2dSame, tl.ScaledStdConv2d, tl.ScaledStdConv2dSame]


@pytest.mark.parametrize(("recipe", "function"), [("stdconv-layernorm", "layer_norm"), ("stdconv-split", "rsqrt")])
@pytest.mark.parametrize("cls", CLASSES)
def test_trains_as_the_original_under_the_same_keys(cls, recipe, function):
    model, x = chain(cls(3, 8, 3, stride=2, eps=1e-3)), images(size=13)
    result = converted(model, recipe=recipe)
    names = called(result.model, x)
    assert function in names and "batch_norm" not in names
    assert list(result.model.state_dict()) == list(model.state_dict())
    for module in (model, result.model):
        module.train()(x).sin().sum().backward()
    for old, new in zip(model.parameters(), result.model.parameters(), strict=True):
        torch.testing.assert_close(new.grad, old.grad, rtol=0, atol=1e-4 * float(old.grad.abs().max()))
