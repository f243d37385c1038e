"""A squeeze-and-excite block's gate scales the weights of the pointwise layer after it.

Each example then has weights of its own, and the gated tensor is never written.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import draft, matching
from jax_cudnn_bn._fuse.convolutions import pointwise, products
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.nvidia import Form, Operation
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._fuse.views import Path

# An example's weights must be well below its input in size.
_LEAST_PIXELS_PER_OUTPUT = 1.5
_LEAST_BYTES = 8 << 20


def absorb(context: Context, unit: Unit) -> None:
    graph, found = context.graph, matching.layer_before(context.graph, unit.head)
    if not found or not context.is_free(layer := found[1]) or not _is_pointwise(layer):
        return
    x, weights = layer.eqn.invars
    source = matching.private_source(graph, Path.at(x)) if isinstance(x, Var) else None
    if not source or source[1].eqn.primitive is not primitives.mul_p:
        return
    path, product = source
    sizes = zip(type_of(x).shape, path.labels, strict=True)
    if not context.is_free(product) or any(n != 1 and axis is None for n, axis in sizes):
        return
    for y, factor in (product.eqn.invars, product.eqn.invars[::-1]):
        gate = matching.spread(graph, factor, type_of(y).ndim or type_of(x).ndim)
        is_gate = y.aval == product.result.aval and context.draft.needs([gate.source], [y])  # type: ignore[list-item]
        if is_gate and _pays(context, layer, type_of(gate.source).size):
            break
    else:
        return

    def compute(y: jax.Array, given: jax.Array, weights: jax.Array) -> list[jax.Array]:
        form = Form(layer, by_gated_weights, plain=_by_gated_input)
        return [form(path.follow(y), path.follow(gate.array(given)), weights)]

    inputs = y, gate.source, weights
    unit.beside.append(draft.definition(layer.eqn, inputs, layer.eqn.outvars, compute))
    unit.taken += [product, layer]
    unit.before.insert(0, "excitation")


def _is_pointwise(node: Node) -> bool:
    """A gated float16 weight could lose its digits."""
    if node.eqn.primitive is primitives.dot_general_p:
        is_dense = type_of(node.eqn.invars[1]).ndim == 2 and not any(
            node.eqn.params["dimension_numbers"][1]
        )
        is_taken = is_dense and pointwise.is_plain(node)
    else:
        is_taken = pointwise.is_convolution(node)
    return is_taken and type_of(node.result).dtype in (jnp.bfloat16, jnp.float32)


def _pays(context: Context, layer: Node, gate_size: Any) -> bool:
    x, result = layer.eqn.invars[0], type_of(layer.result)
    if not all(isinstance(n, int) for n in (type_of(x).size, context.scope.size_of(x))):
        return False
    if context.scope.ignores_sizes or not result.size:
        return gate_size < type_of(x).size
    # With c inputs and k outputs, the weights have c k elements, and the result k / c times x's.
    outputs = math.isqrt(type_of(layer.eqn.invars[1]).size * result.size // type_of(x).size)
    is_large = context.scope.size_of(x) * result.dtype.itemsize >= _LEAST_BYTES
    return is_large and type_of(x).size >= _LEAST_PIXELS_PER_OUTPUT * outputs * gate_size


def _by_gated_input(layer: Operation, y: jax.Array, gate: jax.Array, weights: jax.Array) -> Any:
    return layer(y * gate, weights)


def by_gated_weights(layer: Operation, y: jax.Array, gate: jax.Array, weights: jax.Array) -> Any:
    """`gate` has y's rank."""
    y, weights, (of_y, of_weights, of_result) = products.as_einsum(layer, 1, y, weights)
    constant = [axis for axis, size in enumerate(gate.shape) if size == 1]
    of_gate = "".join(letter for axis, letter in enumerate(of_y) if axis not in constant)
    of_gated = "".join(letter for letter in of_gate if letter not in of_weights) + of_weights
    gate = lax.squeeze(gate, constant)
    gated = _along(gate, of_gate, of_gated) * _along(weights, of_weights, of_gated)
    return pointwise.multiplied(layer, y, gated.astype(y.dtype), (of_y, of_gated, of_result))


def _along(array: jax.Array, own: str, wanted: str) -> jax.Array:
    """In float32, in which its gradient is then summed."""
    array = lax.transpose(array, [own.index(letter) for letter in wanted if letter in own])
    new = [axis for axis, letter in enumerate(wanted) if letter not in own]
    return lax.expand_dims(array.astype(jnp.float32), new)
