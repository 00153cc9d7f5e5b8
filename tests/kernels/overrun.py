"""Reads past a tensor on purpose. `make test-asan` expects a report, as proof that the sanitizer watches that build."""

import sys

import torch

from normopt import kernels

if __name__ == "__main__":
    x, y = torch.zeros(16), torch.zeros(1)
    kernels.load(sys.argv[1]).adaptive_avg_pool(0, x.data_ptr(), y.data_ptr(), 1, 1, 17, 1, 1, 1, 1)
