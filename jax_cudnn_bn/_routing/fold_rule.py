"""When folding a frozen norm into its layer pays. `benchmarks/layers.py` measures the choices."""

from typing import Any

import jax.numpy as jnp

_LEAST_BYTES = 4 << 20
# A convolution with an epilogue takes the host longer to launch.
_LEAST_EPILOGUE_BYTES = 16 << 20
# The check of the range makes the host wait for the GPU.
_LEAST_FLOAT16_BYTES = 128 << 20


def refusal(result: Any, weights: Any, activation: str | None) -> str | None:
    """Folding saves trips of the layer's result through memory, for one of its weights."""
    if not isinstance(result.size, int):
        return "the layer's size is symbolic"
    is_float16 = result.dtype == jnp.float16
    least = _LEAST_FLOAT16_BYTES if is_float16 else _LEAST_BYTES
    if result.size * result.dtype.itemsize < least or result.size < weights.size:
        return "the layer's result is too small for folding to pay"
    if is_float16 and activation not in (None, "relu"):
        return f"in float16, folding before {activation} does not pay"
    return None


def wants_epilogue(size: int, dtype: Any, activation: str | None) -> bool:
    """Whether XLA should hand the shift to cuDNN. That only slows a layer that a pass follows."""
    return activation in (None, "relu") and size * dtype.itemsize >= _LEAST_EPILOGUE_BYTES
