"""Index notation: one element of an array, and where it was before the array was rearranged."""

import dataclasses
import math
from typing import Any

import jax
from jax import lax

from jax_cudnn_bn._fuse import views
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._ops import expressions


@dataclasses.dataclass(frozen=True)
class Axis:
    """An index that runs along an axis of the norm's result, or else of what a `sum` reads."""

    position: int
    size: int
    sum: Node | None = None


@dataclasses.dataclass(frozen=True)
class Mixed:
    """The index along one `axis` of a reshape's operand, as it is computed from several others."""

    parts: tuple["Axis | Mixed", ...]
    reshape: Node
    axis: int


Index = tuple[int | Axis | Mixed, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Element:
    """`value[index]`. The index is 0 on axes of size 1."""

    value: Atom
    index: Index

    @classmethod
    def at(cls, value: Atom, index: Any) -> "Element":
        """A scalar operand takes any index."""
        sizes = zip(type_of(value).shape, index, strict=False)
        return cls(value, tuple(0 if size == 1 else entry for size, entry in sizes))

    @classmethod
    def each(cls, value: Atom) -> "Element":
        return cls.at(value, [Axis(*pair) for pair in enumerate(type_of(value).shape)])

    def __eq__(self, other: object) -> bool:  # A literal cannot be compared or hashed.
        return isinstance(other, Element) and (self.value is other.value) & (
            self.index == other.index
        )

    def __hash__(self) -> int:
        return hash((id(self.value), self.index))

    @property
    def axes(self) -> frozenset[Axis]:
        return axes_in(self.index)

    @property
    def size(self) -> int:
        """How many elements it stands for."""
        return math.prod(axis.size for axis in self.axes)

    def gather(self, array: jax.Array, rank: int) -> jax.Array:
        """Lays the value out like the norm's result, with size 1 wherever it does not vary."""
        for axis, entry in reversed(list(enumerate(self.index))):
            if isinstance(entry, int):
                array = lax.index_in_dim(array, entry, axis, keepdims=False)
        positions = [entry.position for entry in self.index if isinstance(entry, Axis)]
        array = lax.transpose(array, sorted(range(array.ndim), key=positions.__getitem__))
        return lax.expand_dims(array, [axis for axis in range(rank) if axis not in positions])

    def vector(self, array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """Likewise, but with only the `axes` of the result that it can vary along."""
        if self.positions == list(axes):
            return array
        rank = max(axes) + 1
        return lax.squeeze(self.gather(array, rank), [a for a in range(rank) if a not in axes])

    def from_vector(self, array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """The reverse, for an element that stands for its whole value."""
        kept = [axes.index(position) for position in self.positions if position is not None]
        array = lax.transpose(array, [*kept, *(a for a in range(array.ndim) if a not in kept)])
        return array.reshape(type_of(self.value).shape)

    @property
    def positions(self) -> list[int | None]:
        """For each axis of the value, the axis of the norm's result that it runs along."""
        return [entry.position if isinstance(entry, Axis) else None for entry in self.index]


def axes_in(index: Index) -> frozenset[Axis]:
    running = (entry for entry in index if not isinstance(entry, int))
    return frozenset().union(*(axes_in(e.parts) if isinstance(e, Mixed) else [e] for e in running))


def source(graph: Graph, element: Element) -> Element:
    """The element before all that only moved or widened it."""
    while (node := graph.producer(element.value)) and (earlier := before(node, element.index)):
        element = earlier
    return element


def before(node: Node, index: Index) -> Element | None:
    """Which element of an operand the node's result is, if it is one."""
    eqn, params = node.eqn, node.eqn.params
    if not eqn.invars or len(eqn.outvars) != 1:
        return None
    operand = eqn.invars[0]
    if node.name == "broadcast_in_dim":
        return Element.at(operand, [index[axis] for axis in params["broadcast_dimensions"]])
    if node.name in expressions.PASS_THROUGH or _widens(node):
        return Element(operand, index)
    if views.is_reshape(node):
        return _before_reshape(node, index)
    if node.name == "slice" and all(stride == 1 for stride in params["strides"] or ()):
        return _before_slice(node, index)
    if node.name == "stack" and isinstance(which := index[axis := params["axis"]], int):
        return Element(eqn.invars[which], index[:axis] + index[axis + 1 :])
    if node.name == "concatenate" and isinstance(at := index[axis := params["dimension"]], int):
        for operand in eqn.invars:
            if at < type_of(operand).shape[axis]:
                return Element(operand, (*index[:axis], at, *index[axis + 1 :]))
            at -= type_of(operand).shape[axis]
    return None


def _widens(node: Node) -> bool:
    if not views.is_cast(node):
        return False
    old, new = (type_of(value).dtype for value in (node.eqn.invars[0], node.result))
    return old == new or old.itemsize < new.itemsize


def _before_reshape(node: Node, index: Index) -> Element | None:
    """Only the indices of a sum may be mixed, since it meets every element once in any order."""
    (operand,), shape = node.eqn.invars, type_of(node.result).shape
    labels = views.axis_labels(node.eqn)
    lost = tuple(e for e, a, n in zip(index, labels, shape, strict=True) if a is None and n != 1)
    if any(isinstance(entry, int) for entry in lost) or not all(a.sum for a in axes_in(lost)):
        return None
    kept, axes = dict(zip(labels, index, strict=True)), range(type_of(operand).ndim)
    return Element.at(operand, [kept.get(a, Mixed(lost, node, a)) for a in axes])  # type: ignore[arg-type]


def _before_slice(node: Node, index: Index) -> Element | None:
    (operand,), moved = node.eqn.invars, list(index)
    for axis, start in enumerate(node.eqn.params["start_indices"]):
        if isinstance(entry := index[axis], int):
            moved[axis] = entry + start
        elif type_of(operand).shape[axis] != type_of(node.result).shape[axis]:
            return None
    return Element(operand, tuple(moved))
