"""Runs a stage on one device: each of its steps, and the collectives between them."""

import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._kernels.layout import Handover
from jax_cudnn_bn._kernels.route import Apart, Step, route
from jax_cudnn_bn._ops import apart, norm, operands
from jax_cudnn_bn._ops.call import Call, Replicas, Stage
from jax_cudnn_bn._ops.operands import STATS, SUMS, Y_STATS, Arrays, gradients_of, only, without
from jax_cudnn_bn._ops.problem import Problem
from jax_cudnn_bn._running import collectives


def run(stage: Stage, problem: Problem, site: Site, arrays: Arrays) -> Arrays:
    results = _run(stage, problem, site, arrays)
    shared = (name for name in problem.parameters if not operands.has_rank_of_x(name))
    partial = only(results, *gradients_of(*shared))
    return results | {name: collectives.psum(sums, site.shards) for name, sums in partial.items()}


def _run(stage: Stage, problem: Problem, site: Site, arrays: Arrays) -> Arrays:
    """The gradients of the layers' parameters are still this shard's."""

    def run_rest(stage: Stage, call: Call, arrays: Arrays) -> Arrays:
        return _run(stage, Problem.of(call, arrays, partitioned=problem.partitioned), site, arrays)

    found = route(stage, problem, site)
    layers = (found.problem if isinstance(found, Apart) else problem).layers
    if stage in ("backward", "gradient_sums") and any(layer.is_repeated for layer in layers):
        arrays = arrays | lax.optimization_barrier(only(arrays, "x", "dy"))
    if isinstance(found, Apart):
        return apart.run(run_rest, stage, found.problem.call, arrays)

    results: Arrays = {}
    for step in found:
        given = arrays | results
        if "offset" in given and "mean" in given:  # Adding it to x is taking it from the mean.
            given["mean"] = given["mean"] - given["offset"]
        if (stage, step.stage) == ("backward", "input_gradient"):
            given |= scaled_totals(given, site.replicas, problem.norm.merged_channels)
        results |= _run_step(step, given)
        if "offset" in arrays and step.stage in ("moments", "forward"):
            results.setdefault("own_mean", results["mean"])
            results |= {name: results[name] + arrays["offset"] for name in ("mean", "own_mean")}
        results |= _exchanged(step, site, results)

    if stage == "backward" and site.is_alone and _has_one_value_per_channel(problem):
        # Their terms cancel, but a fused multiply-add leaves a trace of one.
        cancelled = gradients_of("x", *(problem.source.parameters if problem.source else ()))
        results |= {name: 0 * results[name] for name in cancelled}
    names = operands.result_names(stage, problem)
    if "copy" in names and "copy" not in results:
        results["copy"] = results["y"].astype(problem.norm.copy_dtype)
    return {name: results[name] for name in names}


def scaled_totals(arrays: Arrays, replicas: Replicas, merged_channels: int) -> Arrays:
    """The gradient sums as `input_gradient` takes them: over all that shares the statistics."""
    scaled = jnp.stack([arrays[name] * arrays["scale"] for name in SUMS])
    totals = collectives.replica_sum(collectives.sum_channels(scaled, merged_channels), replicas)
    return dict(zip(SUMS, jnp.unstack(totals), strict=True))


def _exchanged(step: Step, site: Site, results: Arrays) -> Arrays:
    """The sums that a step has left, once they span the other devices."""
    if step.stage == "gradient_sums" and site.shards.names:
        totals = collectives.psum(jnp.stack([results[name] for name in SUMS]), site.shards)
        return dict(zip(SUMS, jnp.unstack(totals), strict=True))
    if step.stage == "moments":
        merged = step.problem.norm.merged_channels
        names, results = STATS, collectives.merge_channels(results, merged)
    elif step.problem.measures and step.stage in ("forward", "normalise"):
        names = Y_STATS
    else:
        return {}
    return collectives.merge(collectives.merge(results, site.shards, names), site.replicas, names)


def _has_one_value_per_channel(problem: Problem) -> bool:
    is_plain = problem.mask_shape is None and problem.norm.merged_channels == 1
    return is_plain and all(problem.shape[axis] == 1 for axis in problem.reduced_axes)


def _run_step(step: Step, arrays: Arrays) -> Arrays:
    stage, problem, family, _ = step
    if stage == "moments" and not problem.layer:
        arrays = only(arrays, "x", "mask", *problem.parameters)
    if family.backend == "xla":
        results = family.run(stage, problem, arrays)
    else:
        handover = Handover.of(problem, family)
        seen, given = handover.problem, handover.to_kernel(arrays)
        if family.fuses(stage, seen) or seen == seen.bare(seen.dtype):
            results = family.run(stage, seen, given)
        else:
            results = _around_bare_norm(step._replace(problem=seen), given)
        results = handover.from_kernel(results)
    shared = without(results, *family.private)
    return results | {n: a.astype(operands.type_of(n, problem).dtype) for n, a in shared.items()}


def _around_bare_norm(step: Step, arrays: Arrays) -> Arrays:
    """The kernels normalise, and the formula applies the epilogue."""
    stage, problem, family, _ = step
    bare = problem.bare(problem.dtype)
    given = only(arrays, "x", "mask", "scale", "bias", "offset", *STATS, *SUMS)
    if stage in ("forward", "normalise"):
        results = family.run(stage, bare, given)
        arrays = arrays | without(results, "y")
        y = norm.finish(problem, arrays, results["y"]).astype(problem.dtype)
        return results | {"y": y} | norm.packed_gate(problem, arrays)
    dz = norm.pull_back(problem, arrays)
    dy = norm.along_branch(arrays, dz).astype(problem.dtype)
    results = family.run(stage, bare, given | {"dy": dy})
    return results | {"dresidual": dz} if problem.norm.has_residual else results
