# The bundled zoo, and the sweep of every timm and torchvision family.
JOBS ?= 2
SWEEP := build/sweep

.PHONY: gate sweep sweep-jax sweep-native
gate: install
	$(BIN)/normopt gate --jobs $(JOBS) --output build/gate

$(SWEEP)/zoo.toml: sweep/choose.py $(VENV)/.installed
	$(BIN)/python sweep/choose.py $@

# Run it again to go on after an interruption. The table is written whatever the verdict, and gives its own.
sweep: install $(SWEEP)/zoo.toml
	$(BIN)/normopt gate $(SWEEP)/zoo.toml --jobs $(JOBS) --output $(SWEEP) --resume || test $$? = 1
	$(BIN)/python sweep/table.py $(SWEEP)/zoo.toml $(SWEEP)/results.json docs/sweep.md

# Each program runs only a few times, so LLVM's passes would cost more than they save. XLA's own stay on.
sweep-jax: export XLA_FLAGS ?= --xla_backend_optimization_level=0
sweep-jax sweep-native: sweep-%: install $(SWEEP)/zoo.toml
	$(BIN)/python sweep/programs.py $* $(SWEEP)/zoo.toml $(SWEEP)/$*.jsonl
