"""How a problem is put to cuDNN: its shape, algorithm, fusion and scratch. Needs no GPU."""

import dataclasses
from typing import Literal

import jax
import numpy as np

from jax_cudnn_bn._ops.activations import BY_NAME
from jax_cudnn_bn._ops.problem import Dims, Problem

Algorithm = Literal["persistent", "spatial", "per_activation"]
Fusion = Literal["none", "relu", "add_relu"]

# Per-activation mode walks the whole batch in one thread for each channel.
_PER_ACTIVATION_ROWS = 4096
_RESERVE_ALIGNMENT = 256
# cuDNN 9.19 failed the oracle on a channels-first batch of 880,802, and passed on the same data
# channels last. Where between the two it starts to fail is not known, so stop at a grid's height.
_CHANNELS_FIRST_BATCH = 65_535


@dataclasses.dataclass(frozen=True)
class Request:
    """Groups are folded into the channels, so that one call serves them all.

    Attributes:
      moved: where a transpose puts the channels, if the data does not go as it lies.
    """

    dims: Dims
    algorithm: Algorithm = "spatial"
    fusion: Fusion = "none"
    moved: Literal["first", "last"] | None = None

    @property
    def channels(self) -> int:
        return self.dims.groups * self.dims.channels

    @property
    def shape(self) -> tuple[int, int, int]:
        """x's shape as the custom calls take it."""
        if self.moved == "first":
            return 1, self.channels, self._rows
        if self.moved == "last":
            return self._rows, self.channels, 1
        return self.dims.outer, self.channels, self.dims.inner

    def fold(self, array: jax.Array) -> jax.Array:
        """Rearranges an activation-sized array to `shape`."""
        return array.reshape(self.dims).transpose(self._order).reshape(self.shape)

    def unfold(self, array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        ordered = array.reshape([self.dims[axis] for axis in self._order])
        return ordered.transpose(np.argsort(self._order).tolist()).reshape(shape)

    @property
    def workspace_bytes(self) -> int:
        """A bound for both passes, because cuDNN tells the true size only on a GPU."""
        is_channels_last = self.algorithm == "persistent" and self.shape[2] == 1
        return self._padded_elements // 4 + 2**16 if is_channels_last else 0

    def saved_bytes(self, stats_dtype: np.dtype) -> int:
        """Room for each channel's inverse deviation, then a bound on cuDNN's ReLU bitmask."""
        deviations = _round_up(self.channels * stats_dtype.itemsize, _RESERVE_ALIGNMENT)
        return deviations + (0 if self.fusion == "none" else self._padded_elements // 4)

    @property
    def _order(self) -> tuple[int, ...]:
        return {None: (1, 0, 2, 3), "first": (0, 2, 1, 3), "last": (1, 3, 0, 2)}[self.moved]

    @property
    def _rows(self) -> int:
        return self.dims.outer * self.dims.inner

    @property
    def _padded_elements(self) -> int:
        """The persistent kernels size their scratch by whole tiles."""
        return _round_up(self._rows, 512) * _round_up(self.channels, 64)


def training_request(problem: Problem) -> Request:
    dims = problem.dims
    is_huge = isinstance(dims.outer, int) and dims.outer > _CHANNELS_FIRST_BATCH
    if dims.inner != 1 and not is_huge:
        return Request(dims, "persistent" if problem.settings.mode == "persistent" else "spatial")
    if _has_persistent_kernel(problem):
        return Request(dims, "persistent", _fusion(problem), None if dims.inner == 1 else "last")
    is_short = isinstance(dims.outer, int) and dims.outer <= _PER_ACTIVATION_ROWS
    if dims.outer == 1 or (is_short and len(problem.reduced_axes) == 1):
        return Request(dims, "per_activation")
    # cuDNN's spatial kernels are tens of times slower on channels-last data.
    return Request(dims, "spatial", moved="first")


def _has_persistent_kernel(problem: Problem) -> bool:
    dims = problem.dims
    # With one row or one channel the two layouts coincide, and cuDNN could take its inexact
    # channels-first kernels.
    is_ambiguous = dims.outer == 1 or dims.groups * dims.channels == 1
    return problem.settings.mode != "spatial" and problem.dtype != np.float64 and not is_ambiguous


def _fusion(problem: Problem) -> Fusion:
    if problem.norm.activation != BY_NAME["relu"] or problem.branch_shape is not None:
        return "none"
    if not problem.norm.has_residual:
        return "relu"
    return "add_relu" if problem.dims.groups * problem.dims.channels % 4 == 0 else "none"


def _round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple
