"""A concatenation along the channels, for a norm whose statistics are given."""

import dataclasses
from typing import Any

import jax
from jax import lax

from jax_cudnn_bn._ops.layer import Axes, Layer, Shape, with_channels
from jax_cudnn_bn._ops.operands import PIECE, Arrays, only
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Concatenation(Layer):
    """x is the first piece, and the parameters are the others."""

    noun = "concatenation"
    mixes_channels = True
    is_channels_last = True
    is_pulled_back_early = True

    widths: tuple[int, ...]

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(f"{PIECE}{index}" for index in range(1, len(self.widths)))

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        others = only(arrays, *self.parameters).values()
        return lax.concatenate([x, *others], *problem.norm.channel_axes)

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return with_channels(shape, channel_axes, sum(self.widths))

    def parameter_type(self, name: str, problem: Problem) -> tuple[Axes, Any]:
        width, channel_axes = self.widths[int(name.removeprefix(PIECE))], problem.norm.channel_axes
        sizes = enumerate(problem.x_shape)
        return [(width if a in channel_axes else n, a) for a, n in sizes], problem.dtype
