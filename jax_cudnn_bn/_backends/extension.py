"""Loads the native extension, or remembers why it could not.

Importing this module registers the custom calls, so that a stored program runs after a plain
`import jax_cudnn_bn`. That starts no JAX backend and touches neither the driver nor cuDNN.
"""

import dataclasses
import importlib
import importlib.util
import pathlib
import re
import threading
import warnings
from types import ModuleType

import jax

_NAME = "jax_cudnn_bn._native"
_OLDEST_FFI_VERSION = (0, 3)


@dataclasses.dataclass
class _State:
    module: ModuleType | None = None
    failure: str | None = None
    # Taken for good by the one thread that warns.
    warning: threading.Lock = dataclasses.field(default_factory=threading.Lock)


def failure() -> str | None:
    """Why the extension is not loaded, or None if it is."""
    return _state.failure


def native() -> ModuleType:
    """The extension. `_native.pyi` lists its contents."""
    if _state.module is None:
        raise RuntimeError(_state.failure)
    return _state.module


def absence(platform: str) -> str | None:
    """Why no native backend runs on `platform`. Warns once if a GPU is left unused."""
    if platform != "cuda":
        return f"it runs on NVIDIA GPUs, not on {platform}"
    if _state.failure and _state.warning.acquire(blocking=False):
        message = f"jax_cudnn_bn has only its slower xla backend, because {_state.failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _state.failure


def target_names() -> tuple[str, ...]:
    """The names of all registered custom calls."""
    return tuple(_state.module.targets()) if _state.module else ()


def _import_failure(error: ImportError) -> str:
    if not (isinstance(error, ModuleNotFoundError) and error.name == _NAME):
        return f"its native extension failed to load: {error}"
    package = pathlib.Path(__file__).parents[1]
    if (package.parent / "CMakeLists.txt").exists():
        return (
            f"it was imported from the source tree at {package}, which has no native extension; "
            "run from another folder, or install with `pip install -e .`"
        )
    return (
        "it was installed without its native extension, which is built on Linux (x86-64 or "
        "AArch64) unless JAX_CUDNN_BN_XLA_ONLY is set"
    )


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text() if header.exists() else ""
    numbers = re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)
    return tuple(map(int, numbers)) if len(numbers) == 2 else _OLDEST_FFI_VERSION


def _version_failure(built: tuple[int, int]) -> str | None:
    running = _jaxlib_ffi_version()
    if built[0] == running[0] and built <= running:
        return None
    return (
        f"its native extension was built for XLA FFI {built[0]}.{built[1]}, but this jaxlib has "
        f"{running[0]}.{running[1]}; upgrade JAX, or build the package again"
    )


def _packaged_cudnn() -> list[str]:
    """Where JAX's CUDA plugin looks for cuDNN."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cudnn")
    folders = spec.submodule_search_locations if spec else None
    return [str(pathlib.Path(folder, "lib/libcudnn.so.9")) for folder in folders or ()]


def _load() -> _State:
    try:
        module = importlib.import_module(_NAME)
    except ImportError as error:
        return _State(failure=_import_failure(error))
    # A registration that XLA rejects would stop its whole CUDA backend from starting.
    if mismatch := _version_failure(module.FFI_VERSION):
        return _State(failure=mismatch)
    module.set_cudnn_paths(_packaged_cudnn())
    for name, stages in module.targets().items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")
    return _State(module)


_state = _load()
