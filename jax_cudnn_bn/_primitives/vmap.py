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
from jax_cudnn_bn._backends import linear, xla
from jax_cudnn_bn._primitives import norm, shift
from jax_cudnn_bn._primitives.norm import Operation
from jax_cudnn_bn._running import collectives, steps
from jax_cudnn_bn._spec.call import Call
from jax_cudnn_bn._spec.operands import (
    BRANCH,
    BROADCAST,
    PER_CHANNEL,
    STATS,
    SUMS,
    Arrays,
    has_rank_of_x,
    only,
    result_names,
    without,
)
from jax_cudnn_bn._spec.problem import Problem, in_precision_of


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

    def apply(self, function: Callable[..., Arrays], *names: str) -> "_Batch":
        """A function of some of the arrays, for each example."""
        arrays = [self.arrays[name] for name in names]
        if not self.maps(*names):
            return self.unmapped(function(*arrays))
        results = jax.vmap(function, [self.dims.get(name) for name in names])(*arrays)
        return _Batch(self.axis_data, results, dict.fromkeys(results, 0))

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


def _grouped(operation: Operation, batch: _Batch, call: Call) -> _Batch:
    """Every example is a problem of its own."""
    call = call.with_axis_at(0).with_norm(group_rank=call.norm.group_rank + 1)
    results = operation({name: batch.at(name, 0) for name in batch.arrays}, call)
    return _Batch(batch.axis_data, results, dict.fromkeys(results, 0))


def _joined(operation: Callable[[Arrays, Call], Arrays], batch: _Batch, call: Call) -> _Batch:
    """The examples form one problem. No per-channel operand may be mapped."""
    position = call.norm.group_rank
    moved = {name: batch.at(name, position) for name in filter(has_rank_of_x, batch.arrays)}
    results = operation(batch.arrays | moved, call.with_axis_at(position))
    return _Batch(batch.axis_data, results, dict.fromkeys(filter(has_rank_of_x, results), position))


def _independent(operation: Operation, batch: _Batch, call: Call) -> _Batch:
    if not batch.dims:
        return batch.unmapped(operation(batch.arrays, call))
    if operation.pass_ in ("normalise", "input_gradient") and not batch.maps(*PER_CHANNEL):
        return _joined(operation, batch, call)
    results = _grouped(operation, batch, call)
    has_own_stats = batch.maps("x", "mask", "shift", "input_bias")
    return results if has_own_stats else results | results.common(*STATS)


def _synchronised_forward(operation: Operation, batch: _Batch, call: Call) -> _Batch:
    if not batch.maps("scale", "bias"):
        if operation in norm.PASSES and "shift" in batch.arrays and not call.norm.replicas.names:
            bind = functools.partial(shift.outside, operation, shift=batch.arrays["shift"])
            return _joined(bind, batch.without("shift"), call)
        return _joined(operation, batch, call)
    bare = call.bare(batch.arrays["x"].dtype)
    stats = _joined(norm.moments, batch.only("x", "mask"), bare)
    normalise = norm.inference if operation is norm.training else norm.normalise
    operands = batch | stats.only("mean", "var")
    return stats | _independent(normalise, operands, call.local())


def _synchronised_backward(batch: _Batch, call: Call) -> _Batch:
    """The pass runs inside the map, so each example needs its own parameter gradients."""
    batch |= batch.common(*STATS)
    local = call.local()
    operands = batch.without("count", "y")
    if call.settings.implementation == "cudnn" and not batch.maps("scale", "bias"):
        formula = local.with_settings(implementation="xla")
        sums = _grouped(norm.gradient_sums, operands, formula).only(*SUMS)
        return _joined(norm.backward, batch, call) | sums

    sums = _grouped(norm.gradient_sums, operands, local)
    scaled = jnp.stack([(sums.arrays[name] * batch.at("scale", 0)).sum(0) for name in SUMS])
    totals = collectives.replica_sum(scaled, call.norm.replicas)
    operands = batch.without("gate", "y") | sums
    operands |= batch.unmapped(dict(zip(SUMS, jnp.unstack(totals), strict=True)))
    return sums | _independent(norm.input_gradient, operands, local)


def _with_layer_apart(operation: Operation, batch: _Batch, call: Call, named: bool) -> _Batch:
    axis = call.norm.channel_axes[0]
    product = batch.apply(lambda *layer: {"x": linear.project(axis, *layer)}, "x", "weights")
    results = _map(norm.WITHOUT_LAYER[operation], batch.without("weights") | product, call, named)
    if "dx" not in results.arrays:
        return results

    def gradients(x: jax.Array, weights: jax.Array, cotangent: jax.Array) -> Arrays:
        pullback = jax.vjp(functools.partial(linear.project, axis), x, weights)[1]
        return dict(zip(("dx", "dweights"), pullback(cotangent), strict=True))

    return results | (batch | results).apply(gradients, "x", "weights", "dx")


def _with_shift_added(batch: _Batch, call: Call) -> _Batch:
    def add(x: jax.Array, shift: jax.Array) -> Arrays:
        return {"x": xla.shifted(Problem.of(call, {"x": x}), x, shift).astype(x.dtype)}

    return batch.without("shift") | batch.apply(add, "x", "shift")


def _map(operation: Operation, batch: _Batch, call: Call, named: bool) -> _Batch:
    """`named` says that the statistics span the examples."""
    shares_parameters = not batch.maps("weights", "shift", "scale", "bias")
    # The linear kernels know no groups, and give no gradients for single examples.
    is_one_problem = named and shares_parameters and operation is norm.linear_training
    if "weights" in batch.arrays and (named or batch.dims) and not is_one_problem:
        return _with_layer_apart(operation, batch, call, named)
    if not named:
        return _independent(operation, batch, call)
    if "shift" in batch.arrays and not shares_parameters:
        batch = _with_shift_added(batch, call)
    if operation is norm.backward:
        return _synchronised_backward(batch, call)
    return _synchronised_forward(operation, batch, call)


def _rule(
    operation: Operation,
    axis_data: Any,
    values: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    operands: tuple[str, ...],
    call: Call,
) -> tuple[list[jax.Array], list[int | None]]:
    mapped = only(dict(zip(operands, dims, strict=True)), *operands)
    batch = _Batch(axis_data, dict(zip(operands, values, strict=True)), mapped).with_branch_alike()
    named = axis_data.name in call.norm.replicas.names

    names = result_names(operation.pass_, call, "weights" in operands)
    unused = {}
    if call.saved.reserve_bytes and (named or batch.dims):
        # The reserve was sized for the unmapped problem, and cannot be split by example.
        unused = {"reserve": _compat.varying_like(steps.unused_reserve(call), values[0])}
        batch, call = batch.without("reserve"), call.with_saved(reserve_bytes=0)

    if named:
        call = call.with_norm(replicas=call.norm.replicas.without(axis_data.name))
    with in_precision_of(call.norm.dtype, batch.arrays["x"].dtype):
        results = _map(operation, batch, call, named)
    results |= batch.unmapped(unused)
    return [results.arrays[name] for name in names], [results.dims.get(name) for name in names]


for _operation in norm.ALL:
    batching.fancy_primitive_batchers[_operation] = functools.partial(_rule, _operation)
