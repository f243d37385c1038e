"""A 1×1 convolution or a dense layer whose result only the norm reads moves into the call."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.graph import Atom, type_of
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._primitives import norm, placement
from jax_cudnn_bn._routing import linear_rule
from jax_cudnn_bn._spec.operands import Arrays


class Layer(NamedTuple):
    """`arrange` lays x out like the result, and the weights as (inputs, channels)."""

    x: Atom
    weights: Atom
    arrange: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def absorb(unit: Unit) -> None:
    graph, problem, x = unit.graph, unit.joined_problem, unit.operands["x"]
    if (
        unit.operation is not norm.training
        or not isinstance(x, Var)
        or len(problem.stats_axes) != 1
    ):
        return
    path = matching.upstream(graph, x)
    node, axis = graph.producer(path.start), path.labels[unit.call.norm.channel_axes[0]]
    read = node and _READERS.get(node.eqn.primitive)
    layer = read(node.eqn, axis) if node and read and axis is not None else None
    if node is None or layer is None:
        return
    problem = problem.replace(inputs=type_of(layer.weights).size // problem.stats_shape[0])
    repeats = linear_rule.repeats_layer(problem, target=None)
    reason = (
        ("its result is read elsewhere too" if not graph.only_reader(x) else None)
        or _unlike_the_kernels(node.eqn, axis)
        or (None if repeats else linear_rule.refusal(problem, target=None))
    )
    if reason:
        unit.notes.append(f"the layer before it stays: {reason}")
        return
    call = unit.call

    def build(arrays: Arrays) -> Arrays:
        rows, weights = layer.arrange(arrays["x"], arrays["weights"])
        arrays |= {"x": path.follow(rows), "weights": weights}
        return norm.linear_training(placement.placed_like_x(arrays, call), call)

    unit.replace([node, *path.nodes], build, {"x": layer.x, "weights": layer.weights})
    unit.before.insert(0, "linear")


def _unlike_the_kernels(eqn: JaxprEqn, axis: int | None) -> str | None:
    """They multiply exactly and add in float32, which meets every level of `precision`."""
    result = type_of(eqn.outvars[0])
    if any(type_of(operand).dtype != result.dtype for operand in eqn.invars):
        return "its operands and its result differ in type"
    if isinstance(eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return f"its precision names the algorithm {eqn.params['precision']}"
    if result.sharding.spec[axis] is not None:
        return "its channels are sharded"
    return None


def _convolution(eqn: JaxprEqn, axis: int) -> Layer | None:
    params, (x, weights) = eqn.params, eqn.invars
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    sizes = [type_of(weights).shape[a] for a in weight_axes[2:]]
    groups = params["feature_group_count"], params["batch_group_count"]
    is_pointwise = all(n == 1 for n in (*sizes, *groups, *params["lhs_dilation"]))
    if not is_pointwise or any(map(any, params["padding"])) or axis != result_axes[1]:
        return None

    def arrange(x: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        for spatial, stride in zip(x_axes[2:], params["window_strides"], strict=True):
            x = lax.slice_in_dim(x, 0, None, stride, spatial) if stride > 1 else x
        x = lax.transpose(x, [x_axes[role] for role in np.argsort(result_axes)])
        weights = lax.transpose(weights, (weight_axes[1], weight_axes[0], *weight_axes[2:]))
        return x, lax.squeeze(weights, range(2, weights.ndim))

    return Layer(x, weights, arrange)


def _dense(eqn: JaxprEqn, axis: int) -> Layer | None:
    contracted, batched = eqn.params["dimension_numbers"]
    if any(batched) or len(contracted[0]) != 1:
        return None
    # The result has the left operand's other axes, and then the right one's.
    side = int(axis >= type_of(eqn.invars[0]).ndim - 1)
    x, weights = eqn.invars[1 - side], eqn.invars[side]
    if type_of(weights).ndim != 2:
        return None

    def arrange(x: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = jax.numpy.moveaxis(x, contracted[1 - side][0], axis)
        return x, weights.T if contracted[side][0] else weights

    return Layer(x, weights, arrange)


_READERS = {primitives.conv_general_dilated_p: _convolution, primitives.dot_general_p: _dense}
