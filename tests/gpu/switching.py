"""For each setting of the TF32 switches, prints how they then behave: left alone, and after a conversion."""

import json
import os
import sys
import warnings

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}  # neither survives a fork

import torch
import torch.export._trace
from torch import backends, nn

import normopt.conversion.pipeline
from normopt.verification.tf32 import with_own_tf32, without_tf32

LEAVES = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul, backends.mkldnn.conv


def state():
    found = [switch.fp32_precision for switch in LEAVES]
    for read in (lambda: backends.cudnn.allow_tf32, torch.get_float32_matmul_precision):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found


def convert(folder):
    torch.cuda.is_initialized, before = lambda: True, state()
    with without_tf32():
        with with_own_tf32():
            assert state() == before
        with backends.cudnn.flags(enabled=False):  # as a model may
            assert not backends.cudnn.enabled and state()[:5] == ["ieee"] * 5
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval()
    result = normopt.convert(model, (torch.randn(2, 3, 8, 8),), "cuda")
    torch.cuda.is_initialized = lambda: False  # torch.export would believe it
    result.save(folder, formats=["pt2"])


def behaviour():
    found = [state()]
    for parent in backends, backends.cudnn:
        for parent.fp32_precision in "ieee", "tf32", "none":
            found.append(state())
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for number, setting in enumerate(sys.argv[2:]):
        for converts in False, True:
            if not (child := os.fork()):
                exec(setting)
                if converts:
                    convert(f"{sys.argv[1]}/{number}")
                print(json.dumps(behaviour()), flush=True)
                os._exit(0)
            if os.waitpid(child, 0)[1]:
                sys.exit(f"after {setting!r}")
