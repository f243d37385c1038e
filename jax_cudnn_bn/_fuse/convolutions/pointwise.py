"""In a network with depthwise layers, the 1×1 convolutions become products of matrices.

Such a network is many short kernels. XLA keeps convolutions out of its CUDA graphs, and the host
then cannot launch them as fast as they run.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import primitives

from jax_cudnn_bn._fuse import nvidia
from jax_cudnn_bn._fuse.convolutions import products
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.nvidia import Form, Operation
from jax_cudnn_bn._fuse.unit import Unit

NOTE = "on NVIDIA GPUs, a 1×1 convolution near it is a product"


def absorb(context: Context, units: dict[Node, Unit]) -> None:
    """For those that no unit has taken. Each is listed with the norm after it."""
    unit = next(reversed(units.values()), None)
    for node in reversed(context.graph.nodes if context.reserved else ()):
        unit = units.get(node, unit)
        if unit and (faster := form(context, node)):
            nvidia.rewrite(unit, faster)
            unit.notes.append(NOTE)


def form(context: Context, node: Node) -> Form | None:
    is_wanted = context.reserved and context.allows("product") and context.is_free(node)
    return Form.of(node, _by_product) if is_wanted and is_convolution(node) else None


def is_convolution(node: Node) -> bool:
    """Whether it is 1×1, with no stride, and of one type."""
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    is_unstrided = all(n == 1 for n in node.eqn.params["window_strides"])
    return is_unstrided and products.is_product(node.eqn) and is_plain(node)


def is_plain(layer: Node) -> bool:
    """Whether it has one floating-point type, and is sharded at most by examples."""
    x, weights, result = map(type_of, (*layer.eqn.invars, layer.result))
    is_whole = not any(x.sharding.spec[1:]) and not any(weights.sharding.spec)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return is_whole and is_float and x.dtype == weights.dtype == result.dtype


def _by_product(convolution: Operation, x: jax.Array, weights: jax.Array) -> jax.Array:
    return multiplied(convolution, *products.as_einsum(convolution, 1, x, weights))


def multiplied(layer: Operation, x: jax.Array, weights: jax.Array, labels: products.Labels) -> Any:
    return jnp.einsum(
        "{},{}->{}".format(*labels),
        x,
        weights,
        precision=layer.params["precision"],
        preferred_element_type=x.dtype,
    )
