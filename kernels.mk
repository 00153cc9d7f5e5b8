# The kernel tests and the fuzzer under AddressSanitizer and UndefinedBehaviorSanitizer, in each build that this
# processor can run. Needs Linux and GCC.
ASAN_DIR := build/asan
# libstdc++ is preloaded too, or the sanitizer cannot intercept the exceptions that torch throws.
# The quarantine is smaller than the arena that one test expects to see freed.
ASAN_PYTHON = LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=64 \
	PYTHONPATH=$(abspath $(ASAN_DIR)) $(VENV)/bin/python -P
FUZZ_ROUNDS ?= 50000

.PHONY: test-asan
test-asan: install
	rm -rf $(ASAN_DIR)
	NORMOPT_SANITIZE=1 $(VENV)/bin/python -m pip install --quiet --no-deps --target $(ASAN_DIR) .
	for build in $$($(VENV)/bin/python -P -c 'from normopt_runtime.kernels import runnable; print(*runnable())'); do \
		$(ASAN_PYTHON) tests/kernels/overrun.py $$build 2>&1 | grep -m1 heap-buffer-overflow || exit; done
	NORMOPT_FUZZ_ROUNDS=$(FUZZ_ROUNDS) $(ASAN_PYTHON) -m pytest --quiet --capture=sys tests/runtime tests/ops tests/compiler tests/replay
