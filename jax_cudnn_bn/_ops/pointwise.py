"""A 1×1 convolution or a dense layer."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.layer import Axes, Layer, Shape, with_channels
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._ops.stand_in import standing_in

INPUT_NORM = ("input_gain", "input_centre", "input_shift")


def product(rows: jax.Array, weights: jax.Array, precision: lax.Precision) -> jax.Array:
    """Along the last axis. JAX 0.11's CPU would round the partial sums of a bfloat16 gradient."""

    def multiply(dtype: Any, *factors: jax.Array) -> jax.Array:
        left, right = (factor.astype(dtype) for factor in factors)
        numbers = ((rows.ndim - 1,), (0,)), ((), ())
        return lax.dot_general(left, right, numbers, precision).astype(rows.dtype)

    own, wide = (functools.partial(multiply, dtype) for dtype in (rows.dtype, jnp.float32))
    if rows.dtype != jnp.bfloat16:
        return own(rows, weights)
    return lax.platform_dependent(rows, weights, cuda=own, default=wide)


@dataclasses.dataclass(frozen=True)
class Pointwise(Layer):
    """`x @ weights` along the one channel axis.

    Attributes:
      dtype: that of the weights and their gradient. They are rounded to x's for the product.
      precision: that of the layer that it stands for.
      loads_norm: whether x first becomes `input_activation(gain (x - centre) + shift)`. x then
        stands in for that, and carries its derivatives, so the norm has a backward pass of its own.
    """

    mixes_channels = True
    is_channels_last = True
    takes_groups = False

    inputs: int
    channels: int
    dtype: np.dtype
    precision: lax.Precision = lax.Precision.DEFAULT
    loads_norm: bool = False
    input_activation: Activation | None = None

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("weights", *INPUT_NORM * self.loads_norm)

    def _loaded(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        gain, centre, shift = (problem.spread(arrays[name]) for name in INPUT_NORM)
        z = ((x.astype(gain.dtype) - centre) * gain + shift).astype(problem.dtype)
        h = self.input_activation(z) if self.input_activation else z
        return standing_in(h.astype(x.dtype), x)

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        x = self._loaded(problem, x, arrays) if self.loads_norm else x
        (axis,), spatial = problem.norm.channel_axes, x.ndim - 2
        rows, weights = jnp.moveaxis(x, axis, -1), arrays["weights"].astype(x.dtype)
        # In a derivative of the statistics, x is wider than the layer's own.
        precision = self.precision if x.dtype == problem.dtype else lax.Precision.HIGHEST
        # For a dot's weight gradient, XLA may copy its input. cuDNN's is float16, and can overflow.
        if self.is_repeated and 1 <= spatial <= 3 and x.dtype != jnp.float16:
            image, window = (0, x.ndim - 1, *range(1, x.ndim - 1)), range(spatial)
            layouts = lax.ConvDimensionNumbers(image, (x.ndim - 1, spatial, *window), image)
            weights, strides = lax.expand_dims(weights, window), (1,) * spatial
            z = lax.conv_general_dilated(
                rows, weights, strides, "VALID", None, None, layouts, precision=precision
            )
        else:
            z = product(rows, weights, precision)
        return jnp.moveaxis(z, -1, axis)

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return with_channels(shape, channel_axes, self.channels)

    def parameter_type(self, name: str, problem: Problem) -> tuple[Axes, Any]:
        if name in INPUT_NORM:
            return [(self.inputs, None)], problem.stats_dtype
        return [(self.inputs, None), (self.channels, None)], self.dtype
