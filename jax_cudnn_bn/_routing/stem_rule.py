"""Whether space to depth speeds up a strided convolution of few input channels."""

from typing import Any

import jax.numpy as jnp


def refusal(x: Any, weights: Any, params: dict[str, Any]) -> str | None:
    """Why the convolution stays as it is, or None."""
    if x.dtype not in (jnp.float16, jnp.bfloat16):
        return f"space to depth pays only in half precision, not in {x.dtype}"
    return None
