"""Batch norm in `jax.numpy`: the specification, and the path for whatever the kernels refuse.

Arrays keep their rank and may differ in type. Activation-sized results come back in the
statistics' type, for the caller to round.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._ops import gate
from jax_cudnn_bn._ops.call import Call, Stage
from jax_cudnn_bn._ops.operands import COTANGENTS, Arrays, only
from jax_cudnn_bn._ops.problem import Problem

# The mean of any sixteenth of a channel lies within four deviations of the whole channel's, so
# sums about it lose at most four bits to cancellation, whatever the data.
_PIVOT_FRACTION = 16
_SMALLEST_SAMPLED_CHANNEL = 4096
# By the same argument, these lose at most seven bits, and four to a lone outlier.
_FEW_ROWS = 8
_MOST_ROWS_OF_SMALL_BATCH = 1024


def run(stage: Stage, problem: Problem, arrays: Arrays) -> Arrays:
    """Only the split stages, which XLA fuses by itself, and only without layers."""
    return {
        "moments": _moments,
        "normalise": _normalise,
        "gradient_sums": _gradient_sums,
        "input_gradient": _input_gradient_after_sum if _follows_sum(problem, arrays) else _dx,
    }[stage](problem, arrays)


def finish(problem: Problem, arrays: Arrays, normalised: jax.Array) -> jax.Array:
    """y, from the result of the bare norm."""
    z = _join(arrays, normalised.astype(problem.stats_dtype))
    return z if problem.norm.activation is None else problem.norm.activation(z)


def packed_gate(problem: Problem, arrays: Arrays) -> Arrays:
    """The gate, if the problem has one. It comes from x, because rounding can move y to a kink."""
    axis, activation = problem.saved.gate_axis, problem.norm.activation
    if axis is None:
        return {}
    assert activation and activation.is_open
    return {"gate": gate.pack(activation.is_open(_pre_activation(problem, arrays)), axis)}


def pull_back(problem: Problem, arrays: Arrays) -> jax.Array:
    """The cotangent of the activation's input."""
    if "dresidual" in arrays:
        return arrays["dresidual"].astype(problem.stats_dtype)
    first, *others = (dy.astype(problem.stats_dtype) for dy in only(arrays, *COTANGENTS).values())
    dy, activation, axis = sum(others, first), problem.norm.activation, problem.saved.gate_axis
    if activation is None:
        return dy
    if activation.slope is not None:
        return dy * activation.slope(_pre_activation(problem, arrays))
    if activation.is_open is None:
        return jax.jvp(activation, (_pre_activation(problem, arrays),), (dy,))[1]
    if axis is None:
        is_open = activation.is_open(_pre_activation(problem, arrays))
    else:
        is_open = gate.unpack(arrays["gate"], axis, dy.shape[axis])
    return jnp.where(is_open, dy, 0 if activation.parameter is None else activation.parameter * dy)


def along_branch(arrays: Arrays, values: jax.Array) -> jax.Array:
    """Scales and selects the normalised values, or their cotangent."""
    return _masked(values * arrays["factor"], arrays["keep"]) if "factor" in arrays else values


def direct_term(problem: Problem, arrays: Arrays) -> jax.Array:
    """The part of dx that does not go through the statistics."""
    cotangent = along_branch(arrays, pull_back(problem, arrays))
    return _readable(cotangent * problem.spread(_gain(problem, arrays)), arrays)


def corrected(problem: Problem, arrays: Arrays, direct: jax.Array) -> jax.Array:
    """dx, from its direct term."""
    rstd = inverse_deviation(problem, arrays["var"])
    weight = rstd / jnp.maximum(arrays["count"], 1)
    through_stats = problem.spread(arrays["dbias"] * weight) + (
        _centred(problem, arrays) * problem.spread(arrays["dscale"] * rstd * weight)
    )
    return direct - _masked(through_stats, arrays.get("mask"))


def through_sums(
    problem: Problem, arrays: Arrays, dsum: jax.Array, dsquares: jax.Array
) -> jax.Array:
    """x's cotangent, from those of its sum and of the sum of its squared deviations."""
    dx = problem.spread(dsum) + _centred(problem, arrays) * problem.spread(2 * dsquares)
    return _masked(dx, arrays.get("mask"))


def is_small_dense_batch(problem: Problem) -> bool:
    """Whether the sums are so short that the number of XLA's kernels decides their time."""
    is_plain = problem.mask_shape is None and not problem.partitioned
    rows = problem.rows if is_plain and len(problem.reduced_axes) == 1 else None
    return isinstance(rows, int) and 0 < rows <= _MOST_ROWS_OF_SMALL_BATCH


def inverse_deviation(call: Call, var: jax.Array) -> jax.Array:
    return lax.rsqrt(var + call.norm.epsilon)


def _moments(problem: Problem, arrays: Arrays) -> Arrays:
    x, mask = arrays["x"], arrays.get("mask")
    if mask is None:
        count = jnp.full(problem.stats_shape, _channel_size(problem, x), problem.stats_dtype)
        sample = _sample(problem, x)
        pivot = (
            _mean_of_a_few(problem, x)
            if is_small_dense_batch(problem)
            else _pivot(problem, sample, None, _channel_size(problem, sample))
        )
    else:
        count = _count(problem, mask)
        pivot = _pivot(problem, x, mask, count)
    centred = _masked(x.astype(problem.stats_dtype) - problem.spread(pivot), mask)
    divisor = jnp.maximum(count, 1)
    offset = _sum(problem, centred) / divisor
    var = _sum(problem, centred * centred) / divisor - offset * offset
    return {"mean": pivot + offset, "var": jnp.maximum(var, 0), "count": count}


def _normalise(problem: Problem, arrays: Arrays) -> Arrays:
    y = finish(problem, arrays, _normalised(problem, arrays))
    return {"y": y} | packed_gate(problem, arrays)


def _gradient_sums(problem: Problem, arrays: Arrays) -> Arrays:
    dz = pull_back(problem, arrays)
    cotangent = along_branch(arrays, dz)
    dbias, dscale = _both_sums(problem, cotangent, cotangent * _centred(problem, arrays))
    sums = {"dscale": dscale * inverse_deviation(problem, arrays["var"]), "dbias": dbias}
    return sums | {"dresidual": dz} if problem.norm.has_residual else sums


def _dx(problem: Problem, arrays: Arrays) -> Arrays:
    return {"dx": corrected(problem, arrays, direct_term(problem, arrays))}


def _follows_sum(problem: Problem, arrays: Arrays) -> bool:
    has_slope = problem.saved.gate_axis is None or "gate" in arrays
    return problem.surroundings.reader == "sum" and has_slope


def _input_gradient_after_sum(problem: Problem, arrays: Arrays) -> Arrays:
    """Behind a sum dy is a broadcast, so taking it through the activation again is nearly free.

    Barriers keep XLA from storing that result instead, which it would do just where a model's
    memory peaks: at the last layer.
    """

    def again_after(name: str, arrays: Arrays) -> Arrays:
        arrays = arrays | lax.optimization_barrier(only(arrays, name, "bias", "gate"))
        if arrays.pop("dresidual", None) is not None:
            arrays["dresidual"] = pull_back(problem, arrays).astype(problem.norm.residual_dtype)
        return arrays

    dx = _dx(problem, again_after("dscale", arrays))["dx"].astype(problem.dtype)
    if not problem.norm.has_residual:
        return {"dx": dx}
    return only(again_after("dx", arrays | {"dx": dx}), "dx", "dresidual")


def _sum(problem: Problem, values: jax.Array) -> jax.Array:
    return jnp.sum(values, problem.reduced_axes)


def _both_sums(problem: Problem, a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    def apart() -> tuple[jax.Array, jax.Array]:
        return _sum(problem, a), _sum(problem, b)

    def together() -> tuple[jax.Array, jax.Array]:
        zero, add = jnp.zeros((), a.dtype), functools.partial(jax.tree.map, lax.add)
        return lax.reduce((a, b), (zero, zero), add, problem.reduced_axes)

    if not is_small_dense_batch(problem):
        return apart()
    # One reduction saves a GPU a kernel, but takes a CPU several times as long.
    return lax.platform_dependent(cuda=together, default=apart)


def _masked(values: jax.Array, mask: jax.Array | None) -> jax.Array:
    return values if mask is None else jnp.where(mask, values, 0)


def _readable(values: jax.Array, arrays: Arrays) -> jax.Array:
    """`values`, but 0 where x is masked out and not finite."""
    if "mask" not in arrays:
        return values
    return _masked(values, arrays["mask"] | jnp.isfinite(arrays["x"]))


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


def _mean_of_a_few(problem: Problem, x: jax.Array) -> jax.Array:
    """Without a reduction, and by differences, which keep a constant channel exact and finite."""
    (axis,), rows = problem.reduced_axes, problem.rows
    means = [
        lax.index_in_dim(x, rows * i // _FEW_ROWS, axis, keepdims=False).astype(problem.stats_dtype)
        for i in range(_FEW_ROWS)
    ]
    while len(means) > 1:
        means = [a + (b - a) / 2 for a, b in zip(means[::2], means[1::2], strict=True)]
    return means[0]


def _pivot(problem: Problem, x: jax.Array, mask: jax.Array | None, size: jax.Array) -> jax.Array:
    """Roughly the mean; exactly the value of a constant channel, even if its sum overflows."""
    x = x.astype(problem.stats_dtype)
    lowest = jnp.min(x, problem.reduced_axes, where=mask, initial=math.inf)
    highest = jnp.max(x, problem.reduced_axes, where=mask, initial=-math.inf)
    mean = _sum(problem, _masked(x, mask)) / jnp.maximum(size, 1)
    return jnp.where(size > 0, jnp.clip(mean, lowest, highest), 0)


def _centred(problem: Problem, arrays: Arrays) -> jax.Array:
    x = _readable(arrays["x"], arrays).astype(problem.stats_dtype)
    return x - problem.spread(arrays["mean"])


def _gain(problem: Problem, arrays: Arrays) -> jax.Array:
    return arrays["scale"] * inverse_deviation(problem, arrays["var"])


def _normalised(problem: Problem, arrays: Arrays) -> jax.Array:
    gain = problem.spread(_gain(problem, arrays))
    return _centred(problem, arrays) * gain + problem.spread(arrays["bias"])


def _join(arrays: Arrays, normalised: jax.Array) -> jax.Array:
    z = along_branch(arrays, normalised)
    return z + arrays["residual"].astype(z.dtype) if "residual" in arrays else z


def _pre_activation(problem: Problem, arrays: Arrays) -> jax.Array:
    return _join(arrays, _normalised(problem, arrays))
