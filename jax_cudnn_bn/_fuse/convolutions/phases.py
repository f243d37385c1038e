"""A 3×3 convolution of a doubled image runs on the image itself, with 4/9 of the products.

Along each axis, taps a, b, c meet only two pixels: an even result weighs them by a and b + c, and
an odd one by a + b and c. So each of the four *phases* of the result is a 2×2 convolution.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var, primitives

from jax_cudnn_bn._fuse import nvidia
from jax_cudnn_bn._fuse.convolutions import doubling, pointwise, windows
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._fuse.matching import Context
from jax_cudnn_bn._fuse.nvidia import Form, Operation
from jax_cudnn_bn._fuse.unit import Unit
from jax_cudnn_bn._ops.convolution import Window

NOTE = "on NVIDIA GPUs, the convolution of a doubled image near it runs on the small one"
_LEAST_BYTES = 16 << 20
_LEAST_INPUTS = 64
# The phases have a row and a column to spare.
_LEAST_SIDE = 16
_CHANNELS_LAST = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))


def absorb(context: Context, units: dict[Node, Unit]) -> None:
    """For those that no unit has taken. Each is listed with the norm after it."""
    unit = next(reversed(units.values()), None)
    for node in reversed(context.graph.nodes):
        unit = units.get(node, unit)
        image = unit and _is_plain(node) and doubling.halved(context.graph, node)
        if not unit or not image or not context.is_free(node):
            continue
        if reason := _why_it_cannot(context, node) or _why_it_does_not_pay(context, node):
            unit.notes.append(f"the convolution of a doubled image near it stays: {reason}")
        else:
            nvidia.rewrite(unit, Form(node, by_phases, plain=_as_written), image)
            unit.notes.append(NOTE)


def _is_plain(node: Node) -> bool:
    if node.eqn.primitive is not primitives.conv_general_dilated_p:
        return False
    params, (x, weights) = node.eqn.params, map(type_of, node.eqn.invars)
    groups = params["feature_group_count"], params["batch_group_count"]
    return (
        all(isinstance(size, int) and size for size in (*x.shape, *weights.shape))
        and all(n == 1 for n in (*groups, *params["lhs_dilation"]))
        and windows.of_node(node) == [Window(3, padding=(1, 1))] * 2
        and pointwise.is_plain(node)
        and not x.sharding.mesh.explicit_axes
    )


def _why_it_cannot(context: Context, node: Node) -> str | None:
    x = node.eqn.invars[0]
    if type_of(x).dtype not in (jnp.bfloat16, jnp.float32):
        return "only bfloat16 and float32 are taken, and in float16 a sum of taps could overflow"
    if not isinstance(x, Var) or x not in context.rounded():
        return "no norm comes before it, and on such input summed taps could lose accuracy"
    return None


def _why_it_does_not_pay(context: Context, node: Node) -> str | None:
    if context.scope.ignores_sizes:
        return None
    x, weights = map(type_of, node.eqn.invars)
    x_axes, weight_axes, _ = node.eqn.params["dimension_numbers"]
    channels, inputs = (weights.shape[axis] for axis in weight_axes[:2])
    if channels > inputs:
        return "it adds channels, which would have to be interleaved"
    is_large = context.scope.is_large(node.result, x.dtype, _LEAST_BYTES)
    if not is_large or inputs < _LEAST_INPUTS or min(x.shape[a] for a in x_axes[2:]) < _LEAST_SIDE:
        return "it is too small for another form to pay"
    return None


def _as_written(convolution: Operation, image: jax.Array, weights: jax.Array) -> jax.Array:
    for axis in convolution.params["dimension_numbers"].lhs_spec[2:]:
        image = image.repeat(2, axis)
    return convolution(image, weights)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def by_phases(convolution: Operation, image: jax.Array, weights: jax.Array) -> jax.Array:
    """One convolution makes all four, as channels. XLA interleaves them as it adds a bias."""
    x_axes, weight_axes, result_axes = convolution.params["dimension_numbers"]
    image = lax.transpose(image, (x_axes[0], *x_axes[2:], x_axes[1]))
    batch, height, width, inputs = image.shape
    taps = lax.transpose(_summed(weights, weight_axes[2:]), (*weight_axes[2:], *weight_axes[1::-1]))
    # A window's odd result comes before its even one.
    taps = lax.rev(taps.reshape(2, 2, 2, 2, inputs, -1), (1, 3))
    taps = taps.transpose(0, 2, 4, 1, 3, 5).reshape(2, 2, inputs, -1)
    phases = convolution(image, taps, dimension_numbers=_CHANNELS_LAST)
    phases = phases.reshape(batch, height + 1, width + 1, 2, 2, -1).swapaxes(2, 3)
    result = phases.reshape(batch, 2 * height + 2, 2 * width + 2, -1)[:, 1:-1, 1:-1]
    return nvidia.from_channels_last(result, result_axes)


@functools.partial(by_phases.defjvp, symbolic_zeros=True)
def _by_phases_jvp(convolution: Operation, operands: Any, tangents: Any) -> Any:
    """The image's gradient is one 4×4 convolution at a stride of 2.

    That of the weights stays as written, since cuDNN is slow at that of the phases. It doubles
    the image only then, so that the small one is kept.
    """
    (image, weights), (dimage, dweights), terms = operands, tangents, []
    if not isinstance(dimage, SymbolicZero):
        taps = _summed(weights, convolution.params["dimension_numbers"].rhs_spec[2:])
        terms.append(convolution(dimage, taps, padding=((2, 2),) * 2, lhs_dilation=(2, 2)))
    if not isinstance(dweights, SymbolicZero):
        terms.append(jax.checkpoint(_as_written, static_argnums=0)(convolution, image, dweights))
    return by_phases(convolution, image, weights), functools.reduce(jnp.add, terms)


def _summed(weights: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """From a, b, c to a, a + b, b + c, c along each axis, rounded once."""
    taps = weights.astype(jnp.float32)
    for axis in axes:
        a, b, c = jnp.split(taps, 3, axis)
        taps = jnp.concatenate([a, a + b, b + c, c], axis)
    return taps.astype(weights.dtype)
