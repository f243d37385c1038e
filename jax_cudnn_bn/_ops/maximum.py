"""The maximum over whole axes, as over a cloud's points."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._ops.layer import Layer, Shape
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Maximum(Layer):
    """Behind the same norms as a max pool. The `axes` stay, with size 1."""

    noun = "maximum"
    outlasts_source = True  # It saves more than a merged layer, which would store y.

    axes: tuple[int, ...]

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        return jnp.max(x, self.axes, keepdims=True)

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))

    def whole_axes(self, channel_axes: tuple[int, ...]) -> tuple[int, ...]:
        return self.axes

    def moved(self, order: Sequence[int | None]) -> Self:
        return dataclasses.replace(self, axes=tuple(map(order.index, self.axes)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def select(axes: tuple[int, ...], x: jax.Array, direction: jax.Array) -> tuple[Any, jax.Array]:
    """The largest x, or the smallest where `direction` is -1, and each element's share in it.

    As in `jnp.max`, those that tie have equal shares. Where `direction` is 0, all of them do.
    """
    all_tie, size = direction == 0, math.prod(x.shape[axis] for axis in axes)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    extreme = jnp.max(x * direction, axes, keepdims=True) * direction
    # One pass counts the ties, or finds the mean where all tie. In one with the maximum, XLA would
    # store its operands.
    total = jnp.sum(jnp.where(all_tie, x, x == extreme), axes, wide, keepdims=True)
    # Without the barrier, the comparison would be stored for its two uses.
    wins = (x == lax.optimization_barrier(extreme)) | all_tie
    share = 1 / jnp.where(all_tie, size, jnp.maximum(total, 1))
    return jnp.where(all_tie, total / size, extreme.astype(wide)), jnp.where(wins, share, 0)


@select.defjvp
def _select_jvp(axes: tuple[int, ...], operands: Any, tangents: Any) -> Any:
    winner, shares = select(axes, *operands)
    moved = jnp.sum(shares * tangents[0].astype(shares.dtype), axes, keepdims=True)
    return (winner, shares), (moved, jnp.zeros_like(shares))
