"""`norm(x) + r` becomes a call with a residual."""

from collections.abc import Sequence

from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.draft import Draft
from jax_cudnn_bn._fuse.graph import type_of
from jax_cudnn_bn._fuse.matching import Context, Match
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._fuse.views import Path


def find(draft: Draft, results: Sequence[Var], path: Path) -> Match | str | None:
    """The add that alone reads a path's end, or why it must stay. `results` are the call's."""
    node = draft.graph.only_reader(path.end)
    if node is None or node.eqn.primitive is not primitives.add_p:
        return None
    other = matching.other_operand(node, path.end)
    if not isinstance(other, Var) or not type_of(other) == type_of(path.end) == node.result.aval:
        return "the add broadcasts an operand"
    if draft.needs([other], results):
        return "the add's other operand depends on this call"
    return Match(path, (node,))


def absorb(context: Context, unit: Unit) -> None:
    if unit.norm.activation or unit.norm.has_residual or unit.norm.copy_dtype is not None:
        return
    match = find(context.draft, [unit.y, *unit.results], matching.after(context.graph, unit))
    if not isinstance(match, Match) or not context.is_free(*match.nodes):
        unit.reason = match if isinstance(match, str) else unit.reason
        return
    residual = matching.other_operand(match.nodes[0], match.path.end)
    dtype = unit.problem.type_for_residual(type_of(residual).dtype)
    unit.end_at(match.path, match.nodes)
    tail = unit.tail
    unit.operands["residual"] = Operand((residual,), lambda r: tail.retrace(r).astype(dtype))
    unit.set_norm(residual_dtype=dtype)
    unit.return_like_y()
    unit.absorbed.append("add")
