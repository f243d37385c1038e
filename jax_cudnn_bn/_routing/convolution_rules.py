"""When another form of a convolution is faster. `benchmarks/layers.py` measures them."""

from typing import Any

import jax.numpy as jnp

# cuDNN's tensor-core kernels write this many channels at a time.
_TILE_CHANNELS = 128
_MOST_NEIGHBOURS = 4


def stem_refusal(x: Any) -> str | None:
    """Why space to depth does not pay for a convolution of few input channels, or None."""
    if x.dtype not in (jnp.float16, jnp.bfloat16):
        return f"space to depth is used only in half precision, not in {x.dtype}"
    return None


def stem_neighbours(width: int, channels: int) -> int:
    """How many positions along a row of the result are computed as one, of more channels."""
    wanted = min(_TILE_CHANNELS // channels, _MOST_NEIGHBOURS)
    return next(n for n in range(max(wanted, 1), 0, -1) if width % n == 0)


def even_padding_pays(x: Any, result: Any) -> bool:
    """It saves one copy of x, or two, for two copies of the result."""
    return all(isinstance(a.size, int) for a in (x, result)) and 0 < 3 * result.size <= x.size


def depth_to_space_pays(x: Any) -> bool:
    return x.dtype in (jnp.float16, jnp.bfloat16)
