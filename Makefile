# Every target makes its own environment. Pass options as in `make test ARGS=--require-gpu`.

PYTHON ?= python3
ARGS ?=
JOBS ?= logical
BIN := .venv/bin

# The compute capability of the first NVIDIA GPU, such as 90, or nothing.
GPU := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
         | grep -E '^[0-9]+\.[0-9]+$$' | head -n 1 | tr -d .)
# These environments stay on this machine, so one architecture is enough.
export CUDAARCHS ?= $(or $(GPU),90)

comma := ,
CUDA_EXTRA := $(if $(GPU),$(comma)cuda13)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cc cmake -type f)
NATIVE_SOURCES := $(shell find cc tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test quick lint format clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/train_digits.py $(ARGS)

test: .venv/ready
	$(BIN)/python -m pytest -n $(JOBS) $(ARGS)

quick: .venv/ready
	$(BIN)/python -m pytest -n $(JOBS) --quick $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: .venv/ready
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

clean:
	rm -rf .venv .venv-demo build dist

.venv/ready: INSTALL = $(@D)/bin/pip install -e '.[test,lint$(CUDA_EXTRA)]'
# Without a GPU the demo has no use for the kernels, so it skips their compiler.
.venv-demo/ready: INSTALL = JAX_CUDNN_BN_XLA_ONLY=$(if $(GPU),0,1) \
                            $(@D)/bin/pip install -e '.[examples$(CUDA_EXTRA)]'

.venv/ready .venv-demo/ready: $(BUILD_INPUTS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Needs Python 3.11 or later: set PYTHON.")'
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(INSTALL)
	touch $@
