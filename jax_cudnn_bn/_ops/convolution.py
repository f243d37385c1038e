"""What the records of convolutions share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._ops.layer import Layer, Shape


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
class Convolution(Layer):
    """Its `taps` are float32, with an axis for each window first. They are rounded to x's type.

    Attributes:
      windows: one for each axis of x, or None.
      precision: that of the convolution that it stands for.
    """

    is_channels_last = True
    takes_groups = False

    windows: tuple[Window | None, ...]
    precision: Any

    def result_shape(self, shape: Shape, channel_axes: tuple[int, ...]) -> Shape:
        return tuple(w.count(n) if w else n for n, w in zip(shape, self.windows, strict=True))

    def whole_axes(self, channel_axes: tuple[int, ...]) -> tuple[int, ...]:
        return (*self._spatial, *super().whole_axes(channel_axes))

    def moved(self, order: Sequence[int | None]) -> Self:
        windows = tuple(None if axis is None else self.windows[axis] for axis in order)
        return dataclasses.replace(self, windows=windows)

    @property
    def _spatial(self) -> list[int]:
        return [axis for axis, window in enumerate(self.windows) if window]

    def _convolved(self, x: jax.Array, taps: jax.Array, channel_axis: int) -> jax.Array:
        """The last two axes of `taps` are a group's inputs, and the channels."""
        spatial, windows = self._spatial, list(filter(None, self.windows))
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
                taps.astype(x.dtype),
                [w.stride for w in windows],
                [w.padding for w in windows],
                rhs_dilation=[w.dilation for w in windows],
                dimension_numbers=lax.ConvDimensionNumbers(
                    image, (rank + 1, rank, *range(rank)), image
                ),
                feature_group_count=images.shape[-1] // taps.shape[-2],
                precision=self.precision,
            )

        return jnp.moveaxis(convolve(jnp.transpose(x, order)), range(x.ndim), order)
