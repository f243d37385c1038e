"""Finds depthwise convolutions, each with the pad before it and the bias after it."""

import dataclasses
import functools
from collections.abc import Iterator
from numbers import Integral

import jax
import numpy as np
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import matching, views
from jax_cudnn_bn._fuse.convolutions import windows
from jax_cudnn_bn._fuse.convolutions.windows import Convolution
from jax_cudnn_bn._fuse.graph import Graph, Node, type_of
from jax_cudnn_bn._fuse.unit import Operand
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.depthwise import Depthwise


def find_all(graph: Graph) -> Iterator[tuple[Node, Convolution | str]]:
    """In the order of the program. One that no record describes comes with the reason."""
    for node in filter(_is_depthwise, graph.nodes):
        reason = _unlike_the_record(node)
        yield node, reason or _with_bias(graph, windows.read(graph, node))


def record(convolution: Convolution) -> Depthwise:
    precision, has_bias = convolution.node.eqn.params["precision"], convolution.bias is not None
    return Depthwise(convolution.windows, precision, finishes=has_bias)


def _is_depthwise(node: Node) -> bool:
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    x, params = node.eqn.invars[0], node.eqn.params
    channels = type_of(x).shape[params["dimension_numbers"].lhs_spec[1]]
    return isinstance(x, Var) and params["feature_group_count"] == channels != 1


def _unlike_the_record(node: Node) -> str | None:
    params, result = node.eqn.params, type_of(node.result)
    x, weights = map(type_of, node.eqn.invars)
    _, features, *spatial = params["dimension_numbers"].lhs_spec
    if result.shape[params["dimension_numbers"].out_spec[1]] != x.shape[features]:
        return "it makes several channels of each"
    if any(n != 1 for n in params["lhs_dilation"]):
        return "it is transposed"
    if not x.dtype == weights.dtype == result.dtype:
        return "its operands and its result differ in type"
    if not all(isinstance(n, Integral) for n in (*weights.shape, *np.ravel(params["padding"]))):
        return "its window or its padding has a symbolic size"
    if any(x.sharding.spec[a] is not None for a in (features, *spatial)) or any(
        weights.sharding.spec
    ):
        return "it is sharded other than by examples"
    if result.size == 0 or all(window.size == 1 for window in windows.of_node(node)):
        return "it has no window, or no result"
    return None


def _with_bias(graph: Graph, convolution: Convolution) -> Convolution:
    path = convolution.path + matching.downstream(graph, convolution.path.end, views.is_reshape)
    node, labels = graph.only_reader(path.end), path.labels
    if node is None or node.eqn.primitive is not primitives.add_p:
        return convolution
    spread = matching.spread(graph, matching.other_operand(node, path.end), len(labels))
    is_per_channel = [labels[a] for a in spread.varies_along] == [convolution.channel_axis]
    if not is_per_channel or node.result.aval != path.end.aval:
        return convolution
    bias = Operand((spread.source,), functools.partial(_vector, spread))
    return dataclasses.replace(
        convolution, path=path + Path(path.end, node.result, (), (node,)), bias=bias
    )


def _vector(spread: matching.Spread, source: jax.Array) -> jax.Array:
    return spread.array(source).ravel().astype(np.float32)
