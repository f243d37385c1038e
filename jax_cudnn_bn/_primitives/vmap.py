"""vmap rules. The mapped axis becomes a group axis of the kernels, or joins their reduction."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jax_cudnn_bn import _compat
from jax_cudnn_bn._ops import apart
from jax_cudnn_bn._ops.call import Call, Stage, with_new_axis
from jax_cudnn_bn._ops.operands import (
    BRANCH,
    BROADCAST,
    STATS,
    SUMS,
    Arrays,
    has_rank_of_x,
    only,
    result_names,
    without,
)
from jax_cudnn_bn._ops.problem import Problem, in_precision_of
from jax_cudnn_bn._primitives import offset, stages
from jax_cudnn_bn._primitives.stages import StagePrimitive
from jax_cudnn_bn._running import steps

Run = Callable[[Arrays, Call], Arrays]


@dataclasses.dataclass(frozen=True)
class _Batch:
    """Named arrays under one vmap, and the position of the mapped axis in those that have it."""

    axis_data: Any
    arrays: Arrays
    dims: dict[str, int]

    def __or__(self, other: "_Batch") -> "_Batch":
        dims = without(self.dims, *other.arrays) | other.dims
        return _Batch(self.axis_data, self.arrays | other.arrays, dims)

    def only(self, *names: str) -> "_Batch":
        return _Batch(self.axis_data, only(self.arrays, *names), only(self.dims, *names))

    def without(self, *names: str) -> "_Batch":
        return self.only(*without(self.arrays, *names))

    def unmapped(self, arrays: Arrays) -> "_Batch":
        return _Batch(self.axis_data, arrays, {})

    def maps(self, *names: str) -> bool:
        return any(name in self.dims for name in names)

    @property
    def maps_a_vector(self) -> bool:
        return not all(map(has_rank_of_x, self.dims))

    def apply(self, function: Callable[[Arrays], Arrays]) -> "_Batch":
        """A function of one example's arrays, under the same vmap."""
        return _Batch(
            self.axis_data, *_compat.mapped(self.axis_data, function, self.arrays, self.dims)
        )

    def with_branch_alike(self) -> "_Batch":
        """The factor and the choice share a shape, so if one is mapped the other must be."""
        if len(only(self.dims, *BRANCH)) == 1:
            ((mapped, dim),) = only(self.dims, *BRANCH).items()
            (other,) = without(only(self.arrays, *BRANCH), mapped)
            axis = self.axis_data
            array = batching.broadcast(self.arrays[other], axis.size, dim, axis.explicit_mesh_axis)
            return self | _Batch(axis, {other: array}, {other: dim})
        return self

    def at(self, name: str, position: int) -> jax.Array:
        """The array with the mapped axis at `position`, broadcast if it had none."""
        array = self.arrays[name]
        if name in self.dims:
            return jnp.moveaxis(array, self.dims[name], position)
        if name in BROADCAST:
            return jnp.expand_dims(array, position)
        axis = self.axis_data
        return batching.broadcast(array, axis.size, position, axis.explicit_mesh_axis)

    def common(self, *names: str) -> "_Batch":
        """Arrays known to be the same all along the mapped axis, without that axis."""
        # A slice would fail on an axis that is empty or Explicit-sharded.
        once = {
            name: jnp.max(self.arrays[name], dim, initial=-math.inf)
            for name, dim in only(self.dims, *names).items()
        }
        return self.unmapped(only(self.arrays, *names) | once)


def _grouped(primitive: StagePrimitive, batch: _Batch, call: Call) -> _Batch:
    """Every example is a problem of its own."""
    arrays = {name: batch.at(name, 0) for name in batch.arrays}
    call = call.moved(with_new_axis(arrays["x"].ndim - 1, 0))
    results = primitive(arrays, call.with_norm(group_rank=call.norm.group_rank + 1))
    return _Batch(batch.axis_data, results, dict.fromkeys(results, 0))


def _joined(run: Run, batch: _Batch, call: Call) -> _Batch:
    """The examples form one problem. Only operands of x's rank may be mapped."""
    position = call.norm.group_rank
    moved = {name: batch.at(name, position) for name in filter(has_rank_of_x, batch.arrays)}
    results = run(batch.arrays | moved, call.moved(with_new_axis(moved["x"].ndim - 1, position)))
    return _Batch(batch.axis_data, results, dict.fromkeys(filter(has_rank_of_x, results), position))


def _independent(primitive: StagePrimitive, batch: _Batch, call: Call) -> _Batch:
    if not batch.dims:
        return batch.unmapped(primitive(batch.arrays, call))
    is_elementwise = primitive.stage in ("normalise", "input_gradient") and not call.measures
    if is_elementwise and not batch.maps_a_vector:
        return _joined(primitive, batch, call)
    if not all(layer.takes_groups for layer in call.layers):
        return _apart(primitive, batch, call)
    results = _grouped(primitive, batch, call)
    has_own_stats = batch.maps(
        "x", "mask", "offset", *(call.source.parameters if call.source else ())
    )
    return results if has_own_stats else results | results.common(*STATS)


def _synchronised(primitive: StagePrimitive, batch: _Batch, call: Call) -> _Batch:
    """The statistics span the examples."""
    joined = call.with_norm(replicas=call.norm.replicas.without(batch.axis_data.name))
    if primitive.stage in ("forward", "moments", "normalise") and not batch.maps_a_vector:
        if (
            "offset" in batch.arrays
            and primitive in stages.PAIRS
            and not joined.norm.replicas.names
        ):
            return _joined(functools.partial(offset.outside, primitive), batch, joined)
        return _joined(primitive, batch, joined)
    # From here on, each example has parameters of its own, or needs their gradients.
    if call.layers:
        return _apart(primitive, batch, call)
    if "offset" in batch.arrays and (batch.maps("offset") or primitive.stage != "backward"):
        return batch.apply(functools.partial(_with_offset_added, primitive, call))
    if primitive.stage == "forward":
        return batch.apply(functools.partial(_split_forward, primitive, call))
    batch |= batch.common(*STATS)
    if call.settings.implementation == "cudnn" and not batch.maps("scale", "bias"):
        formula = call.local().with_settings(implementation="xla")
        sums = _grouped(stages.OF_STAGE["gradient_sums"], batch.without("count"), formula)
        return _joined(primitive, batch, joined) | sums.only(*SUMS)
    return batch.apply(functools.partial(_split_backward, call))


def _apart(primitive: StagePrimitive, batch: _Batch, call: Call) -> _Batch:
    def run(stage: Stage, call: Call, arrays: Arrays) -> Arrays:
        return (primitive if stage == primitive.stage else stages.OF_STAGE[stage])(arrays, call)

    return batch.apply(functools.partial(apart.run, run, primitive.stage, call))


def _with_offset_added(primitive: StagePrimitive, call: Call, arrays: Arrays) -> Arrays:
    problem = Problem.of(call, arrays)
    x = arrays["x"].astype(problem.stats_dtype) + problem.spread(arrays["offset"])
    return primitive(without(arrays, "offset") | {"x": x.astype(problem.dtype)}, call)


def _split_forward(primitive: StagePrimitive, call: Call, arrays: Arrays) -> Arrays:
    stats = stages.bind("moments", call.bare(arrays["x"].dtype), only(arrays, "x", "mask"))
    normalise = stages.inference if primitive is stages.training else stages.OF_STAGE["normalise"]
    return stats | normalise(arrays | only(stats, "mean", "var"), call.local())


def _split_backward(call: Call, arrays: Arrays) -> Arrays:
    sums = stages.bind("gradient_sums", call.local(), without(arrays, "count"))
    arrays = without(arrays, "gate") | sums
    arrays |= steps.scaled_totals(arrays, call.norm.replicas, call.norm.merged_channels)
    return sums | stages.bind("input_gradient", call.local(), arrays)


def _rule(
    primitive: StagePrimitive,
    axis_data: Any,
    values: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    operands: tuple[str, ...],
    call: Call,
) -> tuple[list[jax.Array], list[int | None]]:
    mapped = only(dict(zip(operands, dims, strict=True)), *operands)
    batch = _Batch(axis_data, dict(zip(operands, values, strict=True)), mapped).with_branch_alike()
    rule = _synchronised if axis_data.name in call.norm.replicas.names else _independent
    with in_precision_of(call.norm.dtype, batch.arrays["x"].dtype):
        results = rule(primitive, batch, call)
    names = result_names(primitive.stage, call)
    return [results.arrays[name] for name in names], [results.dims.get(name) for name in names]


for _primitive in stages.ALL:
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_rule, _primitive)
