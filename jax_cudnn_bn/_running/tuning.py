"""Times the backends that can run a problem, once, while its first program is being lowered."""

import concurrent.futures
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn._kernels.family import Site
from jax_cudnn_bn._kernels.layout import Handover
from jax_cudnn_bn._kernels.route import UnsupportedError, target_of, unfolded
from jax_cudnn_bn._kernels.table import BACKENDS
from jax_cudnn_bn._ops import operands
from jax_cudnn_bn._ops.call import Stage
from jax_cudnn_bn._ops.operands import Arrays, without
from jax_cudnn_bn._ops.problem import Problem, in_precision_of
from jax_cudnn_bn._running import steps

_log = logging.getLogger("jax_cudnn_bn")

_Job = Callable[[Arrays], Arrays]

_CALLS_PER_RUN = 10  # In one program, so that Python's dispatch does not drown a small kernel.
_RUNS = 3
_TOLERANCE = 0.03  # Relative; well above bfloat16's rounding, well below a wrong result.

_winners: dict[Any, Problem] = {}
_tuning = threading.Lock()


def tuned(stage: Stage, problem: Problem, site: Site, device: Any) -> Problem:
    """`problem`, with the settings narrowed to the fastest candidate where tuning applies."""
    if not _applies(stage, problem, site, device):
        return problem
    # Forward and backward are timed together: XLA may share work between them.
    first: Stage = "forward" if stage == "backward" else stage
    key = (first, problem, device.platform, device.device_kind)
    with _tuning:
        if key not in _winners:
            # A new thread has none of this one's tracing state, meshes or mapped axes.
            with concurrent.futures.ThreadPoolExecutor(1) as worker:
                _winners[key] = worker.submit(_winner, first, problem, site, device).result()
        return _winners[key]


def _applies(stage: Stage, problem: Problem, site: Site, device: Any) -> bool:
    if not problem.settings.autotune or device is None:
        return False
    # Timing alone says nothing about collectives, or about fusion with what follows.
    alone = site.is_alone and not problem.partitioned and problem.surroundings.reader == "memory"
    return (
        alone
        and stage in ("forward", "backward", "moments", "normalise")
        and 0 not in problem.shape
        and not problem.layers
        and site.target is not None
        and target_of(device).platform == site.target.platform
        and jax.process_count() == 1
    )


def _stages_timed(stage: Stage, problem: Problem) -> tuple[Stage, ...]:
    return ("forward", "backward") if stage == "forward" and problem.saved.is_wanted else (stage,)


def _proposals(stage: Stage, problem: Problem) -> Iterator[Problem]:
    """The fixed rule first, then every choice that the settings leave open."""
    settings = problem.settings
    yield problem
    if settings.implementation == "auto":
        for name in sorted(BACKENDS):
            yield problem.with_settings(implementation=name)
    # On channels-last data cuDNN's default is persistent; on any other it is spatial already.
    is_channels_last = Handover.of(problem, BACKENDS["cudnn"]).problem.dims.inner == 1
    mode_is_open = settings.mode == "auto" and settings.implementation in ("auto", "cudnn")
    if mode_is_open and is_channels_last and stage == "forward":
        yield problem.with_settings(implementation="cudnn", mode="spatial")


def _candidates(stage: Stage, problem: Problem, site: Site) -> list[Problem]:
    distinct: dict[Any, Problem] = {}
    for proposal in _proposals(stage, problem):
        # Another library's norm would fall back, and warn of a backend that nobody has named.
        strict = proposal.with_norm(is_stock=False)
        try:
            routes = [unfolded(timed, strict, site)[0] for timed in _stages_timed(stage, problem)]
        except UnsupportedError:
            continue
        backends = tuple(step.backend for steps in routes for step in steps)
        if proposal is problem and problem.settings.mode != "auto" and "cudnn" in backends:
            return [problem]
        distinct.setdefault((backends, proposal.settings.mode), proposal)
    return list(distinct.values())


def _winner(stage: Stage, problem: Problem, site: Site, device: Any) -> Problem:
    candidates = _candidates(stage, problem, site)
    if len(candidates) < 2:
        return problem
    with in_precision_of(problem.dtype, problem.norm.dtype):
        try:
            with jax.default_device(device):
                arrays = jax.jit(lambda: _random_operands(stage, problem))()
                formula = _job(stage, problem.with_settings(implementation="xla"), site)
                expected = jax.block_until_ready(jax.jit(formula)(arrays))
        except jax.errors.JaxRuntimeError as error:
            _log.info("autotune cannot set up %s, so the fixed rule stands: %s", problem, error)
            return problem
        seconds = {c: _seconds(_job(stage, c, site), arrays, expected, c) for c in candidates}
    fastest = min(candidates, key=seconds.__getitem__)
    return fastest if seconds[fastest] < math.inf else problem


def _seconds(job: _Job, arrays: Arrays, expected: Arrays, candidate: Problem) -> float:
    """Infinite for a candidate that fails or is wrong."""
    try:
        results, elapsed = _time(job, arrays)
        is_right = bool(_agree(results, expected))
    except jax.errors.JaxRuntimeError as error:
        _log.info("autotune skips %s: %s", candidate, error)
        return math.inf
    _log.info("autotune: %.1f us for %s", elapsed * 1e6, candidate)
    if not is_right:
        _log.warning("autotune skips %s: wrong result", candidate)
    return elapsed if is_right else math.inf


def _random_operands(stage: Stage, problem: Problem) -> Arrays:
    names = [*operands.given_names(problem), "mean", "var"]
    if "backward" in _stages_timed(stage, problem):
        names += operands.COTANGENTS[: 1 if problem.norm.copy_dtype is None else 2]

    def draw(name: str, key: jax.Array) -> jax.Array:
        like = operands.type_of(name, problem)
        if like.dtype == bool:
            return jax.random.bernoulli(key, 0.9, like.shape)
        return jax.random.uniform(key, like.shape, like.dtype, 0 if name == "var" else -1, 2)

    keys = jax.random.split(jax.random.key(0), len(names))
    return {name: draw(name, keys[index]) for index, name in enumerate(names)}


def _job(stage: Stage, problem: Problem, site: Site) -> _Job:
    def run(arrays: Arrays) -> Arrays:
        results = steps.run(stage, problem, site, arrays)
        if "backward" in _stages_timed(stage, problem):
            # In a model, other layers stand between the two stages.
            saved = lax.optimization_barrier(operands.for_backward(problem, arrays, results))
            results |= steps.run("backward", problem, site, saved)
        return without(results, "gate", "copy")

    return run


def _time(job: _Job, arrays: Arrays) -> tuple[Arrays, float]:
    """The job's results, and its seconds per call."""

    @jax.jit
    def repeat(arrays: Arrays) -> Arrays:
        def once(_: Any, previous: Arrays) -> Arrays:
            return job(lax.optimization_barrier((arrays, previous))[0])

        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(job, arrays))
        return lax.fori_loop(0, _CALLS_PER_RUN, once, start)

    results, best = jax.block_until_ready(repeat(arrays)), math.inf
    for _ in range(_RUNS):
        del results
        start = time.perf_counter()
        results = jax.block_until_ready(repeat(arrays))
        best = min(best, time.perf_counter() - start)
    return results, best / _CALLS_PER_RUN


@jax.jit
def _agree(results: Arrays, expected: Arrays) -> jax.Array:
    def close(actual: jax.Array, wanted: jax.Array) -> jax.Array:
        actual, wanted = actual.astype(jnp.float32), wanted.astype(jnp.float32)
        return jnp.mean((actual - wanted) ** 2) <= _TOLERANCE**2 * (1 + jnp.mean(wanted**2))

    return jnp.stack([close(results[name], expected[name]) for name in expected]).all()
