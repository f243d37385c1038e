"""Forms of a convolution that cuDNN runs faster, with the same parameters and results."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

STEM_CHANNELS = 4


def evenly_padded(x: jax.Array, weights: jax.Array, params: dict[str, Any]) -> jax.Array:
    """A `conv_general_dilated` that pads its ends more than its starts, as "SAME" often does.

    cuDNN pads both sides alike, so XLA would copy x. This pads by whole strides more, and drops the
    results that they add.
    """
    edges = list(zip(params["padding"], params["window_strides"], strict=True))
    extra = [-((low - high) // stride) for (low, high), stride in edges]
    padding = tuple(
        (low + n * stride,) * 2 for ((low, _), stride), n in zip(edges, extra, strict=True)
    )
    original = functools.partial(primitives.conv_general_dilated_p.bind, **params)
    result, shape = (
        original(x, weights, padding=padding),
        jax.eval_shape(original, x, weights).shape,
    )
    for axis, start in zip(params["dimension_numbers"].out_spec[2:], extra, strict=True):
        result = lax.slice_in_dim(result, start, start + shape[axis], axis=axis)
    return result


def by_space_to_depth(
    x: jax.Array, weights: jax.Array, params: dict[str, Any], neighbours: int
) -> jax.Array:
    """A `conv_general_dilated` of few input channels, which cuDNN runs far below its speed.

    Moving each patch of one stride into the channels turns 7×7 over 3 channels at stride 2 into
    4×4 over 16. So many `neighbours` along a row of the result first become one position.
    """
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    strides = params["window_strides"]
    x = lax.transpose(x, (x_axes[0], *x_axes[2:], x_axes[1]))
    weights = lax.transpose(weights, (weight_axes[0], *weight_axes[2:], weight_axes[1]))
    channels = len(weights)
    weights = _side_by_side(weights, strides[-1], neighbours)
    strides = (*strides[:-1], strides[-1] * neighbours)
    x_edges, weight_edges = [], []
    for length, size, stride, (low, high) in zip(
        x.shape[1:-1], weights.shape[1:-1], strides, params["padding"], strict=True
    ):
        outputs = (low + length + high - size) // stride + 1
        extra = -size % stride
        x_edges.append((low, (outputs - 1) * stride + size - low - length, extra))
        weight_edges.append((0, 0, extra))

    spatial = tuple(range(1, x.ndim - 1))
    layout = (0, x.ndim - 1, *spatial)
    result = lax.conv_general_dilated(
        _to_depth(x, x_edges, strides),
        _to_depth(weights, weight_edges, strides),
        (1,) * len(spatial),
        "VALID",
        dimension_numbers=lax.ConvDimensionNumbers(layout, layout, layout),
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
    result = _reshaped(result, *result.shape[1:-2], result.shape[-2] * neighbours, channels)
    return lax.transpose(result, [layout[role] for role in np.argsort(result_axes)])


def by_depth_to_space(x: jax.Array, weights: jax.Array, params: dict[str, Any]) -> jax.Array:
    """A transposed convolution whose window is its stride: each input makes one whole patch.

    cuDNN can be very slow at the gradient of this, while a matrix product never is.
    """
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    x = lax.transpose(x, (x_axes[0], *x_axes[2:], x_axes[1]))
    weights = lax.rev(weights, weight_axes[2:])
    weights = lax.transpose(weights, (weight_axes[1], *weight_axes[2:], weight_axes[0]))
    last, contraction = x.ndim - 1, (((x.ndim - 1,), (0,)), ((), ()))
    patches = lax.dot_general(
        x, weights, contraction, params["precision"], params["preferred_element_type"]
    )
    pairs = [(axis, last - 1 + axis) for axis in range(1, last)]
    patches = lax.transpose(patches, (0, *(a for pair in pairs for a in pair), patches.ndim - 1))
    sizes = (x.shape[axis] * weights.shape[axis] for axis in range(1, last))
    result = patches.reshape(x.shape[0], *sizes, weights.shape[-1])
    layout = (0, last, *range(1, last))
    return lax.transpose(result, [layout[role] for role in np.argsort(result_axes)])


def _side_by_side(weights: jax.Array, stride: int, copies: int) -> jax.Array:
    """Copies of the weights, as further output channels, each one stride along from the last."""
    zero, whole = np.zeros((), weights.dtype), [(0, 0, 0)] * (weights.ndim - 2)
    edges = [(n * stride, (copies - 1 - n) * stride, 0) for n in range(copies)]
    return lax.concatenate([lax.pad(weights, zero, [*whole, e, (0, 0, 0)]) for e in edges], 0)


def _reshaped(array: jax.Array, *sizes: int) -> jax.Array:
    """The first axis stays, and is the only one that may be sharded."""
    sharding = jax.typeof(array).sharding
    kept = sharding.update(spec=jax.P(sharding.spec[0])) if sharding.mesh.explicit_axes else None
    return lax.reshape(array, (array.shape[0], *sizes), out_sharding=kept)


def _to_depth(array: jax.Array, edges: list[tuple[int, int, int]], strides: Any) -> jax.Array:
    """Each edge is the padding before, after, and then some more after.

    The second is negative where the convolution reads no further. What it cuts must not come
    back, since a zero weight would not hide a NaN.
    """
    zero, channels = np.zeros((), array.dtype), (0, STEM_CHANNELS - array.shape[-1], 0)
    array = lax.pad(array, zero, [(0, 0, 0), *((low, high, 0) for low, high, _ in edges), channels])
    array = lax.pad(array, zero, [(0, 0, 0), *((0, more, 0) for *_, more in edges), (0, 0, 0)])
    blocks = [length // stride for length, stride in zip(array.shape[1:-1], strides, strict=True)]
    split = [size for pair in zip(blocks, strides, strict=True) for size in pair]
    array = _reshaped(array, *split, STEM_CHANNELS)
    last = array.ndim - 1
    array = jnp.transpose(array, (0, *range(1, last, 2), *range(2, last, 2), last))
    return lax.collapse(array, 1 + len(blocks))
