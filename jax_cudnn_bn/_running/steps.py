"""Runs a pass on one device: each of its steps, and the collectives between them."""

import jax
import jax.numpy as jnp

from jax_cudnn_bn._backends import BACKENDS, cuda_linear, cuda_pool, linear, xla
from jax_cudnn_bn._backends.interface import Backend
from jax_cudnn_bn._routing.layout import Handover
from jax_cudnn_bn._routing.route import Site, Step, route
from jax_cudnn_bn._running import collectives
from jax_cudnn_bn._spec import operands
from jax_cudnn_bn._spec.call import Call, Pass, Replicas
from jax_cudnn_bn._spec.operands import LAYER, STATS, SUMS, Arrays, only, without
from jax_cudnn_bn._spec.problem import Problem

_LAYER_GRADIENTS = tuple(f"d{name}" for name in LAYER)
# What only travels from one kernel to the next.
_PRIVATE = (*cuda_linear.PRIVATE, *cuda_pool.PRIVATE)


def run(pass_: Pass, problem: Problem, site: Site, arrays: Arrays) -> Arrays:
    steps = route(pass_, problem, site)
    if pass_ == "backward" and problem.norm.pool:
        # Or XLA would keep forward's winners, and raise a model's peak memory.
        arrays = arrays | jax.lax.optimization_barrier(only(arrays, "x", "dy"))
    if steps[0].layer_refusal:
        results = _run_layer_apart(pass_, problem, site, arrays, steps[0].repeats_layer)
    else:
        results = _run_steps(pass_, problem, site, steps, arrays)
    partial = only(results, *_LAYER_GRADIENTS)
    return results | {name: collectives.psum(sums, site.shards) for name, sums in partial.items()}


def _run_layer_apart(
    pass_: Pass, problem: Problem, site: Site, arrays: Arrays, repeats: bool
) -> Arrays:
    """Backward has its own product. Unless it `repeats`, XLA may merge that with forward's."""
    if repeats and pass_ == "backward":
        arrays = arrays | jax.lax.optimization_barrier(only(arrays, "x", "dy"))
    ((name, parameter),) = only(arrays, *LAYER).items()

    def layer(x: jax.Array, parameter: jax.Array) -> jax.Array:
        if problem.norm.input_activation:
            return xla.activated_input(problem, x, parameter).astype(x.dtype)
        product = linear.convolve if repeats else linear.project
        return product(problem.norm.channel_axes[0], x, parameter)

    z, pullback = jax.vjp(layer, arrays["x"], parameter)
    results = run(pass_, problem.without_layer(), site, without(arrays, name) | {"x": z})
    if "dx" in results:
        results["dx"], results[f"d{name}"] = pullback(results["dx"])
    return results


def _run_steps(
    pass_: Pass, problem: Problem, site: Site, steps: list[Step], arrays: Arrays
) -> Arrays:
    results: Arrays = {}
    for step in steps:
        given = _unshifted(arrays | results)
        if (pass_, step.pass_) == ("backward", "input_gradient"):
            given |= _scaled_totals(given, site.replicas)
        results |= _run_step(step, given)
        if "shift" in arrays and step.pass_ in ("moments", "forward"):
            results["mean"] += arrays["shift"]
        if step.pass_ == "moments":
            results |= collectives.merge(collectives.merge(results, site.shards), site.replicas)
        elif step.pass_ == "gradient_sums" and site.shards.names:
            totals = collectives.psum(jnp.stack([results[name] for name in SUMS]), site.shards)
            results |= dict(zip(SUMS, jnp.unstack(totals), strict=True))

    if pass_ == "backward" and site.is_alone and _has_one_value_per_channel(problem):
        # Their terms cancel, but a fused multiply-add leaves a trace of one.
        cancelled = only(results, "dx", *_LAYER_GRADIENTS)
        results |= {name: 0 * array for name, array in cancelled.items()}
    names = operands.result_names(pass_, problem, "weights" in arrays)
    if "copy" in names and "copy" not in results:
        results["copy"] = results["y"].astype(problem.norm.copy_dtype)
    if "reserve" in names and "reserve" not in results:
        results["reserve"] = unused_reserve(problem)
    return {name: results[name] for name in names}


def unused_reserve(call: Call) -> jax.Array:
    """Stands in for a reserve that no backend filled. Read as floats, it is all NaN."""
    return jnp.full(call.saved.reserve_bytes, 0xFF, jnp.uint8)


def _unshifted(arrays: Arrays) -> Arrays:
    """Adding a shift to x is the same as taking it from the mean."""
    if "shift" not in arrays or "mean" not in arrays:
        return arrays
    return arrays | {"mean": arrays["mean"] - arrays["shift"]}


def _has_one_value_per_channel(problem: Problem) -> bool:
    return problem.mask_shape is None and all(problem.shape[a] == 1 for a in problem.reduced_axes)


def _scaled_totals(arrays: Arrays, replicas: Replicas) -> Arrays:
    scaled = jnp.stack([arrays[name] * arrays["scale"] for name in SUMS])
    return dict(zip(SUMS, jnp.unstack(collectives.replica_sum(scaled, replicas)), strict=True))


def _run_step(step: Step, arrays: Arrays) -> Arrays:
    pass_, problem, backend = step.pass_, step.problem, BACKENDS[step.backend]
    if pass_ == "moments":
        arrays = only(arrays, "x", "weights", "mask")
    private: Arrays = {}
    if step.backend == "xla":
        results = backend.run(pass_, problem, arrays)
    else:
        handover = Handover.of(problem, step.backend)
        seen, given = handover.problem, handover.to_kernel(without(arrays, *_PRIVATE))
        if problem.inputs is not None or problem.norm.pool:
            kernels = cuda_pool if problem.norm.pool else cuda_linear
            results = kernels.run(pass_, seen, given | only(arrays, *_PRIVATE))
            private = only(results, *_PRIVATE)
            results = without(results, *private)
        elif backend.fuses(pass_, seen) or seen == seen.bare(seen.dtype):
            results = backend.run(pass_, seen, given)
        else:
            results = _around_bare_norm(backend, pass_, seen, given)
        results = handover.from_kernel(results)
    return private | {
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
    dz = xla.pull_back(problem, arrays)
    dy = xla.along_branch(arrays, dz).astype(problem.dtype)
    results = backend.run(pass_, bare, given | {"dy": dy})
    return results | {"dresidual": dz} if problem.norm.has_residual else results
