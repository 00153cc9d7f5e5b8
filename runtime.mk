# The wheels, and the library for C. None of this needs torch.
TOOLS := build/tools/bin

.PHONY: runtime wheel check-runtime check-wheel

$(TOOLS)/auditwheel:
	$(PYTHON) -m venv build/tools
	$(TOOLS)/pip install --quiet 'auditwheel>=6.3' 'build>=1.4' 'patchelf>=0.17'

# Takes the wheel's name and its source. auditwheel gives it the oldest manylinux tag that this system's libraries allow.
define build_wheel
	rm -rf build/wheel dist/$(1)-*.whl $(2)/build/lib.* $(2)/build/bdist.*
	$(TOOLS)/python -m build --quiet --wheel --outdir build/wheel $(2)
	PATH="$(abspath $(TOOLS)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl
endef

# dist/ gets the wheel of normopt_runtime, and the libnormopt.so and normopt.h that are in it.
runtime: $(TOOLS)/auditwheel
	$(call build_wheel,normopt_runtime,wheels/runtime)
	$(PYTHON) -m zipfile --extract dist/normopt_runtime-*.whl build/wheel
	install -m 755 build/wheel/normopt_runtime/libnormopt.so dist
	install -m 644 build/wheel/normopt_runtime/normopt.h dist

# dist/ gets the wheel of normopt, which has normopt_runtime in it.
wheel: $(TOOLS)/auditwheel
	$(call build_wheel,normopt,.)

# Each of these installs its wheel from dist/ in a new environment of $(PYTHON), and tests it there.
check-runtime:
	$(PYTHON) -m venv --clear build/serving
	build/serving/bin/pip install --quiet dist/normopt_runtime-*.whl
	build/serving/bin/python wheels/runtime/check.py dist/normopt_runtime-*.whl

# From another folder, so that only the wheel can be imported.
check-wheel:
	$(PYTHON) -m venv --clear build/installed
	build/installed/bin/pip install --quiet "$$(echo dist/normopt-*.whl)[test]"
	cd build/installed && OMP_WAIT_POLICY=passive bin/pytest --quiet --numprocesses 2 --dist worksteal "$(CURDIR)/tests"
