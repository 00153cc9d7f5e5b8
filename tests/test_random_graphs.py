"""Random programs of convolutions, norms, activations, skips, sharing and in-place operations."""

import timm.layers
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from toys import assert_same, randomise

from normopt.conversion.recipe import load_recipe
from normopt.conversion.rewrite import rewrite

C = 4
LAYERS = {
    "conv3": lambda: nn.Conv2d(C, C, 3, padding=1),
    "conv1": lambda: nn.Conv2d(C, C, 1, bias=False),
    "grouped": lambda: nn.Conv2d(C, C, 3, padding=1, groups=2, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(C, C, 3, padding=1, groups=2),
    "std": lambda: timm.layers.ScaledStdConv2d(C, C, 3),
    "bn": lambda: nn.BatchNorm2d(C),
    "bn_act": lambda: timm.layers.BatchNormAct2d(C),
    "frozen": lambda: FrozenBatchNorm2d(C),
    "gn": lambda: nn.GroupNorm(2, C),
    "ln": lambda: timm.layers.LayerNorm2d(C),
    "layer_scale": lambda: timm.layers.LayerScale2d(C, inplace=True),
    "relu": lambda: nn.ReLU(inplace=True),
    "silu": nn.SiLU,
    "avg": lambda: nn.AvgPool2d(3, 1, 1),
    "max": lambda: nn.MaxPool2d(3, 1, 1),
}
FUNCTIONS = {
    "add": lambda m, a, b: a + b,
    "iadd": lambda m, a, b: a.add_(b.tanh()),
    "gate": lambda m, a, b: a * b.sigmoid(),
    "scale": lambda m, a, b: a * -0.7,
    "iscale": lambda m, a, b: a.mul_(1.3),
    "affine": lambda m, a, b: (a - 0.3) / m.gamma,
    "relu_": lambda m, a, b: F.relu(a, inplace=True),
    "alias": lambda m, a, b: a[:],
    "cat": lambda m, a, b: torch.cat([a, b], 1)[:, 2:6],
    "functional_bn": lambda m, a, b: F.batch_norm(a, m.running_mean, m.running_var),
}

# Convolutions and BatchNorms are favoured, and so is the newest tensor, so that folds are near at hand.
KINDS = st.sampled_from([*LAYERS, *FUNCTIONS, *["conv3", "conv1", "bn"] * 4])
BACK = st.sampled_from([1, 1, 1, 1, 2, 3])
STEPS = st.lists(st.tuples(KINDS, st.integers(0, 2), BACK, st.integers(1, 4)), min_size=2, max_size=9)


class Program(nn.Module):
    def __init__(self, steps, also_returned):
        super().__init__()
        self.steps, self.also_returned = steps, also_returned
        self.layers = nn.ModuleDict({f"{kind}{copy}": LAYERS[kind]() for kind, copy, *_ in steps if kind in LAYERS})
        self.gamma = nn.Parameter(torch.ones(C, 1, 1))
        self.register_buffer("running_mean", torch.zeros(C))
        self.register_buffer("running_var", torch.ones(C))

    def forward(self, x):
        values = [x]
        for kind, copy, first, second in self.steps:
            a, b = values[-min(first, len(values))], values[-min(second, len(values))]
            values.append(self.layers[f"{kind}{copy}"](a) if kind in LAYERS else FUNCTIONS[kind](self, a, b))
        return values[-1], values[-min(self.also_returned, len(values))]


def test_rewriting_never_changes_a_random_graph():
    rewrites = []

    @settings(max_examples=300, deadline=None, derandomize=True, database=None)
    @given(STEPS, BACK, st.sampled_from(["cuda", "onnx"]))
    def check(steps, also_returned, target):
        torch.manual_seed(len(steps))
        model = randomise(Program(steps, also_returned))
        # `rewrite` checks nothing itself, so a wrong pass is not hidden behind a refusal.
        result = rewrite(model, (torch.randn(2, C, 6, 6),), load_recipe(target), torch.float32)
        assert_same(model, result.model, torch.randn(3, C, 7, 9), rtol=1e-4)
        rewrites.extend(step.name for step in result.passes if step.matches)

    check()
    for name in ("fold-bn", "fold-scales", "bake-weights", "conv-epilogue", "native-norms"):
        assert rewrites.count(name) >= 10, name
