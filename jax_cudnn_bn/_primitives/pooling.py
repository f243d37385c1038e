"""Batch norm, activation and max pool, without the full-size normalised tensor.

The affine map is monotone in each channel. If the activation is too, pooling can come first: it
takes each window's largest element where the scale is positive, and its smallest where negative.
"""

import dataclasses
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

from jax_cudnn_bn._primitives import norm
from jax_cudnn_bn._primitives.tangents import by_pullback
from jax_cudnn_bn._spec.call import Call
from jax_cudnn_bn._spec.operands import Arrays
from jax_cudnn_bn._spec.problem import Problem

# Bounds the unrolled code, and keeps a position within a window in one byte.
MAX_POSITIONS = 64


@dataclasses.dataclass(frozen=True)
class Window:
    """A pool's geometry along one axis of `length` elements."""

    length: int
    size: int
    stride: int
    padding: tuple[int, int]

    @property
    def count(self) -> int:
        return (self.length + sum(self.padding) - self.size) // self.stride + 1

    @property
    def overlap(self) -> int:
        """The most windows that share an element."""
        return math.ceil(self.size / self.stride)

    @property
    def span(self) -> int:
        """The size rounded up to whole strides."""
        return self.overlap * self.stride


# One entry for each axis of x; None where it is not pooled.
Windows = tuple[Window | None, ...]


# Jitted, so that a caller outside `jit` compiles it once.
@functools.partial(jax.jit, static_argnums=(1, 2))
def norm_and_pool(arrays: Arrays, call: Call, windows: Windows) -> Arrays:
    """The results of a training call, with y max-pooled."""
    x = arrays["x"]
    stats = norm.moments({"x": x}, call.bare(x.dtype))
    # Statistics shared by replicas must be typed as varying again, like the other operands.
    shared = {name: stats[name] + jnp.zeros_like(arrays["scale"]) for name in ("mean", "var")}
    local = call.local().with_norm(frozen=True)
    return stats | {"y": _pool_and_normalise(local, windows, arrays | shared)}


# Backward selects again from x. Keeping the winners and their positions would raise a model's peak
# memory above that of the plain pool.
@functools.partial(jax.checkpoint, static_argnums=(0, 1))
def _pool_and_normalise(call: Call, windows: Windows, arrays: Arrays) -> jax.Array:
    x, reduced = arrays["x"], Problem.of(call, arrays).reduced_axes
    # A NaN or an infinity in x needs no care here: it spoils its channel through the statistics.
    direction = lax.expand_dims(jnp.sign(arrays["scale"]).astype(x.dtype), reduced)
    selected = _select(windows, x, lax.stop_gradient(direction))
    return norm.inference(arrays | {"x": selected}, call)["y"]


def _pooled(windows: Windows) -> dict[int, Window]:
    return {axis: window for axis, window in enumerate(windows) if window}


def _code(windows: Windows, offsets: tuple) -> np.ndarray:
    """Numbers the positions in a window. Offsets past its size get numbers of their own."""
    spans = [window.span for window in _pooled(windows).values()]
    return np.ravel_multi_index(offsets, spans).astype(np.int8)


def _select_forward(
    windows: Windows, x: jax.Array, direction: jax.Array
) -> tuple[jax.Array, jax.Array]:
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


def _select_backward(windows: Windows, position: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Every element asks the few windows over it whether it won: XLA fuses that, unlike a scatter.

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


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _select(windows: Windows, x: jax.Array, direction: jax.Array) -> jax.Array:
    return _select_forward(windows, x, direction)[0]


@_select.defjvp
def _select_jvp(windows: Windows, operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    selected, position = _select_forward(windows, *operands)
    pullback = functools.partial(_select_backward, windows)
    return selected, by_pullback(pullback, position, tangents[0], selected)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def max_pool(windows: Windows, x: jax.Array) -> jax.Array:
    """XLA's own, with the faster gradient."""
    geometry = [(w.size, w.stride, w.padding) if w else (1, 1, (0, 0)) for w in windows]
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *zip(*geometry, strict=True))


@max_pool.defjvp
def _max_pool_jvp(windows: Windows, operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x,), pooled = operands, max_pool(windows, *operands)
    _, position = _select_forward(windows, lax.stop_gradient(x), jnp.ones((), x.dtype))
    pullback = functools.partial(_select_backward, windows)
    return pooled, by_pullback(pullback, position, tangents[0], pooled)
