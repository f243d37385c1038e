"""Tells a batch norm from layer, group and instance norms, whose arithmetic may be the same."""

from collections.abc import Iterable

from jax.extend.core import Var

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.graph import Graph, type_of, variables
from jax_cudnn_bn._fuse.stock import elements
from jax_cudnn_bn._fuse.stock.elements import Element
from jax_cudnn_bn._fuse.stock.normalisation import Normalisation
from jax_cudnn_bn._fuse.stock.statistics import SUMS, Sample, Statistics

_MOST_VALUES = 64


def is_frozen(graph: Graph, found: Normalisation) -> bool:
    """Whether the mean and variance are stored, one of each per channel, and not computed."""
    means = found.mean.symbols
    if found.x.axes <= found.channels or not type_of(found.var.value).ndim or not means:
        return False
    if frozenset().union(*(element.axes for element in means)) != found.channels:
        return False
    values = variables(element.value for element in (found.var, *means))
    for value in values:  # It grows as the search goes on.
        node = graph.producer(value)
        if node is None:
            continue
        operands = [v for v in variables(node.eqn.invars) if v not in values]
        # A stored array may be a slice of a larger one.
        shrinks = node.name not in ("slice", "dynamic_slice", "split", "unstack", "get") and any(
            getattr(v.aval, "size", 0) > getattr(value.aval, "size", 0) for v in operands
        )
        if shrinks or node.name in SUMS or len(values) > _MOST_VALUES:
            return False
        values += operands if node.name not in ("slice", "dynamic_slice", "split") else ()
    return True


def is_training(
    graph: Graph, found: Normalisation, statistics: Statistics, sample: Sample | None
) -> bool:
    """Under a vmap the examples can lie on any axis, and only a running average shows them."""
    if sample and _is_averaged(graph, statistics.values("var", sample)):
        return True
    return statistics.spans_examples and not is_other_norm(graph, found)


def _is_averaged(graph: Graph, variances: Iterable[Element]) -> bool:
    values = variables(element.value for element in variances)
    size = type_of(values[0]).size
    for value in values:
        for node in graph.readers(value) if len(values) < _MOST_VALUES else ():
            if node.name in ("add", "sub"):
                other = matching.other_operand(node, value)
                if isinstance(other, Var) and matching.constant(graph, other) is None:
                    stored = elements.source(graph, Element.each(other))
                    # A scalar is an epsilon, even beside a single variance.
                    if stored.index and stored.size == size:
                        return True
            elif node.name in ("mul", "stop_gradient") or views.is_view(node):
                values.append(node.result)
    return False


def is_other_norm(graph: Graph, found: Normalisation) -> bool:
    """A layer norm's scale varies along the axes that it reduces. Weights are standardised too."""
    path = matching.downstream(graph, found.y)
    node = graph.only_reader(path.end)
    if node and node.name == "conv_general_dilated":
        return node.eqn.invars[1] is path.end
    if node is None or node.name != "mul" or found.scale.symbols:
        return False
    factor = matching.spread(graph, matching.other_operand(node, path.end), len(path.labels))
    axes = {path.labels[axis] for axis in factor.varies_along}
    return (
        bool(axes) and axes.isdisjoint(found.channel_axes) and type_of(factor.source).dtype != bool
    )
