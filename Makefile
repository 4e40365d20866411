PYTHON := $(shell command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
CYTHON := $(shell find armalloc -name '*.pyx' -o -name '*.pxd')
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lint bench soak sanitize coverage upstream-tests setup clean

demo: setup
	$(BIN)/armalloc demo $(IMAGE)

test: setup
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(CYTHON)
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest armalloc --mypy-config-file pyproject.toml \
		--allowlist tools/stubtest-allowlist.txt

bench: setup
	$(BIN)/pip install -q --group bench
	$(BIN)/python -m bench $(ARGS)

soak: setup
	$(BIN)/python -m tests.soak
	$(BIN)/python -m tests.dropin.soak

sanitize: setup
	tools/instrumented.sh sanitize $(abspath $(BIN))/python $(ARGS)

coverage: setup
	tools/instrumented.sh coverage $(abspath $(BIN))/python $(ARGS)

upstream-tests: setup
	$(BIN)/python tools/upstream_suites.py $(ARGS)

setup: $(VENV)/.built
	@tools/ensure_driver.sh $(BIN)/python

# The editable install builds everything. After it, only changed modules are built again.
$(VENV)/.installed: pyproject.toml setup.py
	@tools/ensure_toolchain.sh $(PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q --group dev -e ".[onnx,plot]"
	touch $@ $(VENV)/.built

$(VENV)/.built: $(VENV)/.installed $(CYTHON)
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

clean:
	rm -rf build dist armalloc.egg-info $(VENV)/.built
	find armalloc -name '*.so' -delete
