# The Triton kernels on a GPU. These need no install and no network: only g++, ninja, and a Python with the
# dependencies, pytest and hypothesis. The package is laid out in a folder of links, as it is once installed.
GPU_PYTHON ?= $(firstword $(wildcard .venv/bin/python) python3)
GPU_TREE := build/gpu
GPU_RUN = PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 PYTHONPATH=$(abspath $(GPU_TREE))$${PYTHONPATH:+:$$PYTHONPATH} \
	COLUMNS=120 $(GPU_PYTHON)
# Most of the tests' time goes to compiling kernels, so they run in parallel where pytest-xdist is installed.
GPU_WORKERS ?= $(shell $(GPU_PYTHON) -c 'import os, xdist; print(min(os.cpu_count(), 8))' 2>/dev/null)
GPU_PYTEST = OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(GPU_RUN) -m pytest --quiet --tb=short -rfEs \
	$(if $(GPU_WORKERS),--numprocesses $(GPU_WORKERS)) tests/gpu tests/cuda $(ARGS)

.PHONY: gpu-tree test-gpu bench-gpu test-cuda

# Replay's guards are in the C++ extension, so without one there are no CUDA graphs. One build of the kernels will do.
normopt_runtime/_binding.abi3.so:
	$(GPU_PYTHON) wheels/library.py --only portable

gpu-tree: normopt_runtime/_binding.abi3.so
	@rm -rf $(GPU_TREE) && mkdir -p $(GPU_TREE)/normopt
	@ln -s "$$PWD"/normopt/* "$$PWD"/kernels "$$PWD"/recipes "$$PWD"/sample_models $(GPU_TREE)/normopt
	@ln -s "$$PWD"/normopt_runtime $(GPU_TREE)

test-gpu: gpu-tree
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU; see make test-cuda")'
	TRITON_INTERPRET=0 $(GPU_PYTEST)

bench-gpu: gpu-tree
	$(GPU_RUN) -m normopt.cli.bench_gpu $(ARGS)

# With no GPU: all that `make test` leaves out for time, in the interpreter and the compiler.
test-cuda: gpu-tree
	NORMOPT_THOROUGH=1 $(GPU_PYTEST)
