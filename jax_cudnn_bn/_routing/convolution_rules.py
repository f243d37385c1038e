"""When another form of a convolution is faster. `benchmarks/layers.py` measures them."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

_HALF = (jnp.float16, jnp.bfloat16)
# cuDNN's tensor-core kernels need about this many output channels to reach their speed.
_FULL_CHANNELS = 256
_MOST_NEIGHBOURS = 4
_MOST_UNROLLED_TAPS = 9


def stem_refusal(x: Any, precision: Any) -> str | None:
    """Why space to depth does not pay for a convolution of few input channels, or None."""
    is_default = precision in (None, (lax.Precision.DEFAULT,) * 2)
    if x.dtype in _HALF or (x.dtype == jnp.float32 and is_default):
        return None
    return f"space to depth needs tensor cores, which {x.dtype} at this precision does not use"


def stem_neighbours(width: int, channels: int, window: int, stride: int) -> int:
    """How many positions along a row of the result are computed as one, of more channels."""
    wanted = min(_FULL_CHANNELS // channels, _MOST_NEIGHBOURS) if window > stride else 1
    return next(n for n in range(max(wanted, 1), 0, -1) if width % n == 0)


def even_padding_pays(x: Any, result: Any) -> bool:
    """It saves one copy of x, or two, for two copies of the result."""
    return all(isinstance(a.size, int) for a in (x, result)) and 0 < 3 * result.size <= x.size


def direct_gradient_pays(x: Any, window: Sequence[int], strides: Sequence[int]) -> bool:
    taps = math.prod(math.ceil(size / stride) for size, stride in zip(window, strides, strict=True))
    return x.dtype in _HALF and taps <= _MOST_UNROLLED_TAPS


def depth_to_space_pays(x: Any) -> bool:
    return x.dtype in _HALF
