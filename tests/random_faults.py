"""Random faults in random small models, against a measure that does not use the verifier.

For a longer run: python tests/random_faults.py 1000
"""

import copy
import math
import random
import sys
from collections import Counter

import torch
from torch import nn
from toys import randomise

import normopt
from normopt.conversion.recipe import load_recipe
from normopt.conversion.rewrite import rewrite

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
HEADS = ("logits", "map", "boxes and scores", "rows", "units", "sentinel", "dead channels", "pooled box")
ACTIVATIONS = (nn.ReLU, nn.SiLU, nn.GELU, nn.Hardswish, nn.Tanh)


class Net(nn.Module):
    def __init__(self, rng):
        super().__init__()
        layers, width = [], 3
        for _ in range(rng.randint(1, 3)):
            before, width = width, rng.choice([8, 16, 32])
            norm = nn.BatchNorm2d(width) if rng.random() < 0.8 else nn.GroupNorm(2, width)
            layers += [nn.Conv2d(before, width, 3, rng.choice([1, 1, 2]), 1), norm, rng.choice(ACTIVATIONS)()]
        self.body, self.kind = nn.Sequential(*layers), rng.choice(HEADS)
        self.head = nn.Sequential(nn.Conv2d(width, 8, 1), nn.BatchNorm2d(8))
        self.register_buffer("units", torch.tensor([10 ** rng.uniform(-2, 3) for _ in range(8)]).view(8, 1, 1))
        self.after = nn.Identity()

    def forward(self, x):
        y = self.after(self.head(self.body(x)))
        boxes_and_scores = torch.cat([y[:, :4].sigmoid() * 640, y[:, 4:].sigmoid()], 1)
        return {
            "logits": lambda: y.mean((2, 3)),
            "map": lambda: y,
            "boxes and scores": lambda: boxes_and_scores.flatten(2),
            "rows": lambda: boxes_and_scores.flatten(2).mT,
            "pooled box": lambda: boxes_and_scores.mean((2, 3)),
            "units": lambda: y * self.units,
            "sentinel": lambda: y.masked_fill(torch.eye(y.shape[-1], dtype=torch.bool), -1e4),
            "dead channels": lambda: (y - 1).relu(),
        }[self.kind]()

    def parts(self, output):
        """The pieces of an output that have units of their own."""
        if self.kind in ("boxes and scores", "rows", "pooled box"):
            return output.split(4, -1 if self.kind == "rows" else 1)
        if self.kind == "units":
            return output.unbind(1)
        return [output[..., ~torch.eye(output.shape[-1], dtype=torch.bool)] if self.kind == "sentinel" else output]


class OneChannel(nn.Module):
    def __init__(self, channel, change):
        super().__init__()
        self.channel, self.change = channel, change

    def forward(self, y):
        y = y.clone()
        y[:, self.channel] = self.change(y[:, self.channel])
        return y


def plant(model, rng):
    size = 10 ** rng.uniform(-4, 0.5)
    tensor = rng.choice(list(model.parameters())).data
    changes = [lambda y: y * (1 + size), lambda y: y + size, torch.neg, lambda y: y.roll(1, -1), lambda y: y.flip(0)]
    match rng.randrange(5):
        case 0:
            tensor.mul_(1 + size)
        case 1:
            tensor[rng.randrange(len(tensor))] += size
        case 2:
            tensor.add_(size * tensor.abs().mean() * torch.randn(tensor.shape))
        case _:
            model.after = OneChannel(rng.randrange(8), rng.choice(changes))


def excess(model, candidate, x, dtype):
    """The worst error in units of the documented tolerance, and of a stricter one that no part shares with another."""
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
        outputs = exact, copy.deepcopy(model).to(dtype)(x), candidate(x)
    parts = [
        [float(y.abs().max()) for y in (truth, own - truth, actual - truth)]
        for truth, own, actual in zip(*map(model.parts, outputs), strict=True)
    ]
    whole, rounding, _ = (max(column) or 1e-30 for column in zip(*parts, strict=True))
    rtol, leeway = max(TOLERANCES[dtype], 4 * rounding / whole), 32 if dtype == torch.float32 else 8
    documented = strict = 0.0
    for scale, own, error in parts:
        scale_used = max(scale, leeway * own / rtol)
        documented = max(documented, error / (rtol * (scale_used if 0 < scale_used < whole / 8 else whole)))
        strict = max(strict, error / max(TOLERANCES[dtype] * scale, 4 * own, 1e-30))
    return documented, strict


def trial(seed, counts):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, dtype = randomise(Net(rng)), rng.choice([torch.float32, *TOLERANCES])
    x = torch.randn(rng.choice([1, 2, 4]), 3, 16, 16)
    right = rewrite(model, (x,), load_recipe(rng.choice(["cpu", "onnx"])), dtype).model
    x = x.to(dtype)
    verdict = normopt.verify(model, right, (x,))
    counts["right conversions"] += 1
    counts.update(f"right, with the notice: {notice[:40]}" for notice in verdict.notices)
    if not verdict:
        counts[f"FALSE ALARM at seed {seed}: {verdict.reason}"] += 1
    for _ in range(4):
        wrong = copy.deepcopy(model)
        plant(wrong, rng)
        verdict = normopt.verify(model, wrong.to(dtype), (x,), sites=False)  # as a file is judged: by its outputs
        times, strictly = excess(model, wrong, x, dtype)
        outcome = "failed" if not verdict else "passed with a notice" if verdict.notices else "passed"
        counts[f"faults {'above' if times > 1 else 'within'} the tolerance: {outcome}"] += 1
        if times > 1 and verdict:
            counts[f"MISSED at seed {seed}: {model.kind}, {dtype}, {times:.1f} times the tolerance"] += 1
        elif strictly > 1 and verdict:
            counts[f"passed, at up to {math.ceil(strictly)} times the stricter tolerance"] += 1


def run(seeds):
    counts = Counter()
    for seed in seeds:
        trial(seed, counts)
    return counts


if __name__ == "__main__":
    for line, count in sorted(run(range(int(sys.argv[1]))).items()):
        print(f"{count:6} {line}")
