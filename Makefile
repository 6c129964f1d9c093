PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With an NVIDIA GPU, any recent CUDA build of torch; without one, the release whose CPU build the tests run on.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),torch>=2.11,torch==2.13.0)
INSTALLED := $(VENV)/.installed
# pip compiles nothing, so Python must keep what it compiles: many tests start a process that imports torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: lab test test-oldest

lab: $(INSTALLED)
	$(BIN)/workbench lab $(ARGS)

# Most tests keep one core busy, so two processes of one thread each take about half the time.
test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS=transformers==5.17.0

# The notebooks and the extension are copied at install time, so a change to any installs again.
$(INSTALLED): pyproject.toml $(wildcard notebooks/*.ipynb extensions/launcher/*.json extensions/launcher/static/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile "$(TORCH)"
	$(BIN)/python -m pip install --no-compile --editable ".[test]" $(PINS)
	touch $@
