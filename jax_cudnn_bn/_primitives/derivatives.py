"""Derivative rules.

`training` and `inference` are differentiated through a `jax.custom_vjp` that ties the forward
kernels to the backward ones. vmap has by then done its work on the call, so it never meets the
`custom_vjp`. Under `forward_mode` a linear map does the same, which forward mode can evaluate too.
Every other derivative is that of the formula.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import jet
from jax.interpreters import ad

from jax_cudnn_bn import _compat
from jax_cudnn_bn._backends import linear, xla
from jax_cudnn_bn._primitives import norm, shift
from jax_cudnn_bn._primitives.norm import Operation
from jax_cudnn_bn._primitives.tangents import by_pullback, for_reverse_mode
from jax_cudnn_bn._routing import route
from jax_cudnn_bn._running import collectives, steps
from jax_cudnn_bn._spec import operands
from jax_cudnn_bn._spec.call import Call, Pass
from jax_cudnn_bn._spec.operands import LAYER, OUTPUTS, STATS, Arrays, only, result_names, without
from jax_cudnn_bn._spec.problem import Problem, in_precision_of

# What the statistics depend on.
_INPUTS = ("x", *LAYER, "shift")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tied_to_backward(operation: Operation, call: Call, arrays: Arrays, results: Arrays) -> Arrays:
    """y, out of the `results` that a forward pass has computed from `arrays`."""
    return only(results, *OUTPUTS)


def _save(_: Operation, call: Call, arrays: Arrays, results: Arrays) -> tuple[Arrays, Any]:
    own = shift.own_moments(arrays, call) if "shift" in arrays else None
    return only(results, *OUTPUTS), (operands.for_backward(call, arrays, results), own)


def _backward(
    operation: Operation, call: Call, kept: Any, cotangents: Arrays
) -> tuple[dict[str, jax.Array | None], None]:
    saved, own = kept
    arrays = saved | {f"d{name}": array for name, array in only(cotangents, *OUTPUTS).items()}
    given = operands.given_names(Problem.of(call, saved))
    with in_precision_of(call.norm.dtype, saved["x"].dtype):
        results = norm.PASSES[operation][1](arrays, call)
        if operation is norm.inference:
            given = (*given, "mean", "var")
            results |= _frozen_gradients(arrays | results, call)
        if own:
            results["dshift"] = shift.gradient(arrays | results, own, call)
    return {name: results.get(operands.gradient_of(name) or "") for name in given}, None


_tied_to_backward.defvjp(_save, _backward)


def _frozen_gradients(arrays: Arrays, call: Call) -> Arrays:
    """dx is left to XLA, which can fuse it with whatever the statistics' gradients add to it."""
    problem = Problem.of(call, arrays)
    rstd = xla.inverse_deviation(problem, arrays["var"])
    slope = arrays["scale"] * rstd
    return {
        "dx": xla.frozen_input_gradient(problem, arrays).astype(problem.dtype),
        "dmean": -slope * arrays["dbias"],
        "dvar": -0.5 * slope * rstd * arrays["dscale"],
    }


def _tangents_of(function: Callable[[Arrays], Arrays], arrays: Arrays, tangents: Arrays) -> Arrays:
    """`jax.jvp` in just those arrays that have a tangent."""
    moving = only(arrays, *tangents)
    return jax.jvp(lambda moving: function(arrays | moving), (moving,), (tangents,))[1]


def _stats_tangents(arrays: Arrays, tangents: Arrays, call: Call) -> Arrays:
    """Kept out of the `custom_vjp`, so that JAX's own rules decide how replicas' cotangents add."""
    moving = only(tangents, *_INPUTS)
    if not moving:
        return {}
    given = only(arrays, *_INPUTS, "mask", "mean", "count")
    return _linearised_moments(call.bare(arrays["x"].dtype), given, moving)


# The checkpoint saves x for backward, which is saved anyway, rather than a centred copy of it.
@functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
def _linearised_moments(call: Call, arrays: Arrays, tangents: Arrays) -> Arrays:
    problem, replicas = Problem.of(call, arrays), call.norm.replicas

    def normalised_tensor(moving: Arrays) -> jax.Array:
        given = arrays | moving
        x = given["x"]
        if "weights" in given:
            wide = (given[name].astype(problem.stats_dtype) for name in ("x", "weights"))
            x = linear.project(call.norm.channel_axes[0], *wide)
        if "input_bias" in given:
            x = xla.activated_input(problem, x, given["input_bias"])
        return xla.shifted(problem, x, given["shift"]) if "shift" in given else x

    x, dx = jax.jvp(normalised_tensor, (only(arrays, *tangents),), (tangents,))
    sums = jnp.stack(xla.moment_tangents(problem, arrays | {"x": x}, dx))
    x_varies, mean_varies = (_compat.varying_axes(jax.typeof(arrays[n])) for n in ("x", "mean"))
    typed = tuple(name for name in replicas.names if name in x_varies - mean_varies)
    others = tuple(name for name in replicas.names if name not in typed)
    sums = collectives.replica_sum(sums, replicas._replace(names=others))
    if typed:
        sums = lax.psum(sums, typed)
    dmean, dvar = jnp.unstack(sums / jnp.maximum(arrays["count"], 1)[None])
    return {"mean": dmean, "var": dvar}


def _output_tangents(
    operation: Operation, call: Call, arrays: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    if not (call.settings.forward_mode and tangents):
        tied = functools.partial(_tied_to_backward, operation, call, results=results)
        return _tangents_of(tied, arrays, for_reverse_mode(tangents))
    names = tuple(tangents)

    def pullback(kept: Any, cotangents: Arrays) -> Arrays:
        return only(_backward(operation, call, kept, cotangents)[0], *names)

    outputs, kept = _save(operation, call, arrays, results)
    return by_pullback(pullback, kept, tangents, outputs, call.norm.replicas.names)


def _jvp_by_kernels(
    operation: Operation, arrays: Arrays, tangents: Arrays, call: Call
) -> tuple[Arrays, Arrays]:
    call = route.for_backward(operation.pass_, Problem.of(call, arrays)).call
    results = norm.PASSES[operation][0](arrays, call)
    found = _output_tangents(operation, call, arrays, results, without(tangents, "factor"))
    if "factor" in tangents:  # Rare, since a branch is mostly scaled by a random mask.
        formula = _formula("normalise", arrays, call)
        more = _tangents_of(formula, arrays | only(results, *STATS), only(tangents, "factor"))
        found = {name: found[name] + more[name] for name in found}
    if operation is not norm.inference:
        found |= _stats_tangents(arrays | results, tangents, call)
    return results, found


def _jvp_by_formula(
    operation: Operation, arrays: Arrays, tangents: Arrays, call: Call
) -> tuple[Arrays, Arrays]:
    results, pass_ = operation(arrays, call), operation.pass_
    stats_tangents: Arrays = {}
    if pass_ in ("moments", "forward"):
        arrays = arrays | only(results, *STATS)
        stats_tangents = _stats_tangents(arrays, tangents, call)
        if pass_ == "moments":
            return results, stats_tangents
        pass_ = "normalise"
    formula = _formula(pass_, arrays, call)
    return results, _tangents_of(formula, arrays, tangents | stats_tangents) | stats_tangents


def _formula(pass_: Pass, arrays: Arrays, call: Call) -> Callable[[Arrays], Arrays]:
    plain = call.with_settings(implementation="xla").with_saved(reserve_bytes=0)
    if pass_ == "normalise":
        plain = plain.with_saved(gate_axis=None)
    problem = Problem.of(plain, arrays, partitioned=True)
    return functools.partial(steps.run, pass_, problem, route.Site(replicas=call.norm.replicas))


def _rule(
    operation: Operation,
    values: Sequence[jax.Array],
    value_tangents: Sequence[Any],
    *,
    operands: tuple[str, ...],
    call: Call,
) -> tuple[list[jax.Array], list[Any]]:
    arrays = dict(zip(operands, values, strict=True))
    tangents = {
        name: tangent
        for name, tangent in zip(operands, value_tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    jvp = _jvp_by_kernels if operation in norm.PASSES else _jvp_by_formula
    with in_precision_of(call.norm.dtype, arrays["x"].dtype):
        results, tangents = jvp(operation, arrays, tangents, call)
    names = result_names(operation.pass_, call, "weights" in arrays)
    zeros = {name: ad.Zero(jax.typeof(results[name]).to_tangent_aval()) for name in names}
    return [results[name] for name in names], [(zeros | tangents)[name] for name in names]


def _taylor_rule(
    operation: Operation, values: Any, series: Any, *, operands: tuple[str, ...], call: Call
) -> tuple[Any, Any]:
    """`jet` has no rules for what the formula holds, so the terms are nested derivatives."""
    bind = functools.partial(operation.bind, operands=operands)
    call = call.with_settings(forward_mode=True)

    def along_curve(t: jax.Array) -> Any:
        def moved(value: jax.Array, terms: Any) -> jax.Array:
            if not jnp.issubdtype(value.dtype, jnp.floating):
                return value
            steps = (term * t ** (n + 1) for n, term in enumerate(terms))
            return sum(steps, value).astype(value.dtype)

        return bind(*map(moved, values, series), call=call)

    derivative, terms = along_curve, []
    for order in range(1, len(series[0]) + 1):
        derivative = jax.jacfwd(derivative)
        terms.append([term / math.factorial(order) for term in derivative(jnp.zeros(()))])
    return bind(*values, call=call), list(map(list, zip(*terms, strict=True)))


for _operation in norm.ALL:
    jet.jet_rules[_operation] = functools.partial(_taylor_rule, _operation)
    ad.primitive_jvps[_operation] = functools.partial(_rule, _operation)
