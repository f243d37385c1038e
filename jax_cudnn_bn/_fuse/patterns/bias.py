"""A per-channel bias just before a norm only moves its mean."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Context, Spread
from jax_cudnn_bn._fuse.patterns import max_pool
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._primitives import offset


class Bias(NamedTuple):
    """`value + spread`, and the reshapes from that sum to a norm's x."""

    node: Node
    value: Var
    spread: Spread
    path: Path

    def operand(self, problem: Problem) -> Operand:
        def vector(source: jax.Array) -> jax.Array:
            bias = self.spread.array(source).squeeze(problem.reduced_axes)
            return jnp.broadcast_to(bias.astype(problem.stats_dtype), problem.stats_shape)

        return Operand((self.spread.source,), vector)


def find(graph: Graph, path: Path, problem: Problem) -> Bias | None:
    """The bias whose sum is the start of a path to x."""
    node = graph.producer(path.start)
    if node is None or node.eqn.primitive is not primitives.add_p:
        return None
    rank = type_of(node.result).ndim
    labels = views.inverted(path.labels, rank)
    for value, other in (node.eqn.invars, node.eqn.invars[::-1]):
        spread = matching.spread(graph, other, rank).moved(labels, len(problem.shape))
        is_per_channel = spread and spread.varies_along <= set(problem.stats_axes)
        if isinstance(value, Var) and value.aval == node.result.aval and spread and is_per_channel:
            return Bias(node, value, spread, path)
    return None


def absorb(context: Context, unit: Unit) -> None:
    problem = unit.problem
    if (
        not (unit.is_training or unit.is_left_to_xla)
        or problem.has_offset
        or problem.source
        or 0 in problem.shape
    ):
        return
    source = matching.private_source(context.graph, unit.head)
    found = source and find(context.graph, source[0], problem)
    if not found or not context.is_free(found.node):
        return
    is_shared = _is_shared(problem, found)
    if problem.mask_shape is not None:
        unit.notes.append("the bias before it stays, since it also shifts what the mask leaves out")
        return
    if not is_shared and max_pool.find(context, unit):
        unit.notes.append("the bias before it stays, since replicas may differ and a pool follows")
        return
    unit.start_at(Path.at(found.value) + found.path, [found.node])
    unit.before.insert(0, "bias")
    bias = found.operand(problem)
    if problem.norm.frozen:
        unit.operands["mean"] = unit.operands["mean"].combined(jnp.subtract, bias)
        return
    unit.operands["offset"] = bias
    if is_shared:
        unit.run = functools.partial(offset.outside, unit.run)
    else:
        unit.problem = problem.replace(has_offset=True)


def _is_shared(problem: Problem, bias: Bias) -> bool:
    """Whether its type shows that all replicas have the same bias."""
    x, own = type_of(bias.node.result), bias.spread.source.aval
    mesh, invariant = x.sharding.mesh, _compat.varying_axes(x) - _compat.varying_axes(own)
    return all(
        name in invariant or mesh.shape.get(name) == 1 for name in problem.norm.replicas.names
    )
