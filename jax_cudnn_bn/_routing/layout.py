"""How a call's arrays are handed to a native kernel: in which axis order, and in which type."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cudnn_bn._backends import BACKENDS
from jax_cudnn_bn._spec import gate, operands
from jax_cudnn_bn._spec.operands import Arrays
from jax_cudnn_bn._spec.problem import Problem

_IMAGE_RANK = 4


def axis_order(problem: Problem, *, axes_to_come: int = 0) -> tuple[int, ...]:
    """x's axes in the order that the kernel gets them, with the channel axes adjacent."""
    rank, channels, reduced = len(problem.shape), problem.norm.channel_axes, problem.reduced_axes
    groups = tuple(range(problem.norm.group_rank))
    layout = problem.settings.kernel_layout
    if problem.inputs is not None:
        return (*reduced, *channels)
    if layout == "NCHW":
        return (*groups, *reduced[:1], *channels, *reduced[1:])
    adjacent = not channels or channels[-1] - channels[0] < len(channels)
    convolved = problem.neighbours.convolutions and rank + axes_to_come >= _IMAGE_RANK
    if layout == "auto" and adjacent and not convolved:
        return tuple(range(rank))
    return (*groups, *reduced, *channels)


def choose_gate_axis(problem: Problem) -> int | None:
    """The kernels pack whole bytes along their last axis. Failing that, backward gets the residual.

    Packing along another axis takes two more passes, and a model mostly keeps the residual anyway.
    """
    last = axis_order(problem, axes_to_come=len(problem.norm.replicas.names))[-1]
    return last if problem.shape[last] % gate.BITS_PER_BYTE == 0 else None


@dataclasses.dataclass(frozen=True)
class Handover:
    """Turns arrays into what a native backend expects, and its results back.

    Attributes:
      problem: as the kernel sees it.
      casts: whether mixed types have become the statistics' type.
    """

    problem: Problem
    order: tuple[int, ...]
    casts: bool

    @classmethod
    def of(cls, problem: Problem, backend: str) -> "Handover":
        order, seen = axis_order(problem), transposed(problem)
        casts = seen.has_mixed_types and not BACKENDS[backend].takes_mixed_types(seen)
        return cls(_widened(seen) if casts else seen, order, casts)

    def to_kernel(self, arrays: Arrays) -> Arrays:
        def convert(name: str, array: jax.Array) -> jax.Array:
            return array.astype(operands.type_of(name, self.problem).dtype)

        moved = _transposed(arrays, self.order)
        return arrays | {name: convert(name, array) for name, array in moved.items()}

    def from_kernel(self, arrays: Arrays) -> Arrays:
        return arrays | _transposed(arrays, tuple(np.argsort(self.order)))


def transposed(problem: Problem) -> Problem:
    """The problem with its axes in `axis_order`."""
    order = axis_order(problem)

    def permuted(shape: Any) -> Any:
        return None if shape is None else tuple(shape[axis] for axis in order)

    gate_axis = problem.saved.gate_axis
    return (
        problem.replace(
            shape=permuted(problem.shape),
            mask_shape=permuted(problem.mask_shape),
            branch_shape=permuted(problem.branch_shape),
            partitioned=False,
        )
        .with_norm(channel_axes=tuple(map(order.index, problem.norm.channel_axes)))
        .with_norm(pool=permuted(problem.norm.pool))
        .with_saved(gate_axis=None if gate_axis is None else order.index(gate_axis))
    )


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
