"""Runs a pass on one device: each of its steps, and the collectives between them."""

import jax
import jax.numpy as jnp

from jax_cudnn_bn._backends import BACKENDS, xla
from jax_cudnn_bn._backends.interface import Backend
from jax_cudnn_bn._routing.layout import Handover
from jax_cudnn_bn._routing.route import Site, Step, route
from jax_cudnn_bn._running import collectives
from jax_cudnn_bn._spec import operands
from jax_cudnn_bn._spec.call import Call, Pass, Replicas
from jax_cudnn_bn._spec.operands import STATS, SUMS, Arrays, only, without
from jax_cudnn_bn._spec.problem import Problem


def run(pass_: Pass, problem: Problem, site: Site, arrays: Arrays) -> Arrays:
    results: Arrays = {}
    for step in route(pass_, problem, site):
        given = arrays | results
        if (pass_, step.pass_) == ("backward", "input_gradient"):
            given |= _scaled_totals(given, site.replicas)
        results |= _run_step(step, given)
        if step.pass_ == "moments":
            results |= collectives.merge(collectives.merge(results, site.shards), site.replicas)
        elif step.pass_ == "gradient_sums" and site.shards.names:
            totals = collectives.psum(jnp.stack([results[name] for name in SUMS]), site.shards)
            results |= dict(zip(SUMS, jnp.unstack(totals), strict=True))

    if pass_ == "backward" and site.is_alone and _has_one_value_per_channel(problem):
        results["dx"] *= 0  # Its terms cancel, but a fused multiply-add leaves a trace of one.
    names = operands.result_names(pass_, problem)
    if "copy" in names and "copy" not in results:
        results["copy"] = results["y"].astype(problem.norm.copy_dtype)
    if "reserve" in names and "reserve" not in results:
        results["reserve"] = unused_reserve(problem)
    return {name: results[name] for name in names}


def unused_reserve(call: Call) -> jax.Array:
    """Stands in for a reserve that no backend filled. Read as floats, it is all NaN."""
    return jnp.full(call.saved.reserve_bytes, 0xFF, jnp.uint8)


def _has_one_value_per_channel(problem: Problem) -> bool:
    return problem.mask_shape is None and all(problem.shape[a] == 1 for a in problem.reduced_axes)


def _scaled_totals(arrays: Arrays, replicas: Replicas) -> Arrays:
    scaled = jnp.stack([arrays[name] * arrays["scale"] for name in SUMS])
    return dict(zip(SUMS, jnp.unstack(collectives.replica_sum(scaled, replicas)), strict=True))


def _run_step(step: Step, arrays: Arrays) -> Arrays:
    pass_, problem, backend = step.pass_, step.problem, BACKENDS[step.backend]
    if pass_ == "moments":
        arrays = only(arrays, "x", "mask")
    if step.backend == "xla":
        results = backend.run(pass_, problem, arrays)
    else:
        handover = Handover.of(problem, step.backend)
        seen, given = handover.problem, handover.to_kernel(arrays)
        if backend.fuses(pass_, seen) or seen == seen.bare(seen.dtype):
            results = backend.run(pass_, seen, given)
        else:
            results = _around_bare_norm(backend, pass_, seen, given)
        results = handover.from_kernel(results)
    return {
        name: array.astype(operands.type_of(name, problem).dtype) for name, array in results.items()
    }


def _around_bare_norm(backend: Backend, pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    """The backend normalises, and the formula applies what follows."""
    bare = problem.bare(problem.dtype)
    given = only(arrays, "x", "mask", "scale", "bias", *STATS, *SUMS)
    if pass_ in ("forward", "normalise"):
        results = backend.run(pass_, bare, given)
        arrays = arrays | without(results, "y")
        y = xla.finish(problem, arrays, results["y"]).astype(problem.dtype)
        return results | {"y": y} | xla.packed_gate(problem, arrays)
    dz = xla.pull_back(problem, arrays).astype(problem.dtype)
    results = backend.run(pass_, bare, given | {"dy": dz})
    return results | {"dresidual": dz} if problem.norm.has_residual else results
