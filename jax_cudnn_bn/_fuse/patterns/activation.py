"""An activation that the kernels know moves into the call, however it is spelt."""

import dataclasses
from collections.abc import Iterator

from jax.extend.core import Var

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of, variables
from jax_cudnn_bn._fuse.matching import Context, Match
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops import activations, expressions
from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.expressions import Expression

_MOST_NODES = 24


@dataclasses.dataclass(frozen=True)
class Function(Match):
    """Operations that compute one result from the end of a path, and from constants.

    Attributes:
      activation: what they compute, if the kernels know it.
      is_private: whether nothing else reads the path's end, or anything that they compute from it.
    """

    activation: Activation | None
    is_private: bool


def functions(graph: Graph, path: Path) -> Iterator[Function]:
    """Every elementwise function of a path's end that the program computes, the smallest first."""
    source = type_of(path.end)
    known: dict[Var, tuple[Expression, set[Node]]] = {path.end: (expressions.INPUT, set())}

    def read(atom: Atom) -> tuple[Expression, set[Node]]:
        is_known = isinstance(atom, Var) and atom in known
        return known[atom] if is_known else (matching.constant(graph, atom), set())  # type: ignore[index]

    pending = graph.readers(path.end)
    while pending and len(known) <= _MOST_NODES:
        node = pending.pop(0)
        if len(node.eqn.outvars) != 1 or node.result in known:
            continue
        operands, parts = zip(*map(read, node.eqn.invars), strict=True)
        is_alike = getattr(node.result.aval, "shape", None) == source.shape
        expression = expressions.of_equation(node.eqn, operands) if is_alike else None
        if expression is None:
            continue
        nodes = {node}.union(*parts)
        known[node.result] = expression, nodes
        if type_of(node.result) == source:
            inner = [path.end, *(other.result for other in nodes - {node})]
            is_private = all(
                not graph.is_output(v) and nodes.issuperset(graph.readers(v)) for v in inner
            )
            ordered = tuple(sorted(nodes, key=graph.rank.__getitem__))
            activation = activations.recognise(expression, source.dtype)
            yield Function(path, ordered, activation, is_private)
        pending += graph.readers(node.result)


def find(graph: Graph, path: Path) -> Function | None:
    """The known activation that is the only use of a path's end."""
    return next((f for f in functions(graph, path) if f.activation and f.is_private), None)


def is_left_after(graph: Graph, unit: Unit) -> bool:
    """Whether a function follows that the unit has not taken, and that XLA could fuse with it."""
    return not unit.norm.activation and any(functions(graph, matching.after(graph, unit)))


def find_before(graph: Graph, value: Var) -> Function | None:
    """The known activation that computes a value, and is the only use of its own input."""
    sources = [value]
    for source in sources:
        node = graph.producer(source)
        if len(sources) > _MOST_NODES or node is None:
            continue
        if not expressions.of_equation(node.eqn, [expressions.INPUT] * len(node.eqn.invars)):
            continue
        for atom in variables(node.eqn.invars):
            if atom.aval == value.aval and atom not in sources:
                found = find(graph, Path.at(atom))
                if found and found.result is value:
                    return found
                sources.append(atom)
    return None


def absorb(context: Context, unit: Unit) -> None:
    norm = unit.norm
    if norm.activation or norm.copy_dtype is not None:
        return
    found = find(context.graph, matching.after(context.graph, unit))
    if found is None or found.activation is None:
        return
    unit.end_at(found.path, found.nodes)
    unit.set_norm(activation=found.activation)
    # One that only selects commutes exactly with a widening cast, so the call keeps its type.
    if type_of(unit.y).dtype.itemsize <= norm.dtype.itemsize or not found.activation.only_selects:
        unit.return_like_y()
    unit.absorbed.append(found.activation.name)
