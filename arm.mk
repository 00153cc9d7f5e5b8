# The kernels and the runtime for aarch64, tested under qemu-user on an x86-64 machine. That shows that they
# are right, and says nothing of their speed.
ARM := build/arm
ARM_CXX := aarch64-linux-gnu-g++
ARM_SOURCES := $(shell find kernels -name '*.cpp' -o -name '*.h') wheels/library.py
# For the compilers that stand in for cc and c++, and for the ninja of $(VENV).
ARM_PATH := PATH="$(abspath $(ARM)/bin):$(abspath $(BIN)):$$PATH"

.PHONY: test-arm test-arm-files arm-tools

arm-tools:
	@for tool in $(ARM_CXX) qemu-aarch64; do command -v $$tool > /dev/null || { \
		echo "$$tool is missing. On Debian: apt-get install g++-aarch64-linux-gnu qemu-user" >&2; exit 1; }; done
	@mkdir -p $(ARM)/bin
	@for name in cc c++; do ln -sf $(abspath tests/arm/emulated_compiler.sh) $(ARM)/bin/$$name; done

# Files that are written here, run through the C interface on three Arm processors; and on two old x86 ones, to show
# that no newer instruction has leaked into their code.
test-arm-files: $(ARM)/run_file $(ARM)/run_file_x86 $(ARM)/choices
	$(PYTEST) tests/arm/same_answers.py

$(ARM)/libnormopt.so: $(ARM_SOURCES) | install arm-tools
	$(ARM_PATH) CXX=$(ARM_CXX) $(BIN)/python wheels/library.py $(ARM)

$(ARM)/run_file: tests/arm/run_file.c $(ARM)/libnormopt.so
	$(ARM)/bin/cc -Wall -I$(ARM) $< -L$(ARM) -lnormopt -Wl,-rpath,$(abspath $(ARM)) -o $@

$(ARM)/run_file_x86: tests/arm/run_file.c kernels/runtime/normopt.h | install arm-tools
	$(CC) -Wall -Inormopt_runtime $< -Lnormopt_runtime -lnormopt -Wl,-rpath,$(abspath normopt_runtime) -o $@

$(ARM)/choices: tests/arm/choices.cpp kernels/cpu/processor.cpp kernels/cpu/microkernels.h | arm-tools
	$(ARM)/bin/c++ -std=c++17 -Ikernels/cpu $(filter %.cpp,$^) -o $@

# The kernels' and the runtime's own tests, on an aarch64 Python with torch. Each part is a processor and its tests.
# A part that has passed is not run again until the source changes. `make -j2` runs two at once.
ARM_PARTS := ops runtime kernels usdot floats
ARM_LOW_PRECISION := tests/ops/test_narrow_convolution.py tests/runtime/test_convolution.py -k 'narrow or low_precision'
arm_ops := neoverse-n1 tests/ops
arm_runtime := neoverse-n1 tests/runtime
arm_kernels := neoverse-n1 tests/kernels
arm_usdot := max,sve=off,pauth=off $(ARM_LOW_PRECISION)
arm_floats := cortex-a72 $(ARM_LOW_PRECISION)
# What qemu-user cannot show. It ignores RLIMIT_AS, and its /proc/self/stat has no flags. Debian 12's, version 7.2,
# also aborts when the child of a process with threads starts one.
ARM_NOT_EMULATED := 'tests/runtime/test_c.py::test_a_host_that_traps_forks_cancels_or_has_no_memory[memory]' \
	tests/kernels/test_guest.py::test_threads_that_were_lost_before_the_import_are_neither_borrowed_nor_ended \
	'tests/runtime/test_c.py::test_a_host_that_traps_forks_cancels_or_has_no_memory[fork]' \
	tests/kernels/test_guest.py::test_torch_and_the_kernels_work_on_both_sides_of_a_fork \
	'tests/kernels/test_team.py::test_several_callers_at_once[fork]'

test-arm: test-arm-files $(ARM_PARTS:%=$(ARM)/%.passed)

$(ARM)/python/python: tests/arm/install_python.sh | install arm-tools
	tests/arm/install_python.sh $(@D) $(BIN)/pip

# It waits for the library, because the two share their objects.
$(ARM)/site-packages/.installed: $(ARM)/libnormopt.so $(ARM)/python/python $(shell find normopt normopt_runtime -name '*.py')
	rm -rf $(@D)
	$(ARM_PATH) CXX=$(ARM_CXX) CPLUS_INCLUDE_PATH=$(abspath $(ARM)/python/root/usr/include) \
		$(BIN)/pip install --quiet --no-deps --no-build-isolation --target $(@D) .
	touch $@

$(ARM)/%.passed: $(ARM)/site-packages/.installed $(wildcard tests/*.py tests/ops/*.* tests/runtime/*.* tests/kernels/*.*)
	$(ARM_PATH) QEMU_CPU=$(firstword $(arm_$*)) PYTHONPATH=$(abspath $(ARM)/site-packages) OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
		$(ARM)/python/python -P -m pytest --quiet $(ARM_NOT_EMULATED:%=--deselect %) $(wordlist 2,99,$(arm_$*))
	touch $@
