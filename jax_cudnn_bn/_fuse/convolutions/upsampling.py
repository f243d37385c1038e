"""A transposed convolution that reads y, and whose windows do not overlap, becomes a product."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching, nvidia
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.nvidia import Form, Operation
from jax_cudnn_bn._fuse.unit import Unit


def as_product(context: Context, unit: Unit) -> None:
    y = matching.after(context.graph, unit).end
    for node in context.graph.readers(y):
        is_wanted = _tiles_its_result(node) and node.eqn.invars[0] is y and context.is_free(node)
        if is_wanted and type_of(y).dtype in (jnp.float16, jnp.bfloat16):
            nvidia.rewrite(unit, Form.of(node, by_depth_to_space))
            unit.notes.append("on NVIDIA GPUs, the transposed convolution after it is a product")


def by_depth_to_space(convolution: Operation, x: jax.Array, weights: jax.Array) -> jax.Array:
    """A transposed convolution whose window is its stride: each input makes one whole patch.

    cuDNN can be very slow at the gradient of this, while a matrix product never is.
    """
    params = convolution.params
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    x = lax.transpose(x, (x_axes[0], *x_axes[2:], x_axes[1]))
    weights = lax.rev(weights, weight_axes[2:])
    weights = lax.transpose(weights, (weight_axes[1], *weight_axes[2:], weight_axes[0]))
    last, contraction = x.ndim - 1, (((x.ndim - 1,), (0,)), ((), ()))
    patches = lax.dot_general(
        x, weights, contraction, params["precision"], params["preferred_element_type"]
    )
    pairs = [(axis, last - 1 + axis) for axis in range(1, last)]
    patches = lax.transpose(patches, (0, *(a for pair in pairs for a in pair), patches.ndim - 1))
    sizes = (x.shape[axis] * weights.shape[axis] for axis in range(1, last))
    result = patches.reshape(x.shape[0], *sizes, weights.shape[-1])
    return nvidia.from_channels_last(result, result_axes)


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
