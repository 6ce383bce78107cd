PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PROJECT := pyproject.toml CMakeLists.txt $(wildcard aio_kernels/csrc/* offload_core/csrc/*)
PLUGINS := $(wildcard plugins/*/*.py plugins/*/*.toml plugins/sim/csrc/* plugins/sim/offload_sim/*.py)

# pip takes minutes to compile every module. Python compiles the few that are used, if it may keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint bench packages gpu-check gpu-bench

demo: $(VENV)/.installed
	$(BIN)/offload finetune distilbert/distilgpt2 --host-memory 128MiB --steps 20 --output build/demo

test: $(VENV)/.developer
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-all: $(VENV)/.developer
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/clang-format --dry-run --Werror $$(git ls-files '*.cpp' '*.h' '*.hpp')

bench: $(VENV)/.developer $(VENV)/.peer
	$(BIN)/python -m benchmarks.compare --peer-python $(VENV)/peer/bin/python $(BENCH_OPTIONS)

# Too slow for CI: it downloads two versions of torch.
packages:
	PYTHON=$(PYTHON) .ci/packages

# Offline: these use the torch, and the build tools, that $(PYTHON) already has.
gpu-check:
	PYTHON=$(PYTHON) .ci/gpu-check

gpu-bench:
	PYTHON=$(PYTHON) .ci/gpu-bench $(BENCH_OPTIONS)

$(VENV)/.torch: constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	touch $@

$(VENV)/.installed: $(VENV)/.torch $(PROJECT)
	$(INSTALL) --editable '.[transformers]'
	touch $@

# sim links the torch that is installed, so it is built without isolation.
$(VENV)/.developer: $(VENV)/.torch $(PROJECT) $(PLUGINS)
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-build-isolation --no-deps ./plugins/sim ./plugins/example
	touch $(VENV)/.installed $@

# DeepSpeed gets its own environment, so that it cannot change what the tests see.
$(VENV)/.peer: benchmarks/peer-requirements.txt | $(VENV)/.torch
	$(PYTHON) -m venv $(VENV)/peer
	$(VENV)/peer/bin/pip install --quiet --constraint constraints.txt torch
	$(VENV)/peer/bin/pip install --quiet --constraint constraints.txt --requirement $<
	touch $@
