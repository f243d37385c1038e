"""Norms of one width are folded by a few of XLA's kernels, not by two each.

XLA merges operations of one shape if they share an operand. So each variance is made to depend on
the first, by a condition that never holds. A barrier would keep XLA from folding constant weights
while it compiles.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Operand, Unit


def merge(context: Context, units: Iterable[Unit]) -> None:
    firsts: dict[Any, Operand] = {}
    for unit in units:
        if "fold" not in unit.before:
            continue
        own = unit.operands["var"]
        first = firsts.setdefault((unit.problem.stats_shape, *map(type_of, own.sources)), own)
        if first is not own and not context.draft.needs(first.sources, [unit.y, *unit.results]):
            unit.operands["var"] = own.combined(_tied, first)
            context.settle(unit)


def _tied(var: jax.Array, first: jax.Array) -> jax.Array:
    if jax.typeof(var) != jax.typeof(first):
        return var
    return jnp.where(_exceeds_infinity(lax.stop_gradient(first)), 0, var)


@jax.custom_batching.custom_vmap
def _exceeds_infinity(vector: jax.Array) -> jax.Array:
    return vector > jnp.inf


@_exceeds_infinity.def_vmap
def _for_all_examples(_: Any, __: Any, vectors: jax.Array) -> tuple[jax.Array, bool]:
    """One norm's mapped variance must not give the others' layers weights for each example."""
    return jnp.zeros(vectors.shape[1:], bool), False
