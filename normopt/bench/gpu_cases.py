"""What the GPU benchmark measures: each operation's inputs, its spelling in PyTorch, and the memory that it moves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt import ops
from normopt.conversion import pipeline
from normopt.models import sources
from normopt.models.loading import load_model

Function = Callable[..., Tensor]

NCHW, NHWC = torch.contiguous_format, torch.channels_last
_LAYOUTS = {"NCHW": NCHW, "NHWC": NHWC}
# Each with the sample that stands in for it in a rehearsal, the side of its images, and the least side that it takes.
_MODELS = {
    "resnet50": ("sample:tiny_resnet", 224, 32),
    "nfnet_f0": ("sample:tiny_nfnet", 192, 32),
    "resnetv2_50x1_bit": ("sample:tiny_bit", 224, 32),
    "efficientnet_b0": ("sample:tiny_densenet", 224, 32),
    "convnext_tiny": ("sample:tiny_densenet", 224, 32),
    "vit_small_patch16_224": ("sample:tiny_densenet", 224, 224),
}


@dataclass(frozen=True)
class Bench:
    """Where the tensors go. A rehearsal shrinks everything, so that Triton's interpreter gets through it."""

    device: torch.device
    rehearsal: bool = False

    def size(self, full: int, least: int = 4) -> int:
        return min(full, least) if self.rehearsal else full

    def random(
        self, shape: tuple[int, ...], dtype: torch.dtype, layout: torch.memory_format = NCHW, grad: bool = False
    ) -> Tensor:
        x = torch.empty([self.size(size) for size in shape], dtype=dtype, device=self.device, memory_format=layout)
        return x.uniform_(-1, 1).requires_grad_(grad)


@dataclass(frozen=True)
class Contest:
    """Inputs that require a gradient make it a forward and a backward pass."""

    inputs: tuple[Tensor, ...]
    ours: Function
    theirs: Function
    passes: float | None = None  # how often the first input's size must be read or written; None if it fits in cache
    their_layout: torch.memory_format | None = None  # of the first input, if not ours
    backward_only: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[Bench], Contest]
    goal: float | None = None  # for the speed-up over PyTorch
    theirs_alone: Callable[[Bench], Contest] | None = None  # of a model, and much quicker to build

    @property
    def is_model(self) -> bool:
        """It then chooses its own kernels, and is to be level with torch.compile's CUDA graphs."""
        return self.theirs_alone is not None


def _std(shape: tuple[int, ...], dim: int | None, dtype: torch.dtype, bench: Bench) -> Contest:
    return Contest((bench.random(shape, dtype),), partial(ops.std, dim=dim), partial(torch.std, dim=dim), passes=1)


def _standardize(grad: bool, bench: Bench) -> Contest:
    def theirs(weight: Tensor, gain: Tensor) -> Tensor:  # as timm spells it
        return F.batch_norm(weight[None], None, None, gain, training=True, eps=1e-6)[0]

    inputs = bench.random((1536, 768), torch.float32, grad=grad), bench.random((1536,), torch.float32, grad=grad)
    return Contest(inputs, ops.standardize_weight, theirs)


def _batch_norm(layout: torch.memory_format, training: bool, bench: Bench) -> Contest:
    x, residual = (bench.random((128, 256, 56, 56), torch.float16, layout, training) for _ in "xr")
    weight, bias = (bench.random((256,), torch.float32, grad=training) for _ in "wb")
    mean, var = torch.zeros_like(weight), torch.ones_like(weight)

    def ours(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return ops.batch_norm_act(x, mean, var, weight, bias, training, residual=residual, act="relu")

    def theirs(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, mean, var, weight, bias, training).add_(residual).relu_()

    # A training step: 1 for the statistics, 3 for the result, 3 for the gradient's sums and 5 for the gradients.
    return Contest((x, residual, weight, bias), ours, theirs, passes=12 if training else 3)


def _epilogue(bench: Bench) -> Contest:
    from normopt.ops.triton import bias_act_

    x, residual = (bench.random((128, 256, 56, 56), torch.float16, NHWC) for _ in "xr")
    bias, own = bench.random((256,), x.dtype), x.clone()  # each side overwrites an input of its own
    return Contest(
        (x, residual, bias),
        lambda _, residual, bias: bias_act_(own, bias, residual, "relu"),
        lambda x, residual, bias: x.add_(bias.view(-1, 1, 1)).add_(residual).relu_(),
        passes=3,
    )


def _group_norm(layout: torch.memory_format, bench: Bench) -> Contest:
    x, groups = bench.random((128, 256, 56, 56), torch.float16, layout), bench.size(32, 2)
    return Contest(
        (x, *(bench.random((256,), x.dtype) for _ in "wb")),
        lambda x, weight, bias: ops.group_norm_act(x, groups, weight, bias, act="relu"),
        lambda x, weight, bias: F.group_norm(x, groups, weight, bias).relu_(),
        passes=3,
    )


def _pool(side: int, backward: bool, their_layout: torch.memory_format, bench: Bench) -> Contest:
    x, side = bench.random((128, 256, 64, 64), torch.float16, NHWC, backward), bench.size(side, 2)
    ours, theirs = (partial(pool, output_size=side) for pool in (ops.adaptive_avg_pool2d, F.adaptive_avg_pool2d))
    return Contest((x,), ours, theirs, 1 + (side / x.shape[2]) ** 2, their_layout, backward)


def _renorm(shape: tuple[int, ...], dim: int, passes: float | None, bench: Bench) -> Contest:
    ours, theirs = (partial(renorm, p=2, dim=dim, maxnorm=1.0) for renorm in (ops.renorm, torch.renorm))
    return Contest((bench.random(shape, torch.float32),), ours, theirs, passes)


@cache
def _converted(name: str, side: int, bench: Bench) -> tuple[nn.Module, pipeline.Result]:
    original = load_model(name, random_weights=True).module
    # A small example keeps the check on the CPU short, and would mislead tuning. Each batch gets trials of its own.
    result = pipeline.convert(original, (torch.randn(2, 3, side, side),), "cuda", dtype=torch.float16, tune=False)
    result.model.to(bench.device)
    return original.to(bench.device, torch.float16).requires_grad_(False), result


def _model(name: str, batch: int, converted: bool, bench: Bench) -> Contest:
    sample, side, least = _MODELS[name]
    name = sample if bench.rehearsal else name
    x = torch.randn(bench.size(batch), 3, *[bench.size(side, 32)] * 2, dtype=torch.float16, device=bench.device)
    if not converted:
        original = sources.build(sources.parse(name)).to(bench.device, torch.float16).requires_grad_(False)
        return Contest((x,), original, original)
    original, result = _converted(name, bench.size(least, 32), bench)
    return Contest((x,), result.model, original)


def cases() -> Iterator[Case]:
    """The models come first, since torch.compile is timed only while time lasts."""
    for name in _MODELS:
        for batch, goal in (1, 2), (32, 1.2):
            build = partial(_model, name, batch)
            yield Case(f"{name} batch {batch} fp16", partial(build, True), goal, partial(build, False))
    yield Case("std 1e8 fp32", partial(_std, (10**8,), None, torch.float32), 1)
    yield Case("pool backward 128x256x64x64 to 32x32 fp16, torch NCHW", partial(_pool, 32, True, NCHW), 2)
    for dim in range(3):
        yield Case(f"renorm 50x50x50 dim {dim} fp32", partial(_renorm, (50, 50, 50), dim, None), 1)
    yield Case("bias add ReLU 128x256x56x56 NHWC fp16", _epilogue)
    for name, layout in _LAYOUTS.items():
        yield Case(f"BN add ReLU 128x256x56x56 {name} fp16", partial(_batch_norm, layout, False))
        yield Case(f"BN add ReLU training step {name} fp16", partial(_batch_norm, layout, True))
        yield Case(f"GroupNorm ReLU 128x256x56x56 {name} fp16", partial(_group_norm, layout))
    yield Case("pool 128x256x64x64 to 32x32 NHWC fp16", partial(_pool, 32, False, NHWC))
    yield Case("pool 128x256x64x64 to 1x1 NHWC fp16", partial(_pool, 1, False, NHWC))
    yield Case("std 1e8 bf16", partial(_std, (10**8,), None, torch.bfloat16))
    for dim in range(2):
        yield Case(f"std 10000x10000 dim {dim} fp32", partial(_std, (10**4, 10**4), dim, torch.float32))
    yield Case("renorm 100x1000x1000 dim 0 fp32", partial(_renorm, (100, 1000, 1000), 0, 3))
    yield Case("standardize_weight 1536x768 fp32", partial(_standardize, False))
    yield Case("standardize_weight with backward fp32", partial(_standardize, True))
