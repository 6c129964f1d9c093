PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With an NVIDIA GPU, any recent CUDA build of torch; without one, the release whose CPU build the tests run on.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep GPU),torch>=2.11,torch==2.13.0)
# For all but torch. "uv pip" is several times as fast, but does not read pip's settings.
INSTALLER ?= pip
INSTALLED := $(VENV)/.installed
# The tests hold the jagged operators to FBGEMM, whose Linux wheels are each built for one release of torch.
FBGEMM ?= $(if $(filter Linux,$(shell uname)),$(patsubst torch==2.13.0,1.8.0,$(filter torch==2.13.0,$(TORCH))))
# With qemu-user on Debian, the tests run the ARM kernels too.
ARM ?= $(if $(shell grep -sx ID=debian /etc/os-release >/dev/null && command -v qemu-aarch64),arm)
# Most tests keep one core busy, so two processes of one thread each take about half the time.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
MARKS ?= not exhaustive
# The lower bounds of pyproject.toml, and torch 2.11's Triton. ipywidgets 7.7 is for Colab: JupyterLab 4 needs 7.8.
OLDEST := transformers==5.17.0 onnxruntime-gpu==1.22.0 onnx==1.17.0 llvmlite==0.44.0 av==14.0.1 plotly==6.1.0 \
	ipywidgets==7.8.5 ipykernel==6.29.5 triton==3.6.0
# The install compiles nothing, so Python must keep what it compiles: many tests start a process that imports torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: arm lab lint quick test test-all test-oldest

lab: $(INSTALLED)
	$(BIN)/workbench lab $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: $(INSTALLED)
	$(PYTEST) -m "not (browser or hub or slow)" $(ARGS)

test: lint $(ARM) $(if $(FBGEMM),$(VENV)/.fbgemm-$(FBGEMM))
	$(PYTEST) -m "$(MARKS)" $(ARGS)

test-all:
	$(MAKE) test MARKS=

test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=torch==2.11.0 PINS="$(OLDEST)"

arm: .venv-arm/python

.venv-arm/python: .ci/arm-python $(INSTALLED)
	.ci/arm-python .venv-arm $(BIN)/pip

$(VENV)/.fbgemm-%: $(INSTALLED)
	$(BIN)/python -m $(INSTALLER) install --no-compile --no-deps fbgemm-gpu-cpu==$*
	touch $@

# The notebooks and the extension are copied at install time, so a change to any installs again.
# The constraint picks the ONNX Runtime that is built for torch's CUDA.
$(INSTALLED): pyproject.toml $(wildcard notebooks/*.ipynb extensions/launcher/*.json extensions/launcher/static/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile "$(TORCH)" $(firstword $(INSTALLER))
	$(BIN)/python -m workbench.onnxruntime_wheel > $(VENV)/constraints.txt
	$(BIN)/python -m $(INSTALLER) install --no-compile --editable ".[test]" $(or $(PINS),-c $(VENV)/constraints.txt)
	touch $@
