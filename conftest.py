"""Devices, command-line options, and the fixtures that pick a backend."""

import contextlib
import gc
import os

# Test workers and their subprocesses share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tuning convolutions would take most of the time on a GPU, and fused ones must be tuned.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_experimental_enable_conv_fusion=false"
)
# The tests compile for a GPU with JAX's CUDA plugin alone, which would miss CUDA's libraries.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
os.environ["KERAS_BACKEND"] = "jax"

import jax
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn._fuse.patterns import sizes
from jax_cudnn_bn._kernels import extension
from tests.support import cpu_compiler, emulator, harness, mock_cudnn

gc.set_threshold(50_000)  # Tracing makes so many objects that the default costs 4% of the time.
jax.config.update("jax_num_cpu_devices", harness.HOST_DEVICES)
if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms:
    jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests without a GPU")
    parser.addoption("--quick", action="store_true", help="each fast test, once for each backend")
    parser.addoption("--property-cases", type=int, default=30, help="random cases per backend")
    parser.addoption("--random-programs", type=int, default=60, help="programs given to fuse")


def _test_and_backend(item):
    cases = getattr(getattr(item, "callspec", None), "params", {})
    return item.path, item.originalname, cases.get("backend", cases.get("split_backend"))


def pytest_collection_modifyitems(config, items):
    if config.getoption("--quick"):
        first = {_test_and_backend(item): item for item in reversed(items)}
        kept = {item for item in first.values() if not item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    needs_optimiser = item.nodeid.startswith("tests/api/") or item.get_closest_marker("accuracy")
    as_for_users = needs_optimiser or harness.has_gpu()
    with contextlib.nullcontext() if as_for_users else cpu_compiler.hurried():
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not harness.has_gpu():
        lack = "JAX sees no NVIDIA GPU"
    elif item.get_closest_marker("extension") and extension.failure():
        lack = extension.failure()
    else:
        return
    if item.config.getoption("--require-gpu"):
        pytest.fail(f"--require-gpu was given, but {lack}", pytrace=False)
    pytest.skip(lack)


@pytest.fixture(autouse=True, scope="module")
def bounded_caches():
    """Every program for the CPU takes memory maps, of which a process may have only so many."""
    yield
    if not harness.has_gpu():
        jax.clear_caches()


def _stand_in(name):
    if name == "xla" or harness.has_gpu():
        return contextlib.nullcontext()
    return emulator.cuda_on_cpu() if name == "cuda" else mock_cudnn.cudnn_on_cpu()


@contextlib.contextmanager
def _running_on(name):
    with _stand_in(name), bn.config.override(implementation=name):
        yield name


@pytest.fixture(params=["xla", "cuda", pytest.param("cudnn", marks=pytest.mark.extension)])
def backend(request):
    """Each backend in turn, as the `implementation` setting. Without a GPU, on its stand-in."""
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


@pytest.fixture
def all_backends():
    """Lets `auto` choose among all three backends."""
    with _stand_in("cuda"), _stand_in("cudnn"):
        yield


@pytest.fixture(autouse=True)
def small_norms_and_stems_pay(request, monkeypatch):
    """Most tests are of small stems and small norms, which `fuse` would leave to XLA."""
    if not request.node.get_closest_marker("default_sizes"):
        monkeypatch.setattr(sizes, "objection", lambda *_: None)
        monkeypatch.setattr(sizes, "objection_to_all", lambda *_: None)
        monkeypatch.setattr(sizes, "is_small_stem", lambda *_: False)
        monkeypatch.setattr(sizes, "footprint", lambda *_: None)


@pytest.fixture
def any_layer_pays():
    """Lets the linear kernels and folding take layers that would not gain from them."""
    with bn.config.override(fuse="always"), emulator.limits(shared_bytes=99 << 10):
        yield


@pytest.fixture
def exact_products():
    """A GPU would multiply float32 as TF32."""
    with jax.default_matmul_precision("highest"):
        yield
