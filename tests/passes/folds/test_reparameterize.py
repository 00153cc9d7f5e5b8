import pytest
from timm.models.byobnet import MobileOneBlock, RepVggBlock
from timm.models.fastvit import RepMixer
from toys import bn_left, called, chain, conv, converted, images, matched, reasons

BLOCKS = {
    "repvgg": lambda: RepVggBlock(8, 8),
    "mobileone": lambda: MobileOneBlock(8, 8, num_conv_branches=2),
    "fastvit": lambda: RepMixer(8),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_branches_become_one_conv(name):
    result = converted(chain(conv(), BLOCKS[name]()))
    assert bn_left(result) == 0
    assert called(result.model, images()).count("conv2d") == 2
    assert not converted(result.model).report.changed


def test_a_hook_that_changes_the_result_is_refused(monkeypatch):
    correct = RepVggBlock._get_kernel_bias
    monkeypatch.setattr(RepVggBlock, "_get_kernel_bias", lambda self: (correct(self)[0] * 1.001, correct(self)[1]))
    result = converted(chain(conv(), RepVggBlock(8, 8)))
    assert not matched(result, "reparameterize") and "changes the result" in reasons(result, "reparameterize")
