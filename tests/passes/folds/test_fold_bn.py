import pytest
import timm.layers as tl
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import DeformConv2d
from toys import BN, assert_same, bn_left, called, chain, conv, converted, images, net, randomise, reasons

import normopt
from normopt.conversion.recipe import load_recipe
from normopt.conversion.rewrite import rewrite


def statistics(channels=8):
    return {"running_mean": nn.Buffer(torch.zeros(channels)), "running_var": nn.Buffer(torch.ones(channels))}


def functional(self, x):
    y = F.batch_norm(self.conv(x), self.running_mean, self.running_var)
    return y.relu().view(y.size(0), -1)


def aliased_residual(self, x):
    skip = self.stem(x)
    alias = skip
    skip += F.batch_norm(self.conv(x), self.running_mean, self.running_var)
    return alias


def parent_reads_weight(self, x):
    return self.bn(self.conv(x)) + F.conv2d(x, self.conv.weight, padding=1).relu() * self.bn.weight.sum()


def shared_in_sequence():
    shared = conv(8, 8)
    return chain(conv(), nn.ReLU(), shared, BN(8), nn.ReLU(), shared, BN(8), nn.ReLU(), shared)


def plain_list():
    model = net(lambda self, x: self.layers[1](self.layers[0].forward(x)), conv=conv(), bn=BN(8))
    model.layers = [model.conv, model.bn]
    return model


def tokens(self, x):
    y = self.fc(x.flatten(2).transpose(1, 2))
    return self.bn(y.flatten(0, 1)).reshape_as(y)


class Activated(BN):
    def forward(self, x):
        return F.relu(super().forward(x.to(self.weight.dtype))).to(x.dtype)


def with_options(self, x, slope=0.1, mask=None):
    y = F.batch_norm(self.conv(x), self.running_mean, self.running_var)
    return F.leaky_relu(y if mask is None else y * mask, slope) + x[:, :1]


FOLDS = {
    "a subclass around super().forward": lambda: chain(conv(), Activated(8)),
    "by keyword": lambda: net(lambda s, x: s.bn(input=s.conv(x)), conv=conv(), bn=BN(8)),
    "functional, beside options": lambda: net(with_options, conv=conv(), **statistics()),
    "deformable": lambda: net(
        lambda s, x: s.bn(s.conv(x, s.offsets(x))),
        conv=DeformConv2d(3, 8, 3, bias=False),
        offsets=conv(3, 18, padding=0),
        bn=BN(8),
    ),
    "conv3d": lambda: chain(nn.Unflatten(1, (1, 3)), nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4)),
    "transposed 1d": lambda: chain(nn.Flatten(2), nn.ConvTranspose1d(3, 6, 3, 2, groups=3), nn.BatchNorm1d(6)),
    "sync": lambda: chain(conv(), nn.SyncBatchNorm(8)),
    "frozen with activation": lambda: chain(conv(), tl.FrozenBatchNormAct2d(8, act_layer=nn.SiLU)),
    "mixed": lambda: chain(conv(), nn.ReLU(), tl.MixedConv2d(8, 8, [3, 5], 2, "same", depthwise=True), BN(8)),
    "separable": lambda: chain(tl.SeparableConvNormAct(3, 8)),
    "twice in a row": lambda: chain(conv(), BN(8), BN(8)),
    "one channel": lambda: chain(conv(cout=1), BN(1)),
    "through average pooling": lambda: chain(conv(), nn.AvgPool2d(2), nn.Dropout(), BN(8)),
    "through a scale": lambda: net(lambda s, x: s.bn(s.conv(x) * 0.5 + 1), conv=conv(), bn=BN(8)),
    "sum of convs": lambda: net(lambda s, x: s.bn(s.a(x) + s.b(x)), a=conv(), b=conv(kernel=1), bn=BN(8)),
    "tokens": lambda: net(tokens, fc=nn.Linear(3, 8), bn=nn.BatchNorm1d(8)),
    "functional": lambda: net(functional, conv=conv(), **statistics()),
    "functional with an aliased +=": lambda: net(aliased_residual, stem=conv(), conv=conv(), **statistics()),
    "torch.batch_norm": lambda: net(
        lambda s, x: torch.batch_norm(s.conv(x), None, None, s.running_mean, s.running_var, False, 0.1, 0.01, False),
        conv=conv(),
        **statistics(),
    ),
    "spelt out": lambda: net(
        lambda s, x: (s.conv(x) - s.running_mean.view(-1, 1, 1)) / (s.running_var.view(-1, 1, 1) + 1e-3).sqrt(),
        conv=conv(),
        **statistics(),
    ),
    "functional conv": lambda: net(
        lambda s, x: s.bn(F.conv2d(x, s.kernel, stride=2)), kernel=nn.Parameter(torch.randn(8, 3, 3, 3)), bn=BN(8)
    ),
    "parent reads the weights": lambda: net(parent_reads_weight, conv=conv(), bn=BN(8)),
    "parent reads an attribute": lambda: net(
        lambda s, x: s.bn(s.conv(x.to(s.bn.weight.dtype))).relu() + s.bn.num_features, conv=conv(), bn=BN(8)
    ),
    "conv shared with an unnormalised use": lambda: net(
        lambda s, x: s.bn(s.conv(x)).relu() + s.conv(x.flip(2)), conv=conv(), bn=BN(8)
    ),
    "shared in a Sequential": shared_in_sequence,
    "plain list and a direct forward": plain_list,
    "forward into a grouped valid conv": lambda: chain(BN(3), conv(3, 6, padding=0, groups=3)),
    "forward into reflect padding": lambda: chain(BN(3), conv(padding_mode="reflect")),
    "forward through flatten": lambda: chain(conv(), nn.ReLU(), BN(8), nn.Flatten(), nn.Linear(8 * 144, 4)),
    "forward through pooling": lambda: chain(BN(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 4)),
    "forward into two convs": lambda: net(
        lambda s, x: s.a(y := s.bn(x)) * s.b(y), bn=BN(3), a=conv(kernel=1), b=conv(kernel=1)
    ),
}


@pytest.mark.parametrize("target", ["onnx", "cpu"])
@pytest.mark.parametrize("name", FOLDS)
def test_folds(name, target):
    result = converted(FOLDS[name](), target)
    assert result.report.calls_before["batch_norm"] > 0
    assert bn_left(result) == 0, reasons(result, "fold-bn")
    assert "batch_norm" not in called(result.model, images())


def stores(self, x):
    self.kept = self.conv(x)
    return self.bn(self.kept)


def overwrites_input_early(self, x):
    x = x.relu()
    y = self.bn(x)
    x.add_(1)
    return self.conv(y) + x.mean()


def writes_through_view(self, x):
    y = self.conv(x)
    y[:, :2].zero_()
    return self.bn(y)


def reaches_in(self, x):
    return self.block(x) if x.mean() < 100 else self.block[0](x)


def optional_tap(self, x, raw=False):
    y = self.conv(x)
    return y if raw else self.bn(y)


def scripted_reader():
    peek = torch.jit.CompilationUnit("def peek(x):\n    return x.mean()\n").peek
    return net(lambda s, x: s.bn(y := s.conv(x)) + peek(y), conv=conv(), bn=BN(8))


def hooked(where):
    model = chain(conv(), BN(8))
    if where == "before":
        model[1].register_forward_pre_hook(lambda module, inputs: None)
    else:
        model[0].register_forward_hook(lambda module, inputs, output: output.tanh())
    return model


class Squashing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).tanh()


KEEPS = {
    "returned": (lambda: net(lambda s, x: (y := s.conv(x), s.bn(y)), conv=conv(), bn=BN(8)), "is returned"),
    "stored": (lambda: net(stores, conv=conv(), bn=BN(8)), "is stored on a module"),
    "input overwritten": (lambda: net(overwrites_input_early, conv=conv(kernel=1), bn=BN(3)), "changed in place"),
    "written through a view": (lambda: net(writes_through_view, conv=conv(), bn=BN(8)), "changed in place"),
    "branch that reaches in": (lambda: net(reaches_in, block=chain(conv(), BN(8))), "branches on tensor values"),
    "optional argument": (lambda: net(optional_tap, conv=conv(), bn=BN(8)), "optional argument"),
    "scripted reader": (scripted_reader, "another reader"),
    "hook on the norm": (lambda: hooked("before"), "hook"),
    "hook on the conv": (lambda: hooked("after"), "hook"),
    "non-linear subclass": (lambda: chain(Squashing(3, 8, 3), BN(8)), "Squashing has a forward of its own"),
    "axes disagree": (lambda: chain(nn.Flatten(2), nn.Linear(144, 3), nn.BatchNorm1d(3)), "another axis"),
    "negative scale after max-pool": (lambda: chain(conv(), nn.MaxPool2d(2), BN(8)), "follows max_pool2d"),
    "padded average": (lambda: chain(conv(), nn.AvgPool2d(3, 1, 1), BN(8)), "follows avg_pool2d"),
    "before same padding": (lambda: chain(BN(3), tl.Conv2dSame(3, 8, 2, stride=2)), "pad"),
    "before a transposed conv": (lambda: chain(BN(3), nn.ConvTranspose2d(3, 8, 3, 2)), "pads with zeros"),
}


@pytest.mark.parametrize("name", KEEPS)
def test_keeps_and_says_why(name):
    build, reason = KEEPS[name]
    result = converted(build())
    assert bn_left(result) == 1
    assert reason in reasons(result, "fold-bn")


def test_a_branch_does_not_stop_a_block_that_it_only_calls():
    def forward(self, x):
        y = self.block(x)
        return y if y.mean() > 0 else -y

    assert bn_left(converted(net(forward, block=chain(conv(), BN(8))))) == 0


def test_a_shared_norm_folds_where_it_can():
    model = net(lambda s, x: s.bn(s.bn(s.conv(x)).relu()), conv=conv(), bn=BN(8))
    assert bn_left(converted(model)) == 1


def test_a_scripted_child_is_left_alone_and_the_rest_folds():
    model = randomise(nn.Sequential(torch.jit.script(nn.Sequential(conv(), BN(8))), conv(8, 8), BN(8)))
    assert isinstance(converted(model).model[2], nn.Identity)


class Embedder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.fc = conv(), BN(8), nn.Linear(8, 2)

    def embed(self, x):
        return self.bn(self.conv(x).relu()).mean((2, 3))

    def forward(self, x):
        return self.fc(self.embed(x))


def test_a_public_method_keeps_its_result():
    model, x = randomise(Embedder()), images()
    result = converted(model)
    torch.testing.assert_close(result.model.embed(x), model.embed(x))
    assert "embed()" in reasons(result, "fold-bn")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    model = chain(conv(), BN(8), nn.ReLU(), conv(8, 8), BN(8)).to(dtype)
    result = normopt.convert(model, (images().to(dtype),))
    assert bn_left(result) == 0
    assert_same(model, result.model, images(3).to(dtype), rtol=4 * torch.finfo(dtype).eps)


def test_a_fold_that_would_overflow_half_precision_is_refused():
    model = chain(conv(bias=False), BN(8, eps=1e-12))
    model[1].running_var[0] = model[1].running_mean[0] = 1e-12
    result = normopt.convert(model.double(), (images().double(),), "onnx")
    assert bn_left(result) == 0
    [step] = rewrite(model.float(), (images(),), load_recipe("fold-bn"), torch.float16).passes
    assert not step.matches and "overflow float16" in step.refusals[0].detail


def test_a_large_mean_is_not_pushed_into_the_next_layer():
    model = chain(BN(3), conv(kernel=1))
    model[0].running_mean += 1e4
    assert "large mean" in reasons(normopt.convert(model, (images() + 1e4,), "onnx"), "fold-bn")


def test_a_forward_that_was_written_from_the_recording_still_takes_its_options():
    model, x, mask = FOLDS["functional, beside options"](), images(), images(channels=8)
    module = converted(model).model
    for options in ({}, {"slope": 0.5}, {"mask": mask}):
        torch.testing.assert_close(module(x, **options), model(x, **options), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("running", [True, False])
def test_instance_norm_folds_on_running_statistics_alone(running):
    result = converted(chain(conv(), nn.InstanceNorm2d(8, affine=True, track_running_stats=running)), "cpu")
    assert result.report.calls_after["instance_norm"] == (not running)
