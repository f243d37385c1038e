"""A broken installation or machine gives a clear error or a right fallback, and work goes on."""

import ctypes
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn._kernels import cards, extension
from tests.support import harness, mock_cudnn
from tests.support.cases import Case
from tests.support.emulator.build import compiled

X = jax.ShapeDtypeStruct((8, 4, 4, 16), jnp.float32)
CASE = Case(X.shape, activation="relu")


@pytest.fixture
def reload_extension(monkeypatch):
    """Loads the extension anew, and returns the names that it registered for CUDA."""

    def reload():
        registered, register = [], jax.ffi.register_ffi_target

        def record(name, stages, platform):
            return (
                registered.append(name) if platform == "CUDA" else register(name, stages, platform)
            )

        monkeypatch.setattr(jax.ffi, "register_ffi_target", record)
        monkeypatch.setattr(extension, "_state", extension._load())
        jax.clear_caches()
        return registered

    yield reload
    jax.clear_caches()


def assert_falls_back_with_one_warning(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert bn.explain(X, platform="cpu").backends == {"xla"}
        assert not caught
        assert harness.launches(harness.lowered_for_cuda(bn.batch_norm_training, X)) == {}
        for name in ("cuda", "cudnn"):
            refusal = pytest.raises(bn.UnsupportedError, match=reason)
            with bn.config.override(implementation=name), refusal:
                harness.lowered_for_cuda(bn.batch_norm_training, X)
        CASE.check("xla")
    (warning,) = (w for w in caught if "jax_cudnn_bn" in str(w.message))
    assert reason in str(warning.message)


def test_a_missing_extension(reload_extension, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_cudnn_bn._native", None)
    assert reload_extension() == []
    assert_falls_back_with_one_warning("native extension")


def test_an_extension_that_fails_to_load_keeps_the_cause(reload_extension, monkeypatch):
    def find_spec(name, *_):
        if name == "jax_cudnn_bn._native":
            raise ImportError("version `GLIBCXX_9.9' not found")

    monkeypatch.delitem(sys.modules, "jax_cudnn_bn._native")
    finder = types.SimpleNamespace(find_spec=find_spec)
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    assert reload_extension() == []
    assert_falls_back_with_one_warning("GLIBCXX_9.9")


@pytest.mark.parametrize("version", [(0, 0), (0, 99), (1, 0)])
def test_a_jaxlib_that_refuses_our_ffi_version_gets_no_handler(
    reload_extension, monkeypatch, version
):
    library = compiled(
        (harness.ROOT / "tests/support/native/ffi_version.cc",), (jax.ffi.include_dir(),)
    )
    handler_of_version = ctypes.CDLL(str(library)).HandlerOfVersion
    handler_of_version.restype = ctypes.c_void_p
    stages = {"execute": jax.ffi.pycapsule(handler_of_version(*version))}
    native = types.SimpleNamespace(FFI_VERSION=version, targets=lambda: {"any": stages})
    monkeypatch.setitem(sys.modules, "jax_cudnn_bn._native", native)
    assert reload_extension() == []
    assert_falls_back_with_one_warning("built for XLA FFI {}.{}, which JAX".format(*version))


def test_loading_again_registers_every_call(reload_extension):
    assert reload_extension() == list(extension.native().targets())


def test_without_cudnn_a_named_mode_falls_back_to_the_kernels(monkeypatch):
    def missing():
        raise RuntimeError("cuDNN was not found")

    monkeypatch.setattr(extension.native(), "cudnn_version", missing)
    monkeypatch.setattr(cards, "of", lambda target: jax.devices())
    monkeypatch.setattr(cards, "fault", lambda target: None)
    assert "cuDNN was not found" in bn.explain(X, platform="cuda", implementation="cudnn").error
    assert bn.explain(X, platform="cuda", mode="persistent").backends == {"cuda"}


_LOAD_CUDNN = """
import os, sys
from jax_cudnn_bn._kernels import extension
native = extension.native()
for version in ["", "90701", "100100", "90800"]:
    os.environ["MOCK_CUDNN_VERSION"] = version
    native.set_cudnn_paths([sys.argv[1]] if version else [])
    try:
        print(native.cudnn_version())
    except RuntimeError as error:
        print(error)
"""


def test_the_loader_reports_an_unusable_cudnn_and_accepts_a_later_one(tmp_path):
    (tmp_path / "libcudnn.so.9").write_text("This hides any cuDNN that the system has.")
    process = harness.start_python(
        "-c", _LOAD_CUDNN, mock_cudnn.library(), LD_LIBRARY_PATH=str(tmp_path)
    )
    missing, old, new, usable = harness.output_of(process).splitlines()
    assert missing.startswith("cuDNN was not found")
    assert old.startswith("cuDNN 9.7 is not supported")
    assert new.startswith("cuDNN 10.1 is not supported")
    assert usable == "90800"


@pytest.mark.gpu
def test_running_out_of_memory():
    @jax.jit
    def too_large(row):
        return bn.batch_norm_training(jnp.broadcast_to(row, (2**27, 2**11)))[0][0]

    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"(?i)memory|exhausted"):
        too_large(np.ones(2**11, np.float32)).block_until_ready()
    CASE.check("cuda")
