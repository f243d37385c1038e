"""When folding a frozen norm into its layer pays. `benchmarks/layers.py` measures the choices."""

from typing import Any, Literal

import jax.numpy as jnp

Kind = Literal["convolution", "depthwise convolution", "transposed convolution", "dense layer"]

_LEAST_BYTES = 4 << 20
# The check of the range makes the host wait for the GPU.
_LEAST_FLOAT16_BYTES = 64 << 20


def refusal(kind: Kind, result: Any, weights: Any, activation: str | None) -> str | None:
    """Folding saves a trip of the layer's result through memory, for one of its weights."""
    if activation not in (None, "relu"):
        return f"{activation} follows, which needs a pass of its own anyway"
    if kind != "convolution":
        return f"XLA runs what follows a {kind} in a pass of its own anyway"
    if not isinstance(result.size, int):
        return "the layer's size is symbolic"
    least = _LEAST_FLOAT16_BYTES if result.dtype == jnp.float16 else _LEAST_BYTES
    if result.size * result.dtype.itemsize < least or result.size < weights.size:
        return "the layer's result is too small for folding to pay"
    return None
