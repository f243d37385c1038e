"""The running statistics of many norms are updated by one of XLA's kernels, not by one each.

XLA merges elementwise operations of one shape if they share an operand. So each batch statistic is
multiplied by the same vector of ones, which a barrier hides from the simplifier.
"""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import draft
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Result, Unit

# The ones take a launch themselves.
_LEAST_STATISTICS = 4


def merge(context: Context, units: Iterable[Unit]) -> None:
    alike: dict[Any, list[tuple[Unit, Var]]] = collections.defaultdict(list)
    for unit in units:
        for value, result in () if unit.is_declined else unit.results.items():
            if result.name in ("mean", "var") and _is_blended(context, value):
                alike[unit.problem.stats_shape, unit.problem.stats_dtype].append((unit, value))
    for like, statistics in alike.items():
        if len(statistics) < _LEAST_STATISTICS:
            continue
        first, ones = statistics[0][0], Var(jax.core.ShapedArray(*like))
        first.beside.append(
            draft.definition(first.place, [], [ones], functools.partial(_hidden_ones, *like))
        )
        for unit, value in statistics:
            name, make, _ = unit.results[value]
            unit.results[value] = Result(name, functools.partial(_times, make), (ones,))


def _is_blended(context: Context, value: Var) -> bool:
    """Whether XLA can fuse a product into all its readers."""
    readers = context.graph.readers(value)
    return (
        bool(readers)
        and context.is_free(*readers)
        and not any(_compat.bodies(n.eqn) for n in readers)
    )


def _hidden_ones(shape: tuple[int, ...], dtype: Any) -> list[jax.Array]:
    return [lax.optimization_barrier(jnp.ones(shape, dtype))]


def _times(make: Any, statistic: jax.Array, ones: jax.Array) -> jax.Array:
    return make(statistic * ones)
