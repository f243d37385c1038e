"""A bias just before a norm only moves its mean, if the statistics do not span any of its axes.

So a group or instance norm also takes a vector for each example, such as a time step's.
"""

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
from jax_cudnn_bn._primitives import offset, placement


class Bias(NamedTuple):
    """`value + spread`, and the reshapes from that sum to a norm's x."""

    node: Node
    value: Var
    spread: Spread
    path: Path

    def operand(self, unit: Unit) -> Operand:
        problem, like_x = unit.problem, type_of(unit.tail.start)

        def vector(source: jax.Array) -> jax.Array:
            bias = self.spread.array(source).squeeze(problem.reduced_axes)
            return placement.per_channel(bias, problem, like_x)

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
    found = _all_before(context, unit)
    if not found:
        return
    is_merged = problem.norm.merged_channels > 1
    is_shared = not is_merged and all(_is_shared(problem, each) for each in found)
    if problem.mask_shape is not None:
        unit.notes.append("the bias before it stays, since it also shifts what the mask leaves out")
        return
    if is_merged and problem.norm.replicas.names:
        unit.notes.append("the bias before it stays, since its groups span replicas")
        return
    if not is_shared and max_pool.find(context, unit):
        unit.notes.append("the bias before it stays, since replicas may differ and a pool follows")
        return
    unit.start_at(Path.at(found[-1].value) + found[-1].path, [each.node for each in found])
    unit.before.insert(0, "bias")
    bias, *others = (each.operand(unit) for each in found)
    for other in others:
        bias = bias.combined(jnp.add, other)
    if problem.norm.frozen:
        unit.operands["mean"] = unit.operands["mean"].combined(jnp.subtract, bias)
        return
    unit.operands["offset"] = bias
    if is_shared:
        unit.run = functools.partial(offset.outside, unit.run)
    else:
        unit.problem = problem.replace(has_offset=True)


def _all_before(context: Context, unit: Unit) -> list[Bias]:
    """The nearest first."""
    found, head = [], unit.head
    while source := matching.private_source(context.graph, head):
        bias = find(context.graph, source[0], unit.problem)
        if not bias or not context.is_free(bias.node):
            break
        found.append(bias)
        head = Path.at(bias.value) + bias.path
    return found


def _is_shared(problem: Problem, bias: Bias) -> bool:
    """Whether its type shows that all replicas have the same bias."""
    x, own = type_of(bias.node.result), bias.spread.source.aval
    mesh, invariant = x.sharding.mesh, _compat.varying_axes(x) - _compat.varying_axes(own)
    return all(
        name in invariant or mesh.shape.get(name) == 1 for name in problem.norm.replicas.names
    )
