"""Index notation: one element of an array, and where it was before the array was rearranged."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
from jax import lax

from jax_cudnn_bn._fuse import views
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._ops import expressions


@dataclasses.dataclass(frozen=True)
class Axis:
    """An index that runs along an axis of the norm's result, or else of what a `sum` reads.

    Where that axis is `Split`, it runs over the groups or over the members of one.
    """

    position: int
    size: int
    sum: Node | None = None
    part: Literal["group", "member"] | None = None


@dataclasses.dataclass(frozen=True)
class Mixed:
    """The index along one `axis` of a reshape's operand, as it is computed from several others."""

    parts: tuple["Entry", ...]
    reshape: Node
    axis: int
    size: int


@dataclasses.dataclass(frozen=True)
class Joined:
    """One index of which these are the digits, the most significant first."""

    parts: tuple[Axis | Mixed, ...]


Entry = Axis | Mixed | Joined
Index = tuple[int | Entry, ...]


class Split(NamedTuple):
    """The channel axis of a group norm's result, in `groups` of so many `members`."""

    position: int
    groups: int
    members: int

    @property
    def group(self) -> Axis:
        return Axis(self.position, self.groups, part="group")

    @property
    def member(self) -> Axis:
        return Axis(self.position, self.members, part="member")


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
    def each(cls, value: Atom, split: Split | None = None) -> "Element":
        index: list[int | Entry] = [Axis(*pair) for pair in enumerate(type_of(value).shape)]
        if split:
            index[split.position] = _joined([split.group] * (split.groups > 1) + [split.member])
        return cls.at(value, index)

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
        positions = [position for position in self.positions if position is not None]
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
        firsts = (digits(entry)[0] if digits(entry) else None for entry in self.index)
        return [first.position if isinstance(first, Axis) else None for first in firsts]

    def is_aligned_with(self, y: "Element") -> bool:
        """Whether each axis that it runs along is a whole one of y's."""
        return all(isinstance(entry, int) or entry in y.index for entry in self.index)


def axes_in(index: Index) -> frozenset[Axis]:
    running = (entry for entry in index if not isinstance(entry, int))
    return frozenset().union(*([e] if isinstance(e, Axis) else axes_in(e.parts) for e in running))


def digits(entry: int | Entry) -> tuple[Axis | Mixed, ...]:
    return () if isinstance(entry, int) else entry.parts if isinstance(entry, Joined) else (entry,)


def _joined(parts: list[Any]) -> int | Entry:
    return Joined(tuple(parts)) if parts[1:] else parts[0] if parts else 0


def sources(graph: Graph, element: Element) -> list[Element]:
    """The element, and what it was before each operation that only moved or widened it."""
    found = [element]
    while (node := graph.producer(element.value)) and (earlier := before(node, element.index)):
        found.append(element := earlier)
    return found


def source(graph: Graph, element: Element) -> Element:
    return sources(graph, element)[-1]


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
    if any(isinstance(entry, int) for entry in lost):
        return None
    if not all(axis.sum for axis in axes_in(lost)):
        return _regrouped(node, index) if any(axis.part for axis in axes_in(index)) else None
    kept: dict[Any, Any] = dict(zip(labels, index, strict=True))
    sizes = enumerate(type_of(operand).shape)
    return Element.at(operand, [kept.get(a, Mixed(lost, node, a, n)) for a, n in sizes])  # type: ignore[arg-type]


def _regrouped(node: Node, index: Index) -> Element | None:
    """Deals the digits of a split index out to the operand's axes. Only a sum's may be cut."""
    (operand,), found = node.eqn.invars, []
    pending = [digit for entry in index for digit in digits(entry)]
    if math.prod(digit.size for digit in pending) != type_of(operand).size:
        return None
    for axis, size in enumerate(type_of(operand).shape):
        parts = []
        while size > 1:
            digit = pending.pop(0)
            if size % digit.size:
                if digit.size % size or not all(a.sum for a in axes_in((digit,))):
                    return None
                pending.insert(0, Mixed((digit,), node, axis + 1, digit.size // size))
                digit = Mixed((digit,), node, axis, size)
            parts.append(digit)
            size //= digit.size
        found.append(_joined(parts))
    return Element(operand, tuple(found))


def _before_slice(node: Node, index: Index) -> Element | None:
    (operand,), moved = node.eqn.invars, list(index)
    for axis, start in enumerate(node.eqn.params["start_indices"]):
        if isinstance(entry := index[axis], int):
            moved[axis] = entry + start
        elif type_of(operand).shape[axis] != type_of(node.result).shape[axis]:
            return None
    return Element(operand, tuple(moved))
