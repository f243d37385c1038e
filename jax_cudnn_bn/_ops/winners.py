"""A max pool in `jax.numpy` that tells where each maximum was, and its gradient from that."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._ops.pool import Window, Windows


def _pooled(windows: Windows) -> dict[int, Window]:
    return {axis: window for axis, window in enumerate(windows) if window}


def _code(windows: Windows, offsets: tuple) -> np.ndarray:
    """Numbers the positions in a window. Offsets past its size get numbers of their own."""
    spans = [window.span for window in _pooled(windows).values()]
    return np.ravel_multi_index(offsets, spans).astype(np.int8)


def select(windows: Windows, x: jax.Array, direction: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each window's first element with the largest `direction * x`, and its position."""
    pooled = _pooled(windows)
    edges = [(*window.padding, 0) if window else (0, 0, 0) for window in windows]
    padded = lax.pad(x, np.zeros((), x.dtype), edges)
    best: Any = np.array(-np.inf, x.dtype)
    selected: Any = np.zeros((), x.dtype)
    position: Any = np.int8(0)
    for offsets in itertools.product(*(range(window.size) for window in pooled.values())):
        starts, limits, strides = [0] * x.ndim, list(x.shape), [1] * x.ndim
        for (axis, window), offset in zip(pooled.items(), offsets, strict=True):
            starts[axis], strides[axis] = offset, window.stride
            limits[axis] = offset + (window.count - 1) * window.stride + 1
        candidate = lax.slice(padded, starts, limits, strides)
        key = candidate * direction
        wins = functools.reduce(operator.and_, _inside(pooled, offsets, x.ndim), key > best)
        best, selected = jnp.where(wins, key, best), jnp.where(wins, candidate, selected)
        position = jnp.where(wins, _code(windows, offsets), position)
    return selected, position


def _inside(pooled: dict[int, Window], offsets: tuple[int, ...], rank: int) -> Iterator[jax.Array]:
    """For each axis on which this position can be padding, the windows in which it is not."""
    for (axis, window), offset in zip(pooled.items(), offsets, strict=True):
        first = offset - window.padding[0]
        if first < 0 or first + (window.count - 1) * window.stride >= window.length:
            shape = [window.count if other == axis else 1 for other in range(rank)]
            index = first + window.stride * lax.broadcasted_iota(np.int32, shape, axis)
            yield (index >= 0) & (index < window.length)


def scatter(windows: Windows, position: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Every element asks the few windows over it whether it won: XLA fuses that, unlike its own.

    Pooled axes are viewed as (block, place in the block), with one stride to a block.
    """
    pooled = _pooled(windows)
    blocks = {a: math.ceil((w.padding[0] + w.length) / w.stride) for a, w in pooled.items()}
    edges = [
        (window.overlap - 1, blocks[axis] - window.count, 0) if window else (0, 0, 0)
        for axis, window in enumerate(windows)
    ]
    # Fused with its padding, the position would leave the kernel that selects, and every
    # comparison would be written out for it.
    position = lax.optimization_barrier(position)
    padded = [lax.pad(array, np.zeros((), array.dtype), edges) for array in (position, cotangent)]
    # Once the padding is in memory, the full-size kernel's loads need no bounds checks.
    padded = lax.optimization_barrier(padded)
    place_axes = [axis + index + 1 for index, axis in enumerate(pooled)]
    others = [axis for axis in range(len(windows) + len(pooled)) if axis not in place_axes]

    total: Any = np.zeros((), cotangent.dtype)
    for shifts in itertools.product(*(range(window.overlap) for window in pooled.values())):
        winner, share = padded
        offsets = []
        for (axis, window), shift in zip(pooled.items(), shifts, strict=True):
            start = window.overlap - 1 - shift
            winner, share = (
                lax.slice_in_dim(array, start, start + blocks[axis], axis=axis)
                for array in (winner, share)
            )
            offsets.append(shift * window.stride + np.arange(window.stride))
        own = np.expand_dims(_code(windows, np.ix_(*offsets)), tuple(others))
        winner, share = (lax.expand_dims(array, place_axes) for array in (winner, share))
        total = total + jnp.where(winner == own, share, 0)

    shape = [
        blocks[axis] * window.stride if window else cotangent.shape[axis]
        for axis, window in enumerate(windows)
    ]
    sharding = jax.typeof(cotangent).sharding
    dx = lax.reshape(total, shape, out_sharding=sharding if sharding.mesh.explicit_axes else None)
    for axis, window in pooled.items():
        dx = lax.slice_in_dim(dx, window.padding[0], window.padding[0] + window.length, axis=axis)
    return dx
