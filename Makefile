# Every target makes its own environment. Pass options as in `make test ARGS=--require-gpu`.

PYTHON ?= python3
ARGS ?=
JOBS ?= logical
BIN := .venv/bin
CONDA ?= $(if $(shell command -v micromamba),micromamba,conda)
# A wheel for 3.12 also serves every later Python.
WHEEL_PYTHON ?= 3.12
TOOLCHAIN := $(CURDIR)/build/toolchain-$(WHEEL_PYTHON)

# The major version of the NVIDIA driver, such as 580, or nothing.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null \
            | grep -Eo '^[0-9]+' | head -n 1)
CUDA := $(if $(DRIVER),$(shell test $(DRIVER) -lt 580 && echo cuda12 || echo cuda13))

comma := ,
CUDA_EXTRA := $(if $(CUDA),$(comma)$(CUDA))
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cc cmake -type f)
NATIVE_SOURCES := $(shell find cc tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test quick lint format wheel clean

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

wheel: $(TOOLCHAIN)/ready
	rm -rf build/wheel
	CUDAARCHS=$${CUDAARCHS:-portable} CUDACXX=$(TOOLCHAIN)/bin/nvcc $(CONDA) run -p $(TOOLCHAIN) \
	  python -m pip wheel . --no-deps --wheel-dir build/wheel -C cmake.define.MANYLINUX=ON
	$(CONDA) run -p $(TOOLCHAIN) auditwheel repair build/wheel/*.whl --wheel-dir dist \
	  --plat manylinux_2_28_$(shell uname -m) --only-plat

# CUDA 12's output runs on every driver from 525 on.
$(TOOLCHAIN)/ready:
	$(CONDA) create -q -y -p $(@D) --override-channels -c conda-forge python=$(WHEEL_PYTHON) pip \
	  cuda-version=12.9 cuda-nvcc gxx=13 patchelf \
	  sysroot_linux-$(subst x86_64,64,$(shell uname -m))=2.28
	$(@D)/bin/python -m pip install -q auditwheel
	touch $@

clean:
	rm -rf .venv .venv-demo build dist

# Without a GPU to build for, the tests need the kernels for any one.
.venv/ready: INSTALL = $(if $(CUDA),,CUDAARCHS=$${CUDAARCHS:-90-real}) \
                       $(@D)/bin/pip install -e '.[test,lint$(CUDA_EXTRA)]'
# Without a GPU the demo has no use for the kernels, so it skips their compiler.
.venv-demo/ready: INSTALL = JAX_CUDNN_BN_XLA_ONLY=$(if $(CUDA),0,1) \
                            $(@D)/bin/pip install -e '.[examples$(CUDA_EXTRA)]'

.venv/ready .venv-demo/ready: $(BUILD_INPUTS)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Needs Python 3.11 or later: set PYTHON.")'
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(INSTALL)
	touch $@
