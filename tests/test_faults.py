"""A broken installation or machine gives a clear error or a right fallback, and work goes on."""

import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_bn as bn
from jax_cudnn_bn._backends import extension
from tests import harness, mock_cudnn
from tests.cases import Case

X = jax.ShapeDtypeStruct((8, 4, 4, 16), jnp.float32)
CASE = Case(X.shape, activation="relu")


@pytest.fixture
def reload_extension(monkeypatch):
    """Loads the extension anew, and returns the names that it registered."""

    def reload():
        registered = []
        monkeypatch.setattr(
            jax.ffi, "register_ffi_target", lambda n, *_, **__: registered.append(n)
        )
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


@pytest.mark.parametrize(("major", "minor"), [(0, 2), (1, 0)])
def test_a_jaxlib_with_other_ffi_headers_gets_no_handler(
    reload_extension, monkeypatch, tmp_path, major, minor
):
    header = tmp_path / "xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text(f"#define XLA_FFI_API_MAJOR {major}\n#define XLA_FFI_API_MINOR {minor}\n")
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    assert reload_extension() == []
    assert_falls_back_with_one_warning(f"this jaxlib has {major}.{minor}")


def test_a_driver_or_card_that_is_too_old(monkeypatch):
    monkeypatch.setattr(extension.native(), "cuda_unavailable", lambda: "the driver is too old")
    assert "the driver is too old" in bn.explain(X, platform="cuda", implementation="cuda").error
    assert bn.explain(X, platform="cuda").backends == {"xla"}


def test_without_cudnn_a_named_mode_falls_back_to_the_kernels(monkeypatch):
    def missing():
        raise RuntimeError("cuDNN was not found")

    monkeypatch.setattr(extension.native(), "cudnn_version", missing)
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices())
    assert "cuDNN was not found" in bn.explain(X, platform="cuda", implementation="cudnn").error
    assert bn.explain(X, platform="cuda", mode="persistent").backends == {"cuda"}


_LOAD_CUDNN = """
import os, sys
from jax_cudnn_bn._backends import extension
native = extension.native()
for version in ["", "91002", "100100", "91200"]:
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
    assert old.startswith("cuDNN 9.10 is not supported")
    assert new.startswith("cuDNN 10.1 is not supported")
    assert usable == "91200"


@pytest.mark.gpu
def test_running_out_of_memory():
    @jax.jit
    def too_large(row):
        return bn.batch_norm_training(jnp.broadcast_to(row, (2**27, 2**11)))[0][0]

    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"(?i)memory|exhausted"):
        too_large(np.ones(2**11, np.float32)).block_until_ready()
    CASE.check("cuda")
