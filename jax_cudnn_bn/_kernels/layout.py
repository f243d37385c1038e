"""How a call's arrays are handed to a native kernel: in which axis order, and in which type."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._kernels.family import Family
from jax_cudnn_bn._ops import gate, operands
from jax_cudnn_bn._ops.operands import Arrays
from jax_cudnn_bn._ops.problem import Problem

_IMAGE_RANK = 4
_PLANE_RANK = 2


def axis_order(problem: Problem, *, axes_to_come: int = 0) -> tuple[int, ...]:
    """x's axes in the order that the kernel gets them, with the channel axes adjacent."""
    rank, channels, reduced = len(problem.shape), problem.norm.channel_axes, problem.reduced_axes
    groups = tuple(range(problem.norm.group_rank))
    layout = problem.settings.kernel_layout
    if any(layer.is_channels_last for layer in problem.layers):
        return (*groups, *reduced, *channels)
    if layout == "NCHW":
        batch = 0 if problem.norm.is_per_example else 1
        return (*groups, *reduced[:batch], *channels, *reduced[batch:])
    adjacent = not channels or channels[-1] - channels[0] < len(channels)
    is_image = rank + axes_to_come >= _IMAGE_RANK
    if problem.norm.is_per_example:
        is_image = len(reduced) >= _PLANE_RANK
    convolved = problem.surroundings.convolutions in ("seen", *["likely"] * is_image)
    if layout == "auto" and adjacent and not convolved:
        return tuple(range(rank))
    return (*groups, *reduced, *channels)


def choose_gate_axis(problem: Problem) -> int | None:
    """The kernels pack whole bytes along their last axis. Failing that, backward gets the residual.

    Packing along another axis takes two more kernels, and a model mostly keeps the residual anyway.
    """
    last = axis_order(problem, axes_to_come=len(problem.norm.replicas.names))[-1]
    return last if problem.shape[last] % gate.BITS_PER_BYTE == 0 else None


@dataclasses.dataclass(frozen=True)
class Handover:
    """Turns arrays into what a native backend expects, and its results back.

    Attributes:
      problem: as the kernel sees it.
    """

    problem: Problem
    order: tuple[int, ...]

    @classmethod
    def of(cls, problem: Problem, family: Family) -> "Handover":
        seen = transposed(problem)
        casts = seen.has_mixed_types and not family.takes_mixed_types(seen)
        return cls(_widened(seen) if casts else seen, axis_order(problem))

    def to_kernel(self, arrays: Arrays) -> Arrays:
        def convert(name: str, array: jax.Array) -> jax.Array:
            return array.astype(operands.type_of(name, self.problem).dtype)

        moved = _transposed(arrays, self.order)
        return arrays | {name: convert(name, array) for name, array in moved.items()}

    def from_kernel(self, arrays: Arrays) -> Arrays:
        return arrays | _transposed(arrays, tuple(np.argsort(self.order)))


def transposed(problem: Problem) -> Problem:
    """The problem with its axes in `axis_order`."""
    return problem.moved(axis_order(problem)).replace(partitioned=False)


def _widened(problem: Problem) -> Problem:
    names = "dtype", "residual_dtype", "copy_dtype"
    present = [name for name in names if getattr(problem.norm, name) is not None]
    wide = problem.stats_dtype
    return problem.replace(dtype=wide).with_norm(**dict.fromkeys(present, wide))


def _transposed(arrays: Arrays, order: tuple[int, ...]) -> Arrays:
    # XLA cancels these against a convolution's own transposes. It does not for a layout attribute.
    return {
        name: jnp.transpose(array, order)
        for name, array in arrays.items()
        if operands.has_rank_of_x(name)
    }
