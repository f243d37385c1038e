"""Devices, command-line options, and the fixtures that pick a backend."""

import contextlib
import os

# Test workers and their subprocesses share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

import jax_cudnn_bn as bn
from tests import emulator, harness

jax.config.update("jax_num_cpu_devices", harness.HOST_DEVICES)
if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
    jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests without a GPU")
    parser.addoption("--property-cases", type=int, default=30, help="random cases per backend")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not harness.has_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but JAX sees no NVIDIA GPU", pytrace=False)
        pytest.skip("needs an NVIDIA GPU")


@contextlib.contextmanager
def _running_on(name):
    emulated = name == "cuda" and not harness.has_gpu()
    with emulator.cuda_on_cpu() if emulated else contextlib.nullcontext():
        with bn.config.override(implementation=name):
            yield name


@pytest.fixture(params=["xla", "cuda", pytest.param("cudnn", marks=pytest.mark.gpu)])
def backend(request):
    """Each backend in turn, as the `implementation` setting. Without a GPU, `cuda` is emulated."""
    with _running_on(request.param) as name:
        yield name


@pytest.fixture(params=["xla", "cuda"])
def split_backend(request):
    """Like `backend`, but only those that take masks and have the split passes."""
    with _running_on(request.param) as name:
        yield name


@pytest.fixture
def kernels():
    """The `cuda` backend, on the GPU if there is one."""
    with _running_on("cuda") as name:
        yield name


@pytest.fixture
def host_kernels():
    """Makes the host devices the default, and lets `auto` take the emulated kernels there."""
    with emulator.cuda_on_cpu(), jax.default_device(jax.devices("cpu")[0]):
        yield jax.devices("cpu")
