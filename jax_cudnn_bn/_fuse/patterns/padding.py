"""A strided convolution that reads y is padded evenly, so that y need not be copied for it."""

import functools
from numbers import Integral

from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import convolutions
from jax_cudnn_bn._routing import convolution_rules


def even_out(unit: Unit) -> None:
    # The dropped results have zero cotangents, which would not hide a NaN in y. Without a residual
    # or a branch, a NaN fills its whole channel anyway.
    problem, y = unit.problem, matching.downstream(unit.graph, unit.y).end
    node = unit.graph.only_reader(y)
    if problem.norm.frozen or problem.norm.has_residual or problem.branch_shape is not None:
        return
    if node is None or not _pads_unevenly(node) or node.eqn.invars[0] is not y:
        return
    if convolution_rules.even_padding_pays(type_of(y), type_of(node.result)):
        rewritten = functools.partial(convolutions.evenly_padded, params=node.eqn.params)
        unit.rewrite_for_nvidia(node, rewritten)
        unit.set_call(unit.call.with_neighbours(reader="memory"))
        unit.notes.append("on NVIDIA GPUs, the convolution after it is padded evenly")


def _pads_unevenly(node: Node) -> bool:
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    params, result = node.eqn.params, type_of(node.result)
    return (
        all(n == 1 for n in params["lhs_dilation"])
        and all(result.sharding.spec[a] is None for a in params["dimension_numbers"].out_spec[2:])
        and all(isinstance(edge, Integral) for edges in params["padding"] for edge in edges)
        and all(0 <= low <= high for low, high in params["padding"])
        and any(low < high for low, high in params["padding"])
    )
