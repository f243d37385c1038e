"""A 1×1 convolution or a dense layer whose result only the norm reads moves into the call.

A frozen norm is then applied in float32 as the kernel stores, where folding would cost accuracy.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jax_cudnn_bn._fuse import deciding, matching
from jax_cudnn_bn._fuse.convolutions import products
from jax_cudnn_bn._fuse.graph import Graph, type_of, variables
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.patterns import readers
from jax_cudnn_bn._fuse.unit import Operand, Unit, unit_at
from jax_cudnn_bn._fuse.views import Path
from jax_cudnn_bn._ops.pointwise import Pointwise


class Product(NamedTuple):
    """Operands that are laid out like the result, and as (inputs, channels)."""

    x: Operand
    weights: Operand


def absorb(context: Context, unit: Unit) -> None:
    graph, problem = context.graph, unit.problem
    if not (unit.is_training or unit.is_left_to_xla):
        return
    if unit.head is None or problem.layers or len(problem.stats_axes) != 1:
        return
    path = matching.upstream(graph, unit.head.start) + unit.head
    node, axis = graph.producer(path.start), path.labels[unit.norm.channel_axes[0]]
    read = node and context.is_free(node) and _READERS.get(node.eqn.primitive)
    product = read(node.eqn, axis) if node and read and axis is not None else None
    if node is None or product is None:
        return
    if unit.norm.frozen:
        problem = problem.with_settings(forward_mode=True).with_surroundings(reader="memory")
    (channels,), weights = problem.stats_shape, _unrounded(graph, product.weights)
    stored = type_of(*weights.sources)
    layer = Pointwise(stored.size // channels, channels, stored.dtype)
    x_shape = [layer.inputs if a in problem.stats_axes else n for a, n in enumerate(problem.shape)]
    problem = problem.replace(source=layer, x_shape=tuple(x_shape))
    reason = (
        ("its result is read elsewhere too" if not graph.only_reader(unit.head.start) else None)
        or _unlike_the_kernels(node.eqn, axis)
        or deciding.refusal(unit, problem)
        or (_fused_by_xla(context, unit) if unit.norm.frozen else None)
    )
    if reason:
        unit.notes.append(f"the layer before it stays: {reason}")
        return
    unit.operands["x"] = product.x._replace(make=lambda x: path.follow(product.x.make(x)))
    unit.operands["weights"] = weights
    unit.head = None
    unit.taken += [node, *path.nodes]
    unit.take_source(problem, "linear")


def _fused_by_xla(context: Context, unit: Unit) -> str | None:
    """What would need a pass of its own, once a frozen norm beside it has become a kernel."""
    graph, y = context.graph, matching.after(context.graph, unit).end
    is_stored = unit.norm.copy_dtype is not None or graph.is_output(y)
    if not (is_stored or readers.reaches_memory(context, y)):
        return "XLA fuses the norm with what follows"
    for residual in variables(unit.operands.get("residual", Operand(())).sources):
        source = matching.private_source(graph, Path.at(residual))
        if source and (other := unit_at(source[1])) and other.is_left_to_xla:
            return "XLA applies the norm and its residual's in one pass"
    return None


def _unrounded(graph: Graph, matrix: Operand) -> Operand:
    """XLA drops the rounding of a product's gradient that is widened again. So must the kernels."""
    source, arranged = matching.unrounded(graph, *matrix.sources)
    is_single = type_of(source).dtype == np.float32
    return Operand((source,), lambda array: matrix.make(arranged(array))) if is_single else matrix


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


def _convolution(eqn: JaxprEqn, axis: int) -> Product | None:
    params, (x, weights) = eqn.params, eqn.invars
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    if not products.is_product(eqn) or axis != result_axes[1]:
        return None

    def rows(x: jax.Array) -> jax.Array:
        for spatial, stride in zip(x_axes[2:], params["window_strides"], strict=True):
            x = lax.slice_in_dim(x, 0, None, stride, spatial) if stride > 1 else x
        return lax.transpose(x, [x_axes[role] for role in np.argsort(result_axes)])

    def matrix(weights: jax.Array) -> jax.Array:
        weights = lax.transpose(weights, (weight_axes[1], weight_axes[0], *weight_axes[2:]))
        return lax.squeeze(weights, range(2, weights.ndim))

    return Product(Operand((x,), rows), Operand((weights,), matrix))


def _dense(eqn: JaxprEqn, axis: int) -> Product | None:
    contracted, batched = eqn.params["dimension_numbers"]
    if any(batched) or len(contracted[0]) != 1:
        return None
    # The result has the left operand's other axes, and then the right one's.
    side = int(axis >= type_of(eqn.invars[0]).ndim - 1)
    x, weights = eqn.invars[1 - side], eqn.invars[side]
    if type_of(weights).ndim != 2:
        return None
    return Product(
        Operand((x,), lambda x: jax.numpy.moveaxis(x, contracted[1 - side][0], axis)),
        Operand((weights,), lambda weights: weights.T if contracted[side][0] else weights),
    )


_READERS = {primitives.conv_general_dilated_p: _convolution, primitives.dot_general_p: _dense}
