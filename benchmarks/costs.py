"""What each kind of rewrite gains on ResNet-50 at batch 32, and what a conversion costs as a model grows."""

import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torchvision.models.resnet import Bottleneck, ResNet

import normopt.conversion.pipeline
from normopt.bench.memory import peak_bytes
from normopt.conversion.recipe import Recipe
from normopt.host.timing import time_interleaved
from normopt.models.loading import load_model
from normopt.models.seeding import seed_weights
from normopt.passes import FuseBlocks, NativeNorms


def gains() -> None:
    model = load_model("torchvision:resnet50", random_weights=True).module
    x = torch.randn(32, 3, 224, 224)
    recipes = {"BN, add and ReLU fused": Recipe("fused", (NativeNorms(), FuseBlocks())), "cpu target": None}
    models = {name: normopt.convert(model, (x[:1],), recipe=r, tune=False).model for name, r in recipes.items()}
    with torch.no_grad():
        timings = time_interleaved({name: functools.partial(m, x) for name, m in {"eager": model, **models}.items()})
    for name, timing in timings.items():
        print(f"{name}: {timing.median * 1e3:.0f} ms, {timings['eager'].median / timing.median:.2f}x")


def cost(depths: list[int], size: int) -> None:
    model, x = ResNet(Bottleneck, depths).eval(), torch.randn(1, 3, size, size)
    seed_weights(model, (torch.randn(2, 3, 64, 64),))
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    with torch.no_grad():
        forward = peak_bytes(lambda: model(x)) or 0
    start = time.perf_counter()
    peak = (peak_bytes(lambda: normopt.convert(model, (x,), tune=False)) or 0) - forward
    print(
        f"{sum(depths)} blocks, {size} px, {weights / 1e6:.0f} MB of weights: {time.perf_counter() - start:.1f} s, "
        f"{peak / 1e6:.0f} MB above a forward pass, {peak / weights:.1f}x the weights"
    )


if __name__ == "__main__":
    gains()
    # ResNet-152; then ResNet-50, and one ten times as deep.
    for arguments in ([3, 8, 36, 3], 224), ([3, 4, 6, 3], 128), ([30, 40, 60, 30], 128):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            fresh_process.submit(cost, *arguments).result()
