"""A convolution's weight gradient reaches the optimiser in the weights' own layout.

cuDNN writes it in another. XLA would transpose it inside the optimiser's update, which then cannot
work in place, and would copy the weights and each of their moments afterwards.
"""

from collections.abc import Iterable

import jax
from jax.core import Tracer
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import draft, matching
from jax_cudnn_bn._fuse.convolutions import products
from jax_cudnn_bn._fuse.graph import Graph, Node, renamed, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._kernels import cuda
from jax_cudnn_bn._primitives.row_major import with_row_major_gradient

NAME = "weight gradient"


def keep_layout(context: Context, units: Iterable[Unit], graph: Graph) -> Graph:
    """`graph` is what the units have made of the context's."""
    if not context.allows(NAME) or all(unit.is_declined for unit in units):
        return graph
    places = {
        weights: node.eqn
        for node in context.graph.nodes
        if _gains(context, node) and (weights := _given_weights(context.graph, node))
    }
    names = {weights: Var(weights.aval) for weights in places}
    first = [draft.definition(places[old], [old], [new], _marked) for old, new in names.items()]
    eqns = {
        node: node.eqn.replace(invars=renamed(node.eqn.invars, names))
        for weights in names
        for node in graph.readers(weights)
    }
    if not eqns:
        return graph
    return Graph([*first, *graph.with_equations(eqns).nodes], graph.outputs, graph.constants)


def _gains(context: Context, node: Node) -> bool:
    """In float32, the transposes that XLA then makes cost as much as the copies."""
    if node.eqn.primitive is not primitives.conv_general_dilated_p or node in context.reserved:
        return False
    is_product = bool(context.reserved) and products.is_product(node.eqn)
    return type_of(node.eqn.invars[1]).dtype in cuda.HALF and not is_product


def _given_weights(graph: Graph, node: Node) -> Var | None:
    weights, _ = matching.unrounded(graph, node.eqn.invars[1])
    if not isinstance(weights, Var) or graph.producer(weights):
        return None
    is_fixed = weights in graph.constants and not isinstance(graph.constants[weights], Tracer)
    return None if is_fixed else weights


def _marked(weights: jax.Array) -> list[jax.Array]:
    return [with_row_major_gradient(weights)]
