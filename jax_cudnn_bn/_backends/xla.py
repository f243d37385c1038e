"""Batch norm in `jax.numpy`: the specification, and the path for whatever the kernels refuse.

Arrays keep their rank and may differ in type. Activation-sized results come back in the
statistics' type, for the caller to round.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._backends import xla_pool
from jax_cudnn_bn._backends.interface import Target
from jax_cudnn_bn._spec import gate
from jax_cudnn_bn._spec.call import Pass
from jax_cudnn_bn._spec.operands import COTANGENTS, Arrays, only
from jax_cudnn_bn._spec.problem import Problem

# The mean of any sixteenth of a channel lies within four deviations of the whole channel's, so
# sums about it lose at most four bits to cancellation, whatever the data.
_PIVOT_FRACTION = 16
_SMALLEST_SAMPLED_CHANNEL = 4096
# By the same argument, these lose at most seven bits, and four to a lone outlier.
_FEW_ROWS = 8
_MOST_ROWS_OF_SMALL_BATCH = 1024


def absence(target: Target) -> str | None:
    return None


def refusal(pass_: Pass, problem: Problem, target: Target | None) -> str | None:
    return None


def takes_mixed_types(problem: Problem) -> bool:
    return True


def fuses(pass_: Pass, problem: Problem) -> bool:
    return True


def workspace_bytes(pass_: Pass, problem: Problem) -> int:
    return 0


def reserve_bytes(problem: Problem) -> int:
    return 0


def run(pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    """Only the split passes, which XLA fuses by itself."""
    return {
        "moments": _moments,
        "normalise": _normalise,
        "gradient_sums": _gradient_sums,
        "input_gradient": _input_gradient_after_sum if _follows_sum(problem, arrays) else _dx,
    }[pass_](problem, arrays)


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


def frozen_input_gradient(problem: Problem, arrays: Arrays) -> jax.Array:
    """dx when the statistics do not depend on x."""
    if windows := problem.norm.pool:
        pooled, winners, position = _at_winners(problem, arrays)
        dx = frozen_input_gradient(pooled, winners).astype(problem.dtype)
        return xla_pool.scatter(windows, position, dx).astype(problem.stats_dtype)
    cotangent = along_branch(arrays, pull_back(problem, arrays))
    return _readable(cotangent * _spread(problem, _gain(problem, arrays)), arrays)


def moment_tangents(problem: Problem, arrays: Arrays, dx: jax.Array) -> tuple[jax.Array, jax.Array]:
    """This device's share of the tangents of mean and variance, times the count."""
    mask = arrays.get("mask")
    dx = _masked(dx.astype(problem.stats_dtype), mask)
    x = arrays["x"].astype(problem.stats_dtype)
    centred = _masked(x - _spread(problem, arrays["mean"]), mask)
    return _sum(problem, dx), 2 * _sum(problem, centred * dx)


def shifted(problem: Problem, x: jax.Array, shift: jax.Array) -> jax.Array:
    return x.astype(shift.dtype) + _spread(problem, shift)


def activated_input(problem: Problem, x: jax.Array, input_bias: jax.Array) -> jax.Array:
    assert problem.norm.input_activation
    return problem.norm.input_activation(shifted(problem, x, input_bias))


def is_small_dense_batch(problem: Problem) -> bool:
    """Whether the sums are so short that the number of XLA's kernels decides their time."""
    is_plain = problem.mask_shape is None and not problem.partitioned
    rows = problem.rows if is_plain and len(problem.reduced_axes) == 1 else None
    return isinstance(rows, int) and 0 < rows <= _MOST_ROWS_OF_SMALL_BATCH


def inverse_deviation(problem: Problem, var: jax.Array) -> jax.Array:
    return lax.rsqrt(var + problem.norm.epsilon)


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
    centred = _masked(x.astype(problem.stats_dtype) - _spread(problem, pivot), mask)
    divisor = jnp.maximum(count, 1)
    offset = _sum(problem, centred) / divisor
    var = _sum(problem, centred * centred) / divisor - offset * offset
    return {"mean": pivot + offset, "var": jnp.maximum(var, 0), "count": count}


def _normalise(problem: Problem, arrays: Arrays) -> Arrays:
    if problem.norm.pool:
        problem, arrays, _ = _at_winners(problem, arrays)
    y = finish(problem, arrays, _normalised(problem, arrays))
    return {"y": y} | packed_gate(problem, arrays)


def _gradient_sums(problem: Problem, arrays: Arrays) -> Arrays:
    if problem.norm.pool:
        problem, arrays, _ = _at_winners(problem, arrays)
    dz = pull_back(problem, arrays)
    cotangent = along_branch(arrays, dz)
    dbias, dscale = _both_sums(problem, cotangent, cotangent * _centred(problem, arrays))
    sums = {"dscale": dscale * inverse_deviation(problem, arrays["var"]), "dbias": dbias}
    return sums | {"dresidual": dz} if problem.norm.has_residual else sums


def _dx(problem: Problem, arrays: Arrays) -> Arrays:
    rstd = inverse_deviation(problem, arrays["var"])
    weight = rstd / jnp.maximum(arrays["count"], 1)
    through_stats = _spread(problem, arrays["dbias"] * weight) + (
        _centred(problem, arrays) * _spread(problem, arrays["dscale"] * rstd * weight)
    )
    direct = frozen_input_gradient(problem, arrays)
    return {"dx": direct - _masked(through_stats, arrays.get("mask"))}


def _follows_sum(problem: Problem, arrays: Arrays) -> bool:
    has_slope = problem.saved.gate_axis is None or "gate" in arrays
    return problem.neighbours.reader == "sum" and has_slope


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


def _at_winners(problem: Problem, arrays: Arrays) -> tuple[Problem, Arrays, jax.Array]:
    """The same norm of just the elements that win the pool, and their positions in the windows.

    All that precedes the pool is monotone in each channel, so a winner is its window's largest x
    where the scale is positive, and its smallest where negative.
    """
    assert problem.norm.pool
    # A NaN or an infinity in x needs no care here: it spoils its channel through the statistics.
    direction = _spread(problem, jnp.sign(arrays["scale"]).astype(arrays["x"].dtype))
    x, position = xla_pool.select(problem.norm.pool, arrays["x"], direction)
    return problem.replace(shape=x.shape).with_norm(pool=None), arrays | {"x": x}, position


def _spread(problem: Problem, per_channel: jax.Array) -> jax.Array:
    return lax.expand_dims(per_channel, problem.reduced_axes)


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
    return x - _spread(problem, arrays["mean"])


def _gain(problem: Problem, arrays: Arrays) -> jax.Array:
    return arrays["scale"] * inverse_deviation(problem, arrays["var"])


def _normalised(problem: Problem, arrays: Arrays) -> jax.Array:
    gain = _spread(problem, _gain(problem, arrays))
    return _centred(problem, arrays) * gain + _spread(problem, arrays["bias"])


def _join(arrays: Arrays, normalised: jax.Array) -> jax.Array:
    z = along_branch(arrays, normalised)
    return z + arrays["residual"].astype(z.dtype) if "residual" in arrays else z


def _pre_activation(problem: Problem, arrays: Arrays) -> jax.Array:
    return _join(arrays, _normalised(problem, arrays))
