"""`norm(x) + r` becomes a call with a residual."""

from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Match
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._spec.call import Call
from jax_cudnn_bn._spec.operands import Arrays


def find(graph: Graph, first: Node, value: Var) -> Match | str | None:
    """The add that alone reads a value that comes from `first`, or why it must stay."""
    path = matching.downstream(graph, value)
    node = graph.only_reader(path.end)
    if node is None or node.eqn.primitive is not primitives.add_p:
        return None
    other = matching.other_operand(node, path.end)
    if not isinstance(other, Var) or not type_of(other) == type_of(path.end) == node.result.aval:
        return "the add broadcasts an operand"
    match = Match(path, (node,))
    if not graph.can_merge([first, *match.all_nodes]):
        return "the add's other operand depends on this call"
    return match


def absorb(unit: Unit) -> None:
    norm = unit.call.norm
    if norm.activation or norm.has_residual or norm.copy_dtype is not None:
        return
    match = find(unit.graph, unit.node, unit.y)
    if not isinstance(match, Match):
        unit.reason = match or unit.reason
        return
    problem = unit.problem

    def extend(arrays: Arrays, call: Call) -> tuple[Arrays, Call]:
        residual = match.path.retrace(arrays["residual"])
        dtype = problem.type_for_residual(residual.dtype)
        return arrays | {"residual": residual.astype(dtype)}, call.with_norm(residual_dtype=dtype)

    unit.absorb(match, extend, {"residual": matching.other_operand(match.nodes[0], match.path.end)})
    unit.absorbed.append("add")
