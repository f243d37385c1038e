"""A concatenation that feeds a norm is made again for backward, if its pieces are shared.

In a DenseNet each norm reads all earlier features. Keeping every x would keep each many times.
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import norm
from jax_cudnn_bn._spec.operands import Arrays, without

# Keeps the program's size linear in the length of a chain of concatenations.
_MOST_PIECES = 64


def repeat_for_backward(unit: Unit) -> None:
    graph, call, x = unit.graph, unit.call, unit.operands["x"]
    node = graph.producer(x)
    if unit.operation is not norm.training or node is None or not _joins(node):
        return
    axis = node.eqn.params["dimension"]
    pieces = {f"piece {index}": piece for index, piece in enumerate(_pieces(graph, node))}
    if not _are_mostly_shared(graph, [*pieces.values()], axis):
        return

    @functools.partial(jax.checkpoint, policy=_is_a_norm)
    def join_and_normalise(parts: list[jax.Array], others: Arrays) -> Arrays:
        return unit.bind({"x": lax.concatenate(parts, axis)} | others, call)

    def build(arrays: Arrays) -> Arrays:
        return join_and_normalise([arrays[name] for name in pieces], without(arrays, "x", *pieces))

    unit.replace([], build, pieces)
    graph.drop_unread([x], _joins)
    unit.notes.append("the concatenation before it is repeated backward, to save memory")


def _are_mostly_shared(graph: Graph, pieces: list[Atom], axis: int) -> bool:
    """Keeping a piece that nothing else reads would cost as much as keeping its part of x."""
    balance = 0
    for piece in pieces:
        size = type_of(piece).shape[axis]
        if not isinstance(size, int):
            return False
        balance += size if isinstance(piece, Var) and len(graph.readers(piece)) > 1 else -size
    return balance > 0


def _joins(node: Node) -> bool:
    return node.eqn.primitive is primitives.concatenate_p


def _pieces(graph: Graph, node: Node) -> list[Atom]:
    """Its operands, with those that are concatenations along the same axis taken apart."""
    pieces: list[Atom] = []
    pending = list(node.eqn.invars)
    while pending:
        piece = pending.pop()
        inner = graph.producer(piece)
        is_nested = inner and _joins(inner) and inner.eqn.params == node.eqn.params
        if (
            inner
            and is_nested
            and len(pieces) + len(pending) + len(inner.eqn.invars) <= _MOST_PIECES
        ):
            pending += inner.eqn.invars
        else:
            pieces.append(piece)
    return pieces[::-1]


def _is_a_norm(primitive: Any, *_: Any, **__: Any) -> bool:
    return isinstance(primitive, norm.Operation)
