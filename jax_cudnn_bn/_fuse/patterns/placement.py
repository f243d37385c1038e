"""A y that is only concatenated or split is written straight into its place.

A kernel finds the moments, and XLA normalises in the pass in which it would have copied y.
"""

from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Graph, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Unit, unit_at

# It can take one more launch, which lasts as long as a pass over this much.
_LEAST_BYTES = 8 << 20


def describe(context: Context, unit: Unit) -> None:
    graph, problem = context.graph, unit.problem
    is_large = context.scope.is_large(unit.y, problem.dtype, _LEAST_BYTES)
    if not is_large or problem.surroundings.reader != "memory":
        return
    if not unit.is_training or problem.layers or not problem.is_plain or unit.norm.is_per_example:
        return
    y = matching.after(graph, unit).end
    if _is_split(graph, y):
        unit.problem = problem.with_surroundings(reader="split")
    elif _is_concatenated(context, y):
        unit.problem = problem.with_surroundings(reader="concatenation")


def _is_split(graph: Graph, y: Var) -> bool:
    """Whether only parts of it are read, which together are no larger than it."""
    readers = graph.readers(y)
    if graph.is_output(y) or {node.name for node in readers} not in ({"split"}, {"slice"}):
        return False
    parts = sum(type_of(part).size for node in readers for part in node.eqn.outvars)
    return isinstance(parts, int) and parts <= type_of(y).size


def _is_concatenated(context: Context, y: Var) -> bool:
    """Alone, or in its sum with a shortcut."""
    graph, node = context.graph, context.graph.only_reader(y)
    if node and node.eqn.primitive is primitives.add_p and context.is_free(node):
        node = graph.only_reader(node.result)
    is_joined = node is not None and node.name == "concatenate" and context.is_free(node)
    return is_joined and _is_written(graph, node.result)  # type: ignore[union-attr]


def _is_written(graph: Graph, joined: Var) -> bool:
    """A norm could read the pieces instead, which must then be in memory."""
    readers = graph.readers(joined)
    if len(readers) == 1 and readers[0].name == "concatenate":
        return _is_written(graph, readers[0].result)
    return not any(unit_at(node) or node.name == "concatenate" for node in readers)
