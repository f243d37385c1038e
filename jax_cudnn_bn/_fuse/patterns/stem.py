"""The strided convolution that takes in an image is rewritten by space to depth."""

import functools
import math

import jax
from jax import lax
from jax.extend.core import primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Atom, Graph, Node, type_of
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import norm, space_to_depth
from jax_cudnn_bn._routing import stem_rule


def absorb(unit: Unit) -> None:
    # The zero weights spread a NaN in the image a little further, but no further than the
    # statistics do.
    if unit.operation is not norm.training or unit.problem.mask_shape is not None:
        return
    node = _convolution(unit.graph, unit.operands["x"])
    if node is None or not _is_stem(node):
        return
    eqn = node.eqn
    x, weights = map(type_of, eqn.invars)
    if reason := stem_rule.refusal(x, weights, eqn.params):
        unit.notes.append(f"the convolution before it stays: {reason}")
        return

    def either(x: jax.Array, weights: jax.Array) -> list[jax.Array]:
        rewritten = functools.partial(space_to_depth.convolve, params=eqn.params)
        original = functools.partial(eqn.primitive.bind, **eqn.params)
        return [lax.platform_dependent(x, weights, cuda=rewritten, default=original)]

    unit.graph.retrace([node], either, eqn.invars, eqn.outvars)
    unit.before.insert(0, "stem")


def _convolution(graph: Graph, value: Atom, may_pass_add: bool = True) -> Node | None:
    found = matching.private_source(graph, value)
    if found is None:
        return None
    eqn = found[1].eqn
    if eqn.primitive is primitives.add_p and may_pass_add:
        return next(filter(None, (_convolution(graph, v, False) for v in eqn.invars)), None)
    return found[1] if eqn.primitive is primitives.conv_general_dilated_p else None


def _is_stem(node: Node) -> bool:
    params, x = node.eqn.params, type_of(node.eqn.invars[0])
    _, features, *spatial = params["dimension_numbers"].lhs_spec
    groups = params["feature_group_count"], params["batch_group_count"]
    return (
        all(n == 1 for n in (*groups, *params["lhs_dilation"], *params["rhs_dilation"]))
        and all(
            isinstance(x.shape[a], int) and x.sharding.spec[a] is None for a in (features, *spatial)
        )
        and x.shape[features] <= space_to_depth.CHANNELS
        and math.prod(params["window_strides"]) > 1
        and type_of(node.result).size != 0
    )
