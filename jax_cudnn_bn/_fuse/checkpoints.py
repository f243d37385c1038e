"""Moves the edge of a `jax.checkpoint` that stands between a norm and what follows it."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.draft import Draft
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, opened, renamed, variables
from jax_cudnn_bn._fuse.matching import Match
from jax_cudnn_bn._fuse.patterns import activation, add, branch
from jax_cudnn_bn._fuse.unit import unit_at

# From a body to its graph, in which each norm is one node.
Read = Callable[[Any], Graph]

_LARGEST_TAIL = 32
# Each of a nest of checkpoints asks about all those inside it.
_ends = weakref.WeakKeyDictionary[Graph, dict[int, bool | None]]()


def tails_opened(graph: Graph, read: Read) -> list[Node]:
    """The bodies of the checkpoints after a norm that hold no more than its call can absorb.

    A fused call keeps no more for backward than such a checkpoint does.
    """
    nodes, draft = [], Draft(graph)
    for results, value, _ in _open_ends(graph, read):
        matches = _tail(draft, results, value)
        end = matching.downstream(graph, matches[-1].result if matches else value).end
        node = graph.only_reader(end)
        if node and _is_movable(node) and _is_only_tail(node, end, read):
            inner, outputs = opened([node.eqn], node.eqn.outvars, lambda eqn: _body_if(eqn, node))  # noqa: B023
            nodes += inner if outputs == list(node.eqn.outvars) else []
    return nodes


def extended(graph: Graph, read: Read) -> list[Node]:
    """Checkpoints that also hold the tail of a result, where a norm in there can absorb it."""
    found: dict[Node, Node] = {}
    draft, taken = Draft(graph), set[Node]()
    for results, value, may_add in reversed(list(_open_ends(graph, read))):
        checkpoint = graph.producer(value)
        if checkpoint is None or unit_at(checkpoint) or checkpoint in found:
            continue
        # Two of its results may meet in the add.
        reader = graph.only_reader(matching.downstream(graph, value).end)
        results = [v for v in results if v is value or graph.readers(v) != [reader]]
        nodes = [n for match in _tail(draft, results, value, may_add) for n in match.all_nodes]
        if nodes and taken.isdisjoint(nodes):
            found[checkpoint] = _with_tail(graph, checkpoint, nodes)
            draft.add(found[checkpoint])
            taken.update(nodes)
    return list(found.values())


def _body_if(eqn: JaxprEqn, checkpoint: Node) -> Any:
    return _compat.body_of_call(eqn) if eqn is checkpoint.eqn else None


def _is_movable(node: Node) -> bool:
    return _compat.is_checkpoint(node.eqn) and not _compat.has_side_effects(node.eqn)


def _open_ends(graph: Graph, read: Read) -> Iterator[tuple[Sequence[Var], Var, bool]]:
    """Each result of a norm that can take more, with the node's results and whether an add fits."""
    for node in graph.nodes:
        for value in node.eqn.outvars if unit_at(node) or _is_movable(node) else ():
            if (takes_add := _open_end(node, value, read)) is not None:
                yield node.eqn.outvars, value, takes_add


def _open_end(node: Node, value: Var, read: Read) -> bool | None:
    if unit := unit_at(node):
        is_closed = value is not unit.y or unit.norm.activation or unit.is_left_to_xla
        return None if is_closed else not unit.norm.has_residual
    if not _is_movable(node):
        return None
    graph = read(*_compat.bodies(node.eqn))

    def before(value: Atom, may_add: bool) -> bool | None:
        node = graph.producer(value)
        if node is None or not isinstance(value, Var) or graph.use_count(value) != 1:
            return None
        if views.is_view(node):
            return before(node.eqn.invars[0], may_add)
        if node.eqn.primitive is primitives.add_p and may_add:
            return False if any(before(v, False) is not None for v in node.eqn.invars) else None
        takes_add = _open_end(node, value, read)
        return takes_add if may_add or takes_add else None

    known, index = _ends.setdefault(graph, {}), node.eqn.outvars.index(value)
    if index not in known:
        known[index] = before(graph.outputs[index], True)
    return known[index]


def _tail(draft: Draft, results: Sequence[Var], value: Var, may_add: bool = True) -> list[Match]:
    matches: list[Match] = []

    def onward() -> views.Path:
        return matching.downstream(draft.graph, matches[-1].result if matches else value)

    for find in (branch.find, add.find) if may_add else ():
        matches += [found] if isinstance(found := find(draft, results, onward()), Match) else []
    function = activation.find(draft.graph, onward())
    return [*matches, function] if function else matches


def _is_only_tail(checkpoint: Node, operand: Var, read: Read) -> bool:
    (body,) = _compat.bodies(checkpoint.eqn)
    if len(body.eqns) > _LARGEST_TAIL or not _compat.is_plain_call(checkpoint.eqn):
        return False
    graph, value = read(body), body.invars[checkpoint.eqn.invars.index(operand)]
    taken = {node for match in _tail(Draft(graph), (), value) for node in match.nodes}
    rest = (node for node in graph.nodes if node not in taken)
    return bool(taken) and all(views.is_view(n) or matching.is_expansion(n) for n in rest)


def _with_tail(graph: Graph, checkpoint: Node, nodes: Sequence[Node]) -> Node:
    eqn, body = checkpoint.eqn, _compat.body_of_call(checkpoint.eqn).jaxpr
    inside: dict[Var, Any] = dict(zip(eqn.outvars, body.outvars, strict=True))
    operands: list[Var] = []
    eqns = list(body.eqns)

    def copy(node: Node) -> None:
        for value in variables(node.eqn.invars):
            # Inside, the patterns must still see that a value is a constant or a broadcast.
            source = graph.producer(value)
            if value not in inside and source and matching.is_expansion(source):
                copy(source)
            elif value not in inside:
                inside[value] = Var(value.aval)
                operands.append(value)
        inside.update((value, Var(value.aval)) for value in node.eqn.outvars)
        results = variables(renamed(node.eqn.outvars, inside))
        eqns.append(node.eqn.replace(renamed(node.eqn.invars, inside), results))

    for node in nodes:
        copy(node)

    def is_read_outside(value: Var) -> bool:
        return graph.is_output(value) or any(node not in nodes for node in graph.readers(value))

    outputs = [*filter(is_read_outside, eqn.outvars), nodes[-1].result]
    merged = _compat.with_checkpoint_body(
        eqn, eqns, renamed(operands, inside), renamed(outputs, inside)
    )
    return Node(merged.replace([*eqn.invars, *operands], outputs))
