"""A 1×1 convolution or a dense layer behind a norm."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jax_cudnn_bn._ops.finishing import Finishing
from jax_cudnn_bn._ops.layer import Axes, Shape, with_channels
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.pointwise import product
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Projection(Finishing):
    """`x @ weights` along the one channel axis. Its float32 weights are rounded to x's type."""

    noun = "projection"
    mixes_channels = True
    is_channels_last = True
    takes_groups = False

    channels: int
    precision: Any

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("weights", *super().parameters)

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        (axis,), weights = problem.norm.channel_axes, arrays["weights"].astype(x.dtype)
        y = product(jnp.moveaxis(x, axis, -1), weights, self.precision)
        return self._finished(problem, jnp.moveaxis(y, -1, axis), arrays)

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return with_channels(shape, channel_axes, self.channels)

    def parameter_type(self, name: str, problem: Problem) -> tuple[Axes, Any]:
        sizes = *problem.stats_shape * (name == "weights"), self.channels
        return [(size, None) for size in sizes], problem.stats_dtype
