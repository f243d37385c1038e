"""A call together with the shapes of its arrays."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import lax

from jax_cudnn_bn._ops.call import Call
from jax_cudnn_bn._ops.layer import Axes, Shape


@contextlib.contextmanager
def in_precision_of(*dtypes: Any) -> Iterator[None]:
    """For our own arithmetic, which may run after the user's `jax.enable_x64` block has ended.

    It promotes types and ranks as usual, whatever rules the user holds their own code to.
    """
    wide = jax.enable_x64(True) if np.float64 in dtypes else contextlib.nullcontext()
    with wide, jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


class Dims(NamedTuple):
    """A row-major view of x whose statistics reduce over `outer` and `inner`."""

    groups: int
    outer: int
    channels: int
    inner: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem(Call):
    """All that is known before any data. Sizes may be symbolic under `jax.export`.

    Attributes:
      dtype: x's type.
      mask_shape: has x's rank, and broadcasts to it.
      branch_shape: likewise, for the factor and the choice that act on the normalised values. It
        is 1 on the channel axes.
      has_offset: whether a value for each channel is added just before the norm.
      partitioned: whether XLA may still shard the arrays, which only the formula allows.
    """

    x_shape: Shape
    dtype: np.dtype
    mask_shape: Shape | None = None
    branch_shape: Shape | None = None
    has_offset: bool = False
    partitioned: bool = False

    @classmethod
    def of(cls, call: Call, arrays: Mapping[str, Any], *, partitioned: bool = False) -> Self:
        """`arrays` may hold abstract values."""
        return cls(
            *_fields_of_call(call),
            x_shape=tuple(arrays["x"].shape),
            dtype=np.dtype(arrays["x"].dtype),
            mask_shape=tuple(arrays["mask"].shape) if "mask" in arrays else None,
            branch_shape=tuple(arrays["factor"].shape) if "factor" in arrays else None,
            has_offset="offset" in arrays,
            partitioned=partitioned,
        )

    @property
    def call(self) -> Call:
        return Call(*_fields_of_call(self))

    @functools.cached_property
    def shape(self) -> Shape:
        """That of the normalised tensor."""
        axes = self.norm.channel_axes
        return self.source.result_shape(self.x_shape, axes) if self.source else self.x_shape

    @property
    def y_shape(self) -> Shape:
        axes = self.norm.channel_axes
        return self.layer.result_shape(self.shape, axes) if self.layer else self.shape

    @property
    def whole_axes(self) -> set[int]:
        """Those that no device may have only a part of."""
        axes = self.norm.channel_axes
        return {axis for layer in self.layers for axis in layer.whole_axes(axes)}

    def bare(self, dtype: np.dtype) -> Self:
        return super().bare(dtype).replace(branch_shape=None)

    def without_source(self) -> Self:
        """That of the norm, once its input has been computed."""
        return self.replace(source=None, x_shape=self.shape)

    def moved(self, order: Sequence[int | None], size: Any = 1) -> Self:
        """`size` is x's along a new axis."""

        def moved(shape: Any, size: Any) -> Any:
            return shape and tuple(size if axis is None else shape[axis] for axis in order)

        masks = {name: moved(getattr(self, name), 1) for name in ("mask_shape", "branch_shape")}
        return super().moved(order).replace(x_shape=moved(self.x_shape, size), **masks)

    def spread(self, per_channel: jax.Array) -> jax.Array:
        return lax.expand_dims(per_channel, self.reduced_axes)

    @property
    def rows(self) -> int:
        """How many values each channel has."""
        return math.prod(self.shape[axis] for axis in self.reduced_axes)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        ungrouped = range(self.norm.group_rank, len(self.x_shape))
        return tuple(axis for axis in ungrouped if axis not in self.norm.channel_axes)

    @property
    def stats_axes(self) -> tuple[int, ...]:
        """The axes that every per-channel array has."""
        return (*range(self.norm.group_rank), *self.norm.channel_axes)

    @property
    def stats_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.stats_axes)

    @property
    def per_channel(self) -> Axes:
        return [(self.shape[axis], axis) for axis in self.stats_axes]

    @property
    def positions_shape(self) -> tuple[int, ...]:
        """x's shape, with 1 on the channel axes."""
        return tuple(1 if a in self.norm.channel_axes else n for a, n in enumerate(self.shape))

    @property
    def stats_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.dtype == np.float64 else np.float32)

    def type_for_residual(self, given: Any) -> np.dtype:
        """Its gradient feeds dx, which a type with less precision or range than x's would spoil."""
        return self.dtype if given == self.dtype else self.stats_dtype

    @property
    def has_mixed_types(self) -> bool:
        others = self.norm.dtype, self.norm.residual_dtype, self.norm.copy_dtype
        return any(dtype is not None and dtype != self.dtype for dtype in others)

    @property
    def is_plain(self) -> bool:
        """Whether the norm has at most an activation, and keeps its type."""
        extras = self.mask_shape, self.branch_shape, self.norm.residual_dtype, self.norm.copy_dtype
        return all(extra is None for extra in extras) and not self.has_mixed_types

    @property
    def dims(self) -> Dims:
        """Needs the channel axes to be adjacent."""
        channel_axes, group_rank = self.norm.channel_axes, self.norm.group_rank
        end = channel_axes[-1] + 1 if channel_axes else len(self.shape)
        start = end - len(channel_axes)
        return Dims(
            groups=math.prod(self.shape[:group_rank]),
            outer=math.prod(self.shape[group_rank:start]),
            channels=math.prod(self.shape[start:end]),
            inner=math.prod(self.shape[end:]),
        )


def _fields_of_call(call: Call) -> list[Any]:
    return [getattr(call, field.name) for field in dataclasses.fields(Call)]
