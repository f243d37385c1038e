"""A max pool."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np
from jax import lax

from jax_cudnn_bn._ops.layer import Layer, Shape
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem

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


def max_pool(windows: Windows, x: jax.Array) -> jax.Array:
    geometry = [(w.size, w.stride, w.padding) if w else (1, 1, (0, 0)) for w in windows]
    return lax.reduce_window(x, np.array(-np.inf, x.dtype), lax.max, *zip(*geometry, strict=True))


@dataclasses.dataclass(frozen=True)
class MaxPool(Layer):
    """Behind a norm with no mask, branch or residual, whose activation keeps the order."""

    noun = "pool"

    windows: Windows
    # Or XLA would keep forward's winners, and raise a model's peak memory.
    is_repeated: bool = dataclasses.field(default=True, kw_only=True)

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        return max_pool(self.windows, x)

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return tuple(w.count if w else size for size, w in zip(shape, self.windows, strict=True))

    def whole_axes(self, channel_axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis for axis, window in enumerate(self.windows) if window)

    def moved(self, order: Sequence[int | None]) -> Self:
        windows = tuple(None if axis is None else self.windows[axis] for axis in order)
        return dataclasses.replace(self, windows=windows)
