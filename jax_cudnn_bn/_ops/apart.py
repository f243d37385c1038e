"""A stage whose outermost layer runs apart, as its formula, around the stages of the rest."""

from collections.abc import Callable

import jax

from jax_cudnn_bn._ops import norm
from jax_cudnn_bn._ops.call import Call, Stage
from jax_cudnn_bn._ops.operands import (
    STATS,
    Y_STATS,
    Y_SUMS,
    Arrays,
    gradients_of,
    only,
    without,
)
from jax_cudnn_bn._ops.problem import Problem

Run = Callable[[Stage, Call, Arrays], Arrays]

_FORWARD = ("forward", "moments", "normalise")


def run(run_rest: Run, stage: Stage, call: Call, arrays: Arrays) -> Arrays:
    problem, layer = Problem.of(call, arrays), call.layers[-1]
    names = ("x", *layer.parameters)

    def formula(given: Arrays) -> jax.Array:
        return layer(problem, given["x"], given)

    def with_pullback(x: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], Arrays]]:
        result, pullback = jax.vjp(formula, only(arrays, *names) | {"x": x})
        return result, lambda dy: {f"d{name}": a for name, a in pullback(dy)[0].items()}

    others = without(arrays, *layer.parameters)
    if call.is_source_outermost:
        rest = call.replace(source=None)
        if stage in _FORWARD:
            return run_rest(stage, rest, others | {"x": formula(arrays)})
        z, pullback = with_pullback(arrays["x"])
        results = run_rest(stage, rest, others := others | {"x": z})
        if stage == "gradient_sums" and call.sums_find_direct_term and not rest.layer:
            results["dx"] = _direct_term(rest, others | results)
        return results | pullback(results["dx"]) if "dx" in results else results

    rest = call.without_layer()
    if stage in _FORWARD:
        results = run_rest(stage, rest if stage == "forward" else rest.local(), others)
        results["y"] = formula(arrays | {"x": results["y"]})
        if call.measures:
            moments = run_rest("moments", call.measuring(), {"x": results["y"]})
            results |= {new: moments[name] for new, name in zip(Y_STATS, STATS, strict=True)}
        return results

    others = without(others, "y", "y_mean", *gradients_of(*Y_SUMS))
    h = run_rest("normalise", rest.local(), without(others, "dy", "count"))["y"]
    gradients = with_pullback(h)[1](_with_moments(problem, arrays))
    others["dy"] = gradients.pop("dx")
    results = run_rest(stage, rest if stage == "backward" else rest.local(), others) | gradients
    if stage == "gradient_sums" and not rest.sums_find_direct_term:
        results["dx"] = _direct_term(rest, others | results)
    return results


def _direct_term(call: Call, arrays: Arrays) -> jax.Array:
    return norm.direct_term(Problem.of(call, arrays), arrays).astype(arrays["x"].dtype)


def _with_moments(problem: Problem, arrays: Arrays) -> jax.Array:
    """dy, and what reaches y through its moments."""
    if not problem.measures:
        return arrays["dy"]
    dsum, dsquares = (arrays[name] for name in gradients_of(*Y_SUMS))
    more = norm.through_sums(problem, {"x": arrays["y"], "mean": arrays["y_mean"]}, dsum, dsquares)
    return (arrays["dy"].astype(more.dtype) + more).astype(problem.norm.dtype)
