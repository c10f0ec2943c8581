# Every target sets up what it needs. PYTHON is 3.10 to 3.13.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
TFX_PYTHON ?= python3
FUZZ_SECONDS ?= 600

KERNELS = $(wildcard beam_tfrecord/_kernels/*.pyx beam_tfrecord/_kernels/*.pxd beam_tfrecord/_kernels/*.h)
AS_INSTALLED = build/as-installed
# Compiled now, as pip would: where Python may not cache bytecode, importing Beam takes 10 s.
INSTALL = $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# For the same reason: hundreds of tests start a process, which would each compile the source.
COMPILE = -m compileall -q beam_tfrecord transforms pipelines
PYTEST_FLAGS ?= --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder
# `python -m pytest` would let the checkout shadow the installed package.
RUN_PYTEST = -c 'import sys; del sys.path[0]; import pytest; sys.exit(pytest.main())'
NEWEST_TFX = .venv-tfx-1.21

.PHONY: demo test test-packaging test-tfx test-torch test-runners lint docs as-installed bench fuzz test-sanitized clean

demo: $(VENV)/built
	$(BIN)/python examples/demo.py out/demo

test: $(VENV)/tools build/bqemulator/built
	$(BIN)/python $(COMPILE)
	$(BIN)/pytest $(PYTEST_FLAGS)
	@echo "The tests of packaging, TFX, PyTorch and real runners were left out. CONTRIBUTING.md says how to run them."

# Compiles the kernels and installs Beam several times over, which is too slow for `make test`.
test-packaging: $(VENV)/tools
	$(BIN)/pytest --quiet --numprocesses 2 --packaging tests/test_packaging.py

# Where TFX is installed, with this project and requirements/test.txt. tools/tfx-venv makes one.
test-tfx:
	$(TFX_PYTHON) $(COMPILE)
	$(TFX_PYTHON) $(RUN_PYTEST) $(PYTEST_FLAGS) --tfx -m "not system" $(TESTS)

test-torch: .venv-torch/built
	.venv-torch/bin/python $(RUN_PYTEST) $(PYTEST_FLAGS) --torch $(or $(TESTS),tests/training tests/test_promises.py)

# On Prism, Flink and Spark, which need Go, Maven and Java 17. One at a time: each uses the cores.
test-runners: build/runners/built $(NEWEST_TFX)/built
	$(NEWEST_TFX)/bin/python $(RUN_PYTEST) --quiet --runners $(or $(TESTS),tests/runners)

lint: $(VENV)/tools as-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(AS_INSTALLED) && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p beam_tfrecord
	cd $(AS_INSTALLED) && $(abspath $(BIN))/lint-imports ../../pyproject.toml --no-cache

# Builds the manual and the API reference in build/site. Any warning is an error.
docs: $(VENV)/tools as-installed
	$(BIN)/mkdocs build --strict

# Tools that read the source must see the three folders as the one package that they install as.
as-installed:
	rm -rf $(AS_INSTALLED) && mkdir -p $(AS_INSTALLED)
	cp -R beam_tfrecord $(AS_INSTALLED) && cp -R transforms pipelines $(AS_INSTALLED)/beam_tfrecord

bench: $(VENV)/tools
	$(BIN)/python benchmarks/run.py $(BENCH)

fuzz: $(VENV)/fuzzer
	fuzz/run $(VENV) fuzz $(FUZZ_SECONDS)

test-sanitized: $(VENV)/fuzzer
	fuzz/run $(VENV) test $(PYTEST_FLAGS) -m "not system and not capped"

clean:
	rm -rf $(VENV) .venv-tfx-* .venv-torch build dist out *.egg-info beam_tfrecord/_kernels/*.so

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/built: pyproject.toml setup.py $(KERNELS) | $(BIN)/uv
	$(INSTALL) --reinstall-package beam-tfrecord --editable .
	touch $@

$(VENV)/tools: $(wildcard requirements/*.txt) $(VENV)/built
	$(INSTALL) --requirement requirements/dev.txt --editable .
	touch $@

$(NEWEST_TFX)/built: tools/tfx-venv requirements/test.txt pyproject.toml setup.py $(KERNELS)
	tools/tfx-venv 1.21 $(NEWEST_TFX)
	touch $@

.venv-torch/built: tools/torch-venv $(wildcard requirements/*.txt) pyproject.toml setup.py $(KERNELS)
	tools/torch-venv .venv-torch
	touch $@

# An emulator of BigQuery for the tests. It needs Python 3.11 or later, and an environment of its own.
build/bqemulator/built: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/bqemulator
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  $(BIN)/uv venv --quiet --clear --python "$$(tools/find-python 3.11)" build/bqemulator
	$(BIN)/uv pip install --quiet --compile-bytecode --python build/bqemulator/bin/python bqemulator==1.4.0 numpy
	touch $@

build/runners/built: tools/runners
	$(PYTHON) tools/runners build
	touch $@

$(VENV)/fuzzer: $(VENV)/tools
	$(INSTALL) atheris
	touch $@
