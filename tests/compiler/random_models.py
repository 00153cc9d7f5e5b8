"""Random small models, which are traced at one size and compared with torch at others."""

import itertools
import math
import os
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

from normopt.compiler.opening import compiled
from normopt.compiler.tracing.tracer import trace
from normopt.ops import backend
from normopt.replay.cpu import CpuPlan, CpuProgram


def seeds(quick):
    return range(quick * (15 if os.environ.get("NORMOPT_THOROUGH") else 1))


class Draws:
    """What one move of a model draws. Each later call gets what the first one got, whatever its sizes are."""

    def __init__(self, seed):
        self.random, self.drawn, self.count = random.Random(seed), [], 0

    def _next(self, make):
        if self.count == len(self.drawn):
            self.drawn.append(make())
        self.count += 1
        return self.drawn[self.count - 1]

    def __call__(self, *choices):
        return choices[self._next(lambda: self.random.randrange(len(choices)))]

    def int(self, low, high):
        return self._next(lambda: self.random.randint(low, high))

    def axis(self, x):
        return self.int(-x.dim(), x.dim() - 1)

    def size(self, x):
        return x.shape[self.axis(x)]

    def order(self, x):
        return self._next(lambda: self.random.sample(range(x.dim()), x.dim()))

    def weight(self, *shape):
        return self._next(lambda: torch.randn(shape) / math.prod(shape[1:]) ** 0.5)

    def bound(self, x):
        size = self.size(x)
        numbers = lambda: None, lambda: self.int(-4, 5), lambda: self.int(0, 2)
        return self(lambda: _arithmetic(x, self), *numbers, lambda: size // 2, lambda: size - 1)()

    def part(self, x):
        return x[(slice(None),) * (self.axis(x) % x.dim()) + (slice(self.bound(x), self.bound(x), self(1, 1, 2, 3)),)]


def _regrouped(x, d):
    n, k = d.axis(x) % x.dim(), d.int(2, 3)
    shape = d(
        lambda: (*x.shape[:n], k, x.shape[n] // k, *x.shape[n + 1 :]),
        lambda: (*x.shape[:n], -1, k, *x.shape[n + 1 :]),
        lambda: (*x.shape[:n], -1),
        lambda: (-1, *x.shape[n:]),
        lambda: (k, -1),
        lambda: [x.shape[axis] for axis in d.order(x)],
    )
    return shape()


def _windows(x, d):
    k = d.int(2, 3)
    batch, channels, height, width = x.shape
    x = F.pad(x, (0, -width % k, 0, (k - height % k) % k))
    rows, columns = x.shape[2] // k, x.shape[3] // k
    y = x.reshape(batch, channels, rows, k, columns, k).permute(0, 2, 4, 3, 5, 1).reshape(-1, k * k, channels)
    y = ((y @ y.mT).softmax(-1) @ y).view(batch, rows, columns, k, k, channels)
    return y.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)[..., :height, :width]


def _assigned(x, y, d):
    part = d.part(x)
    part[...] = d(lambda: 2.0, lambda: y.mean(), lambda: part * 3, lambda: d.part(y) + 1)()
    return x


def _arithmetic(x, d):
    a, b = d.size(x), d.size(x)
    return d(
        lambda: a + b, lambda: a * 2 - 1, lambda: (a + 1) // 2, lambda: a % 3 + 1, lambda: max(a, b), lambda: min(a, 3),
        lambda: math.ceil(a / 2), lambda: int(a * 1.5), lambda: a // b + 1, lambda: abs(a - b) + 1,
        lambda: torch.sym_max(a, b), lambda: torch.sym_min(a, 4), lambda: math.floor(a * 0.7) + 1, lambda: a**2,
        lambda: -(-a // b), lambda: int(a / b * 3) + 1, lambda: a >> 1, lambda: 7 - a, lambda: round(a / 3),
    )()  # fmt: skip


def _test(x, d):
    a, b = _arithmetic(x, d), d.size(x)
    return d(
        lambda: a == b, lambda: a > b, lambda: a % 2, lambda: b == 1, lambda: a / b < 1.5, lambda: a in (2, 3),
        lambda: x.shape[-2:] == x.shape[:2], lambda: x.numel() > 40, lambda: (a > 2) & (b != 3),
        lambda: (a < 2) | (b > 3),
    )()  # fmt: skip


def _convolution(x, d):
    groups = d(1, 1, 0) or x.shape[1]
    weight = d.weight(x.shape[1] * d(1, 2), x.shape[1] // groups, d(1, 2, 3), d(1, 3))
    return F.conv2d(x, weight, d.weight(len(weight)), d(1, 2, (2, 1)), d(0, 1, (2, 0)), d(1, 1, 2), groups)


def _resized(x, y, d):
    mode = d("nearest", "nearest-exact", "bilinear", "bicubic")
    corners = d(False, True) if mode.startswith("bi") else None
    size = d(lambda: y.shape[-2:], lambda: (_arithmetic(x, d), 3), lambda: None, lambda: None)()
    return F.interpolate(x, size, None if size else d(2, 0.5, 1.5, 0.7, 1.1, (1, 3)), mode, corners)


# Each takes two tensors and its draws. Most raise for some shapes.
VIEWS = {
    "slice": lambda x, y, d: d.part(x),
    "crop": lambda x, y, d: x[..., : y.shape[-2], : y.shape[-1]],
    "select": lambda x, y, d: x.select(d.axis(x), d(lambda: d.int(-3, 2), lambda: _arithmetic(x, d) // 2)()),
    "narrow": lambda x, y, d: x.narrow(d.axis(x), d.int(-2, 2), d(lambda: 1, lambda: d.size(x) - 1)()),
    "permute": lambda x, y, d: x.permute(d.order(x)),
    "transpose": lambda x, y, d: x.transpose(d.axis(x), d.axis(x)),
    "squeeze": lambda x, y, d: d(lambda: x.squeeze(), lambda: x.squeeze(d.axis(x)))(),
    "unsqueeze": lambda x, y, d: x.unsqueeze(d.axis(x)),
    "expand": lambda x, y, d: d(lambda: x.expand_as(y), lambda: x[..., :1].expand(*x.shape[:-1], _arithmetic(x, d)))(),
    "split": lambda x, y, d: x.split(d(lambda: d.int(1, 3), lambda: _arithmetic(x, d))(), d.axis(x))[d(0, -1)],
    "split at": lambda x, y, d: x.split([2, x.shape[-1] - 2], -1)[d(0, 1)],
    "chunk": lambda x, y, d: x.chunk(d.int(2, 3), d.axis(x))[d(0, 1, -1)],
    "unbind": lambda x, y, d: x.unbind(d.axis(x))[-1],
    "unfold": lambda x, y, d: x.unfold(d.axis(x), d.int(1, 3), d.int(1, 3)) + 0,
    "diagonal": lambda x, y, d: x.diagonal(0, -2, -1),
    "view": lambda x, y, d: x.view(_regrouped(x, d)),
    "reshape": lambda x, y, d: x.reshape(_regrouped(x, d)),
    "flatten": lambda x, y, d: x.flatten(d.axis(x)),
    "shuffle": lambda x, y, d: x.permute(d.order(x)).reshape(x.shape),
    "to": lambda x, y, d: x.to(memory_format=d(torch.contiguous_format, torch.channels_last)),
    "ravel": lambda x, y, d: d(x.ravel, lambda: x.reshape_as(y))(),
    "contiguous": lambda x, y, d: x.contiguous(memory_format=d(torch.contiguous_format, torch.channels_last)),
}
WRITES = {
    "in place": lambda x, y, d: getattr(x, d("relu_", "neg_", "sin_"))(),
    "add to": lambda x, y, d: x.add_(y * 2),
    "in part": lambda x, y, d: (d.part(x).mul_(-2), x)[1],
    "assign": _assigned,
    "maybe a copy": lambda x, y, d: (d.part(x).transpose(d.axis(x), -1).contiguous().add_(1), x)[1],
    "maybe flat": lambda x, y, d: (d.part(x).flatten(d.axis(x)).sub_(1), x)[1],
}
OPERATORS = {
    "broadcast": lambda x, y, d: d(torch.add, torch.mul, torch.maximum)(x, y),
    "where": lambda x, y, d: torch.where(x > 9, x, y),
    "activation": lambda x, y, d: d(F.relu, F.silu, torch.sin, torch.clone)(x),
    "centre": lambda x, y, d: x - x.mean(d.axis(x), keepdim=True),
    "reduce": lambda x, y, d: d(torch.sum, torch.mean, torch.amax, torch.logsumexp)(x, d.axis(x), d(False, True)),
    "softmax": lambda x, y, d: d(torch.softmax, torch.log_softmax, torch.cumsum)(x, d.axis(x)),
    "cat": lambda x, y, d: torch.cat([x, d(lambda: y, lambda: d.part(x), lambda: -x)()], d.axis(x)),
    "stack": lambda x, y, d: torch.stack([x, y], d.axis(x)),
    "roll": lambda x, y, d: x.roll(d(lambda: d.int(-4, 4), lambda: d.size(x) // 2)(), d.axis(x)),
    "flip": lambda x, y, d: x.flip(d.axis(x)),
    "repeat": lambda x, y, d: x.repeat(*[d(1, 1, 2) for _ in x.shape]),
    "pad": lambda x, y, d: F.pad(x, [d(0, 1, 2, 3, -1, -2) for _ in range(d(2, 4))], value=d(0.0, 1.0)),
    "pad to": lambda x, y, d: F.pad(x, (0, x.shape[-1] % 2, 0, y.shape[-2] - x.shape[-2])),
    "mirror": lambda x, y, d: F.pad(x, [d(0, 1, 2, 3, -1) for _ in range(4)], d("reflect", "replicate")),
    "wrap": lambda x, y, d: F.pad(x, [d.int(0, 3) for _ in range(4)], "circular"),
    "max pool": lambda x, y, d: F.max_pool2d(x, d(2, 3), d(1, 2, 3), d(0, 1), d(1, 1, 2), ceil_mode=d(False, True)),
    "average": lambda x, y, d: F.avg_pool2d(x, d(2, 3), d(1, 2, 3), d(0, 1), d(False, True), d(False, True)),
    "pool all": lambda x, y, d: F.avg_pool2d(x, x.shape[-2:]),
    "adaptive": lambda x, y, d: F.adaptive_avg_pool2d(x, d(lambda: d.int(1, 3), lambda: y.shape[-2:])()),
    "resize": _resized,
    "convolution": lambda x, y, d: _convolution(x, d),
    "transposed": lambda x, y, d: F.conv_transpose2d(x, d.weight(x.shape[1], 2, 3, 2), None, d(1, 2), d(0, 1)),
    "pixels": lambda x, y, d: d(F.pixel_shuffle, F.pixel_unshuffle)(x, 2),
    "linear": lambda x, y, d: F.linear(x.movedim(1, -1), d.weight(4, x.shape[1])).movedim(-1, 1),
    "product": lambda x, y, d: x @ y.mT / 4,
    "attention": lambda x, y, d: F.scaled_dot_product_attention(x.transpose(1, -1), *[y.transpose(1, -1)] * 2),
    "windows": lambda x, y, d: _windows(x, d),
    "layer norm": lambda x, y, d: F.layer_norm(x, x.shape[-d(1, 2) :], eps=1.0),
    "group norm": lambda x, y, d: F.group_norm(x, d(1, 2), eps=1.0),
    "batch norm": lambda x, y, d: F.batch_norm(x, d.weight(x.shape[1]), d.weight(x.shape[1]).abs() + 1),
    "instance norm": lambda x, y, d: F.instance_norm(x, eps=1.0),
    "sort": lambda x, y, d: x.sort(d.axis(x)).values,
    "index": lambda x, y, d: x[..., torch.tensor([d.int(-3, 2), 0])],
}
SIZES = {
    "filled": lambda x, y, d: d(torch.zeros, torch.ones)(*x.shape[:-1], _arithmetic(x, d)),
    "alike": lambda x, y, d: d(torch.zeros_like, torch.ones_like, lambda x: x.new_full(x.shape[1:], 3))(x),
    "positions": lambda x, y, d: x + torch.arange(x.shape[-1]) * d(0.5, 1),
    "table": lambda x, y, d: x + d.weight(6, 6)[: x.shape[-2], : x.shape[-1]],
    "token": lambda x, y, d: torch.cat([d.weight(1, 1).expand(*x.shape[:-1], 1), x], -1),
    "scaled": lambda x, y, d: x * d(lambda: _arithmetic(x, d) / 4, lambda: d.size(x) ** -0.5)(),
    "sorted positions": lambda x, y, d: x + torch.arange(x.shape[-1]).neg().float().sort()[d(0, 1)].add_(x.shape[-1]),
    "mask": lambda x, y, d: x.masked_fill(torch.ones(x.shape[-2:]).tril(d.int(-1, 1)) == 0, 2),
    "length": lambda x, y, d: x.reshape(len(x), -1) / float(d.size(x)),
    "branch": lambda x, y, d: x * (2 if _test(x, d) else -1),
}
MOVES = VIEWS | WRITES | OPERATORS | SIZES


class Model:
    """Its moves are those of `moves` that go through for the example."""

    def __init__(self, rng, example, moves, length):
        self.steps, self.kept = [], [-1]
        for _ in range(8 * length):
            picks = [-1 - min(int(rng.expovariate(rate)), len(self.steps) + len(example) - 1) for rate in (1.2, 0.6)]
            self.steps.append((rng.choice(moves), picks, Draws(rng.random())))
            try:
                (y,) = self([x.clone() for x in example])
                is_good = 0 < y.dim() < 7 and y.numel() < 20_000 and (y.numel() or rng.random() < 0.1)
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError, TypeError):
                is_good = False
            if not is_good:
                self.steps.pop()
            if len(self.steps) == length:
                break
        self.kept += [-1 - rng.randint(0, len(self.steps)) for _ in range(rng.randint(0, 2))]

    def __call__(self, inputs):
        values = [x * 1.5 for x in inputs]
        for name, (a, b), draws in self.steps:
            draws.count = 0
            values.append(MOVES[name](values[a], values[b], draws))
        return [values[n] for n in self.kept]

    def __str__(self):
        def shown(x):
            return list(x.shape) if isinstance(x, torch.Tensor) else x

        return "; ".join(f"{name}{picks} {[*map(shown, d.drawn)]}" for name, picks, d in self.steps) + f" {self.kept}"


LAYOUTS = {
    "planes": lambda shape: torch.randn(shape),
    "pixels": lambda shape: torch.randn(shape).contiguous(memory_format=torch.channels_last),
    "gaps": lambda shape: torch.randn(*shape[:-1], shape[-1] * 2 + 1)[..., 1::2],
    "grey": lambda shape: torch.randn(shape[0], 1, *shape[2:]).expand(shape),
}


class Opened(NamedTuple):
    axes: object
    program: CpuProgram

    @classmethod
    def of(cls, function, inputs, names):
        found = compiled(trace(function, inputs, names))
        places = {name: (i, n) for i, own in enumerate(names) for n, name in own.items()}
        return cls(found.recording.axes, CpuProgram(backend.chosen_kernels(), found, list(places.values())))

    def admits(self, sizes):
        return all(condition.holds(sizes) for condition in self.axes.conditions())

    def __call__(self, inputs, separate=False):
        self.program.native.separate = separate
        return CpuPlan(self.program, inputs)(inputs)


def assert_close(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        most = max(float(b.nan_to_num(0, 0, 0).abs().max()), 1.0) if b.numel() else 1.0
        torch.testing.assert_close(a, b, rtol=0, atol=2e-4 * most, equal_nan=True)


def layouts(tensors):
    """The strides that matter, and which of the tensors share memory."""
    strides = [
        [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in tensors if x.numel()
    ]
    storages = [x.untyped_storage() for x in tensors if x.numel()]
    return strides, [a is b for a, b in itertools.combinations(storages, 2)]


class Case:
    """A model, with one or two inputs of four axes."""

    def __init__(self, seed, moves, length):
        self.random = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.names = [{0: "n", 2: "h", 3: "w"}, {0: "n", 2: "i", 3: "j"}][: rng.choice([1, 1, 2])]
        self.channels, self.layout = rng.choice([1, 2, 3, 4]), rng.choice(["planes", "pixels"] * 2 + [*LAYOUTS])
        self.sizes = {name: rng.choice([1, 1, 2] if name == "n" else [1, 2, 3, 4, 4, 6, 7]) for name in "nhwij"}
        if rng.random() < 0.6:
            self.sizes |= {"i": self.sizes["h"], "j": self.sizes["w"]}
        if 1 in (self.sizes["h"] * self.sizes["w"], self.sizes["i"] * self.sizes["j"]):
            self.layout = "planes"  # a program is for one layout, which such an example does not show
        self.example = self.inputs(self.sizes)
        self.model = Model(rng, self.example, list(moves), length)

    def inputs(self, sizes):
        return [
            LAYOUTS[self.layout]([sizes[own[0]], self.channels, sizes[own[2]], sizes[own[3]]]) for own in self.names
        ]

    def other_sizes(self):
        rng = self.random
        for _ in range(60):
            sizes = {
                name: rng.choice([size, 1, rng.randint(1, 3 if name == "n" else 12)])
                for name, size in self.sizes.items()
            }
            yield sizes | {"i": sizes["h"], "j": sizes["w"]} if rng.random() < 0.5 else sizes

    def __str__(self):
        return f"{len(self.names)} of {self.channels} channels in {self.layout} at {self.sizes}: {self.model}"
