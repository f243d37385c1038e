"""A transposed convolution that reads y, and whose windows do not overlap, becomes a product."""

import functools

from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import convolutions
from jax_cudnn_bn._routing import convolution_rules


def as_product(unit: Unit) -> None:
    y = matching.downstream(unit.graph, unit.y).end
    for node in unit.graph.readers(y):
        is_wanted = _tiles_its_result(node) and node.eqn.invars[0] is y
        if is_wanted and convolution_rules.depth_to_space_pays(type_of(y)):
            rewritten = functools.partial(convolutions.by_depth_to_space, params=node.eqn.params)
            unit.rewrite_for_nvidia(node, rewritten)
            unit.notes.append("on NVIDIA GPUs, the transposed convolution after it is a product")


def _tiles_its_result(node: Node) -> bool:
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    params, (x, weights) = node.eqn.params, map(type_of, node.eqn.invars)
    window = tuple(weights.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    groups = params["feature_group_count"], params["batch_group_count"]
    return (
        all(n == 1 for n in (*groups, *params["window_strides"], *params["rhs_dilation"]))
        and window == tuple(params["lhs_dilation"])
        and max(window, default=1) > 1
        and [tuple(edges) for edges in params["padding"]] == [(n - 1, n - 1) for n in window]
        and not x.sharding.mesh.explicit_axes
        and x.size != 0
    )
