"""A handler refuses buffers that overlap in part, which a stored program can still hand it."""

import ctypes

import jax
import numpy as np
import pytest

from tests import emulator, harness, mock_cudnn
from tests.emulator.build import compiled

VECTORS = [np.ones(8, np.float32)] * 4
CALLS = {
    "cuda_normalise_v1": (
        (1, 64, 8, 1),
        {"epsilon": np.float32(0), "activation": "none", "optional": ""},
    ),
    "cudnn_inference_v1": ((64, 8, 1), {"epsilon": np.float64(0)}),
}


def overlapping(target):
    """Registers the target's handler for the CPU under a new name, with y moved onto x."""
    name = f"jax_cudnn_bn_{target}"
    handlers = emulator.handlers() if target.startswith("cuda_") else mock_cudnn.handlers()
    library = compiled((harness.ROOT / "tests/native/overlap.cc",), (jax.ffi.include_dir(),))
    wrap = ctypes.CDLL(str(library)).Overlapping
    wrap.restype, wrap.argtypes = ctypes.c_void_p, (ctypes.c_void_p,)
    jax.ffi.register_ffi_target(f"overlapping_{name}", jax.ffi.pycapsule(wrap(handlers[name])))
    return f"overlapping_{name}"


def update_in_place(name, target, device):
    shape, attributes = CALLS[target]

    def function(b):
        call = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(shape, np.float32))
        y = call(b[:64].reshape(shape), *VECTORS, **attributes)
        return jax.lax.dynamic_update_slice(b, y.reshape(64, 8), (32, 0))

    b = jax.numpy.ones((96, 8), device=device)
    return jax.jit(function, donate_argnums=0).lower(b).compile(), b


@pytest.mark.extension
@pytest.mark.parametrize("target", CALLS)
def test_a_partial_overlap_is_refused(target):
    runs = [update_in_place(overlapping(target), target, jax.devices("cpu")[0])]
    if harness.has_gpu():
        program, b = update_in_place(f"jax_cudnn_bn_{target}", target, jax.devices()[0])
        # Whether XLA itself hands over slices depends on its version.
        runs += [(program, b)] * ("dynamic_slice_fusion" in program.as_text())
    for program, b in runs:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="y overlaps x"):
            program(b).block_until_ready()
