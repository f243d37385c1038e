"""What XLA makes from the vectors of many norms takes a few launches, not two for each norm.

Those are the folded weights and shifts, a merged layer's vectors in float32, and a group norm's
parameters for each example. XLA merges operations of one shape if they share an operand, so each
vector is made to depend on the first, by a condition that never holds. A barrier would keep XLA
from folding constants while it compiles.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._fuse import carrying
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._ops.operands import only
from jax_cudnn_bn._ops.pointwise import INPUT_NORM, Pointwise

# What one launch makes stays in memory until its last norm has run.
_NEIGHBOURS = 16


def merge(context: Context, units: Iterable[Unit]) -> None:
    firsts: dict[Any, Operand] = {}
    for index, unit in enumerate(units):
        for name in _prepared_by_xla(unit):
            own = unit.operands[name]
            kind = unit.problem.stats_shape, *map(type_of, own.sources)
            first = firsts.setdefault((index // _NEIGHBOURS, kind), own)
            if not context.draft.needs(first.sources, [unit.y, *unit.results]):
                unit.operands[name] = own.combined(_tied, first)
                context.settle(unit)


def _prepared_by_xla(unit: Unit) -> Iterator[str]:
    if "fold" in unit.before:
        yield "var"
    if unit.norm.frozen and isinstance(unit.problem.source, Pointwise):
        for name, vector in only(unit.operands, *carrying.VECTORS, *INPUT_NORM).items():
            if [type_of(source).dtype for source in vector.sources] != [unit.problem.stats_dtype]:
                yield name
    for name in ("scale", "bias") if unit.norm.is_per_example and not unit.is_declined else ():
        sources, channels = unit.operands[name].sources, unit.problem.dims.channels
        if [type_of(source).size for source in sources] == [channels]:
            yield name


def _tied(vector: jax.Array, first: jax.Array) -> jax.Array:
    if jax.typeof(vector) != jax.typeof(first):
        return vector
    return jnp.where(_exceeds_infinity(lax.stop_gradient(first)), 0, vector)


@jax.custom_batching.custom_vmap
def _exceeds_infinity(vector: jax.Array) -> jax.Array:
    return vector > jnp.inf


@_exceeds_infinity.def_vmap
def _for_all_examples(_: Any, __: Any, vectors: jax.Array) -> tuple[jax.Array, bool]:
    """One norm's mapped vector must not make the other norms' results mapped too."""
    return jnp.zeros(vectors.shape[1:], bool), False
