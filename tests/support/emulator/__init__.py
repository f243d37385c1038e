"""Runs the `cuda` backend's real kernels, planner and FFI handlers on the CPU.

The sources are compiled with two headers swapped for the ones in this folder. That checks
indexing, barriers and arithmetic without a GPU. It cannot check PTX or memory ordering.
"""

import contextlib
import ctypes
import functools
import pathlib

import jax

from jax_cudnn_bn._kernels import cards
from tests.support import harness
from tests.support.emulator.build import CC, LINEAR_PLANNER, PLANNER, compiled

_HERE = pathlib.Path(__file__).parent
_FAMILIES = ("depthwise", "linear", "maximum", "pool", "projection", "stem", "streaming", "weights")
_SOURCES = (
    *sorted(CC.glob("cuda/*/*.cu")),
    *PLANNER,
    *LINEAR_PLANNER,
    *sorted(CC.glob("cuda/depthwise/*.cc")),
    CC / "cuda/projection/plan.cc",
    CC / "cuda/stem/tiling.cc",
    *(CC / f"ffi/{family}_handlers.cc" for family in _FAMILIES),
    CC / "ffi/buffers.cc",
    CC / "ffi/separation.cc",
    *sorted(CC.glob("ffi/cuda_*.cc")),
    _HERE / "grid.cc",
    _HERE / "library.cc",
)


@functools.cache
def _library():
    library = ctypes.CDLL(str(compiled(_SOURCES, includes=(_HERE, jax.ffi.include_dir()))))
    library.TargetName.restype = library.TakeLaunches.restype = ctypes.c_char_p
    library.TargetHandler.restype = ctypes.c_void_p
    return library


def handlers():
    """The address of each custom call's handler."""
    library = _library()
    indices = range(library.TargetCount())
    return {library.TargetName(i).decode(): library.TargetHandler(i) for i in indices}


@functools.cache
def register():
    """Registers the backend's custom calls for the CPU platform."""
    for name, handler in handlers().items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return _library()


@contextlib.contextmanager
def cuda_on_cpu():
    """Makes the `cuda` backend accept the CPU platform, on all threads."""
    register()
    on_other_platforms = cards.absence

    def absence(target):
        return None if target.platform == "cpu" else on_other_platforms(target)

    with harness.with_absence(cards, absence):
        yield


@contextlib.contextmanager
def limits(**values):
    """Emulates a GPU with other values for the limits in `library.cc`."""
    library = register()
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            variable = ctypes.c_int.in_dll(library, name)
            stack.callback(setattr, variable, "value", variable.value)
            variable.value = value
        yield


@contextlib.contextmanager
def device(**values):
    """Runs on the CPU, under `limits`.

    Yields a function that returns, for each launch so far, the names of the mechanisms it used.
    """
    library = register()
    library.TakeLaunches()
    with limits(**values), jax.default_device(jax.devices("cpu")[0]):
        yield lambda: [set(line.split()) for line in library.TakeLaunches().decode().splitlines()]
