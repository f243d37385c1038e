"""The walks that all patterns share: downstream from a value, and upstream from it."""

import dataclasses
from collections.abc import Callable

from jax.extend.core import Literal, Var, primitives

from jax_cudnn_bn._fuse import views
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._spec import expressions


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


def downstream(graph: Graph, value: Var, passes: Callable[[Node], bool] = views.is_view) -> Path:
    """The views after a value, up to one that would undo a rounding, which may be deliberate."""
    path = Path(value)
    while (node := graph.only_reader(path.end)) and passes(node):
        sizes = [dtype.itemsize for dtype in path.dtypes]
        if views.is_cast(node) and len(sizes) > 1 and sizes[-1] <= sizes[-2]:
            break
        path = Path(value, (*path.nodes, node))
    return path


def upstream(graph: Graph, value: Var) -> Path:
    """The reshapes that lead to a value."""
    path = Path(value)
    while (node := graph.producer(path.start)) and views.is_reshape(node):
        (source,) = node.eqn.invars
        if not isinstance(source, Var) or not graph.only_reader(source):
            break
        path = Path(source, (node, *path.nodes))
    return path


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
