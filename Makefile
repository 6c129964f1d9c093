PYTHON ?= python3
BIN := .venv/bin
# With an NVIDIA GPU, any recent CUDA build of torch; without one, the release whose CPU build the tests run on.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),torch>=2.11,torch==2.13.0)
INSTALLED := .venv/.installed

.PHONY: lab test

lab: $(INSTALLED)
	$(BIN)/workbench lab $(ARGS)

test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(ARGS)

# The notebooks and the extension are copied at install time, so a change to any installs again.
$(INSTALLED): pyproject.toml $(wildcard notebooks/*.ipynb extensions/launcher/*.json extensions/launcher/static/*)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install "$(TORCH)"
	$(BIN)/python -m pip install --editable ".[test]"
	touch $@
