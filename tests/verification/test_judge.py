import copy

import pytest
import torch
from normopt.sample_models import SAMPLES
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from toys import BN, chain, conv, images, net

import normopt


def slightly_off():
    model = chain(conv(), BN(8))
    candidate = copy.deepcopy(model)
    candidate[1].weight.data *= 1.001
    return model, candidate, (images(),)


def test_the_reported_tolerance_is_the_one_that_passes():
    pair = slightly_off()
    verdict = normopt.verify(*pair)
    assert not verdict and 1e-4 < verdict.passing_rtol < 2e-3
    assert normopt.verify(*pair, rtol=verdict.passing_rtol)
    assert not normopt.verify(*pair, rtol=verdict.passing_rtol / 1.3)
    assert normopt.verify(*pair, atol=0.1) and not normopt.verify(*pair, atol=1e-5)


def test_a_tight_override_gets_no_allowance_for_rounding():
    model = chain(conv(), BN(8))
    assert not normopt.verify(model, model, (images(),), rtol=1e-12)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_each_output_is_judged_on_its_own_scale(scale):
    x = images()
    assert normopt.verify(lambda x: (x, x * scale), lambda x: (x, x * scale * (1 + 1e-6)), (x,))
    assert not normopt.verify(lambda x: (x, x * scale), lambda x: (x, x * scale * 1.01), (x,))


@pytest.mark.parametrize(
    "function", [lambda x: None, lambda x: x[:0], lambda x: {}, lambda x: x * 0, lambda x: x / 0 * 0]
)
def test_nothing_and_nan_never_pass(function):
    assert not normopt.verify(function, function, (images(),))


def test_neither_model_nor_input_is_changed():
    model, x = nn.Sequential(nn.ReLU(inplace=True), BN(3)), images()
    candidate, before = copy.deepcopy(model), x.clone()
    assert normopt.verify(model, candidate, (x,))
    assert torch.equal(x, before) and not candidate._forward_hooks and not candidate[1]._forward_hooks
    assert model[1].num_batches_tracked == candidate[1].num_batches_tracked == 0


def test_a_model_that_cannot_run_in_float64_is_judged_in_its_own_dtype_and_says_so():
    model = net(lambda s, x: s.conv(x.float()), conv=conv())
    verdict = normopt.verify(model, copy.deepcopy(model), (images(),))
    assert verdict.passed and "float64" in verdict.notices[0]


def test_sites_can_be_left_out_for_a_model_that_differs_inside_by_design():
    model = chain(conv(), nn.ReLU(), conv(8, 2))
    permuted = copy.deepcopy(model)
    for tensor, axis in ((permuted[0].weight, 0), (permuted[0].bias, 0), (permuted[2].weight, 1)):
        tensor.data = tensor.data.flip(axis)
    assert "the outputs agree" in normopt.verify(model, permuted, (images(),)).reason
    assert normopt.verify(model, permuted, (images(),), sites=False)


def test_detections_are_compared_whatever_their_order():
    found = {"boxes": torch.rand(40, 4) * 200, "scores": torch.linspace(0.9, 0.05, 40), "labels": torch.arange(40) % 3}

    def verdict(change):
        return normopt.verify(lambda x: [found], lambda x: [{k: change(k, v) for k, v in found.items()}], (images(),))

    assert verdict(lambda key, rows: rows.flip(0))
    assert verdict(lambda key, rows: rows[:-1])
    assert not verdict(lambda key, rows: rows[:-5])
    assert not verdict(lambda key, rows: rows + 0.1 if key == "boxes" else rows)
    assert not verdict(lambda key, rows: rows.roll(1) if key == "labels" else rows)


@pytest.mark.parametrize("wrap", [nn.DataParallel, nn.Sequential])
def test_a_wrapper_does_not_hide_a_fault_behind_a_zero_gain(wrap):
    model = SAMPLES["tiny_resnet"]().eval()
    candidate = copy.deepcopy(model)
    assert normopt.verify(model, wrap(candidate).eval(), (images(size=32),))
    candidate.layer2[0].conv1.weight.data.normal_()
    assert normopt.verify(model, wrap(candidate).eval(), (images(size=32),)).culprit == "layer2.0.conv1"
    with pytest.warns(UserWarning, match="branches were not checked"):
        normopt.verify(model, lambda x: candidate(x), (images(size=32),))


def test_a_sequential_that_was_compacted_passes():
    model = chain(conv(), BN(8), nn.ReLU(), *(layer for _ in range(8) for layer in (conv(8, 8), BN(8), nn.ReLU())))
    fused = [(fuse_conv_bn_eval(model[i], model[i + 1]), nn.ReLU()) for i in range(0, len(model), 3)]
    assert normopt.verify(model, nn.Sequential(*(layer for pair in fused for layer in pair)).eval(), (images(),))


def test_a_map_of_labels_may_differ_in_a_tie_but_not_in_a_row():
    labels = torch.randint(5, (2, 50, 50))
    for count, passes in ((1, True), (50, False)):
        changed = labels.clone()
        changed[0, 0, :count] += 1
        assert normopt.verify(lambda x: labels, lambda x, changed=changed: changed, (images(),)).passed == passes


@pytest.mark.parametrize("centre", [1.0, 1.1])
def test_a_layer_may_take_over_its_parents_residual_add(centre):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.after = nn.Conv2d(3, 3, 3, padding=1, groups=3), nn.Conv2d(3, 3, 1)
            nn.init.zeros_(self.after.weight)  # so that only the inner tensors can tell

        def forward(self, x):
            return self.after(x + self.mix(x))

    class Merged(Block):
        def forward(self, x):
            return self.after(self.mix(x))

    model, merged = Block().eval(), Merged().eval()
    merged.load_state_dict(model.state_dict())
    merged.mix.weight.data[:, 0, 1, 1] += centre
    assert normopt.verify(model, merged, (images(),)).culprit == (None if centre == 1 else "mix")
