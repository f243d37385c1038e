"""A depthwise convolution: one filter for each channel."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.convolution import Convolution
from jax_cudnn_bn._ops.finishing import Finishing
from jax_cudnn_bn._ops.layer import Axes
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Depthwise(Convolution, Finishing):
    """The last axis of its taps is the channels'. The kernels meet any precision."""

    noun = "depthwise layer"

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("taps", *super().parameters)

    def without_last_norm(self, dtype: Any) -> tuple[Self, Activation | None] | None:
        """y may tell the slope. But in float32, a gain's gradient from the taps' loses digits."""
        tells_slope = self.activation is None or self.activation.only_selects
        return None if tells_slope and dtype.itemsize < 4 else super().without_last_norm(dtype)

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        y = self._convolved(x, jnp.expand_dims(arrays["taps"], -2), *problem.norm.channel_axes)
        return self._finished(problem, y, arrays)

    def parameter_type(self, name: str, problem: Problem) -> tuple[Axes, Any]:
        sizes: Axes = [(w.size, None) for w in self.windows if w and name == "taps"]
        return sizes + problem.per_channel, problem.stats_dtype
