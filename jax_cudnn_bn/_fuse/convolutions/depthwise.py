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

from jax_cudnn_bn._fuse import nvidia
from jax_cudnn_bn._fuse.graph import Node, type_of
from jax_cudnn_bn._primitives.tangents import by_pullback

Convolve = Callable[[jax.Array, jax.Array], jax.Array]

_MOST_TAPS = 9  # They are unrolled.


def pays(node: Node) -> bool:
    """Whether a convolution is depthwise and strided, and its windows overlap little enough."""
    params, (x, weights) = node.eqn.params, map(type_of, node.eqn.invars)
    (x_axes, weight_axes, result_axes), result = params["dimension_numbers"], type_of(node.result)
    sizes = zip(weight_axes[2:], params["window_strides"], strict=True)
    return (
        params["feature_group_count"] == x.shape[x_axes[1]] == result.shape[result_axes[1]]
        and all(n == 1 for n in (params["batch_group_count"], *params["rhs_dilation"]))
        and max(params["window_strides"], default=1) > 1
        and all(isinstance(size, int) and size for size in (*x.shape, *result.shape))
        and x.dtype == result.dtype
        and x.dtype in (jnp.float16, jnp.bfloat16)
        and not x.sharding.mesh.explicit_axes
        and math.prod(math.ceil(weights.shape[a] / stride) for a, stride in sizes) <= _MOST_TAPS
    )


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
    return nvidia.from_channels_last(dx, x_axes)


def _spatial(edges: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    return [(0, 0, 0), *edges, (0, 0, 0)]
