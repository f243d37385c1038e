"""Prepares, checks and times every contender on a list of cases."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import timing
from benchmarks.ops import data
from benchmarks.ops.cases import Case
from benchmarks.ops.steps import STEPS
from benchmarks.timing import Job

PEERS = ("torch", "graph")
# Either `microseconds`, `error` and `kernels`, or `failure`.
Outcome = dict[str, Any]


def measure(
    cases: Sequence[Case], contenders: Sequence[str]
) -> Iterator[dict[tuple[Case, str], Outcome]]:
    """Yields JAX's contenders, then each peer, so that a crash in one loses nothing earlier."""
    if any(name in PEERS for name in contenders):
        from benchmarks.ops import peers  # Only they need PyTorch.
    plans = peers.GraphPlans(cases) if "graph" in contenders else None
    names = [name for name in contenders if name in STEPS]
    programs = timing.in_parallel(
        {
            (case, name): functools.partial(_compile, case, name)
            for case in cases
            for name in ("data", "check", *names)
        }
    )
    bench = _Bench(cases, programs)
    if plans:
        plans.finish()

    if names:
        jobs = {name: functools.partial(bench.jax_jobs, name) for name in names}
        yield bench.time(jobs, lambda outputs: outputs[0])
    if "torch" in contenders:
        yield bench.time({"torch": peers.torch_jobs}, peers.to_jax)
    if plans:
        yield bench.time({"graph": plans.jobs}, peers.to_jax)


def _compile(case: Case, name: str) -> jax.stages.Compiled:
    if name == "data":
        return jax.jit(functools.partial(data.make_batch, case)).lower(np.uint32(0)).compile()
    batch = data.abstract_batch(case)
    if name == "check":
        check = jax.jit(functools.partial(data.largest_error, case))
        return check.lower(batch, data.Results(batch.dy, batch.primals)).compile()
    return jax.jit(functools.partial(STEPS[name], case)).lower(batch).compile()


class _Bench:
    def __init__(self, cases: Sequence[Case], programs: dict[tuple[Case, str], Any]) -> None:
        self._programs = programs
        self._batches = {
            case: [
                self._program(case, "data")(np.uint32(i))
                for i in range(data.rotation(case.floor_bytes))
            ]
            for case in cases
        }

    def jax_jobs(self, name: str, case: Case, batches: Sequence[data.Batch]) -> list[Job]:
        step = self._program(case, name)
        return [Job(lambda repeat: step(batches[repeat % len(batches)]))]

    def time(
        self, contenders: Mapping[str, Callable[..., list[Job]]], results_of: Callable
    ) -> dict[tuple[Case, str], Outcome]:
        """A contender offers one job or several. The fastest with right results counts."""
        outcomes: dict[tuple[Case, str], Outcome] = {}
        checked = {}
        for case, batches in self._batches.items():
            for name, make_jobs in contenders.items():
                try:
                    for job, error in self._check(case, make_jobs(case, batches), results_of):
                        checked[case, name, job] = error
                except Exception as failure:
                    outcomes[case, name] = {"failure": f"{type(failure).__name__}: {failure}"[:400]}
        timings = timing.device_times({key: key[2] for key in checked})
        slowest_first = sorted(timings, key=lambda key: -timings[key].microseconds)
        for key in slowest_first:
            outcomes[key[:2]] = {"error": checked[key], **dataclasses.asdict(timings[key])}
        return outcomes

    def _check(self, case: Case, jobs: list[Job], results_of: Callable) -> list[tuple[Job, float]]:
        check, errors = self._program(case, "check"), []
        for job in jobs:
            outputs = job.launch(0)
            job.wait(outputs)
            errors.append(float(check(self._batches[case][0], results_of(outputs))))
        tolerance = data.TOLERANCES[case.dtype]
        right = [pair for pair in zip(jobs, errors, strict=True) if pair[1] <= tolerance]
        if not right:
            raise ValueError(f"wrong result: an error of {min(errors):.1e}, above {tolerance:.0e}")
        return right

    def _program(self, case: Case, name: str) -> Callable:
        program = self._programs[case, name]
        if isinstance(program, Exception):
            raise program
        return program
