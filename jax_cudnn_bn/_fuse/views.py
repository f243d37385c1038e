"""Casts and reshapes, which an elementwise operation can be moved across."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn._fuse.graph import Node, type_of

_FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32)))

# For each axis of a value, the axis of an earlier one that it is, if it is any one of them whole.
Labels = list[int | None]


def is_cast(node: Node) -> bool:
    if node.eqn.primitive is not primitives.convert_element_type_p:
        return False
    before, after = type_of(node.eqn.invars[0]), type_of(node.result)
    # A call on narrower data has no double-precision arithmetic to offer.
    is_float = after.dtype in _FLOATS and jnp.issubdtype(before.dtype, jnp.floating)
    if before.sharding.mesh.empty and after.sharding.mesh.are_all_axes_auto:
        before = before.update(sharding=after.sharding)  # Any operation puts it on that mesh.
    return is_float and after == before.update(dtype=after.dtype)


def is_reshape(node: Node) -> bool:
    """Whether the node only rearranges its operand's elements."""
    eqn = node.eqn
    if eqn.primitive is primitives.reshape_p:
        return eqn.params["dimensions"] is None
    if eqn.primitive is primitives.broadcast_in_dim_p:
        kept = list(eqn.params["broadcast_dimensions"])
        return type_of(eqn.invars[0]).size == type_of(node.result).size and kept == sorted(kept)
    return eqn.primitive in (primitives.transpose_p, primitives.squeeze_p)


def is_view(node: Node) -> bool:
    return is_cast(node) or is_reshape(node)


class Move(NamedTuple):
    """A transpose or a reshape, from one type to another. Labelled axes may differ in size."""

    before: Any
    after: Any
    labels: Labels

    def __call__(self, array: jax.Array) -> jax.Array:
        kept = [axis for axis in self.labels if axis is not None]
        shape = [
            n if a is None else array.shape[a]
            for n, a in zip(self.after.shape, self.labels, strict=True)
        ]
        if kept != sorted(kept):  # Then any axis that has no label has size 1.
            array = lax.transpose(array, [*kept, *(a for a in range(array.ndim) if a not in kept)])
        sharding = self.after.sharding if self.after.sharding.mesh.explicit_axes else None
        return (
            array
            if tuple(shape) == array.shape
            else lax.reshape(array, shape, out_sharding=sharding)
        )

    def reversed(self) -> "Move":
        return Move(self.after, self.before, inverted(self.labels, self.before.ndim))


@dataclasses.dataclass(frozen=True)
class Path:
    """How one value's elements are rearranged in another, and the views on the way."""

    start: Var
    end: Var
    moves: tuple[Move, ...] = ()
    nodes: tuple[Node, ...] = ()

    @classmethod
    def at(cls, value: Var) -> "Path":
        return cls(value, value)

    @classmethod
    def through(cls, node: Node) -> "Path":
        (start,) = node.eqn.invars
        moves = (
            () if is_cast(node) else (Move(start.aval, node.result.aval, axis_labels(node.eqn)),)
        )
        return cls(start, node.result, moves, (node,))  # type: ignore[arg-type]

    def __add__(self, other: "Path") -> "Path":
        """Any operations between the two must keep the axes."""
        return Path(self.start, other.end, self.moves + other.moves, self.nodes + other.nodes)

    @property
    def labels(self) -> Labels:
        """For the axes of the end, among those of the start."""
        labels: Labels = list(range(type_of(self.start).ndim))
        for move in self.moves:
            labels = [None if axis is None else labels[axis] for axis in move.labels]
        return labels

    def follow(self, array: jax.Array) -> jax.Array:
        """Rearranges an array like the start."""
        for move in self.moves:
            array = move(array)
        return array

    def retrace(self, array: jax.Array) -> jax.Array:
        """Takes an array like the end back to the start's shape."""
        for move in reversed(self.moves):
            array = move.reversed()(array)
        return array


def inverted(labels: Labels, rank: int) -> Labels:
    return [labels.index(axis) if axis in labels else None for axis in range(rank)]


def axis_labels(eqn: JaxprEqn) -> Labels:
    """For the axes of a reshape's result, among those of its operand."""
    if eqn.primitive is primitives.transpose_p:
        return list(eqn.params["permutation"])

    def spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return [(math.prod(shape[:axis]), size) for axis, size in enumerate(shape)]

    before, after = (spans(type_of(value).shape) for value in (eqn.invars[0], eqn.outvars[0]))
    return [before.index(span) if span in before and span[1] != 1 else None for span in after]
