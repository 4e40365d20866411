PYTHON := $(shell command -v python3)
VENV ?= .venv
BIN := $(VENV)/bin
CYTHON := $(shell find armalloc -name '*.pyx' -o -name '*.pxd')
C := $(shell find armalloc -name '*.[ch]')
INSTALL := tools/quietly.sh $(BIN)/pip install --no-compile
DRIVERS ?= intel rusticl22 rusticl26 zink pocl7 basic
NUMPYS ?= 2.0.2 2.1.3 2.2.4 2.2.6
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test lint bench soak sanitize coverage drivers dmabuf interop upstream-tests setup clean

demo: $(VENV)/.built
	@tools/ensure_driver.sh $(BIN)/python
	$(BIN)/armalloc demo $(IMAGE)

test: setup
	$(BIN)/python -m pytest -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/.built $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/cython-lint $(CYTHON)
	$(BIN)/python tools/check_layers.py
	$(BIN)/mypy
	@$(BIN)/python -m mypy.stubtest $(subst /,.,$(basename $(filter %.pyx,$(CYTHON)))) \
		--mypy-config-file pyproject.toml --allowlist tools/stubtest-allowlist.txt

bench: setup
	@$(INSTALL) --group bench
	@tools/ensure_mallocs.sh
	$(BIN)/python -m bench $(ARGS)

soak: setup
	$(BIN)/python -m tests.soak
	$(BIN)/python -m tests.dropin.soak

sanitize: setup
	tools/instrumented.sh sanitize $(abspath $(BIN))/python $(ARGS)

coverage: setup
	tools/instrumented.sh coverage $(abspath $(BIN))/python $(ARGS)

drivers: setup
	ARGS="$(ARGS)" tools/test_drivers.sh $(if $(SHORT),--short) $(DRIVERS)

dmabuf: setup
	tools/test_dma_bufs.sh $(ARGS)

interop: setup
	tools/test_interop.sh $(NUMPYS)

upstream-tests: setup
	$(BIN)/python tools/upstream_suites.py $(ARGS)

setup: $(VENV)/.built $(VENV)/.developing
	@tools/ensure_driver.sh $(BIN)/python

# The demo needs no more than this. The editable install builds every module, into build/.
$(VENV)/.installed: pyproject.toml setup.py
	@tools/ensure_toolchain.sh $(PYTHON)
	@echo "Setting up $(VENV), and building armalloc. The first time takes a minute."
	@$(PYTHON) -m venv $(VENV)
	@$(INSTALL) "pip>=25.1"
	@$(INSTALL) --group build
	@$(INSTALL) --no-build-isolation -e .
	@touch $@

$(VENV)/.developing: pyproject.toml | $(VENV)/.installed
	@echo "Installing the extras, and the tools for tests and checks."
	@$(INSTALL) --no-build-isolation --group dev -e ".[onnx,plot,tflite]"
	@touch $@

# A module whose source is gone is deleted, since it would hide a Python file of its name.
$(VENV)/.built: $(VENV)/.installed $(CYTHON) $(C)
	@for module in $$(find armalloc -name '*.so' ! -name 'cython_shared.*'); do \
		[ -e $${module%%.*}.pyx ] || rm $$module; done
	@tools/quietly.sh $(BIN)/python setup.py build_ext --inplace
	@touch $@

clean:
	rm -rf build dist armalloc.egg-info $(VENV)/.built
	find armalloc -name '*.so' -delete
