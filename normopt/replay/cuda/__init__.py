"""Plans for a GPU: lower a recording, fuse its steps, choose each one's kernel in a trial, and capture a CUDA graph."""

from normopt.replay.cuda.planner import CudaPlanner

__all__ = ["CudaPlanner"]
