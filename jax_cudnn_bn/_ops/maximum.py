"""The maximum over whole axes, as over a cloud's points."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_cudnn_bn._ops.layer import Layer, Shape
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Maximum(Layer):
    """Behind the same norms as a max pool. The `axes` stay, with size 1."""

    noun = "maximum"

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
    # One reduction could count the ties too, but XLA would then store its operands.
    best = jnp.max(x * direction, axes, keepdims=True)
    share = 1 / jnp.maximum(jnp.sum(x * direction == best, axes, x.dtype, keepdims=True), 1)
    winner = jnp.where(direction == 0, jnp.mean(x, axes, keepdims=True), best * direction)
    # Written as above, the comparison would be stored for its two uses.
    return winner, jnp.where((x == winner) | (direction == 0), share, 0)


@select.defjvp
def _select_jvp(axes: tuple[int, ...], operands: Any, tangents: Any) -> Any:
    winner, shares = select(axes, *operands)
    moved = jnp.sum(shares * tangents[0], axes, keepdims=True)
    return (winner, shares), (moved, jnp.zeros_like(shares))
