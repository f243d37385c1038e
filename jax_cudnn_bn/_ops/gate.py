"""One bit per element that says where a ReLU lets the gradient through.

Behind a residual add, x no longer tells where the ReLU was open. The bits are packed along one
axis, lowest bit first, so that they shard and batch like x on every other axis.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BITS_PER_BYTE = 8


def packed_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    size = (shape[axis] + BITS_PER_BYTE - 1) // BITS_PER_BYTE
    return (*shape[:axis], size, *shape[axis + 1 :])


# `jnp.packbits` and `jnp.unpackbits` miscount an axis of symbolic size.
def pack(open_: jax.Array, axis: int) -> jax.Array:
    shape = packed_shape(open_.shape, axis)
    bits = _resized(open_.astype(jnp.uint8), axis, shape[axis] * BITS_PER_BYTE)
    bits = bits.reshape(*shape[: axis + 1], BITS_PER_BYTE, *shape[axis + 1 :])
    return (bits << _positions(bits.ndim, axis + 1)).sum(axis + 1, dtype=jnp.uint8)


def unpack(gate: jax.Array, axis: int, size: int) -> jax.Array:
    bits = jnp.expand_dims(gate, axis + 1) >> _positions(gate.ndim + 1, axis + 1)
    return (_resized(lax.collapse(bits, axis, axis + 2), axis, size) & 1) == 1


def _positions(rank: int, axis: int) -> jax.Array:
    shape = [BITS_PER_BYTE if other == axis else 1 for other in range(rank)]
    return lax.broadcasted_iota(jnp.uint8, shape, axis)


def _resized(bits: jax.Array, axis: int, size: int) -> jax.Array:
    """Padded with zeros, or cut."""
    if size == bits.shape[axis]:
        return bits
    change = [(0, size - old if other == axis else 0, 0) for other, old in enumerate(bits.shape)]
    return lax.pad(bits, np.uint8(0), change)
