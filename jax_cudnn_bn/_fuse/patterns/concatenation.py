"""A concatenation that feeds a norm is made again for backward, if its pieces are shared.

In a DenseNet each norm reads all earlier features. Keeping every x would keep each many times.
"""

import functools
from typing import Any

import jax
from jax import lax
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Operand, Unit
from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.operands import Arrays, without
from jax_cudnn_bn._primitives import stages

# Keeps the program's size linear in the length of a chain of concatenations.
_MOST_PIECES = 64


def repeat_for_backward(context: Context, unit: Unit) -> None:
    graph, head, run = context.graph, unit.head, unit.run
    node = head and graph.producer(head.start)
    if not unit.is_training or unit.problem.source or not head or not node or not _joins(node):
        return
    if unit.problem.surroundings.reader == "unknown":  # What follows keeps as much again.
        return
    axis = node.eqn.params["dimension"]
    found = _pieces(graph, node)
    if not _are_mostly_shared(found, axis):
        return
    pieces = {f"piece {index}": piece for index, (piece, _) in enumerate(found)}

    @functools.partial(jax.checkpoint, policy=_is_a_norm, static_argnums=1)
    def join_and_normalise(arrays: Arrays, call: Call) -> Arrays:
        x = head.follow(lax.concatenate([arrays[name] for name in pieces], axis))
        return run({"x": x} | without(arrays, *pieces), call)

    unit.operands = without(unit.operands, "x") | {n: Operand((p,)) for n, p in pieces.items()}
    unit.run = join_and_normalise
    unit.notes.append("the concatenation before it is repeated backward, to save memory")


def _are_mostly_shared(pieces: list[tuple[Atom, bool]], axis: int) -> bool:
    """Keeping a piece that nothing else reads would cost as much as keeping its part of x."""
    sizes = [type_of(piece).shape[axis] * (1 if is_shared else -1) for piece, is_shared in pieces]
    return all(isinstance(size, int) for size in sizes) and sum(sizes) > 0


def _joins(node: Node) -> bool:
    return node.eqn.primitive is primitives.concatenate_p


def _pieces(graph: Graph, node: Node) -> list[tuple[Atom, bool]]:
    """Its operands, with nested concatenations taken apart, and whether others read each too."""
    pieces: list[tuple[Atom, bool]] = []
    pending = [(piece, False) for piece in node.eqn.invars]
    while pending:
        piece, is_shared = pending.pop()
        is_shared |= isinstance(piece, Var) and len(graph.readers(piece)) > 1
        inner = graph.producer(piece)
        is_nested = inner and _joins(inner) and inner.eqn.params == node.eqn.params
        parts = inner.eqn.invars if inner and is_nested else []
        if parts and len(pieces) + len(pending) + len(parts) <= _MOST_PIECES:
            pending += ((part, is_shared) for part in parts)
        else:
            pieces.append((piece, is_shared))
    return pieces[::-1]


def _is_a_norm(primitive: Any, *_: Any, **__: Any) -> bool:
    return isinstance(primitive, stages.StagePrimitive)
