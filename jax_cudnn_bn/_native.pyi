FFI_VERSION: tuple[int, int]
"""The version of XLA's FFI headers that the extension was built with."""

def targets() -> dict[str, dict[str, object]]:
    """Each custom call's name, with a capsule for each of its stages."""

def cuda_unavailable() -> str | None:
    """Why the driver or card cannot run the kernels. None if they can, or there is no GPU."""

def set_cudnn_paths(paths: list[str]) -> None:
    """Names the files to try if the process has not loaded cuDNN by the time it is needed."""

def cudnn_version() -> int:
    """Loads cuDNN and returns its version, such as 91900 for 9.19.0.

    Raises:
      RuntimeError: it is missing, or its version is unsupported.
    """
