"""Time what a replayed call spends outside its plan: python benchmarks/guards.py [timm model ...]"""

import statistics
import sys
import time
from unittest import mock

import timm
import torch

import normopt
from normopt.models.seeding import seed_weights
from normopt.replay.cpu import CpuPlan

CALLS = 1000


def main(names: list[str]) -> None:
    inside, run = [0.0], CpuPlan.__call__

    def timed(plan: CpuPlan, inputs: list[torch.Tensor]) -> object:
        start = time.perf_counter()
        output = run(plan, inputs)
        inside.append(time.perf_counter() - start)
        return output

    for name in names:
        model, x, outside = timm.create_model(name).eval(), torch.randn(1, 3, 224, 224), []
        seed_weights(model, (x,))
        module = normopt.convert(model, (x,), tune=False).model
        with torch.no_grad(), mock.patch.object(CpuPlan, "__call__", timed):
            for _ in range(CALLS):
                start = time.perf_counter()
                module(x)
                outside.append(time.perf_counter() - start - inside[-1])
        guards, plan = (statistics.median(times[-CALLS // 2 :]) * 1e3 for times in (outside, inside))
        print(f"{name}: guards {guards:.3f} ms, plan {plan:.2f} ms")


if __name__ == "__main__":
    main(sys.argv[1:] or ["mobilenetv4_conv_small"])
