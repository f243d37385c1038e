FFI_VERSION: tuple[int, int]
"""The version of XLA's FFI headers that the extension was built with."""

CUDA_VERSION: int
"""The toolkit that built the kernels, such as 12090 for 12.9."""

def targets() -> dict[str, dict[str, object]]:
    """Each custom call's name, with a capsule for each of its stages."""

def try_kernels(ordinal: int) -> tuple[str | None, bool]:
    """Loads kernels onto a GPU. Returns why that failed or None, and whether MPS shares the GPU."""

def driver_version() -> int:
    """The newest CUDA that the driver supports, counted like `CUDA_VERSION`; 0 if there is none."""

def set_cudnn_paths(paths: list[str]) -> None:
    """Names the files to try if the process has not loaded cuDNN by the time it is needed."""

def cudnn_version() -> int:
    """Loads cuDNN and returns its version, such as 91900 for 9.19.0.

    Raises:
      RuntimeError: it is missing, or its version is unsupported.
    """
