# The Triton kernels on a GPU. These need no install and no network: only GCC, and a Python with the dependencies,
# pytest and hypothesis. The package is laid out in a folder of links, as setuptools' package-dir would lay it out.
GPU_PYTHON ?= $(firstword $(wildcard .venv/bin/python) python3)
GPU_TREE := build/gpu
GPU_INCLUDE = $(shell $(GPU_PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
GPU_RUN = PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 PYTHONPATH=$(abspath $(GPU_TREE))$${PYTHONPATH:+:$$PYTHONPATH} \
	COLUMNS=120 $(GPU_PYTHON)
# Most of the tests' time goes to compiling kernels, so they run in parallel where pytest-xdist is installed.
GPU_WORKERS ?= $(shell $(GPU_PYTHON) -c 'import os, xdist; print(min(os.cpu_count(), 8))' 2>/dev/null)
GPU_PYTEST = OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(GPU_RUN) -m pytest --quiet --tb=short -rfEs \
	$(if $(GPU_WORKERS),--numprocesses $(GPU_WORKERS)) tests/gpu tests/cuda $(ARGS)

.PHONY: gpu-tree test-gpu bench-gpu test-cuda

# Replay's guards are in the C++ extension, so without one there are no CUDA graphs. setup.py would take minutes.
normopt_runtime/_cpu_portable.abi3.so:
	mkdir -p build/gpu-objects && cd build/gpu-objects && rm -f *.o && \
	ls ../../kernels/*/*.cpp | xargs -n 1 -P $$(nproc) $(CXX) -c -fPIC -std=c++17 -O2 -pthread -Wno-psabi \
		-DPy_LIMITED_API=0x030B0000 -DNORMOPT_MODULE=_cpu_portable -I../../kernels -I$(GPU_INCLUDE)
	$(CXX) -shared -pthread build/gpu-objects/*.o -o $@

gpu-tree: normopt_runtime/_cpu_portable.abi3.so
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
