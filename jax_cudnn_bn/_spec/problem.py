"""A call together with the shapes of its arrays."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jax_cudnn_bn._spec.call import Call


def in_precision_of(*dtypes: Any) -> contextlib.AbstractContextManager[Any]:
    """Enables 64-bit types for a rule that runs after the `jax.enable_x64` block has ended."""
    return jax.enable_x64(True) if np.float64 in dtypes else contextlib.nullcontext()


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
      shape: that of the normalised tensor.
      dtype: x's type.
      mask_shape: has x's rank, and broadcasts to it.
      branch_shape: likewise, for the factor and the choice that act on the normalised values. It
        is 1 on the channel axes.
      inputs: x's size on the one channel axis, if it is multiplied by weights first.
      is_shifted: whether a per-channel shift is added before the norm.
      partitioned: whether XLA may still shard the arrays, which only the formula allows.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    mask_shape: tuple[int, ...] | None = None
    branch_shape: tuple[int, ...] | None = None
    inputs: int | None = None
    is_shifted: bool = False
    partitioned: bool = False

    @classmethod
    def of(cls, call: Call, arrays: Mapping[str, Any], *, partitioned: bool = False) -> Self:
        """`arrays` may hold abstract values."""
        shape, inputs = list(arrays["x"].shape), None
        if "weights" in arrays:
            inputs, shape[call.norm.channel_axes[0]] = arrays["weights"].shape
        return cls(
            call.norm,
            call.settings,
            call.neighbours,
            call.saved,
            shape=tuple(shape),
            dtype=np.dtype(arrays["x"].dtype),
            mask_shape=tuple(arrays["mask"].shape) if "mask" in arrays else None,
            branch_shape=tuple(arrays["factor"].shape) if "factor" in arrays else None,
            inputs=inputs,
            is_shifted="shift" in arrays,
            partitioned=partitioned,
        )

    @property
    def call(self) -> Call:
        return Call(self.norm, self.settings, self.neighbours, self.saved)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def bare(self, dtype: np.dtype) -> Self:
        return super().bare(dtype).replace(branch_shape=None)

    def without_layer(self) -> Self:
        """That of the norm, once its input has been computed."""
        return self.replace(inputs=None).with_norm(input_activation=None)

    def with_examples(self, count: Any) -> Self:
        """With one more reduced axis, as a named vmap adds it."""
        rank = self.norm.group_rank

        def longer(shape: Any, size: Any) -> Any:
            return None if shape is None else (*shape[:rank], size, *shape[rank:])

        return self.with_axis_at(rank).replace(
            shape=longer(self.shape, count),
            mask_shape=longer(self.mask_shape, 1),
            branch_shape=longer(self.branch_shape, 1),
        )

    @property
    def rows(self) -> int:
        """How many values each channel has."""
        return math.prod(self.shape[axis] for axis in self.reduced_axes)

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        ungrouped = range(self.norm.group_rank, len(self.shape))
        return tuple(axis for axis in ungrouped if axis not in self.norm.channel_axes)

    @property
    def stats_axes(self) -> tuple[int, ...]:
        """The axes that every per-channel array has."""
        return (*range(self.norm.group_rank), *self.norm.channel_axes)

    @property
    def stats_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.stats_axes)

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
