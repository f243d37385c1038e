"""Derivative rules.

`training` and `inference` are differentiated through a `jax.custom_vjp` that ties the forward
kernels to the backward ones. vmap has by then done its work on the call, so it never meets the
`custom_vjp`. Every other derivative is that of the formula.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jax_cudnn_bn import _collectives, _compat, _layout, _passes, _primitives, _select
from jax_cudnn_bn._backends import xla
from jax_cudnn_bn._backends.interface import Pass
from jax_cudnn_bn._collectives import Replicas
from jax_cudnn_bn._options import (
    COTANGENTS,
    OUTPUTS,
    STATS,
    Arrays,
    Options,
    cotangents_of,
    inputs_of,
    only,
    result_names,
    without,
)
from jax_cudnn_bn._primitives import Operation
from jax_cudnn_bn._problem import Problem, in_precision_of


def for_backward(pass_: Pass, problem: Problem, options: Options) -> Options:
    """The options of a forward pass that saves what its backward pass will need."""
    options = options.replace(differentiated=True)
    if problem.residual and problem.activation in ("relu", "relu6"):
        options = options.replace(gate_axis=_layout.choose_gate_axis(problem, options))
    is_sized = all(isinstance(size, int) and size > 0 for size in problem.shape)
    if pass_ == "forward" and is_sized and _select.cudnn_is_named(options):
        cudnn: Any = _select.backend("cudnn")
        seen = _layout.Handover.of(problem, options).problem
        if problem.mask_shape is None:
            options = options.replace(reserve_bytes=cudnn.reserve_bytes(seen))
    return options


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tied_to_backward(frozen: bool, options: Options, arrays: Arrays, results: Arrays) -> Arrays:
    """y, out of the `results` that a forward pass has computed from `arrays`."""
    return only(results, *OUTPUTS)


def _save(frozen: bool, options: Options, arrays: Arrays, results: Arrays) -> tuple[Arrays, Arrays]:
    saved = arrays if options.activation == "silu" else without(arrays, "residual")
    saved = saved | only(results, *STATS, "gate")
    if "reserve" in results:
        saved |= only(results, "y", "reserve")
    return only(results, *OUTPUTS), saved


def _backward(
    frozen: bool, options: Options, saved: Arrays, cotangents: Arrays
) -> tuple[dict[str, jax.Array | None], None]:
    arrays = saved | dict(zip(COTANGENTS, only(cotangents, *OUTPUTS).values(), strict=False))
    with in_precision_of(options.dtype, arrays["x"].dtype):
        results = (_frozen_backward if frozen else _primitives.backward)(arrays, options)
    gradients = {name.removeprefix("d"): array for name, array in results.items()}
    return gradients | dict.fromkeys(only(saved, "mask")), None


_tied_to_backward.defvjp(_save, _backward)


def _frozen_backward(arrays: Arrays, options: Options) -> Arrays:
    """dx is left to XLA, which can fuse it with whatever the statistics' gradients add to it."""
    sums = _primitives.gradient_sums(arrays, options)
    problem, mean, var = options.problem(arrays), arrays["mean"], arrays["var"]
    dx = xla.frozen_input_gradient(
        problem, inputs_of(arrays), mean, var, sums.get("dresidual"), cotangents_of(arrays)
    )
    rstd = xla.inverse_deviation(problem, var)
    slope = arrays["scale"] * rstd
    return sums | {
        "dx": dx.astype(problem.dtype),
        "dmean": -slope * sums["dbias"],
        "dvar": -0.5 * slope * rstd * sums["dscale"],
    }


def _tangents_of(function: Callable[[Arrays], Arrays], arrays: Arrays, tangents: Arrays) -> Arrays:
    """`jax.jvp` in just those arrays that have a tangent."""
    moving = only(arrays, *tangents)
    return jax.jvp(lambda moving: function(arrays | moving), (moving,), (tangents,))[1]


def _stats_tangents(arrays: Arrays, tangents: Arrays, options: Options) -> Arrays:
    """Kept out of the `custom_vjp`, so that JAX's own rules decide how replicas' cotangents add."""
    if "x" not in tangents:
        return {}
    operands = only(arrays, "x", "mask", "mean", "count")
    return _linearised_moments(options.for_moments(arrays["x"].dtype), operands, tangents["x"])


# The checkpoint saves x for backward, which is saved anyway, rather than a centred copy of it.
@functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
def _linearised_moments(options: Options, arrays: Arrays, dx: jax.Array) -> Arrays:
    x, mask, mean = arrays["x"], arrays.get("mask"), arrays["mean"]
    sums = jnp.stack(xla.moment_tangents(options.problem(arrays), x, mask, mean, dx))
    invariant = _compat.varying_axes(jax.typeof(x)) - _compat.varying_axes(jax.typeof(mean))
    others = tuple(name for name in options.axis_names if name not in invariant)
    sums = _collectives.replica_sum(sums, Replicas(others, options.axis_index_groups))
    if typed := tuple(name for name in options.axis_names if name in invariant):
        sums = lax.psum(sums, typed)
    dmean, dvar = jnp.unstack(sums / jnp.maximum(arrays["count"], 1)[None])
    return {"mean": dmean, "var": dvar}


def _jvp_by_kernels(
    operation: Operation, arrays: Arrays, tangents: Arrays, options: Options
) -> tuple[Arrays, Arrays]:
    frozen = operation is _primitives.inference
    options = for_backward(operation.pass_, options.problem(arrays), options)
    results = (_primitives.normalise if frozen else _primitives.forward)(arrays, options)
    tied = functools.partial(_tied_to_backward, frozen, options, results=results)
    stats_tangents = {} if frozen else _stats_tangents(arrays | results, tangents, options)
    return results, _tangents_of(tied, arrays, tangents) | stats_tangents


def _jvp_by_formula(
    operation: Operation, arrays: Arrays, tangents: Arrays, options: Options
) -> tuple[Arrays, Arrays]:
    results, pass_ = operation(arrays, options), operation.pass_
    stats_tangents: Arrays = {}
    if pass_ in ("moments", "forward"):
        arrays = arrays | only(results, "mean", "var", "count")
        stats_tangents = _stats_tangents(arrays, tangents, options)
        if pass_ == "moments":
            return results, stats_tangents
        pass_ = "normalise"
    plain = options.with_settings(implementation="xla").replace(reserve_bytes=0)
    if pass_ == "normalise":
        plain = plain.replace(gate_axis=None)
    replicas = Replicas(options.axis_names, options.axis_index_groups)
    site = _passes.Site(platform="any", replicas=replicas, partitioned=True)
    formula = functools.partial(_passes.run, pass_, options=plain, site=site)
    return results, _tangents_of(formula, arrays, tangents | stats_tangents) | stats_tangents


def _rule(
    operation: Operation,
    values: Sequence[jax.Array],
    value_tangents: Sequence[Any],
    *,
    operands: tuple[str, ...],
    options: Options,
) -> tuple[list[jax.Array], list[Any]]:
    arrays = dict(zip(operands, values, strict=True))
    tangents = {
        name: tangent
        for name, tangent in zip(operands, value_tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    public = operation in (_primitives.training, _primitives.inference)
    jvp = _jvp_by_kernels if public and not options.settings.forward_mode else _jvp_by_formula
    with in_precision_of(options.dtype, arrays["x"].dtype):
        results, tangents = jvp(operation, arrays, tangents, options)
    names = result_names(operation.pass_, options)
    zeros = {name: ad.Zero(jax.typeof(results[name]).to_tangent_aval()) for name in names}
    return [results[name] for name in names], [(zeros | tangents)[name] for name in names]


for _operation in _primitives.ALL:
    ad.primitive_jvps[_operation] = functools.partial(_rule, _operation)
