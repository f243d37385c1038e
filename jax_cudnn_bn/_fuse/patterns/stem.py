"""The convolution that takes in an image is rewritten by space to depth."""

import functools
import math
from collections.abc import Callable

import jax
from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import convolutions, norm
from jax_cudnn_bn._routing import convolution_rules


def absorb(unit: Unit) -> None:
    # The zero weights spread a NaN in the image a little further, but no further than the
    # statistics do.
    if unit.operation is not norm.training or unit.problem.mask_shape is not None:
        return
    node = matching.layer_before(unit.graph, unit.operands["x"])
    if node and (faster := rewritten(unit, node)):
        unit.rewrite_for_nvidia(node, faster)
        unit.before.insert(0, "stem")


def rewritten(unit: Unit, node: Node) -> Callable[..., jax.Array] | None:
    """The faster form of the unit's layer, if it has one."""
    if node.eqn.primitive is not primitives.conv_general_dilated_p or not _is_stem(node):
        return None
    params, shape = node.eqn.params, type_of(node.result).shape
    x, weights = map(type_of, node.eqn.invars)
    if reason := convolution_rules.stem_refusal(x, params["precision"]):
        unit.notes.append(f"the convolution before it stays: {reason}")
        return None
    _, features, *_, along_row = params["dimension_numbers"].out_spec
    window, strides = (
        weights.shape[params["dimension_numbers"].rhs_spec[-1]],
        params["window_strides"],
    )
    neighbours = convolution_rules.stem_neighbours(
        shape[along_row], shape[features], window, strides[-1]
    )
    if neighbours * math.prod(strides) == 1:
        return None
    return functools.partial(convolutions.by_space_to_depth, params=params, neighbours=neighbours)


def _is_stem(node: Node) -> bool:
    params, (x, weights) = node.eqn.params, map(type_of, node.eqn.invars)
    _, features, *spatial = params["dimension_numbers"].lhs_spec
    groups = params["feature_group_count"], params["batch_group_count"]
    return (
        all(n == 1 for n in (*groups, *params["lhs_dilation"], *params["rhs_dilation"]))
        and all(
            isinstance(x.shape[a], int) and x.sharding.spec[a] is None for a in (features, *spatial)
        )
        and not any(weights.sharding.spec)
        and x.shape[features] <= convolutions.STEM_CHANNELS
        and bool(spatial)
        and type_of(node.result).size != 0
    )
