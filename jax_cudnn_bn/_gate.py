"""One bit per element that says where a ReLU lets the gradient through.

Behind a residual add, x no longer tells where the ReLU was open. The bits are packed along one
axis, lowest bit first, so that they shard and batch like x on every other axis.
"""

import jax
import jax.numpy as jnp

from jax_cudnn_bn._problem import Activation

BITS_PER_BYTE = 8


def packed_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    size = (shape[axis] + BITS_PER_BYTE - 1) // BITS_PER_BYTE
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_open(value: jax.Array, activation: Activation | None) -> jax.Array:
    """Where the slope of `relu` or `relu6` is 1, given its input or its output."""
    return (value > 0) & (value < 6) if activation == "relu6" else value > 0


def pack(open_: jax.Array, axis: int) -> jax.Array:
    return jnp.packbits(open_, axis=axis, bitorder="little")


def unpack(gate: jax.Array, axis: int, size: int) -> jax.Array:
    return jnp.unpackbits(gate, axis=axis, count=size, bitorder="little").astype(bool)
