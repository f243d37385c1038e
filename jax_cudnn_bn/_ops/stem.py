"""The convolution that takes in an image."""

import dataclasses
from typing import Any

import jax

from jax_cudnn_bn._ops.convolution import Convolution
from jax_cudnn_bn._ops.layer import Axes, Shape, with_channels
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Stem(Convolution):
    """The last axes of its taps are the inputs' and the channels'."""

    noun = "stem"
    parameters = ("taps",)
    mixes_channels = True

    channels: int

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        return self._convolved(x, arrays["taps"], *problem.norm.channel_axes)

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return with_channels(super().result_shape(shape, channel_axes), channel_axes, self.channels)

    def parameter_type(self, name: str, problem: Problem) -> tuple[Axes, Any]:
        sizes = *(w.size for w in self.windows if w), *problem.stats_shape, self.channels
        return [(size, None) for size in sizes], problem.stats_dtype
