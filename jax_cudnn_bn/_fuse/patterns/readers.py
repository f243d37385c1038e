"""Tells a call who reads its result, and gives a residual block's two readers a copy each."""

from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Graph, Node
from jax_cudnn_bn._fuse.unit import Unit, is_norm

# Operations that read their operand from memory, whoever computes it.
_OPAQUE = (
    primitives.conv_general_dilated_p,
    primitives.dot_general_p,
    primitives.reduce_window_p,
    primitives.reduce_window_max_p,
    primitives.reduce_window_sum_p,
)


def describe(unit: Unit) -> None:
    """Says whether XLA can fuse the formula into what reads y."""
    graph, call = unit.graph, unit.call
    if call.norm.copy_dtype is not None:
        return
    reader = graph.only_reader(matching.downstream(graph, unit.y).end)
    if reader and reader.eqn.primitive is primitives.reduce_sum_p:
        unit.set_call(call.with_neighbours(reader="sum"))
    # Behind a residual, the kernel saves more than the copy costs.
    elif reader and _pads(reader) and not call.norm.has_residual:
        unit.set_call(call.with_neighbours(reader="pad"))
    elif call.neighbours.reader == "unknown" and _reaches_memory(graph, unit.y):
        unit.set_call(call.with_neighbours(reader="memory"))


def split_cotangent(unit: Unit) -> None:
    """Backward then adds the readers' cotangents, which would otherwise take another kernel."""
    call, others = unit.call, unit.graph.readers(unit.y)[1:]
    if others and call.norm.has_residual and not call.norm.frozen and call.norm.copy_dtype is None:
        copy, twice = Var(unit.y.aval), call.with_norm(copy_dtype=call.norm.dtype)
        unit.graph.redirect(unit.y, copy, others)
        unit.replace([], lambda arrays: unit.bind(arrays, twice), results={"copy": copy})


def _reaches_memory(graph: Graph, value: Var) -> bool:
    return any(
        node.eqn.primitive in _OPAQUE
        or is_norm(node.eqn)
        or (views.is_reshape(node) and _reaches_memory(graph, node.result))
        for node in graph.readers(value)
    )


def _pads(node: Node) -> bool:
    """cuDNN pads both sides alike, so XLA does the rest, as for "SAME" with a stride of 2."""
    if node.eqn.primitive is primitives.conv_general_dilated_p:
        return any(low != high for low, high in node.eqn.params["padding"])
    return node.eqn.primitive is primitives.pad_p
