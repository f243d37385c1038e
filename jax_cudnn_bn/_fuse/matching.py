"""The walks that all patterns share: downstream from a value, and upstream from it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal, Var, primitives

from jax_cudnn_bn import _compat
from jax_cudnn_bn._fuse import views
from jax_cudnn_bn._fuse.draft import Draft
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of, variables
from jax_cudnn_bn._fuse.scope import Scope
from jax_cudnn_bn._fuse.unit import Unit, unit_at
from jax_cudnn_bn._fuse.views import Labels, Path
from jax_cudnn_bn._ops import expressions

LAYERS = ("conv_general_dilated", "dot_general")


class Context:
    """What patterns see: a graph with one node for each norm, and what other units have taken."""

    def __init__(self, graph: Graph, scope: Scope, rounded: Callable[[], set[Var]] = set) -> None:
        self.graph, self.scope, self.draft = graph, scope, Draft(graph)
        self.rounded = functools.cache(rounded)
        self.owners = {node: unit for node in graph.nodes if (unit := unit_at(node))}
        self.reserved: set[Node] = set()  # Those of the depthwise layers that the kernels will run.

    @functools.cached_property
    def has_dense_layer(self) -> bool:
        return any(node.name == "dot_general" for node in self.graph.nodes)

    def settle(self, unit: Unit) -> None:
        """From here on, other units must reckon with it."""
        self.owners |= dict.fromkeys(unit.taken, unit)
        self.draft.add(unit.definition())

    def is_free(self, *nodes: Node) -> bool:
        return self.owners.keys().isdisjoint(nodes) and self.reserved.isdisjoint(nodes)

    def allows(self, pattern: str) -> bool:
        return pattern not in self.scope.disabled


@dataclasses.dataclass(frozen=True)
class Match:
    """Operations on the end of a path, which nothing else looks into.

    Attributes:
      nodes: in order. The last computes the result.
    """

    path: Path
    nodes: tuple[Node, ...]

    @property
    def result(self) -> Var:
        return self.nodes[-1].result

    @property
    def all_nodes(self) -> tuple[Node, ...]:
        return (*self.path.nodes, *self.nodes)


def downstream(
    graph: Graph, value: Var, passes: Callable[[Node], bool] = views.is_view, earlier: Any = None
) -> Path:
    """The views after a value, up to one that would undo a rounding, which may be deliberate.

    `earlier` is the type that the value was last cast from.
    """
    path, earlier = Path.at(value), None if earlier == type_of(value).dtype else earlier
    while (node := graph.only_reader(path.end)) and passes(node):
        dtype = type_of(path.end).dtype
        if views.is_cast(node) and earlier is not None and dtype.itemsize <= earlier.itemsize:
            break
        earlier = earlier if type_of(node.result).dtype == dtype else dtype
        path += Path.through(node)
    return path


def after(graph: Graph, unit: Unit) -> Path:
    """The views after a unit's y."""
    return downstream(graph, unit.y, earlier=unit.norm.dtype)


def upstream(graph: Graph, value: Var) -> Path:
    """The reshapes that lead to a value. Nothing else reads any value on the way but the last."""
    path = Path.at(value)
    while (node := graph.producer(path.start)) and views.is_reshape(node):
        (source,) = node.eqn.invars
        if not isinstance(source, Var) or not graph.only_reader(source):
            break
        path = Path.through(node) + path
    return path


def private_source(graph: Graph, head: Path | None) -> tuple[Path, Node] | None:
    """The node that computes the start of a path, past reshapes, if nothing else needs it.

    It comes with the whole path from its result.
    """
    if head is None or not graph.only_reader(head.start):
        return None
    path = upstream(graph, head.start) + head
    node = graph.producer(path.start)
    return (path, node) if node else None


def layer_before(
    graph: Graph, head: Path | None, may_pass_add: bool = True
) -> tuple[Path, Node] | None:
    """Like `private_source`, the convolution or product there, past casts and a bias."""
    found = private_source(graph, head)
    if found is None or found[1].name in LAYERS:
        return found
    path, node = found
    is_add = node.eqn.primitive is primitives.add_p and may_pass_add
    for value in variables(node.eqn.invars) if is_add or views.is_cast(node) else ():
        is_whole = type_of(value).shape == type_of(node.result).shape
        if is_whole and (
            found := layer_before(graph, Path.at(value) + path, may_pass_add and not is_add)
        ):
            return found
    return None


def unrounded(graph: Graph, weights: Atom) -> tuple[Atom, Callable[[jax.Array], jax.Array]]:
    """Half-precision weights before they were cast, if they were, and how to rearrange those."""
    source, moves = weights, list[Any]()
    while type_of(source).dtype.itemsize < 4:
        node = graph.producer(source)
        if node is None or not (views.is_view(node) or node.name in ("rev", "pvary")):
            return weights, lambda array: array
        moves[:0] = [] if views.is_cast(node) else [node.eqn]
        (source,) = node.eqn.invars
    return source, functools.partial(functools.reduce, lambda a, e: _compat.bind(e, a)[0], moves)


def other_operand(node: Node, value: Atom) -> Atom:
    left, right = node.eqn.invars
    return right if left is value else left


def is_expansion(node: Node) -> bool:
    """Whether the node only repeats or retypes its one operand."""
    is_convert = node.eqn.primitive is primitives.convert_element_type_p
    return len(node.eqn.invars) == 1 and (is_convert or node.name in expressions.PASS_THROUGH)


def constant(graph: Graph, value: Atom) -> float | None:
    """The number that every element of a value is known to be."""
    if isinstance(value, Literal):
        return expressions.constant(value.val)
    if value in graph.constants:
        return expressions.constant(graph.constants[value])
    node = graph.producer(value)
    if node is None or not is_expansion(node) or type_of(value).size == 0:
        return None
    return expressions.of_equation(node.eqn, [constant(graph, node.eqn.invars[0])])


@dataclasses.dataclass(frozen=True)
class Spread:
    """An operand of an elementwise operation, traced back to before it was repeated.

    Attributes:
      axes: for each axis of the operation, the source's axis that runs along it, if one does.
      dtypes: those that it is converted to on the way.
    """

    source: Atom
    axes: tuple[int | None, ...]
    dtypes: tuple[np.dtype, ...]

    def moved(self, labels: Labels, rank: int) -> "Spread | None":
        """For another value, of which axis `labels[i]` is the operation's axis i."""
        pairs = [
            (label, axis) for label, axis in zip(labels, self.axes, strict=True) if axis is not None
        ]
        if any(label is None for label, _ in pairs):
            return None
        return dataclasses.replace(self, axes=tuple(map(dict(pairs).get, range(rank))))

    @property
    def varies_along(self) -> set[int]:
        return {index for index, axis in enumerate(self.axes) if axis is not None}

    def array(self, source: jax.Array) -> jax.Array:
        """The operand, with size 1 wherever it does not vary."""
        used = [axis for axis in self.axes if axis is not None]
        array = lax.transpose(source, [*used, *(a for a in range(source.ndim) if a not in used)])
        array = array.reshape([1 if axis is None else source.shape[axis] for axis in self.axes])
        return functools.reduce(lax.convert_element_type, self.dtypes, array)


def spread(graph: Graph, operand: Atom, rank: int) -> Spread:
    axes: Labels = list(range(rank)) if type_of(operand).ndim else [None] * rank
    dtypes: list[np.dtype] = []
    while (node := graph.producer(operand)) and (is_expansion(node) or node.name == "transpose"):
        params = node.eqn.params
        if node.name == "transpose":
            axes = [None if axis is None else params["permutation"][axis] for axis in axes]
        elif node.name == "broadcast_in_dim":
            axes = list(map({a: i for i, a in enumerate(params["broadcast_dimensions"])}.get, axes))  # type: ignore[arg-type]
        dtypes.insert(0, type_of(operand).dtype)
        (operand,) = node.eqn.invars
    shape = type_of(operand).shape
    return Spread(
        operand, tuple(None if a is None or shape[a] == 1 else a for a in axes), tuple(dtypes)
    )
