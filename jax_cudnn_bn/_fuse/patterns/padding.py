"""A strided convolution that reads y is spared the padded copies that XLA would make for it."""

import functools
from numbers import Integral

from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import convolutions, depthwise
from jax_cudnn_bn._routing import convolution_rules


def spare_copies(unit: Unit) -> None:
    # Both forms multiply more values by zero, which would not hide a NaN. Without a residual or a
    # branch, a NaN fills its whole channel anyway.
    problem, y = unit.problem, matching.downstream(unit.graph, unit.y).end
    node = unit.graph.only_reader(y)
    if problem.norm.frozen or problem.norm.has_residual or problem.branch_shape is not None:
        return
    if node is None or not _is_plain(node) or node.eqn.invars[0] is not y:
        return
    params, changes = node.eqn.params, []
    convolve: depthwise.Convolve = functools.partial(node.eqn.primitive.bind, **params)
    is_uneven = any(low < high for low, high in params["padding"])
    if is_uneven and convolution_rules.even_padding_pays(type_of(y), type_of(node.result)):
        convolve = functools.partial(convolutions.evenly_padded, params=params)
        unit.set_call(unit.call.with_neighbours(reader="memory"))
        changes.append("is padded evenly")
    if _is_strided_depthwise(node) and problem.mask_shape is None:
        weights = type_of(node.eqn.invars[1])
        window = [weights.shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
        if convolution_rules.direct_gradient_pays(type_of(y), window, params["window_strides"]):
            convolve = depthwise.with_direct_gradient(convolve, params)
            changes.append("gets its input gradient in one pass")
    if changes:
        unit.rewrite_for_nvidia(node, convolve)
        unit.notes.append(f"on NVIDIA GPUs, the convolution after it {' and '.join(changes)}")


def _is_plain(node: Node) -> bool:
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    params, result = node.eqn.params, type_of(node.result)
    return (
        all(n == 1 for n in params["lhs_dilation"])
        and all(result.sharding.spec[a] is None for a in params["dimension_numbers"].out_spec[2:])
        and all(isinstance(edge, Integral) for edges in params["padding"] for edge in edges)
        and all(0 <= low <= high for low, high in params["padding"])
    )


def _is_strided_depthwise(node: Node) -> bool:
    params, x, result = node.eqn.params, type_of(node.eqn.invars[0]), type_of(node.result)
    x_axes, _, result_axes = params["dimension_numbers"]
    return (
        params["feature_group_count"] == x.shape[x_axes[1]] == result.shape[result_axes[1]]
        and all(n == 1 for n in (params["batch_group_count"], *params["rhs_dilation"]))
        and max(params["window_strides"], default=1) > 1
        and all(isinstance(size, int) and size for size in (*x.shape, *result.shape))
        and x.dtype == result.dtype
        and not x.sharding.mesh.explicit_axes
    )
