"""The linear layer before a norm, in plain JAX. With `xla`, it specifies the linear kernels."""

import jax
import jax.numpy as jnp
from jax import lax


def project(axis: int, x: jax.Array, weights: jax.Array) -> jax.Array:
    """What the norm is applied to. `axis` holds x's inputs, and then the result's channels."""
    rows = jnp.moveaxis(x, axis, -1)
    contraction = ((x.ndim - 1,), (0,)), ((), ())
    return jnp.moveaxis(lax.dot_general(rows, weights, contraction, "highest"), -1, axis)


def gradients(
    axis: int, x: jax.Array, weights: jax.Array, cotangent: jax.Array
) -> dict[str, jax.Array]:
    dx, dweights = jax.vjp(lambda *operands: project(axis, *operands), x, weights)[1](cotangent)
    return {"dx": dx, "dweights": dweights}
