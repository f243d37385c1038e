"""The static parameters of a primitive, and the names and shapes of its arrays.

Operands and results travel in dictionaries. An array's name says how its axes line up with x's,
which is all that batching, sharding and transposing need to know about it.
"""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jax_cudnn_bn import _gate
from jax_cudnn_bn._backends.interface import GradientSums, Inputs, Pass, Saved, Stats
from jax_cudnn_bn._problem import Activation, Problem
from jax_cudnn_bn.config import Settings

Arrays = dict[str, jax.Array]

STATS = ("mean", "var", "count")
SUMS = ("dscale", "dbias")
PER_CHANNEL = ("scale", "bias", *STATS, *SUMS)
OUTPUTS = ("y", "y2")
COTANGENTS = ("dy", "dy2")


@dataclasses.dataclass(frozen=True)
class Options:
    """Everything about a call but its arrays.

    Attributes:
      channel_axes: ascending.
      dtype: y's type.
      group_rank: how many leading axes of x index independent problems.
      residual_dtype: x's type or the statistics'; None without a residual.
      axis_names: the mapped axes that the statistics span and that no vmap has consumed yet.
      training: False where the statistics are frozen.
      fanout: how many times y is returned. With 2, backward gets both cotangents unsummed.
      open_ended: an activation may follow that the call cannot see.
      only_use: what alone reads y, if XLA can fuse the formula into that.
      beside_convolutions: the neighbours are probably convolutions, which XLA runs channels last.
      differentiated: a backward pass will follow, or this is one.
      gate_axis: see `Problem`.
      reserve_bytes: the size of cuDNN's reserve, or 0 to go without.
    """

    channel_axes: tuple[int, ...]
    dtype: np.dtype
    settings: Settings
    epsilon: float = 1e-5
    group_rank: int = 0
    activation: Activation | None = None
    residual_dtype: np.dtype | None = None
    axis_names: tuple[Hashable, ...] = ()
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None
    training: bool = True
    fanout: int = 1
    open_ended: bool = False
    only_use: Literal["sum", "pad"] | None = None
    beside_convolutions: bool = False
    differentiated: bool = False
    gate_axis: int | None = None
    reserve_bytes: int = 0

    def replace(self, **changes: Any) -> "Options":
        return dataclasses.replace(self, **changes)

    def with_settings(self, **changes: Any) -> "Options":
        return self.replace(settings=dataclasses.replace(self.settings, **changes))

    def for_moments(self, x_dtype: np.dtype) -> "Options":
        """Without all that comes after the statistics."""
        return self.replace(dtype=x_dtype, activation=None, residual_dtype=None, gate_axis=None)

    def problem(self, arrays: Mapping[str, Any], *, partitioned: bool = False) -> Problem:
        """The problem in x's own axis order. `arrays` may hold abstract values."""
        return Problem(
            shape=tuple(arrays["x"].shape),
            dtype=np.dtype(arrays["x"].dtype),
            channel_axes=self.channel_axes,
            group_rank=self.group_rank,
            epsilon=self.epsilon,
            activation=self.activation,
            residual=self.residual_dtype is not None,
            mask_shape=tuple(arrays["mask"].shape) if "mask" in arrays else None,
            gate_axis=self.gate_axis,
            mode=self.settings.mode,
            partitioned=partitioned,
        )


def result_names(pass_: Pass, options: Options) -> tuple[str, ...]:
    outputs = OUTPUTS[: options.fanout] + ("gate",) * (options.gate_axis is not None)
    sums = SUMS + ("dresidual",) * (options.residual_dtype is not None)
    return {
        "forward": outputs + STATS + ("reserve",) * bool(options.reserve_bytes),
        "backward": ("dx", *sums),
        "moments": STATS,
        "normalise": outputs,
        "gradient_sums": sums,
        "input_gradient": ("dx",),
    }[pass_]


def result_type(name: str, problem: Problem, options: Options) -> jax.ShapeDtypeStruct:
    if name in PER_CHANNEL:
        return jax.ShapeDtypeStruct(problem.stats_shape, problem.stats_dtype)
    if name == "reserve":
        return jax.ShapeDtypeStruct((options.reserve_bytes,), np.uint8)
    if name == "gate":
        assert problem.gate_axis is not None
        return jax.ShapeDtypeStruct(_gate.packed_shape(problem.shape, problem.gate_axis), np.uint8)
    dtype = {"dx": problem.dtype, "dresidual": options.residual_dtype}.get(name, options.dtype)
    return jax.ShapeDtypeStruct(problem.shape, dtype)


def axes_in_x(name: str, problem: Problem) -> tuple[int | None, ...]:
    """For each axis of the named array, the axis of x that it runs along, if any."""
    if name in PER_CHANNEL:
        return (*range(problem.group_rank), *problem.channel_axes)
    if name == "reserve":
        return (None,)
    if name == "mask":
        assert problem.mask_shape is not None
        return tuple(None if size == 1 else axis for axis, size in enumerate(problem.mask_shape))
    return tuple(range(len(problem.shape)))


def only(arrays: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """Those of the named entries that are present."""
    return {name: arrays[name] for name in names if arrays.get(name) is not None}


def without(arrays: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if name not in names}


def inputs_of(arrays: Arrays) -> Inputs:
    return Inputs(**only(arrays, *Inputs._fields))


def saved_of(arrays: Arrays) -> Saved:
    return Saved(**only(arrays, *Saved._fields))


def sums_of(arrays: Arrays) -> GradientSums:
    return GradientSums(**only(arrays, *GradientSums._fields))


def stats_of(arrays: Arrays) -> Stats:
    return Stats(*(arrays[name] for name in STATS))


def cotangents_of(arrays: Arrays) -> tuple[jax.Array, ...]:
    return tuple(only(arrays, *COTANGENTS).values())
