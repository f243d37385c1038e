"""Batch norm in plain `jax.numpy`, whose behaviour under transformations ours must match."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import jax_cudnn_bn as bn


def operands(shape=(8, 4, 6, 16), *, lead=(), seed=0):
    """x, scale, bias, residual and a cotangent of y. `lead` is prepended to each shape."""
    rng = np.random.default_rng(seed)
    full, channels = (*lead, *shape), (*lead, shape[-1])
    sizes = [(2, 3, full), (1, 0.5, channels), (0.5, 1, channels), (0, 1, full), (0, 1, full)]
    return tuple(rng.normal(*size).astype(np.float32) for size in sizes)


def plain(x, scale, bias, residual, *, axis_name=None, mask=True, activation="relu", epsilon=1e-5):
    """y, mean and variance, for channels last."""

    def total(array):
        local = jnp.sum(jnp.where(mask, array, 0), tuple(range(x.ndim - 1)))
        return local if axis_name is None else jax.lax.psum(local, axis_name)

    count = total(jnp.ones_like(x))
    mean = total(x) / count
    var = total(jnp.square(x - mean)) / count
    z = (x - mean) * jax.lax.rsqrt(var + epsilon) * scale + bias + residual
    return getattr(jax.nn, activation)(z), mean, var


def ours(x, scale, bias, residual, *, activation="relu", **options):
    y, batch = bn.batch_norm_training(
        x, scale, bias, residual=residual, activation=activation, **options
    )
    return y, batch.mean, batch.var


def over_rows(norm, mesh, check_vma, axes="data", **options):
    rows = P(axes)
    specs = {"in_specs": (rows, P(), P(), rows), "out_specs": (rows, P(), P())}
    return jax.shard_map(norm, mesh=mesh, check_vma=check_vma, **specs, **options)


def loss_of(norm):
    """A loss in which y and both statistics count, with `norm`'s results as auxiliary data."""

    def loss(x, scale, bias, residual, dy):
        y, mean, var = norm(x, scale, bias, residual)
        return jnp.sum(y * dy) + jnp.sum(jnp.sin(mean) * var), (y, mean, var)

    return loss


def step(norm):
    """The four gradients, and `norm`'s results."""
    return jax.grad(loss_of(norm), argnums=(0, 1, 2, 3), has_aux=True)
