"""An activation just before a norm moves into the call, with the bias before that."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_cudnn_bn._fuse import deciding, draft, matching
from jax_cudnn_bn._fuse.graph import Graph, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import activation, bias
from jax_cudnn_bn._fuse.patterns.activation import Function
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.activated import Activated
from jax_cudnn_bn._ops.operands import only


def absorb(context: Context, unit: Unit) -> None:
    graph, problem = context.graph, unit.problem
    if unit.head is None or unit.norm.frozen or problem.source:
        return
    path = matching.upstream(graph, unit.head.start) + unit.head
    found = activation.find_before(graph, path.start)
    if not found or not found.activation or not context.is_free(*found.nodes):
        return
    if problem.has_offset or problem.layer or not _is_private(graph, unit):
        return _widen(unit, found)
    problem = problem.replace(source=Activated(found.activation))
    measured = (unit.measurement or unit).problem
    if measured.norm.replicas.names:
        reason: str | None = "the kernels take it only without an axis_name"
    else:
        reason = deciding.refusal(unit, problem.replace(mask_shape=measured.mask_shape))
    if reason:
        unit.notes.append(f"the activation before it stays: {reason}")
        return _widen(unit, found)

    # The activation keeps the shape, so the reshapes after it hold for its input too.
    head = Path.at(found.path.end) + path
    added = bias.find(graph, head, problem)
    if added and context.is_free(added.node):
        unit.start_at(Path.at(added.value) + head, [added.node, *found.nodes])
        unit.operands["input_bias"] = added.operand(unit)
        unit.take_source(problem, "bias", found.activation.name)
    else:
        unit.start_at(head, found.nodes)
        zeros = Operand((), lambda: jnp.zeros(problem.stats_shape, problem.stats_dtype))
        unit.operands["input_bias"] = zeros
        unit.take_source(problem, found.activation.name)
    if unit.measurement:
        operands = only(unit.operands, "x", "input_bias")
        unit.measurement = dataclasses.replace(
            unit.measurement, problem=problem.bare(problem.dtype), operands=operands
        )
        unit.beside.append(unit.measurement.definition())


def _is_private(graph: Graph, unit: Unit) -> bool:
    """Whether nothing but the norm, with the call for its statistics, reads its x."""
    assert unit.head
    x = unit.head.start
    if unit.measurement is None:
        return unit.is_training and graph.use_count(x) == 1
    is_measured = any(n.eqn.params.get("measurement") is unit.measurement for n in graph.readers(x))
    return is_measured and graph.use_count(x) == 2


def _widen(unit: Unit, found: Function) -> None:
    """Our exact variance can give a flat channel a far larger gradient than the original's.

    In float16, a smooth activation's own derivative would overflow as it multiplies that by x.
    """
    function = found.activation
    if function and not function.is_open and type_of(found.result).dtype == jnp.float16:

        def compute(z: jax.Array) -> list[jax.Array]:
            return [function(z.astype(jnp.float32))]

        unit.beside.append(
            draft.definition(found.nodes[-1].eqn, [found.path.end], [found.result], compute)
        )
