PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Passive waiting keeps the idle threads of one worker from slowing the other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --quiet --numprocesses 2

.PHONY: install demo test test-models lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py $(wildcard kernels/cpu/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[xla,test,lint]'
	$(BIN)/normopt doctor
	touch $@

demo: install
	$(BIN)/normopt convert nfnet_f0 --target tpu
	$(BIN)/normopt verify

test: install
	$(PYTEST)

# Full-size models, one of them with published weights, so this needs the network.
test-models: install
	$(BIN)/pytest acceptance

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPY=$(abspath $(BIN)/mypy) .ci/typecheck

include kernels.mk
