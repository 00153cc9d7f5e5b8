PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Installed where they can be had. $(VENV)/extras lists those that were.
EXTRAS ?= xla tpu-compiler triton dask
# Passive waiting keeps the idle threads of one worker from slowing the other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

.PHONY: install demo test test-models libraries test-libraries lint bench bench-serving bench-detectors bench-precision \
	bench-training lock

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py constraints.txt $(wildcard wheels/*.py) \
		$(shell find kernels -name '*.cpp' -o -name '*.h')
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python .ci/extras.py $(EXTRAS) -- --constraint constraints.txt > $(VENV)/extras
	$(BIN)/normopt doctor
	touch $@

demo: install
	$(BIN)/normopt convert nfnet_f0 --target tpu
	$(BIN)/normopt verify

test: install
	$(PYTEST)

# Full-size models, one of them with published weights, so this needs the network.
test-models: install
	$(BIN)/pytest acceptance/test_real_models.py

# Other libraries' models and the peers, in an environment of their own. Their telemetry is left out.
LIBRARIES := ultralytics opencv-python-headless segmentation-models-pytorch diffusers open_clip_torch monai \
	peft openvino nncf matplotlib
libraries:
	test -x build/libraries/bin/pip || $(PYTHON) -m venv build/libraries
	build/libraries/bin/pip install --quiet '.[test]' $(LIBRARIES)
	build/libraries/bin/pip uninstall --quiet --yes openvino-telemetry

# Also follows the guides on their real models.
test-libraries: libraries
	build/libraries/bin/pytest acceptance/test_libraries.py acceptance/test_saved_models.py
	NORMOPT_THOROUGH=1 build/libraries/bin/pytest tests/guides

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPY=$(abspath $(BIN)/mypy) .ci/typecheck

# These rewrite the tables of README.md and docs/benchmarks.md. They need an idle machine, this one for about an hour.
# They go on from what is in build/bench: delete that to measure again.
BENCH := build/libraries/bin/python benchmarks
bench: libraries
	$(BENCH)/models.py export build/bench
	for step in time time-int8 time-compile; do \
		$(BENCH)/models.py $$step build/bench && $(BENCH)/tables.py $$step build/bench || exit; done
	$(BENCH)/memory.py build/bench
	$(BENCH)/tables.py memory build/bench

# The cold start and the streams of changing sizes, in about ten minutes.
bench-serving: libraries
	$(BENCH)/serving.py build/bench
	$(BENCH)/tables.py serving build/bench

# A training step beside eager and torch.compile, in about half an hour.
bench-training: libraries
	$(BENCH)/training.py build/bench
	$(BENCH)/tables.py training build/bench

# Two whole detectors beside ONNX Runtime. PHOTOS names a folder; without it, the images are seeded.
bench-detectors: libraries
	$(BENCH)/detectors.py time build/bench/detectors $(PHOTOS)
	$(BENCH)/tables.py detectors build/bench

# int8 on published weights beside the peers, in about an hour. CALIBRATION and EVALUATION name two folders of photos.
bench-precision: libraries
	$(BENCH)/precision.py $(CALIBRATION) $(EVALUATION) build/bench/precision

# Pins every development dependency at the version that resolves today.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet '.[dev]'
	build/lock/bin/python .ci/extras.py $(EXTRAS)
	build/lock/bin/pip list --format freeze --exclude normopt --exclude pip > constraints.txt

include kernels.mk runtime.mk arm.mk gpu.mk tpu.mk zoo.mk
