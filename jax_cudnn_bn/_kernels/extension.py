"""Loads the native extension, or remembers why it could not.

Importing this module registers the custom calls, so that a stored program runs after a plain
`import jax_cudnn_bn`. That starts no JAX backend and touches neither the driver nor cuDNN.
"""

import dataclasses
import importlib
import importlib.util
import pathlib
import threading
import warnings
from types import ModuleType

import jax

from jax_cudnn_bn import _compat

_NAME = "jax_cudnn_bn._native"


@dataclasses.dataclass
class _State:
    module: ModuleType | None = None
    failure: str | None = None
    warned: set[str] = dataclasses.field(default_factory=set)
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
    if _compat.failure():  # The import has warned.
        return _compat.failure()
    if platform != "cuda":
        return f"it runs on NVIDIA GPUs, not on {platform}"
    if _state.failure:
        warn_once(f"jax_cudnn_bn has only its slower xla backend, because {_state.failure}")
    return _state.failure


def warn_once(message: str) -> None:
    with _state.warning:
        is_new = message not in _state.warned
        _state.warned.add(message)
    if is_new:
        warnings.warn(message, RuntimeWarning, stacklevel=2)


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


def _rejection(module: ModuleType) -> str | None:
    """Offers XLA one handler for the CPU, where a refusal comes at once and does no harm.

    For CUDA it would come later, and stop JAX's whole backend from starting.
    """
    handler = next(iter(module.targets().values()))
    try:
        jax.ffi.register_ffi_target("jax_cudnn_bn_version_check", handler, platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        major, minor = module.FFI_VERSION
        return (
            f"its native extension was built for XLA FFI {major}.{minor}, which JAX "
            f"{jax.__version__} refuses ({error}); build the package again with "
            "--no-build-isolation, or change the version of JAX"
        )
    return None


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
    if rejection := _rejection(module):
        return _State(failure=rejection)
    module.set_cudnn_paths(_packaged_cudnn())
    for name, stages in module.targets().items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")
    return _State(module)


_state = _load()
