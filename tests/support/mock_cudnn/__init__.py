"""Runs the `cudnn` backend without a GPU: the extension's real handlers, on a stand-in for cuDNN.

That checks layouts, buffers and attributes. It says nothing about cuDNN's own arithmetic.
"""

import contextlib
import ctypes
import functools
import pathlib

import jax
import pytest

from jax_cudnn_bn._kernels import cudnn, extension
from tests.support import harness
from tests.support.emulator.build import compiled

_HERE = pathlib.Path(__file__).parent
_MOCK_VERSION = 99999


def library():
    return compiled((_HERE / "cudnn.cc", _HERE / "on_host.cc"), includes=(jax.ffi.include_dir(),))


@functools.cache
def handlers():
    """The address of each custom call's handler, made fit for the CPU platform."""
    native = extension.native()
    native.set_cudnn_paths([str(library())])
    on_host = ctypes.CDLL(str(library())).OnHost
    on_host.restype, on_host.argtypes = ctypes.c_void_p, (ctypes.c_size_t, ctypes.c_void_p)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address_of = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    targets = {n: s for n, s in native.targets().items() if n.startswith("jax_cudnn_bn_cudnn_")}
    return {
        name: on_host(slot, address_of(stages["execute"], None))
        for slot, (name, stages) in enumerate(targets.items())
    }


@functools.cache
def _register():
    for name, handler in handlers().items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")


@contextlib.contextmanager
def cudnn_on_cpu():
    """Makes the `cudnn` backend accept the CPU platform, on all threads."""
    _register()
    if extension.native().cudnn_version() != _MOCK_VERSION:
        pytest.skip("this process has the real cuDNN loaded, but no GPU to run it on")
    on_other_platforms = cudnn.absence

    def absence(target):
        is_host = target.platform == "cpu"
        return on_other_platforms(target._replace(platform="cuda") if is_host else target)

    with harness.with_absence(cudnn, absence):
        yield
