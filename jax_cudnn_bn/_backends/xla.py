"""Batch norm in `jax.numpy`: the specification, and the path for whatever the kernels refuse.

Arrays keep their rank and may differ in type. Activation-sized results come back in the
statistics' type, for the caller to round.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn import _gate
from jax_cudnn_bn._backends.interface import GradientSums, Inputs, Pass, Saved, Stats
from jax_cudnn_bn._problem import Problem

ACTIVATIONS = {"relu": jax.nn.relu, "relu6": jax.nn.relu6, "silu": jax.nn.silu}

# The mean of any sixteenth of a channel lies within four deviations of the whole channel's, so
# sums about it lose at most four bits to cancellation, whatever the data.
_PIVOT_FRACTION = 16
_SMALLEST_SAMPLED_CHANNEL = 4096


def refusal(problem: Problem, pass_: Pass, platform: str) -> str | None:
    return None


def workspace_bytes(problem: Problem, pass_: Pass) -> int:
    return 0


def forward(problem: Problem, inputs: Inputs) -> tuple[jax.Array, Stats, Saved]:
    stats = moments(problem, inputs.x, inputs.mask)
    y, saved = normalise(problem, inputs, stats.mean, stats.var)
    return y, stats, saved


def backward(
    problem: Problem, inputs: Inputs, stats: Stats, saved: Saved, dys: tuple[jax.Array, ...]
) -> tuple[jax.Array, GradientSums]:
    sums = gradient_sums(problem, inputs, stats.mean, stats.var, saved, dys)
    scaled = sums._replace(dscale=sums.dscale * inputs.scale, dbias=sums.dbias * inputs.scale)
    return input_gradient(problem, inputs, stats, scaled, dys), sums


def moments(problem: Problem, x: jax.Array, mask: jax.Array | None) -> Stats:
    if mask is None:
        size = jnp.full(problem.stats_shape, _channel_size(problem, x), problem.stats_dtype)
        sample = _sample(problem, x)
        pivot = _pivot(problem, sample, None, _channel_size(problem, sample))
    else:
        size = _count(problem, mask)
        pivot = _pivot(problem, x, mask, size)
    centred = _masked(x.astype(problem.stats_dtype) - _spread(problem, pivot), mask)
    divisor = jnp.maximum(size, 1)
    offset = _sum(problem, centred) / divisor
    var = _sum(problem, centred * centred) / divisor - offset * offset
    return Stats(pivot + offset, jnp.maximum(var, 0), size)


def normalise(
    problem: Problem, inputs: Inputs, mean: jax.Array, var: jax.Array
) -> tuple[jax.Array, Saved]:
    z = _pre_activation(problem, inputs, mean, var)
    y = z if problem.activation is None else ACTIVATIONS[problem.activation](z)
    if problem.gate_axis is None:
        return y, Saved()
    return y, Saved(gate=_gate.pack(_gate.is_open(z, problem.activation), problem.gate_axis))


def gradient_sums(
    problem: Problem,
    inputs: Inputs,
    mean: jax.Array,
    var: jax.Array,
    saved: Saved,
    dys: tuple[jax.Array, ...],
) -> GradientSums:
    dz = through_activation(problem, inputs, mean, var, saved.gate, dys)
    dscale = _sum(problem, dz * _centred(problem, inputs, mean)) * inverse_deviation(problem, var)
    return GradientSums(dscale, _sum(problem, dz), dz if problem.residual else None)


def input_gradient(
    problem: Problem, inputs: Inputs, stats: Stats, sums: GradientSums, dys: tuple[jax.Array, ...]
) -> jax.Array:
    rstd = inverse_deviation(problem, stats.var)
    weight = rstd / jnp.maximum(stats.size, 1)
    through_stats = _spread(problem, sums.dbias * weight) + (
        _centred(problem, inputs, stats.mean) * _spread(problem, sums.dscale * rstd * weight)
    )
    direct = frozen_input_gradient(problem, inputs, stats.mean, stats.var, sums.dresidual, dys)
    return direct - _masked(through_stats, inputs.mask)


def frozen_input_gradient(
    problem: Problem,
    inputs: Inputs,
    mean: jax.Array,
    var: jax.Array,
    dresidual: jax.Array | None,
    dys: tuple[jax.Array, ...],
) -> jax.Array:
    """dx when the statistics do not depend on x."""
    if dresidual is None:
        dz = through_activation(problem, inputs, mean, var, None, dys)
    else:
        dz = dresidual.astype(problem.stats_dtype)
    return _readable(dz * _spread(problem, inputs.scale * inverse_deviation(problem, var)), inputs)


def moment_tangents(
    problem: Problem, x: jax.Array, mask: jax.Array | None, mean: jax.Array, dx: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """This device's share of the tangents of mean and variance, times the count."""
    dx = _masked(dx.astype(problem.stats_dtype), mask)
    centred = _masked(x.astype(problem.stats_dtype) - _spread(problem, mean), mask)
    return _sum(problem, dx), 2 * _sum(problem, centred * dx)


def inverse_deviation(problem: Problem, var: jax.Array) -> jax.Array:
    return lax.rsqrt(var + problem.epsilon)


def _spread(problem: Problem, per_channel: jax.Array) -> jax.Array:
    return lax.expand_dims(per_channel, problem.reduced_axes)


def _sum(problem: Problem, values: jax.Array) -> jax.Array:
    return jnp.sum(values, problem.reduced_axes)


def _masked(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, 0)


def _readable(values: jax.Array, inputs: Inputs) -> jax.Array:
    """`values`, but 0 where x is masked out and not finite."""
    return values if inputs.mask is None else _masked(values, inputs.mask | jnp.isfinite(inputs.x))


def _channel_size(problem: Problem, x: jax.Array) -> jax.Array:
    size = jnp.ones((), problem.stats_dtype)
    for axis in problem.reduced_axes:  # In floating point, as the product can pass 2**31.
        size *= jnp.asarray(x.shape[axis]).astype(problem.stats_dtype)
    return size


def _count(problem: Problem, mask: jax.Array) -> jax.Array:
    count = _sum(problem, mask.astype(problem.stats_dtype))
    for axis in problem.reduced_axes:
        if mask.shape[axis] == 1:
            count *= jnp.asarray(problem.shape[axis]).astype(problem.stats_dtype)
    return count + jnp.zeros(problem.stats_shape, problem.stats_dtype)


def _sample(problem: Problem, x: jax.Array) -> jax.Array:
    """Enough of x to find a pivot in, which saves most of a pass."""
    sizes = [x.shape[axis] for axis in problem.reduced_axes]
    if problem.partitioned or not all(isinstance(size, int) for size in sizes):
        return x
    if math.prod(sizes) < _SMALLEST_SAMPLED_CHANNEL:
        return x
    axis = max(problem.reduced_axes, key=lambda axis: min(x.shape[axis], _PIVOT_FRACTION))
    return lax.slice_in_dim(x, 0, math.ceil(x.shape[axis] / _PIVOT_FRACTION), axis=axis)


def _pivot(problem: Problem, x: jax.Array, mask: jax.Array | None, size: jax.Array) -> jax.Array:
    """Roughly the mean; exactly the value of a constant channel, even if its sum overflows."""
    x = x.astype(problem.stats_dtype)
    lowest = jnp.min(x, problem.reduced_axes, where=mask, initial=math.inf)
    highest = jnp.max(x, problem.reduced_axes, where=mask, initial=-math.inf)
    mean = _sum(problem, _masked(x, mask)) / jnp.maximum(size, 1)
    return jnp.where(size > 0, jnp.clip(mean, lowest, highest), 0)


def _centred(problem: Problem, inputs: Inputs, mean: jax.Array) -> jax.Array:
    return _readable(inputs.x, inputs).astype(problem.stats_dtype) - _spread(problem, mean)


def _pre_activation(problem: Problem, inputs: Inputs, mean: jax.Array, var: jax.Array) -> jax.Array:
    slope = _spread(problem, inputs.scale * inverse_deviation(problem, var))
    z = _centred(problem, inputs, mean) * slope + _spread(problem, inputs.bias)
    return z if inputs.residual is None else z + inputs.residual.astype(z.dtype)


def through_activation(
    problem: Problem,
    inputs: Inputs,
    mean: jax.Array,
    var: jax.Array,
    gate: jax.Array | None,
    dys: tuple[jax.Array, ...],
) -> jax.Array:
    first, *others = (dy.astype(problem.stats_dtype) for dy in dys)
    dy = sum(others, first)
    if problem.activation is None:
        return dy
    if gate is not None:
        assert problem.gate_axis is not None
        return _masked(dy, _gate.unpack(gate, problem.gate_axis, dy.shape[problem.gate_axis]))
    z = _pre_activation(problem, inputs, mean, var)
    if problem.activation == "silu":
        sigmoid = jax.nn.sigmoid(z)
        return dy * sigmoid * (1 + z * (1 - sigmoid))
    return _masked(dy, _gate.is_open(z, problem.activation))
