"""Tells a call who reads its result, and gives a residual block's two readers a copy each."""

import collections
from collections.abc import Iterable

from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Graph, Node, renamed
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Result, Unit

# Operations that read their operand from memory, whoever computes it.
_OPAQUE = (
    primitives.conv_general_dilated_p,
    primitives.dot_general_p,
    primitives.reduce_window_p,
    primitives.reduce_window_max_p,
    primitives.reduce_window_sum_p,
)


def describe(context: Context, unit: Unit) -> None:
    """Says whether XLA can fuse the formula into what reads y."""
    graph, kind = context.graph, unit.problem.surroundings.reader
    if unit.norm.copy_dtype is not None or unit.problem.layer:
        return
    reader = graph.only_reader(matching.after(graph, unit).end)
    if reader and reader.eqn.primitive is primitives.reduce_sum_p:
        kind = "sum"
    # Behind a residual, the kernel saves more than the copy costs.
    elif reader and _pads(context, reader) and not unit.norm.has_residual:
        kind = "pad"
    elif kind == "unknown" and reaches_memory(context, unit.y):
        kind = "memory"
    unit.problem = unit.problem.with_surroundings(reader=kind)


def split_cotangent(context: Context, unit: Unit) -> None:
    """Backward then adds the readers' cotangents, which would otherwise take another kernel."""
    readers = {context.owners.get(node, node) for node in context.graph.readers(unit.y)}
    norm = unit.norm
    sums_in_kernel = not norm.frozen or unit.problem.source
    if len(readers) > 1 and norm.has_residual and sums_in_kernel and norm.copy_dtype is None:
        unit.twin = Var(unit.y.aval)
        unit.results[unit.twin] = Result("copy", unit.tail.follow)
        unit.set_norm(copy_dtype=norm.dtype)


def hand_out_twins(graph: Graph, units: Iterable[Unit]) -> Graph:
    """The first reader of a y keeps it, and the others get its twin."""
    names: dict[Node, dict[Var, Var]] = collections.defaultdict(dict)
    for unit in units:
        for node in graph.readers(unit.y)[1:] if unit.twin else ():
            names[node][unit.y] = unit.twin  # type: ignore[assignment]
    eqns = {n: n.eqn.replace(invars=renamed(n.eqn.invars, twins)) for n, twins in names.items()}
    return graph.with_equations(eqns)


def reaches_memory(context: Context, value: Var) -> bool:
    return any(
        node.eqn.primitive in _OPAQUE
        or node in context.reserved
        or (node in context.owners and not context.owners[node].is_left_to_xla)
        or (views.is_reshape(node) and reaches_memory(context, node.result))
        for node in context.graph.readers(value)
    )


def _pads(context: Context, node: Node) -> bool:
    """cuDNN pads both sides alike, so XLA does the rest, as for "SAME" at a stride of 2."""
    if node in context.reserved:
        return False
    if node.eqn.primitive is primitives.conv_general_dilated_p:
        is_uneven = any(low != high for low, high in node.eqn.params["padding"])
        return is_uneven and not context.scope.xla_fuses_convolutions
    return node.eqn.primitive is primitives.pad_p
