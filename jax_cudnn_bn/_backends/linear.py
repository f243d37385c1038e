"""The linear layer before a norm, in plain JAX. With `xla`, it specifies the linear kernels."""

import jax
import jax.numpy as jnp
from jax import lax


def project(axis: int, x: jax.Array, weights: jax.Array) -> jax.Array:
    """What the norm is applied to. `axis` holds x's inputs, and then the result's channels."""
    rows = jnp.moveaxis(x, axis, -1)
    contraction = ((x.ndim - 1,), (0,)), ((), ())
    return jnp.moveaxis(lax.dot_general(rows, weights, contraction, "highest"), -1, axis)


def convolve(axis: int, x: jax.Array, weights: jax.Array) -> jax.Array:
    """The same in half precision, on cuDNN. For a dot's weight gradient, XLA may copy its input."""
    spatial = x.ndim - 2
    if not 1 <= spatial <= 3:
        return project(axis, x, weights)
    layout = (0, x.ndim - 1, *range(1, x.ndim - 1))
    layouts = lax.ConvDimensionNumbers(layout, (x.ndim - 1, spatial, *range(spatial)), layout)
    rows, window = jnp.moveaxis(x, axis, -1), lax.expand_dims(weights, range(spatial))
    result = lax.conv_general_dilated(rows, window, (1,) * spatial, "VALID", None, None, layouts)
    return jnp.moveaxis(result, -1, axis)
