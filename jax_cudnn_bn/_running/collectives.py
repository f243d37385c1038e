"""Sums and merged statistics across mapped axes, and across the channels of a group."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cudnn_bn import _compat
from jax_cudnn_bn._ops.call import Replicas
from jax_cudnn_bn._ops.operands import STATS, Arrays, only


def psum(value: jax.Array, replicas: Replicas) -> jax.Array:
    if not replicas.names:
        return value
    return lax.psum(value, replicas.names, axis_index_groups=replicas.groups)


def merge(stats: Arrays, replicas: Replicas, names: Sequence[str] = STATS) -> Arrays:
    """The statistics of all replicas' data, from one all-reduce.

    Summing raw moments would cancel catastrophically, so each replica fills its own row of a
    table, and every replica merges the rows in the same order.
    """
    if not replicas.names:
        return only(stats, *names)
    own = jnp.stack([stats[name] for name in names])
    rows = math.prod(lax.axis_size(name) for name in replicas.names)
    table = jnp.zeros_like(own, shape=(rows, *own.shape))
    table = lax.dynamic_update_index_in_dim(table, own, lax.axis_index(replicas.names), axis=0)
    return dict(zip(names, _pooled(*jnp.unstack(psum(table, replicas), axis=1)), strict=True))


def merge_channels(stats: Arrays, merged: int) -> Arrays:
    """For each channel, the statistics of all the `merged` neighbours that it is among."""
    if merged == 1:
        return stats
    rows = (jnp.moveaxis(_in_groups(stats[name], merged), -1, 0) for name in STATS)
    return {name: _repeated(a, merged) for name, a in zip(STATS, _pooled(*rows), strict=True)}


def sum_channels(values: jax.Array, merged: int) -> jax.Array:
    """Likewise, a sum."""
    return values if merged == 1 else _repeated(_in_groups(values, merged).sum(-1), merged)


def _in_groups(values: jax.Array, merged: int) -> jax.Array:
    *others, channels = values.shape
    spec = jax.typeof(values).sharding.spec
    return _reshaped(values, (*others, channels // merged, merged), jax.P(*spec, None))


def _repeated(values: jax.Array, merged: int) -> jax.Array:
    *others, groups = values.shape
    repeated = lax.broadcast_in_dim(values, (*values.shape, merged), range(values.ndim))
    return _reshaped(repeated, (*others, groups * merged), jax.typeof(values).sharding.spec)


def _reshaped(values: jax.Array, shape: tuple[Any, ...], spec: Any) -> jax.Array:
    sharding = jax.typeof(values).sharding
    target = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    return lax.reshape(values, shape, out_sharding=target)


def _pooled(means: jax.Array, variances: jax.Array, sizes: jax.Array) -> tuple[jax.Array, ...]:
    size = sizes.sum(0)
    weights = sizes / jnp.maximum(size, 1)[None]
    pivot = jnp.take_along_axis(means, sizes.argmax(0)[None], axis=0)
    gaps = jnp.where(sizes > 0, means - pivot, 0)
    offset = (weights * gaps).sum(0)
    var = (weights * (variances + jnp.square(gaps - offset[None]))).sum(0)
    return pivot[0] + offset, var, size


def replica_sum(value: jax.Array, replicas: Replicas) -> jax.Array:
    """`lax.psum` with a result typed like its operand, and so its own transpose.

    `lax.psum` itself fails on a vmap axis that is symbolic, Explicit-sharded, or inside a
    `shard_map` that checks varying axes, and on index groups there.
    """
    return _replica_sum.bind(value, replicas=replicas) if replicas.names else value


def _batch(
    axis_data: Any, operands: Sequence[jax.Array], dims: Sequence[Any], *, replicas: Replicas
) -> tuple[jax.Array, int | None]:
    (value,), (dim,) = operands, dims
    if axis_data.name not in replicas.names:
        return replica_sum(value, replicas), dim
    if dim is None:
        total = value * jnp.asarray(axis_data.size).astype(value.dtype)
    else:
        total = value.sum(dim)
    return replica_sum(total, replicas.without(axis_data.name)), None


def _lower(ctx: mlir.LoweringRuleContext, value: Any, *, replicas: Replicas) -> Any:
    total = functools.partial(psum, replicas=replicas.on(_compat.mesh(ctx)))
    with _compat.untyped_replicas(ctx) as ctx:
        return mlir.lower_fun(total, multiple_results=False)(ctx, value)


_replica_sum = Primitive("batch_norm_replica_sum")
_replica_sum.def_abstract_eval(lambda aval, *, replicas: aval)
ad.deflinear2(_replica_sum, lambda cotangent, _, *, replicas: [replica_sum(cotangent, replicas)])
batching.fancy_primitive_batchers[_replica_sum] = _batch
mlir.register_lowering(_replica_sum, _lower)
