"""How a call's arrays are handed to a native kernel: in which axis order, and in which type."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn import _gate
from jax_cudnn_bn._options import PER_CHANNEL, Arrays, Options
from jax_cudnn_bn._problem import Problem

_IMAGE_RANK = 4


def has_mixed_types(problem: Problem, options: Options) -> bool:
    others = [dtype for dtype in (options.dtype, options.residual_dtype) if dtype is not None]
    return any(dtype != problem.dtype for dtype in others)


def axis_order(problem: Problem, options: Options, *, axes_to_come: int = 0) -> tuple[int, ...]:
    """x's axes in the order that the kernel gets them, with the channel axes adjacent."""
    rank, channels, reduced = len(problem.shape), problem.channel_axes, problem.reduced_axes
    groups = tuple(range(problem.group_rank))
    layout = options.settings.kernel_layout
    if layout == "NCHW":
        return (*groups, *reduced[:1], *channels, *reduced[1:])
    adjacent = not channels or channels[-1] - channels[0] < len(channels)
    convolved = options.beside_convolutions and rank + axes_to_come >= _IMAGE_RANK
    if layout == "auto" and adjacent and not convolved:
        return tuple(range(rank))
    return (*groups, *reduced, *channels)


def choose_gate_axis(problem: Problem, options: Options) -> int:
    """The kernels pack bits along their last axis; any other costs a pass but no more memory."""
    last = axis_order(problem, options, axes_to_come=len(options.axis_names))[-1]
    axes = [last, *problem.channel_axes, *problem.reduced_axes]
    static = [axis for axis in axes if isinstance(problem.shape[axis], int)] or [last]
    whole_bytes = [axis for axis in static if problem.shape[axis] % _gate.BITS_PER_BYTE == 0]
    return whole_bytes[0] if whole_bytes else max(static, key=lambda axis: problem.shape[axis])


@dataclasses.dataclass(frozen=True)
class Handover:
    """Turns arrays into what a native backend expects, and its results back.

    Attributes:
      problem: as the kernel sees it.
    """

    problem: Problem
    order: tuple[int, ...]

    @classmethod
    def of(cls, problem: Problem, options: Options) -> "Handover":
        order = axis_order(problem, options)
        mask_shape, gate_axis = problem.mask_shape, problem.gate_axis
        seen = dataclasses.replace(
            problem,
            shape=tuple(problem.shape[axis] for axis in order),
            dtype=problem.stats_dtype if has_mixed_types(problem, options) else problem.dtype,
            channel_axes=tuple(order.index(axis) for axis in problem.channel_axes),
            mask_shape=None if mask_shape is None else tuple(mask_shape[axis] for axis in order),
            gate_axis=None if gate_axis is None else order.index(gate_axis),
            partitioned=False,
        )
        return cls(seen, order)

    def to_kernel(self, arrays: Arrays) -> Arrays:
        def convert(name: str, array: jax.Array) -> jax.Array:
            return array if name in ("mask", "gate") else array.astype(self.problem.dtype)

        moved = _transposed(arrays, self.order)
        return arrays | {name: convert(name, array) for name, array in moved.items()}

    def from_kernel(self, arrays: Arrays) -> Arrays:
        return arrays | _transposed(arrays, tuple(np.argsort(self.order)))


def _transposed(arrays: Arrays, order: tuple[int, ...]) -> Arrays:
    # XLA cancels these against a convolution's own transposes. It does not for a layout attribute.
    return {
        name: jnp.transpose(array, order)
        for name, array in arrays.items()
        if name not in (*PER_CHANNEL, "reserve")
    }
