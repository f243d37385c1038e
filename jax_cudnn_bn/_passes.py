"""Runs a pass on one device's share of the data: fused if it can, else split around collectives."""

import dataclasses

import jax
import jax.numpy as jnp

from jax_cudnn_bn import _collectives, _layout, _select
from jax_cudnn_bn._backends.interface import Backend, Pass, Stats
from jax_cudnn_bn._collectives import Replicas
from jax_cudnn_bn._options import (
    OUTPUTS,
    STATS,
    SUMS,
    Arrays,
    Options,
    cotangents_of,
    inputs_of,
    only,
    result_names,
    result_type,
    saved_of,
    stats_of,
    sums_of,
    without,
)
from jax_cudnn_bn._problem import Problem

SPLIT: dict[Pass, tuple[Pass, Pass]] = {
    "forward": ("moments", "normalise"),
    "backward": ("gradient_sums", "input_gradient"),
}


@dataclasses.dataclass(frozen=True)
class Site:
    """Where a pass runs.

    Attributes:
      shards: the mesh axes that split x's reduced axes. Every result spans them.
      replicas: the axes that the caller named. Parameter gradients stay local to these.
      partitioned: see `Problem`.
    """

    platform: str
    shards: Replicas = dataclasses.field(default_factory=Replicas)
    replicas: Replicas = dataclasses.field(default_factory=Replicas)
    partitioned: bool = False

    @property
    def is_alone(self) -> bool:
        """Whether the statistics span no other device."""
        return not (self.shards.names or self.replicas.names)


def plan(pass_: Pass, problem: Problem, options: Options, site: Site) -> dict[Pass, _select.Choice]:
    """The passes that run for `pass_`, in order, each with its backend."""

    def choose(part: Pass) -> _select.Choice:
        return _select.choose(part, *_narrowed(part, problem, options), site.platform)

    if pass_ not in SPLIT:
        return {pass_: choose(pass_)}
    if site.is_alone and (fused := choose(pass_)).backend != "xla":
        return {pass_: fused}
    reduce, apply = SPLIT[pass_]
    reducer = choose(reduce)
    # XLA fuses an elementwise pass with its own reduction; a kernel there would only add a trip.
    return {reduce: reducer, apply: reducer if reducer.backend == "xla" else choose(apply)}


def run(pass_: Pass, arrays: Arrays, options: Options, site: Site) -> Arrays:
    problem = options.problem(arrays, partitioned=site.partitioned)
    if pass_ == "backward" and "reserve" in arrays:
        forward = plan("forward", problem, options, site).get("forward")
        if forward is None or forward.backend != "cudnn":
            arrays = without(arrays, "reserve")
    results: Arrays = {}
    for part, choice in plan(pass_, problem, options, site).items():
        operands = arrays | results
        if (pass_, part) == ("backward", "input_gradient"):
            operands |= _scaled_totals(operands, site.replicas)
            if choice.backend == "xla" and options.only_use == "sum":
                results |= _input_gradient_after_sum(operands, problem, options)
                continue
        results |= _run_on(choice.backend, part, operands, *_narrowed(part, problem, options))
        if part == "moments":
            stats = _collectives.merge(stats_of(results), site.shards)
            results |= _named(_collectives.merge(stats, site.replicas))
        elif part == "gradient_sums" and site.shards.names:
            totals = site.shards.psum(jnp.stack([results[name] for name in SUMS]))
            results |= dict(zip(SUMS, jnp.unstack(totals), strict=True))

    if pass_ == "backward" and site.is_alone and _has_one_value_per_channel(problem):
        results["dx"] *= 0  # Its terms cancel, but a fused multiply-add leaves a trace of one.
    if pass_ == "forward" and options.reserve_bytes and "reserve" not in results:
        results["reserve"] = unused_reserve(options)
    return {name: results[name] for name in result_names(pass_, options)}


def unused_reserve(options: Options) -> jax.Array:
    """Stands in for a reserve that cuDNN did not fill. Read as floats, it is all NaN."""
    return jnp.full(options.reserve_bytes, 0xFF, jnp.uint8)


def _has_one_value_per_channel(problem: Problem) -> bool:
    return problem.mask_shape is None and all(problem.shape[a] == 1 for a in problem.reduced_axes)


def _scaled_totals(arrays: Arrays, replicas: Replicas) -> Arrays:
    scaled = jnp.stack([arrays[name] * arrays["scale"] for name in SUMS])
    return dict(zip(SUMS, jnp.unstack(_collectives.replica_sum(scaled, replicas)), strict=True))


def _input_gradient_after_sum(arrays: Arrays, problem: Problem, options: Options) -> Arrays:
    """Behind a sum dy is a broadcast, so taking it through the activation again is nearly free.

    Barriers keep XLA from storing that result instead, which it would do just where a model's
    memory peaks: at the last layer.
    """

    def again_after(name: str, arrays: Arrays) -> Arrays:
        arrays = arrays | jax.lax.optimization_barrier(only(arrays, name, "bias", "gate"))
        return arrays | only(_run_on("xla", "gradient_sums", arrays, problem, options), "dresidual")

    results = _run_on("xla", "input_gradient", again_after("dscale", arrays), problem, options)
    if not problem.residual:
        return results
    return only(again_after("dx", arrays | results), "dx", "dresidual")


def _narrowed(pass_: Pass, problem: Problem, options: Options) -> tuple[Problem, Options]:
    """What follows the moments must not make a backend refuse them, or force a cast on x."""
    if pass_ != "moments":
        return problem, options
    bare = dataclasses.replace(problem, activation=None, residual=False, gate_axis=None)
    return bare, options.for_moments(problem.dtype)


def _run_on(name: str, pass_: Pass, arrays: Arrays, problem: Problem, options: Options) -> Arrays:
    backend = _select.backend(name)
    if pass_ == "moments":
        arrays = only(arrays, "x", "mask")
    if name == "xla":
        results = _call(backend, pass_, problem, arrays)
    else:
        handover = _layout.Handover.of(problem, options)
        results = _call(backend, pass_, handover.problem, handover.to_kernel(arrays))
        results = handover.from_kernel(results)
    return {
        result: array.astype(result_type(result, problem, options).dtype)
        for result, array in results.items()
    }


def _named(stats: Stats) -> Arrays:
    return dict(zip(STATS, stats, strict=True))


def _call(backend: Backend, pass_: Pass, problem: Problem, arrays: Arrays) -> Arrays:
    if pass_ == "moments":
        return _named(backend.moments(problem, arrays["x"], arrays.get("mask")))
    inputs, saved, dys = inputs_of(arrays), saved_of(arrays), cotangents_of(arrays)
    match pass_:
        case "forward":
            y, stats, saved = backend.forward(problem, inputs)
            results = dict.fromkeys(OUTPUTS, y) | _named(stats)
            return results | only(saved._asdict(), "gate", "reserve")
        case "normalise":
            y, saved = backend.normalise(problem, inputs, arrays["mean"], arrays["var"])
            return dict.fromkeys(OUTPUTS, y) | only(saved._asdict(), "gate")
        case "backward":
            dx, sums = backend.backward(problem, inputs, stats_of(arrays), saved, dys)
            return {"dx": dx} | only(sums._asdict(), *sums._fields)
        case "gradient_sums":
            sums = backend.gradient_sums(problem, inputs, arrays["mean"], arrays["var"], saved, dys)
            return only(sums._asdict(), *sums._fields)
        case "input_gradient":
            dx = backend.input_gradient(problem, inputs, stats_of(arrays), sums_of(arrays), dys)
            return {"dx": dx}
