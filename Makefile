# Every target installs what it needs, with the versions in constraints.txt.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python -c constraints.txt
# uv does not compile bytecode, so each module must be able to cache it on first import.
unexport PYTHONDONTWRITEBYTECODE
export KERAS_SED_REFERENCE_PYTHON := $(CURDIR)/.venv-reference/bin/python

.PHONY: demo test lint format docs test-install benchmark speed constraints

demo: .venv/.installed
	$(BIN)/keras-sed demo --out build/demo-$$(date +%Y%m%d-%H%M%S)

# The workers already use both cores, on which OpenBLAS's threads would only spin.
test: export OPENBLAS_NUM_THREADS := 1
test: lint .venv-reference/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder \
	    $(if $(SLOW),,-m 'not slow') $(ARGS)

# These have wheels for Linux only. Elsewhere, the tests that need them are skipped.
ifeq ($(shell uname),Linux)
test: .venv-device/.installed .venv-reference/tensorflow-io
test: export KERAS_SED_DEVICE_PYTHON := $(CURDIR)/.venv-device/bin/python
endif

# `make test SLOW=1` runs every test, as CI does, including those on an emulated Raspberry Pi.
ifdef SLOW
test: .venv-arm/.installed
test: export KERAS_SED_ARM_PYTHON := $(CURDIR)/.venv-arm/python
endif

lint: .venv/.dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev-installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

docs: .venv/.installed
	$(BIN)/python docs/reference.py

test-install: .venv/.installed
	PYTHON=$(BIN)/python bash tests/install.sh

benchmark: .venv/.dev-installed .venv-reference/.installed
	$(INSTALL) -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

speed:
	$(MAKE) benchmark ARGS="speed --data '$(DATA)' --page docs/speed.md $(ARGS)"

constraints:
	$(PYTHON) -m venv --clear --upgrade-deps build/newest
	build/newest/bin/pip install --quiet --no-compile '.[dev]'
	echo '# The tested versions. `make constraints` renews them.' > constraints.txt
	build/newest/bin/pip freeze --all --exclude keras-sed --exclude pip >> constraints.txt

.venv/.installed: setup.cfg constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet -c constraints.txt uv
	$(INSTALL) -e .
	touch $@

.venv/.dev-installed: .venv/.installed
	$(INSTALL) -e '.[dev]'
	touch $@

.venv-reference/.installed: tests/reference-requirements.txt .venv/.installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-reference
	$(BIN)/uv pip install --quiet --python .venv-reference/bin/python -r $<
	touch $@

# The reference for SpecAugment. Its wheels stop at Python 3.12, but its Python modules run.
.venv-reference/tensorflow-io: .venv-reference/.installed
	$(INSTALL) --python-version 3.12 --no-deps --target $@ tensorflow-io==0.37.1
	touch $@

# tflite-runtime's wheels stop at Python 3.11.
.venv-device/.installed: tests/device-requirements.txt .venv/.installed
	$(BIN)/uv venv --quiet --clear --python 3.11 .venv-device
	$(BIN)/uv pip install --quiet --python .venv-device/bin/python -r $<
	touch $@

.venv-arm/.installed: tests/arm.sh .venv/.installed
	bash $< .venv-arm
	touch $@
