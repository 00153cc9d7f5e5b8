"""What the kernel benchmark measures: each operation's inputs, its spellings in PyTorch, and its memory floor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from normopt import ops

Function = Callable[..., Tensor]

NCHW, NHWC = torch.contiguous_format, torch.channels_last
_LAYOUTS = {"NCHW": NCHW, "NHWC": NHWC}
_ACTIVATIONS_SHAPE = (8, 256, 56, 56)


@dataclass(frozen=True)
class Contest:
    """Functions of the same inputs. Inputs that require a gradient make it a forward and a backward pass."""

    inputs: tuple[Tensor, ...]
    ours: Function
    spellings: dict[str, Function]  # torch.compile is given the first
    floor_name: str
    floor: Callable[[], object]  # moves about as much memory as the operation must, with next to no arithmetic
    backward_only: bool = False


@dataclass(frozen=True)
class Case:
    operation: str
    name: str
    build: Callable[[], Contest]  # deferred, as inputs run to hundreds of megabytes


def _random(*shape: int, layout: torch.memory_format = NCHW, grad: bool = False) -> Tensor:
    # Seeded by a generator of its own, so that the caller's random state is left alone.
    values = torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))).sub_(0.5)
    return values.contiguous(memory_format=layout).requires_grad_(grad)


def _std(shape: tuple[int, ...], dim: int | None) -> Contest:
    x = _random(*shape)
    return Contest((x,), partial(ops.std, dim=dim), {"std": partial(torch.std, dim=dim)}, "sum", x.sum)


def _standardize(grad: bool) -> Contest:
    weight, eps = _random(1536, 768, 1, 1, grad=grad), 1e-6
    # Without a gain layer_norm is a single call, which is PyTorch's best case; training needs the gain.
    gain = (_random(1536, 1, 1, 1, grad=True),) if grad else ()

    def layer_norm(w: Tensor, gain: Tensor | None = None) -> Tensor:
        y = F.layer_norm(w, w.shape[1:], eps=eps)
        return y if gain is None else y * gain

    def batch_norm(w: Tensor, gain: Tensor | None = None) -> Tensor:  # as in timm
        scale = None if gain is None else gain.view(-1)
        return F.batch_norm(w.reshape(1, len(w), -1), None, None, scale, None, True, 0.0, eps).reshape_as(w)

    plain = weight.detach()
    other = plain.clone()
    spellings: dict[str, Function] = {"layer_norm": layer_norm, "batch_norm": batch_norm}
    if grad:
        return Contest(
            (weight, *gain), ops.standardize_weight, spellings, "copy, add", lambda: (plain.clone(), plain + other)
        )
    return Contest((weight,), ops.standardize_weight, spellings, "copy", plain.clone)


def _batch_norm(shape: tuple[int, ...], layout: torch.memory_format, training: bool, with_residual: bool) -> Contest:
    x = _random(*shape, layout=layout, grad=training)
    weight, bias = (_random(shape[1], grad=training) for _ in range(2))
    mean, var = _random(shape[1]), _random(shape[1]) + 1
    plain = x.detach()
    other = plain.neg().roll(1, 2).contiguous(memory_format=layout)
    residual = [other.clone().requires_grad_() if training else other] if with_residual else []

    def ours(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.batch_norm_act(x, mean, var, weight, bias, training, residual=residual, act="relu")

    def in_place(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        y = F.batch_norm(x, mean, var, weight, bias, training)
        return (y if residual is None else y.add_(residual)).relu_()

    def step() -> object:
        return plain.sum(), plain + other, torch.addcmul(plain, other, residual[0].detach()), plain + other

    inputs = (x, weight, bias, *residual)
    spellings: dict[str, Function] = {"in place": in_place}
    if training:
        return Contest(inputs, ours, spellings, "4 passes", step)
    if with_residual:
        return Contest(inputs, ours, spellings, "add", lambda: plain + other)
    return Contest(inputs, ours, spellings, "copy", plain.clone)


def _group_norm(shape: tuple[int, ...], layout: torch.memory_format) -> Contest:
    x = _random(*shape, layout=layout)
    return Contest(
        (x, _random(shape[1]), _random(shape[1])),
        lambda x, weight, bias: ops.group_norm_act(x, 32, weight, bias, act="relu"),
        {"in place": lambda x, weight, bias: F.group_norm(x, 32, weight, bias).relu_()},
        "copy",
        x.clone,
    )


def _pool(shape: tuple[int, ...], size: int, backward: bool = False, dtype: torch.dtype = torch.float32) -> Contest:
    x = _random(*shape, layout=NHWC).to(dtype).requires_grad_(backward)
    ours = partial(ops.adaptive_avg_pool2d, output_size=size)
    spellings: dict[str, Function] = {"NHWC": partial(F.adaptive_avg_pool2d, output_size=size)}
    if backward:
        return Contest((x,), ours, spellings, "fill", lambda: torch.ones_like(x), backward_only=True)
    if size > shape[-1]:
        y = ours(x)
        return Contest((x,), ours, spellings, "fill", lambda: torch.ones_like(y))
    return Contest((x,), ours, spellings, "sum", x.sum)


def _pool_against_nchw(shape: tuple[int, ...], size: int) -> Contest:
    x = _random(*shape, layout=NHWC)
    return Contest(
        (x, x.contiguous()),
        lambda x, _: ops.adaptive_avg_pool2d(x, size),
        {"NCHW": lambda _, planar: F.adaptive_avg_pool2d(planar, size)},
        "sum",
        x.sum,
    )


def _renorm(side: int, dim: int, p: float = 2) -> Contest:
    x = _random(side, side, side)

    def by_norm(x: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(x, p, [d for d in range(3) if d != dim], keepdim=True)
        return x * (1 / (norms + 1e-7)).clamp_(max=1)

    spellings: dict[str, Function] = {"renorm": lambda x: torch.renorm(x, p, dim, 1.0), "vector_norm": by_norm}
    return Contest((x,), lambda x: ops.renorm(x, p, dim, 1.0), spellings, "copy", x.clone)


def _label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def cases() -> Iterator[Case]:
    shapes = [(10**8,), (10**4, 10**4), (1000, 1000, 100), (100,) * 4]
    for shape in shapes:
        yield Case("std", _label(shape), partial(_std, shape, None))
    for shape in shapes[1:]:
        for dim, where in ((0, "first"), (-1, "last")):
            yield Case("std", f"{_label(shape)} {where} dim", partial(_std, shape, dim))

    yield Case("standardize_weight", "1536x768", partial(_standardize, False))
    yield Case("standardize_weight", "1536x768 with backward", partial(_standardize, True))

    large, small = _ACTIVATIONS_SHAPE, (1, 512, 14, 14)
    for training, what in ((False, "add ReLU"), (True, "training step")):
        for name, layout in _LAYOUTS.items():
            build = partial(_batch_norm, large, layout, training, True)
            yield Case("batch_norm_act", f"{_label(large)} {name} {what}", build)
    yield Case("batch_norm_act", f"{_label(small)} NHWC ReLU", partial(_batch_norm, small, NHWC, False, False))

    yield Case("group_norm_act", f"{_label(large)} NHWC ReLU", partial(_group_norm, large, NHWC))
    yield Case("group_norm_act", f"{_label(large)} NCHW ReLU", partial(_group_norm, large, NCHW))
    yield Case("group_norm_act", f"{_label(small)} NHWC ReLU", partial(_group_norm, small, NHWC))

    images = (32, 256, 64, 64)
    pools = [(images, 32), (images, 7), (images, 1), ((8, 512, 5, 5), 7), ((2, 65536, 7, 7), 3), ((1, 2048, 7, 7), 1)]
    for shape, size in pools:
        name = f"{_label(shape)} to {size}x{size}"
        yield Case("adaptive_avg_pool2d", name, partial(_pool, shape, size))
        yield Case("adaptive_avg_pool2d", f"{name} backward", partial(_pool, shape, size, backward=True))
    for size in (32, 7, 1):
        name = f"{_label(images)} to {size}x{size} against NCHW"
        yield Case("adaptive_avg_pool2d", name, partial(_pool_against_nchw, images, size))
    name = f"{_label(images)} to 1x1 bf16"
    yield Case("adaptive_avg_pool2d", name, partial(_pool, images, 1, dtype=torch.bfloat16))

    for side in (50, 10):
        for dim in range(3):
            yield Case("renorm", f"{_label((side,) * 3)} dim {dim}", partial(_renorm, side, dim))
    yield Case("renorm", "50x50x50 dim 1 p=3", partial(_renorm, 50, 1, 3))
