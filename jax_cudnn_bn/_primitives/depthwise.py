"""The input gradient of a strided depthwise convolution, in one elementwise pass.

XLA would write the cotangent out with zeros between its elements, and convolve that.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._primitives.tangents import by_pullback

Convolve = Callable[[jax.Array, jax.Array], jax.Array]


def with_direct_gradient(convolve: Convolve, params: dict[str, Any]) -> Convolve:
    """`params` are those of the `conv_general_dilated` that `convolve` computes."""

    @jax.custom_jvp
    def convolution(x: jax.Array, weights: jax.Array) -> jax.Array:
        return convolve(x, weights)

    @convolution.defjvp
    def _(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (x, weights), (dx, dweights), result = operands, tangents, convolution(*operands)
        pullback = functools.partial(_input_gradient, params, x.shape)
        return result, by_pullback(pullback, weights, dx, result) + convolve(x, dweights)

    return convolution


def _input_gradient(
    params: dict[str, Any], shape: tuple[int, ...], weights: jax.Array, cotangent: jax.Array
) -> jax.Array:
    """Each spatial axis is viewed as (block, place in the block), with one stride to a block."""
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    strides, starts = params["window_strides"], [low for low, _ in params["padding"]]
    lengths, zero = [shape[axis] for axis in x_axes[2:]], np.zeros((), cotangent.dtype)
    weights = lax.transpose(weights, (weight_axes[1], *weight_axes[2:], weight_axes[0]))
    cotangent = lax.transpose(cotangent, (result_axes[0], *result_axes[2:], result_axes[1]))

    # How many windows can cover an element, and how many blocks x has once it is padded.
    overlaps = [math.ceil(n / s) for n, s in zip(weights.shape[1:-1], strides, strict=True)]
    blocks = [math.ceil((a + n) / s) for a, n, s in zip(starts, lengths, strides, strict=True)]
    spans = zip(overlaps, strides, weights.shape[1:-1], strict=True)
    weights = lax.pad(weights, zero, _spatial([(0, k * s - n, 0) for k, s, n in spans]))
    counts = zip(overlaps, blocks, cotangent.shape[1:-1], strict=True)
    cotangent = lax.pad(cotangent, zero, _spatial([(k - 1, b - n, 0) for k, b, n in counts]))

    total: Any = np.float32(0)
    for shifts in itertools.product(*map(range, overlaps)):
        share, taps = cotangent, weights
        for axis, shift in enumerate(shifts):
            first, stride = overlaps[axis] - 1 - shift, strides[axis]
            share = lax.slice_in_dim(share, first, first + blocks[axis], axis=1 + axis)
            taps = lax.slice_in_dim(taps, shift * stride, (shift + 1) * stride, axis=1 + axis)
        share = lax.expand_dims(share, [2 + 2 * axis for axis in range(len(shifts))])
        taps = lax.expand_dims(taps, [1 + 2 * axis for axis in range(len(shifts))])
        total = total + share.astype(jnp.float32) * taps.astype(jnp.float32)

    sizes = [count * stride for count, stride in zip(blocks, strides, strict=True)]
    dx = total.astype(cotangent.dtype).reshape(total.shape[0], *sizes, total.shape[-1])
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        dx = lax.slice_in_dim(dx, start, start + length, axis=1 + axis)
    layout = (0, dx.ndim - 1, *range(1, dx.ndim - 1))
    return lax.transpose(dx, [layout[role] for role in np.argsort(x_axes)])


def _spatial(edges: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    return [(0, 0, 0), *edges, (0, 0, 0)]
