"""A depthwise convolution: one filter for each channel."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._ops.activations import Activation
from jax_cudnn_bn._ops.layer import Axes, Layer, Shape
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem


@dataclasses.dataclass(frozen=True)
class Window:
    """A filter's geometry along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Any) -> Any:
        return (length + sum(self.padding) - self.span) // self.stride + 1


@dataclasses.dataclass(frozen=True)
class Depthwise(Layer):
    """`taps ⋆ x`, or if it `finishes`, `activation(gain (taps ⋆ x - centre) + shift)`.

    The taps have an axis for each window, and then the channels. All parameters are float32. The
    taps are rounded to x's type, but nothing is ever rounded into them.

    Attributes:
      windows: one for each axis of x, or None.
      is_centred: whether it has a centre, as it does if the finish is a norm and not just a bias.
      precision: that of the convolution that it stands for. The kernels meet any.
    """

    noun = "depthwise layer"
    is_channels_last = True
    takes_groups = False

    windows: tuple[Window | None, ...]
    precision: Any = None
    finishes: bool = False
    activation: Activation | None = None
    is_centred: bool = False

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("taps", *("gain", "shift") * self.finishes, *["centre"] * self.is_centred)

    @property
    def keeps_result(self) -> bool:
        return self.activation is not None

    def without_last_norm(self, dtype: Any) -> tuple[Layer, Activation | None] | None:
        """y may tell the slope. But in float32, a gain's gradient from the taps' loses digits."""
        tells_slope = self.activation is None or self.activation.only_selects
        if not self.is_centred or (tells_slope and dtype.itemsize < 4):
            return None
        return Depthwise(self.windows, self.precision), self.activation

    def __call__(self, problem: Problem, x: jax.Array, arrays: Arrays) -> jax.Array:
        y = self._convolved(x, arrays["taps"].astype(x.dtype), *problem.norm.channel_axes)
        return self._finished(problem, y, arrays) if self.finishes else y

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return tuple(w.count(n) if w else n for n, w in zip(shape, self.windows, strict=True))

    def parameter_type(self, name: str, problem: Problem) -> tuple[Axes, Any]:
        sizes: Axes = [(w.size, None) for w in self.windows if w and name == "taps"]
        return sizes + problem.per_channel, problem.stats_dtype

    def whole_axes(self, channel_axes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(axis for axis, window in enumerate(self.windows) if window)

    def moved(self, order: Sequence[int | None]) -> Self:
        windows = tuple(None if axis is None else self.windows[axis] for axis in order)
        return dataclasses.replace(self, windows=windows)

    def _finished(self, problem: Problem, y: jax.Array, arrays: Arrays) -> jax.Array:
        z = y.astype(problem.stats_dtype)
        z = z - problem.spread(arrays["centre"]) if self.is_centred else z
        z = (z * problem.spread(arrays["gain"]) + problem.spread(arrays["shift"])).astype(y.dtype)
        return self.activation(z) if self.activation else z

    def _convolved(self, x: jax.Array, taps: jax.Array, channel_axis: int) -> jax.Array:
        spatial, windows = self.whole_axes(()), list(filter(None, self.windows))
        others = [axis for axis in range(x.ndim) if axis not in (*spatial, channel_axis)]
        rank, order = len(spatial), (*others, *spatial, channel_axis)
        image = (0, rank + 1, *range(1, rank + 1))

        def convolve(images: jax.Array) -> jax.Array:
            if images.ndim > rank + 2:
                return jax.vmap(convolve)(images)
            if images.ndim < rank + 2:
                return convolve(images[None])[0]
            return lax.conv_general_dilated(
                images,
                lax.expand_dims(taps, [rank]),
                [w.stride for w in windows],
                [w.padding for w in windows],
                rhs_dilation=[w.dilation for w in windows],
                dimension_numbers=lax.ConvDimensionNumbers(
                    image, (rank + 1, rank, *range(rank)), image
                ),
                feature_group_count=taps.shape[-1],
                precision=self.precision,
            )

        return jnp.moveaxis(convolve(jnp.transpose(x, order)), range(x.ndim), order)
