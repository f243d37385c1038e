"""The static description of one batch norm on one device."""

import contextlib
import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

Activation = Literal["relu", "relu6", "silu"]
Mode = Literal["auto", "persistent", "spatial"]


def in_precision_of(*dtypes: Any) -> contextlib.AbstractContextManager[Any]:
    """Enables 64-bit types for a rule that runs after the `jax.enable_x64` block has ended."""
    return jax.enable_x64(True) if np.float64 in dtypes else contextlib.nullcontext()


class Dims(NamedTuple):
    """A row-major view of x whose statistics reduce over `outer` and `inner`."""

    groups: int
    outer: int
    channels: int
    inner: int


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a backend needs to know before it sees any data.

    Sizes may be symbolic under `jax.export`.

    Attributes:
      shape: x's shape on this device, in the order that the backend receives.
      dtype: x's type.
      channel_axes: ascending. Adjacent for every backend but `xla`.
      group_rank: how many leading axes index independent problems, as vmap adds them.
      residual: whether a residual is added before the activation.
      mask_shape: the mask's shape, which has x's rank and broadcasts to it.
      gate_axis: the axis along which the activation's gate is packed into bits, when the
        backward pass reads one.
      mode: cuDNN's algorithm.
      partitioned: whether XLA may still shard the arrays, which only the `xla` backend allows.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    channel_axes: tuple[int, ...]
    group_rank: int = 0
    epsilon: float = 1e-5
    activation: Activation | None = None
    residual: bool = False
    mask_shape: tuple[int, ...] | None = None
    gate_axis: int | None = None
    mode: Mode = "auto"
    partitioned: bool = False

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        ungrouped = range(self.group_rank, len(self.shape))
        return tuple(axis for axis in ungrouped if axis not in self.channel_axes)

    @property
    def stats_shape(self) -> tuple[int, ...]:
        """The shape of every per-channel operand and result: group axes, then channel axes."""
        return self.shape[: self.group_rank] + tuple(self.shape[a] for a in self.channel_axes)

    @property
    def stats_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.dtype == np.float64 else np.float32)

    @property
    def dims(self) -> Dims:
        end = self.channel_axes[-1] + 1 if self.channel_axes else len(self.shape)
        start = end - len(self.channel_axes)
        return Dims(
            groups=math.prod(self.shape[: self.group_rank]),
            outer=math.prod(self.shape[self.group_rank : start]),
            channels=math.prod(self.shape[start:end]),
            inner=math.prod(self.shape[end:]),
        )
