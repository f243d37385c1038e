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
from jax_cudnn_bn._kernels import route
from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._ops import norm, operands
from jax_cudnn_bn._ops.call import Call, Stage
from jax_cudnn_bn._ops.identity import Identity
from jax_cudnn_bn._ops.layer import Layer
from jax_cudnn_bn._ops.operands import OUTPUTS, STATS, Y_SUMS, Arrays, only, result_names, without
from jax_cudnn_bn._ops.problem import Problem, in_precision_of
from jax_cudnn_bn._primitives import frozen, offset, stages
from jax_cudnn_bn._primitives.stages import StagePrimitive
from jax_cudnn_bn._primitives.tangents import by_pullback, for_reverse_mode
from jax_cudnn_bn._running import collectives, steps


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tied_to_backward(
    primitive: StagePrimitive, call: Call, arrays: Arrays, results: Arrays
) -> Arrays:
    """y, out of the `results` that a forward stage has computed from `arrays`."""
    return _outputs(call, arrays, results)


def _outputs(call: Call, arrays: Arrays, results: Arrays) -> Arrays:
    sums = _like_sums(results["y_mean"], arrays["x"]) if call.measures else ()
    return only(results, *OUTPUTS) | dict(zip(Y_SUMS, sums, strict=False))


def _like_sums(mean: jax.Array, x: jax.Array) -> list[jax.Array]:
    """Stand-ins for one device's two sums, of which only the type is read."""
    return [_compat.varying_like(mean, x)] * 2


def _save(_: StagePrimitive, call: Call, arrays: Arrays, results: Arrays) -> tuple[Arrays, Any]:
    own = offset.own_moments(arrays | results, call) if "offset" in arrays else None
    return _outputs(call, arrays, results), (operands.for_backward(call, arrays, results), own)


def _backward(
    primitive: StagePrimitive, call: Call, kept: Any, cotangents: Arrays
) -> tuple[dict[str, jax.Array | None], None]:
    saved, own = kept
    arrays = saved | {f"d{name}": array for name, array in cotangents.items()}
    given = operands.given_names(Problem.of(call, saved))
    with in_precision_of(call.norm.dtype, saved["x"].dtype):
        results = stages.bind(stages.PAIRS[primitive][1], call, arrays)
        if primitive is stages.inference:
            given = (*given, "mean", "var")
            results |= _through_given_statistics(arrays | results, call)
        if own:
            results["doffset"] = offset.gradient(arrays | results, own, call)
    return {name: results.get(f"d{name}") for name in given}, None


_tied_to_backward.defvjp(_save, _backward)


def _through_given_statistics(arrays: Arrays, call: Call) -> Arrays:
    """Without a layer, dx is left to XLA, which can fuse it with what the statistics add to it."""
    problem = Problem.of(call, arrays)
    rstd = norm.inverse_deviation(problem, arrays["var"])
    slope = arrays["scale"] * rstd
    found = {"dmean": -slope * arrays["dbias"], "dvar": -0.5 * slope * rstd * arrays["dscale"]}
    if call.sums_find_direct_term:
        return found

    def normalised_tensor(given: Arrays) -> jax.Array:
        return call.source(problem, given["x"], given) if call.source else given["x"]

    z, pullback = jax.vjp(normalised_tensor, only(arrays, "x", *call.parameters))
    direct = norm.direct_term(problem.without_source(), arrays | {"x": z}).astype(z.dtype)
    return found | {f"d{name}": array for name, array in pullback(direct)[0].items()}


def _jvp_of(function: Callable[[Arrays], Arrays], arrays: Arrays, tangents: Arrays) -> Any:
    """`jax.jvp` in just those arrays that have a tangent."""
    moving = only(arrays, *tangents)
    return jax.jvp(lambda moving: function(arrays | moving), (moving,), (tangents,))


def _tangents_of(function: Callable[[Arrays], Arrays], arrays: Arrays, tangents: Arrays) -> Arrays:
    return _jvp_of(function, arrays, tangents)[1]


def _in_two_calls(
    primitive: StagePrimitive, call: Call, layer: Layer, activation: Any, arrays: Arrays
) -> Arrays:
    """The frozen norm that the call's layer ends in gets a call of its own."""
    results = primitive(without(arrays, "gain", "centre", "shift"), call.replace(layer=layer))
    last = call.local().with_norm(epsilon=0, activation=activation, frozen=True, is_absent=False)
    vectors = {"scale": arrays["gain"], "bias": arrays["shift"], "mean": arrays["centre"]}
    given = {"x": results["y"], "var": jnp.ones_like(arrays["gain"])} | vectors
    return results | stages.inference(given, last.replace(source=None, layer=Identity()))


def _in_plain_jax(call: Call, arrays: Arrays) -> Arrays:
    assert call.source
    z = call.source(Problem.of(call, arrays), arrays["x"], arrays)
    return frozen.formula(without(arrays, *call.parameters) | {"x": z}, call.replace(source=None))


def _stats_tangents(arrays: Arrays, tangents: Arrays, call: Call) -> Arrays:
    """Kept out of the `custom_vjp`, so that JAX's own rules decide how replicas' cotangents add."""
    has_own_mean, call = call.saved.has_own_mean, call.bare(arrays["x"].dtype)
    inputs = ("x", "offset", *call.parameters)
    if not (moving := only(tangents, *inputs)):
        return {}
    names = tuple(moving)

    def pullback(kept: Arrays, cotangents: list[jax.Array]) -> Arrays:
        with in_precision_of(kept["x"].dtype):
            problem = Problem.of(call, kept)

            def normalised_tensor(moving: Arrays) -> jax.Array:
                given = kept | moving
                z = given["x"].astype(problem.stats_dtype)
                z = call.source(problem, z, given) if call.source else z
                return z + problem.spread(given["offset"]) if "offset" in given else z

            z, to_inputs = jax.vjp(normalised_tensor, only(kept, *names))
            return to_inputs(norm.through_sums(problem, kept | {"x": z}, *cotangents))[0]

    like = _like_sums(arrays["mean"], arrays["x"])
    sums = by_pullback(pullback, only(arrays, *inputs, "mask", "mean"), moving, like)
    found = dict(zip(STATS, _moment_tangents(sums, arrays["count"], call), strict=False))
    if has_own_mean:
        found["own_mean"] = sums[0] / offset.own_count(arrays, call)
    return found


def _moment_tangents(own: Sequence[jax.Array], count: jax.Array, call: Call) -> list[jax.Array]:
    """Those of a mean and a variance, from those of this device's two sums."""
    replicas, sums = (
        call.norm.replicas,
        collectives.sum_channels(jnp.stack(own), call.norm.merged_channels),
    )
    varying = _compat.varying_axes(jax.typeof(sums)) - _compat.varying_axes(jax.typeof(count))
    typed = tuple(name for name in replicas.names if name in varying)
    others = tuple(name for name in replicas.names if name not in typed)
    sums = collectives.replica_sum(sums, replicas._replace(names=others))
    if typed:
        sums = lax.psum(sums, typed)
    return list(jnp.unstack(sums / jnp.maximum(count, 1)[None]))


def _output_tangents(
    primitive: StagePrimitive, call: Call, arrays: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    names = tuple(tangents)

    def pullback(kept: Any, cotangents: Arrays) -> Arrays:
        return only(_backward(primitive, call, kept, cotangents)[0], *names)

    if call.settings.forward_mode and tangents:
        outputs, kept = _save(primitive, call, arrays, results)
        found = by_pullback(pullback, kept, tangents, outputs, call.norm.replicas.names)
    else:
        tied = functools.partial(_tied_to_backward, primitive, call, results=results)
        found = _tangents_of(tied, arrays, for_reverse_mode(tangents))
    if call.measures:
        sums = [found.pop(name) for name in Y_SUMS]
        found["y_mean"], found["y_var"] = _moment_tangents(sums, results["y_count"], call)
    return found


def _jvp_by_kernels(
    primitive: StagePrimitive, arrays: Arrays, tangents: Arrays, call: Call
) -> tuple[Arrays, Arrays]:
    if call.layer and (parts := call.layer.without_last_norm(arrays["x"].dtype)):
        return _jvp_of(functools.partial(_in_two_calls, primitive, call, *parts), arrays, tangents)
    if route.obstacle_to_gradient(problem := Problem.of(call, arrays)):
        return _jvp_of(functools.partial(_in_plain_jax, call), arrays, tangents)
    call = route.for_backward(primitive.stage, problem).call
    results = stages.bind(primitive.stage, call, arrays)
    found = _output_tangents(primitive, call, arrays, results, without(tangents, "factor"))
    if "factor" in tangents:  # Rare, since a branch is mostly scaled by a random mask.
        given = arrays | only(results, *STATS)
        more = _by_formula("normalise", call, given, results, only(tangents, "factor"))
        found = {name: found[name] + more[name] for name in found}
    if primitive is stages.training:
        found |= _stats_tangents(arrays | results, tangents, call)
    return results, found


def _jvp_by_formula(
    primitive: StagePrimitive, arrays: Arrays, tangents: Arrays, call: Call
) -> tuple[Arrays, Arrays]:
    results, stage = primitive(arrays, call), primitive.stage
    if stage not in ("moments", "forward"):
        return results, _by_formula(stage, call, arrays, results, tangents)
    arrays = arrays | only(results, *STATS)
    found = _stats_tangents(arrays, tangents, call)
    if stage == "forward":
        found |= _by_formula("normalise", call, arrays, results, tangents | only(found, *STATS))
    return results, found


def _by_formula(
    stage: Stage, call: Call, arrays: Arrays, results: Arrays, tangents: Arrays
) -> Arrays:
    plain = call.with_settings(implementation="xla")
    if stage == "normalise":
        plain = plain.with_saved(gate_axis=None).replace(measures=False)
    problem, site = Problem.of(plain, arrays, partitioned=True), Site(replicas=call.norm.replicas)
    found = _tangents_of(functools.partial(steps.run, stage, problem, site), arrays, tangents)
    if stage == "normalise" and call.measures:
        y = {"x": results["y"], "mean": results["y_mean"], "count": results["y_count"]}
        moments = _stats_tangents(y, {"x": found["y"]}, call.measuring())
        found |= {f"y_{name}": tangent for name, tangent in moments.items()}
    return found


def _rule(
    primitive: StagePrimitive,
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
    jvp = _jvp_by_kernels if primitive in stages.PAIRS else _jvp_by_formula
    with in_precision_of(call.norm.dtype, arrays["x"].dtype):
        results, tangents = jvp(primitive, arrays, tangents, call)
    names = result_names(primitive.stage, call)
    zeros = {
        name: ad.Zero(jax.typeof(results[name]).to_tangent_aval())
        for name in without(results, *tangents)
    }
    return [results[name] for name in names], [(zeros | tangents)[name] for name in names]


def _taylor_rule(
    primitive: StagePrimitive, values: Any, series: Any, *, operands: tuple[str, ...], call: Call
) -> tuple[Any, Any]:
    """`jet` has no rules for what the formula holds, so the terms are nested derivatives."""
    bind = functools.partial(primitive.bind, operands=operands)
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


for _primitive in stages.ALL:
    jet.jet_rules[_primitive] = functools.partial(_taylor_rule, _primitive)
    ad.primitive_jvps[_primitive] = functools.partial(_rule, _primitive)
