"""Compiles programs side by side, and measures how long they keep the GPU busy."""

import dataclasses
import importlib.metadata
import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

REPEATS = 15
# Several times the L2 cache of any current card.
BEYOND_CACHE_BYTES = 256 * 2**20
# Idle time on both sides of a job, to absorb any skew between the host's and the GPU's clocks.
_MARGIN_SECONDS = 0.002
_LABEL = "timed_job_"


@dataclasses.dataclass(frozen=True)
class Job:
    """`launch(i)` enqueues repeat i, and `wait` takes what it returned."""

    launch: Callable[[int], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready


@dataclasses.dataclass(frozen=True)
class Timing:
    """One call's median time, with the name and microseconds of each kernel, copy and memset."""

    microseconds: float
    kernels: list[tuple[str, float]]


class Event(NamedTuple):
    start_ns: float
    end_ns: float
    name: str


def in_parallel(tasks: Mapping[Key, Callable[[], Value]]) -> dict[Key, Value | Exception]:
    """Runs tasks, such as compilations, on all cores. A failure takes the place of its result."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        futures = {key: pool.submit(task) for key, task in tasks.items()}
    results: dict[Key, Value | Exception] = {}
    for key, future in futures.items():
        try:
            results[key] = future.result()
        except Exception as error:
            results[key] = error
    return results


def device_times(jobs: Mapping[Key, Job], repeats: int = REPEATS) -> dict[Key, Timing]:
    """Times each job with CUPTI, through JAX's profiler, starting from a cold cache.

    Work from any library in this process counts. Gaps between kernels do not, and kernels that
    overlap count once. Without a GPU the result is the host's time, which suits only a dry run.
    """
    on_gpu = jax.default_backend() == "gpu"
    ballast = jnp.ones(BEYOND_CACHE_BYTES // 4 if on_gpu else 1, jnp.float32)
    evict_cache = jax.jit(jnp.sum).lower(ballast).compile()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.host_tracer_level = 1
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for index, job in enumerate(jobs.values()):
                job.wait(job.launch(0))
                evict_cache(ballast).block_until_ready()
                _run_labelled(job, f"{_LABEL}{index}", repeats)
        windows, work = _read_trace(next(pathlib.Path(folder).rglob("*.xplane.pb")))

    timings = {}
    for index, key in enumerate(jobs):
        window = windows[f"{_LABEL}{index}"]
        if on_gpu:
            start, end = (
                window.start_ns - _MARGIN_SECONDS * 5e8,
                window.end_ns + _MARGIN_SECONDS * 5e8,
            )
            timings[key] = summarise([e for e in work if start <= e.start_ns <= end], repeats)
        else:
            timings[key] = Timing(_busy_microseconds([window]) / repeats, [])
    return timings


def summarise(events: list[Event], repeats: int) -> Timing:
    """Splits the time-ordered events of `repeats` calls, and describes the median call."""
    if not events:
        raise RuntimeError("the profiler saw no GPU work; is CUPTI installed, and not in use?")
    per_call, extra = divmod(len(events), repeats)
    if extra:
        mean = _busy_microseconds(events) / repeats
        return Timing(mean, [(f"mean, from {len(events)} events in {repeats} calls", mean)])
    calls = [events[start : start + per_call] for start in range(0, len(events), per_call)]
    times = [_busy_microseconds(call) for call in calls]
    median = statistics.median_low(times)
    kernels = [(e.name[:100], _busy_microseconds([e])) for e in calls[times.index(median)]]
    return Timing(median, kernels)


def copy_bandwidth(size_bytes: int = 2**30) -> float:
    """Bytes read plus bytes written per second, by the faster of a copy and a streaming kernel."""
    source = jnp.ones(size_bytes // 4, jnp.float32)
    copy, negate = jax.jit(jnp.copy), jax.jit(jnp.negative)
    jax.block_until_ready((copy(source), negate(source)))
    timings = device_times({0: Job(lambda _: copy(source)), 1: Job(lambda _: negate(source))})
    return 2e6 * size_bytes / min(timing.microseconds for timing in timings.values())


def machine() -> dict[str, str]:
    """The device and the versions that a result depends on."""
    installed = {}
    cudnn = (f"nvidia-cudnn-{kind}" for kind in ("cu12", "cu13", "frontend"))
    for package in ("jax", "flax", *cudnn, "torch"):
        for distribution in importlib.metadata.distributions(name=package):
            installed[package] = distribution.version
    return {"device": jax.devices()[0].device_kind, **installed}


def _run_labelled(job: Job, label: str, repeats: int) -> None:
    time.sleep(_MARGIN_SECONDS)
    with jax.profiler.TraceAnnotation(label):
        for repeat in range(repeats):
            result = job.launch(repeat)
        job.wait(result)
    time.sleep(_MARGIN_SECONDS)


def _read_trace(path: pathlib.Path) -> tuple[dict[str, Event], list[Event]]:
    windows, work = {}, []
    for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
        for line in plane.lines:
            events = (Event(e.start_ns, e.end_ns, e.name) for e in line.events)
            if not plane.name.startswith("/device:GPU"):
                windows.update({e.name: e for e in events if e.name.startswith(_LABEL)})
            elif line.name.startswith("Stream"):
                work.extend(events)
    return windows, sorted(work)


def _busy_microseconds(events: Iterable[Event]) -> float:
    busy, reached = 0.0, float("-inf")
    for event in events:
        busy += max(0, event.end_ns - max(event.start_ns, reached))
        reached = max(reached, event.end_ns)
    return busy / 1e3
