"""A max pool whose gradient needs a byte for each window, rather than its input."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._backends import xla_pool
from jax_cudnn_bn._primitives.tangents import by_pullback
from jax_cudnn_bn._spec.windows import Windows


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def max_pool(windows: Windows, x: jax.Array) -> jax.Array:
    """XLA's own, with the faster gradient."""
    geometry = [(w.size, w.stride, w.padding) if w else (1, 1, (0, 0)) for w in windows]
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *zip(*geometry, strict=True))


@max_pool.defjvp
def _max_pool_jvp(windows: Windows, operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x,), pooled = operands, max_pool(windows, *operands)
    _, position = xla_pool.select(windows, lax.stop_gradient(x), jnp.ones((), x.dtype))
    pullback = functools.partial(xla_pool.scatter, windows)
    return pooled, by_pullback(pullback, position, tangents[0], pooled)
