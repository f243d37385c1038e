"""Times the backends that can run a problem, once, while its first program is being lowered."""

import concurrent.futures
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cudnn_bn import _layout, _passes, _select
from jax_cudnn_bn._backends.interface import Pass
from jax_cudnn_bn._options import COTANGENTS, Arrays, Options, result_type, without
from jax_cudnn_bn._passes import Site
from jax_cudnn_bn._problem import Problem

_log = logging.getLogger("jax_cudnn_bn")

_CALLS_PER_RUN = 10  # In one program, so that Python's dispatch does not drown a small kernel.
_RUNS = 3
_TOLERANCE = 0.03  # Relative; well above bfloat16's rounding, well below a wrong result.

_winners: dict[Any, Options] = {}
_tuning = threading.Lock()


def tuned(pass_: Pass, problem: Problem, options: Options, site: Site, device: Any) -> Options:
    """`options`, with the settings narrowed to the fastest candidate where tuning applies."""
    if not _applies(pass_, problem, options, site, device):
        return options
    # Forward and backward are timed together: one may leave the other state that only it reads.
    first: Pass = "forward" if pass_ == "backward" else pass_
    key = (first, problem, options, device.platform, device.device_kind)
    with _tuning:
        if key not in _winners:
            # A new thread has none of this one's tracing state, meshes or mapped axes.
            race = functools.partial(_race, first, problem, options, site, device)
            with concurrent.futures.ThreadPoolExecutor(1) as worker:
                _winners[key] = worker.submit(_with_x64(race)).result()
        return _winners[key]


def _applies(pass_: Pass, problem: Problem, options: Options, site: Site, device: Any) -> bool:
    if not options.settings.autotune or device is None:
        return False
    # Timing alone says nothing about collectives, or about fusion with what follows.
    fusible = options.open_ended or options.only_use
    alone = site.is_alone and not site.partitioned and not fusible
    return (
        alone
        and pass_ in ("forward", "backward", "moments", "normalise")
        and 0 not in problem.shape
        and _select.platform_of(device) == site.platform
        and jax.process_count() == 1
    )


def _with_x64(function: Callable[[], Options]) -> Callable[[], Options]:
    enabled = jax.enable_x64.value

    def call() -> Options:
        with jax.enable_x64(enabled):
            return function()

    return call


def _passes_timed(pass_: Pass, options: Options) -> tuple[Pass, ...]:
    return ("forward", "backward") if pass_ == "forward" and options.differentiated else (pass_,)


def _proposals(pass_: Pass, problem: Problem, options: Options) -> Iterator[Options]:
    """The fixed rule first, then every choice that the settings leave open."""
    settings = options.settings
    yield options
    if settings.implementation == "auto":
        for name in (*_select.NATIVE, "xla"):
            yield options.with_settings(implementation=name)
    # On channels-last data cuDNN's default is persistent; on any other it is spatial already.
    is_channels_last = _layout.Handover.of(problem, options).problem.dims.inner == 1
    mode_is_open = settings.mode == "auto" and settings.implementation in ("auto", "cudnn")
    if mode_is_open and is_channels_last and pass_ == "forward":
        yield options.with_settings(implementation="cudnn", mode="spatial")


def _candidates(pass_: Pass, problem: Problem, options: Options, site: Site) -> list[Options]:
    distinct: dict[Any, Options] = {}
    for proposal in _proposals(pass_, problem, options):
        try:
            plans = [
                _passes.plan(p, problem, proposal, site) for p in _passes_timed(pass_, options)
            ]
        except _select.UnsupportedError:
            continue
        backends = tuple(choice.backend for plan in plans for choice in plan.values())
        if proposal is options and options.settings.mode != "auto" and "cudnn" in backends:
            return [options]
        distinct.setdefault((backends, proposal.settings.mode), proposal)
    return list(distinct.values())


def _race(pass_: Pass, problem: Problem, options: Options, site: Site, device: Any) -> Options:
    candidates = _candidates(pass_, problem, options, site)
    if len(candidates) < 2:
        return options
    try:
        with jax.default_device(device):
            arrays = jax.jit(lambda: _random_operands(pass_, problem, options))()
            reference = options.with_settings(implementation="xla")
            expected = jax.block_until_ready(jax.jit(_job(pass_, reference, site))(arrays))
    except jax.errors.JaxRuntimeError as error:
        _log.info("autotune cannot set up %s, so the fixed rule stands: %s", problem, error)
        return options

    seconds = {}
    for candidate in candidates:
        try:
            results, elapsed = _time(_job(pass_, candidate, site), arrays)
            is_right = bool(_agree(results, expected))
            del results
        except jax.errors.JaxRuntimeError as error:
            _log.info("autotune skips %s: %s", candidate.settings, error)
            continue
        _log.info("autotune: %s takes %.1f us on %s", candidate.settings, elapsed * 1e6, problem)
        if is_right:
            seconds[candidate] = elapsed
        else:
            _log.warning("autotune skips %s: wrong result on %s", candidate.settings, problem)
    return min(seconds, key=seconds.__getitem__, default=options)


def _random_operands(pass_: Pass, problem: Problem, options: Options) -> Arrays:
    types = {"x": jax.ShapeDtypeStruct(problem.shape, problem.dtype)}
    names = ["scale", "bias", "mean", "var"]
    if "backward" in _passes_timed(pass_, options):
        names += COTANGENTS[: options.fanout]
    types |= {name: result_type(name, problem, options) for name in names}
    if problem.residual:
        types["residual"] = result_type("dresidual", problem, options)
    keys = jax.random.split(jax.random.key(0), len(types) + 1)
    arrays = {
        name: jax.random.uniform(keys[index], like.shape, like.dtype, 0 if name == "var" else -1, 2)
        for index, (name, like) in enumerate(types.items())
    }
    if problem.mask_shape is not None:
        arrays["mask"] = jax.random.bernoulli(keys[-1], 0.9, problem.mask_shape)
    return arrays


def _job(pass_: Pass, options: Options, site: Site) -> Callable[[Arrays], Arrays]:
    def run(arrays: Arrays) -> Arrays:
        results = _passes.run(pass_, arrays, options, site)
        if "backward" in _passes_timed(pass_, options):
            # In a model, other layers stand between the two passes.
            saved = lax.optimization_barrier(arrays | results)
            if options.activation != "silu":
                saved = without(saved, "residual")
            results |= _passes.run("backward", saved, options, site)
        return without(results, "gate", "reserve", "y2")

    return run


def _time(job: Callable[[Arrays], Arrays], arrays: Arrays) -> tuple[Arrays, float]:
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
