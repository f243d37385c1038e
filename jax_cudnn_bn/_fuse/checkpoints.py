"""Moves the edge of a `jax.checkpoint` that stands between a norm and what follows it."""

import weakref
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var, primitives

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, variables
from jax_cudnn_bn._fuse.matching import Match
from jax_cudnn_bn._fuse.patterns import activation, add, branch
from jax_cudnn_bn._fuse.unit import Unit, is_norm

_LARGEST_TAIL = 32

# Each of several nested checkpoints asks about all those inside it.
_open_ends: weakref.WeakKeyDictionary[Any, dict[int, bool | None]] = weakref.WeakKeyDictionary()


def open_tails(graph: Graph, first: Node, value: Var) -> None:
    """Opens the checkpoints after a value that hold no more than a call can absorb.

    A fused call keeps no more for backward than such a checkpoint does.
    """
    while True:
        end = _end_of_tail(graph, first, value)
        node = graph.only_reader(end)
        if not node or not _compat.is_checkpoint(node.eqn) or not _is_only_tail(node, end):
            return
        graph.open(node)


def extend(graph: Graph, checkpoint: Node) -> Node:
    """Moves the tail of each result into the checkpoint, if a norm in there can absorb it."""
    for value in list(checkpoint.eqn.outvars):
        if value not in checkpoint.eqn.outvars:  # It has become another one's residual.
            continue
        may_add = _open_end(checkpoint, value)
        if may_add is None:
            continue
        open_tails(graph, checkpoint, value)
        nodes = [n for m in _tail(graph, checkpoint, value, may_add) for n in m.all_nodes]
        if nodes and graph.can_merge([checkpoint, *nodes]):
            checkpoint = _move_inside(graph, checkpoint, nodes)
    return checkpoint


def _tail(graph: Graph, first: Node, value: Var, may_add: bool = True) -> list[Match]:
    matches: list[Match] = []
    if may_add and (scaled := branch.find(graph, first, value)):
        matches.append(scaled)
        first, value = scaled.nodes[-1], scaled.result
    if may_add and isinstance(found := add.find(graph, first, value), Match):
        matches.append(found)
    if function := activation.find(graph, matches[-1].result if matches else value):
        matches.append(function)
    return matches


def _end_of_tail(graph: Graph, first: Node, value: Var) -> Var:
    matches = _tail(graph, first, value)
    return matching.downstream(graph, matches[-1].result if matches else value).end


def _is_only_tail(checkpoint: Node, operand: Var) -> bool:
    body = _compat.body_of_call(checkpoint.eqn)
    if len(body.eqns) > _LARGEST_TAIL or not _compat.is_plain_call(checkpoint.eqn):
        return False
    graph = Graph(body.jaxpr, body.consts)
    value = body.jaxpr.invars[checkpoint.eqn.invars.index(operand)]
    first = graph.readers(value)[:1]
    matches = _tail(graph, first[0], value) if first else []
    taken = {node for match in matches for node in match.nodes}
    rest = (node for node in graph.nodes() if node not in taken)
    return bool(taken) and all(views.is_view(n) or matching.is_expansion(n) for n in rest)


def _open_end(call: Node, result: Var) -> bool | None:
    """None unless a result comes from a norm that can take more; then whether an add fits."""
    (body,), index = _compat.bodies(call.eqn), call.eqn.outvars.index(result)
    known = _open_ends.setdefault(body, {})
    if index not in known:
        known[index] = _open_end_of(_compat.closed(body), index)
    return known[index]


def _open_end_of(body: Any, index: int) -> bool | None:
    graph = Graph(body.jaxpr, body.consts)
    graph.open_all(lambda _: True)

    def before(value: Atom, may_add: bool) -> bool | None:
        if not isinstance(value, Var) or graph.use_count(value) != 1:
            return None
        node = graph.producer(value)
        if node is None:
            return None
        if views.is_view(node):
            return before(node.eqn.invars[0], may_add)
        if node.eqn.primitive is primitives.add_p and may_add:
            return False if any(before(v, False) is not None for v in node.eqn.invars) else None
        if _compat.is_checkpoint(node.eqn):
            takes_add = _open_end(node, value)
        elif is_norm(node.eqn) and value is node.result:
            unit = Unit(graph, node)
            is_closed = unit.call.norm.activation or unit.is_left_to_xla
            takes_add = None if is_closed else not unit.call.norm.has_residual
        else:
            return None
        return takes_add if may_add or takes_add else None

    return before(graph.outputs()[index], True)


def _move_inside(graph: Graph, checkpoint: Node, nodes: Sequence[Node]) -> Node:
    eqn, body = checkpoint.eqn, _compat.body_of_call(checkpoint.eqn).jaxpr
    inside: dict[Var, Any] = dict(zip(eqn.outvars, body.outvars, strict=True))
    operands: list[Var] = []
    eqns = list(body.eqns)

    def copy(node: Node) -> None:
        inputs = list(map(read, node.eqn.invars))
        inside.update((value, Var(value.aval)) for value in node.eqn.outvars)
        eqns.append(node.eqn.replace(inputs, [inside[value] for value in node.eqn.outvars]))

    def read(atom: Atom) -> Any:
        if isinstance(atom, Var) and atom not in inside:
            # Inside, the patterns must still see that a value is a constant or a broadcast.
            source = graph.producer(atom)
            if source and matching.is_expansion(source):
                copy(source)
            else:
                inside[atom] = Var(atom.aval)
                operands.append(atom)
        return inside[atom] if isinstance(atom, Var) else atom

    for node in nodes:
        copy(node)

    def is_read_outside(value: Var) -> bool:
        return graph.is_output(value) or any(node not in nodes for node in graph.readers(value))

    outputs = [*filter(is_read_outside, eqn.outvars), nodes[-1].result]
    merged = _compat.with_checkpoint_body(
        eqn, eqns, [inside[value] for value in operands], [inside[value] for value in outputs]
    )
    merged = merged.replace([*eqn.invars, *operands], outputs)
    (node,) = graph.merge([checkpoint, *nodes], [merged])
    graph.drop_unread(variables(a for n in nodes for a in n.eqn.invars), matching.is_expansion)
    return node
