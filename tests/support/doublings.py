"""Ways to double an image whose channels come last, and what only looks like that."""

import jax
import jax.numpy as jnp


def _resized(x, method):
    batch, height, width, channels = x.shape
    return jax.image.resize(x, (batch, 2 * height, 2 * width, channels), method)


def _broadcast(x, places):
    (batch, height, width, channels), sharding = x.shape, jax.typeof(x).sharding
    x = jnp.expand_dims(x, places)
    x = jnp.broadcast_to(x, [2 if axis in places else n for axis, n in enumerate(x.shape)])
    placed = sharding if sharding.mesh.explicit_axes else None
    return x.reshape(batch, 2 * height, 2 * width, channels, out_sharding=placed)


NEAREST = {
    "repeat": lambda x: x.repeat(2, 1).repeat(2, 2),
    "broadcast": lambda x: _broadcast(x, (2, 4)),
    "resize": lambda x: _resized(x, "nearest"),
    "transposed": lambda x: x.swapaxes(1, 3).repeat(2, 2).repeat(2, 3).transpose(0, 2, 3, 1),
    "widened": lambda x: _resized(x.astype(jnp.float32), "nearest").astype(x.dtype),
}
OTHERS = {
    "bilinear": lambda x: _resized(x, "bilinear"),
    "tiled": lambda x: _broadcast(x, (1, 3)),
    "copies side by side": lambda x: _broadcast(x, (3, 4)),
    "one axis": lambda x: x.repeat(4, 1),
    "tripled": lambda x: x.repeat(3, 1).repeat(3, 2),
    "reversed": lambda x: x.repeat(2, 1)[:, :, jnp.arange(2 * x.shape[2])[::-1] // 2],
    "first column": lambda x: x.repeat(2, 1)[:, :, jnp.arange(2 * x.shape[2]) * 0],
}
