"""Buffers that overlap in part, which a program of the first release can hand a call."""

import ctypes

import jax
import numpy as np
import pytest

from tests.support import emulator, harness
from tests.support.comparison import assert_close
from tests.support.emulator.build import compiled
from tests.support.layer_cases import normal

X, ONES = normal(0, (1, 64, 8, 1)), np.ones(8, np.float32)


def normalise_onto_x(version, **attributes):
    """Calls the handler on the CPU, with y moved onto x."""
    source = harness.ROOT / "tests/support/native/overlap.cc"
    wrap = ctypes.CDLL(str(compiled((source,), (jax.ffi.include_dir(),)))).Overlapping
    wrap.restype, wrap.argtypes = ctypes.c_void_p, (ctypes.c_void_p,)
    name = f"jax_cudnn_bn_cuda_normalise_v{version}"
    handler = jax.ffi.pycapsule(wrap(emulator.handlers()[name]))
    jax.ffi.register_ffi_target(f"overlapping_{name}", handler)
    call = jax.ffi.ffi_call(f"overlapping_{name}", jax.ShapeDtypeStruct(X.shape, X.dtype))
    attributes |= {"epsilon": np.float32(0), "activation": "none", "optional": ""}
    with jax.default_device(jax.devices("cpu")[0]):
        return np.asarray(call(X, 2 * ONES, ONES, ONES, ONES, **attributes))


def test_the_first_version_separates_them():
    assert_close(normalise_onto_x(1), 2 * X - 1)


def test_later_versions_refuse_them():
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="y overlaps x"):
        normalise_onto_x(2, parameter=np.float32(0))
