"""Reads a 1×1 convolution or a dense layer as a product with a matrix, for our kernels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, primitives

from jax_cudnn_bn._fuse import matching
from jax_cudnn_bn._fuse.convolutions import products
from jax_cudnn_bn._fuse.graph import Atom, Graph, type_of
from jax_cudnn_bn._fuse.unit import Operand
from jax_cudnn_bn._fuse.views import Labels


class Product(NamedTuple):
    """Attributes:
    x: laid out like the result.
    weights: as (inputs, channels).
    labels: for the axes of the result, among those of the layer's own x. Strides are None.
    """

    x: Operand
    weights: Operand
    labels: Labels


def read(graph: Graph, eqn: JaxprEqn, axis: int) -> Product | None:
    """`axis` is that of the result's channels."""
    reader = _READERS.get(eqn.primitive)
    product = reader(eqn, axis) if reader else None
    return product and product._replace(weights=_unrounded(graph, product.weights))


def channel_axis(eqn: JaxprEqn, x: Atom) -> int | None:
    """Where the result's channels would be, if the equation is a layer on x."""
    if eqn.primitive is primitives.conv_general_dilated_p:
        return eqn.params["dimension_numbers"].out_spec[1] if eqn.invars[0] is x else None
    if eqn.primitive is primitives.dot_general_p:
        return type_of(eqn.outvars[0]).ndim - 1 if eqn.invars[0] is x else 0
    return None


def precision(eqn: JaxprEqn) -> lax.Precision:
    """The higher of its operands'. The highest stands for an algorithm."""
    levels = eqn.params["precision"] or (lax.Precision.DEFAULT,)
    is_pair = isinstance(levels, tuple) and all(isinstance(n, lax.Precision) for n in levels)
    return max(levels, key=lambda level: level.value) if is_pair else lax.Precision.HIGHEST


def unlike_the_kernels(eqn: JaxprEqn, axis: int) -> str | None:
    result = type_of(eqn.outvars[0])
    if any(type_of(operand).dtype != result.dtype for operand in eqn.invars):
        return "its operands and its result differ in type"
    if isinstance(eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return f"its precision names the algorithm {eqn.params['precision']}"
    if result.sharding.spec[axis] is not None:
        return "its channels are sharded"
    return None


def _unrounded(graph: Graph, matrix: Operand) -> Operand:
    """XLA drops the rounding of a product's gradient that is widened again. So must the kernels."""
    source, arranged = matching.unrounded(graph, *matrix.sources)
    is_single = type_of(source).dtype == np.float32
    return Operand((source,), lambda array: matrix.make(arranged(array))) if is_single else matrix


def _convolution(eqn: JaxprEqn, axis: int) -> Product | None:
    params, (x, weights) = eqn.params, eqn.invars
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    if not products.is_product(eqn) or axis != result_axes[1]:
        return None
    strides = {a: n for a, n in zip(x_axes[2:], params["window_strides"], strict=True) if n > 1}
    order = [x_axes[role] for role in np.argsort(result_axes)]

    def rows(x: jax.Array) -> jax.Array:
        for spatial, stride in strides.items():
            x = lax.slice_in_dim(x, 0, None, stride, spatial)
        return lax.transpose(x, order)

    def matrix(weights: jax.Array) -> jax.Array:
        weights = lax.transpose(weights, (weight_axes[1], weight_axes[0], *weight_axes[2:]))
        return lax.squeeze(weights, range(2, weights.ndim))

    labels = [None if own in strides else own for own in order]
    return Product(Operand((x,), rows), Operand((weights,), matrix), labels)


def _dense(eqn: JaxprEqn, axis: int) -> Product | None:
    contracted, batched = eqn.params["dimension_numbers"]
    if any(batched) or len(contracted[0]) != 1:
        return None
    # The result has the left operand's other axes, and then the right one's.
    side = int(axis >= type_of(eqn.invars[0]).ndim - 1)
    x, weights, (summed,) = eqn.invars[1 - side], eqn.invars[side], contracted[1 - side]
    if type_of(weights).ndim != 2:
        return None
    labels: Labels = [own for own in range(type_of(x).ndim) if own != summed]
    labels.insert(axis, summed)
    return Product(
        Operand((x,), lambda x: jnp.moveaxis(x, summed, axis)),
        Operand((weights,), lambda weights: weights.T if contracted[side][0] else weights),
        labels,
    )


_READERS = {primitives.conv_general_dilated_p: _convolution, primitives.dot_general_p: _dense}
