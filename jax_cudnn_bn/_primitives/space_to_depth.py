"""A strided convolution of few input channels, as one of stride 1 over more.

cuDNN runs 3 input channels far below its speed. Moving each patch of one stride into the channels
turns 7×7 over 3 channels at stride 2 into 4×4 over 16, with the same parameters.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CHANNELS = 4


def convolve(x: jax.Array, weights: jax.Array, params: dict[str, Any]) -> jax.Array:
    """The same as a `conv_general_dilated` equation with these parameters."""
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    strides = params["window_strides"]
    x = lax.transpose(x, (x_axes[0], *x_axes[2:], x_axes[1]))
    weights = lax.transpose(weights, (weight_axes[0], *weight_axes[2:], weight_axes[1]))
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
    return lax.transpose(result, [layout[role] for role in np.argsort(result_axes)])


def _to_depth(array: jax.Array, edges: list[tuple[int, int, int]], strides: Any) -> jax.Array:
    """Each edge is the padding before, after, and then some more after.

    The second is negative where the convolution reads no further. What it cuts must not come
    back, since a zero weight would not hide a NaN.
    """
    zero, channels = np.zeros((), array.dtype), (0, CHANNELS - array.shape[-1], 0)
    array = lax.pad(array, zero, [(0, 0, 0), *((low, high, 0) for low, high, _ in edges), channels])
    array = lax.pad(array, zero, [(0, 0, 0), *((0, more, 0) for *_, more in edges), (0, 0, 0)])
    blocks = [length // stride for length, stride in zip(array.shape[1:-1], strides, strict=True)]
    split = [size for pair in zip(blocks, strides, strict=True) for size in pair]
    sharding = jax.typeof(array).sharding
    by_example = (
        sharding.update(spec=jax.P(sharding.spec[0])) if sharding.mesh.explicit_axes else None
    )
    array = lax.reshape(array, (array.shape[0], *split, CHANNELS), out_sharding=by_example)
    last = array.ndim - 1
    array = jnp.transpose(array, (0, *range(1, last, 2), *range(2, last, 2), last))
    return lax.collapse(array, 1 + len(blocks))
