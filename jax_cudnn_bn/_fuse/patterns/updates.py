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
from jax_cudnn_bn._fuse.graph import Graph, type_of
from jax_cudnn_bn._fuse.unit import Unit, is_norm
from jax_cudnn_bn._spec.operands import only

# The ones take a launch themselves.
_LEAST_STATISTICS = 4


def merge(graph: Graph, units: Iterable[Unit]) -> None:
    alike: dict[Any, list[Var]] = collections.defaultdict(list)
    for unit in units:
        for value in only(unit.results, "mean", "var").values():
            if _is_blended(graph, value):
                alike[type_of(value).shape, type_of(value).dtype].append(value)
    for (shape, dtype), values in alike.items():
        if len(values) < _LEAST_STATISTICS:
            continue
        first = min(values, key=graph.rank_of)
        ones = graph.insert_after(first, functools.partial(_hidden_ones, shape, dtype), [])
        for value in values:
            readers = graph.readers(value)
            latest = max(value, ones, key=graph.rank_of)
            graph.redirect(value, graph.insert_after(latest, jnp.multiply, [value, ones]), readers)


def _is_blended(graph: Graph, value: Var) -> bool:
    """Whether XLA can fuse a product into all its readers."""
    eqns = [node.eqn for node in graph.readers(value)]
    return bool(eqns) and not any(is_norm(eqn) or list(_compat.bodies(eqn)) for eqn in eqns)


def _hidden_ones(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return lax.optimization_barrier(jnp.ones(shape, dtype))
