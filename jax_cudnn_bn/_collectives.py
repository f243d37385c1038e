"""Sums and merged statistics across mapped axes."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_cudnn_bn import _compat
from jax_cudnn_bn._backends.interface import Stats

IndexGroups = tuple[tuple[int, ...], ...] | None


class Replicas(NamedTuple):
    """The members of some named axes, all together or in groups."""

    names: tuple[Hashable, ...] = ()
    groups: IndexGroups = None

    def resolved(self) -> "Replicas":
        """Without the axes that need no communication. Only for lowering, where all are bound."""
        if self.groups is not None:
            return self if max(map(len, self.groups)) > 1 else Replicas()
        return Replicas(tuple(name for name in self.names if lax.axis_size(name) != 1))

    def without(self, name: Hashable) -> "Replicas":
        """What is left once a vmap has reduced over its own axis."""
        if self.groups is not None:
            raise NotImplementedError(
                f"axis_index_groups={self.groups} cannot split the vmap axis {name!r}. Reshape "
                "the batch into groups and nest two vmaps, naming only the inner one."
            )
        return Replicas(tuple(other for other in self.names if other != name))

    def psum(self, value: jax.Array) -> jax.Array:
        return lax.psum(value, self.names, axis_index_groups=self.groups) if self.names else value


def merge(stats: Stats, replicas: Replicas) -> Stats:
    """The statistics of all replicas' data, from one all-reduce.

    Summing raw moments would cancel catastrophically, so each replica fills its own row of a
    table, and every replica merges the rows in the same order.
    """
    if not replicas.names:
        return stats
    own = jnp.stack(stats)
    rows = math.prod(lax.axis_size(name) for name in replicas.names)
    table = jnp.zeros_like(own, shape=(rows, *own.shape))
    table = lax.dynamic_update_index_in_dim(table, own, lax.axis_index(replicas.names), axis=0)
    means, variances, sizes = jnp.unstack(replicas.psum(table), axis=1)
    size = sizes.sum(0)
    weights = sizes / jnp.maximum(size, 1)[None]
    pivot = jnp.take_along_axis(means, sizes.argmax(0)[None], axis=0)
    gaps = jnp.where(sizes > 0, means - pivot, 0)
    offset = (weights * gaps).sum(0)
    var = (weights * (variances + jnp.square(gaps - offset[None]))).sum(0)
    return Stats(pivot[0] + offset, var, size)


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
    with _compat.untyped_replicas(ctx) as ctx:
        return mlir.lower_fun(replicas.resolved().psum, multiple_results=False)(ctx, value)


_replica_sum = Primitive("batch_norm_replica_sum")
_replica_sum.def_abstract_eval(lambda aval, *, replicas: aval)
ad.deflinear2(_replica_sum, lambda cotangent, _, *, replicas: [replica_sum(cotangent, replicas)])
batching.fancy_primitive_batchers[_replica_sum] = _batch
mlir.register_lowering(_replica_sum, _lower)
