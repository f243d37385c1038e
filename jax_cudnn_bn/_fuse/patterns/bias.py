"""A per-channel bias just before a norm only shifts its mean."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var, primitives

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Spread
from jax_cudnn_bn._fuse.patterns import max_pool
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._primitives import norm, shift
from jax_cudnn_bn._spec.operands import Arrays
from jax_cudnn_bn._spec.problem import Problem


class Bias(NamedTuple):
    """`value + spread`, and the reshapes from that sum to a norm's x."""

    node: Node
    value: Var
    spread: Spread
    path: Path

    def vector(self, problem: Problem, source: jax.Array) -> jax.Array:
        bias = self.spread.array(source).squeeze(problem.reduced_axes)
        return jnp.broadcast_to(bias.astype(problem.stats_dtype), problem.stats_shape)


def find(graph: Graph, path: Path, problem: Problem) -> Bias | None:
    """The bias whose sum is the start of a path to x."""
    node = graph.producer(path.start)
    if node is None or node.eqn.primitive is not primitives.add_p:
        return None
    rank = type_of(node.result).ndim
    labels = [path.labels.index(a) if a in path.labels else None for a in range(rank)]
    for value, other in (node.eqn.invars, node.eqn.invars[::-1]):
        spread = matching.spread(graph, other, rank).moved(labels, len(problem.shape))
        is_per_channel = spread and spread.varies_along <= set(problem.stats_axes)
        if isinstance(value, Var) and value.aval == node.result.aval and spread and is_per_channel:
            return Bias(node, value, spread, path)
    return None


def absorb(unit: Unit) -> None:
    problem, call = unit.problem, unit.call
    is_wanted = unit.operation is norm.training or unit.is_left_to_xla
    if not is_wanted or problem.is_shifted or 0 in problem.shape:
        return
    source = matching.private_source(unit.graph, unit.operands["x"])
    found = source and find(unit.graph, source[0], problem)
    if not found:
        return
    node, value, spread, path = found
    is_shared = _is_shared(unit, spread.source)
    if problem.mask_shape is not None:
        unit.notes.append("the bias before it stays, since it also shifts what the mask leaves out")
        return
    if not is_shared and max_pool.find(unit):
        unit.notes.append("the bias before it stays, since replicas may differ and a pool follows")
        return

    def build(arrays: Arrays) -> Arrays:
        bias = found.vector(problem, arrays.pop("addend"))
        arrays["x"] = path.follow(arrays["x"])
        if call.norm.frozen:
            return unit.bind(arrays | {"mean": arrays["mean"] - bias}, call)
        if is_shared:
            return shift.outside(norm.training, arrays, call, bias)
        return unit.bind(arrays | {"shift": bias}, call)

    unit.replace([node, *path.nodes], build, {"x": value, "addend": spread.source})
    unit.before.insert(0, "bias")


def _is_shared(unit: Unit, bias: Atom) -> bool:
    """Whether its type shows that all replicas have the same bias."""
    x = type_of(unit.operands["x"])
    mesh, invariant = x.sharding.mesh, _compat.varying_axes(x) - _compat.varying_axes(bias.aval)
    names = unit.call.norm.replicas.names
    return all(name in invariant or mesh.shape.get(name) == 1 for name in names)
